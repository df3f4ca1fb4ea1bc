"""Save under any backend and world size, and resume under any other."""

import pytest
import torch
from safetensors.torch import load_file

import evtrain
from evtrain import ByShard, CheckpointError, Pack, per_rank
from evtrain.cli import main
from evtrain_plugins import Checkpoint, ClipNorm
from tests.conftest import on_ranks
from tests.helpers import (
    Net,
    adam,
    assert_same,
    clip_norm,
    decay,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    shuffled,
)
from tests.sharding.backends import each, pack
from tests.sharding.test_behaviour import Awkward

HOPS = [
    *[("zero3", 2), ("fsdp", 3), ("ddp", 1), ("zero2", 3), ("sddp", 2), ("zero1", 1)],
    *[("fairscale-fsdp", 3), ("oss", 3), ("zero0", 2), ("zero3-offload", 3), ("fsdp", 2)],
    *[("zero2-offload", 2), ("ddp", 2), ("ddp", 1)],
]


def loss(model, batch):
    return mse(model.twice, batch)


def hop(folder, backend, steps, seed):
    optimizer = adam(model := Awkward(seed))
    packs = [pack(backend), ClipNorm(0.3), Checkpoint(folder)]
    accumulate = 6 // evtrain.world().size
    trainer = quiet(
        model, loss, optimizer, scheduler=decay(optimizer), packs=packs, accumulate=accumulate
    )
    trainer.fit(shuffled(53, 2), steps=steps)


@each(["zero3"])
@pytest.mark.cpu
def test_a_run_hops_through_every_backend_and_ends_at_the_plain_loops_weights(backend, tmp_path):
    for index, (name, size) in enumerate(HOPS):
        # The last hop finishes the third epoch.
        steps = 15 if index == len(HOPS) - 1 else index + 1
        on_ranks(size, hop, folder=tmp_path, backend=name, steps=steps, seed=index)
    optimizers = []

    def noted(model):
        optimizers.append(adam(model))
        return optimizers[0]

    expected = plain_loop(
        Awkward(),
        shuffled(53, 2),
        window=6,
        epochs=3,
        loss=loss,
        optimizer=noted,
        schedule=decay,
        edit=clip_norm(0.3),
    )
    optimizer = adam(model := Awkward(seed=99))
    quiet(model, loss, optimizer, scheduler=decay(optimizer)).load(tmp_path)
    assert_same(model, expected)
    torch.testing.assert_close(
        optimizer.state_dict()["state"], optimizers[0].state_dict()["state"], atol=1e-6, rtol=0
    )


class Doubles(Pack):
    def setup(self, trainer):
        self.trainer = trainer

    def state_dict(self):
        shards = self.trainer.layout.shards()
        return {"weights": ByShard({name: 2 * shard.weight for name, shard in shards.items()})}

    def load_state_dict(self, state):
        self.loaded = state["weights"]


def save_sharded(folder):
    trainer = quiet(Net(), packs=[pack("fsdp"), Doubles()])
    trainer.on("on_save", lambda event: event.checkpoint.per_rank.update(rank=trainer.world.rank))
    trainer.fit(per_rank(list(loader())), steps=2)
    trainer.save(folder)


def load_sharded(folder):
    trainer = quiet(Net(seed=1), packs=[pack("zero2"), doubles := Doubles()])
    ranks = record(trainer, "on_load", lambda event: event.checkpoint.per_rank["rank"])
    with pytest.raises(CheckpointError, match=r"each of 2 ranks was partway.*restart_data=True"):
        trainer.load(folder)
    assert_same(trainer, Net(seed=1), tolerance=0)
    trainer.load(folder, restart_data=True)
    for name, shard in trainer.layout.shards().items():
        assert torch.equal(doubles.loaded[name], 2 * shard.weight)
    trainer.fit(per_rank(list(loader())))
    assert (ranks, trainer.state.step) == ([trainer.world.rank % 2], 2 + 8)


@each(["zero2"])
@pytest.mark.cpu
def test_each_rank_writes_its_share_and_packs_state_is_divided_anew(backend, tmp_path):
    on_ranks(2, save_sharded, folder=tmp_path / "a")
    first, second = (load_file(path) for path in sorted((tmp_path / "a").glob("*.safetensors")))
    for key in ("model/first.weight", "optimizer/0/first.weight/exp_avg"):
        assert (first[key].shape, second[key].shape) == ((4, 5), (3, 5))
    on_ranks(3, load_sharded, folder=tmp_path / "a")

    for name, options in (("average", []), ("trained", ["--trained"])):
        assert (
            main(["checkpoint", "export", str(tmp_path / "a"), str(tmp_path / name), *options]) == 0
        )
    trained = load_file(tmp_path / "trained/model.safetensors")
    Net().load_state_dict(trained)
    assert_same(trained, plain_loop(Net(), list(loader())[:2]))
    assert_same(
        load_file(tmp_path / "average/model.safetensors"), {k: 2 * v for k, v in trained.items()}
    )


@pytest.mark.ranks(2)
@each(["zero2", "zero3"])
def test_master_weights_and_the_state_of_a_frozen_parameter_survive(backend, tmp_path):
    def build(seed, frozen):
        model = Net(seed)
        model.first.requires_grad_(not frozen)
        return quiet(model, packs=[pack(backend), "bf16-true"])

    (whole := build(0, frozen=False)).fit(loader())
    whole.save(tmp_path)
    (resumed := build(1, frozen=True)).load(tmp_path)
    resumed.model.first.requires_grad_(True)
    for trainer in (whole, resumed):
        trainer.fit(loader())
    assert_same(resumed, whole, tolerance=0)


@pytest.mark.cpu
def test_another_batch_size_finds_the_same_sample_and_other_data_is_refused(tmp_path):
    trainer = quiet(Net())
    trainer.fit(shuffled(24, 2), steps=4)
    trainer.save(tmp_path)
    (resumed := quiet(Net())).load(tmp_path)
    with pytest.raises(CheckpointError, match="4 batches into data of 12 batches"):
        resumed.fit(shuffled(30, 2))
    seen = record(resumed, "pre_backward", lambda event: event.batch[0])
    resumed.fit(shuffled(24, 4))
    assert torch.equal(torch.cat(seen), torch.cat([x for x, _ in shuffled(24, 2)][4:]))


def test_loading_the_weights_alone_or_keeping_this_runs_schedule(tmp_path):
    optimizer = adam(model := Net())
    first = quiet(model, mse, optimizer, scheduler=decay(optimizer))
    first.fit(loader())
    first.save(tmp_path)

    model = Net(seed=1)
    tuned = quiet(model, mse, torch.optim.SGD(model.parameters(), 0.5))
    with pytest.raises(CheckpointError, match="weights_only=True"):
        tuned.load(tmp_path)
    tuned.load(tmp_path, weights_only=True)
    assert_same(tuned, first, tolerance=0)
    assert tuned.state.step == 0

    optimizer = adam(model := Net(seed=1))
    with pytest.raises(CheckpointError, match="keep_schedule=True"):
        quiet(model, mse, optimizer).load(tmp_path)
    quiet(model, mse, optimizer).load(tmp_path, keep_schedule=True)
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert optimizer.state[model.head.bias]["step"] == 8
