"""Progress on rank 0: a bar in a terminal, and plain lines anywhere else."""

import sys
import time
from datetime import timedelta
from typing import Any

from evtrain import Pack, Trainer, on
from evtrain.events import EvalEvent, Event, FitEvent, StepEvent
from evtrain.text import printable

_BAR_SECONDS = 0.2


class Progress(Pack):
    """Shows rank 0's latest loss, the rate and the time left, on standard error.

    Without a terminal it writes a line at the first and last step, and one every `seconds`.
    """

    name = "progress"

    def __init__(self, seconds: float = 10.0) -> None:
        self._line_seconds = seconds
        self._bar: Any = None
        self._fit: FitEvent | None = None
        self._due = float("inf")

    def applies(self, trainer: Trainer) -> bool:
        return trainer.world.rank == 0

    @on("on_fit_start")
    def start(self, event: FitEvent) -> None:
        self._fit, self._due = event, 0.0
        self._last: StepEvent | None = None
        self._began: tuple[float, int] | None = None
        self._bar = _open_bar()

    @on("post_step", pure=True)
    def advance(self, event: StepEvent) -> None:
        if self._fit is not None:
            self._last = event
            if time.monotonic() >= self._due:
                self._show(self._fit, event)

    @on("on_eval_end")
    def show_validation(self, event: EvalEvent) -> None:
        if self._fit is not None:
            values = "  ".join(f"val/{name} {value:.4g}" for name, value in event.metrics.items())
            self._write(f"step {event.step}  {printable(values)}")

    @on("on_fit_end")
    def finish(self, event: FitEvent) -> None:
        if self._last is not None:
            self._show(event, self._last)
        self.close(event)

    @on("on_exception")
    def close(self, event: Event) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = self._fit = self._last = None

    def _show(self, fit: FitEvent, event: StepEvent) -> None:
        now, done, total = time.monotonic(), event.step + 1, fit.last_step
        # The first step holds start-up costs, so the rate is measured from its end.
        self._began = self._began or (now, done)
        status = [f"epoch {event.epoch + 1}", f"step {done}{f'/{total}' if total else ''}"]
        status += [
            f"{name} {value:.4g}" for name, value in event.metrics.items() if name.endswith("loss")
        ][:3]
        if done > self._began[1] and now > self._began[0]:
            rate = (done - self._began[1]) / (now - self._began[0])
            status.append(f"{rate:.1f} steps/s" if rate >= 1 else f"{1 / rate:.1f} s/step")
            if total:
                status.append(f"{timedelta(seconds=round(max(total - done, 0) / rate))} left")
        text = printable("  ".join(status))
        if self._bar is None:
            self._write(text)
        else:
            task = self._bar.task_ids[0]
            self._bar.update(task, description=text, completed=done, total=total, refresh=True)
        self._due = now + (self._line_seconds if self._bar is None else _BAR_SECONDS)
        self._last = None

    def _write(self, line: str) -> None:
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.console.print(line, markup=False, highlight=False, emoji=False)


def _open_bar() -> Any:
    in_notebook = "ipykernel" in sys.modules
    if not in_notebook and not sys.stderr.isatty():
        return None
    # rich takes a while to import, and a batch job never needs it.
    from rich import console, progress

    terminal = console.Console(stderr=True)
    if not (terminal.is_interactive or terminal.is_jupyter):
        return None
    bar = progress.Progress(
        progress.BarColumn(bar_width=16),
        progress.TextColumn("{task.description}", markup=False),
        console=terminal,
        auto_refresh=False,
        # Output that the user sends to a file must not be drawn above the bar instead.
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task("", total=None)
    bar.start()
    return bar
