"""Under mixed precision FSDP gathers in 16 bits, and still gives the plain loop's result."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import evtrain
from evtrain_plugins import FSDP, ActivationCheckpointing, Compile, Precision, Teacher
from tests.helpers import Block, Net, assert_same, loader, mse, quiet
from tests.sharding.backends import each, under
from tests.sharding.test_forward_edits import halve, sgd
from tests.sharding.test_layers import penalised
from tests.sharding.test_memory import Memory
from tests.sharding.test_uneven import build, generate, prompts

pytestmark = [pytest.mark.ranks(2), pytest.mark.device]


class Traffic(TorchDispatchMode):
    """The first tensor of each collective, by kind."""

    def __init__(self):
        super().__init__()
        self.sent = {"allgather": [], "reduce_scatter": [], "allreduce": []}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for kind, sent in self.sent.items():
            if func.namespace == "c10d" and kind in func.__name__:
                first = torch.utils._pytree.tree_leaves(args[0])[0]
                sent.append((first.dtype, first.nbytes))
        return func(*args, **kwargs or {})


def mixed(backend, model=None, loss=mse, packs=(), mode="bf16-mixed", **options):
    packs = [Precision(mode, initial_scale=256), *packs]
    return under(backend, model, loss, sgd, packs, **options)


def seen_in(layer):
    """The dtype of the layer's weight in each call."""
    dtypes = []
    layer.register_forward_hook(lambda layer, *_: dtypes.append(layer.weight.dtype))
    return dtypes


@pytest.mark.parametrize(
    ("mode", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_gathers_are_16_bit_and_shards_and_reductions_float32(mode, dtype):
    trainer = mixed("fsdp", mode=mode)
    trainer.fit(loader(6))
    with Traffic() as traffic:
        trainer.fit(loader(6))
    assert {each for each, _ in traffic.sent["allgather"]} == {dtype}
    assert {each for each, _ in traffic.sent["reduce_scatter"]} == {torch.float32}
    for shard in trainer.layout.shards().values():
        assert shard.weight.dtype == torch.float32
        assert not shard.weight.equal(shard.weight.to(dtype).float())


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.batch_norm = nn.LayerNorm(6), nn.BatchNorm1d(4)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.convolution = nn.Conv1d(4, 4, 1)
        self.gain = nn.Parameter(torch.rand(6))

    def forward(self, x):
        assert x.dtype == self.norm.weight.dtype == self.gain.dtype == torch.float32
        x = x + self.attention(*[self.norm(x)] * 3)[0] * self.gain
        return x + self.batch_norm(self.convolution(x))


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(9, 6), nn.Linear(6, 9)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList([Layer(), Layer()])

    def forward(self, x):
        x = self.table((x[:, :4] * 9).long() % 9)
        for block in self.blocks:
            x = block(x)
        return self.head(x).mean(1)[:, :3]


@pytest.mark.parametrize(
    ("backend", "mode", "pack"),
    [
        ("fsdp", "bf16-mixed", None),
        ("fsdp", "16-mixed", None),
        ("fsdp", "bf16-mixed", ActivationCheckpointing),
        ("fsdp-offload", "bf16-mixed", None),
    ],
)
def test_what_autocast_leaves_in_float32_stays_so(backend, mode, pack):
    def loss(model, batch):
        assert batch[1].dtype == torch.float32
        return mse(model, batch) / 10

    sharded, whole = (
        mixed(b, Varied(), loss, [pack()] if pack else [], mode) for b in (backend, "ddp")
    )
    dtypes = seen_in(sharded.model.blocks[0].convolution)
    for trainer in (sharded, whole):
        trainer.fit(loader(18))
    assert {dtype.itemsize for dtype in dtypes} == {2}
    assert sharded.state.updates == 3
    assert not sharded.layout.turns.told
    assert_same(sharded, whole)


def test_a_parametrized_layer_when_gathering_in_float32():
    def train(backend):
        nn.utils.parametrizations.weight_norm((model := Net()).blocks[0].inner)
        model.unmix = nn.Identity()  # two uses of a weight may be added up in either dtype
        (trainer := mixed(backend, model)).fit(loader(12))
        return trainer

    assert_same(train("fsdp-float32"), train("ddp"))


def test_compiled_blocks():
    sharded = mixed("fsdp", packs=[Compile(backend="aot_eager", fullgraph=True)])
    for trainer in (sharded, whole := mixed("ddp")):
        trainer.fit(loader(18))
    assert_same(sharded, whole)
    assert not sharded.layout.turns.told  # or a weight has gone back to float32


def test_a_thawed_block_and_a_sharded_teacher():
    def train(backend):
        model, teacher = Net(), Net(seed=3)
        model.blocks[0].requires_grad_(False)

        def loss(model, batch):
            return mse(model, (batch[0], teacher(batch[0]).float()))

        trainer = mixed(backend, model, loss, [Teacher(teacher)], accumulate=2)
        trainer.fit(loader(12))
        model.requires_grad_(True)
        trainer.fit(loader(24))
        return trainer

    assert_same(train("fsdp"), train("ddp"))


class Island(Block):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def test_a_layer_outside_autocast_goes_back_to_float32():
    def train(backend):
        model = Net()
        model.blocks[1].__class__ = Island
        trainer, dtypes = mixed(backend, model), [seen_in(block.inner) for block in model.blocks]
        trainer.fit(loader(18))
        return trainer, [[dtype.itemsize for dtype in each] for each in dtypes]

    sharded, sizes = train("fsdp")
    assert sizes == [[2, 2, 2], [2, 4, 4]]
    assert_same(sharded, train("ddp")[0], 1e-3)  # its weights were rounded in the first window


class Routing(Block):
    def forward(self, x):
        return super().forward(x) * self.inner.weight.t().float().exp().mean()


def test_so_does_a_weight_that_a_parent_reads():
    (model := Net()).blocks[1].__class__ = Routing
    trainer, dtypes = mixed("fsdp", model), [seen_in(block.inner) for block in model.blocks]
    trainer.fit(loader(18))
    assert [[dtype.itemsize for dtype in each] for each in dtypes] == [[2, 2, 2], [2, 4, 4]]
    assert trainer.layout.turns.told == {"blocks.1.inner.weight"}


def test_a_weight_used_in_float32_outside_its_layer_has_a_remedy():
    def loss(model, batch):
        with torch.autocast(batch[0].device.type, enabled=False):
            return mse(model.head, (F.linear(batch[0], model.first.weight), batch[1]))

    def train(sharding):
        trainer = quiet(model := Net(), loss, sgd(model), packs=[sharding, "bf16-mixed"])
        trainer.fit(loader(12))
        return trainer

    with pytest.raises(RuntimeError, match="gather_float32=True"):
        train(FSDP())
    assert_same(train(FSDP(gather_float32=True)), train("ddp"))


@pytest.mark.parametrize("way", ["in place", "data", "assigned"])
def test_an_edit_is_kept_and_rounds_nothing_else(way):
    def edit(block, inputs):
        weight = block.inner.weight
        if way == "in place":
            weight.detach()[-1].zero_()
        elif way == "data":
            weight.data[-1].zero_()
        else:
            weight.data = weight.data * (torch.arange(7, device=weight.device) < 6)[:, None]

    trainer = mixed("fsdp", model := Net(), lambda model, batch: mse(model, batch) * 0)
    model.blocks[0].register_forward_pre_hook(lambda *args: edit(*args) if dtypes else None)
    dtypes = seen_in(model.blocks[0].inner)
    trainer.fit(loader(18))
    (expected := Net()).blocks[0].inner.weight.data[-1].zero_()
    assert_same(trainer, expected, 0)
    assert [dtype.itemsize for dtype in dtypes] == [2, 2, 4]


def test_a_layer_with_a_hook_of_its_own_is_exact_from_the_start():
    def train(backend):
        model = Net()
        model.unmix = nn.Identity()  # two uses of a weight may be added up in either dtype
        model.first.register_forward_pre_hook(lambda layer, _: halve(layer.weight, "data"))
        (trainer := mixed(backend, model)).fit(loader(18))
        return trainer

    assert_same(train("fsdp"), train("ddp"))


def test_generate_between_the_trainers_calls_runs_in_float32():
    def loss(model, ids):
        return model(ids, labels=ids).loss

    trainer = mixed("fsdp", model := build("llama"), loss, weight="rows")
    dtypes, data = seen_in(model.lm_head), prompts("llama", 1)[0]
    data["x"] = data["x"].to(trainer.device)
    for _ in range(2):
        trainer.fit(evtrain.per_rank([data["x"]]))
        generate(model, data)
    assert [dtype.itemsize for dtype in dtypes] == [2, 4, 4] * 2


@each(["fsdp", "fsdp-float32", "zero3", "fairscale-fsdp"])
@pytest.mark.parametrize(
    "kind", [nn.Linear, partial(nn.Conv1d, kernel_size=1)], ids=["linear", "conv"]
)
def test_no_16_bit_copy_of_the_model_outlives_the_forward_pass(backend, kind):
    def loss(model, x):
        with Memory() as memory:
            value = model(x).square().mean()
        made = [s for s in memory.storages if s.data_ptr() not in shards]
        copies.append(sum(storage.nbytes() == 64 * 64 * 2 for storage in made))
        return value

    def train(backend):
        torch.manual_seed(0)
        blocks = (nn.Sequential(kind(64, 64, bias=False), nn.Tanh()) for _ in range(4))
        trainers.insert(0, mixed(backend, nn.Sequential(*blocks), loss))
        # On two ranks, a float32 shard has the size of a 16-bit copy.
        shards.update(s.weight.data_ptr() for s in trainers[0].layout.shards().values())
        trainers[0].train_step([torch.ones((3, 64) if kind is nn.Linear else (64, 3))])

    copies, trainers, shards = [], [], set()
    train(backend)
    train("ddp")
    assert copies[0] <= (backend == "fsdp")  # it still has its last gather's buffer
    assert copies[1] >= 3
    assert_same(*trainers)


@each(["fsdp", "fairscale-fsdp"])
@pytest.mark.parametrize("recomputed", [False, True])
def test_a_gradient_penalty_or_recomputation(backend, recomputed):
    def train(backend):
        loss, packs = (mse, [ActivationCheckpointing()]) if recomputed else (penalised, [])
        (trainer := mixed(backend, None, loss, packs)).fit(loader(18))
        return trainer

    # A weight that is used twice has its gradients added up in 16 bits, or in float32.
    assert_same(train(backend), train("ddp"), 5e-4)
