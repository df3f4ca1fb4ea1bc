"""What ends a fit early: `stop()`, Ctrl-C and SIGTERM."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType

from evtrain.distributed.channel import Channel
from evtrain.distributed.world import World
from evtrain.loop.feeding import read_batches

# A scheduler and torchrun may each pass the same signal on. One that comes later is a repeat.
REPEAT_SECONDS = 2.0
# After a SIGTERM, a wait for data is broken off if it lasts this long.
STALL_SECONDS = 1.0
_listening: list[int] = []


class Abandoned(BaseException):
    """SIGTERM has broken off a wait for data, or a validation. The fit catches it, and ends."""


class Interrupts:
    """SIGTERM only sets a flag. Ctrl-C waits while an update is half applied, but only once."""

    def __init__(self, world: World) -> None:
        self.stop_requested = self.terminated = False
        self.holding = False
        self._world, self._held = world, False
        self._process = os.getpid()
        # A wait for data that is to be broken off, and how many SIGTERMs were sent for that.
        self._stalled: FrameType | None = None
        self._own_signals = 0
        self._first_signal: float | None = None

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Catch both signals inside, unless the user has installed a handler for one."""
        self.stop_requested = self.terminated = self._held = False
        self._own_signals, self._first_signal = 0, None
        self._process, self._key = os.getpid(), f"evtrain/terminated/{self._world.exchanges}"
        wanted = {
            signal.SIGINT: (signal.default_int_handler, self._on_interrupt),
            signal.SIGTERM: (signal.SIG_DFL, self._on_terminate),
        }
        replaced = {}
        if threading.current_thread() is threading.main_thread():
            for number, (default, handler) in wanted.items():
                if signal.getsignal(number) == default:
                    replaced[number] = signal.signal(number, handler)
        try:
            with self._listener() if signal.SIGTERM in replaced else nullcontext():
                yield
        finally:
            self._stalled = None
            for number, previous in replaced.items():
                if signal.getsignal(number) == wanted[number][1]:
                    signal.signal(number, previous)

    def release(self) -> None:
        """End the `holding`, and raise a Ctrl-C that came during it."""
        self.holding = False
        if self._held:
            self._held = False
            raise KeyboardInterrupt

    def any_rank_terminated(self) -> bool:
        """Whether this rank or another has got SIGTERM. It runs no collective."""
        return self.terminated or (self._world.size > 1 and self._world.store.check([self._key]))

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self.holding and not self._held:
            self._held = True
        else:
            raise KeyboardInterrupt

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        # A forked child has inherited the handler, and should just end.
        if os.getpid() != self._process:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.terminated = True
        if self._stalled is not None and self._stalled is _fetch_in(frame):
            self._stalled = None
            raise Abandoned

    @contextmanager
    def _listener(self) -> Iterator[None]:
        """Python runs no handler while it waits in a collective, so a thread hears signals too."""
        heard, told = os.pipe()
        os.set_blocking(told, False)
        before = signal.set_wakeup_fd(told, warn_on_full_buffer=False)
        _listening.append(told)
        thread = threading.Thread(
            target=self._listen, args=(heard, before), name="evtrain-signals", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            _listening.pop()
            if (current := signal.set_wakeup_fd(before)) != told:
                signal.set_wakeup_fd(current)  # someone has taken over since
            os.write(told, b"\0")  # a forked worker holds the pipe too, so closing it would not do
            thread.join()
            os.close(told)
            os.close(heard)

    def _listen(self, pipe: int, passed_on: int) -> None:
        fetch: FrameType | None = None
        while True:
            numbers = os.read(pipe, 1) if select.select([pipe], [], [], STALL_SECONDS)[0] else b""
            if numbers == b"\0":
                return
            if numbers and passed_on != -1:  # as to asyncio
                with suppress(OSError):
                    os.write(passed_on, numbers)
            with suppress(RuntimeError):  # the store may have gone with another rank
                if not numbers:
                    fetch = self._break_off_if_still_in(fetch)
                elif numbers[0] == signal.SIGTERM:
                    self._hear_sigterm()

    def _break_off_if_still_in(self, before: FrameType | None) -> FrameType | None:
        """Returns the wait for data that the main thread is in now, if any."""
        main = threading.main_thread().ident or 0
        fetch = _fetch_in(sys._current_frames()[main])
        if fetch is not None and fetch is before and self.any_rank_terminated():
            self._stalled = fetch
            self._own_signals += 1
            signal.pthread_kill(main, signal.SIGTERM)
        return fetch

    def _hear_sigterm(self) -> None:
        if signal.getsignal(signal.SIGTERM) != self._on_terminate:
            return
        if self._own_signals:
            self._own_signals -= 1
        elif self._first_signal is None:
            self._first_signal = time.monotonic()
            if self._world.size > 1:
                self._world.store.set(self._key, "")
        elif time.monotonic() - self._first_signal >= REPEAT_SECONDS:
            os.write(2, b"evtrain: a second SIGTERM has ended the process.\n")
            os._exit(143)


def _fetch_in(frame: FrameType | None) -> FrameType | None:
    """The call that waits for data, if there is one, and it is not talking to other ranks."""
    while frame is not None and frame.f_code is not Channel.fold.__code__:
        if frame.f_code is read_batches.__code__:
            return frame
        frame = frame.f_back
    return None


def _stop_telling_the_parent() -> None:
    if _listening:
        _listening.clear()
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_stop_telling_the_parent)
