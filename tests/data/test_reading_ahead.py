"""The next window's first batch is copied ahead, unless reading it early could change it."""

import random
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, Sampler

import evtrain
from evtrain.data.transfer import Transfer
from evtrain.distributed.randomness import seed_all
from evtrain_plugins import Checkpoint
from tests.helpers import Net, assert_same, dataset, line_trainer, loader, quiet, record, rows


class Logged(Transfer):
    """Copies as for an accelerator, on any device, and logs each tensor's first entry."""

    def __init__(self, device, log):
        super().__init__(device)
        self.needed, self.log = True, log

    def copy(self, tensor):
        self.log.append(("copy", tensor.flatten()[0].item()))
        return super().copy(tensor.clone())


def copying(build, *arguments, **options):
    log = []
    with mock.patch("evtrain.trainer.parts.Transfer", lambda device: Logged(device, log)):
        trainer = build(*arguments, **options)
    trainer.on("post_step", lambda event: log.append(("end", event.step)))
    return trainer, log


def numbered(count, **options):
    return DataLoader([torch.tensor([float(n)]) for n in range(count)], 1, **options)


def copied_ahead(log):
    """For each window but the first, whether its batch was there before the last one ended."""
    ends = [index for index, (kind, _) in enumerate(log) if kind == "end"]
    copies = [index for index, (kind, _) in enumerate(log) if kind == "copy"]
    assert len(copies) == len(ends)
    return [copy < end for copy, end in zip(copies[1:], ends, strict=False)]


class Lazy(Sampler):
    def __iter__(self):
        return (random.randrange(4) for _ in range(4))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", ["in order", "shuffled"])
def test_it_is_copied_once_and_before_the_window_ends(kind, world_size):
    data = numbered(4 * world_size, num_workers=1, shuffle=kind == "shuffled")
    trainer, log = copying(line_trainer)
    trainer.fit(data)
    assert copied_ahead(log) == [True] * 3


@pytest.mark.parametrize(
    "data",
    [
        lambda: numbered(4),
        lambda: list(numbered(4)),
        lambda: numbered(4, num_workers=1, sampler=Lazy()),
        lambda: numbered(
            4, num_workers=1, sampler=RandomSampler(range(4), True, generator=torch.Generator())
        ),
        lambda: (rows(n) for n in range(4)),
    ],
    ids=["no workers", "a list", "a sampler of the user's", "draws as it goes", "a stream"],
)
def test_data_that_a_handler_could_sway_is_not_read_early(data):
    trainer, log = copying(line_trainer)
    trainer.fit(data())
    assert copied_ahead(log) == [False] * 3


@pytest.mark.parametrize("where", ["pre_step", "step", "fetch"])
def test_a_batch_that_is_changed_after_its_copy_is_trained_on_as_it_is(where):
    def change(event, proceed=lambda: None):
        (proceed() if where == "fetch" else event.batches)[0].numpy()[:] = 7
        return None if where == "fetch" else proceed()

    trainer, _ = copying(line_trainer)
    trainer.on("post_step", lambda event: verb(where, change), once=1)
    verb = trainer.on if where == "pre_step" else trainer.wrap
    trainer.fit(numbered(2, num_workers=1))
    assert trainer.model.w.item() == -7


class Augmented(Dataset):
    def __init__(self, fails_at=None):
        self.samples, self.fails_at = dataset(27), fails_at

    def __len__(self):
        return 27

    def __getitem__(self, index):
        if index == self.fails_at:
            raise ValueError("a bad sample")
        x, y = self.samples[index]
        return x + 0.1 * (torch.randn(5) + random.random()), y


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_resumed_run_is_bit_for_bit_the_one_that_never_read_ahead(persistent, tmp_path):
    def run(build, steps, packs=()):
        seed_all(0)
        # Validation draws on the same generator, so a draw that came early would show.
        options = {"shuffle": True, "generator": torch.Generator().manual_seed(2)}
        train = DataLoader(Augmented(), 3, num_workers=2, persistent_workers=persistent, **options)
        trainer = build(torch.nn.Sequential(Net(), torch.nn.Dropout(0.2)), packs=packs)
        trainer.fit(train, loader(6, **options), steps=steps, val_every=1)
        return trainer

    for steps in (2, 4, 11):
        resumed = run(lambda *a, **k: copying(quiet, *a, **k)[0], steps, [Checkpoint(tmp_path)])
    assert_same(resumed, run(quiet, 11), tolerance=0)


def test_an_error_in_the_next_batch_waits_for_its_own_window():
    trainer, _ = copying(quiet, Net())
    steps = record(trainer, "post_step")
    with pytest.raises(ValueError, match="a bad sample"):
        trainer.fit(DataLoader(Augmented(fails_at=7), 3, num_workers=1))
    assert steps == [0, 1]


def test_a_cpu_copies_nothing():
    batch = rows(1)
    assert Transfer(torch.device("cpu"))(batch) is batch
    assert Transfer(evtrain.world().device)(batch).device == evtrain.world().device
