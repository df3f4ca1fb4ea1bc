"""What a replay would freeze runs eagerly, is recorded anew, or is an error that names its line."""

import collections
import contextvars
import gc
import inspect
import itertools
import os
import queue
import random
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import evtrain
from evtrain import ConfigError
from evtrain_plugins import Capture, Checkpoint, OwnLosses, Precision, SetAttribute
from tests.helpers import Net, assert_same, mse, quiet
from tests.plugins.test_capture import DATA, ROUNDING, both, noisy

HERE = "test_capture_traps.py"


def python_draw():
    return lambda model, batch: mse(model, batch) * (2 if random.random() < 0.1 else 1)


def numpy_draw():
    return lambda model, batch: mse(model, batch) * (2 if numpy.random.rand() < 0.1 else 1)


def own_draw():
    generator = numpy.random.default_rng(0)
    return lambda model, batch: mse(model, batch) * (2 if generator.random() < 0.1 else 1)


def torch_draw():
    return lambda model, batch: mse(model, batch) * (2 if torch.rand(()) < 0.1 else 1)


def counter():
    calls = 0

    def loss(model, batch):
        nonlocal calls
        calls += 1
        return mse(model, batch) * (1 if calls < 9 else 2)

    return loss


def hidden_counter():
    calls = itertools.count(1)
    return lambda model, batch: mse(model, batch) / next(calls)


def item():
    return lambda model, batch: mse(model, batch) / mse(model, batch).item()


def tolist():
    return lambda model, batch: mse(model, batch) * (2 if batch[0].tolist()[0][0] > 1 else 1)


def mask():
    return lambda model, batch: model(batch[0])[batch[1] > -1].square().mean()


def memory():
    kept = [None]

    def loss(model, batch):
        prediction, before = model(batch[0]), kept[0]
        kept[0] = prediction.detach()
        return F.mse_loss(prediction, batch[1] if before is None else before)

    return loss


def in_place():
    return lambda model, batch: F.mse_loss(model(batch[0].mul_(0.5)), batch[1])


def closed_over_weight():
    weights = []

    def loss(model, batch):
        weights[:] = weights or [model.head.weight]
        return mse(model, batch) + 1e-6 * weights[0].square().sum()

    return loss


def own_backward():
    def loss(model, batch):
        mse(model, batch).backward()
        return mse(model, batch)

    return loss


def checkpointed_dropout():
    dropout = nn.Dropout(0.01)
    return lambda model, batch: checkpoint(
        lambda x: dropout(model(x).repeat(9, 9)).square().mean(), batch[0], use_reentrant=False
    )


def with_gradient_hook(hook):
    def loss(model, batch):
        (value := mse(model, batch)).register_hook(hook)
        return value

    return loss


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (python_draw, "draws from Python's generator"),
        (numpy_draw, "draws from NumPy's generator"),
        (own_draw, "draws from generator"),
        (torch_draw, "reads a tensor's values on the host"),
        (counter, "changes calls"),
        (hidden_counter, "with other numbers, each time"),
        (item, "reads a tensor's values on the host"),
        (tolist, "reads a tensor's values on the host"),
        (mask, "reads a tensor's values on the host"),
        (memory, "changes kept[0]"),
        (in_place, "changes the batch in place"),
        (closed_over_weight, "reaches model.head.weight other than through the model"),
        (own_backward, "runs a backward pass itself"),
        (checkpointed_dropout, "as checkpointing a block with dropout does"),
    ],
)
def test_it_runs_eagerly_and_says_once_where_and_why(make, cause, caplog):
    trainers = []
    for packs in ([capture := Capture()], []):
        trainers.append(quiet(Net(), make(), packs=packs))
        evtrain.seed(1)
        trainers[-1].fit([(x.clone(), y) for x, y in DATA], epochs=2)
    assert_same(*trainers, tolerance=ROUNDING)
    assert capture.replayed == 0
    (message,) = caplog.messages
    lines, first = inspect.getsourcelines(make)
    assert any(f"{HERE}:{first + offset} " in message for offset in range(len(lines)))
    assert cause in message
    assert cause in trainers[0].explain()


def test_what_a_backward_pass_does_besides_gradients_goes_on(caplog):
    total, kept = torch.zeros((), device=evtrain.world().device), queue.SimpleQueue()
    both(loss=with_gradient_hook(lambda gradient: total.add_(gradient) * 0 + gradient))
    both(loss=with_gradient_hook(lambda gradient: kept.put(gradient * 2)))
    assert total == 2 * len(DATA)
    assert kept.qsize() >= 2 * len(DATA)
    assert "changes a tensor in place" in caplog.messages[0]
    assert "makes a tensor that is kept" in caplog.messages[1]


def test_noise_in_the_backward_pass_and_a_cache_of_casts_are_replayed():
    def cached(model, batch):
        with torch.autocast(batch[0].device.type, torch.bfloat16, cache_enabled=True):
            return mse(model, batch)

    assert both(loss=with_gradient_hook(lambda g: g + torch.rand_like(g)))[0].replayed == 9
    assert both(loss=cached, packs=lambda: [Precision("bf16-mixed")])[0].replayed == 9


def test_a_failed_recording_names_its_line_and_other_functions_go_on(caplog):
    def score(model, batch):
        if model.head.weight is not weight[-1]:  # a recording has leaves of its own
            raise RuntimeError("not while recording")
        return mse(model, batch)

    def before(trainer):
        weight.append(trainer.model.head.weight)
        trainer.on("post_step", lambda event: trainer.evaluate(DATA, score), once=6)

    weight = []
    capture, *_ = both(Net, before=before)
    assert capture.replayed == 9
    assert f"{HERE}:{score.__code__.co_firstlineno + 2} failed (not while" in caplog.text


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.factor, self.by_name = noisy(), 1.0, {"default": 1.0}
        self.config = types.SimpleNamespace(shift=0.0)

    def forward(self, x):
        return self.inner(x) * self.factor * self.by_name["default"] + self.config.shift


def moved(model):
    model.inner[0].weight.data = model.inner[0].weight.data * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "factor", 2.0),
        lambda model: model.by_name.update(default=2.0),
        lambda model: setattr(model.config, "shift", 1.0),
        lambda model: setattr(model.inner[2], "p", 0.5),
        lambda model: model.inner[1].eval(),
        lambda model: model.inner[0].requires_grad_(False),
        lambda model: setattr(model.inner[1], "running_mean", model.inner[1].running_mean + 1),
        lambda model: model.inner[0].register_forward_hook(lambda module, x, y: y.relu()),
        moved,
    ],
)
def test_after_a_change_to_the_model_it_is_recorded_anew(change):
    def before(trainer):
        trainer.on("post_step", lambda event: change(event.model), once=6)

    capture, *_ = both(Scaled, before=before)
    assert capture.replayed == 3 + 3


SETTINGS = {"factor": 1}


def test_so_it_is_after_a_change_to_what_the_function_names():
    options = types.SimpleNamespace(loss=types.SimpleNamespace(power=1))

    def helper(value):
        return value**options.loss.power

    def before(trainer):
        SETTINGS["factor"], options.loss.power = 1, 1
        trainer.on("post_step", lambda event: SETTINGS.update(factor=2), once=4)
        trainer.on("post_step", lambda event: setattr(options.loss, "power", 2), once=8)

    capture, *_ = both(loss=lambda m, b: helper(mse(m, b)) * SETTINGS["factor"], before=before)
    assert capture.replayed == 3


def test_what_changes_at_every_step_is_named(caplog):
    def loss(model, batch):
        return mse(model, batch) * (1 if model.trainer.state.step < 20 else 2)

    def before(trainer):
        trainer.model.trainer = trainer

    both(Scaled, loss, before=before, fit={"epochs": 2})
    both(Scaled, packs=lambda: [SetAttribute("factor", lambda state: 1 / (1 + state.step))])
    assert ["trainer.state.step" in caplog.messages[0], "model.factor" in caplog.messages[1]] == [
        True
    ] * 2


def test_a_tensor_that_is_filled_in_place_is_replayed():
    def build():
        (model := Scaled()).factor = torch.ones((), device=evtrain.world().device)
        return model

    ramp = lambda: [SetAttribute("factor", lambda state: 1 / (1 + state.step))]  # noqa: E731
    assert both(build, packs=ramp)[0].replayed == 9


def test_tensors_that_hooks_and_modules_keep_are_never_stale(caplog):
    class Own(nn.Linear):
        def forward(self, x):
            self.loss = (y := super().forward(x)).abs().mean()
            return y

    def hooked():
        collected.append(own := [None] * 1000)
        places = itertools.count()
        (model := Net()).head.register_forward_hook(
            lambda m, x, y: own.__setitem__(next(places), y.detach())
        )
        return model

    collected = []
    both(lambda: nn.Sequential(Net(), Own(3, 3)), OwnLosses(mse))
    both(hooked)
    torch.testing.assert_close(*(each[:12] for each in collected))
    assert "makes a tensor that is kept after the pass" in caplog.messages[1]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * -context.strength, None


class Scheduled(torch.autograd.Function):
    strength = 1

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * Scheduled.strength


def installed(source):
    """A module that seems to have been installed with pip."""
    module = types.ModuleType("library")
    module.__file__ = torch.__file__.replace("torch/__init__", "library")
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def by_variable(monkeypatch):
    factor = lambda: float(os.getenv("STRENGTH", "1"))  # noqa: E731
    return lambda m, b: mse(m, b) * factor(), lambda n: monkeypatch.setenv("STRENGTH", str(n))


def by_argument(monkeypatch):
    def helper(value, given):
        return value * given.strength

    options = types.SimpleNamespace()
    return lambda m, b: helper(mse(m, b), options), lambda n: setattr(options, "strength", n)


def by_new_attribute(monkeypatch):
    def change(n):
        vars(options).clear() if n == 1 else setattr(options, "strength", n)

    options = types.SimpleNamespace()
    return lambda m, b: mse(m, b) * getattr(options, "strength", 1), change


def by_library(monkeypatch):
    library = installed("def scale(x): return x * _strength")
    return lambda m, b: library.scale(mse(m, b)), lambda n: setattr(library, "_strength", n)


def by_backward(monkeypatch):
    return (
        lambda m, b: Scheduled.apply(mse(m, b)),
        lambda n: monkeypatch.setattr(Scheduled, "strength", n),
    )


def by_array(monkeypatch):
    factors = numpy.ones(1000)
    return lambda m, b: mse(m, b) * float(factors[0]), factors.fill


def by_wrapped_values(monkeypatch):
    variable = contextvars.ContextVar("options")
    variable.set(options := collections.UserDict())
    return lambda m, b: mse(m, b) * variable.get()["k"], lambda n: options.update(k=n)


@pytest.mark.parametrize(
    "make",
    [
        by_variable,
        by_argument,
        by_new_attribute,
        by_library,
        by_backward,
        by_array,
        by_wrapped_values,
    ],
)
def test_so_it_is_after_a_change_to_what_any_function_of_the_pass_reads(make, monkeypatch):
    def before(trainer):
        change(1)
        trainer.on("post_step", lambda event: change(2), once=6)

    loss, change = make(monkeypatch)
    assert both(Net, loss, before=before)[0].replayed == 3 + 3


def reading_a_file(folder, where="forward", packs=()):
    """A trainer whose loss changes after 8 steps, in a way that no Python value shows."""

    def loss(model, batch):
        strength = 1.0 + os.path.exists(flag)  # noqa: PTH110
        if where == "backward":
            return Reverse.apply(mse(model, batch), strength)
        return mse(model, batch) * strength

    flag = str(folder / "flag")
    trainer = quiet(Net(), loss, packs=[Capture(), *packs])
    trainer.on("post_step", lambda event: (folder / "flag").touch(), once=8)
    return trainer, loss.__code__.co_firstlineno + (4 if where == "forward" else 0)


@pytest.mark.parametrize("steps", [12, 40])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_change_that_nothing_foresaw_is_an_error_that_names_the_line(steps, where, tmp_path):
    trainer, line = reading_a_file(tmp_path, where)
    with pytest.raises(ConfigError, match=rf"out of date: .*{HERE}:{line} now .* Steps since 3 "):
        trainer.fit(DATA, steps=steps)
    assert trainer.state.step == min(steps, 19)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_such_a_change_reaches_no_checkpoint(tmp_path, precision):
    checkpoints = Checkpoint(tmp_path / "run", every=5)
    trainer, _ = reading_a_file(tmp_path, packs=[checkpoints, precision])
    with pytest.raises(ConfigError, match="Steps since 5 "):
        trainer.fit(DATA)
    trainer.wait_for_save()
    assert (trainer.state.step, checkpoints.latest.endswith("5")) == (10, True)


def test_nor_an_export(tmp_path):
    trainer, _ = reading_a_file(tmp_path)
    trainer.on("between_steps", lambda event: trainer.export(tmp_path / "out"), once=10)
    with pytest.raises(ConfigError, match="out of date"):
        trainer.fit(DATA)
    assert not (tmp_path / "out").exists()


def test_a_wrappers_context_is_not_taken_for_such_a_change(tmp_path, caplog):
    def attention(model, batch):
        x = model(batch[0])[None, None]
        return F.mse_loss(F.scaled_dot_product_attention(x, x, x)[0, 0], batch[1])

    def plainly(event, proceed):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            proceed()

    trainer = quiet(Net(), attention, packs=[capture := Capture(), Checkpoint(tmp_path, every=8)])
    trainer.wrap("forward", plainly)
    trainer.fit(DATA)
    assert capture.replayed == 9


def test_a_copy_between_devices_is_not_replayed(caplog):
    both(loss=lambda model, batch: mse(model, batch) + 0 * batch[0].to("meta").ndim)
    assert "copies a tensor between the host and the device" in caplog.text


def test_a_new_function_for_each_pass_and_a_batch_of_objects(caplog):
    def before(trainer):
        @trainer.wrap("forward")
        def anew(event, proceed):
            event.fn = lambda model, batch: mse(model, batch) * (1 + event.step % 2)
            proceed()

    both(before=before, fit={"epochs": 6})
    both(loss=lambda model, batch: mse(model, batch[:2]), data=[(*each, object()) for each in DATA])
    assert ["a new function" in caplog.messages[0], "holds a object" in caplog.messages[1]] == [
        True
    ] * 2


def test_a_cache_in_the_output_is_not_handed_out_stale():
    trainer = quiet(
        Net(),
        lambda m, b: {"loss": mse(m, b), "cache": types.SimpleNamespace(a=1)},
        packs=[Capture()],
    )
    trainer.on("post_backward", lambda event: event.output["cache"].a)
    with pytest.raises(ConfigError, match="cannot give back the SimpleNamespace"):
        trainer.fit(DATA)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(5, 3),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)),
        lambda: nn.Sequential(nn.LazyLinear(4), nn.RReLU(), nn.Linear(4, 3)),
        lambda: nn.Sequential(
            nn.Linear(5, 4), nn.TransformerEncoderLayer(4, 2, 8), nn.Linear(4, 3)
        ),
        lambda: nn.Sequential(
            nn.Unflatten(1, (1, 5)),
            nn.Conv1d(1, 3, 2),
            nn.InstanceNorm1d(3, track_running_stats=True),
            nn.MaxPool1d(4),
            nn.Flatten(),
        ),
    ],
)
def test_layers_with_ways_of_their_own(layer):
    def build():
        torch.manual_seed(0)
        return layer()

    def loss(model, batch):
        output = model(batch[0])
        return F.mse_loss(output[0] if isinstance(output, tuple) else output, batch[1])

    capture, *_ = both(build, loss, tolerance=1e-6)
    assert capture.replayed >= 8 or isinstance(build(), nn.LSTM), capture.eager


collections_seen = 0


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_pass(request):
    def count(phase, details):
        global collections_seen
        collections_seen += 1

    request.addfinalizer(lambda before=gc.get_threshold(): gc.set_threshold(*before))  # noqa: B008
    request.addfinalizer(lambda: gc.callbacks.remove(count))
    gc.callbacks.append(count)
    gc.set_threshold(10)
    quiet(Net(), packs=[capture := Capture()]).fit(DATA)
    assert capture.replayed == 9
    assert collections_seen
