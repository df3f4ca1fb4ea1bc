from collections import namedtuple
from dataclasses import dataclass

import numpy
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import evtrain
from evtrain.data.batches import cut_batch, default_weight
from evtrain.data.transfer import Transfer
from tests.helpers import line_loss, line_trainer, rows

pytestmark = pytest.mark.cpu

Pair = namedtuple("Pair", "name x")


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    x: torch.Tensor


def encoding(x):
    return pytest.importorskip("transformers").BatchEncoding({"x": x})


@pytest.mark.device
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x, lambda batch: batch),
        (lambda x: ("name", [x]), lambda batch: batch[1][0]),
        (lambda x: {"name": "n", "in": {"x": x}}, lambda batch: batch["in"]["x"]),
        (lambda x: Pair("name", x), lambda batch: batch.x),
        (lambda x: Record("name", x), lambda batch: batch.x),
        (encoding, lambda batch: batch.x),
    ],
)
def test_each_kind_of_batch_is_weighed_moved_and_cast_but_not_changed(pack, unpack):
    def loss(model, batch):
        assert type(batch) is type(batches[0])
        assert (unpack(batch).dtype, unpack(batch).device) == (torch.float32, model.w.device)
        return line_loss(model, unpack(batch))

    batches = [pack(rows(4).double()), pack(rows(0, 0, 0).double())]
    trainer = line_trainer(loss=loss, accumulate=2, packs=["32-true"])
    trainer.fit(batches)
    assert trainer.model.w.item() == -1
    assert unpack(batches[0]).dtype == torch.float64


IDS = torch.tensor([[5, 6, 7], [8, 9, 0]])


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"input_ids": IDS, "labels": torch.tensor([[5, 6, 7], [8, 9, -100]])}, 3),
        ({"input_ids": IDS, "labels": torch.tensor([[-100, -100, 7], [8, 9, -100]])}, 2),
        ({"input_ids": IDS, "labels": torch.tensor([[6, 7, 1], [9, 0, -100]])}, 5),
        ({"tokens": IDS, "labels": IDS}, 4),
        ({"input_ids": IDS, "mask": IDS * 0 + 1, "labels": IDS * 0 + 1}, 6),
        ({"input_ids": IDS, "labels": torch.tensor([1, -100])}, 1),
        ({"input_ids": IDS, "labels": torch.full((2, 3), -100)}, 0),
        ({"input_ids": IDS, "labels": torch.zeros(2, 3)}, 2),
        ({"labels": torch.full((2, 3), 156, dtype=torch.uint8)}, 6),
        ((torch.tensor(1.0), numpy.zeros((4, 2))), 4),
        ({"text": ["a", "b", "c"]}, 3),
        (pack_sequence([torch.zeros(3), torch.zeros(2)]), 2),
        (([torch.zeros(3, 2, 2)] * 8, [{"boxes": torch.zeros(n, 4)} for n in range(8)]), 8),
        (([IDS, IDS, IDS], [IDS, IDS, IDS]), 2),
        (7, 1),
    ],
)
def test_the_default_weight(batch, expected):
    assert default_weight(batch) == expected


@pytest.mark.device
def test_transfers_arrive_whole_and_in_order():
    device = evtrain.world().device
    batches = [
        (
            torch.full((512, 512), float(i)),
            torch.tensor([i]).expand(3),
            torch.ones(2, device=device),
        )
        for i in range(20)
    ]
    sums = [(a @ a).mean() / 512 + b.sum() + c.sum() for a, b, c in map(Transfer(device), batches)]
    assert torch.stack(sums).tolist() == pytest.approx([i * i + 3 * i + 2 for i in range(20)])


def with_texts(rows):
    return {"x": torch.tensor(rows), "names": list(map(str, rows)), "scale": torch.ones(5)}


def with_targets(rows):
    return torch.tensor(rows), [{"boxes": torch.ones(row + 1, 4)} for row in rows]


def for_detection(rows):
    return [torch.full((3, 2), row) for row in rows], [torch.ones(row + 1) for row in rows]


def with_three_views(rows):
    return [torch.tensor(rows) + view for view in range(3)], numpy.array(rows)


@pytest.mark.parametrize("batch_of", [with_texts, with_targets, for_detection, with_three_views])
def test_cutting_a_batch_cuts_all_that_has_an_entry_for_each_sample(batch_of):
    assert repr(cut_batch(batch_of([0, 1, 2]), 2)) == repr([batch_of([0, 1]), batch_of([2])])
