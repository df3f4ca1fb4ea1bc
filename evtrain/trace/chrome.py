"""Export in the Trace Event Format, which Perfetto and chrome://tracing open."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from evtrain.trace.reader import RankTrace, author, step_of
from evtrain.trace.spans import Span

Event = dict[str, Any]
_MARKED = ("veto", "skip", "nan", "hang", "failure")


def write_chrome(traces: Sequence[RankTrace], steps: range, out: TextIO) -> None:
    """Write a process per rank, one event at a time."""
    origin = min(trace.began for trace in traces)
    encode = json.JSONEncoder(separators=(",", ":")).encode
    out.write('{"displayTimeUnit":"ms","traceEvents":[')
    separator = "\n"
    for trace in traces:
        for event in _Track(trace, trace.began - origin).events(steps):
            event["pid"] = trace.rank
            out.write(separator + encode(event))
            separator = ",\n"
    out.write("\n]}\n")


class _Track:
    def __init__(self, trace: RankTrace, offset: int) -> None:
        self._trace = trace
        self._offset = offset
        self._threads: dict[str | None, int] = {}

    def events(self, steps: range) -> Iterator[Event]:
        trace = self._trace
        yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {trace.rank}"}}
        yield from self._name_thread(None)
        for entry in trace.walk():
            kind, span, record = entry
            if kind == "in" or (step := step_of(entry)) is None or step not in steps:
                continue
            if kind in ("out", "background") and span:
                yield from self._name_thread(span.thread)
                yield self._slice(span)
            elif kind == "metrics":
                yield from self._counters(record[kind], self._time(record["t"]))
            elif kind == "changed":
                yield self._instant(
                    f"changed {record.name}", step, what=str(record), by=author(span)
                )
            elif kind in _MARKED:
                mark = self._instant(kind, step, what=record[kind])
                if kind == "hang":
                    mark["ts"] = self._time(record["t"])
                yield mark
        yield from (self._slice(span) for span in trace.open if span.step in steps)

    def _name_thread(self, thread: str | None) -> Iterator[Event]:
        if thread not in self._threads:
            self._threads[thread] = tid = len(self._threads)
            name = thread or "loop, in host time"
            yield {"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": name}}

    def _slice(self, span: Span) -> Event:
        site = span.site
        details = {
            "location": site.location,
            "aside": site.aside,
            "phase": span.phase,
            "filler": span.filler,
            "veto": span.veto,
            "error": span.error,
            "unfinished": span.end is None,
        }
        return {
            "ph": "X",
            "name": site.label,
            "cat": site.kind,
            "tid": self._threads[span.thread],
            "ts": self._time(span.start),
            "dur": (self._trace.end_of(span) - span.start) / 1000,
            "args": {"step": span.step, **{key: value for key, value in details.items() if value}},
        }

    def _counters(self, metrics: dict[str, Any], now: float) -> Iterator[Event]:
        for name, value in metrics.items():
            if math.isfinite(float(value)):
                yield {"ph": "C", "name": name, "tid": 0, "ts": now, "args": {"value": value}}

    def _instant(self, name: str, step: int, **details: str) -> Event:
        now, arguments = self._time(self._trace.latest), {"step": step, **details}
        return {"ph": "i", "s": "t", "name": name, "tid": 0, "ts": now, "args": arguments}

    def _time(self, nanoseconds: int) -> float:
        return round(self._offset + nanoseconds / 1000, 3)
