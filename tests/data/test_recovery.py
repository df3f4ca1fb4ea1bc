"""No sample is lost or repeated, whatever interrupts a pass."""

import queue
import random
import threading

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

import evtrain
from evtrain import ConfigError, split
from tests.data.test_sharing import Numbers, batches_seen
from tests.helpers import line_trainer, record, rows

pytestmark = pytest.mark.cpu

ALL = list(range(20))


class Eager:
    def __iter__(self):
        return iter(torch.randperm(20).view(-1, 2).tolist())


class OwnGenerator:
    def __init__(self):
        self.generator = numpy.random.default_rng()

    def __iter__(self):
        yield from self.generator.permutation(20).tolist()


class Shuffling(IterableDataset):
    def __init__(self, shuffler=random):
        self.shuffler = shuffler

    def __iter__(self):
        return map(rows, self.shuffler.sample(ALL, 20))


class Prefetching(DataLoader):
    def __iter__(self):
        ready, batches = queue.Queue(4), super().__iter__()
        threading.Thread(target=lambda: [*map(ready.put, batches), ready.put(None)]).start()
        while (batch := ready.get()) is not None:
            yield batch


def samples(trainer):
    seen = []
    trainer.on("post_step", lambda event: seen.extend(torch.cat(event.batches).flatten().tolist()))
    return seen


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(Numbers(20), 2, True, num_workers=1, persistent_workers=True),
        lambda: DataLoader(Numbers(20), batch_sampler=Eager(), num_workers=1),
        lambda: DataLoader(Numbers(20), 2, sampler=OwnGenerator(), num_workers=1),
        lambda: DataLoader(Shuffling(), 2, num_workers=1),
        lambda: DataLoader(Shuffling(random.Random()), 2),
    ],
)
def test_ctrl_c_in_the_second_epoch(build, caplog):
    def press(event):
        raise KeyboardInterrupt

    trainer, data = line_trainer(), build()
    seen = samples(trainer)
    with trainer.on("pre_backward", press, once=14), pytest.raises(KeyboardInterrupt):
        trainer.fit(data, epochs=2)
    trainer.fit(data, epochs=2)
    assert (sorted(seen[:20]), sorted(seen[20:]), caplog.text) == (ALL, ALL, "")


def test_validating_on_the_training_loader_with_persistent_workers():
    trainer, data = (
        line_trainer(),
        DataLoader(Numbers(20), 2, num_workers=1, persistent_workers=True),
    )
    seen = samples(trainer)
    trainer.fit(data, data, epochs=2, val_every=3)
    assert seen == ALL * 2


def test_a_new_loader_over_the_same_dataset_goes_on_and_other_data_is_said_aloud(caplog):
    trainer, numbers = line_trainer(), Numbers(20)
    seen = samples(trainer)
    for steps in (3, 6, 10, 11):
        trainer.fit(DataLoader(numbers, 2, shuffle=True), steps=steps)
    assert (sorted(seen[:20]), caplog.text) == (ALL, "")
    trainer.fit([rows(1)])
    assert "the epoch begins again" in caplog.text


def test_set_epoch_reaches_a_dataset_inside_a_subset():
    line_trainer().fit(DataLoader(Subset(numbers := Numbers(4), [0, 1])), epochs=2)
    assert numbers.epochs == [0, 1]


@pytest.mark.ranks(2)
def test_a_split_stream_that_shuffles_follows_rank_zeros_generator():
    random.seed(evtrain.world().rank)
    seen = [batch[0] for batch in batches_seen(split(Shuffling()), epochs=2)]
    assert sorted(seen[:20]) == sorted(seen[20:]) == ALL
    assert seen[:20] != seen[20:]
    with pytest.raises(ConfigError, match="the first one differs"):
        batches_seen(split(Shuffling(random.Random(evtrain.world().rank))))


@pytest.mark.ranks(2)
def test_a_loader_that_prefetches_on_its_own_is_dealt_to_the_end():
    trainer = line_trainer()
    batches = record(trainer, "on_eval_batch")
    trainer.evaluate(Prefetching(Numbers(700)))
    assert len(batches) == 350


@pytest.mark.ranks(2)
def test_an_eager_sampler_gives_the_one_process_order():
    torch.manual_seed(0)
    expected = [b.flatten().tolist() for b in DataLoader(Numbers(20), batch_sampler=Eager())]
    torch.manual_seed(0)
    assert batches_seen(DataLoader(Numbers(20), batch_sampler=Eager())) == expected
