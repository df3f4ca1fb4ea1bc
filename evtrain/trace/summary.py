"""`evtrain trace summary`: what went wrong, and where the time went."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from evtrain.errors import printable
from evtrain.trace.reader import RankTrace
from evtrain.trace.spans import Site, duration
from evtrain.trace.totals import Tally, Times, Totals

_MOST_ROWS = 20
_SLOW_DATA_SHARE = 0.25


def summary(traces: Sequence[RankTrace]) -> Iterator[str]:
    """The summary's lines: findings first, then the tables."""
    ranks = [Totals(trace) for trace in traces]
    yield from _heading(ranks)
    sections = [
        _troubles(ranks),
        _tallies("Errors", "raised in", ranks, lambda rank: rank.errors),
        _tallies("Vetoes", "guard", ranks, lambda rank: rank.vetoes),
        _tallies("Skipped steps", "", ranks[:1], lambda rank: rank.skips),
        _tallies("Changes by handlers", "handler", ranks, lambda rank: rank.changes),
        _shares(ranks),
        _times("Time, summed over the ranks", [rank.times for rank in ranks]),
        _times("Time in other threads", [rank.background for rank in ranks]),
        _replacements(traces),
    ]
    for section in sections:
        if lines := list(section):
            yield from ("", *lines)


def clock_note(trace: RankTrace) -> Iterator[str]:
    """What a reader must know about a trace's times."""
    if trace.device != "cpu":
        yield (
            f"Times are the host's. Work on {trace.device} is queued, and shows in whichever span "
            "waits for it. device_times=True adds the device's own."
        )
    if trace.watch:
        yield "Times include the checksums of watch=True."


def _heading(ranks: Sequence[Totals]) -> Iterator[str]:
    first = ranks[0]
    trace = first.trace
    steps = "no steps" if not first.steps else f"steps {first.first_step} to {first.last_step}"
    yield f"{Path(trace.name).parent}: {steps}, {len(ranks)} of {trace.ranks} ranks, {trace.device}"
    yield f"packs: {', '.join(trace.packs) or 'none'}"
    yield from clock_note(trace)
    for rank in ranks:
        if rank.trace.full:
            yield f"The trace of rank {rank.trace.rank} reached max_bytes at step {rank.last_step}."


def _troubles(ranks: Sequence[Totals]) -> Iterator[str]:
    yield from dict.fromkeys(rank.verdict for rank in ranks if rank.verdict)
    if nan := min((rank.first_nan for rank in ranks if rank.first_nan), default=None):
        yield f"First NaN: at step {nan.step} on rank {nan.rank}, {nan.source}."
    for rank in ranks:
        yield from rank.last_hang
        if rank.last_hang and rank.trace.latest > rank.trace.hang_time:
            yield f"Rank {rank.trace.rank} moved on from there later."
        yield from rank.failure
        if rank.trace.open:
            span = rank.trace.open[-1]
            yield f"The trace of rank {span.rank} ends at step {span.step}, inside {span.path}."


def _tallies(
    title: str,
    who: str,
    ranks: Sequence[Totals],
    pick: Callable[[Totals], Mapping[tuple[str, str], Tally]],
) -> Iterator[str]:
    rows = [
        (tally.step, rank.trace.rank, tally.count, name, tally.example or what)
        for rank in ranks
        for (name, what), tally in pick(rank).items()
    ]
    if rows:
        rows.sort(key=lambda row: row[:2])
        yield title
        heading = ("first step", "rank", "times", who, "what")
        yield from _table(heading, [tuple(map(str, row)) for row in rows[:_MOST_ROWS]], numbers=3)
        if len(rows) > _MOST_ROWS:
            yield f"  and {sum(row[2] for row in rows[_MOST_ROWS:])} more"


def _shares(ranks: Sequence[Totals]) -> Iterator[str]:
    if not (ranks := [rank for rank in ranks if rank.elapsed]):
        return
    rows = [
        (
            str(rank.trace.rank),
            duration(rank.elapsed),
            *(f"{part / rank.elapsed:.1%}" for part in (rank.data, rank.waiting, rank.between)),
        )
        for rank in ranks
    ]
    yield "Waiting"
    yield from _table(("rank", "elapsed", "for data", "for ranks", "between spans"), rows, 5)
    starved = max(ranks, key=lambda rank: rank.data / rank.elapsed)
    if (share := starved.data / starved.elapsed) >= _SLOW_DATA_SHARE:
        yield f"The data is slow: rank {starved.trace.rank} waits for it {share:.0%} of the time."
    if len(ranks) > 1:
        yield from _slowest({rank.trace.rank: rank.work for rank in ranks})


def _slowest(work: Mapping[int, Mapping[Site, float]]) -> Iterator[str]:
    busy = {rank: sum(sites.values()) for rank, sites in work.items()}
    slowest = max(busy, key=busy.__getitem__)
    others = [rank for rank in work if rank != slowest]
    excess = {
        site: own - statistics.median(work[rank].get(site, 0) for rank in others)
        for site, own in work[slowest].items()
    }
    if excess:
        site = max(excess, key=excess.__getitem__)
        yield (
            f"Slowest rank: {slowest}, which works {duration(busy[slowest])} a step against "
            f"{duration(statistics.median(busy[rank] for rank in others))}. The largest difference "
            f"is in {site} on {site.point}."
        )


def _times(title: str, ranks: Sequence[Mapping[Site, Times]]) -> Iterator[str]:
    """Each point, longest first, with its handlers beneath it."""
    merged: defaultdict[Site, list[Times]] = defaultdict(list)
    for rank in ranks:
        for site, times in rank.items():
            merged[site].append(times)
    handlers = defaultdict(list)
    by_total = sorted(merged, key=lambda site: -sum(times.total for times in merged[site]))
    for site in by_total:
        if site.is_handler:
            handlers[site.point, site.kind == "veto"].append(site)
    rows = []
    for site in by_total:
        if not site.is_handler:
            own = handlers.pop((site.name, site.kind == "guards"), [])
            if own or site.kind == "wait":
                rows += [(site, site.label), *((each, f"  {each.kind} {each}") for each in own)]
    rows += [(s, f"{s.point}: {s.kind} {s}") for rest in handlers.values() for s in rest]
    if not rows:
        return
    on_device = any(times.device for each in merged.values() for times in each)
    heading = ("calls", "total", "own", "mean", "longest", *["device"] * on_device, "")
    yield title
    cells = [(*_figures(merged[site])[: len(heading) - 1], text) for site, text in rows]
    yield from _table(heading, cells, numbers=len(heading) - 1)


def _figures(ranks: Sequence[Times]) -> list[str]:
    calls, total = sum(times.calls for times in ranks), sum(times.total for times in ranks)
    own, device = sum(times.own for times in ranks), sum(times.device for times in ranks)
    longest = max(times.longest for times in ranks)
    return [str(calls), *map(duration, (total, own, total / max(calls, 1), longest, device))]


def _replacements(traces: Sequence[RankTrace]) -> Iterator[str]:
    lines = dict.fromkeys(
        f"  {site.label} {aside}"
        for trace in traces
        for site in trace.sites.values()
        for aside in site.aside
    )
    if lines:
        yield from ("Replaced", *lines)


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> Iterator[str]:
    """The first `numbers` columns are set to the right. Nothing is wrapped, so grep works."""
    cells = [[printable(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(width) if column < numbers else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        )
        yield f"  {'  '.join(padded)}".rstrip()
