"""In a real kernel, on loopback."""

import os

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    home = tmp_path_factory.mktemp("kernel")
    # With no folder of specifications, the kernel is this interpreter's.
    manager = KernelManager(
        ip="127.0.0.1",
        connection_file=str(home / "kernel.json"),
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
    )
    environment = {**os.environ, "IPYTHONDIR": str(home), "CUDA_VISIBLE_DEVICES": ""}
    # ipykernel shows the output of child processes, unless it sees that pytest started it.
    environment.pop("PYTEST_CURRENT_TEST", None)
    manager.start_kernel(cwd=ROOT, env=environment)
    client = manager.client()
    client.start_channels()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=180)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [(message["msg_type"], message["content"]) for message in messages]

    try:
        client.wait_for_ready(180)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def streamed(messages):
    return "".join(content["text"] for kind, content in messages if kind == "stream")


def test_the_bar_is_one_output_updated_in_place(run_cell):
    messages = run_cell("""
from tests.helpers import *
def loss(model, batch):
    return {"loss": line_loss(model, batch), "<b>loss": 1}
line_trainer(loss=loss, packs=["progress"]).fit([rows(1)] * 5, [rows(1)])
""")
    kinds, shown = zip(*(each for each in messages if "display" in each[0]), strict=True)
    assert (kinds[0], set(kinds[1:])) == ("display_data", {"update_display_data"})
    assert len({content["transient"]["display_id"] for content in shown}) == 1
    assert '<progress value="5" max="5">' in shown[-1]["data"]["text/html"]
    assert "&lt;b&gt;loss 1" in shown[-1]["data"]["text/html"]
    assert streamed(messages) == "step 5  val/loss -5  val/<b>loss 1\n"


def test_launch_runs_what_a_cell_defines(run_cell):
    messages = run_cell("""
import dataclasses, evtrain
from evtrain.distributed.launch import launch
from tests.helpers import line_trainer, rows
@dataclasses.dataclass
class Result:
    weight: float
def train():
    trainer = line_trainer(packs=["progress"])
    trainer.fit(evtrain.split([rows(1), rows(3)]))
    return Result(trainer.model.w.item())
print(launch(train, 2) == [Result(-2)] * 2)
""")
    assert "True" in streamed(messages).split()
    assert "step 1/1" in streamed(messages)
