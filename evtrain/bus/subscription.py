"""One handler on one signal or stage, checked at the door."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

from evtrain.bus.points import Point, Signal, Stage
from evtrain.errors import ConfigError, require_count, unfit_signature, unknown

Verb = Literal["on", "veto", "replace", "wrap", "default"]
Handler = Callable[..., Any]


class Options(TypedDict, total=False):
    """The keywords that the four verbs take. docs/signals.md describes each."""

    name: str
    before: str | Sequence[str]
    after: str | Sequence[str]
    every: int
    once: int
    when: Callable[[Any], object]
    concern: type
    fillers: bool
    pure: bool
    fallback: bool
    on_shards: bool
    divides: bool
    queued: bool
    innermost: bool


_PLACED = {"name", "before", "after", "every", "once", "when", "concern"}
_KEYWORDS: dict[Verb, set[str]] = {
    "on": _PLACED,
    "veto": _PLACED | {"pure"},
    "wrap": _PLACED | {"fillers", "queued", "innermost"},
    "replace": {"name", "concern", "fallback", "on_shards", "divides", "queued"},
    "default": set(),
}


@dataclass(eq=False, slots=True)
class Subscription:
    """A handler, the verb and point it is on, and the pack that brought it."""

    verb: Verb
    point: Point[Any]
    handler: Handler
    options: Options
    pack: object = None
    position: int = 0
    # The handler, or an observer's stand-in for it.
    work: Handler = field(init=False)
    # What a plan calls: the work behind its filters, and nothing once it is removed.
    call: Handler = field(init=False)

    def __post_init__(self) -> None:
        self._check_point()
        self._check_options()
        self._check_handler()
        self.work = self.handler
        self.call = self._filtered()

    def __call__(self, *arguments: Any) -> Any:
        return self.call(*arguments)

    def __str__(self) -> str:
        return f"{self.label} ({self.location})"

    @property
    def name(self) -> str:
        return self.options.get("name") or callable_name(self.handler)

    @property
    def label(self) -> str:
        owner = self.name if self.pack is None else pack_name(self.pack)
        return self.name if owner == self.name else f"{owner}.{self.name}"

    @property
    def location(self) -> str:
        return locate(self.handler)

    @property
    def names(self) -> set[str]:
        """Every name by which `before=` and `after=` can refer to this handler."""
        return {self.name, self.label} | (set() if self.pack is None else pack_names(self.pack))

    @property
    def spent(self) -> bool:
        """Whether it was removed, or has had the one turn of `once=True`."""
        return self.call is _step_aside

    def references(self, side: Literal["before", "after"]) -> list[str]:
        names = self.options.get(side, ())
        return [names] if isinstance(names, str) else list(names)

    def run_as(self, work: Handler) -> None:
        """Put `work` in the handler's place, behind the same filters."""
        self.work = work
        if not self.spent:
            self.call = self._filtered()

    def retire(self) -> None:
        """Silence a listener, guard or wrapper at once, even in a plan that is running."""
        self.call = _step_aside

    def revive(self) -> None:
        """Give a handler with `once=True` its turn back."""
        self.call = self._filtered()

    def _filtered(self) -> Handler:
        handler = self.work
        every = self.options.get("every", self.point.event.every_by_default)
        once, when = self.options.get("once"), self.options.get("when")
        if every is None and once is None and when is None:
            return handler

        def call(event: Any, *proceed: Any) -> Any:
            due = event if every is None else event.sampled(every)
            if due is None or (once is not None and once is not True and due.count != once):
                return _step_aside(event, *proceed)
            if when is not None and not when(due):
                return _step_aside(event, *proceed)
            if once is not True:
                return handler(due, *proceed)
            self.retire()
            try:
                return handler(due, *proceed)
            finally:
                self.retire()  # one that loads a checkpoint would otherwise do so for ever

        return call

    def _check_point(self) -> None:
        point, verb = self.point, self.verb
        if verb in ("on", "veto") and isinstance(point, Stage):
            raise ConfigError(f"{point.name} is a stage, so {self} must use replace or wrap.")
        if verb in ("replace", "wrap") and isinstance(point, Signal):
            raise ConfigError(f"{point.name} is a signal, so {self} must use on or veto.")
        if verb == "veto" and isinstance(point, Signal) and not point.vetoable:
            raise ConfigError(
                f"{point.name} cannot be vetoed, so {self} must use on, or guard a signal that "
                "explain() marks with *."
            )

    def _check_options(self) -> None:
        for keyword in self.options.keys() - _KEYWORDS[self.verb]:
            raise unknown(f"keyword of {self.verb}()", keyword, _KEYWORDS[self.verb])
        if "every" in self.options:
            require_count(f"every= of {self}", self.options["every"])
        if self.options.get("once", True) is not True:
            require_count(f"once= of {self}", self.options["once"])
        if not callable(self.options.get("when", bool)):
            raise ConfigError(f"when= of {self} must be a function of the event.")
        for names in (self.options.get("before", ()), self.options.get("after", ())):
            if not isinstance(names, Sequence) or not all(isinstance(n, str) for n in names):
                raise ConfigError(f"before= and after= of {self} take a name or a list of names.")

    def _check_handler(self) -> None:
        if not callable(self.handler):
            raise ConfigError(f"The handler {self.handler!r} is not callable. Give a function.")
        deferred = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
        )
        if any(test(self.handler) for test in deferred):
            raise ConfigError(f"{self} would never run: remove its `async` or `yield`.")
        parameters = ("event", "proceed") if self.verb == "wrap" else ("event",)
        if (signature := unfit_signature(self.handler, *parameters)) is not None:
            raise ConfigError(
                f"{self} takes {signature}, but {self.verb}({self.point.name!r}) calls it with "
                f"({', '.join(parameters)}). Change its parameters."
            )


def _step_aside(event: object, proceed: Callable[[], Any] | None = None) -> Any:
    return None if proceed is None else proceed()


def pack_name(pack: object) -> str:
    return str(getattr(pack, "name", type(pack).__name__))


def pack_names(pack: object) -> set[str]:
    return {pack_name(pack), type(pack).__name__}


def _plain(handler: Any) -> Any:
    while isinstance(handler, partial):
        handler = handler.func
    return handler


def callable_name(handler: Handler) -> str:
    return str(getattr(_plain(handler), "__name__", type(handler).__name__))


def locate(handler: Handler) -> str:
    """The file and line that define a handler."""
    function = inspect.unwrap(_plain(handler))
    if not hasattr(function, "__code__"):
        function = type(function).__call__
    code = getattr(function, "__code__", None)
    if code is None:
        return "built in"
    return f"{Path(*Path(code.co_filename).parts[-2:])}:{code.co_firstlineno}"
