"""A window: the micro-batches of all ranks, weighted as one large batch."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from evtrain.data.batches import cut_batch
from evtrain.data.transfer import to_device
from evtrain.distributed.mesh import Mesh
from evtrain.distributed.randomness import random_state_kept
from evtrain.errors import ConfigError
from evtrain.loop.agenda import Agenda, Needs
from evtrain.loop.job import Job
from evtrain.loop.model_group import mismatch, share_batches
from evtrain.parallel.buffers import out_of_shared_statistics


@dataclass(slots=True)
class Flags:
    """Facts that the ranks agree in the window's message, so that they need no message each."""

    last: bool = False  # the data ends here
    changes: bool = False  # freeze, unfreeze or set_lr has been called
    metrics: bool = False  # a listener of on_metrics is due after this window
    stop: bool = False  # a stop was requested after the last window, so this one does not run
    next_can_wait: bool = False  # the next window can be fetched, and then left for later
    weights: bool = False  # the way of counting weights must be checked against the loss
    buffers: bool = False  # buffers were added or changed, and may differ between the ranks

    @classmethod
    def of_all(cls, ranks: Sequence[tuple[Any, ...]]) -> "Flags":
        last, changes, due, stop, can_wait, *checks = zip(*ranks, strict=True)
        return cls(all(last), any(changes), any(due), any(stop), all(can_wait), *map(any, checks))


_fields_of = attrgetter(*Flags.__match_args__)


@dataclass(slots=True)
class Window:
    """This rank's part, and what all ranks have agreed."""

    batches: list[Any]  # this rank's, without those of weight zero
    weights: list[float]
    weight: float  # over all ranks
    fetched: int  # batches that all ranks took from the data, those of weight zero included
    flags: Flags
    needs: Needs
    fillers: Sequence[Any] = ()  # sound batches to run at weight zero, to keep pace with the others
    leader: int = 0  # the first data-parallel rank with a batch of its own
    following: Any = None  # the next window's first batch, if it may be copied ahead


def form_window(
    mesh: Mesh,
    purpose: str,
    fetched: list[Any],
    weigh: Callable[[Any], float],
    agenda: Agenda,
    flags: Flags,
    same_samples: bool = False,
    compare: bool = True,
) -> Window:
    """Weigh this rank's batches, and agree the rest in one small collective.

    `same_samples` says that the trainer has chosen which samples each rank reads.
    """
    batches, weights = [], []
    for batch in fetched:
        if weight := _weight_of(batch, weigh):
            batches.append(batch)
            weights.append(weight)
    world = mesh.world
    if world.size == 1:
        return Window(batches, weights, sum(weights), len(fetched), flags, agenda.needs)

    # Ranks that share a model have the same batches, so the first speaks for them.
    counted, count = not mesh.model_rank, len(batches)
    sizes = (
        sum(weights) * counted,
        len(fetched) * counted,
        mismatch(mesh, fetched) if compare else 0,
        count,
        count,
        mesh.data_rank if count else mesh.data_size,
    )
    own = (sizes, _fields_of(flags), tuple(agenda.needs), agenda.digest)
    (weight, taken, unlike, fewest, most, leader), all_flags, needs, digest = world.fold(
        purpose, own, _merged
    )
    if digest is None:
        world.require_equal("stage handlers", agenda.structure)
    window = Window(batches, weights, weight, taken, Flags(*all_flags), Needs(*needs))
    if unlike and not window.flags.stop:
        fetched = share_batches(mesh, fetched, same_samples)
        return form_window(mesh, purpose, fetched, weigh, agenda, flags, compare=False)
    if window.weight:
        window.leader, example = leader, batches[0] if batches else None
        if not fewest:
            lender = window.leader * mesh.model_size
            lent = world.broadcast(
                to_device(example, "cpu") if world.rank == lender else None, lender
            )
            example = example if batches else lent
        # Copies, since a loss function may take its batch apart.
        window.fillers = [copy.deepcopy(example) for _ in range(most - count)]
    return window


def _merged(lower: Any, higher: Any) -> Any:
    """Merge two ranks' messages into one of the same size."""
    sizes, flags, needs, digests = zip(lower, higher, strict=True)
    weights, taken, unlike, fewest, most, leaders = zip(*sizes, strict=True)
    return (
        (sum(weights), sum(taken), sum(unlike), min(fewest), max(most), min(leaders)),
        flags[0] if flags[0] == flags[1] else _fields_of(Flags.of_all(flags)),
        needs[0] if needs[0] == needs[1] else tuple(Needs.of_all(needs)),
        digests[0] if digests[0] == digests[1] else None,
    )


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
def as_filler(trainer: Job) -> Iterator[None]:
    """Run a filler batch: restore the generators after it, and hide its rows from other ranks."""
    trainer.world.filling = True
    try:
        with random_state_kept(trainer.device), out_of_shared_statistics(trainer.model):
            yield
    finally:
        trainer.world.filling = False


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
