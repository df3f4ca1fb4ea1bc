"""One pass over a rank's trace, adding up what the summary prints."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from evtrain import signals
from evtrain.trace.reader import RankTrace, author
from evtrain.trace.spans import Change, Site, Span, describe_hang

# A reason may hold a number, and so be new each time.
_MOST_REASONS = 1000
_OTHER_REASONS = "(other reasons)"
# Backends talk in these stages, where a quick rank's waiting cannot be told from work.
_COLLECTIVE = {
    stage.name
    for stage in (signals.prepare, signals.backward, signals.finish_gradients, signals.grad_norm)
}


@dataclass(slots=True)
class Times:
    """Nanoseconds in one site. `own` leaves out the spans inside it."""

    calls: int = 0
    total: int = 0
    own: int = 0
    longest: int = 0
    device: int = 0


@dataclass(slots=True)
class Tally:
    """How often something happened, and the step at which it first did."""

    step: int
    example: str = ""
    count: int = 0


class Nan(NamedTuple):
    """A rank's first NaN. One that was only `noticed` may have come from another rank."""

    step: int
    noticed: bool
    rank: int
    source: str


class Totals:
    """One rank's sums and findings."""

    def __init__(self, trace: RankTrace) -> None:
        self.trace = trace
        self.times: defaultdict[Site, Times] = defaultdict(Times)
        self.background: defaultdict[Site, Times] = defaultdict(Times)
        self.vetoes: dict[tuple[str, str], Tally] = {}
        self.skips: dict[tuple[str, str], Tally] = {}
        self.changes: dict[tuple[str, str], Tally] = {}
        self.errors: dict[tuple[str, str], Tally] = {}
        self.first_nan: Nan | None = None
        self.last_hang: list[str] = []
        self.verdict, self._verdict_time = "", 0
        self.failure: list[str] = []
        self.first_step: int | None = None
        self.last_step = 0
        self.steps = self.in_spans = self.between = 0
        self._add_up()

    @property
    def elapsed(self) -> int:
        """From the first span to the last, less the pauses before each fit."""
        return self.in_spans + self.between

    @property
    def data(self) -> int:
        """The time spent waiting for data."""
        return self.times.get(Site("stage", signals.fetch.name), Times()).total

    @property
    def waiting(self) -> int:
        """The time spent waiting for other ranks in the trainer's own exchanges."""
        return sum(times.total for site, times in self.times.items() if site.kind == "wait")

    @property
    def work(self) -> dict[Site, float]:
        """Own time per step, in the sites where no other rank can be the cause of it."""
        return {
            site: times.own / max(self.steps, 1)
            for site, times in self.times.items()
            if site.is_handler and site.point not in _COLLECTIVE
        }

    def _add_up(self) -> None:
        ended: int | None = None
        raising = None
        for kind, span, record in self.trace.walk():
            if kind == "out" and span:
                _add(self.times[span.site if span.site.is_handler else _bare(span.site)], span)
                # An error passes through every span around the one that raised it.
                if span.error and span.error != raising:
                    _count(self.errors, span.path, span.error, span.step)
                raising = span.error
                if span.parent is None:
                    ended = record["t"]
                    self.in_spans += record["t"] - span.start
            elif kind == "in" and span:
                raising = None
                if span.parent is None:
                    self._begin(span, ended)
            else:
                self._note(kind, span, record)

    def _begin(self, span: Span, ended: int | None) -> None:
        if ended is not None and span.name != signals.on_fit_start.name:
            self.between += span.start - ended
        if span.name == signals.pre_step.name and span.site.kind == "signal":
            self.steps += 1
            self.first_step = span.step if self.first_step is None else self.first_step
            self.last_step = span.step

    def _note(self, kind: str, span: Span | None, record: Any) -> None:
        match kind:
            case "background" if span:
                _add(self.background[span.site], span)
            case "device":
                self.times[_bare(self.trace.sites[record[kind]])].device += record["ns"]
            case "veto":
                _count(self.vetoes, author(span), record[kind], record["step"])
            case "skip":
                _count(self.skips, "", record[kind], record["step"])
            case "changed":
                self._change(span, record)
            case "nan":
                self._nan(record["step"], f"it comes from {record[kind]}", noticed=False)
            case "hang":
                rank, seconds = self.trace.rank, record["seconds"]
                first = describe_hang(rank, record["step"], record[kind], seconds)
                self.last_hang = [first, *record["stack"]]
                # The watchdog may speak first. An older verdict is about another hang.
                if self._verdict_time < self.trace.latest:
                    self.verdict = ""
            case "missing":
                self.verdict, self._verdict_time = record["verdict"], self.trace.latest
            case "failure":
                first = f"Rank {self.trace.rank} failed at step {record['step']}: {record[kind]}"
                self.failure = [first, *record["stack"]]

    def _change(self, span: Span | None, change: Change) -> None:
        if change.size is not None and math.isnan(change.size):
            how = "it was already" if change.first else f"{author(span)} put it"
            self._nan(change.step, f"{how} in the {change.name}", noticed=True)
        handler = span and span.handler
        if handler and handler.site.kind != "default" and not change.first:
            tally = _count(self.changes, author(span), change.name, change.step)
            tally.example = tally.example or str(change)

    def _nan(self, step: int, source: str, *, noticed: bool) -> None:
        self.first_nan = self.first_nan or Nan(step, noticed, self.trace.rank, source)


def _bare(site: Site) -> Site:
    """A signal or stage counts as one site, whichever of its handlers were replaced."""
    return site._replace(aside=()) if site.aside else site


def _add(times: Times, span: Span) -> None:
    length = (span.end or 0) - span.start
    times.calls += 1
    times.total += length
    times.own += length - span.inner
    if length > times.longest:
        times.longest = length


def _count(tallies: dict[tuple[str, str], Tally], who: str, what: str, step: int) -> Tally:
    if len(tallies) >= _MOST_REASONS and (who, what) not in tallies:
        what = _OTHER_REASONS
    tally = tallies.setdefault((who, what), Tally(step))
    tally.count += 1
    return tally
