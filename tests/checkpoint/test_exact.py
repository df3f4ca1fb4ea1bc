"""A resumed run is the uninterrupted one, bit for bit."""

import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import evtrain
from evtrain import per_epoch, per_rank, split
from evtrain.distributed.randomness import seed_all
from evtrain_plugins import Checkpoint, ClipNorm, Precision
from tests.helpers import Net, adam, assert_same, dataset, decay, loader, mse, quiet, record
from tests.sharding.backends import WITH_VARIANTS, each, each_on_ranks, pack


class Augmented(Dataset):
    def __init__(self):
        self.samples, self.loaded = dataset(27), 0

    def __len__(self):
        return 27

    def __getitem__(self, index):
        x, y = self.samples[index]
        self.loaded += 1
        return x + 0.1 * (torch.randn(5) + random.random() + numpy.random.rand()), y


class Stream(IterableDataset):
    def __iter__(self):
        samples = Augmented()
        return (samples[index] for index in random.sample(range(27), 27))


class Buffered(IterableDataset):
    """It draws from torch's generator between batches, as dropout does."""

    def __iter__(self):
        left = list(range(27))
        while left:
            yield dataset(27)[left.pop(torch.randint(min(6, len(left)), ()))]


class Counting(IterableDataset):
    """It knows its own place, and must not be read again."""

    position = 0

    def __iter__(self):
        while self.position < 27:
            self.position += 1
            yield dataset(27)[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stateful(*arguments, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(
        *arguments, **options
    )


def own_sampler():
    world = evtrain.world()
    return DataLoader(Augmented(), 2, sampler=DistributedSampler(range(27), world.size, world.rank))


DATA = {
    "shuffled": lambda: DataLoader(Augmented(), 2, True),
    "generator": lambda: DataLoader(
        Augmented(), 2, True, generator=torch.Generator().manual_seed(3)
    ),
    "workers": lambda: DataLoader(Augmented(), 2, True, num_workers=2),
    "persistent": lambda: DataLoader(Augmented(), 2, True, num_workers=2, persistent_workers=True),
    "sampler": own_sampler,
    "list": lambda: split(list(loader(27, 2))),
    "stream": lambda: split(DataLoader(Stream(), 2)),
    "own stream": lambda: per_rank(DataLoader(Stream(), 2 + evtrain.world().rank)),
    "shuffle buffer": lambda: split(DataLoader(Buffered(), 2)),
    "stream workers": lambda: split(
        DataLoader(Stream(), 2, num_workers=1, persistent_workers=True)
    ),
    "stateful stream": lambda: split(stateful(Counting(), 2)),
    "stateful loader": lambda: stateful(Augmented(), 2, True),
}


def run(folder, data, steps, seed, packs=()):
    """A whole job, from its start. Only the first has the right seed."""
    model = nn.Sequential(Net(), nn.Dropout(0.3), nn.LayerNorm(3))
    model.register_buffer("seen", torch.zeros(()))
    seed_all(seed + evtrain.world().rank, evtrain.world().device)
    optimizer = adam(model)
    schedulers = [decay(optimizer), per_epoch(torch.optim.lr_scheduler.MultiStepLR(optimizer, [2]))]
    saving = [Checkpoint(folder, every=100)]
    trainer = quiet(model, mse, optimizer, scheduler=schedulers, packs=[*saving, *packs])
    trainer.on("post_backward", lambda event: event.model.seen.add_(1))
    workers = {"num_workers": 1, "persistent_workers": True} if data == "persistent" else {}
    trainer.fit(DATA[data](), loader(5, shuffle=True, **workers), steps=steps)
    return trainer


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("data", DATA)
def test_resuming_again_and_again(world_size, data, tmp_path):
    epoch = 14 // world_size if data != "own stream" else 14
    stops = [1, 4, epoch, epoch + 3, 2 * epoch + 2]
    for seed, steps in enumerate(stops):
        resumed = run(tmp_path / "parts", data, steps, seed * 10)
    whole = run(tmp_path / "whole", data, stops[-1], 0)
    assert_same(resumed, whole, tolerance=0)
    assert resumed.state == whole.state


@each_on_ranks(WITH_VARIANTS)
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_under_every_backend(backend, precision, tmp_path):
    def packs():
        # The scale overflows at first, and grows again later.
        scaled = Precision(precision, initial_scale=2.0**17, growth_interval=3)
        return [pack(backend), scaled, ClipNorm(0.5)]

    for seed, steps in enumerate([2, 5, 9]):
        resumed = run(tmp_path / "parts", "shuffled", steps, seed * 10, packs())
    assert_same(resumed, run(tmp_path / "whole", "shuffled", 9, 0, packs()), tolerance=0)


def test_indexable_data_is_not_read_again(tmp_path):
    quiet(Net(), packs=[Checkpoint(tmp_path)]).fit(DataLoader(Augmented(), 2, True), steps=10)
    samples = Augmented()
    quiet(Net(), packs=[Checkpoint(tmp_path)]).fit(DataLoader(samples, 2, True), epochs=1)
    assert samples.loaded == 7


@pytest.mark.parametrize("signal", ["post_step", "on_epoch_end"])
def test_a_save_by_hand_leaves_a_pending_validation_to_the_next_run(signal, tmp_path):
    def build():
        optimizer = adam(model := nn.Sequential(Net(), nn.Dropout()))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return quiet(model, mse, optimizer, scheduler=plateau)

    whole = build()
    whole.on(signal, lambda event: whole.save(tmp_path), once=8 if signal == "post_step" else 1)
    whole.fit(loader(shuffle=True), loader(), epochs=3)
    resumed = build()
    resumed.load(tmp_path)
    resumed.fit(loader(shuffle=True), loader(), epochs=3)
    assert_same(resumed, whole, tolerance=0)


def test_filters_and_freezing_survive(tmp_path):
    def job(steps):
        trainer = quiet(Net(), packs=[Checkpoint(tmp_path)])
        seen = record(trainer, "post_step", every=3), record(trainer, "pre_step", once=True)
        trainer.on("pre_step", lambda event: event.model.first.requires_grad_(False), once=2)
        trainer.fit(loader(), steps=steps)
        return seen, trainer.model.first.weight.requires_grad

    assert job(4) == (([2], [0]), False)
    assert job(7) == (([5], []), False)


def test_going_back_in_a_live_trainer(tmp_path):
    trainer, data = quiet(nn.Sequential(Net(), nn.Dropout())), loader(shuffle=True)
    trainer.fit(data, steps=3)
    trainer.save(tmp_path)
    trainer.fit(data, steps=11)
    first = trainer.full_state_dict()
    trainer.load(tmp_path)
    trainer.fit(data, steps=11)
    assert_same(trainer, first, tolerance=0)


def test_lbfgs_keeps_its_history(tmp_path):
    def job(folder, steps):
        optimizer = torch.optim.LBFGS((model := Net()).parameters(), 0.1, max_iter=3)
        trainer = quiet(model, mse, optimizer, packs=[Checkpoint(folder)])
        trainer.fit(loader(), steps=steps)
        return trainer

    job(tmp_path / "a", 2)
    assert_same(job(tmp_path / "a", 4), job(tmp_path / "b", 4), tolerance=0)


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero2"])
def test_a_group_that_was_added_during_the_run(backend, tmp_path):
    def job(folder, steps):
        optimizer = torch.optim.AdamW((model := Net()).head.parameters(), 0.05, eps=0.1)
        trainer = quiet(model, mse, optimizer, packs=[pack(backend), Checkpoint(tmp_path / folder)])

        @trainer.on("post_step", once=2)
        def add(event):
            optimizer.add_param_group({"params": list(model.first.parameters()), "lr": 0.01})

        trainer.fit(loader(), steps=steps)
        return trainer

    job("parts", 3)
    assert_same(job("parts", 6), job("whole", 6), tolerance=0)


class Passes:
    """Each pass gives the next two numbers. With `ends`, a loaded state is one to go on from."""

    def __init__(self, ends):
        self.given, self.ends, self.loaded = 0, ends, False

    def __iter__(self):
        loaded, self.loaded = self.loaded, False
        for _ in range(0 if loaded and self.ends else 2):
            self.given += 1
            yield [torch.full((1, 5), float(self.given)), torch.zeros(1, 3)]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given, self.loaded = state["given"], True


@pytest.mark.parametrize("ends", [False, True])
def test_a_streams_state_is_restored_between_epochs(ends, tmp_path):
    for epochs in (1, 2, 3):
        trainer = quiet(Net(), packs=[Checkpoint(tmp_path)])
        seen = record(trainer, "pre_step", lambda event: int(event.batches[0][0][0, 0]))
        trainer.fit(Passes(ends), epochs=epochs)
    assert seen == [5, 6]


def test_a_stateful_loader_over_a_dataset_without_state_skips_nothing(tmp_path):
    class Numbers(IterableDataset):
        def __iter__(self):
            return ((torch.full((5,), float(n)), torch.zeros(3)) for n in range(16))

    seen = []
    for steps in (3, 5, 8):
        trainer = quiet(Net(), packs=[Checkpoint(tmp_path)])
        trainer.on("pre_step", lambda event: seen.append(int(event.batches[0][0][0, 0])))
        trainer.fit(stateful(Numbers(), 1), steps=steps)
    assert seen == list(range(8))


def test_a_thaw_is_stored_though_the_trainer_was_used_before_the_freeze(tmp_path):
    for steps in (3, 4):
        trainer = quiet(Net(), packs=[Checkpoint(tmp_path)])
        trainer.evaluate(loader(3))
        trainer.freeze("first")
        trainer.on("post_step", lambda event: event.trainer.unfreeze(), once=2)
        trainer.fit(loader(), steps=steps)
    assert trainer.model.first.weight.requires_grad


def test_a_closing_validation_with_persistent_workers_leaves_no_mark():
    def train(limits):
        trainer = quiet(nn.Sequential(Net(), nn.Dropout()))
        data, val = loader(12, shuffle=True), loader(3, num_workers=1, persistent_workers=True)
        for steps in limits:
            trainer.fit(data, val, steps=steps)
        return trainer

    assert_same(train([2, 8]), train([8]), tolerance=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("sharing", [split, per_rank])
@pytest.mark.parametrize("stop_after", [1, 3, 4])
def test_a_stop_that_the_ranks_hear_of_after_a_fetch(workers, sharing, stop_after, tmp_path):
    def build(*packs):
        seed_all(evtrain.world().rank)
        order = {"shuffle": True, "generator": torch.Generator().manual_seed(2)}
        data = sharing(DataLoader(Augmented(), 3, num_workers=workers, **order))
        return quiet(nn.Sequential(Net(), nn.Dropout(0.2)), packs=packs), data

    whole, data = build()
    whole.fit(data, epochs=2)
    stopped, data = build(Checkpoint(tmp_path / "run"))
    if stopped.world.rank == 1:
        stopped.on("post_step", lambda event: stopped.stop(), once=stop_after)
    stopped.fit(data, epochs=2)
    assert stopped.state.step == stop_after
    stopped.save(tmp_path / "stopped")
    stopped.fit(data, epochs=2)
    resumed, data = build()
    resumed.load(tmp_path / "stopped")
    resumed.fit(data, epochs=2)
    for trainer in (stopped, resumed):
        assert_same(trainer, whole, tolerance=0)
