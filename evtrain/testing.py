"""`check_pack`, for the tests of those who write packs."""

import copy
import dataclasses
import faulthandler
import inspect
import itertools
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from evtrain.bus import on, veto
from evtrain.checkpoint.values import ByShard
from evtrain.distributed.launch import launch
from evtrain.distributed.randomness import random_state_kept, seed_all
from evtrain.distributed.world import world
from evtrain.errors import ConfigError, require_count
from evtrain.events import BatchEvent, LossFunction, MetricsEvent, UpdateEvent
from evtrain.loop.persistence import stateful_packs
from evtrain.trainer.packs import Pack
from evtrain.trainer.trainer import Trainer

Outcome = dict[str, Any]
_BATCH_SIZE = 3
# A rank that is still running after this long prints where it is, and ends the check.
_HANG_SECONDS = 300


class PackCheckError(AssertionError):
    """A pack failed `check_pack`. The message names the check, the difference and a remedy."""


def check_pack(
    factory: Callable[..., Any],
    *,
    beside: Callable[[], Sequence[Any]] | None = None,
    ranks: int = 2,
    steps: int = 12,
    model: Callable[[], nn.Module] | None = None,
    loss: LossFunction | None = None,
    data: Dataset[Any] | None = None,
    ignore: Collection[str] = (),
    tolerance: float = 1e-5,
) -> None:
    """Train a small model with a pack, and raise `PackCheckError` unless the result is the same
    in any order of packs, after a resume, and on several ranks.

    The result is the weights, the counters, the metrics and the packs' `state_dict()`. In a job
    that has several ranks already, every run is on those, which are compared with each other.

    Args:
        factory: Makes the pack anew. If it needs an argument, it gets the run's own folder.
        beside: Makes the packs to run it with. By default: clipping, a penalty and a veto.
        ranks: How many to launch. 1 leaves that check out. With fewer GPUs, they share them.
        steps: The length of each run.
        model: Makes the model, for a pack that needs its own. `loss` and `data` go with it.
        ignore: Names of metrics and keys of state that may differ, such as times.
        tolerance: The relative and absolute difference that counts as rounding.
    """
    if isinstance(factory, Pack) or not callable(factory):
        raise ConfigError("check_pack needs a new pack for each run. Pass `lambda: YourPack()`.")
    require_count("check_pack's ranks", ranks)
    require_count("check_pack's steps", steps, least=3)
    with tempfile.TemporaryDirectory(prefix="evtrain-check-") as own, random_state_kept():
        check = _Check(
            factory,
            beside or _neighbours,
            model or _small_model,
            loss or _squared_error,
            _small_data() if data is None else data,
            steps,
            ranks if world().size == 1 else 1,
            {ignore} if isinstance(ignore, str) else set(ignore),
            tolerance,
            Path(world().broadcast(own)),
        )
        check.run()
        world().barrier()


@dataclasses.dataclass
class _Check:
    factory: Callable[..., Any]
    beside: Callable[[], Sequence[Any]]
    model: Callable[[], nn.Module]
    loss: LossFunction
    data: Dataset[Any]
    steps: int
    # Batches in a window, over all the ranks that the check launches.
    window: int
    ignore: set[str]
    tolerance: float
    folder: Path

    def run(self) -> None:
        expected = self._train("first")
        self._compare_ranks(world().all_gather(expected))
        self._require_same(
            self._train("second"),
            expected,
            "gives another result when the same run is repeated",
            "Keep its state on the instance, and draw from torch's generators. Name what may "
            "differ, such as a time, in ignore=.",
        )
        for position in range(1, len(self.beside()) + 1):
            self._require_same(
                self._train(f"order-{position}", position),
                expected,
                f"depends on the order of packs. After {position} of the others, not before them",
                "Read a value at a signal after the one where others change it (post_backward for "
                "the loss), or fix the order with before= or after=.",
            )
        self._check_resume(expected)
        if self.window > 1:
            outcomes = launch(self._train_on_a_rank, self.window)
            self._compare_ranks(outcomes)
            self._require_same(
                outcomes[0],
                expected,
                f"gives another result on {self.window} ranks than on one, for the same windows",
                "Weigh what it takes from a batch by event.share, and sum it over the ranks with "
                "trainer.mesh.reduce.",
            )

    def _check_resume(self, expected: Outcome) -> None:
        for step in sorted({self.steps // 3, self.steps * 2 // 3 + 1} - {self.steps}):
            name = f"resume-{step}"
            # The first run goes past its checkpoint, as one that is killed does.
            self._train(name, save_at=step)
            if not (self.folder / f"{name}.saved").exists():
                continue  # the pack ended the run before then, or vetoed the save
            later = {k: v for k, v in expected["metrics by step"].items() if k > step}
            self._require_same(
                self._train(name, resume=True),
                {**expected, "metrics by step": later},
                f"does not survive a resume from step {step}",
                "Return all that it remembers from state_dict(), restore it in load_state_dict(), "
                "and do not reset it in on_fit_start.",
            )

    def _compare_ranks(self, outcomes: list[Outcome]) -> None:
        for rank, outcome in enumerate(outcomes):
            self._require_same(
                outcome,
                outcomes[0],
                f"makes the ranks disagree. On rank {rank}, against rank 0",
                "Combine a rank's own values through trainer.mesh before acting on them. Only "
                "rank 0's state_dict() is saved: the rest belongs in event.checkpoint.per_rank.",
            )

    def _train_on_a_rank(self) -> Outcome:
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        if 0 < (gpus := torch.cuda.device_count()) < self.window:
            # NCCL lets ranks share a GPU if it takes them for different machines.
            rank = int(os.environ["RANK"])
            os.environ.update(
                LOCAL_RANK=str(rank % gpus), NCCL_HOSTID=f"evtrain-{rank}", NCCL_IB_DISABLE="1"
            )
        return self._train("ranks", accumulate=1)

    def _train(
        self,
        name: str,
        position: int = 0,
        *,
        accumulate: int | None = None,
        save_at: int | None = None,
        resume: bool = False,
    ) -> Outcome:
        seed_all(0, world().device)
        model, packs = self.model(), list(self.beside())
        packs.insert(position, self._make_pack(self.folder / name))
        # A large eps keeps Adam from hiding a wrong gradient scale.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.1)
        trainer = Trainer(
            model,
            self.loss,
            optimizer,
            scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
            packs=packs,
            without="progress",
            accumulate=accumulate or self.window,
        )
        metrics: dict[int, dict[str, float]] = {}
        saved = self.folder / f"{name}.saved"

        @trainer.on("on_metrics")
        def note(event: MetricsEvent) -> None:
            metrics.setdefault(event.step, {}).update(event.metrics)

        if save_at is not None:
            trainer.on("between_steps", lambda event: trainer.save(saved), once=save_at)
        if resume:
            trainer.load(saved)
        loader = DataLoader(self.data, _BATCH_SIZE)
        trainer.fit(loader, loader, steps=self.steps)
        return {
            "counters": dataclasses.asdict(trainer.state),
            "metrics by step": metrics,
            "state": {key: copy.deepcopy(p.state_dict()) for key, p in stateful_packs(trainer)},
            "weights": trainer.full_state_dict(),
        }

    def _make_pack(self, folder: Path) -> Any:
        try:
            inspect.signature(self.factory).bind()
        except TypeError:
            folder.mkdir(exist_ok=True)
            return self.factory(folder)
        return self.factory()

    def _require_same(self, actual: Outcome, expected: Outcome, fault: str, remedy: str) -> None:
        # A pack that applies to rank 0 alone has no state on the others.
        shared = {
            key: expected["state"][key] for key in actual["state"] if key in expected["state"]
        }
        own = list(itertools.islice(self._differences(actual, {**expected, "state": shared}), 3))
        # All ranks raise, or the others would wait for this one.
        if found := next(filter(None, world().all_gather(own)), None):
            listed = "".join(f"\n  {difference}" for difference in found)
            raise PackCheckError(f"The pack {fault}:{listed}\n{remedy}")

    def _differences(self, actual: Any, expected: Any, path: str = "") -> Iterator[str]:
        if isinstance(actual, ByShard) and isinstance(expected, ByShard):
            return  # each rank has other pieces, which show in the weights and metrics
        if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
            actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
        if isinstance(actual, Mapping) and isinstance(expected, Mapping):
            for key in {**expected, **actual}:
                inner = f"{path}[{key!r}]" if path else key
                if key in self.ignore:
                    continue
                if key in actual and key in expected:
                    yield from self._differences(actual[key], expected[key], inner)
                else:
                    yield f"{inner} is {'extra' if key in actual else 'missing'}"
        elif not self._close(actual, expected):
            if isinstance(actual, Tensor) and actual.shape == getattr(expected, "shape", None):
                gap = (actual.double() - expected.double()).abs().max()
                yield f"{path} differs by up to {gap:.3g}"
            else:
                yield f"{path} is {actual!r}, not {expected!r}"

    def _close(self, actual: Any, expected: Any) -> bool:
        if not (isinstance(actual, float) or hasattr(actual, "shape")):
            return bool(actual == expected)
        try:
            torch.testing.assert_close(
                actual,
                expected,
                rtol=self.tolerance,
                atol=self.tolerance,
                equal_nan=True,
                check_device=False,
            )
        except (AssertionError, TypeError):
            return False
        return True


@on("pre_backward")
def _penalise(event: BatchEvent) -> None:
    # A sum, so that it commutes with a pack that adds to the loss too.
    event.loss = event.loss + 1


@veto("pre_optimizer_step")
def _drop_the_third_window(event: UpdateEvent) -> bool:
    return event.step == 2


def _neighbours() -> list[Any]:
    return ["clip", _penalise, _drop_the_third_window]


def _small_model() -> nn.Module:
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def _squared_error(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def _small_data() -> Dataset[Any]:
    """Seven batches, the last one short, so that ranks get unequal shares."""
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(*(torch.randn(20, width, generator=generator) for width in (5, 3)))
