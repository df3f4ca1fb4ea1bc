import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from evtrain import ConfigError
from evtrain_plugins import ActivationCheckpointing, Compile
from tests.helpers import Net, assert_same, loader, plain_loop, quiet, record
from tests.sharding.backends import everywhere, under

pytestmark = pytest.mark.device


@everywhere
def test_compiled_training_is_the_plain_loop_and_compiles_only_at_first(backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    trainer = under(backend, packs=[Compile(backend=counter)])
    counts = record(trainer, "on_metrics", lambda event: counter.frame_count)
    trainer.on("post_backward", lambda event: trainer.log(f"step-{event.step}", event.loss))
    trainer.fit(loader(36))
    assert_same(trainer, plain_loop(Net(), loader(36), window=trainer.world.size))
    assert counts[1] == counts[-1] > 0


def test_logging_inside_the_model_and_activation_checkpointing():
    class Logging(Net):
        def forward(self, x):
            trainer.log("input", x.mean())
            return super().forward(x)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    trainer = quiet(
        Logging(), packs=[Compile(backend=counter), ActivationCheckpointing()], accumulate=2
    )
    counts = record(
        trainer, "on_metrics", lambda event: (counter.frame_count, "input" in event.metrics)
    )
    trainer.fit(loader(36))
    assert set(counts) == {(counter.frame_count, True)}
    assert_same(trainer, plain_loop(Net(), loader(36), window=2))


def test_an_unknown_option_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'fullgraph'"):
        Compile(full_graph=True)
