"""Reading a trace line by line, so that memory does not grow with its length."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from evtrain.errors import ConfigError
from evtrain.trace import files, schema
from evtrain.trace.spans import Change, Site, Span
from evtrain.trace.steps import Version1Steps

# A record's kind, the span that it opens, closes or lies in, and the record or its `Change`.
Entry = tuple[str, Span | None, Any]
MOST_LINE_BYTES = 2**20
MOST_DEPTH = 1000


class RankTrace:
    """One rank's file. After `walk`, `open` holds the spans that had not ended."""

    def __init__(self, name: str, opener: Callable[[], BinaryIO]) -> None:
        self.name = name
        self._opener = opener
        header = self._header()
        self._version: int = header["version"]
        self.rank: int = header["rank"]
        self.ranks: int = header["ranks"]
        self.began: int = header["began"]  # microseconds since 1970
        self.device: str = header["device"]
        self.watch: bool = header["watch"]
        self.packs: list[str] = header["packs"]
        self.last_step: int | None = header["steps"][1] and header["steps"][1] - 1
        self.sharded = self.full = False
        self.open: list[Span] = []
        self.latest = self.hang_time = 0
        self.sites: dict[int, Site] = {}
        self._sizes: dict[str, float | None] = {}

    def walk(self) -> Iterator[Entry]:
        """Each record in turn. A cut-off last line is passed over, and any other bad one named."""
        self.open, self.sites, self._sizes, self.latest, self.hang_time = [], {}, {}, 0, 0
        decode = json.JSONDecoder().decode
        self._old_steps = Version1Steps() if self._version == 1 else None
        with self._opener() as file:
            file.readline(MOST_LINE_BYTES)
            for number, line in enumerate(iter(partial(file.readline, MOST_LINE_BYTES), b""), 2):
                try:
                    record = decode(line.decode())
                except (ValueError, RecursionError):
                    if len(line) == MOST_LINE_BYTES:
                        raise self._bad(number, "it is longer than 1 MiB") from None
                    if not line.endswith(b"\n"):
                        return
                    if line.isspace():
                        continue
                    raise self._bad(number, "it is not JSON") from None
                try:
                    entry = self._follow(record)
                except ValueError as fault:
                    raise self._bad(number, fault) from None
                yield entry

    def end_of(self, span: Span) -> int:
        """The end of a span, or the last time in the trace if it never ended."""
        return max(self.latest, self.hang_time) if span.end is None else span.end

    def gather(self, wanted: Callable[[Entry], bool]) -> list[Entry]:
        """The wanted entries. It reads on to the end, to give their spans ends and device times."""
        entries, spans = [], dict[tuple[Site, int], Span]()
        for entry in self.walk():
            kind, span, record = entry
            if kind == "device":
                if timed := spans.get((self.sites[record["device"]], record["t"])):
                    timed.device_ns = record["ns"]
            elif wanted(entry):
                entries.append(entry)
                if kind == "in" and span:
                    spans[span.site, span.start] = span
        return entries

    def spans(self) -> list[Span]:
        """All spans. Each handler holds the changes that it made itself."""
        spans, changes = [], dict[Span, list[Change]]()
        for kind, span, change in self.gather(lambda entry: entry[0] != "out"):
            if kind in ("in", "background") and span:
                spans.append(span)
            elif kind == "changed" and span and (author := span.handler):
                author.changes = changes.setdefault(author, [])
                author.changes.append(change)
        return spans

    def _follow(self, record: Any) -> Entry:
        # Nearly all records are plain ins and outs, which are worth a quicker check.
        time = record.get("t") if type(record) is dict else None
        if type(time) is int and time < schema.LARGEST:
            if len(record) == 2 and type(record.get("out")) is int:
                return self._leave(record)
            step = record.get("step")
            plain = len(record) == 3 and type(record.get("in")) is int and type(step) is int
            if plain and 0 <= step < schema.LARGEST and self._old_steps is None:
                return self._enter(record)
        kind = schema.kind_of(record)
        if self._old_steps is not None and "step" in schema.RECORDS[kind]:
            self._old_steps.renumber(kind, record, self.sites, self.open)
        if kind in ("in", "out"):
            return self._enter(record) if kind == "in" else self._leave(record)
        return self._note(kind, record)

    def _enter(self, record: dict[str, Any]) -> Entry:
        stack, site = self.open, self._site(record["in"])
        if len(stack) == MOST_DEPTH:
            raise ValueError(f"it nests spans more than {MOST_DEPTH} deep")
        parent = stack[-1] if stack else None
        span = Span(site, self.rank, record["step"], self._advance(record["t"]), parent, len(stack))
        if parent is not None:
            span.phase, span.filler = parent.phase, parent.filler
        if len(record) > 3:
            span.phase = record.get("phase", span.phase)
            span.filler = record.get("filler", span.filler)
        stack.append(span)
        return "in", span, record

    def _leave(self, record: dict[str, Any]) -> Entry:
        stack, site = self.open, self._site(record["out"])
        if not stack or stack[-1].site is not site:
            if "error" not in record:
                raise ValueError(f"it ends {site.label}, which is not the innermost open span")
            # Ctrl-C can land between any two instructions, those that write a line included.
            depth = next((span.depth for span in reversed(stack) if span.site is site), None)
            if depth is None:
                return "interrupted", None, record
            del stack[depth + 1 :]
        span = stack.pop()
        span.end = end = self._advance(record["t"])
        span.error = record.get("error")
        if stack:
            stack[-1].inner += end - span.start
        return "out", span, record

    def _note(self, kind: str, record: dict[str, Any]) -> Entry:
        span = self.open[-1] if self.open else None
        match kind:
            case "site":
                if record["site"] in self.sites:
                    raise ValueError(f"it describes site {record['site']} a second time")
                texts = (record.get(name, "") for name in ("name", "point", "pack", "location"))
                site = Site._make((record["kind"], *texts, tuple(record.get("aside", ()))))
                self.sites[record["site"]] = site
            case "background":
                site, start = self._site(record[kind]), record["t"]
                span = Span(site, self.rank, record["step"], start, None, 0)
                span.end, span.error = start + record["ns"], record.get("error")
                span.thread = record["thread"]
            case "changed":
                return kind, span, self._change(record)
            case "device":
                self._site(record[kind])
            case "veto" if span is not None:
                span.veto = record[kind]
            case "hang":
                self.hang_time = record["t"]
            case "sharded":
                self.sharded = record[kind]
            case "full":
                # The ends of these spans were not recorded, which is not to say that they hang.
                self.full, self.open = True, []
        return kind, span, record

    def _change(self, record: dict[str, Any]) -> Change:
        name, sizes = record["changed"], self._sizes
        size = float(record["size"]) if "size" in record else None
        change = Change(
            name,
            record["step"],
            record["digest"],
            size,
            size_before=sizes.get(name),
            parts=tuple(record.get("parts", ())),
            zeroed=record.get("zeroed", False),
            first=name not in sizes,
        )
        sizes[name] = size
        return change

    def _site(self, number: int) -> Site:
        try:
            return self.sites[number]
        except KeyError:
            raise ValueError(f"site {number} has not been described") from None

    def _advance(self, time: int) -> int:
        if time < self.latest:
            raise ValueError("its time is earlier than that of the line before")
        self.latest = time
        return time

    def _header(self) -> dict[str, Any]:
        with self._opener() as file:
            line = file.readline(MOST_LINE_BYTES)
        try:
            header = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict) or header.get("format") != files.FORMAT:
            raise self._bad(1, "it is not the UTF-8 header of an evtrain trace")
        if header.get("version") not in (1, files.VERSION):
            raise ConfigError(
                f"{self.name} is a trace of version {header.get('version')!r:.20}, and this "
                f"evtrain reads versions up to {files.VERSION}. Use the evtrain that wrote it."
            )
        try:
            schema.require(schema.HEADER, header)
        except ValueError as fault:
            raise self._bad(1, fault) from None
        return header

    def _bad(self, line: int, fault: object) -> ConfigError:
        return ConfigError(
            f"{self.name}:{line}: bad line: {fault}. Repair the file, or trace again."
        )


def open_run(path: Path) -> list[RankTrace]:
    """The ranks of the run at `path`, in order."""
    traces = [RankTrace(str(file), partial(_open_bytes, file)) for file in files.find(path)]
    if len({trace.rank for trace in traces}) < len(traces):
        raise ConfigError(f"Two files in {path} are of the same rank. Keep each run in its folder.")
    return traces


def _open_bytes(path: Path) -> BinaryIO:
    return path.open("rb")


def step_of(entry: Entry) -> int | None:
    """The step that an entry belongs to, if any."""
    kind, span, record = entry
    step: int | None = record.step if kind == "changed" else record.get("step")
    return span.step if step is None and span is not None and kind == "out" else step


def author(span: Span | None) -> str:
    """Who made a change that was noticed in `span`."""
    handler = span and span.handler
    return "the trainer's loop" if handler is None else f"{handler.site} on {handler.site.point}"
