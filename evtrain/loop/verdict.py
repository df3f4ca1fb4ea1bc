"""The guards' verdict on an update, which the host may read after it has queued that update."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain import signals
from evtrain.bus import Subscription, VetoIf
from evtrain.bus.dispatch import reason_for
from evtrain.concerns import UpdateKernel
from evtrain.data.transfer import Readback
from evtrain.distributed.world import World
from evtrain.errors import ConfigError
from evtrain.loop.agenda import agenda_of
from evtrain.loop.job import Job
from evtrain.loop.metrics import describe
from evtrain.parallel.gradients import Gradients


def agreed_veto(world: World, reason: str | None) -> str | None:
    """A veto on one rank is a veto on all."""
    return _joined(world.distinct("agreeing a veto", reason)) if world.size > 1 else reason


def reads_freely(trainer: Job) -> bool:
    """Whether reading a tensor costs nothing. That is so on a CPU, which has no queue of work."""
    kernel = trainer.declared(UpdateKernel)
    return trainer.device.type == "cpu" and not (kernel and kernel.queue_on_cpu)


def explain_order(trainer: Job, norm_reader: Subscription | None) -> str:
    """Whether the update is queued before the host reads the verdict, and why not."""
    if not trainer.bus.plan.handlers(signals.pre_optimizer_step, "veto"):
        return "no guard judges it, so the host waits for no verdict"
    kernel = trainer.declared(UpdateKernel)
    reasons: list[object] = [
        agenda_of(trainer.bus).reads_first,
        *(map(kernel.obstacle, trainer.optimizers) if kernel else ()),
        reads_freely(trainer) and "that is quicker on a CPU; an accelerator would queue it first",
        norm_reader and f"{norm_reader.label} reads event.grad_norm",
    ]
    if reason := next(filter(None, reasons), None):
        return f"after the host has read the verdict, because {reason}"
    return "queued before the host reads the verdict, unless a guard reads event.grad_norm"


class _Vote(NamedTuple):
    """What one rank tells the others after its guards have run."""

    reason: str | None  # for a veto that its host already knows of
    waits: bool  # it could queue the update before it reads its guards' answers
    has_flag: bool  # some answer is a tensor on the device
    is_shared: bool  # that tensor is the same on all ranks


class Verdict:
    """Collects each guard's answer. One that is a tensor stays on the device until `read`."""

    # The first guard that made the host wait for the norm.
    reader: Subscription | None = None
    _of_all_ranks: Readback | None = None
    _reason: str | None = None
    _any_flag: Tensor | None = None
    _is_read = _host_knows = False

    def __init__(self, gradients: Gradients, world: World) -> None:
        self._gradients, self._world = gradients, world
        # For each guard that may have vetoed: its flag, unless the host knows that it has.
        self._answers: list[tuple[Tensor | None, Any, Subscription]] = []
        self._own_flags: dict[int, Readback] = {}  # by id, those that guards have made themselves

    def add(self, answer: Any, guard: Subscription) -> None:
        gradients = self._gradients
        if self.reader is None and gradients.measured and gradients.measured.known is not None:
            self.reader = guard
        if answer is None:
            return
        condition = answer.condition if type(answer) is VetoIf else answer
        if isinstance(condition, Tensor) and condition.numel() != 1:
            raise ConfigError(f"A guard returned {describe(condition)}. Return one boolean.")
        if getattr(condition, "device", None) != gradients.reading().tensor.device:
            if condition:
                self._answers.append((None, answer, guard))
                self._host_knows = True
            return
        if condition is not gradients.nonfinite_flag:
            condition = condition.detach().reshape(()).bool().float()
            self._own_flags[id(condition)] = Readback(condition)
        self._answers.append((condition, answer, guard))
        known = self._any_flag
        self._any_flag = (
            condition if known is None or known is condition else known.maximum(condition)
        )

    def close(self, *, agree: bool, may_wait: bool, norms_agree: bool) -> str | None:
        """After the last guard: the reason, if the update is known to be vetoed.

        If that is not known yet, the gradients get their `skip` flag. With `agree`, the ranks may
        have different answers.
        """
        if not (agree or self._answers):
            self._is_read = True
            return None
        waits, flag = may_wait and self.reader is None and not self._host_knows, self._any_flag
        if agree and self._world.size > 1:
            is_shared = norms_agree and flag is not None and not self._own_flags
            own = _Vote(None if waits else self._own_reason(), waits, flag is not None, is_shared)
            votes = self._world.distinct("agreeing a veto", own)
            if not all(vote.waits for vote in votes) or not any(vote.has_flag for vote in votes):
                return self._settle(self._agree_on_host(own, votes))
            if not all(vote.is_shared for vote in votes):
                flag = self._agree_on_device()
        if not waits or flag is None:
            return self._settle(self._own_reason())
        self._gradients.skip = flag if flag.dtype == torch.float32 else flag.float()
        if not flag.is_cpu:
            for number in (self._gradients.measured, self._of_all_ranks, *self._own_flags.values()):
                if number is not None:
                    number.start()
        return None

    def read(self) -> str | None:
        """The reason for the veto, or None. It waits for the guards' work, not for the update."""
        if self._is_read:
            return self._reason
        if self._of_all_ranks is None:
            return self._settle(self._own_reason())
        is_vetoed = self._of_all_ranks.read()
        return self._settle(agreed_veto(self._world, self._own_reason()) if is_vetoed else None)

    def _agree_on_host(self, own: _Vote, votes: list[_Vote]) -> str | None:
        if any(vote.waits and vote.has_flag for vote in votes):  # it has not read its flag yet
            return agreed_veto(self._world, self._own_reason() if own.waits else own.reason)
        return _joined(vote.reason for vote in votes)

    def _agree_on_device(self) -> Tensor:
        votes = torch.zeros((), dtype=torch.float32, device=self._gradients.reading().tensor.device)
        if self._any_flag is not None:
            votes.copy_(self._any_flag)
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._world.group_for(votes))
        self._of_all_ranks = Readback(votes)
        return votes

    def _own_reason(self) -> str | None:
        reasons = []
        for flag, answer, guard in self._answers:
            if flag is None:
                holds = True
            elif own := self._own_flags.get(id(flag)):
                holds = bool(own.read())
            else:  # all guards against NaN share the one read of the norm
                holds = not math.isfinite(self._gradients.reading().read())
            if holds:
                reasons.append(reason_for(answer, guard))
        return "; ".join(reasons) or None

    def _settle(self, reason: str | None) -> str | None:
        self._reason, self._is_read = reason, True
        return reason


def _joined(reasons: Iterable[str | None]) -> str | None:
    return "; ".join(dict.fromkeys(filter(None, reasons))) or None
