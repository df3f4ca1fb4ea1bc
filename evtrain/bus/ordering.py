"""Order from `before=` and `after=`, then from registration."""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable

from evtrain.bus.subscription import Subscription
from evtrain.errors import ConfigError, unknown


def in_order(subscriptions: Iterable[Subscription], known: Collection[str]) -> list[Subscription]:
    """Each next handler is the earliest registered of those that wait for no other."""
    waiting = {subscription.position: subscription for subscription in subscriptions}
    named = defaultdict(set)
    for position, subscription in waiting.items():
        for name in subscription.names:
            named[name].add(position)

    graph: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for position, subscription in waiting.items():
        earlier, later = subscription.references("after"), subscription.references("before")
        for name in earlier + later:
            if name not in known:
                raise unknown("handler or pack", name, known, f"It is named by {subscription}.")
        graph.add(position, *(other for name in earlier for other in named[name] - {position}))
        for other in (other for name in later for other in named[name] - {position}):
            graph.add(other, position)

    try:
        graph.prepare()
    except graphlib.CycleError as error:
        cycle = [waiting[position] for position in error.args[1]]
        raise ConfigError(
            f"The handlers of {cycle[0].point.name} form an ordering cycle: "
            f"{' before '.join(map(str, cycle))}. Remove one before= or after=."
        ) from None

    ordered = []
    ready: list[int] = []
    while graph.is_active():
        for position in graph.get_ready():
            heapq.heappush(ready, position)
        position = heapq.heappop(ready)
        ordered.append(waiting[position])
        graph.done(position)
    return ordered
