"""What ends a fit early: `stop()`, Ctrl-C and SIGTERM."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    """SIGTERM only sets a flag. Ctrl-C waits while an update is half applied, but only once."""

    def __init__(self) -> None:
        self.stop_requested = self.terminated = False
        self.holding = False
        self._held = False
        self._process = os.getpid()

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Handlers that the user has installed are left alone."""
        self.stop_requested = self.terminated = self._held = False
        self._process = os.getpid()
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
            yield
        finally:
            for number, previous in replaced.items():
                if signal.getsignal(number) == wanted[number][1]:
                    signal.signal(number, previous)

    def release(self) -> None:
        self.holding = False
        if self._held:
            self._held = False
            raise KeyboardInterrupt

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self.holding and not self._held:
            self._held = True
        else:
            raise KeyboardInterrupt

    def _on_terminate(self, number: int, frame: object) -> None:
        if os.getpid() == self._process:
            self.terminated = True
        else:  # a forked child inherited the handler, and should just end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
