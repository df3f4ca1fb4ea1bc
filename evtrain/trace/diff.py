"""`evtrain trace diff`: the first place at which two runs, or the ranks of one, differ."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, islice, takewhile, zip_longest
from typing import NamedTuple

from evtrain import signals
from evtrain.errors import ConfigError
from evtrain.trace.reader import Entry, RankTrace, author
from evtrain.trace.spans import Change, Span, outwards

# How far to look for the other side's moment, to tell an extra one from a different one.
_LOOKAHEAD = 200


class Moment(NamedTuple):
    """A span, veto, error or change. Two traces agree for as long as these have equal keys."""

    key: Hashable
    step: int
    span: Span | None
    what: str | Change = ""

    @property
    def slot(self) -> Hashable:
        """What corresponds to this moment on the other side, whatever its value there."""
        if isinstance(self.what, Change):
            handler = self.span and self.span.handler
            return self.what.name, handler and (handler.name, handler.site.point)
        return self.key

    def __str__(self) -> str:
        if isinstance(self.what, Change):
            value = f"{self.what}, fingerprint {self.what.digest}"
            return f"has {value}" if self.what.first else f"{author(self.span)} changes {value}"
        place = self.span.path if self.span else "the trainer's loop"
        return f"{place} {self.what}" if self.what else f"runs {place}"


class Side(NamedTuple):
    """A trace, and what to call it."""

    name: str
    trace: RankTrace


class Difference(NamedTuple):
    """The step at which two sides first differ, and how."""

    step: int
    lines: list[str]


Moments = Callable[[Iterator[Entry]], Iterator[Moment]]


def between_runs(a: Sequence[RankTrace], b: Sequence[RankTrace]) -> tuple[bool, list[str]]:
    """Whether two runs differ, and the lines that say where. Equal ranks are compared."""
    of_b = {trace.rank: trace for trace in b}
    pairs = [(one, of_b[one.rank]) for one in a if one.rank in of_b]
    if not pairs:
        raise ConfigError("The two traces have no rank in common. Give two runs' folders.")
    lines = [f"A: {pairs[0][0].name}", f"B: {pairs[0][1].name}"]
    for name, own, other in (("A", a[0], b[0]), ("B", b[0], a[0])):
        if extra := [pack for pack in own.packs if pack not in other.packs]:
            lines.append(f"Only {name} has the packs: {', '.join(extra)}")
    if a[0].ranks != b[0].ranks:
        lines.append(f"A has {a[0].ranks} ranks, and B has {b[0].ranks}.")
    suffixes = [f" on rank {one.rank}" if one.ranks > 1 else "" for one, _ in pairs]
    sides = [
        (Side(f"A{suffix}", one), Side(f"B{suffix}", other))
        for suffix, (one, other) in zip(suffixes, pairs, strict=True)
    ]
    return _report(lines, sides, _flow, _values)


def between_ranks(run: Sequence[RankTrace]) -> tuple[bool, list[str]]:
    """Whether a run's ranks differ in what they must share, and the lines that say where."""
    if len(run) < 2:
        raise ConfigError(f"{run[0].name} is the only rank. Give a second run to compare it with.")
    first, *others = (Side(f"rank {trace.rank}", trace) for trace in run)

    def shared_values(entries: Iterator[Entry]) -> Iterator[Moment]:
        for moment in _values(entries):
            name = moment.what.name if isinstance(moment.what, Change) else None
            if name == "lr" or (name == "weights" and not any(each.sharded for each in run)):
                yield moment

    lines = [f"{first.trace.name} and {len(others)} more"]
    return _report(lines, [(first, other) for other in others], _shared_flow, shared_values)


def _report(
    lines: list[str], pairs: Sequence[tuple[Side, Side]], flow: Moments, values: Moments
) -> tuple[bool, list[str]]:
    watched = all(side.trace.watch for pair in pairs for side in pair)
    starts = [_common_start(*pair) for pair in pairs]
    if late := max(filter(None, starts), default=None):
        lines.append(f"They begin at different steps, and are compared from step {late}.")
    differ = False
    for subject, moments in [("Control flow", flow), *[("Values", values)] * watched]:
        found = (
            _first_difference(*pair, moments, at) for pair, at in zip(pairs, starts, strict=True)
        )
        if first := min(filter(None, found), key=lambda each: each.step, default=None):
            lines += [f"{subject}: they part at step {first.step}."]
            lines += [f"  {line}" for line in first.lines]
            differ = True
        else:
            lines.append(f"{subject}: the same, as far as both were recorded.")
    if not watched:
        lines.append("Values: not compared, since that takes watch=True on both sides.")
    return differ, lines


def _first_difference(a: Side, b: Side, moments: Moments, start: int | None) -> Difference | None:
    streams = [moments(_from_step(side.trace, start)) for side in (a, b)]
    for one, other in zip_longest(*streams):
        if one is None or other is None:
            return _after_the_end(a, b, other) if one is None else _after_the_end(b, a, one)
        if one.key == other.key:
            continue
        step, lines = min(one.step, other.step), [f"{a.name}: {one}", f"{b.name}: {other}"]
        if one.slot != other.slot:
            # If one side soon does what the other does now, it has only done something extra.
            lag_a, lag_b = _lag(streams[0], one, other), _lag(streams[1], other, one)
            if lag_a < lag_b:
                step, lines = one.step, [f"only {lines[0]}"]
            elif lag_b < lag_a:
                step, lines = other.step, [f"only {lines[1]}"]
        return Difference(step, lines)
    return None


def _lag(stream: Iterator[Moment], current: Moment, sought: Moment) -> int:
    if current.what and not sought.what:  # a veto or an error, where the other side goes on
        return -1
    ahead = takewhile(lambda moment: moment.step <= sought.step, islice(stream, _LOOKAHEAD))
    return next((lag for lag, moment in enumerate(ahead) if moment.slot == sought.slot), _LOOKAHEAD)


def _after_the_end(ended: Side, other: Side, moment: Moment) -> Difference | None:
    trace = ended.trace
    if trace.full or (trace.last_step is not None and moment.step > trace.last_step):
        return None
    ending = f"ends inside {trace.open[-1].path}" if trace.open else "ends"
    step = trace.open[-1].step if trace.open else moment.step
    return Difference(step, [f"{ended.name}: {ending}", f"{other.name}: {moment}"])


def _begins_a_window(entry: Entry) -> bool:
    kind, span, _ = entry
    return kind == "in" and span is not None and span.name == signals.pre_step.name


def _common_start(a: Side, b: Side) -> int | None:
    """The first step that both hold, unless both begin at the same one."""
    firsts = [next(filter(_begins_a_window, side.trace.walk()), None) for side in (a, b)]
    steps = {entry[2]["step"] for entry in firsts if entry is not None}
    if len(steps) < 2:
        return None
    start = max(steps)
    if not all(any(_from_step(side.trace, start)) for side in (a, b)):
        raise ConfigError(f"{a.trace.name} and {b.trace.name} have no step in common.")
    return int(start)


def _from_step(trace: RankTrace, start: int | None) -> Iterator[Entry]:
    """The entries from that step's window on, after the watched values as they stand there."""
    entries = trace.walk()
    if start is None:
        return entries
    state: dict[str, Entry] = {}
    for entry in entries:
        kind, _, record = entry
        # A batch and its losses do not outlast their window.
        if kind == "changed" and record.name not in ("batch", "loss", "scaled loss"):
            standing = Change(record.name, start, record.digest, record.size, None, (), False, True)
            state[record.name] = (kind, None, standing)
        elif _begins_a_window(entry) and record["step"] >= start:
            return chain((state[name] for name in sorted(state)), [entry], entries)
    return iter(())


def _flow(entries: Iterator[Entry]) -> Iterator[Moment]:
    for kind, span, record in entries:
        if kind == "in" and span:
            # Files and lines are left out: an edit elsewhere in the script moves them.
            key = (*span.site[:3], span.step, span.phase)
            yield Moment(key, span.step, span)
        elif kind == "out" and span and span.error:
            error_type = span.error.partition(":")[0]
            yield Moment((kind, error_type), span.step, span, f"raises {span.error}")
        elif kind == "veto":
            yield Moment((kind, record[kind]), record["step"], span, f"vetoes: {record[kind]}")


def _shared_flow(entries: Iterator[Entry]) -> Iterator[Moment]:
    """Stages, waits, vetoes and errors. Listeners may differ by rank, and fillers skip signals."""
    for moment in _flow(entries):
        kind = moment.span and moment.span.site.kind
        if moment.what or kind == "wait" or (kind == "stage" and not _in_a_listener(moment.span)):
            yield moment


def _in_a_listener(span: Span | None) -> bool:
    return any(each.site.kind in ("on", "veto") for each in outwards(span))


def _values(entries: Iterator[Entry]) -> Iterator[Moment]:
    for kind, span, change in entries:
        # An unseeded generator starts anywhere, which matters only once it is drawn from.
        if kind == "changed" and not (change.first and change.name.startswith("random.")):
            yield Moment((change.name, change.digest), change.step, span, change)
