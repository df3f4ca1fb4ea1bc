"""The guard against spikes in the loss and the gradient norm."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from evtrain import Pack, veto, wrap
from evtrain.errors import positive, printable, require_count
from evtrain.events import BatchEvent, UpdateEvent
from evtrain.toolkit import Samples, means

logger = logging.getLogger("evtrain")
# The least deviation, as a share of the mean. Without it, a ripple on a flat curve is a spike.
_LEAST_SPREAD = 0.05


class SpikeGuard(Pack):
    """Drop a window whose loss or gradient norm is far above those of the windows before it.

    Both are taken over all ranks, so the verdict does not depend on their number.

    Args:
        sigmas: How many standard deviations above the mean a spike begins.
        history: How many windows the mean and the deviation are taken over.
        warmup: How many windows pass unjudged at the start.
        patience: The most windows dropped in a row. A rise that lasts longer is the new level.
    """

    def __init__(
        self, sigmas: float = 6.0, *, history: int = 100, warmup: int = 20, patience: int = 3
    ) -> None:
        sigmas = positive("SpikeGuard's sigmas", sigmas)
        require_count("SpikeGuard's warmup", warmup, least=2)
        require_count("SpikeGuard's history, which must cover its warmup,", history, least=warmup)
        require_count("SpikeGuard's patience", patience)
        self.sigmas, self.history, self.warmup, self.patience = sigmas, history, warmup, patience
        self._recent: dict[str, list[float]] = {}
        self._runs: dict[str, int] = {}
        self._losses: dict[str, Samples] = defaultdict(list)

    def state_dict(self) -> dict[str, Any]:
        return {"recent": {k: list(v) for k, v in self._recent.items()}, "runs": dict(self._runs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = {name: list(values) for name, values in state["recent"].items()}
        self._runs = dict(state["runs"])

    # Not at pre_backward, where a later listener may still change the loss.
    @wrap("micro_batch", fillers=True)
    def note_loss(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        if event.index == 0:  # also when the window runs again, after memory ran out
            self._losses.clear()
        proceed()
        if not event.filler:
            self._losses[_prefix(event)].append((event.loss.detach().reshape(()), event.weight))

    @veto("pre_optimizer_step", pure=True)
    def guard(self, event: UpdateEvent) -> str | None:
        prefix, mesh = _prefix(event), event.trainer.mesh
        own = self._losses.pop(prefix, None)
        values = means({f"{prefix}loss": own} if own else {}, mesh)
        values[f"{prefix}grad_norm"] = event.grad_norm
        # NaN and fp16 overflows have guards of their own, and say nothing about the level.
        if not all(map(math.isfinite, values.values())):
            return None
        run, spikes = self._runs.get(prefix, 0), []
        may_drop = run < self.patience
        for name, value in values.items():
            recent = self._recent.setdefault(name, [])
            limit = self._limit(recent)
            if value > limit:
                spikes.append(f"{name} is {value:.4g}, above {limit:.4g}")
            # A spike is remembered as if it were at the limit. One spike then cannot hide the
            # next, while frequent spikes still raise the limit.
            recent.append(min(value, limit) if may_drop else value)
            del recent[: -self.history]
        self._runs[prefix] = run + 1 if spikes else 0
        if not (spikes and may_drop):
            return None
        reason = f"spike: {' and '.join(spikes)}"
        if mesh.world.rank == 0:
            logger.warning("Step %d was dropped for a %s.", event.count, printable(reason))
        return reason

    def _limit(self, recent: list[float]) -> float:
        if len(recent) < self.warmup:
            return math.inf
        mean = math.fsum(recent) / len(recent)
        deviation = math.dist(recent, [mean] * len(recent)) / math.sqrt(len(recent))
        # With nothing but zeros there is no scale to judge by.
        spread = max(deviation, _LEAST_SPREAD * abs(mean)) or math.inf
        return mean + self.sigmas * spread


def _prefix(event: BatchEvent | UpdateEvent) -> str:
    return "" if event.phase is None else f"{event.phase}/"
