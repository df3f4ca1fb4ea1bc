"""The register of signals, stages and subscriptions."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, cast

import blinker

from evtrain.bus.observer import Observer
from evtrain.bus.plan import Plan
from evtrain.bus.points import Point, Stage
from evtrain.bus.subscription import Handler, Options, Subscription, Verb
from evtrain.errors import ConfigError, unknown


class Handle:
    """What `trainer.on` and the other verbs return. It can be called, and removes the handler.

    Examples:
        >>> with trainer.on("post_step", report):
        ...     trainer.fit(data)
    """

    def __init__(self, bus: "Bus", handler: Handler, subscriptions: list[Subscription]) -> None:
        self._bus = bus
        self.handler = handler
        self.subscriptions = subscriptions

    def __call__(self, *arguments: Any) -> Any:
        return self.handler(*arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Unsubscribe. Doing so twice is harmless."""
        for subscription in self.subscriptions:
            self._bus.unsubscribe(subscription)


class Bus:
    """Holds subscriptions in a blinker namespace of its own, and compiles them into a `Plan`."""

    def __init__(self, points: Iterable[Point[Any]] = ()) -> None:
        self.points: dict[str, Point[Any]] = {}
        self.claims: dict[type, str] = {}
        # Names outlive their handlers, so that removing one cannot break another's `after=`.
        self.known_names: set[str] = set()
        self.observer: Observer | None = None
        self._namespace = blinker.Namespace()
        self._positions = itertools.count()
        self._plan: Plan | None = None
        self.declare(*points)

    @property
    def plan(self) -> Plan:
        """The current plan. It is rebuilt after any change, and a held one is not altered."""
        if self._plan is None:
            self._plan = self.compile()
        return self._plan

    def compile(self, keep: Callable[[Subscription], bool] | None = None) -> Plan:
        """A new plan, of all subscriptions or of those that `keep` accepts."""
        subscriptions = {
            point: list(filter(keep, self.subscriptions(point))) for point in self.points.values()
        }
        return Plan(subscriptions, self.known_names, self.claims, self.observer)

    def observe(self, observer: Observer | None) -> None:
        """Compile `observer` into all plans from now on. None takes it out again."""
        self.observer, self._plan = observer, None
        for subscription in self._all():
            self._show_to_observer(subscription)

    def declare(self, *points: Point[Any]) -> None:
        for point in points:
            if point.name not in self.points:
                self.points[point.name] = point
                self._plan = None
                if isinstance(point, Stage) and point.default is not None:
                    self.attach("default", point, {}, point.default)
            elif self.points[point.name] is not point:
                raise ConfigError(f"Two signals or stages are named {point.name!r}. Rename one.")

    def resolve(self, point: Point[Any] | str) -> Point[Any]:
        """The point of that name. One given as an object is declared on first sight."""
        if isinstance(point, Point):
            self.declare(point)
            return point
        if point not in self.points:
            raise unknown("signal or stage", point, self.points, "Declare your own ones first.")
        return self.points[point]

    def claim(self, concern: type, owner: str) -> None:
        """Make the handlers that were subscribed with `concern=` step aside for `owner`."""
        if self.claims.setdefault(concern, owner) != owner:
            raise ConfigError(
                f"{self.claims[concern]} and {owner} both claim {concern.__name__}. Keep one."
            )
        self._plan = None

    def subscriptions(self, point: Point[Any]) -> list[Subscription]:
        receivers = self._namespace.signal(point.name).receivers_for(blinker.ANY)
        return sorted(cast(Iterable[Subscription], receivers), key=lambda s: s.position)

    def attach(
        self, verb: Verb, point: Point[Any], options: Options, handler: Handler, pack: object = None
    ) -> Handle:
        """Subscribe a handler. One that is already there, with the same options, stays single."""
        stacked = []
        if isinstance(handler, Handle):
            stacked = handler.subscriptions
            handler = handler.handler
        subscription = Subscription(verb, point, handler, options, pack, next(self._positions))
        for other in self.subscriptions(point):
            if (other.verb, other.handler, other.options) == (verb, handler, options):
                return Handle(self, handler, [*stacked, other])
        self._show_to_observer(subscription)
        self._namespace.signal(point.name).connect(subscription, weak=False)
        self.known_names |= subscription.names
        self._plan = None
        return Handle(self, handler, [*stacked, subscription])

    def unsubscribe(self, subscription: Subscription) -> None:
        self._namespace.signal(subscription.point.name).disconnect(subscription)
        subscription.retire()
        self._plan = None

    def state_dict(self) -> list[list[Any]]:
        """The handlers with `once=True` that have had their turn."""
        return [key for key, each in self._once_handlers() if each.spent]

    def load_state_dict(self, spent: list[list[Any]]) -> None:
        for key, each in self._once_handlers():
            # Version 1 of the checkpoint has no number, and lists a label once for each handler.
            if key in spent or spent.count(key[:2]) > key[2]:
                each.retire()
            else:
                each.revive()

    def _once_handlers(self) -> Iterator[tuple[list[Any], Subscription]]:
        """Each with its point, its label, and how many before it have the same."""
        seen: Counter[tuple[str, str]] = Counter()
        for each in self._all():
            if each.options.get("once") is True:
                yield [*(name := (each.point.name, each.label)), seen[name]], each
                seen[name] += 1

    def _all(self) -> list[Subscription]:
        return [each for point in self.points.values() for each in self.subscriptions(point)]

    def _show_to_observer(self, subscription: Subscription) -> None:
        observer = self.observer
        subscription.run_as(
            subscription.handler if observer is None else observer.around_handler(subscription)
        )
