"""A run's metrics over time, in a size that does not grow with its number of steps."""

import html
from collections.abc import Mapping
from typing import Any

import torch

from evtrain.errors import require_extra, unknown

# Past so many entries, neighbours are merged.
MOST_ENTRIES = 1000
# For each name, entries of [the last step, the weighted sum, the weight].
_Table = dict[str, list[list[float]]]


class History(dict[str, list[float]]):
    """What `fit` returns: each metric's values so far, oldest first.

    A validation metric, such as "val/loss", has an entry for each validation. A training metric has
    one for each step, and in a long run the mean over every 2, 4, 8, ... steps. `steps[name]` says
    after which step each entry was made.
    """

    def __init__(self) -> None:
        self.steps: dict[str, list[int]] = {}

    def __repr__(self) -> str:
        latest = (f"{name!r}: [..., {values[-1]:.4g}]" for name, values in self.items())
        return f"History({{{', '.join(latest)}}})"

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each step, and NaN where a metric has no entry."""
        require_extra("pandas", "plot")
        import pandas  # type: ignore[import-untyped]

        columns = {name: dict(zip(self.steps[name], self[name], strict=True)) for name in self}
        return pandas.DataFrame(columns).sort_index().rename_axis("step")

    def plot(self, *names: str) -> Any:
        """A plotly figure of these metrics, or of the losses. Show it, or call `write_html`."""
        for name in set(names) - self.keys():
            raise unknown("metric", name, self)
        chosen = names or [name for name in self if name.endswith("loss")]
        return line_plot({name: (self.steps[name], self[name]) for name in chosen}, "step")


def line_plot(lines: Mapping[str, tuple[Any, Any]], x_title: str) -> Any:
    """A plotly figure with a line for each name's x and y values."""
    require_extra("plotly", "plot")
    from plotly import graph_objects  # type: ignore[import-untyped]

    figure = graph_objects.Figure(layout={"xaxis_title": x_title, "showlegend": True})
    for name, (x, y) in lines.items():
        figure.add_scatter(x=x, y=y, name=html.escape(name))  # plotly reads tags in a name
    return figure


class Recorder:
    """Collects the history, and keeps it in checkpoints."""

    def __init__(self) -> None:
        self._stride = 1
        self._windows: _Table = {}
        self._others: _Table = {}

    def add_window(self, step: int, name: str, total: float, weight: float) -> None:
        while step > self._stride * MOST_ENTRIES:
            self._stride *= 2
            finer, self._windows = self._windows, {}
            for each, entries in finer.items():
                for entry in entries:
                    self.add_window(int(entry[0]), each, entry[1], entry[2])
        entries, stride = self._windows.setdefault(name, []), self._stride
        if entries and (last := entries[-1])[0] > (step - 1) // stride * stride:
            entries[-1] = [step, last[1] + total, last[2] + weight]
        else:
            entries.append([step, total, weight])

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Values from outside a window, which are never merged."""
        for name, value in metrics.items():
            self._others.setdefault(name, []).append([step, value, 1.0])

    def history(self) -> History:
        history = History()
        for name in self._windows | self._others:
            entries = [*self._windows.get(name, ()), *self._others.get(name, ())]
            entries.sort(key=lambda entry: entry[0])
            history[name] = [total / weight for _, total, weight in entries]
            history.steps[name] = [int(entry[0]) for entry in entries]
        return history

    def state_dict(self) -> dict[str, Any]:
        tables = [
            {name: torch.tensor(e, dtype=torch.float64, device="cpu") for name, e in table.items()}
            for table in (self._windows, self._others)
        ]
        return {"stride": self._stride, "tables": tables}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A checkpoint of version 1 has none, and the history then begins at its step."""
        state = state or Recorder().state_dict()
        self._stride = state["stride"]
        self._windows, self._others = (
            {name: entries.tolist() for name, entries in table.items()} for table in state["tables"]
        )
