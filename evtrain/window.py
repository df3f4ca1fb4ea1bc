"""A window: the micro-batches of all ranks, weighted as one large batch."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from evtrain.data.batches import cut_batch
from evtrain.data.transfer import to_device
from evtrain.errors import ConfigError
from evtrain.needs import CHANGES, Needs
from evtrain.randomness import random_state_kept
from evtrain.ranks import World

if TYPE_CHECKING:
    from evtrain.trainer import Trainer


@dataclass(slots=True)
class Window:
    """This rank's part, and what all ranks have agreed."""

    batches: list[Any]  # this rank's, without those of weight zero
    weights: list[float]
    weight: float  # over all ranks
    fetched: int  # batches that all ranks took from the data, those of weight zero included
    last: bool  # the data ends here
    stop: bool
    needs: int
    metrics_span: int
    fillers: Sequence[Any] = ()  # sound batches to run at weight zero, to keep pace with the others
    leader: int = 0  # the first rank with a batch of its own


def form_window(
    world: World,
    purpose: str,
    fetched: list[Any],
    weigh: Callable[[Any], float],
    needs: Needs,
    *,
    last: bool = False,
    stop: bool = False,
    changes: bool = False,
    metrics_span: int = 0,
) -> Window:
    """Weigh this rank's batches, and agree the rest in one small collective."""
    batches, weights = [], []
    for batch in fetched:
        if weight := _weight_of(batch, weigh):
            batches.append(batch)
            weights.append(weight)
    own = (sum(weights), len(fetched), last, stop, needs.bits | changes * CHANGES, metrics_span)
    if world.size == 1:
        return Window(batches, weights, *own)

    ranks = world.exchange(purpose, (*own, len(batches), needs.digest))
    totals, taken, lasts, stops, bits, spans, counts, digests = zip(*ranks, strict=True)
    if len(set(digests)) > 1:
        require_equal(world, "stage handlers", needs.structure)
    window = Window(
        batches,
        weights,
        sum(totals),
        sum(taken),
        all(lasts),
        any(stops),
        reduce(or_, bits),
        max(spans),
    )
    if window.weight:
        window.leader = next(rank for rank, count in enumerate(counts) if count)
        model = batches[0] if batches else None
        if not all(counts):
            lent = to_device(model, "cpu") if world.rank == window.leader else None
            lent = world.broadcast(lent, window.leader)
            model = model if batches else lent
        # Copies, since a loss function may take its batch apart.
        window.fillers = [copy.deepcopy(model) for _ in range(max(counts) - len(batches))]
    return window


def in_pieces(
    window: Window, pieces: int, weigh: Callable[[Any], float]
) -> tuple[list[Any], list[float]]:
    """This rank's batches and fillers cut smaller, and the weights of those that are no fillers."""
    batches, weights = [], []
    for batch, weight in zip(window.batches, window.weights, strict=True):
        parts = [(part, _weight_of(part, weigh)) for part in cut_batch(batch, pieces)]
        total = sum(own for _, own in parts)
        batches += [part for part, own in parts if own]
        weights += [weight * own / total for _, own in parts if own]
    for filler in window.fillers:
        batches.append(max(cut_batch(filler, pieces), key=weigh))
    return batches, weights


@contextmanager
def as_filler(trainer: "Trainer") -> Iterator[None]:
    """What runs inside draws no random number, and gives other ranks no rows to gather."""
    trainer.world.filling = True
    try:
        with random_state_kept(trainer.device):
            yield
    finally:
        trainer.world.filling = False


def require_equal(world: World, subject: str, lines: list[str]) -> None:
    """Raise on every rank unless all have the same `lines`."""
    ranks = world.exchange(f"comparing {subject}", lines)
    for rank, theirs in enumerate(ranks):
        if theirs != ranks[0]:
            first = [line for line in ranks[0] if line not in theirs][:3]
            second = [line for line in theirs if line not in ranks[0]][:3]
            detail = f"Only rank 0 has {first}; only rank {rank} has {second}."
            raise ConfigError(
                f"Ranks 0 and {rank} differ in their {subject}, so they would wait for each other "
                f"or drift apart. {detail if first or second else 'The order differs.'} "
                "Make them the same on every rank."
            )


def _weight_of(batch: Any, weigh: Callable[[Any], float]) -> float:
    given = weigh(batch)
    try:
        weight = float(given)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ConfigError(
            f"weight(batch) gave {given!r}. It must give the number of items that the loss is a "
            "mean over: one finite number, zero or more."
        )
    return weight
