import itertools

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, Subset

import evtrain
from evtrain import ConfigError, per_rank, split
from tests.helpers import line_trainer, record, rows


class Numbers(Dataset):
    def __init__(self, size):
        self.size, self.loaded, self.epochs = size, [], []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([float(index)])

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


def batches_seen(data, **limits):
    """What all ranks trained on, dealt back into one order."""
    trainer = line_trainer(lr=0.0)
    seen = record(trainer, "pre_backward", lambda event: event.batch.flatten().tolist())
    trainer.fit(data, **limits)
    rounds = itertools.zip_longest(*trainer.world.all_gather(seen))
    return [batch for batches in rounds for batch in batches if batch is not None]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"batch_size": None}, {"num_workers": 1, "persistent_workers": True}],
)
def test_ranks_follow_the_one_process_order_however_they_were_seeded(options):
    def build(seed):
        torch.manual_seed(seed)
        size = 18 if "batch_size" in options else 20 if "drop_last" in options else 17
        return DataLoader(Numbers(size), **{"batch_size": 3, "shuffle": True, **options})

    one_process = build(0)
    expected = [batch.flatten().tolist() for _ in range(2) for batch in one_process]
    assert batches_seen(build(evtrain.world().rank), epochs=2) == expected


@pytest.mark.ranks(2)
def test_a_rank_loads_only_its_own_batches_of_a_long_epoch():
    numbers = Numbers(1101)
    assert line_trainer().evaluate(DataLoader(numbers), lambda model, x: x.mean()) == {"loss": 550}
    assert numbers.loaded == list(range(evtrain.world().rank, 1101, 2))


@pytest.mark.ranks(1, 2)
def test_an_endless_sampler_is_dealt_lazily(world_size):
    data = DataLoader(Numbers(5), batch_sampler=([index % 5] for index in itertools.count()))
    assert batches_seen(data, steps=6 // world_size) == [[0], [1], [2], [3], [4], [0]]


@pytest.mark.ranks(2)
def test_each_ranks_workers_draw_their_own_numbers():
    torch.manual_seed(0)
    data = DataLoader(range(4), num_workers=1, collate_fn=lambda items: torch.rand(1, 1))
    assert len({batch[0] for batch in batches_seen(data)}) == 4


@pytest.mark.ranks(2)
def test_a_distributed_sampler_is_respected_and_told_the_epoch():
    numbers = Numbers(8)
    sampler = DistributedSampler(numbers)
    seen = batches_seen(
        DataLoader(numbers, batch_sampler=BatchSampler(sampler, 2, False)), epochs=2
    )
    assert sorted(itertools.chain(*seen[:4])) == list(range(8))
    assert seen[:4] != seen[4:]
    assert numbers.epochs == [0, 1]


@pytest.mark.ranks(2)
def test_marks_say_how_a_stream_is_shared():
    batches = [rows(1), rows(2), rows(3)]
    assert batches_seen(split(batches)) == [[1], [2], [3]]
    assert batches_seen(per_rank(batches)) == [[1], [1], [2], [2], [3], [3]]
    with pytest.raises(ConfigError, match=r"evtrain.split\(data\).*evtrain.per_rank\(data\)"):
        batches_seen(batches)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("divided_by", ["subset", "size", "sampler"])
def test_data_that_the_user_has_divided_must_be_marked(divided_by):
    rank = evtrain.world().rank
    own = range(rank, 8, 2)
    data = {
        "subset": DataLoader(Subset(Numbers(8), own)),
        "size": DataLoader(Numbers(3 + 2 * rank)),
        "sampler": DataLoader(Numbers(8), sampler=own),
    }[divided_by]
    with pytest.raises(ConfigError, match=r"evtrain.per_rank\(loader\)"):
        batches_seen(data)
    assert len(batches_seen(per_rank(data))) == 8


@pytest.mark.ranks(2)
def test_a_distributed_sampler_for_another_world_is_refused():
    sampler = DistributedSampler(Numbers(8), num_replicas=4, rank=0)
    with pytest.raises(ConfigError, match="among 4 ranks"):
        batches_seen(DataLoader(Numbers(8), sampler=sampler))
