"""The guards' verdict on an update, which the host may read after it has queued that update."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.bus import Subscription, VetoIf
from evtrain.bus.dispatch import reason_for
from evtrain.data.transfer import Readback
from evtrain.distributed.world import World
from evtrain.errors import ConfigError
from evtrain.loop.metrics import describe
from evtrain.parallel.gradients import Gradients


def agreed_veto(world: World, reason: str | None) -> str | None:
    """A veto on one rank is a veto on all."""
    return _joined(world.exchange("agreeing a veto", reason)) if world.size > 1 else reason


class Verdict:
    """Collects each guard's answer. One that is a tensor stays on the device until `read`."""

    def __init__(self, gradients: Gradients, world: World) -> None:
        self._gradients, self._world = gradients, world
        # For each guard that may have vetoed: its flag, unless the host knows that it has.
        self._answers: list[tuple[Tensor | None, Any, Subscription]] = []
        self._flags: dict[int, Readback] = {}  # the guards' own, by id
        self._of_all_ranks: Readback | None = None
        self._reason: str | None = None
        self._is_read = False
        # The label of the first guard that made the host wait for the norm.
        self.reader: str | None = None

    def add(self, answer: Any, guard: Subscription) -> None:
        gradients = self._gradients
        if self.reader is None and gradients.measured and gradients.measured.known is not None:
            self.reader = guard.label
        condition = answer.condition if type(answer) is VetoIf else answer
        if not isinstance(condition, Tensor):
            if condition:
                self._answers.append((None, answer, guard))
            return
        if condition is not gradients.nonfinite_flag:
            if condition.numel() != 1:
                raise ConfigError(f"A guard returned {describe(condition)}. Return one boolean.")
            # A copy, since the guard may use its tensor again.
            condition = condition.detach().reshape(()).to(torch.bool, copy=True)
            self._flags[id(condition)] = Readback(condition)
        self._answers.append((condition, answer, guard))

    def close(self, *, agree: bool, may_wait: bool, norms_agree: bool) -> str | None:
        """After the last guard: the reason, if the update is known to be vetoed.

        If that is not known yet, the gradients get their `skip` flag. With `agree`, the ranks may
        have different answers.
        """
        waits = may_wait and self.reader is None
        flags = []
        for flag, _, _ in self._answers:
            waits = waits and flag is not None
            flags.append(flag)
        if agree and self._world.size > 1:
            is_shared = norms_agree and bool(flags) and not self._flags
            own = (None if waits else self._own_reason(), waits, bool(flags), is_shared)
            ranks = self._world.exchange("agreeing a veto", own)
            reasons, waiting, flagged, shared = zip(*ranks, strict=True)
            if not all(waiting) or not any(flagged):
                reason = _joined(reasons)
                if any(each and flag for each, flag in zip(waiting, flagged, strict=True)):
                    reason = agreed_veto(self._world, self._own_reason() if waits else own[0])
                return self._settle(reason)
            if not all(shared):
                self._wait(self._agree_on_device(flags))
                return None
        elif not waits or not flags:
            return self._settle(self._own_reason())
        self._wait(_any(flags).float())
        return None

    def read(self) -> str | None:
        """The reason for the veto, or None. It waits for the guards' work, not for the update."""
        if self._is_read:
            return self._reason
        if self._of_all_ranks is None:
            return self._settle(self._own_reason())
        is_vetoed = self._of_all_ranks.read()
        return self._settle(agreed_veto(self._world, self._own_reason()) if is_vetoed else None)

    def _wait(self, skip: Tensor) -> None:
        self._gradients.skip = skip
        for number in (self._gradients.measured, *self._flags.values()):
            if number is not None:
                number.start()

    def _agree_on_device(self, flags: list[Any]) -> Tensor:
        votes = torch.zeros((), dtype=torch.float32, device=self._gradients.reading().tensor.device)
        if flags:
            votes.copy_(_any(flags))
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._world.group_for(votes))
        self._of_all_ranks = Readback(votes)
        self._of_all_ranks.start()
        return votes

    def _own_reason(self) -> str | None:
        reasons = [reason_for(said, guard) for flag, said, guard in self._answers if self._is(flag)]
        return "; ".join(reasons) or None

    def _is(self, flag: Tensor | None) -> bool:
        if flag is None:
            return True
        if own := self._flags.get(id(flag)):
            return bool(own.read())
        # All guards against NaN share the one read of the norm.
        return not math.isfinite(self._gradients.reading().read())

    def _settle(self, reason: str | None) -> str | None:
        self._reason, self._is_read = reason, True
        return reason


def _any(flags: list[Any]) -> Tensor:
    result: Tensor = flags[0]
    for flag in flags:
        result = result if flag is result else result | flag
    return result


def _joined(reasons: Iterable[str | None]) -> str | None:
    return "; ".join(dict.fromkeys(filter(None, reasons))) or None
