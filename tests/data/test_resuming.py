"""A resumed run sees the samples that the uninterrupted one would, or is refused."""

import random
import time

import numpy
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    get_worker_info,
    random_split,
)

import evtrain
from evtrain import ConfigError, per_rank, split
from evtrain.distributed.randomness import seed_all
from evtrain.errors import RunMismatchError
from evtrain_plugins import Checkpoint
from tests.checkpoint.test_exact import stateful
from tests.data.test_sharing import Numbers
from tests.helpers import line_trainer, rows

pytestmark = pytest.mark.cpu


def job(folder, data, seed=0, restart_data=False, **limits):
    """The numbers that one process trains on."""
    seed_all(seed)
    trainer, seen = line_trainer(packs=[Checkpoint(folder, restart_data=restart_data)]), []
    trainer.on("pre_backward", lambda event: seen.extend(event.batch.flatten().tolist()))
    trainer.fit(data, **limits)
    return seen


def in_parts(folder, build, stops):
    return [n for seed, steps in enumerate(stops) for n in job(folder, build(), seed, steps=steps)]


def column(samples):
    return rows(*(sample["n"] for sample in samples))


class Wrapped(Dataset):
    def __init__(self, inner, transform=lambda x: x):
        self.inner, self.transform = inner, transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.transform(self.inner[index])


def chosen(seed):
    return random.Random(seed).sample(range(40), 20)


def halved(seed):
    return random_split(Numbers(40), [20, 20], torch.Generator().manual_seed(seed))[0]


def hugging_face(seed):
    table = pytest.importorskip("datasets").Dataset.from_dict({"n": range(40)})
    return DataLoader(table.train_test_split(0.5, seed=seed)["train"], 2, collate_fn=column)


def frame(seed):
    table = pytest.importorskip("pandas").DataFrame({"n": range(40)}).iloc[chosen(seed)]
    dataset = Wrapped(range(20), lambda index: dataset.table.iloc[index])
    dataset.table = table.reset_index(drop=True)
    return DataLoader(dataset, 2, collate_fn=column)


SPLITS = {
    "random_split": lambda seed: DataLoader(halved(seed), 2, True),
    "wrapped": lambda seed: DataLoader(Wrapped(halved(seed)), 2),
    "sampler": lambda seed: DataLoader(Numbers(40), 2, sampler=SubsetRandomSampler(chosen(seed))),
    "tensor": lambda seed: DataLoader(Wrapped(rows(*chosen(seed))), 2),
    "files": lambda seed: DataLoader(
        Wrapped([f"{n}.png" for n in chosen(seed)], lambda name: rows(int(name[:-4]))[0]), 2
    ),
    "datasets": hugging_face,
    "pandas": frame,
}


@pytest.mark.parametrize("stop", [4, 10], ids=["midway", "between epochs"])
@pytest.mark.parametrize("kind", SPLITS)
def test_a_split_that_is_drawn_anew_is_refused(kind, stop, tmp_path):
    seen = job(tmp_path, SPLITS[kind](0), steps=stop)
    with pytest.raises(RunMismatchError, match=r"Seed the split.*restart_data=True"):
        job(tmp_path, SPLITS[kind](1), steps=20)
    seen += job(tmp_path, SPLITS[kind](0), steps=20)
    assert seen == job(tmp_path / "whole", SPLITS[kind](0), steps=20)


def test_another_split_can_be_asked_for(tmp_path, caplog):
    job(tmp_path, DataLoader(halved(0), 2), steps=4)
    seen = job(tmp_path, DataLoader(halved(1), 2), restart_data=True, epochs=1)
    assert seen == halved(1).indices
    assert "The data has changed" in caplog.text


def test_files_that_have_moved_are_no_new_split(tmp_path):
    def files(folder):
        names = [f"{folder}/{n:02}" for n in range(20)]
        return DataLoader(Wrapped(names, lambda name: rows(int(name[-2:]))[0]), 2)

    seen = job(tmp_path, files("a"), steps=4) + job(tmp_path, files("b"), epochs=1)
    assert seen == list(range(20))


def test_a_script_that_draws_a_subset_for_each_epoch_is_resumed(tmp_path):
    for epochs in (2, 3):
        trainer = line_trainer(packs=[Checkpoint(tmp_path)])
        for epoch in range(epochs):
            trainer.fit(DataLoader(halved(epoch), 10), epochs=epoch + 1)
    assert trainer.state.step == 6


@pytest.mark.ranks(2)
def test_ranks_that_split_differently_inside_a_wrapper_are_refused():
    with pytest.raises(ConfigError, match="hold different datasets"):
        line_trainer().fit(DataLoader(Wrapped(halved(evtrain.world().rank)), 2))


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(numpy.random.default_rng().permutation(20).tolist())


def numbers(items):
    return rows(*items)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", ["sampler", "stream"])
def test_an_order_that_cannot_be_drawn_again_is_refused_on_every_rank(kind, world_size, tmp_path):
    def build():
        if kind == "sampler":
            return split(DataLoader(Numbers(20), 5, sampler=Unseeded()))
        # Only the last rank's is at fault.
        source = Unseeded() if evtrain.world().rank == world_size - 1 else range(20)
        return per_rank(DataLoader(source, 5, collate_fn=numbers))

    job(tmp_path, build(), steps=1)
    trainer = line_trainer(packs=[Checkpoint(tmp_path)])
    for _ in range(2):
        with pytest.raises(RunMismatchError, match=r"another order.*restart_data=True"):
            trainer.fit(build(), epochs=1)
    seen = job(tmp_path, build(), restart_data=True, epochs=1)
    assert {n for own in trainer.world.all_gather(seen) for n in own} == set(range(20))


@pytest.mark.parametrize("kind", ["bare", "loader", "workers"])
def test_a_shuffled_datasets_stream_loses_no_sample_with_its_buffer(kind, tmp_path):
    def build():
        table = pytest.importorskip("datasets").Dataset.from_dict({"n": range(40)})
        stream = table.to_iterable_dataset(4).shuffle(seed=0, buffer_size=16)
        if kind == "bare":
            return stream.batch(4)
        return stateful(stream, 4, num_workers=2 * (kind == "workers"))

    def run(folder, steps):
        trainer = line_trainer(
            loss=lambda model, batch: seen.extend(map(int, batch["n"])) or model.w.sum(),
            packs=[Checkpoint(tmp_path / folder)],
        )
        trainer.fit(build(), steps=steps)

    seen = []
    for steps in (3, 13, 20):
        run("parts", steps)
    run("whole", 20)
    assert sorted(seen[:40]) == sorted(seen[40:80]) == list(range(40))
    assert seen[:80] == seen[80:]


def slow_at_first(items):
    time.sleep(0.3 * (items[0] == 0))
    return rows(*items)


class Dealt(IterableDataset):
    def __iter__(self):
        return iter(range(get_worker_info().id, 24, 2))


@pytest.mark.parametrize("dataset", [range(24), Dealt()], ids=["indexed", "stream"])
def test_a_loader_that_may_give_batches_out_of_order(dataset, tmp_path):
    data = DataLoader(dataset, 2, num_workers=2, in_order=False, collate_fn=slow_at_first)
    assert sorted(in_parts(tmp_path, lambda: data, [4, 12])) == list(range(24))
    assert not data.in_order


class Noise:
    """As albumentations does, it has generators of its own, which no global seed reaches."""

    def __init__(self):
        self.steps = [numpy.random.default_rng(0), random.Random(0)]

    def __call__(self, x):
        return x + self.steps[0].random() + self.steps[1].random()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["in process", "workers", "persistent"],
)
def test_generators_deep_inside_a_dataset_are_restored(options, tmp_path):
    def build():
        return DataLoader(Wrapped(Wrapped(Numbers(10), Noise())), 2, **options)

    assert in_parts(tmp_path, build, [3, 5, 8]) == job(tmp_path / "whole", build(), steps=8)


class Drawing(IterableDataset):
    """Its state is a count. The second worker has fewer samples. Each one read is logged."""

    def __init__(self, log, order, noise):
        self.log, self.order, self.noise, self.position = log, order, noise, 0

    def __iter__(self):
        worker = get_worker_info().id
        own = list(range(100 * worker, 100 * worker + 9 - 5 * worker))
        if self.order:
            random.shuffle(own)
        while self.position < len(own):
            self.position += 1
            with self.log.open("a") as log:
                print(own[self.position - 1], file=log)
            yield rows(own[self.position - 1])[0] + (torch.rand(1) if self.noise else 0)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(("order", "noise"), [(False, True), (True, False), (True, True)])
def test_a_stateful_stream_whose_workers_draw(order, noise, tmp_path):
    def build():
        return stateful(Drawing(tmp_path / "log", order, noise), 1, num_workers=2)

    whole = job(tmp_path / "whole", build(), steps=15)
    seen = in_parts(tmp_path, build, [2, 5, 10])
    (tmp_path / "log").unlink()
    seen += job(tmp_path, build(), steps=12)
    # Only where no state leads back is it read from its start.
    assert (str(int(whole[1])) in (tmp_path / "log").read_text().split()) == (order and noise)
    assert seen + job(tmp_path, build(), steps=15) == whole


@pytest.mark.ranks(2)
def test_ranks_that_share_a_stateful_stream_whose_workers_draw(tmp_path):
    def build():
        return split(stateful(Drawing(tmp_path / "log", False, True), 1, num_workers=2))

    assert in_parts(tmp_path, build, [3, 6]) == job(tmp_path / "whole", build(), steps=6)


class Late:
    """Like transformers' masking collator, it makes its generator where it first runs."""

    generator = None

    def __call__(self, samples):
        worker = get_worker_info()
        self.generator = self.generator or random.Random(worker.seed if worker else 0)
        return torch.stack(samples) + self.generator.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_that_is_made_on_first_use_is_restored(workers, tmp_path):
    def build():
        return DataLoader(Numbers(10), 2, collate_fn=Late(), num_workers=workers)

    assert in_parts(tmp_path, build, [3, 5, 8]) == job(tmp_path / "whole", build(), steps=8)


class Buckets:
    """It shuffles each bucket only when it gets there."""

    def __iter__(self):
        for start in (0, 8, 16):
            yield from (start + torch.randperm(8)).tolist()


def with_dropout(folder, data, seed, steps):
    seed_all(seed)
    trainer, seen = line_trainer(packs=[Checkpoint(folder)]), []
    trainer.on("pre_backward", lambda event: seen.extend(event.batch.flatten().tolist()))
    trainer.on("post_backward", lambda event: torch.rand(1))
    trainer.fit(data, steps=steps)
    return seen


def test_a_sampler_that_draws_between_batches_as_dropout_does(tmp_path):
    data = DataLoader(Numbers(24), 2, sampler=Buckets())
    seen = [
        n for s, steps in enumerate([6, 14, 24]) for n in with_dropout(tmp_path, data, s, steps)
    ]
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24))
    assert seen == with_dropout(tmp_path / "whole", data, 0, 24)


class Sampled(IterableDataset):
    def __iter__(self):
        return (torch.randint(10**6, ()).item() for _ in range(6))


DRAWN = {
    "stream": lambda: DataLoader(Sampled(), collate_fn=numbers),
    "sampler": lambda: DataLoader(Numbers(10**6), sampler=Sampled()),
}


@pytest.mark.parametrize("kind", DRAWN)
def test_data_that_alone_draws_gets_the_plain_loops_numbers_in_every_epoch(kind, tmp_path):
    seed_all(0)
    plain = [batch.item() for _ in range(3) for batch in DRAWN[kind]()]
    assert in_parts(tmp_path, DRAWN[kind], [3, 6, 18]) == plain


@pytest.mark.parametrize("kind", DRAWN)
def test_an_epoch_does_not_repeat_the_draws_of_the_one_before(kind, tmp_path):
    def run(folder, seed, steps):
        seed_all(seed)
        trainer = line_trainer(packs=[Checkpoint(tmp_path / folder)])
        trainer.on("pre_backward", lambda event: seen.append(event.batch.item()))
        trainer.on("post_step", lambda event: torch.rand(1), once=2)
        trainer.fit(DRAWN[kind](), steps=steps)

    seen = []
    for arguments in ("parts", 0, 4), ("parts", 1, 12), ("whole", 0, 12):
        run(*arguments)
    assert len(set(seen[:12])) == 12
    assert seen[:12] == seen[12:]
