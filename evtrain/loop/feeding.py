"""The loop's side of the data: the `fetch` stage, and the position in the training data."""

import logging
from collections.abc import Iterable
from typing import Any

from evtrain import signals
from evtrain.concerns import BatchReading, Resumable
from evtrain.data.feed import ANOTHER_ORDER, Feed
from evtrain.data.transfer import Transfer
from evtrain.errors import RunMismatchError
from evtrain.events import FetchEvent
from evtrain.loop.agenda import agenda_of
from evtrain.loop.job import Job

logger = logging.getLogger("evtrain")
_REDRAWN = (
    "The training data holds other samples than the checkpoint's, or holds them in other places. "
    "If it is split anew on each start, validation samples would be trained on. Seed the split, as "
    "in random_split(dataset, sizes, torch.Generator().manual_seed(0))."
)


def new_feed(trainer: Job, data: Iterable[Any], evaluating: bool) -> Feed:
    feed = Feed(data, trainer.mesh, evaluating=evaluating)
    feed.source.resumable = trainer.declared(Resumable) is not None
    feed.source.reading = trainer.declared(BatchReading)
    return feed


def fetch(
    trainer: Job, feed: Feed, count: int, training: bool, look_ahead: bool = False
) -> tuple[list[Any], Any]:
    """The next batches, and with `look_ahead` the one after them, if that may be read."""
    state = trainer.state
    event = FetchEvent(
        trainer=trainer,
        step=state.step,
        epoch=state.epoch,
        wanted=count,
        training=training,
        feed=feed,
        look_ahead=look_ahead,
    )
    return trainer.bus.plan.run[signals.fetch](event), event.following


def read_batches(event: FetchEvent) -> list[Any]:
    """The default handler of `fetch`."""
    batches = event.feed.peek(event.wanted)
    if event.look_ahead:
        event.following = event.feed.look_ahead(event.wanted)
    return batches


class TrainingData:
    """The feed of the last `fit`, which the next one goes on with."""

    def __init__(self, trainer: Job, transfer: Transfer) -> None:
        self._trainer, self._transfer = trainer, transfer
        self.feed: Feed | None = None
        self.in_fit = False
        # A loaded position, which waits for `fit` to bring the data.
        self._loaded: dict[str, Any] | None = None
        # A loaded position that has not been checked against the data. That waits for the first
        # window, since a fit may have nothing left to do.
        self.unconfirmed: dict[str, Any] | None = None

    def choose(self, data: Iterable[Any]) -> Feed:
        """The feed for a new `fit`."""
        trainer, last = self._trainer, self.feed
        if last is not None and last.reads(data):
            return last
        feed = new_feed(trainer, data, evaluating=False)
        if last is not None and last.in_epoch and feed.resembles(last):
            feed.load_state_dict(last.state_dict(), trainer.state.epoch)
        elif last is not None and last.position and trainer.world.rank == 0:
            logger.warning(
                "fit() has new data, so the epoch begins again, %d batches in. To go on where the "
                "last call ended, pass the same object.",
                last.position,
            )
        self.feed = feed
        return feed

    def fetch(self, feed: Feed) -> tuple[list[Any], Any]:
        """A window's batches, and one to copy to the device ahead of the next window, or None."""
        trainer, transfer = self._trainer, self._transfer
        look_ahead = transfer.needed and agenda_of(trainer.bus).fetch_is_plain
        if transfer.needed and not look_ahead:  # a new wrapper may change what was copied ahead
            transfer.forget()
        if feed.source.refills:
            transfer.wait()
        return fetch(trainer, feed, trainer.accumulate, True, look_ahead)

    def state_dict(self) -> dict[str, Any] | None:
        state = self._loaded or (self.feed.state_dict() if self.feed else None)
        if state and self.unconfirmed:  # or saving at once would let other samples pass
            return {**state, "selection": self.unconfirmed.get("selection", {})}
        return state

    def check(
        self, state: dict[str, Any] | None, ranks: int, restart: bool
    ) -> dict[str, Any] | None:
        """Adapt a position that was saved by `ranks` data-parallel ranks to this job, or refuse."""
        if state is None:
            return None
        state["optional"], size = restart, self._trainer.mesh.data_size
        if ranks != size:
            state["place"]["workers"] = None
            if not state["shared"]:
                state["place"]["state"] = None
            if state["in_epoch"] and not state["finished"] and not state["shared"]:
                if restart:
                    return None
                raise RunMismatchError(
                    f"In the checkpoint, each of {ranks} ranks was partway through its own data, "
                    f"which {size} cannot take up. Run on {ranks} ranks, or pass "
                    "restart_data=True to begin the epoch again."
                )
        if self.in_fit and self.feed and not restart:
            self.feed.translate(state)
        return state

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """With no position, the epoch begins again."""
        self._loaded = state
        self.unconfirmed = state or {}  # on every rank, since confirming is a collective
        if self.feed is not None:
            self.feed.end()
            if self.in_fit:
                self.seek(self.feed)

    def seek(self, feed: Feed) -> None:
        """Go to the loaded position, if there is one."""
        if self.unconfirmed and self.unconfirmed.get("selection") == feed.selection.checksums:
            self.unconfirmed = {**self.unconfirmed, "matched": True}
        if (state := self._loaded) is None:
            return
        try:
            feed.load_state_dict(state, self._trainer.state.epoch)
        except RunMismatchError:
            if not state.get("optional"):
                raise
            logger.warning("The data has changed since the checkpoint, so the epoch begins again.")
        self._loaded = None

    def confirm(self, feed: Feed) -> None:
        """Before the first window after a load: every rank's data must be the checkpoint's."""
        trainer, state = self._trainer, self.unconfirmed or {}
        redrawn = not state.get("matched") and feed.selection.is_redrawn(state.get("selection", {}))
        fault = _REDRAWN if trainer.world.any(redrawn) else None
        if not fault and trainer.world.any(not feed.find_position(trainer.accumulate)):
            fault = ANOTHER_ORDER
        if fault and not state.get("optional"):
            self._loaded = state or None  # so that another fit is refused too
            feed.end()
            raise RunMismatchError(
                f"{fault} To go on with this data as it is, from the epoch's start, pass "
                "restart_data=True."
            )
        if fault:
            logger.warning("The data has changed since the checkpoint, so the epoch begins again.")
            feed.begin(trainer.state.epoch)
        self.unconfirmed = None
