"""What a trace describes: places in the plan, and the spans of time spent in them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

HANDLER_KINDS = frozenset({"on", "veto", "wrap", "replace", "default"})
KINDS = HANDLER_KINDS | {"signal", "guards", "stage", "wait"}


class Site(NamedTuple):
    """A signal, a signal's guards, a stage, a wait for other ranks, or a handler.

    A handler's `kind` is its verb, and `point` names the signal or stage that it is on. `aside`
    lists the handlers of a signal or stage that do not run, each with what replaced it.
    """

    kind: str
    name: str
    point: str = ""
    pack: str = ""
    location: str = ""
    aside: tuple[str, ...] = ()

    @property
    def is_handler(self) -> bool:
        """Whether this is someone's function, rather than a place where functions run."""
        return self.kind in HANDLER_KINDS

    @property
    def label(self) -> str:
        """The name, in the notation of `explain()`."""
        if self.kind == "stage":
            return f"[{self.name}]"
        if self.kind == "guards":
            return f"{self.name}*"
        return f"wait in {self.name}" if self.kind == "wait" else self.name

    def __str__(self) -> str:
        return f"{self.label} ({self.location})" if self.location else self.label


class Change(NamedTuple):
    """A watched value has a new checksum, `digest`. `first` marks the first sight of that value.

    `size` is a loss or a rate itself, or the 2-norm of this rank's tensors. `parts` names the
    tensors that changed, if only a few did, and `zeroed` says that those are now all zero.
    """

    name: str
    step: int
    digest: str
    size: float | None
    size_before: float | None
    parts: tuple[str, ...]
    zeroed: bool
    first: bool

    def __str__(self) -> str:
        text = f"{self.name} of {', '.join(self.parts)}" if self.parts else self.name
        text += ", now zero" * self.zeroed
        if self.size is None:
            return text
        measure = "norm " if self.name in ("weights", "gradients") else ""
        before = "" if self.size_before is None else f"{self.size_before:.6g} -> "
        return f"{text} ({measure}{before}{self.size:.6g})"


@dataclass(slots=True, eq=False, repr=False)
class Span:
    """One run of a signal, a stage or a handler, or one wait for other ranks.

    `step` is the step that it is part of or follows, counted from 1 as in logs. `start` and `end`
    are nanoseconds on the CPU's clock since the trace began. `end` is None while the span is open,
    as in the trace of a job that hangs or was killed.
    """

    site: Site
    rank: int
    step: int
    start: int
    parent: "Span | None"
    depth: int
    phase: str | None = None
    filler: bool = False
    end: int | None = None
    inner: int = 0  # the time spent in the spans inside this one
    veto: str | None = None
    error: str | None = None
    changes: Sequence[Change] = ()
    device_ns: int | None = None
    thread: str | None = None  # named only if it is not the loop's own

    def __repr__(self) -> str:
        return f"Span({self.site.kind} {self.site.name!r}, step={self.step}, rank={self.rank})"

    @property
    def name(self) -> str:
        """The signal's, stage's or handler's name, or a wait's purpose."""
        return self.site.name

    @property
    def seconds(self) -> float | None:
        """The duration, if the span has ended."""
        return None if self.end is None else (self.end - self.start) / 1e9

    @property
    def handler(self) -> "Span | None":
        """The innermost handler that was running: this span, or one around it."""
        return next((span for span in outwards(self) if span.site.is_handler), None)

    @property
    def path(self) -> str:
        """The sites of the spans around this one and its own, outermost first, on one line."""
        sites = [span.site for span in outwards(self)]
        return path_of(reversed(sites)) + (f", phase {self.phase}" if self.phase else "")


def outwards(span: Span | None) -> Iterator[Span]:
    """The span, and each one around it."""
    while span is not None:
        yield span
        span = span.parent


def path_of(sites: Iterable[Site]) -> str:
    """Nested sites on one line. Default handlers only repeat their stage, and are left out."""
    return " > ".join(str(site) for site in sites if site.kind != "default")


def describe_hang(rank: int, step: int, path: str, seconds: float) -> str:
    """The first line of the report of a hang."""
    return f"Rank {rank} has stood still for {seconds:g} s, at step {step}, in {path}:"


def duration(nanoseconds: float) -> str:
    """A time for people to read."""
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.2f} {unit}"
    return f"{nanoseconds / 1e3:.1f} us"
