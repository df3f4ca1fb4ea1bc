"""Packs: handlers that come as a set, and how `packs=` and `without=` find them."""

import functools
import inspect
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import Any

from evtrain.bus import Point, marked_handlers
from evtrain.concerns import Resumable
from evtrain.errors import ConfigError, unknown

logger = logging.getLogger("evtrain")
DEFAULT_PACKS = ("ddp", "nonfinite", "fused", "progress")
ENTRY_POINT_GROUP = "evtrain.packs"


class Pack:
    """A set of handlers. Subclass it, and mark methods with `on`, `veto`, `replace` and `wrap`.

    Examples:
        >>> class Decay(Pack):
        ...     @on("pre_backward")
        ...     def penalise(self, event):
        ...         event.loss = event.loss + event.model.penalty
    """

    # For `before=`, `after=` and `without=`. The class's name, unless a subclass sets another.
    name: str = "Pack"
    # The pack's own signals and stages.
    signals: Sequence[Point[Any]] = ()
    # Other packs that come with this one, given as in `packs=`.
    packs: Sequence[Any] = ()

    def __init_subclass__(cls) -> None:
        if cls.name in (base.__name__ for base in cls.__mro__[1:]):
            cls.name = cls.__name__

    def __repr__(self) -> str:
        return self.name

    def applies(self, trainer: Any) -> bool:
        """Whether the pack has anything to do on this rank. If not, it is left out."""
        return True

    def declarations(self) -> Iterable[object]:
        """Return plain data for other packs to read. See `evtrain.concerns`."""
        return ()

    def setup(self, trainer: Any) -> None:
        """Called once, when all packs are declared: check, claim, or raise a `ConfigError`."""

    def explain(self) -> Iterable[str]:
        """Return lines about what the pack has done, for `trainer.explain()`."""
        return ()

    def handlers(self) -> Iterable[tuple[Any, Any]]:
        """Return each handler with the verb, point and options that it was marked with."""
        return marked_handlers(self)


class Bundle(Pack):
    """A pack made of packs: `Bundle("bf16-mixed", ClipNorm(1.0), name="recipe")`."""

    def __init__(self, *packs: Any, name: str = "Bundle") -> None:
        self.packs = packs
        self.name = name


class _Marked(Pack):
    """A decorated function, or a module or object that holds some."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self.name = getattr(holder, "__name__", type(holder).__name__)

    def handlers(self) -> Iterable[tuple[Any, Any]]:
        return marked_handlers(self._holder)


def choose(packs: Any, without: str | Iterable[str]) -> list[Pack]:
    """The user's packs, then the defaults that are neither turned off nor superseded."""
    unwanted = {without} if isinstance(without, str) else set(without)
    for name in unwanted - set(DEFAULT_PACKS):
        raise unknown("default pack", name, DEFAULT_PACKS, "It is named in without=.")
    chosen = list({id(pack): pack for pack in _expand(packs)}.values())
    names = {pack.name for pack in chosen}
    kinds = {type(declared) for pack in chosen for declared in pack.declarations()}
    for name in DEFAULT_PACKS:
        if name not in unwanted and name not in names:
            chosen += [
                default
                for default in _expand(name)
                if kinds.isdisjoint(map(type, default.declarations()))
            ]
    return chosen


def declarations_of(packs: list[Pack], declarers: dict[type, Pack]) -> dict[type, object]:
    """What these packs declare, by kind. `declarers` notes who did, since only one pack may."""
    declared: dict[type, object] = {}
    for pack in packs:
        for declaration in pack.declarations():
            kind = type(declaration)
            if declarers.setdefault(kind, pack) is not pack and kind is not Resumable:
                raise ConfigError(
                    f"{declarers[kind]!r} and {pack!r} both declare {kind.__name__}. Keep one."
                )
            declared[kind] = declaration
    return declared


def with_trace_from_environment(packs: list[Pack]) -> list[Pack]:
    """`packs`, and the trace that EVTRAIN_TRACE asks for."""
    if not os.environ.get("EVTRAIN_TRACE"):
        return packs
    trace = _by_name("trace")
    if own := next((pack for pack in packs if isinstance(pack, type(trace))), None):
        logger.warning("EVTRAIN_TRACE is not used, since packs= already holds %r.", own)
        return packs
    return [*packs, trace]


def _expand(given: Any) -> Iterator[Pack]:
    if isinstance(given, str):
        yield from _expand(_by_name(given))
    elif isinstance(given, list | tuple):
        for member in given:
            yield from _expand(member)
    elif isinstance(given, Pack):
        yield given
        yield from _expand(given.packs)
    elif inspect.isclass(given):
        raise ConfigError(f"packs= holds the class {given.__name__}. Write {given.__name__}(...).")
    elif any(marked_handlers(given)):
        yield _Marked(given)
    else:
        raise ConfigError(
            f"{given!r} is no pack. Give a Pack, a pack's name, or a function or module with "
            "handlers marked by evtrain.on, veto, replace or wrap."
        )


@functools.cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _by_name(name: str) -> Any:
    if name not in _entry_points():
        _entry_points.cache_clear()  # it may have been installed since
    if name not in _entry_points():
        remedy = "Packs get their names when their package, evtrain included, is installed."
        raise unknown("pack", name, _entry_points(), remedy)
    found = _entry_points()[name].load()
    is_factory = inspect.isclass(found) or (callable(found) and not any(marked_handlers(found)))
    return found() if is_factory else found
