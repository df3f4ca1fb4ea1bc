"""The four verbs: on, veto, replace and wrap."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, Unpack, overload

from evtrain.bus.points import E, Point
from evtrain.bus.subscription import Handler, Options, Verb
from evtrain.errors import ConfigError

if TYPE_CHECKING:
    from evtrain.bus.bus import Bus, Handle

F = TypeVar("F", bound=Handler)
Proceed = Callable[[], Any]
_MARKS = "__evtrain_marks__"


class Mark(NamedTuple):
    """A subscription that waits for a trainer."""

    verb: Verb
    point: Point[Any] | str
    options: Options


def _require_point(verb: Verb, point: object) -> None:
    if not isinstance(point, str | Point):
        raise ConfigError(f'{verb} needs a signal or a stage first, as in @{verb}("name").')


def _mark(verb: Verb, point: Point[Any] | str, options: Options) -> Callable[[F], F]:
    _require_point(verb, point)

    def decorate(function: F) -> F:
        setattr(function, _MARKS, (Mark(verb, point, options), *getattr(function, _MARKS, ())))
        return function

    return decorate


def on(signal: Point[Any] | str, **options: Unpack[Options]) -> Callable[[F], F]:
    """Mark a pack's method, or a function to be listed in `packs=`, as a listener."""
    return _mark("on", signal, options)


def veto(signal: Point[Any] | str, **options: Unpack[Options]) -> Callable[[F], F]:
    """Mark a guard: it returns a reason, or True, to stop what the signal announces."""
    return _mark("veto", signal, options)


def replace(stage: Point[Any] | str, **options: Unpack[Options]) -> Callable[[F], F]:
    """Mark a handler that takes the place of the stage's default."""
    return _mark("replace", stage, options)


def wrap(stage: Point[Any] | str, **options: Unpack[Options]) -> Callable[[F], F]:
    """Mark a `handler(event, proceed)` that runs around the stage."""
    return _mark("wrap", stage, options)


def marked_handlers(holder: object) -> Iterator[tuple[Handler, Mark]]:
    """The marked handlers of a function, a module or an object, in the order of definition."""
    if inspect.isroutine(holder):
        yield from ((holder, mark) for mark in getattr(holder, _MARKS, ()))
        return
    owners = [holder] if inspect.ismodule(holder) else reversed(type(holder).__mro__)
    # An override that is not decorated again keeps its parent's marks.
    marks = {
        name: getattr(member, _MARKS)
        for owner in owners
        for name, member in vars(owner).items()
        if inspect.isfunction(member) and hasattr(member, _MARKS)
    }
    for name, found in marks.items():
        yield from ((getattr(holder, name), mark) for mark in found)


class _BoundVerb:
    """A verb on a bus: a decorator, or a plain call when the handler is given."""

    def __init__(self, bus: "Bus", verb: Verb) -> None:
        self._bus = bus
        self._verb = verb

    def _subscribe(self, point: Point[Any] | str, handler: Handler | None, options: Options) -> Any:
        _require_point(self._verb, point)
        attach = partial(self._bus.attach, self._verb, self._bus.resolve(point), options)
        return attach if handler is None else attach(handler)


class _HandlerVerb(_BoundVerb):
    @overload
    def __call__(
        self, point: Point[E] | str, **options: Unpack[Options]
    ) -> Callable[[Callable[[E], Any]], "Handle"]: ...
    @overload
    def __call__(
        self, point: Point[E] | str, handler: Callable[[E], Any], **options: Unpack[Options]
    ) -> "Handle": ...
    def __call__(self, point: Any, handler: Any = None, **options: Unpack[Options]) -> Any:
        return self._subscribe(point, handler, options)


class _WrapVerb(_BoundVerb):
    @overload
    def __call__(
        self, point: Point[E] | str, **options: Unpack[Options]
    ) -> Callable[[Callable[[E, Proceed], Any]], "Handle"]: ...
    @overload
    def __call__(
        self,
        point: Point[E] | str,
        handler: Callable[[E, Proceed], Any],
        **options: Unpack[Options],
    ) -> "Handle": ...
    def __call__(self, point: Any, handler: Any = None, **options: Unpack[Options]) -> Any:
        return self._subscribe(point, handler, options)


class Verbs:
    """Gives the owner of a bus `on`, `veto`, `replace` and `wrap`. Each yields a `Handle`."""

    def __init__(self, bus: "Bus") -> None:
        self.bus = bus
        self.on = _HandlerVerb(bus, "on")
        """`on(signal, handler, **options)` adds a listener. Like each verb, it also decorates."""
        self.veto = _HandlerVerb(bus, "veto")
        """`veto(signal, handler)` adds a guard, which returns a reason or True to cancel."""
        self.replace = _HandlerVerb(bus, "replace")
        """`replace(stage, handler)` runs the handler in place of the stage's default."""
        self.wrap = _WrapVerb(bus, "wrap")
        """`wrap(stage, handler)` runs `handler(event, proceed)` around the stage."""
