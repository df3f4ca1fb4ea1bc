import pytest
import torch

from examples.third_party_pack.evtrain_shrink import Shrink
from tests.helpers import Net, adam, assert_same, loader, plain_loop, quiet, run_python
from tests.sharding.backends import each, pack

pytestmark = pytest.mark.cpu


def test_an_installed_package_is_found_by_its_entry_point(tmp_path):
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    run_python("-m", "pip", "install", *offline, "--target", tmp_path, "examples/third_party_pack")
    script = """if True:
        import sys
        sys.path.append(sys.argv[1])
        from tests.helpers import *
        trainer = line_trainer(packs=["shrink"])
        trainer.fit([rows(1)] * 4)
        print(f"{trainer.model.w.item():.4f}", sys.modules["evtrain_shrink"].__file__)
    """
    output = run_python("-c", script, tmp_path).stdout
    assert output.split() == ["-3.7000", str(tmp_path / "evtrain_shrink.py")]


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero2", "zero3", "oss"])
def test_it_trains_as_the_plain_loop_does(backend):
    def shrink(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if optimizer.state[parameters[0]]["step"] % 3 == 0:
            with torch.no_grad():
                torch._foreach_mul_(parameters, 0.9)

    def optimizer(model):
        optimizer = adam(model)
        optimizer.register_step_post_hook(shrink)
        return optimizer

    trainer = quiet(Net(), packs=[pack(backend), Shrink()])
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=2, optimizer=optimizer))
