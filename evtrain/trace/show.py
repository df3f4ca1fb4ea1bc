"""`evtrain trace show`: one step as a tree."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from evtrain.errors import ConfigError
from evtrain.trace.reader import Entry, RankTrace, step_of
from evtrain.trace.schema import LARGEST
from evtrain.trace.spans import Span, describe_hang, duration
from evtrain.trace.summary import clock_note

# An evaluation belongs to one step, however many batches it has.
MOST_LINES = 5000


def show(trace: RankTrace, step: int) -> Iterator[str]:
    """The lines of one rank's step."""
    found, lowest, highest = 0, LARGEST, -1

    def wanted(entry: Entry) -> bool:
        nonlocal found, lowest, highest
        if entry[0] == "out" or (at := step_of(entry)) is None:
            return False
        lowest, highest = min(lowest, at), max(highest, at)
        found += at == step
        return at == step and found <= MOST_LINES

    entries = trace.gather(wanted)
    if not entries:
        held = f"It holds steps {lowest} to {highest}." if highest >= 0 else "It holds no steps."
        raise ConfigError(f"{trace.name} has no step {step}. {held}")
    yield f"{trace.name}: step {step} on rank {trace.rank} of {trace.ranks}"
    yield from clock_note(trace)
    yield from _tree(entries, trace.rank)
    if found > MOST_LINES:
        yield f"and {found - MOST_LINES} more records. `evtrain trace export` writes them all."


def _tree(entries: Sequence[Entry], rank: int) -> Iterator[str]:
    spans = [span for kind, span, _ in entries if kind == "in" and span]
    children = Counter(span.parent for span in spans)
    # A default handler that is alone in its stage would only repeat it.
    hidden = {s for s in spans if s.site.kind == "default" and children[s.parent] == 1}
    passed_on = {span.parent for span in spans if span.error}
    levels: dict[Span | None, int] = {}
    for kind, span, record in entries:
        if kind not in ("in", "background") or span is None:
            indent = "  " * (0 if kind == "metrics" else levels.get(span, 0))
            yield from (f"{'':>10}  {indent}{line}" for line in _note(kind, record, rank))
            continue
        level = levels.get(span.parent, 0)
        levels[span] = level + (span not in hidden)
        if span not in hidden:
            time = "open" if span.end is None else duration(span.end - span.start)
            yield f"{time:>10}  {'  ' * level}{_title(span)}"
        remarks = [f"aside: {aside}" for aside in span.site.aside]
        if span.error and span not in passed_on:
            remarks.append(f"raised {span.error}")
        yield from (f"{'':>10}  {'  ' * levels[span]}{remark}" for remark in remarks)


def _title(span: Span) -> str:
    site, parent = span.site, span.parent
    remarks = [
        span.phase and not (parent and parent.phase == span.phase) and f"phase {span.phase}",
        span.filler and not (parent and parent.filler) and "filler",
        span.thread and f"in thread {span.thread}",
        span.device_ns is not None and f"{duration(span.device_ns)} on the device",
    ]
    name = f"{site.kind} {site}" if site.is_handler else site.label
    return ", ".join([name, *(remark for remark in remarks if remark)])


def _note(kind: str, record: Any, rank: int) -> list[str]:
    match kind:
        case "changed":
            return [f"{'first saw' if record.first else 'changed'} {record}"]
        case "metrics":
            return [", ".join(f"{name} {float(v):.6g}" for name, v in record[kind].items())]
        case "hang":
            return [
                describe_hang(rank, record["step"], record[kind], record["seconds"]),
                *record["stack"],
            ]
        case "failure":
            return [f"failed: {record[kind]}", *record["stack"]]
    words = {"veto": "veto:", "skip": "skipped:", "nan": "first NaN, from"}
    return [f"{words[kind]} {record[kind]}"] if kind in words else []
