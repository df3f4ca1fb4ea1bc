"""Phases: several losses, each with optimizers of its own, run in turn on every window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from evtrain.errors import ConfigError, check_function, require_count
from evtrain.parallel.layout import LossFunction


@dataclass(frozen=True)
class Paced:
    windows: int
    loss: LossFunction


def every(windows: int, loss: LossFunction) -> Paced:
    """Run a phase only in every so many windows: `{"generator": every(5, loss)}`."""
    require_count("every()'s number of windows", windows)
    return Paced(windows, loss)


@dataclass(eq=False, slots=True)
class Phase:
    """A trainer with one loss has one phase, whose name is None."""

    name: str | None
    loss: LossFunction
    optimizers: list[Optimizer]
    every: int = 1
    prefix: str = ""  # of its metrics' names


def form_phases(loss: Any, optimizer: Any) -> list[Phase]:
    if not isinstance(loss, Mapping) and not isinstance(optimizer, Mapping):
        check_function("loss", loss, "model", "batch")
        return [Phase(None, loss, _listed(optimizer))]
    keys = [list(part) if isinstance(part, Mapping) else None for part in (loss, optimizer)]
    if not keys[0] or not keys[1] or set(keys[0]) != set(keys[1]):
        raise ConfigError(
            f"loss has the phases {keys[0]}, and optimizer has {keys[1]}. Give both as mappings "
            "with the same keys."
        )
    phases = []
    for name, given in loss.items():
        paced = given if isinstance(given, Paced) else Paced(1, given)
        check_function(f"The loss of {name!r}", paced.loss, "model", "batch")
        if not isinstance(name, str) or not _listed(optimizer[name]):
            raise ConfigError(f"The phase {name!r} needs a name that is text, and an optimizer.")
        phases.append(Phase(name, paced.loss, _listed(optimizer[name]), paced.windows, f"{name}/"))
    return phases


def all_losses(phases: Sequence[Phase]) -> LossFunction:
    """What an evaluation computes: the one loss, or every phase's values under its name."""
    if phases[0].name is None:
        return phases[0].loss

    def losses(model: Any, batch: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for phase in phases:
            output = phase.loss(model, batch)
            named = output if isinstance(output, Mapping) else {"loss": output}
            values |= {f"{phase.prefix}{name}": value for name, value in named.items()}
        return values

    return losses


def _listed(optimizer: Any) -> list[Optimizer]:
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    return [each for each in given if each is not None]
