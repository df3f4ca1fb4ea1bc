"""A scheduler that its factory makes once the run's number of updates is known."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from evtrain.checkpoint.values import Encoder
from evtrain.distributed.world import world
from evtrain.errors import ConfigError
from evtrain.loop.phases import Phase
from evtrain.loop.rates import GROUP_RATES, rescale, set_rate

logger = logging.getLogger("evtrain")
Factory = Callable[[Optimizer, int], Any]
Rates = list[dict[str, float]]


class Planned:
    """It stands in for the scheduler from the start, so that a checkpoint can be loaded first."""

    def __init__(
        self, factory: Factory, optimizers: Sequence[Optimizer], index: int, phases: Sequence[Phase]
    ) -> None:
        self._factory, self._optimizers, self._index = factory, optimizers, index
        self._phases = phases
        self.scheduler: Any = None
        # What a scheduler was made for, and how far it has come. It is empty until there is one.
        self.state: dict[str, Any] = {}
        self._rate_was_set = False
        self.last: int | None = None  # where this trainer's run ends, whatever it loads

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizers[self._index]

    def step(self) -> None:
        self.state["updates"] += 1
        self._advance(self.state["updates"])

    def state_dict(self) -> dict[str, Any]:
        if self.scheduler is None:
            return dict(self.state)
        return self.state | {"scheduler": _state_of(self.scheduler)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_ours = all(self.state.get(key) == state.get(key) for key in ("first", "last", "began"))
        self.state = dict(state)
        if self.scheduler is not None and is_ours:
            self._load_scheduler()
        else:
            self.scheduler = None

    def plan(self, step: int, last: int | None) -> None:
        """Make the scheduler, unless it is there already and the run still ends at `last`."""
        state = self.state
        if last is None and (last := state.get("last")) is None:
            raise ConfigError(
                "The scheduler's factory must be told the number of updates, which train_step does "
                "not know. Call fit(), or pass the scheduler itself."
            )
        self.last = last
        if self.scheduler is not None and last == state["last"]:
            return
        now, first = self._rates(), state.get("first", step)
        settings = [dict(group) for group in self.optimizer.param_groups]
        began = self._make(state.get("rates", now), self._updates(first, last))
        if not state:
            self.state = {"first": first, "rates": now, "updates": 0, "factor": 1.0}
            self._warn_if_overridden(now[0]["lr"])
        elif (last, began) == (state["last"], state["began"]):
            for group, before in zip(self.optimizer.param_groups, settings, strict=True):
                group.update(before)
            self._set_rates(now)
            self._load_scheduler()
        else:
            self._replay(last, now[0]["lr"])
        self.state |= {"last": last, "began": began}

    def to_rescale(self, factor: float) -> list[Any]:
        """Note a `set_lr`, and return the scheduler that must follow it, if the run has begun."""
        if not self.state:
            self._rate_was_set = True
            return []
        self.plan(self.state["first"], None)  # after a load, it is not there yet
        self.state["factor"] *= factor
        return [self.scheduler]

    def _warn_if_overridden(self, rate: float) -> None:
        if self._rate_was_set and rate not in self._rates()[0].values() and world().rank == 0:
            logger.warning(
                f"set_lr asked for {rate:.3g}, but the scheduler's factory has chosen its own "
                "rates. To follow set_lr, it must read optimizer.param_groups[0]['lr']."
            )

    def _make(self, rates: Rates, updates: int) -> str:
        """Returns the new scheduler's settings, by which a change to the factory is noticed."""
        self._set_rates(rates)
        made = self._factory(self.optimizer, updates)
        by_update = not isinstance(made, ReduceLROnPlateau) and not getattr(made, "t_in_epochs", 0)
        if (
            not callable(getattr(made, "step", None))
            or isinstance(made, Optimizer)
            or not by_update
        ):
            raise ConfigError(
                f"The scheduler's factory gave a {type(made).__name__}. Return a scheduler that "
                "counts updates, and put any other beside the factory, in a list."
            )
        if getattr(made, "optimizer", self.optimizer) is not self.optimizer:
            raise ConfigError("The factory must build its scheduler on the optimizer it is given.")
        self.scheduler = made
        return repr(Encoder("").encode({"scheduler": _state_of(made)}))

    def _replay(self, last: int, rate: float) -> None:
        """Bring a new scheduler to where the run is."""
        self.state.pop("scheduler", None)
        with warnings.catch_warnings(action="ignore"):  # that no optimizer has stepped
            for update in range(self.state["updates"]):
                self._advance(update + 1)
        rescale([self.optimizer], [self.scheduler], self.state["factor"])
        if world().rank == 0:
            before, new_rate = self.state["last"], self._rates()[0]["lr"]
            change = "factory" if last == before else f"last step, from {before} to {last},"
            logger.warning(
                f"The schedule's {change} has changed, so it is made again. The learning rate goes "
                f"from {rate:.3g} to {new_rate:.3g}."
            )

    def _load_scheduler(self) -> None:
        stored = self.state.pop("scheduler")
        if hasattr(self.scheduler, "load_state_dict"):
            self.scheduler.load_state_dict(stored)

    def _advance(self, update: int) -> None:
        if hasattr(self.scheduler, "step_update"):  # timm's take the count
            self.scheduler.step_update(update)
        else:
            self.scheduler.step()

    def _updates(self, first: int, last: int) -> int:
        phases = [phase for phase in self._phases if self.optimizer in phase.optimizers]
        return sum(last // phase.every - first // phase.every for phase in phases)

    def _rates(self) -> Rates:
        groups = self.optimizer.param_groups
        return [{key: float(group[key]) for key in group.keys() & GROUP_RATES} for group in groups]

    def _set_rates(self, rates: Rates) -> None:
        # A group that has joined since keeps its own.
        for group, wanted in zip(self.optimizer.param_groups, rates, strict=False):
            for key in (group.keys() & GROUP_RATES) - wanted.keys():
                del group[key]
            for key, rate in wanted.items():
                set_rate(group, rate, key)


def _state_of(scheduler: Any) -> Any:
    return getattr(scheduler, "state_dict", dict)()
