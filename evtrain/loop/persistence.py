"""`trainer.save` and `trainer.load`: each part gives its own state, and takes it back."""

import datetime
import logging
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar, cast

import torch

from evtrain import signals
from evtrain.checkpoint import manifest, runs
from evtrain.checkpoint.buffers import Buffers
from evtrain.checkpoint.payload import Payload
from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.values import ByShard, Encoder
from evtrain.checkpoint.writer import Writer
from evtrain.distributed import randomness
from evtrain.errors import CheckpointError, ConfigError, RunMismatchError, printable
from evtrain.events import CheckpointEvent, CheckpointValues
from evtrain.loop.changes import Changes
from evtrain.loop.feeding import TrainingData
from evtrain.loop.job import Job, event_fields
from evtrain.loop.model_state import ModelState, read_piece
from evtrain.loop.modes import OptimizerModes
from evtrain.loop.optimizer_state import REMEDY, OptimizerState
from evtrain.loop.reporting import Reporter
from evtrain.loop.verdict import agreed_veto

logger = logging.getLogger("evtrain")
T = TypeVar("T")
_buffers: weakref.WeakKeyDictionary[Job, Buffers] = weakref.WeakKeyDictionary()


def stateful_packs(trainer: Job) -> Iterator[tuple[str, Any]]:
    """Packs with a `state_dict`, by a key that is the same in the next run."""
    seen: Counter[str] = Counter()
    for pack in trainer.packs:
        if hasattr(pack, "state_dict"):
            seen[pack.name] += 1
            yield pack.name if seen[pack.name] == 1 else f"{pack.name}#{seen[pack.name]}", pack


def prepare_to_save(trainer: Job) -> Buffers:
    """Begin to get the host memory for the first background save, so that it need not wait.

    Call it on all ranks after the first update, when the optimizers have made their state.
    """
    shards, frozen = trainer.layout.shards(), _frozen(trainer)
    owned = {name: shard for name, shard in shards.items() if shard.owner and name not in frozen}
    tensors = [shard.weight for shard in owned.values()]
    for optimizer in trainer.optimizers:
        for shard in owned.values():
            state = {} if shard.held is None else optimizer.state.get(shard.held, {})
            tensors += [shard.part(v) for key, v in state.items() if shard.mirrors(key, v)]
    for _, pack in stateful_packs(trainer):
        (encoder := Encoder("")).encode(pack.state_dict())
        tensors += [t for each in encoder.sharded.values() for n, t in each.items() if n in owned]
    _buffers[trainer].reserve(tensor for tensor in tensors if tensor.numel())
    return _buffers[trainer]


def _frozen(trainer: Job) -> set[str]:
    layout = trainer.layout
    return {
        name
        for name in layout.names
        if name not in layout.assigned or not layout.parameters[name].requires_grad
    }


class Persistence:
    """Saves and loads, between windows and on all ranks together."""

    def __init__(
        self,
        trainer: Job,
        writer: Writer,
        data: TrainingData,
        changes: Changes,
        modes: OptimizerModes,
        reporter: Reporter,
    ) -> None:
        self._trainer, self._world, self._writer = trainer, trainer.world, writer
        self._data, self._changes, self._modes, self._reporter = data, changes, modes, reporter
        self._optimizers = OptimizerState(trainer)
        self._warned: set[str] = set()
        _buffers[trainer] = writer.buffers

    def save(
        self, path: Any, wait: bool, metrics: Mapping[str, float], then: Callable[[], None] | None
    ) -> bool:
        folder = self._begin("save()", path)
        self._changes.apply()
        event = CheckpointEvent(
            **event_fields(self._trainer),
            path=str(folder),
            checkpoint=CheckpointValues(),
            metrics=metrics,
            wait=wait,
            then=then,
        )
        plan = self._trainer.bus.plan
        plan.emit[signals.on_save](event)
        if agreed_veto(self._world, plan.judge[signals.on_save](event)):
            return False
        plan.run[signals.write_checkpoint](event)
        return True

    def write(self, event: CheckpointEvent) -> None:
        """The default handler of `write_checkpoint`."""
        trainer, layout = self._trainer, self._trainer.layout
        self._reporter.catch_up()
        common = {
            **ModelState(layout).state_dict(),
            **self._changes.state_dict(),
            "counters": trainer.state.state_dict(),
            "data_size": trainer.mesh.data_size,
            "optimizers": self._optimizers.state_dict(),
            "history": self._reporter.recorder.state_dict(),
            "draws": layout.draws and layout.draws.state,
            "schedulers": trainer.schedules.state_dict(),
            "packs": {key: pack.state_dict() for key, pack in stateful_packs(trainer)},
            "user": dict(event.checkpoint),
        }
        own = {
            "random": randomness.capture(trainer.device),
            "data": self._data.state_dict(),
            "rows": self._reporter.state_dict(),
            "spent": trainer.bus.state_dict(),
            "user": event.checkpoint.per_rank,
        }
        owned = {name: shard.region for name, shard in layout.shards().items() if shard.owner}
        payload = Payload(self._summary(event), owned, _frozen(trainer))
        shared = payload.add("common", common, written=self._world.rank == 0)
        payload.add("own", own)
        self._optimizers.add_own_state(payload)
        self._warn_of_losses(shared["user"], payload.skipped)
        self._writer.write(Folder(event.path), payload, not event.wait, event.then)

    def load(self, path: Any, weights_only: bool, keep_schedule: bool, restart_data: bool) -> None:
        """All is read and checked before anything is changed."""
        reader, trainer = self._open(self._begin("load()", path)), self._trainer
        model, optimizers = ModelState(trainer.layout), self._optimizers
        on_all = partial(self._on_all, reader.folder)
        on_all(lambda: model.check(reader))
        if not weights_only:
            on_all(lambda: optimizers.check(reader, keep_schedule))
            if not keep_schedule:
                on_all(lambda: self._check_schedulers(reader))
            optimizers.make_room(reader, keep_schedule)
            optimizer_state = on_all(lambda: optimizers.read(reader))
            common, own = on_all(lambda: self._read_the_rest(reader, restart_data))
        model_state = on_all(lambda: model.read(reader))
        on_all(lambda: self._writer.sharing.adopt(reader, self._world.rank))
        on_all(lambda: model.try_buffers(model_state, reader))
        model.load_state_dict(model_state)
        for key, pack in stateful_packs(trainer):
            if (weights_only or key not in common["packs"]) and hasattr(pack, "reset_state"):
                pack.reset_state()
        if not weights_only:
            optimizers.load_state_dict(optimizer_state, keep_schedule)
            if not keep_schedule:
                trainer.schedules.load_state_dict(common["schedulers"])
            self._load_the_rest(reader, common, own)
        if self._changes.training:
            trainer.schedules.plan_again(trainer.state.step)
            self._modes.set(training=True)

    def _begin(self, purpose: str, path: Any) -> Folder:
        folder = path if isinstance(path, Folder) else Folder(path)
        paths = self._world.distinct(purpose, str(folder))
        if len(paths) > 1:
            raise ConfigError(f"The ranks gave {purpose} different paths: {paths[:2]}. Give one.")
        self._trainer.layout.catch_up()
        self._writer.wait()
        return folder

    def _summary(self, event: CheckpointEvent) -> dict[str, Any]:
        state = self._trainer.state
        return {
            "step": state.step,
            "updates": state.updates,
            "epoch": state.epoch,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "packs": list(map(repr, self._trainer.packs)),
            "metrics": {name: repr(float(value)) for name, value in event.metrics.items()},
        }

    def _warn_of_losses(self, user_values: Any, skipped: list[str]) -> None:
        """Each cause is said once, by rank 0."""
        digest = zlib.crc32(repr(user_values).encode())
        ranks = self._world.distinct("save()", (digest, skipped))
        warnings = [
            f"The checkpoint leaves out {key}, which is not plain data."
            for _, keys in ranks
            for key in keys
        ]
        if any(theirs != digest for theirs, _ in ranks):
            warnings.append(
                "event.checkpoint differs between the ranks, and only rank 0's is stored. Put a "
                "rank's own values in event.checkpoint.per_rank."
            )
        for warning in warnings:
            if warning not in self._warned and self._world.rank == 0:
                logger.warning("%s", printable(warning))
            self._warned.add(warning)

    def _on_all(self, folder: Folder, work: Callable[[], T]) -> T:
        """If any rank finds a fault, all raise the same one, and so go on alike."""
        failure = None
        try:
            with manifest.reading(folder):
                result = work()
        except CheckpointError as error:
            failure = error
        own = failure and (self._world.rank, failure)
        if first := self._world.fold("load()", own, lambda lower, higher: lower or higher):
            raise failure if failure and first[0] == self._world.rank else first[1]
        return result

    def _open(self, folder: Folder) -> Reader:
        """Rank 0 alone lists the folder and reads its index."""

        def index() -> Reader:
            with manifest.reading(found := runs.find(folder)):
                return Reader(found).index()

        reader = self._on_all(folder, index if self._world.rank == 0 else lambda: None)
        return cast(Reader, self._world.broadcast(reader))

    def _check_schedulers(self, reader: Reader) -> None:
        theirs = [scheduler["class"] for scheduler in reader.common["schedulers"]]
        ours = [type(schedule.scheduler).__name__ for schedule in self._trainer.schedules.all]
        if theirs != ours:
            raise reader.mismatch(
                f"its schedulers are {theirs}, not {ours}", REMEDY, RunMismatchError
            )

    def _read_the_rest(self, reader: Reader, restart_data: bool) -> tuple[Any, Any]:
        trainer, shards = self._trainer, self._trainer.layout.shards()

        def pieces(prefix: str, names: list[str]) -> ByShard:
            return ByShard({n: read_piece(reader, f"{prefix}/{n}", shards[n]) for n in names})

        keys = ("frozen", "trainable", "counters", "schedulers", "packs", "user")
        common = {key: reader.common[key] for key in keys}
        # Version 1 lacks these.
        common |= {key: reader.common.get(key) for key in ("draws", "history", "trained", "modes")}
        # Each rank takes over from one that had its place in the data, where there was one.
        data_size = reader.common["data_size"]
        model_size = len(reader.ranks) // data_size
        mesh = trainer.mesh
        source = mesh.data_rank % data_size * model_size + mesh.model_rank % model_size
        own = reader.decode(reader.documents[source]["own"], source, pieces, trainer.device)
        own["data"] = self._data.check(own["data"], data_size, restart_data)
        return reader.decode(common, 0, pieces, trainer.device), own

    def _load_the_rest(self, reader: Reader, common: dict[str, Any], own: dict[str, Any]) -> None:
        trainer = self._trainer
        self._changes.load_state_dict(common)
        trainer.state.load_state_dict(common["counters"])
        self._modes.training = None
        if trainer.layout.draws and common["draws"]:
            trainer.layout.draws.state = common["draws"]
        self._reporter.recorder.load_state_dict(common["history"])
        self._reporter.load_state_dict(own.get("rows", {}))
        for key, pack in stateful_packs(trainer):
            if key in common["packs"]:
                pack.load_state_dict(common["packs"][key])
        trainer.bus.load_state_dict(own["spent"])
        self._data.load_state_dict(own["data"])
        values = CheckpointValues(common["user"])
        values.per_rank = own["user"]
        event = CheckpointEvent(**event_fields(trainer), path=str(reader.folder), checkpoint=values)
        trainer.bus.plan.emit[signals.on_load](event)
        randomness.seed_each_rank(trainer.mesh.data_rank, trainer.device)
        # A rank that the saving run lacked borrows another's state only if they were seeded alike.
        seeded_alike = not self._world.any(
            self._world.broadcast(seed := torch.initial_seed()) != seed
        )
        if seeded_alike or trainer.mesh.data_rank < reader.common["data_size"]:
            randomness.restore(own["random"], trainer.device)
