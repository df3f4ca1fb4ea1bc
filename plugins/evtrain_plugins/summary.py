"""A model's parameters: how many, which are frozen, and which train in eval mode."""

import sys
from collections import Counter
from dataclasses import dataclass

from torch import nn

from evtrain import ConfigError, Pack, Trainer, on
from evtrain.errors import printable, require_count
from evtrain.events import Event, TurnEvent

_WHOLE = "(model)"
_MOST_NAMES = 12


@dataclass(frozen=True)
class ModelSummary:
    """Counts of whole parameters, a tied one once. `str()` gives a table.

    `parts` has the total and the trainable count of each part of the model. `frozen` and
    `in_eval_mode` list the outermost modules that are wholly frozen, or trained in eval mode.
    """

    total: int
    trainable: int
    parts: dict[str, tuple[int, int]]
    frozen: list[str]
    in_eval_mode: list[str]

    def __str__(self) -> str:
        counts = [*self.parts.items(), ("total", (self.total, self.trainable))]
        table = [("", "parameters", "trainable")]
        table += [(printable(name), f"{total:,}", f"{live:,}") for name, (total, live) in counts]
        left, middle, right = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [f"{a:<{left}}  {b:>{middle}}  {c:>{right}}" for a, b, c in table]
        notes = {"frozen": self.frozen, "trainable, but in eval mode": self.in_eval_mode}
        for title, names in notes.items():
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            if names:
                lines.append(printable(f"{title}: {', '.join(names[:_MOST_NAMES])}{more}"))
        return "\n".join(lines)


def summarize(trainer: Trainer, depth: int = 1) -> ModelSummary:
    """Count the model's parameters by submodule, `depth` levels deep, alike under any sharding.

    If this is the trainer's first use, call it on all ranks.
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"summarize was given a {type(trainer).__name__}. Give it the Trainer.")
    require_count("The summary's depth", depth)
    layout = trainer.layout
    totals: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    for name in layout.names:
        part, size = ".".join(name.split(".")[:depth]), layout.shape(name).numel()
        totals[part] += size
        trained[part] += size * layout.parameters[name].requires_grad
    trains = {name: parameter.requires_grad for name, parameter in layout.parameters.items()}
    owners = {name.rpartition(".")[0] for name, is_trained in trains.items() if is_trained}
    holding = {module for owner in owners for module in _lineage(owner)}
    modes = _modes(trainer.model, {outer for name in trains for outer in _lineage(name)})
    in_eval_mode = {name: not training for name, training in modes.items() if name in holding}
    return ModelSummary(
        totals.total(),
        trained.total(),
        {part: (total, trained[part]) for part, total in totals.items()},
        _outermost({name: not is_trained for name, is_trained in trains.items()}),
        _outermost(in_eval_mode),
    )


class Summary(Pack):
    """Print `summarize(trainer, depth)` to standard error on rank 0, as training begins."""

    name = "summary"

    def __init__(self, depth: int = 1) -> None:
        require_count("The summary's depth", depth)
        self._depth = depth
        self._shown: ModelSummary | None = None

    def applies(self, trainer: Trainer) -> bool:
        return trainer.world.rank == 0

    @on("pre_train")
    def show_for_own_loop(self, event: TurnEvent) -> None:
        if not event.in_fit:
            self.show(event)

    # By now a resume has frozen what the checkpoint had frozen.
    @on("on_fit_start")
    def show(self, event: Event) -> None:
        summary = summarize(event.trainer, self._depth)
        if summary != self._shown:
            self._shown = summary
            print(summary, file=sys.stderr, flush=True)


def _modes(model: nn.Module, known: set[str]) -> dict[str, bool]:
    """Whether each module with parameters is in training mode, by its name without wrappers.

    The parts that a wrapper adds to a name are those not among `known`.
    """
    names: dict[str, str] = {}
    modes = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parent, _, child = path.rpartition(".")
        outer = names.get(parent, "")
        name = f"{outer}.{child}" if outer else child
        names[path] = name if name in known else outer
        if next(module.parameters(), None) is not None:
            modes[names[path]] = module.training
    return modes


def _lineage(name: str) -> list[str]:
    """The model, each module on the way to `name`, and that itself."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _outermost(marked: dict[str, bool]) -> list[str]:
    """For each marked name, the outermost one that has only marked names inside it."""
    mixed = {outer for name, mark in marked.items() if not mark for outer in _lineage(name)}
    found = (
        next((outer for outer in _lineage(name) if outer not in mixed), name)
        for name, mark in marked.items()
        if mark
    )
    return [name or _WHOLE for name in dict.fromkeys(found)]
