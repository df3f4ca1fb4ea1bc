"""Progress on rank 0: a bar in a terminal or a notebook, and plain lines anywhere else."""

import html
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from evtrain import Pack, Trainer, on
from evtrain.errors import printable
from evtrain.events import EvalEvent, Event, FitEvent, StepEvent

_BAR_SECONDS = 0.2


class Progress(Pack):
    """Shows rank 0's latest loss, the rate and the time left, on standard error.

    Without a terminal it writes a line at the first and last step, and one every `seconds`.
    """

    name = "progress"

    def __init__(self, seconds: float = 10.0) -> None:
        self._line_seconds = seconds
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._fit: FitEvent | None = None
        self._due = float("inf")

    def applies(self, trainer: Trainer) -> bool:
        return trainer.world.rank == 0

    @on("on_fit_start")
    def start(self, event: FitEvent) -> None:
        self._fit, self._due = event, 0.0
        # Not the event itself, which would keep its batches alive beside the next window's.
        self._last: tuple[int, int, Mapping[str, float]] | None = None
        self._began: tuple[float, int] | None = None
        self._bar = _open_bar()

    @on("post_step")
    def advance(self, event: StepEvent) -> None:
        if self._fit is not None:
            self._last = event.step, event.epoch, event.metrics
            if time.monotonic() >= self._due:
                self._show(self._fit, *self._last)

    @on("on_eval_end")
    def show_validation(self, event: EvalEvent) -> None:
        if self._fit is not None:
            values = "  ".join(f"val/{name} {value:.4g}" for name, value in event.metrics.items())
            self._write(f"step {event.step}  {printable(values)}")

    @on("on_fit_end")
    def finish(self, event: FitEvent) -> None:
        if self._last is not None:
            self._show(event, *self._last)
        self.close(event)

    @on("on_exception")
    def close(self, event: Event) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = self._fit = self._last = None

    def _show(self, fit: FitEvent, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        now, done, total = time.monotonic(), step + 1, fit.last_step
        # The first step holds start-up costs, so the rate is measured from its end.
        self._began = self._began or (now, done)
        status = [f"epoch {epoch + 1}", f"step {done}{f'/{total}' if total else ''}"]
        losses = [name for name in metrics if name.endswith("loss")]
        status += [f"{name} {metrics[name]:.4g}" for name in losses[:3]]
        if done > self._began[1] and now > self._began[0]:
            rate = (done - self._began[1]) / (now - self._began[0])
            status.append(f"{rate:.1f} steps/s" if rate >= 1 else f"{1 / rate:.1f} s/step")
            if total:
                status.append(f"{timedelta(seconds=round(max(total - done, 0) / rate))} left")
        text = printable("  ".join(status))
        if self._bar is None:
            self._write(text)
        else:
            self._bar.show(text, done, total)
        self._due = now + (self._line_seconds if self._bar is None else _BAR_SECONDS)
        self._last = None

    def _write(self, line: str) -> None:
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.write(line)


class _TerminalBar:
    def __init__(self, terminal: Any) -> None:
        from rich import progress

        self._bar = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.description}", markup=False),
            console=terminal,
            auto_refresh=False,
            # Output that the user sends to a file must not be drawn above the bar instead.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=None)
        self._bar.start()

    def show(self, text: str, done: int, total: int | None) -> None:
        self._bar.update(self._task, description=text, completed=done, total=total, refresh=True)

    def write(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, emoji=False)

    def stop(self) -> None:
        self._bar.stop()


class _NotebookBar:
    """One output that is updated in place. rich's own would need ipywidgets."""

    def __init__(self) -> None:
        self._output: Any = None

    def show(self, text: str, done: int, total: int | None) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress> ' if total else ""
        forms = {"text/plain": text, "text/html": f"{bar}<code>{html.escape(text)}</code>"}
        if self._output is None:
            from IPython.display import display

            self._output = display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)

    def write(self, line: str) -> None:
        # A notebook shows standard error as a warning.
        print(line, flush=True)

    def stop(self) -> None:
        """The last state stays in the notebook."""


def _in_a_kernel() -> bool:
    from IPython import get_ipython

    return hasattr(get_ipython(), "kernel")


def _open_bar() -> _TerminalBar | _NotebookBar | None:
    # A script may import ipykernel without running in it.
    if "ipykernel" in sys.modules and _in_a_kernel():
        return _NotebookBar()
    if not sys.stderr.isatty():
        return None
    # rich takes a while to import, and a batch job never needs it.
    from rich.console import Console

    terminal = Console(stderr=True)
    return _TerminalBar(terminal) if terminal.is_interactive else None
