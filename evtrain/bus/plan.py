"""The plan: what runs, in what order, compiled from the subscriptions."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from evtrain.bus import dispatch
from evtrain.bus.observer import Observer
from evtrain.bus.ordering import in_order
from evtrain.bus.points import Point, Stage
from evtrain.bus.subscription import Subscription, Verb, callable_name
from evtrain.errors import ConfigError

_VERBS: tuple[Verb, ...] = ("on", "veto", "wrap", "replace", "default")


class Plan:
    """A callable for each point: `emit[signal]`, `judge[signal]` and `run[stage]`.

    blinker's own `send` is unordered and cannot gather verdicts in order, hence this.
    """

    def __init__(
        self,
        subscriptions: Mapping[Point[Any], Sequence[Subscription]],
        known_names: Collection[str],
        claims: Mapping[type, str],
        observer: Observer | None = None,
    ) -> None:
        self.emit: dict[Point[Any], Callable[[Any], None]] = {}
        self.judge: dict[Point[Any], Callable[[Any], str | None]] = {}
        self.run: dict[Point[Any], Callable[[Any], Any]] = {}
        # Whatever the plan's user has worked out from it, which so lapses with the plan.
        self.derived: Any = None
        self._running: dict[Point[Any], list[Subscription]] = {}
        self._aside: dict[Subscription, str] = {}
        for point, candidates in subscriptions.items():
            running = self._without_yielders(candidates, claims)
            self._running[point] = [
                subscription
                for verb in _VERBS
                for subscription in sorted(
                    in_order((s for s in running if s.verb == verb), known_names),
                    key=lambda s: s.options.get("innermost", False),
                )
            ]
            self._compile(point)
            if observer is not None:
                self._observe(point, candidates, observer)

    def handlers(self, point: Point[Any], *verbs: Verb) -> list[Subscription]:
        """What runs on a point, in order."""
        return [s for s in self._running[point] if s.verb in (verbs or _VERBS)]

    def describe(self) -> Iterator[str]:
        """The plan as lines of text. Points where nothing happens are left out."""
        for point, running in self._running.items():
            rows: list[tuple[str, str]] = [(s.verb, f"{s}{_filters(s)}") for s in running]
            rows += [("aside", f"{s}: {why}") for s, why in self._aside.items() if s.point is point]
            indent = "  " * point.depth
            for number, (verb, text) in enumerate(rows):
                yield f"{'' if number else f'{indent}{point}':<28} {verb:<8}{text}"

    def _without_yielders(
        self, candidates: Sequence[Subscription], claims: Mapping[type, str]
    ) -> list[Subscription]:
        for subscription in candidates:
            if (concern := subscription.options.get("concern")) and concern in claims:
                self._aside[subscription] = f"{claims[concern]} claimed {concern.__name__}"
        replacers = [s for s in candidates if s.verb == "replace" and s not in self._aside]
        chosen = [s for s in replacers if not s.options.get("fallback")] or replacers
        if len(chosen) > 1:
            raise ConfigError(
                f"{chosen[0]} and {chosen[1]} both replace the {chosen[0].point.name} stage. "
                "Keep one, or make the other a wrap."
            )
        for subscription in replacers:
            if subscription not in chosen:
                self._aside[subscription] = _replaced_by(chosen[0])
        return [
            s for s in candidates if s not in self._aside and not (chosen and s.verb == "default")
        ]

    def _compile(self, point: Point[Any]) -> None:
        if isinstance(point, Stage):
            work = next(iter(self.handlers(point, "replace", "default")), None)
            self.run[point] = dispatch.staging(point, work, self.handlers(point, "wrap"))
        else:
            self.emit[point] = dispatch.listening(self.handlers(point, "on"))
            self.judge[point] = dispatch.guarding(self.handlers(point, "veto"))

    def _observe(
        self, point: Point[Any], candidates: Sequence[Subscription], observer: Observer
    ) -> None:
        why = dict(self._aside)
        for replacer in self.handlers(point, "replace"):
            why |= {s: _replaced_by(replacer) for s in candidates if s.verb == "default"}
        aside = [f"{s}: {why[s]}" for s in candidates if s in why]
        if isinstance(point, Stage):
            self.run[point] = observer.around_point(point, "stage", self.run[point], aside)
            return
        self.emit[point] = observer.around_point(point, "signal", self.emit[point], aside)
        if self.handlers(point, "veto"):
            self.judge[point] = observer.around_point(point, "guards", self.judge[point], ())


def _replaced_by(replacer: Subscription) -> str:
    return f"{replacer.label} replaces it"


def _filters(subscription: Subscription) -> str:
    options: Mapping[str, Any] = subscription.options
    return "".join(
        f" {key}={callable_name(options[key]) if key == 'when' else options[key]}"
        for key in ("every", "once", "when")
        if key in options
    )
