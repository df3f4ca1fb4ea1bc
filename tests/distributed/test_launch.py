import os
import signal
import threading
import time

import pytest

import evtrain
from evtrain import ConfigError
from evtrain.distributed.launch import launch
from tests.helpers import Net, assert_same, loader, plain_loop, quiet, run_python

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_a_closure_trains_on_loopback_and_each_ranks_result_comes_back():
    model, handler = Net(), signal.getsignal(signal.SIGINT)

    def train():
        import psutil

        trainer = quiet(model)
        trainer.fit(loader())
        sockets = [
            *psutil.Process().net_connections(),
            *psutil.Process().parent().net_connections(),
        ]
        listening = {s.laddr.ip for s in sockets if s.status == "LISTEN"}
        return trainer.world.rank, listening, trainer.full_state_dict()

    results = launch(train, 2)
    assert [result[:2] for result in results] == [(0, {"127.0.0.1"}), (1, {"127.0.0.1"})]
    assert_same(results[1][2], plain_loop(model, loader(), window=2))
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_ranks_error_is_raised_here_and_the_others_are_ended():
    def fail():
        if evtrain.world().rank == 1:
            raise KeyError("lost")
        time.sleep(600)

    with pytest.raises(KeyError, match="lost") as caught:
        launch(fail, 2)
    assert "on rank 1" in caught.value.__notes__[-1]
    assert ", in fail\n" in caught.value.__notes__[-1]


def test_a_script_needs_no_main_guard_and_hears_of_a_killed_rank():
    script = """if True:
        import os
        from evtrain.distributed.launch import launch
        print("once", flush=True)
        def die():
            print("in a rank")
            os.kill(os.getpid(), 9)
        launch(die, 1)
    """
    result = run_python("-c", script, check=False)
    assert result.stdout.splitlines() == ["once", "in a rank"]
    assert "Rank 0 was killed by SIGKILL" in result.stderr


def test_bad_input_is_refused(monkeypatch):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="inside the function"):
        launch(lambda: lock, 2)
    with pytest.raises(ConfigError, match="processes is 0"):
        launch(os.getpid, 0)
    with pytest.raises(ConfigError, match="must be a function"):
        launch(lambda rank: rank, 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="several ranks already"):
        launch(lambda: None, 2)
