"""The recordings of one loss function in one mode, and each shape's way to getting one."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from evtrain import ConfigError, Trainer
from evtrain.events import LossFunction
from evtrain_plugins.capture.passes import Watched, as_when_recorded, no_trace, with_tensors
from evtrain_plugins.capture.recording import Recording
from evtrain_plugins.capture.source import Calls, definition
from evtrain_plugins.capture.surroundings import Surroundings
from evtrain_plugins.capture.tape import Unreplayable

# Recordings that were replayed so often have paid for themselves.
_WORTHWHILE = 100
# After so many restarts that have not paid, each doubles the number of passes that are left alone.
_FREE_RESTARTS = 3
_LONGEST_PAUSE = 1024
_MOST_SHAPES_COUNTED = 1024
# The first watched pass may still fill a cache, so a third may be needed.
_MOST_WATCHES = 3


class RecordingCache:
    """A shape runs once as it is, then twice watched. If those two agree, it is recorded."""

    def __init__(self, trainer: Trainer, fn: LossFunction) -> None:
        self._trainer, self.fn, self.line = trainer, fn, definition(fn)
        self.recordings: dict[Hashable, Recording] = {}
        # Why the function will never be recorded.
        self.refusal: str | None = None
        self.calls = Calls(fn)
        self._passes: Counter[Hashable] = Counter()
        self._watched: dict[Hashable, list[Watched]] = {}
        self._surroundings: Surroundings | None = None
        self._calls_known = self._restarts = self._pause = 0
        self._restart_reason = ""

    def follow_changes(self) -> str | None:
        """Restart if anything that the function may read has changed.

        If that keeps happening, this returns the reason, and looks again less and less often.
        """
        if self._pause:
            self._pause -= 1
            return self._restart_reason
        if (before := self._surroundings) is not None and not before.are_unchanged():
            key, alive, change = before.key(), before.values, before.change()
            now = before if before.update() else self._survey()
            if now.key() != key:
                self.restart(f"{self.line} may read {change}, which keeps changing")
            del alive  # only now may the ids in the key be reused
        return None

    def restart(self, why: str) -> None:
        """Forget all recordings."""
        has_paid = sum(each.replays for each in self.recordings.values()) >= _WORTHWHILE
        self._restarts, self._restart_reason = 0 if has_paid else self._restarts + 1, why
        if self._restarts > _FREE_RESTARTS:
            self._pause = min(2**self._restarts, _LONGEST_PAUSE)
        self.recordings, self._passes, self._watched = {}, Counter(), {}

    def refuse(self, why: str) -> str:
        """Run eagerly from now on. Returns the reason."""
        self.restart(why)
        self.refusal, self._surroundings = why, None
        return why

    def count_pass(self, key: Hashable) -> int:
        """Count a pass at a shape that has no recording, and return how many it has had."""
        if len(self._passes) >= _MOST_SHAPES_COUNTED:
            raise Unreplayable(f"the batches of {self.line} keep changing in shape, or in text")
        self._passes[key] += 1
        return self._passes[key]

    def run_first(self, batch: Any) -> Any:
        """A shape's first pass, in which libraries may still set themselves up."""
        with as_when_recorded(), self.calls.looking_for_compiled_code():
            return self.fn(self._trainer.model, batch)

    def watch(self, key: Hashable, batch: Any) -> Watched:
        """Run a real pass, and note what it does."""
        watched = Watched(self._trainer, self.fn, batch, self._surroundings_now(), self.calls)
        self._watched.setdefault(key, []).append(watched)
        self._surroundings_now()
        if watched.fault:
            self.refuse(watched.fault)
        return watched

    def record(
        self, key: Hashable, batch: Any, tensors: list[Tensor], make: Callable[[Watched], Recording]
    ) -> Recording | None:
        """Record the shape, and check the first replay. Returns None if it must be watched more."""
        if (watched := self._repeated_pass(key, batch)) is None:
            return None
        del self._watched[key]
        surroundings = self._surroundings_now()
        recording = make(watched)
        if not recording.matches_eager(tensors):
            raise Unreplayable(f"a replay of {self.line} differs from an eager pass")
        if not surroundings.are_unchanged():
            raise Unreplayable(f"recording {self.line} changes {surroundings.change()}")
        self._surroundings_now()  # with the functions of the backward pass
        self.recordings[key] = recording
        return recording

    def unchecked(self) -> list[Recording]:
        """The recordings that were replayed since their last check, and can still be checked."""
        found = [each for each in self.recordings.values() if each.replays > each.checked_replays]
        return found if found and self._surroundings and self._surroundings.are_unchanged() else []

    def staleness(self, recording: Recording, batch: Any, tensors: list[Tensor]) -> str | None:
        """Run the function again in Python, leaving no trace, and say how it has changed."""
        watched = self._rehearse(batch, recording.written)
        if line := watched.tape.difference(recording.tape):
            return f"{line} now runs other operations, or with other numbers"
        if watched.fault:
            return watched.fault
        if not recording.matches_eager(tensors):
            return f"the gradients of {self.line} now differ from a replay's"
        recording.note_check()
        return None

    def stale_error(self, recording: Recording, fault: str) -> ConfigError:
        """Stop replaying, and return the error that ends the run."""
        self.refuse(fault)
        return ConfigError(
            f"Capture has replayed a pass that is out of date: {fault}. Steps since "
            f"{recording.checked_step} may have used the old one, so go back to a checkpoint from "
            "that step or before. Keep what changes in a tensor that you fill in place, or leave "
            "Capture out."
        )

    def _repeated_pass(self, key: Hashable, batch: Any) -> Watched | None:
        """The last watched pass, if it has done just what the one before it did."""
        passes = self._watched.get(key, [])
        if len(complete := [each for each in passes if not each.lacks_backward]) < 2:
            if len(passes) > 3 * _MOST_WATCHES:
                raise Unreplayable(f"the output of {self.line} gets no backward pass")
            return None
        earlier, later = complete[-2:]
        if len(set(later.reached)) < len(later.reached):
            raise Unreplayable(f"the output of {self.line} has several backward passes")
        if self.calls.has_compiled_code:
            earlier, later = (self._uncompiled(each, batch) for each in (earlier, later))
        line = later.tape.difference(earlier.tape)
        if line or sorted(earlier.reached) != sorted(later.reached):
            if len(complete) < _MOST_WATCHES:
                return None
            line = line or self.line
            raise Unreplayable(f"{line} runs other operations, or with other numbers, each time")
        if line := earlier.kept_tensor() or later.kept_tensor():
            raise Unreplayable(f"{line} makes a tensor that is kept after the pass")
        return later

    def _uncompiled(self, real: Watched, batch: Any) -> Watched:
        """A compiled pass hides its operations, so they are taken from a rehearsal of it."""
        rehearsal = self._rehearse(with_tensors(batch, real.inputs), [])
        if rehearsal.fault:
            raise Unreplayable(rehearsal.fault)
        rehearsal.reached = real.reached
        return rehearsal

    def _rehearse(self, batch: Any, written: list[Tensor]) -> Watched:
        trainer, surroundings = self._trainer, self._surroundings_now()
        with no_trace(trainer, written):
            watched = Watched(trainer, self.fn, batch, surroundings, self.calls, is_real=False)
            watched.take_outcome()
        return watched

    def _surroundings_now(self) -> Surroundings:
        """They are surveyed again whenever a pass has called a function for the first time."""
        if self._surroundings is None or self._calls_known != len(self.calls):
            return self._survey()
        return self._surroundings

    def _survey(self) -> Surroundings:
        self._calls_known = len(self.calls)
        self._surroundings = Surroundings(self._trainer.model, self.fn, self.calls)
        return self._surroundings
