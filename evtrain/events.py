"""What handlers receive. Fields are fixed, so a misspelt one is an error."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.bus import BaseEvent
from evtrain.data.batches import first_tensor_size
from evtrain.data.feed import Feed
from evtrain.parallel.gradients import Gradients
from evtrain.parallel.layout import Layout
from evtrain.parallel.layout import LossFunction as LossFunction


@dataclass(slots=True, eq=False, kw_only=True)
class Event(BaseEvent):
    """The base class of all events, including your own.

    `step` and `epoch` are how many steps and epochs were finished before the event.
    """

    trainer: Any  # the Trainer, which is built on events and so cannot be named here
    step: int
    epoch: int

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.trainer.model
        return model

    @property
    def count(self) -> int:
        """The number of the step that this event is part of or follows, from 1, as logs show it."""
        return self.step + 1

    def where(self) -> str:
        return f"{self._when()}, on rank {self.trainer.world.rank}"

    def _when(self) -> str:
        return f"step {self.count}"


def _after_step(event: Event) -> str:
    return f"the end of step {event.step}" if event.step else "the start"


@dataclass(slots=True, eq=False, kw_only=True)
class _AfterStepEvent(Event):
    """An event that comes between steps, and so has the number of the step before it."""

    @property
    def count(self) -> int:
        return self.step

    _when = _after_step


@dataclass(slots=True, eq=False, kw_only=True)
class PrepareEvent(Event):
    """A stage in preparing the model, which changes it in place. The last gives the `layout`."""

    layout: Layout | None = None


@dataclass(slots=True, eq=False, kw_only=True)
class InitializeEvent(Event):
    """A `module` from the meta device, by `name`, after its children.

    `tensors` are those in it and below it that have just been given memory, by their full names.
    """

    module: nn.Module
    name: str
    tensors: dict[str, Tensor]


@dataclass(slots=True, eq=False, kw_only=True)
class FitEvent(Event):
    """A call of `fit`, with its limits. `steps_per_epoch` is None for data without a length."""

    epochs: int | None
    steps: int | None
    steps_per_epoch: int | None
    data: Iterable[Any]
    validates: bool

    @property
    def last_step(self) -> int | None:
        """The value of `state.step` at which the limits will be met, if that is known."""
        state = self.trainer.state
        limits = [] if self.steps is None else [self.steps]
        if self.epochs is not None and self.steps_per_epoch is not None:
            limits.append(state.epoch_began + (self.epochs - state.epoch) * self.steps_per_epoch)
        return min(limits, default=None)

    _when = _after_step


@dataclass(slots=True, eq=False, kw_only=True)
class EpochEvent(Event):
    """The start or the end of an epoch. `every` and `once` count epochs."""

    @property
    def count(self) -> int:
        return self.epoch + 1

    def _when(self) -> str:
        return f"epoch {self.count}"


@dataclass(slots=True, eq=False, kw_only=True)
class FetchEvent(Event):
    """The wait for data. The stage's result is `batches`: `wanted` of them, or fewer at the end."""

    wanted: int
    training: bool
    batches: list[Any] | None = None
    # For the default handler. With `look_ahead`, it may also find the `following` batch.
    feed: Feed
    look_ahead: bool = False
    following: Any = None


@dataclass(slots=True, eq=False, kw_only=True)
class StepEvent(Event):
    """One step. It trains on this rank's `batches`, and `weight` is the total over all ranks.

    If the step has been dropped, `reason` says why. The `step` stage runs once for each `phase`. A
    wrapper of that stage may set `pieces`, to have each batch cut into that many smaller ones.
    """

    weight: float
    reason: str | None = None
    phase: str | None = None
    pieces: int = 1
    # A handler that has seen the batches may have changed them, after one was copied ahead.
    batches_seen: bool = False
    _batches: list[Any]
    _metrics: Callable[[], Mapping[str, float]]

    @property
    def batches(self) -> list[Any]:
        self.batches_seen = True
        return self._batches

    @property
    def size(self) -> int:
        """How many entries the first tensors of this rank's batches have, as a measure of work."""
        return sum(map(first_tensor_size, self._batches))

    @property
    def last_phase(self) -> bool:
        """Whether no other phase follows `phase` in this window."""
        phases = self.trainer.phases
        return bool(
            len(phases) == 1
            or self.phase == [p for p in phases if not self.count % p.every][-1].name
        )

    @property
    def metrics(self) -> Mapping[str, float]:
        """This rank's values so far. Reading one waits for the device, but for no other rank."""
        return self._metrics()


@dataclass(slots=True, eq=False, kw_only=True)
class BatchEvent(Event):
    """One micro-batch. The `forward` stage calls `fn(model, batch)`, and stores the `output`.

    In training, `share` is the batch's fraction of the window's weight, and `last` marks the
    micro-batch whose backward pass averages the gradients over the ranks. You can set `loss_scale`,
    `retain_graph` and `create_graph` before the backward pass. A handler that hooks into the
    forward pass should set `eager` before it, so that `Capture` runs it and does not replay it.
    """

    batch: Any
    fn: LossFunction
    weight: float
    share: float = 1.0
    index: int = 0
    last: bool = True
    filler: bool = False
    phase: str | None = None
    training: bool = True
    output: Any = None
    loss_scale: float = 1.0
    retain_graph: bool | None = None
    create_graph: bool = False
    eager: bool = False

    @property
    def loss(self) -> Tensor:
        """The user's own, unscaled loss. Assign to it to change what is optimised and logged."""
        output = self.output
        is_mapping = not isinstance(output, Tensor) and isinstance(output, Mapping)
        loss: Tensor = output.get("loss") if is_mapping else output
        return loss

    @loss.setter
    def loss(self, loss: Tensor) -> None:
        self.output = {**self.output, "loss": loss} if isinstance(self.output, Mapping) else loss

    @property
    def count(self) -> int:
        return (self.step if self.training else self.index) + 1

    def where(self) -> str:
        filler = ", in a filler batch, which skips wrappers that lack fillers=True"
        return Event.where(self) + (filler if self.filler else "")

    def _when(self) -> str:
        return f"{'step' if self.training else 'evaluation batch'} {self.count}"


@dataclass(slots=True, eq=False, kw_only=True)
class BackwardEvent(Event):
    """`loss` is what to differentiate: it already holds the batch's share and the loss scale.

    The pass is `final` if it is the window's last, and no handler of any rank could change its
    gradients before they are finished. A backend may then reduce them as they come.
    """

    loss: Tensor
    batch: Any
    last: bool
    final: bool
    filler: bool
    retain_graph: bool | None
    create_graph: bool
    phase: str | None


@dataclass(slots=True, eq=False, kw_only=True)
class UpdateEvent(Event):
    """The update of one window, from its finished gradients to the step of `optimizer`.

    `closure()` evaluates the window again, leaves its gradients, and returns its loss.
    """

    gradients: Gradients
    optimizer: Optimizer
    optimizers: list[Optimizer]
    closure: Callable[[], Tensor]
    phase: str | None
    _add_answer: Callable[[Any, Any], None]
    _default_step: Callable[["UpdateEvent"], None]

    @property
    def last(self) -> bool:
        """Whether `optimizer` is the last of the `optimizers`, which step together."""
        return self.optimizer is self.optimizers[-1]

    @property
    def grad_norm(self) -> float:
        """The global 2-norm before clipping. It is safe to read on one rank alone."""
        return self.gradients.reading().read()

    @property
    def norm(self) -> Tensor:
        """`grad_norm` as a tensor on the device, for a guard that does not make the host wait."""
        return self.gradients.reading().tensor

    def collects(self, verdict: object, guard: Any) -> bool:
        self._add_answer(verdict, guard)
        return True

    def step_optimizer(self) -> None:
        """What the `optimizer_step` stage does by default, for a replacement to fall back on."""
        self._default_step(self)

    def grad(self, name: str) -> Tensor | None:
        """A copy of a parameter's whole gradient. Call it on all ranks together."""
        return self.gradients.read(name)

    def set_grad(self, name: str, value: Tensor) -> None:
        """Overwrite a parameter's whole gradient. Call it on all ranks together."""
        self.gradients.write(name, value)


@dataclass(slots=True, eq=False, kw_only=True)
class NormEvent(Event):
    """The stage's result is `norm`, the global gradient norm of order `norm_type`."""

    norm_type: float
    norm: Tensor | None = None


class EvalMetrics(dict[str, float]):
    """Metrics by their own names. The names that logs give them, with "val/", work too."""

    def __missing__(self, name: str) -> float:
        if not name.startswith("val/"):
            raise KeyError(name)
        return self[name.removeprefix("val/")]


@dataclass(slots=True, eq=False, kw_only=True)
class EvalEvent(_AfterStepEvent):
    """A pass over data without gradients. `metrics` is filled at its end, unless `predicting`.

    It is `validating` if `fit` began it.
    """

    predicting: bool
    validating: bool
    metrics: dict[str, float]


@dataclass(slots=True, eq=False, kw_only=True)
class MetricsEvent(_AfterStepEvent):
    """The mean of each metric over all ranks, after `step` steps."""

    metrics: dict[str, float]
    # The values for each listener that is due, by its `every`. None for those of no window.
    _rows: dict[int, dict[str, float]] | None = None
    every_by_default: ClassVar[int | None] = 1

    def sampled(self, every: int) -> Self | None:
        """The values of the steps in the listener's own interval."""
        if self._rows is None:
            return self
        row = self._rows.get(every)
        return replace(self, metrics=dict(row), _rows=None) if row else None


@dataclass(slots=True, eq=False, kw_only=True)
class TurnEvent(_AfterStepEvent):
    """A moment between steps, when it is safe to save. `every` and `once` count finished steps."""

    in_fit: bool


class CheckpointValues(dict[Any, Any]):
    """Values that handlers add to a checkpoint.

    Rank 0's entries are stored, and all ranks load them. Each rank has its own `per_rank` entries.
    """

    def __init__(self, *values: Any) -> None:
        super().__init__(*values)
        self.per_rank: dict[Any, Any] = {}


@dataclass(slots=True, eq=False, kw_only=True)
class CheckpointEvent(_AfterStepEvent):
    """A checkpoint at `path`, being saved or loaded. `metrics` are noted in its manifest."""

    path: str
    checkpoint: CheckpointValues
    metrics: Mapping[str, float] = field(default_factory=dict)
    wait: bool = True
    then: Callable[[], None] | None = None


@dataclass(slots=True, eq=False, kw_only=True)
class ExceptionEvent(Event):
    """An error is on its way out of the trainer. Other ranks may be gone: run no collective."""

    error: BaseException
