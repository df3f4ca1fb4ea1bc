"""A captured run is the eager run, and most of its passes really are replays."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from evtrain import Trace, split
from evtrain_plugins import (
    EMA,
    SAM,
    ActivationCheckpointing,
    Capture,
    Checkpoint,
    ClipNorm,
    Compile,
    Fused,
    JSONLogger,
    Precision,
)
from evtrain_plugins.capture.cuda import CudaGraphs
from tests.helpers import Block, Net, adam, assert_same, loader, mse, quiet, record, sgd
from tests.sharding import test_transformers as language
from tests.sharding.backends import each, pack

DATA = list(loader(36))
DOUBLES = [(x.double(), y.double()) for x, y in DATA]
# A GPU's update is replayed with its rate in float32, and its kernels may sum in another order.
ROUNDING = 1e-6 if torch.cuda.is_available() else 0


def noisy():
    torch.manual_seed(0)
    layers = [
        nn.Linear(5, 7),
        nn.BatchNorm1d(7),
        nn.Dropout(0.2),
        Block(),
        Block(),
        nn.Linear(7, 3),
    ]
    return nn.Sequential(*layers)


def both(
    build=noisy,
    loss=mse,
    data=DATA,
    *,
    packs=list,
    before=None,
    tolerance=ROUNDING,
    optimizer=adam,
    fit=(),
    capture=Capture,
    **options,
):
    """Train with Capture and without. Returns the pack, and the two trainers."""
    trainers, histories, capture = [], [], capture()
    for own in ([capture], []):
        model = build()
        trainer = quiet(model, loss, optimizer(model), packs=[*own, *packs()], **options)
        if before:
            before(trainer)
        torch.manual_seed(1)
        histories.append(trainer.fit(split(data), **dict(fit)))
        trainers.append(trainer)
    assert_same(*trainers, tolerance=tolerance)
    torch.testing.assert_close(*map(dict, histories), atol=10 * tolerance, rtol=tolerance)
    return capture, *trainers


@pytest.mark.parametrize(
    ("packs", "accumulate"),
    [
        (list, 1),
        (list, 3),
        (lambda: [Precision("bf16-mixed")], 1),
        (lambda: [Precision("16-mixed")], 3),
        (lambda: [Precision("bf16-true")], 1),
        (lambda: [EMA(), ClipNorm(0.1), Trace()], 3),
        (lambda: [SAM()], 3),
        (lambda: [ActivationCheckpointing(Block)], 1),
    ],
)
def test_dropout_and_batch_norm_beside_other_packs(packs, accumulate):
    capture, *_ = both(packs=packs, accumulate=accumulate)
    assert capture.replayed >= 9, capture.eager


def test_other_outputs_and_logs_in_training_and_evaluation():
    def loss(model, batch):
        prediction = model(batch[0])
        model.log("mean", prediction.mean())
        model.log("constant", 7)
        value = F.mse_loss(prediction, batch[1])
        return {"same": value, "loss": value, "prediction": prediction, "rows": len(prediction)}

    kept = []

    def before(trainer):
        trainer.model.log = trainer.log
        kept.append(record(trainer, "post_backward", lambda e: e.output["prediction"].detach()))

    capture, captured, eager = both(loss=loss, before=before, fit={"val": DATA, "epochs": 2})
    assert capture.replayed == 2 * (24 - 3)
    torch.testing.assert_close(*kept, atol=ROUNDING, rtol=0)
    torch.testing.assert_close(captured.predict(DATA), eager.predict(DATA), atol=ROUNDING, rtol=0)
    assert capture.replayed == 2 * (24 - 3) + 9


def test_several_shapes_up_to_the_limit(caplog):
    data = [(x[:size], y[:size]) for x, y in loader(50, 5) for size in (5, 2, 4)]
    capture, trainer, _ = both(data=data, accumulate=2, capture=lambda: Capture(shapes=2))
    assert capture.replayed == 2 * 7
    assert caplog.text.count("limit of shapes=2") == 1
    assert "capture: 7 ran eagerly, because its limit of shapes=2" in trainer.explain()


def test_the_limit_of_memory(caplog):
    capture, *_ = both(capture=lambda: Capture(max_bytes=100))
    assert capture.replayed == 0
    assert "limit of max_bytes=100" in caplog.text


def penalise(event):
    event.loss = event.loss * 2 + event.model[0].weight.square().sum()


def use_prediction(event):
    event.loss = event.loss + event.output["prediction"].square().mean()


def balance(event):
    (gradient,) = torch.autograd.grad(event.loss, event.model[0].weight, retain_graph=True)
    event.loss = event.loss / gradient.norm()


def penalise_gradient(event):
    (gradient,) = torch.autograd.grad(event.loss, event.model[0].weight, create_graph=True)
    event.loss = event.loss + gradient.square().sum()


def call_again(event):
    event.trainer.evaluate(DOUBLES[:5])


def with_prediction(model, batch):
    prediction = model(batch[0])
    return {"loss": F.mse_loss(prediction, batch[1]), "prediction": prediction}


@pytest.mark.parametrize("first_step", [0, 6])
@pytest.mark.parametrize(
    "handler", [penalise, use_prediction, balance, penalise_gradient, call_again]
)
@pytest.mark.parametrize("verb", ["on", pytest.param("wrap", marks=pytest.mark.soak)])
def test_handlers_may_differentiate_as_they_like(handler, first_step, verb):
    def before(trainer):
        def is_due(event):
            return event.training and event.step >= first_step

        def after(event, proceed):
            proceed()
            handler(event)

        if verb == "on":
            trainer.on("pre_backward", handler, when=is_due)
        else:
            trainer.wrap("forward", after, when=is_due)

    # In float64, since a second derivative is summed in another order, and Adam magnifies that.
    capture, *_ = both(
        lambda: noisy().double(),
        with_prediction,
        DOUBLES,
        before=before,
        tolerance=ROUNDING or 1e-10,
    )
    assert capture.replayed or (first_step == 0 and handler in (balance, penalise_gradient))


def test_vetoes_and_a_nan_batch_leave_no_trace():
    def before(trainer):
        trainer.veto("pre_backward", lambda event: event.step in (2, 9))
        trainer.veto("pre_optimizer_step", lambda event: event.step == 7)

    data = [*DATA[:8], (DATA[0][0] * torch.nan, DATA[0][1]), *DATA[8:]]
    capture, trainer, _ = both(data=data, before=before)
    assert (trainer.state.updates, capture.replayed > 5) == (9, True)


def test_a_handler_may_keep_gradients_and_hook_them():
    kept = []

    def before(trainer):
        kept.append(
            record(trainer, "pre_optimizer_step", lambda e: e.model[0].weight.grad.detach())
        )
        trainer.on("post_step", lambda e: e.model[0].bias.register_hook(torch.neg) and None, once=8)

    capture, *_ = both(before=before, accumulate=1)
    torch.testing.assert_close(*kept, atol=ROUNDING, rtol=0)
    assert capture.replayed >= 5


@pytest.mark.parametrize("step", [1, 6])
def test_a_parameters_hook_meets_each_real_gradient_once(step):
    seen = []

    def before(trainer):
        def halve(gradient):
            seen.append(trainer)
            return gradient / 2

        trainer.on("post_step", lambda e: e.model.head.bias.register_hook(halve), once=step)

    capture, captured, eager = both(Net, before=before, optimizer=sgd)
    assert (capture.replayed, seen.count(captured)) == (9, seen.count(eager))


def test_evaluations_with_new_functions_or_in_inference_mode():
    trainer = quiet(Net(), packs=[capture := Capture(shapes=1)])
    trainer.fit(DATA)
    with torch.inference_mode():
        expected = trainer.evaluate(DATA)["loss"]
    assert trainer.evaluate(DATA)["loss"] == pytest.approx(expected)
    for factor in range(3):
        before = capture.replayed
        found = trainer.evaluate(DATA, lambda model, batch, k=factor: k * mse(model, batch))
        assert (found["loss"], capture.replayed - before) == (pytest.approx(factor * expected), 9)
    assert "of 3 shapes" in trainer.explain()


def test_the_updates_graph_outlasts_eager_passes():
    x, y = DATA[0]
    capture, *_ = both(
        Net,
        data=[*DATA[:3], (x[:2], y[:2])] * 24,
        packs=lambda: [Fused(queue_on_cpu=True)],
        capture=lambda: Capture(shapes=1),
        tolerance=1e-5,
    )
    # The norm and two groups, from the second replay on.
    assert capture.updates.replays >= 3 * (capture.replayed - 3) > 150


@pytest.mark.parametrize("optimizer", [adam, sgd])
@pytest.mark.parametrize(
    ("scheduler", "is_replayed"),
    [
        (lr_scheduler.CosineAnnealingLR, True),
        (lambda o, n: lr_scheduler.OneCycleLR(o, 0.1, n), False),
    ],
)
def test_the_update_is_replayed_with_its_schedule_and_its_verdict(
    optimizer, scheduler, is_replayed
):
    def before(trainer):
        trainer.veto("pre_optimizer_step", lambda event: (event.norm > 0) & (event.step == 9))

    capture, trainer, _ = both(
        Net,
        packs=lambda: [Fused(queue_on_cpu=True), ClipNorm(0.5)],
        before=before,
        optimizer=optimizer,
        scheduler=lambda o, n: scheduler(o, n),
        tolerance=1e-6,
    )
    assert trainer.state.updates == 11
    # The norm, and two groups unless their momentum is on a schedule too.
    assert (capture.updates.replays >= 3 * 7) == is_replayed
    assert capture.updates.replays >= 7


@pytest.mark.ranks(2)
@each(
    ["ddp", "ddp-one-hop", "ddp-torch", "zero1", "oss", "sddp", "zero2", "fsdp"],
    soak=["ddp-one-hop", "oss", "zero2"],
)
def test_on_two_ranks(backend):
    # The last window leaves one rank a filler.
    data = list(loader(69))
    capture, *_ = both(data=data, packs=lambda: [pack(backend)], accumulate=2, tolerance=1e-6)
    assert bool(capture.replayed) == (backend not in ("zero2", "fsdp")), capture.eager
    if backend.startswith("ddp"):  # the norm and two groups, on gradients in the buckets
        assert capture.updates.replays >= 3 * 2


@pytest.mark.parametrize("queue_on_cpu", [False, True])
def test_a_resume_is_exact(tmp_path, queue_on_cpu):
    def run(folder, steps):
        packs = [
            capture := Capture(),
            Checkpoint(folder, 4),
            JSONLogger(folder),
            Fused(queue_on_cpu),
        ]
        (trainer := quiet(noisy(), packs=packs)).fit(DATA, steps=steps)
        assert capture.replayed >= 2
        return trainer

    run(tmp_path / "stopped", 6)
    assert_same(run(tmp_path / "stopped", 12), run(tmp_path / "whole", 12), tolerance=ROUNDING)


def counting_backend(runs):
    def backend(graph, inputs):
        def run(*arguments):
            runs.append(graph)
            return graph(*arguments)

        return run

    torch.compiler.reset()
    return Compile(backend=backend)


@pytest.mark.cpu
def test_on_a_cpu_compiled_code_stays_compiled(caplog):
    runs = []
    capture, *_ = both(packs=lambda: [counting_backend(runs)])
    assert (capture.replayed, len(runs)) == (0, 2 * len(DATA))
    assert "runs compiled code, which only a GPU can record" in caplog.text


def test_beside_compile_no_real_pass_runs_uncompiled(monkeypatch):
    """So a resumed run, which warms up again, is exact. A CPU takes the GPU's way here."""

    def before(trainer):
        runs.clear()
        counts.append(record(trainer, "post_step", lambda event: len(runs)))

    monkeypatch.setattr("evtrain_plugins.capture.cpu.CpuGraphs.records_compiled_code", True)
    runs, counts = [], []
    capture, *_ = both(packs=lambda: [counting_backend(runs)], before=before)
    assert (capture.replayed, counts[0][:3]) == (9, [1, 2, 3])


@pytest.mark.parametrize("first_step", [0, 6])
def test_a_handler_may_hook_the_gradient_of_another_output(first_step):
    def hook(event):
        event.output["prediction"].register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        event.output["prediction"].retain_grad()

    def before(trainer):
        is_due = lambda event: event.step >= first_step  # noqa: E731
        trainer.on("pre_backward", hook, when=is_due)
        read = lambda event: event.output["prediction"].grad  # noqa: E731
        kept.append(record(trainer, "post_backward", read, when=is_due))

    kept = []
    capture, *_ = both(loss=with_prediction, before=before)
    torch.testing.assert_close(*kept, atol=ROUNDING, rtol=0)
    assert capture.replayed


def test_a_users_wrapper_for_fillers_is_not_taken_for_machinery():
    def before(trainer):
        @trainer.wrap("backward", fillers=True)
        def halve(event, proceed):
            event.loss.register_hook(lambda gradient: gradient / 2)
            proceed()

    assert both(before=before)[0].replayed == 9


def test_a_hard_failure_of_cuda_replaces_the_generator_and_drops_all_graphs():
    with mock.patch("evtrain_plugins.capture.cuda.torch.cuda") as cuda:
        cuda.graph.return_value.__exit__.side_effect = torch.AcceleratorError("invalidated")
        cuda.stream.return_value.__exit__.return_value = False
        graphs = CudaGraphs(torch.device("cuda", 0), drop := mock.Mock())
        with (
            mock.patch("evtrain_plugins.capture.cuda.clear_cublas_workspaces"),
            pytest.raises(torch.AcceleratorError),
        ):
            graphs.record(list, shares_pool=False)
    generator = cuda.default_generators[0]
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())
    cuda.set_sync_debug_mode.assert_called_with(cuda.get_sync_debug_mode())
    drop.assert_called_once()


def test_a_guard_may_ask_for_an_eager_pass_and_the_trace_shows_why():
    trainer = quiet(Net(), packs=[capture := Capture(), trace := Trace()])
    trainer.veto("pre_replay", lambda event: "I want to look", once=6)
    trainer.fit(DATA)
    assert capture.replayed == 8
    vetoes = [(span.step, span.veto) for span in trace.spans() if span.veto]
    assert vetoes == [*((step, "it is warming up") for step in (1, 2, 3)), (6, "I want to look")]


@pytest.mark.parametrize(
    "kind",
    ["gpt2", "lora", *(pytest.param(kind, marks=pytest.mark.soak) for kind in ("llama", "t5"))],
)
def test_transformers_models(kind):
    def build():
        if kind != "lora":
            return language.build(kind)
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(language.build("llama"), peft.LoraConfig(lora_dropout=0.1))

    data = language.padded(5) * 2
    capture, *_ = both(build, language.loss, data, tolerance=1e-5, fit={"val": data})
    assert capture.replayed >= 3 + 3, capture.eager
