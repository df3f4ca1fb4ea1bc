"""What a rank does for a save or a load does not grow with the number of ranks."""

import threading
from unittest import mock

import pytest
import torch
from torch import nn

from evtrain.checkpoint import buffers, index
from evtrain.checkpoint.storage import Folder
from evtrain_plugins import EMA, Checkpoint
from tests.helpers import Net, assert_same, loader, quiet
from tests.sharding.backends import each, under

pytestmark = pytest.mark.cpu


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.ranks(3)
def test_one_rank_lists_and_each_reads_only_the_documents_that_it_needs(tmp_path):
    def job(seed):
        trainer = quiet(Net(seed), packs=["fsdp", Checkpoint(tmp_path)])
        trainer.fit(loader(), steps=2)
        return trainer

    with spy(Folder, "listing") as listing:
        saved = job(0)
        with spy(Folder, "read") as read:
            assert_same(job(1), saved, tolerance=0)
    rank, names = saved.world.rank, [call.args[1] for call in read.call_args_list]
    assert listing.called is (rank == 0)
    documents = [name for name in names if name.startswith("rank") and name.endswith(".json")]
    assert {name.partition(".")[0] for name in documents} == {f"rank-{rank}"}


def test_the_index_holds_each_way_of_dividing_a_tensor_once():
    def document(rank):
        piece = {"shape": [4], "view": [400], "boxes": [[[4 * rank], [4]]]}
        return {"tensors": {f"model/{layer}": piece for layer in range(50)}, "own": rank}

    combined = index.combine(index.summarize(document(rank)) for rank in range(100))
    assert len(combined["divisions"]) == 1
    assert index.pieces_of(combined, "model/7")[99].tolist() == [99, 396, 400, 4]
    assert not len(index.pieces_of(combined, "model/50"))


@each(["ddp", "fsdp", "zero3"])
@pytest.mark.ranks(2)
def test_the_first_background_save_finds_its_buffers_ready(backend, tmp_path):
    model = nn.Sequential(Net(), nn.Linear(3, 20_000), nn.Linear(20_000, 3))
    trainer = under(backend, model, packs=[EMA(), Checkpoint(tmp_path, every=3)])
    allocate, sizes = buffers._Kind.allocate, {True: [], False: []}

    def note(kind):
        sizes[threading.current_thread().name == "evtrain-buffers"].append(kind.numel)
        return allocate(kind)

    with mock.patch.object(buffers._Kind, "allocate", note):
        trainer.fit(loader(), steps=3)
    assert max(sizes[False]) < 6000  # random states and step counts
    total = trainer.world.reduce(sum(sizes[True]))
    assert total == 4 * (140_003 + sum(map(torch.numel, Net().parameters())))
    (loaded := quiet(nn.Sequential(Net(), nn.Linear(3, 20_000), nn.Linear(20_000, 3)))).load(
        tmp_path
    )
    assert_same(loaded, trainer, tolerance=0)
