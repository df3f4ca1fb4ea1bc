"""freeze, unfreeze and set_lr: asked for at any time, and made between windows on all ranks."""

import math
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from torch import nn

from evtrain.errors import ConfigError, unknown
from evtrain.loop.job import Job
from evtrain.loop.modes import SwitchedModes
from evtrain.parallel.layout import Layout, own_name
from evtrain.torch_internals import BatchNorm


class Changes:
    """During training, requests wait in `pending` until the next window, so one rank may ask."""

    def __init__(self, trainer: Job) -> None:
        self._trainer = trainer
        self.training = False
        self.modes = SwitchedModes(trainer.model)
        self.pending: list[tuple[Any, ...]] = []
        self._frozen: set[str] = set()  # by `freeze`, and so thawed by a bare `unfreeze`
        self._touched: set[str] = set()  # ever frozen or thawed here, and so noted in checkpoints
        self._at_first: dict[str, bool] = {}
        self._trained: set[str] = set()  # now or earlier; an exported adapter must hold these
        self._batch_counts: dict[str, int] = {}

    def note_start(self, layout: Layout) -> None:
        """Note what the script itself made trainable, which a checkpoint does not override."""
        self._at_first = {name: layout.parameters[name].requires_grad for name in layout.names}
        self._batch_counts = _batch_counts(layout)

    def note_trained(self) -> None:
        """Call it before a step whenever other parameters may be trained than before."""
        layout = self._trainer.layout
        self._trained.update(n for n in layout.assigned if layout.parameters[n].requires_grad)

    def state_dict(self) -> dict[str, Any]:
        self.note_trained()
        counts = _batch_counts(self._trainer.layout).items()
        self._trained.update(key for key, n in counts if n != self._batch_counts.get(key))
        trainable = {
            name: parameter.requires_grad
            for name, parameter in self._parameters().items()
            if name in self._touched or self._at_first.get(name) is (not parameter.requires_grad)
        }
        return {
            "frozen": self._frozen,
            "trainable": trainable,
            "trained": sorted(self._trained),
            "modes": self.modes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Repeat what the saved run froze and unfroze. The rest stays as the script set it."""
        parameters = self._parameters()
        self._trained.update(state["trained"] or ())
        self.modes.load_state_dict(state["modes"] or {})
        undone = self._at_first if self._trainer.state.step else {}
        frozen = dict.fromkeys(state["frozen"], False)
        for name, trainable in (undone | frozen | state["trainable"]).items():
            parameters[name].requires_grad_(trainable)
        thawable = self._frozen | frozen.keys()
        self._frozen = {name for name in thawable if not parameters[name].requires_grad}
        self.pending, self._touched = [], self._touched | state["trainable"].keys()

    def freeze(self, patterns: tuple[str, ...]) -> None:
        self._ask("_freeze", self._matching(patterns or ("*",)))

    def unfreeze(self, patterns: tuple[str, ...]) -> None:
        names = self._matching(patterns) if patterns else None
        for name in names or ():
            if not self._is_optimised(name):
                raise ConfigError(
                    f"{name} is in no optimizer, so thawing would not train it. Build the "
                    "optimizer on all parameters, or call its add_param_group first."
                )
        self._ask("_unfreeze", names)

    def set_lr(self, value: float, phase: str | None) -> None:
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not 0 < float(value) < math.inf
        ):
            raise ConfigError(f"set_lr was given {value!r}. Give a finite number above zero.")
        names = [each.name for each in self._trainer.phases if each.name]
        if phase is not None and phase not in names:
            raise unknown("phase", phase, names)
        self._ask("_set_lr", float(value), phase)

    def apply(self) -> None:
        """Make the changes that any rank has asked for. Call it on all ranks together."""
        own, self.pending = self.pending, []
        requests = [asked for asked in self._trainer.world.distinct("making changes", own) if asked]
        if any(asked != requests[0] for asked in requests):
            raise ConfigError(
                "The ranks asked for different changes with freeze, unfreeze or set_lr. Ask for "
                "the same on all, or on one rank only."
            )
        for method, *arguments in requests[0] if requests else ():
            getattr(self, method)(*arguments)

    def _ask(self, method: str, *arguments: Any) -> None:
        if self.training:
            self.pending.append((method, *arguments))
        else:
            getattr(self, method)(*arguments)

    def _parameters(self) -> dict[str, nn.Parameter]:
        if self._trainer.prepared:
            return self._trainer.layout.parameters
        named = self._trainer.model.named_parameters(remove_duplicate=False)
        return {own_name(name): parameter for name, parameter in named}

    def _matching(self, patterns: tuple[str, ...]) -> list[str]:
        """A pattern also matches all that is inside a module which it names."""
        names, matched = list(self._parameters()), set()
        for pattern in patterns:
            found = {
                n for n in names if fnmatchcase(n, str(pattern)) or fnmatchcase(n, f"{pattern}.*")
            }
            if not found:
                raise unknown("parameter pattern", pattern, names)
            matched |= found
        return sorted(matched)

    def _is_optimised(self, name: str) -> bool:
        trainer, parameter = self._trainer, self._parameters()[name]
        if trainer.prepared and trainer.layout.canonical[name] in trainer.layout.assigned:
            return True
        groups = (group for each in self._trainer.optimizers for group in each.param_groups)
        return any(parameter is held for group in groups for held in group["params"])

    def _freeze(self, names: list[str]) -> None:
        parameters = self._parameters()
        for name in names:
            if parameters[name].requires_grad:
                parameters[name].requires_grad_(False)
                self._frozen.add(name)
                self._touched.add(name)

    def _unfreeze(self, names: list[str] | None) -> None:
        parameters = self._parameters()
        for name in sorted(self._frozen) if names is None else names:
            parameters[name].requires_grad_(True)
            self._touched.add(name)
        self._frozen = {name for name in self._frozen if not parameters[name].requires_grad}

    def _set_lr(self, value: float, phase: str | None) -> None:
        phases = [each for each in self._trainer.phases if phase in (None, each.name)]
        optimizers = list(dict.fromkeys(o for each in phases for o in each.optimizers))
        current = float(optimizers[0].param_groups[0]["lr"])
        if not current:
            raise ConfigError(
                "The learning rate is zero now, as at the start of a warm-up, so set_lr cannot "
                "tell how to rescale the schedule. Call it a step later."
            )
        self._trainer.schedules.rescale(optimizers, value / current)


def _batch_counts(layout: Layout) -> dict[str, int]:
    """How many batches have gone into each BatchNorm's running mean, by the mean's key."""
    if not any(isinstance(module, BatchNorm) for module in layout.model.modules()):
        return {}
    return {
        key.replace("num_batches_tracked", "running_mean"): int(count)
        for key, count in layout.state_entries().items()
        if key.endswith("num_batches_tracked")
    }
