"""A window holds several batches at once, which the data was not written to expect."""

import types
import weakref

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

from evtrain import Trainer, per_rank, split
from evtrain_plugins import Checkpoint
from tests.data.test_sharing import Numbers, batches_seen
from tests.helpers import Line, line_loss, line_trainer, record, run_python

pytestmark = pytest.mark.cpu


class Refilling:
    """Every batch is the same object, over the same memory."""

    def __init__(self, wrap=lambda tensor: tensor):
        self.tensor = torch.zeros(1, 1)
        self.batch = wrap(self.tensor)

    def __len__(self):
        return 5

    def __iter__(self):
        for number in range(5):
            self.tensor.fill_(number)
            yield self.batch
        self.tensor.fill_(-1)


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


KINDS = {
    "tensor": (lambda x: x, lambda batch: batch),
    "view in a dict": (lambda x: {"x": [x[:]]}, lambda batch: batch["x"][0]),
    "array": (lambda x: x.numpy(), torch.from_numpy),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda batch: batch.x),
    "object": (Graph, lambda batch: batch.x),
}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_that_refills_its_batch(kind, accumulate):
    wrap, unwrap = KINDS[kind]
    trainer = line_trainer(
        loss=lambda model, batch: line_loss(model, unwrap(batch).to(model.w.device)),
        accumulate=accumulate,
    )
    seen = record(trainer, "pre_backward", lambda event: unwrap(event.batch).item())
    trainer.fit(Refilling(wrap))
    assert seen == [0, 1, 2, 3, 4]


def test_a_collate_function_that_refills_its_batch():
    buffer, trainer = torch.zeros(1, 1), line_trainer(accumulate=3)
    seen = record(trainer, "pre_backward", lambda event: event.batch.item())
    trainer.fit(DataLoader(Numbers(4), collate_fn=lambda items: torch.stack(items, out=buffer)))
    assert seen == [0, 1, 2, 3]


@pytest.mark.ranks(2)
def test_ranks_that_share_a_stream_or_a_sampler_that_refills():
    def one_list():
        indices = []
        for index in range(5):
            indices[:] = [index]
            yield indices

    numbers = [[n] for n in range(5)]
    assert batches_seen(split(Refilling())) == numbers
    assert batches_seen(DataLoader(Numbers(5), batch_sampler=one_list())) == numbers
    assert batches_seen(per_rank(Refilling()))[::2] == numbers


def test_batches_that_nothing_can_overwrite_are_not_copied():
    made, trainer = [torch.ones(1, 1), torch.ones(1, 1)], line_trainer(accumulate=2)
    seen = record(trainer, "pre_step", lambda event: event.batches)
    trainer.fit(made)
    trainer.fit(DataLoader(numpy.ones((2, 1), "float32"), num_workers=1))
    assert seen[0][0] is made[0]
    assert seen[1][0].is_shared()


def test_train_step_on_a_stream_that_refills_its_batch():
    trainer = line_trainer()
    seen = record(trainer, "pre_backward", lambda event: event.batch.item())
    trainer.train_step(Refilling())
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.ranks(1, 2)
def test_a_window_is_freed_before_the_next_is_read(tmp_path):
    def stream():
        for _ in range(9):
            alive.append(sum(batch() is not None for batch in trained))
            yield torch.ones(1, 1)

    alive, trained, model = [], [], Line()
    optimizer = torch.optim.SGD(model.parameters())
    trainer = Trainer(model, line_loss, optimizer, accumulate=3, packs=[Checkpoint(tmp_path)])
    trainer.on("pre_step", lambda event: trained.extend(map(weakref.ref, event.batches)))
    trainer.fit(per_rank(stream()))
    assert (len(trained), alive) == (9, [0] * 9)


def test_a_long_window_from_workers_keeps_few_files_open():
    script = """if True:
        import resource, torch
        from tests.helpers import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        trainer = quiet(Net(), accumulate=150)
        trainer.fit(loader(150, 1, num_workers=1))
        assert_same(trainer, plain_loop(Net(), loader(150, 1), window=150))
        print(trainer.state.micro_steps)
    """
    assert run_python("-c", script).stdout == "150\n"
