"""The two things a handler can subscribe to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Self, TypeVar


class BaseEvent:
    """What the bus asks of an event."""

    __slots__ = ()
    # For events that `sampled` must tailor even to a handler without a filter.
    every_by_default: ClassVar[int | None] = None

    @property
    def count(self) -> int:
        """Which occurrence this is, from 1. The `every=` and `once=` filters read it."""
        raise NotImplementedError

    def sampled(self, every: int) -> Self | None:
        """What a handler filtered by `every=` receives, or None if it is not due."""
        return None if self.count % every else self

    def collects(self, verdict: object, guard: Any) -> bool:
        """Whether the event has taken a guard's answer, to read it later. If not, the bus does."""
        return False

    def where(self) -> str:
        """When and where this happened, for the note on an error."""
        return f"occurrence {self.count}"


E = TypeVar("E", bound=BaseEvent)


@dataclass(frozen=True, eq=False, repr=False)
class Point(Generic[E]):
    """A signal or a stage. `depth` is its indentation in `explain()`."""

    name: str
    event: type[E]
    depth: int = field(default=0, kw_only=True)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Signal(Point[E]):
    """An announcement. Listeners hear it; if it is `vetoable`, guards can stop what it announces.

    Examples:
        >>> on_sample = Signal("on_sample", SampleEvent)
        >>> trainer.declare(on_sample)
        >>> trainer.emit(on_sample, text="...")
    """

    vetoable: bool = False

    def __str__(self) -> str:
        return f"{self.name}*" if self.vetoable else self.name


@dataclass(frozen=True, eq=False, repr=False)
class Stage(Point[E]):
    """Work with a `default` handler, which subscribers can replace or wrap.

    `result` names the event's field that holds the outcome. A handler may set that field or
    return the value, and `proceed()` returns it.
    """

    default: Callable[[E], Any] | None = None
    result: str | None = None

    def __str__(self) -> str:
        return f"[{self.name}]"
