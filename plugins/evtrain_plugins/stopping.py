"""Ending a fit before its limits: when a metric stops improving, or time is up."""

import logging
import math
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

from evtrain import ConfigError, Pack, Trainer, on, wrap
from evtrain.errors import best_mode, positive, printable, require_count, unknown
from evtrain.events import EvalEvent, Event, FitEvent, MetricsEvent, TurnEvent

logger = logging.getLogger("evtrain")


class _Stopper(Pack):
    @on("pre_train")
    def require_fit(self, event: TurnEvent) -> None:
        if not event.in_fit:
            raise ConfigError(f"{self!r} cannot end a loop of your own. Call fit().")

    def _stop(self, trainer: Trainer, why: str) -> None:
        trainer.stop()
        if trainer.world.rank == 0:
            logger.warning("%s", printable(f"{self!r} stops at step {trainer.state.step}: {why}"))


class EarlyStop(_Stopper):
    """Stop after `patience` validations in a row that do not improve on the best.

    Args:
        metric: A name that `on_metrics` gets from a validation, such as "val/loss".
        mode: Whether it is best at its "min" or its "max". Only a loss may leave it out.
        min_delta: An improvement must be larger than this. NaN is never one.
    """

    def __init__(
        self,
        metric: str = "val/loss",
        mode: Literal["min", "max"] | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        if not isinstance(metric, str):
            raise ConfigError(f'EarlyStop\'s metric is {metric!r}. Give a name, as "val/loss".')
        self.mode = best_mode("EarlyStop", metric, mode)
        require_count("EarlyStop's patience", patience)
        if not isinstance(min_delta, int | float) or not 0 <= min_delta < math.inf:
            raise ConfigError(f"EarlyStop's min_delta is {min_delta!r}. Give a number, 0 or more.")
        self.metric, self.patience, self.min_delta = metric, patience, min_delta
        self._validating = False
        self._counted: dict[str, Any] = {"metric": [metric, self.mode], "best": None, "waited": 0}
        self._latest: tuple[int, dict[str, Any]] | None = None

    def __repr__(self) -> str:
        return f"EarlyStop({self.metric!r})"

    @property
    def best(self) -> float | None:
        """The metric's best value so far."""
        best: float | None = self.state_dict()["best"]
        return best

    def setup(self, trainer: Trainer) -> None:
        self._state = trainer.state

    def state_dict(self) -> dict[str, Any]:
        # A fit that ends mid-epoch validates where a longer one would not. That does not count.
        if self._latest is not None and self._latest[0] == self._state.validated:
            return dict(self._latest[1])
        return dict(self._counted)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == [self.metric, self.mode]:
            self._counted, self._latest = dict(state), None

    @on("on_fit_start")
    def start(self, event: FitEvent) -> None:
        if not event.validates:
            raise ConfigError(f"{self!r} judges validations. Pass validation data to fit().")
        self._stop_if_stale(event.trainer, self.state_dict())

    @wrap("evaluation")
    def note_validation(self, event: EvalEvent, proceed: Callable[[], Any]) -> None:
        proceed()
        self._validating = event.validating

    # With this `every`, no training metric is read from the device. Validations still arrive.
    @on("on_metrics", every=sys.maxsize)
    def judge(self, event: MetricsEvent) -> None:
        if not self._validating:
            return
        self._validating = False
        if self.metric not in event.metrics:
            raise unknown("metric", self.metric, event.metrics, f"{self!r} watches it.")
        self._counted = before = self.state_dict()
        value, sign = event.metrics[self.metric], 1 if self.mode == "min" else -1
        to_beat = math.inf if before["best"] is None else sign * before["best"] - self.min_delta
        if sign * value < to_beat:
            after = {**before, "best": value, "waited": 0}
        else:
            after = {**before, "waited": before["waited"] + 1}
        self._latest = event.step, after
        self._stop_if_stale(event.trainer, after)

    def _stop_if_stale(self, trainer: Trainer, state: dict[str, Any]) -> None:
        if state["waited"] >= self.patience:
            why = f"the last {state['waited']} validations did not improve on {state['best']}."
            self._stop(trainer, f"{why} Raise its patience to train on.")


class TimeLimit(_Stopper):
    """Stop after the step in which `limit`, a `timedelta` or a number of seconds, is used up.

    Like the limits of `fit`, it is a total over calls and resumes. With `total=False` each call
    of `fit` gets the whole limit, as each job in a cluster's queue does.
    """

    def __init__(self, limit: timedelta | float, *, total: bool = True) -> None:
        seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
        self.seconds, self._total = positive("TimeLimit, in seconds,", seconds), total
        self._used = 0.0
        self._since: float | None = None

    def __repr__(self) -> str:
        return f"TimeLimit({self.seconds:g})"

    @property
    def elapsed(self) -> float:
        """The seconds that count so far."""
        return self._used + (0 if self._since is None else time.monotonic() - self._since)

    def state_dict(self) -> dict[str, float]:
        return {"elapsed": self.elapsed}

    def load_state_dict(self, state: dict[str, float]) -> None:
        # Going back to an earlier checkpoint gives no time back.
        if self._total:
            self._used += max(state["elapsed"] - self.elapsed, 0)

    @on("on_fit_start")
    def start(self, event: Event) -> None:
        self._used, self._since = self._used if self._total else 0.0, time.monotonic()
        self.check(event)

    @on("between_steps")
    def check(self, event: Event) -> None:
        if self.elapsed >= self.seconds:
            self._stop(event.trainer, f"{self.elapsed:.0f} s are used. Raise it to train on.")

    @on("on_fit_end")
    @on("on_exception")
    def pause(self, event: Event) -> None:
        self._used, self._since = self.elapsed, None
