import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from evtrain import ConfigError, world
from evtrain_plugins import ActivationCheckpointing, Capture, Compile, JSONLogger
from tests.helpers import (
    Block,
    Net,
    adam,
    assert_same,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    sgd,
    with_batch_norm,
)
from tests.loop import test_weighing as weighing
from tests.sharding.backends import BACKENDS, each, under


@pytest.mark.ranks(2)
@each([*BACKENDS, "ddp-torch"], soak=["zero0", "zero1", "oss", "sddp", "ddp-torch"])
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


def test_a_checkpointed_block_that_changes_a_python_object_is_compiled():
    def note(module, arguments):
        notes["called"] = True

    graphs, notes, model = Graphs("aot_eager"), {}, Net()
    for block in model.blocks:
        block.inner.register_forward_pre_hook(note)
    trainer = quiet(model, packs=[graphs.pack(blocks=Block), ActivationCheckpointing()])
    trainer.fit(loader(6))
    assert graphs.having("tag_activation_checkpoint")
    assert_same(trainer, plain_loop(Net(), loader(6)))


@pytest.mark.parametrize("ask", [torch.Tensor.retain_grad, lambda x: x.register_hook(torch.neg)])
def test_a_hook_that_a_compiled_loss_would_pass_by_is_an_error(ask):
    def loss(model, batch):
        return {"prediction": (output := model(batch[0])), "loss": F.mse_loss(output, batch[1])}

    def start(*packs):
        trainer = quiet(linear(), loss, packs=packs)
        trainer.on("pre_backward", lambda event: ask(event.output["prediction"]), once=2)
        return trainer

    with pytest.raises(ConfigError, match=r"Use Compile\(loss=False\)"):
        (refused := start(Graphs("aot_eager").pack())).fit(loader(9))
    assert_same(refused, plain_loop(linear(), list(loader(9))[:1]))
    (advised := start(Graphs("aot_eager").pack(loss=False))).fit(loader(9))
    (eager := start()).fit(loader(9))
    assert_same(advised, eager)


def test_an_unknown_option_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'fullgraph'"):
        Compile(full_graph=True)


class Graphs(list):
    """A backend that keeps the text of each graph. Only "aot_eager" makes it one autograd node."""

    def __init__(self, backend="eager"):
        self._backend = backend
        torch.compiler.reset()

    def __call__(self, graph, inputs):
        self.append(graph.code)
        return torch._dynamo.lookup_backend(self._backend)(graph, inputs)

    def pack(self, **options):
        return Compile(backend=lambda graph, inputs: self(graph, inputs), **options)

    def having(self, *words):
        return sum(all(word in code for word in words) for code in self)


def linear():
    torch.manual_seed(0)
    return nn.Linear(5, 3)


class Criterion(nn.Module):
    def forward(self, model, batch):
        return mse(model, batch)


@pytest.mark.parametrize(
    ("build", "loss"), [(linear, mse), (with_batch_norm, partial(mse)), (Net, Criterion())]
)
def test_the_loss_and_any_model_are_one_graph_in_training_and_one_in_evaluation(build, loss):
    graphs = Graphs()
    trainer = quiet(build(), loss, packs=[graphs.pack()])
    seen = []
    trainer.replace("forward", lambda e: seen.append(e.fn) or e.fn(e.model, e.batch))
    trainer.fit(loader(12), loader(6), epochs=2)
    assert len(graphs) == graphs.having("linear", "mse_loss") == 2
    assert len(set(seen)) == 1
    assert seen[0].__wrapped__ is loss
    assert "the loss function with the model; compiled graphs in a pass: 1" in trainer.explain()
    assert_same(trainer, plain_loop(build(), loader(12), epochs=2))
    twin = copy.deepcopy(trainer.model).requires_grad_(False)
    assert not twin(torch.ones(2, 5, device=trainer.device)).requires_grad


@pytest.mark.ranks(2)
@each(["ddp", "ddp-torch", "zero1"], soak=["ddp-torch"])
def test_a_sequential_of_single_layers_on_two_ranks_with_a_filler(backend):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))

    graphs = Graphs("aot_eager")
    trainer = under(backend, build(), packs=[graphs.pack()])
    trainer.fit(loader(21))
    assert len(graphs) == graphs.having("linear", "mse_loss") == 1
    assert_same(trainer, plain_loop(build(), loader(21), window=2))


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero3"], soak=["zero3"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_model_of_torchs_own_classes_under_sharding(backend, nested):
    def build():
        torch.manual_seed(0)
        layers = [nn.Linear(5, 5), nn.Linear(5, 3)]
        return nn.Sequential(*(nn.Sequential(x, nn.Tanh()) if nested else x for x in layers))

    graphs = Graphs()
    trainer = under(backend, build(), packs=[graphs.pack()])
    trainer.fit(loader(21), loader(6))
    assert_same(trainer, plain_loop(build(), loader(21), window=2))
    assert graphs or (backend != "ddp" and "nothing has been compiled" in trainer.explain())


def test_each_phase_is_compiled():
    graphs, model = Graphs(), Net()
    losses = {"a": mse, "b": lambda model, batch: F.l1_loss(model(batch[0]), batch[1])}
    trainer = quiet(model, losses, {"a": sgd(model), "b": adam(model)}, packs=[graphs.pack()])
    trainer.fit(loader(12), loader(6))
    assert (len(graphs), graphs.having("mse_loss"), graphs.having("l1_loss")) == (3, 2, 2)


@pytest.mark.parametrize("pack", [tuple, lambda: "bf16-mixed", lambda: "bf16-true", Capture])
def test_nothing_is_compiled_again_from_step_to_step(pack, tmp_path):
    def loss(model, batch):
        trainer.log("output", (output := model(batch[0])).mean())
        trainer.log("step", 1.0)
        return F.mse_loss(output, batch[1])

    graphs = Graphs()
    packs = [graphs.pack(fullgraph=True), pack(), JSONLogger(tmp_path / "log.jsonl")]
    trainer = quiet(Net(), loss, packs=packs, accumulate=2)
    counts = []
    for epochs in (1, 2):
        history = trainer.fit(loader(24), loader(6), epochs=epochs)
        trainer.evaluate(loader(9), lambda model, batch: model(batch[0]).abs().mean())
        counts.append(len(graphs))
    assert counts[0] == counts[1]
    assert graphs.having("linear") == 3  # training, validation, and the other function
    assert "output" in history


def test_a_loss_on_which_torch_gives_up_leaves_the_model_compiled():
    def loss(model, batch):
        calls.append(len(calls))
        return mse(model, batch)

    graphs, calls = Graphs(), []
    with torch._dynamo.config.patch(recompile_limit=2):
        quiet(linear(), loss, packs=[graphs.pack()]).fit(loader(18))
    assert (graphs.having("mse_loss"), graphs.having("linear"), len(calls)) == (2, 3, 6)


def test_only_the_model_is_compiled_on_request():
    graphs = Graphs()
    quiet(linear(), packs=[graphs.pack(loss=False)]).fit(loader(6))
    assert (graphs.having("linear"), graphs.having("mse_loss")) == (1, 0)


def test_generating_compiles_nothing_and_plain_predictions_do():
    build, loss = weighing.library_job("causal")
    graphs, prompts = Graphs(), [torch.ones(2, 3, dtype=torch.long)] * 3
    trainer = quiet(build(), loss, packs=[graphs.pack()])
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
    assert len(trainer.predict(prompts, lambda model, ids: model.generate(ids, **lengths))) == 3
    assert not graphs
    trainer.predict(prompts)
    assert len(graphs) == 1


def test_it_says_once_that_nothing_was_compiled(caplog):
    trainer = quiet(Net(), packs=[Compile(disable=True)])
    trainer.fit(loader(36))
    assert caplog.text.count("Compile has compiled nothing") == 1
    assert "nothing has been compiled" in trainer.explain()


def beside_another_mean(model, batch):
    other = weighing.causal(model, batch)
    return {"loss": weighing.preference(model, batch), "other": other}


def across_a_break(model, batch):
    loss = weighing.preference(model, batch)
    torch._dynamo.graph_break()
    return loss / 7


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (weighing.causal, None),
        (weighing.preference, None),
        (weighing.masked_sum, None),
        (across_a_break, None),
        (beside_another_mean, weighing.preference),
    ],
)
def test_the_default_weight_sees_what_a_compiled_loss_averaged(loss, reference):
    graphs = Graphs("aot_eager")
    trainer = weighing.check(
        weighing.bigram, loss, weighing.texts(), reference, packs=graphs.pack()
    )
    assert graphs.having("embedding", "cross_entropy")
    assert trainer.state.updates == 4


def test_checking_the_weight_leaves_no_trace():
    class Restless(nn.Sequential):
        def __init__(self):
            super().__init__(*weighing.bigram(), nn.Dropout(), nn.BatchNorm1d(9))
            self.calls = nn.Parameter(torch.zeros(()), requires_grad=False)
            self.more_calls = nn.Parameter(torch.zeros(()), requires_grad=False)

        def forward(self, ids):
            self.calls.add_(1)
            self.more_calls.data.add_(1)
            return super().forward(ids)

    def run(weight):
        trainer = quiet(
            Restless(), weighing.preference, packs=Graphs("aot_eager").pack(), weight=weight
        )
        trainer.fit(weighing.texts((4,) * 6))
        return trainer

    assert_same(run(None), run("rows"), tolerance=0 if world().device.type == "cpu" else 1e-6)


@pytest.mark.parametrize(
    "options",
    [{"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"options": {"triton.cudagraphs": 1}}],
)
def test_cuda_graphs_are_left_to_capture(options, caplog):
    def backend(graph, inputs, mode=None, options=None):
        settings.append(options or torch._inductor.list_mode_options(mode or "default"))
        return graph

    torch.compiler.reset()
    settings = []
    trainer = quiet(Net(), packs=[pack := Compile(backend=backend, **options)], accumulate=3)
    trainer.fit(loader(36))
    assert_same(trainer, plain_loop(Net(), loader(36), window=3))
    assert settings
    assert not any(each.get("triton.cudagraphs") for each in settings)
    on_gpu = mock.Mock(model=Net(), device=torch.device("cuda"), world=world())
    on_gpu.declared.return_value = None
    pack.setup(on_gpu)
    on_gpu.use.assert_called_once_with("capture")
    assert "Compile leaves CUDA graphs to Capture()" in caplog.text


@(pytest.mark.device if torch.cuda.is_available() else pytest.mark.soak)
def test_inductor_with_reduce_overhead_accumulation_and_a_resume(tmp_path):
    def start():
        model, packs = weighing.bigram(), [Compile(mode="reduce-overhead")]
        return quiet(model, weighing.preference, sgd(model), packs=packs, accumulate=2)

    torch.compiler.reset()
    batches = weighing.texts((4,) * 16)
    (whole := start()).fit(batches)
    assert "compiled graphs in a pass: 1" in whole.explain()
    expected = weighing.by_hand(weighing.bigram(), weighing.preference, batches, 2)
    assert_same(whole, expected, tolerance=1e-5)
    (stopped := start()).fit(batches, steps=5)
    stopped.save(tmp_path / "saved")
    (resumed := start()).load(tmp_path / "saved")
    resumed.fit(batches)
    assert_same(resumed, whole, tolerance=0 if whole.device.type == "cpu" else 1e-6)


@pytest.mark.ranks(2)
@each(["fsdp", "fairscale-fsdp"], soak=["fsdp"])
def test_evaluating_while_the_parameters_hold_shards_of_gradients(backend):
    graphs = Graphs()
    trainer = under(backend, packs=[graphs.pack()])
    trainer.on("pre_optimizer_step", lambda event: trainer.evaluate(loader(18)))
    trainer.fit(loader(12))
    assert_same(trainer, plain_loop(Net(), loader(12), window=2))
    assert len(graphs) >= 2
