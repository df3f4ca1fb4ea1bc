"""Ranks that run without gradients may call a model differently, and still gather it together."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from evtrain.distributed.world import World
from evtrain.errors import ConfigError
from evtrain.torch_internals import in_backward

_PURPOSE = "the loss function, or another call of a sharded model"
# What a rank that needs no unit is waiting to do.
_GO_ON = "leaving generate()"
_TRAIN = "calling the model with gradients"
_END = "at the end of the function"


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Memory that a backend takes in inference mode could not be used in training afterwards."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Turns:
    """Lets each rank call its own blocks, although only all ranks together can gather one.

    Before it calls a unit, a rank tells the others. A rank that wants another unit, or none, takes
    part in that gather without using the result, which is called lending its shards.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._lenders: list[Callable[[], Any]] = []
        self._called: set[Hashable] = set()
        self._were_uneven = False
        # Whether a function is running inside `shared`.
        self.active = False
        # Whether this rank has taken a turn since all were last in step.
        self.apart = False
        # Whether the ranks meet before every unit that runs with gradients, not once in each pass.
        self.meets_often = False
        # What this rank has to tell the others with its next message, and all that any has told.
        self.news: set[str] = set()
        self.told: set[str] = set()
        # Called when the ranks are in step again, with whether they had differed.
        self.on_rejoin: Callable[[bool], None] = lambda uneven: None

    def add(self, lend: Callable[[], Any]) -> int:
        """Number a unit, inner ones first. `lend` does this rank's part in gathering it."""
        self._lenders.append(lend)
        return len(self._lenders) - 1

    def is_free(self) -> bool:
        """Whether no backward pass will follow, so that this rank may go its own way."""
        return self.active and not torch.is_grad_enabled() and not in_backward()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """All ranks enter it together, and each stays until no other needs its shards."""

        def lend_first(purpose: str) -> None:
            if purpose != _PURPOSE:
                self._wait(f"in {purpose}")

        self.active, self._world.before_exchange = True, lend_first
        try:
            yield
            self._rejoin(_END)
        finally:
            self._world.before_exchange = None
            self.active = self.apart = False
            self._called.clear()

    def take(self, unit: int) -> None:
        """Returns when all other ranks take part in gathering the unit, which the caller does."""
        if not self.active:  # nobody lends, so all must want the same
            self._world.distinct(f"gathering unit {unit} of a sharded model", None)
            return
        self.apart = True
        self._wait(unit)

    def pause(self) -> None:
        """Lend until no rank needs a unit. The ranks may do so a different number of times."""
        self._wait(_GO_ON)

    def keep_in_step(self, module: Hashable | None) -> None:
        """Before a call with gradients. Only the first of each pass over the model waits."""
        if not self.active or in_backward():
            return
        is_due = module is not None and (self.meets_often or module in self._called)
        if is_due or self.apart or not self._called:
            self._rejoin(_TRAIN)
        self._called.add(module)

    def _rejoin(self, purpose: str) -> None:
        self._wait(purpose)
        uneven, self._were_uneven, self.apart = self._were_uneven, False, False
        self._called.clear()
        self.on_rejoin(uneven)

    def _wait(self, wish: int | str) -> None:
        while True:
            messages = self._world.distinct(_PURPOSE, (wish, sorted(self.news)))
            self.told.update(*(news for _, news in messages))
            self.news.clear()
            wishes = [each for each, _ in messages]
            if len(set(wishes)) == 1:
                return
            self._were_uneven = True
            # The lowest lets a rank that is behind catch up, and one inside a unit finish it.
            unit = min((each for each in wishes if isinstance(each, int)), default=None)
            if unit == wish or (unit is None and wish == _GO_ON):
                return
            if unit is not None:
                with outside_inference_mode():
                    self._lenders[unit]()
            elif _GO_ON not in wishes:
                wishes = self._world.exchange(_PURPOSE, wish)
                other = next(rank for rank, each in enumerate(wishes) if each != wishes[0])
                raise ConfigError(
                    f"The ranks are out of step: rank 0 is {wishes[0]}, and rank {other} is "
                    f"{wishes[other]}. Only what runs under torch.no_grad() may differ between "
                    "them. Make all other calls on every rank, or use DDP()."
                )
