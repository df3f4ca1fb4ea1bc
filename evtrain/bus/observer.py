"""The hook through which a tool sees everything that a bus runs."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from evtrain.bus.points import Point
from evtrain.bus.subscription import Handler, Subscription

# A signal's listeners and its guards are two calls, since the loop works between them.
Part = Literal["signal", "guards", "stage"]


class Observer(Protocol):
    """Supplies stand-ins while a plan is compiled. It subscribes nothing, so it changes no need."""

    def around_point(
        self, point: Point[Any], part: Part, call: Handler, aside: Sequence[str]
    ) -> Handler:
        """What to run instead of `call`. `aside` says which handlers gave way, and to whom."""

    def around_handler(self, subscription: Subscription) -> Handler:
        """What to run instead of `subscription.handler`, whenever its filters let it run."""
