"""For one loss function in one mode: each shape's way from eager passes to a checked recording."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from evtrain import ConfigError, Trainer
from evtrain.events import LossFunction
from evtrain_plugins.capture.passes import Watched, no_trace
from evtrain_plugins.capture.recording import Recording
from evtrain_plugins.capture.source import definition
from evtrain_plugins.capture.surroundings import Surroundings
from evtrain_plugins.capture.tape import Unreplayable

WARMING_UP = "it is warming up"
# A recording is checked against an eager pass after so many replays, and then at each multiple
# of the last number.
CHECKS = (16, 128, 1000)
# A recording that was replayed so often has paid for itself.
_WORTHWHILE = 100
_LONGEST_REST = 1024
_MOST_SHAPES_COUNTED = 1024
# The first watched pass may still fill a cache.
_MOST_WATCHES = 3


class Shapes:
    """A shape runs once as it is, then twice watched. If those two agree, it is recorded."""

    def __init__(self, trainer: Trainer, fn: LossFunction) -> None:
        self._trainer, self.fn, self.line = trainer, fn, definition(fn)
        self.recordings: dict[Hashable, Recording] = {}
        self.refusal: str | None = None
        self._passes: Counter[Hashable] = Counter()
        self._watched: dict[Hashable, list[Watched]] = {}
        self._around: Surroundings | None = None
        self._upsets = self._resting = 0
        self._unrest = ""

    def unrest(self) -> str | None:
        """Start again if anything that the function may read has changed.

        If that keeps happening, this gives the reason, and looks again less and less often.
        """
        if self._resting:
            self._resting -= 1
            return self._unrest
        if (around := self._around) is not None and not around.are_unchanged():
            key, alive, change = around.key(), around.values, around.change()
            if not around.follow():
                self._around = around = Surroundings(self._trainer.model, self.fn)
            if around.key() != key:
                self.start_again(f"{self.line} may read {change}, which keeps changing")
            del alive  # only now may the ids in the key be reused
        return None

    def start_again(self, why: str) -> None:
        has_paid = sum(each.replays for each in self.recordings.values()) >= _WORTHWHILE
        self._upsets, self._unrest = 0 if has_paid else self._upsets + 1, why
        self._resting = min(2**self._upsets, _LONGEST_REST) if self._upsets > 3 else 0
        self.recordings, self._passes, self._watched = {}, Counter(), {}

    def refuse(self, why: str) -> None:
        self.start_again(why)
        self.refusal, self._around = why, None

    def is_familiar(self, key: Hashable) -> bool:
        """Count a pass at a shape that has no recording. Returns whether it is not the first."""
        if len(self._passes) >= _MOST_SHAPES_COUNTED:
            self._passes.clear()
            raise Unreplayable(f"the batches of {self.line} keep changing in shape, or in text")
        self._passes[key] += 1
        return self._passes[key] > 1

    def watch(self, key: Hashable, batch: Any) -> Any:
        """Run a real pass, and return its output and logs."""
        self._around = self._around or Surroundings(self._trainer.model, self.fn)
        watched = Watched(self._trainer, self.fn, batch, self._around)
        self._watched.setdefault(key, []).append(watched)
        if watched.fault:
            self.refuse(watched.fault)
        return watched.take_outcome()

    def record(
        self, key: Hashable, tensors: list[Tensor], make: Callable[[Watched], Recording]
    ) -> Recording | None:
        """None, if more passes must be watched first."""
        passes = self._watched.get(key, [])
        if len(complete := [each for each in passes if not each.lacks_backward]) < 2:
            if len(passes) > 3 * _MOST_WATCHES:
                raise Unreplayable(f"the output of {self.line} gets no backward pass")
            return None
        earlier, later = complete[-2:]
        if len(set(later.reached)) < len(later.reached):
            raise Unreplayable(f"the output of {self.line} has several backward passes")
        line = later.tape.difference(earlier.tape)
        if line or sorted(earlier.reached) != sorted(later.reached):
            if len(complete) < _MOST_WATCHES:
                return None
            line = line or self.line
            raise Unreplayable(f"{line} runs other operations, or with other numbers, each time")
        if line := earlier.kept_tensor() or later.kept_tensor():
            raise Unreplayable(f"{line} makes a tensor that is kept after the pass")
        del self._watched[key]
        recording = make(later)
        if not recording.matches_eager(tensors):
            raise Unreplayable(f"a replay of {self.line} differs from an eager pass")
        assert self._around is not None
        if not self._around.are_unchanged():
            raise Unreplayable(f"recording {self.line} changes {self._around.change()}")
        self.recordings[key] = recording
        return recording

    def check(self, recording: Recording, batch: Any, tensors: list[Tensor]) -> None:
        """Run the function again in Python, leaving no trace, and raise if it has changed."""
        assert self._around is not None
        with no_trace(self._trainer, recording.written):
            watched = Watched(self._trainer, self.fn, batch, self._around, undone=True)
            watched.take_outcome()
        if line := watched.tape.difference(recording.tape):
            fault = f"{line} now runs other operations, or with other numbers"
        elif watched.fault is None and recording.matches_eager(tensors):
            recording.checked_at = self._trainer.state.step
            return
        else:
            fault = watched.fault or f"the gradients of {self.line} now differ from a replay's"
        self.refuse(fault)
        raise ConfigError(
            f"Capture has replayed a pass that is out of date: {fault}. Steps since "
            f"{recording.checked_at} may have used the old one, so go back to a checkpoint from "
            "before then. Keep what changes in a tensor that you fill in place, or leave Capture "
            "out."
        )


def is_check_due(replays: int) -> bool:
    return replays in CHECKS or (replays > 0 and replays % CHECKS[-1] == 0)
