"""The guard against NaN and infinite gradients."""

import logging
from functools import partial

from evtrain import NonFiniteError, Pack, VetoIf, on, veto
from evtrain.concerns import LossScale
from evtrain.errors import require_count
from evtrain.events import StepEvent, UpdateEvent

logger = logging.getLogger("evtrain")


class NonFinite(Pack):
    """Drop a window whose gradient norm is not finite, and raise after `limit` in a row.

    An overflow that a lower loss scale may cure is dropped quietly, and does not count.
    """

    name = "nonfinite"

    def __init__(self, limit: int = 10) -> None:
        require_count("NonFinite's limit", limit)
        self.limit = limit
        # For each phase, how many windows in a row have been dropped.
        self._streaks: dict[str | None, int] = {}

    def state_dict(self) -> dict[str | None, int]:
        return self._streaks

    def load_state_dict(self, state: dict[str | None, int]) -> None:
        self._streaks = state

    @veto("pre_optimizer_step", pure=True)
    def guard(self, event: UpdateEvent) -> VetoIf | None:
        # The streak ends here, unless `_drop` is called once the flag has been read.
        before, self._streaks[event.phase] = self._streaks.get(event.phase, 0), 0
        flag = event.gradients.nonfinite()
        return None if flag is False else VetoIf(flag, partial(self._drop, event, before))

    @on("on_skip")
    def give_up(self, event: StepEvent) -> None:
        if self._streaks.get(event.phase, 0) >= self.limit:
            self._streaks[event.phase] = 0
            raise NonFiniteError(
                f"{self.limit} windows in a row had NaN or infinite gradients, and none was "
                "applied. Check the data and the loss, or lower the learning rate. "
                "NonFinite(limit=...) allows a longer run."
            )

    def _drop(self, event: UpdateEvent, before: int) -> str:
        scale = event.trainer.declared(LossScale)
        counts = scale is None or scale.value(event.phase) <= scale.floor
        streak = self._streaks[event.phase] = before + counts
        if counts and event.trainer.world.rank == 0:
            message = "Step %d was dropped: its gradient norm is %s (%d of %d in a row)."
            logger.warning(message, event.count, event.grad_norm, streak, self.limit)
        return "non-finite gradients"
