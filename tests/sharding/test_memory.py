"""A rank holds its shard and little more, and a frozen base costs it no needless work."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evtrain import split
from evtrain_plugins import FSDP, Compile
from tests.helpers import Net, assert_same, loader, plain_loop, quiet
from tests.sharding.backends import each, pack, under
from tests.sharding.test_forward_edits import constrained, limit, sgd

pytestmark = [pytest.mark.cpu, pytest.mark.ranks(2)]
WIDTH = 384  # a layer is then above the size up to which ZeRO-3 keeps it whole
LAYER = WIDTH * WIDTH * 4


class Memory(TorchDispatchMode):
    """The most bytes that tensors made inside have held at once, and the sizes of all copies."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak, self.copies = weakref.WeakSet(), 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu:
                self.storages.add(tensor.untyped_storage())
        self.peak = max(self.peak, self.held())
        if func.__name__.endswith("copy_.default"):
            self.copies += [tensor.data_ptr() for tensor in tree_leaves(args[0])]
        return result

    def held(self):
        return sum(storage.nbytes() for storage in self.storages)


def deep(layers=16):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks)


def frozen_but_for_biases(backend):
    with FSDP().init_context():
        model = deep()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("bias" in name)
    return under(backend, model, lambda model, x: model(x).square().mean(), sgd)


@each(["fsdp", "zero3", "fairscale-fsdp"])
def test_from_the_meta_device_a_rank_peaks_at_its_shard_and_a_block(backend):
    trainer = frozen_but_for_biases(backend)
    with Memory() as memory:
        trainer.layout.shards()
    # Half of 16 layers, the one that is being made, and its copy on the way to a shard.
    assert 8 * LAYER < memory.peak < 10.2 * LAYER


@each(["fsdp", "zero3"])
def test_a_frozen_base_stays_sharded_in_training_and_is_not_written_back(backend):
    trainer = frozen_but_for_biases(backend)
    batch = [torch.ones(1, WIDTH)]
    for _ in range(4):  # ZeRO-3 begins to fetch ahead once it has seen the order
        trainer.train_step(batch)
    shards = {s.weight.data_ptr() for s in trainer.layout.shards().values() if len(s.shape) == 2}
    with Memory() as memory:
        trainer.train_step(batch)
    assert len(shards) == 16
    assert shards.isdisjoint(memory.copies)
    # Views make the shards count too. Beside them are the layers in use and those on their way.
    assert memory.peak < (8 + 6) * LAYER


@each(["zero3"])
def test_zero3_gathers_a_model_once_a_step_if_the_device_has_room_for_it(backend):
    def still_whole(sharding):
        trainer = quiet(deep(6), lambda model, x: model(x).sum(), packs=[sharding])
        for _ in range(2):
            trainer.train_step([torch.ones(1, WIDTH)])
        whole = []
        trainer.on("pre_backward", lambda e: whole.extend(b[0].weight.numel() > 0 for b in e.model))
        trainer.train_step([torch.ones(1, WIDTH)])
        return sum(whole)

    assert still_whole("zero3") == 6
    assert still_whole(pack(backend)) <= 2


@each(["fsdp", "zero3"])
@pytest.mark.parametrize("way", ["in place", "data", "assigned", "a view's data"])
def test_a_forward_pass_may_still_change_a_frozen_weight(backend, way):
    def edit(weight):
        if way == "a view's data":
            weight[1:].data.mul_(0.9)
        elif len(calls) > 4:
            limit(weight, way)

    def build():
        calls.clear()
        model = constrained(edit)
        model.register_forward_pre_hook(lambda *_: calls.append(None))
        for layer in (model.first, model.blocks[1].inner):
            layer.weight.requires_grad_(False)
        return model

    calls = []
    trainer = under(backend, build(), optimizer=sgd)
    trainer.fit(loader(36))
    assert_same(trainer, plain_loop(build(), loader(36), window=2, optimizer=sgd))


@each(["fsdp", "zero3"])
def test_frozen_weights_in_a_compiled_block(backend):
    def build():
        (model := Net()).blocks[0].inner.weight.requires_grad_(False)
        return model

    trainer = under(
        backend,
        build(),
        optimizer=sgd,
        packs=[Compile(backend="aot_eager", fullgraph=backend == "fsdp")],
    )
    trainer.fit(loader(24))
    assert_same(trainer, plain_loop(build(), loader(24), window=2, optimizer=sgd))


def lora(dtype=torch.float32):
    peft, transformers = map(pytest.importorskip, ["peft", "transformers"])
    torch.manual_seed(0)
    sizes = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(base, adapter)


@each(["fsdp", "zero3"])
@pytest.mark.parametrize(
    ("dtype", "packs"),
    [(torch.float32, []), (torch.bfloat16, []), (torch.bfloat16, ["bf16-mixed"])],
)
def test_lora_with_tied_embeddings(backend, dtype, packs):
    def loss(model, ids):
        return model(ids, labels=ids).loss

    def train(*sharding):
        model = lora(dtype)
        if backend == "zero3" and not sharding:
            # ZeRO-3 hands each module an alias of its input. The gradients of a layer and its
            # adapter are then added up before those of other layers, which shows in 16 bits.
            for module in model.modules():
                if hasattr(module, "base_layer"):
                    module.register_forward_pre_hook(lambda _, inputs: inputs[0].view_as(inputs[0]))
        trainer = quiet(model, loss, sgd(model), packs=[*sharding, *packs], weight="rows")
        trainer.fit(split(list(torch.arange(36).view(6, 1, 6) % 33)))
        return trainer

    sharded = train(pack(backend))
    assert_same(sharded, train())
    for name, shard in sharded.layout.shards().items():
        assert shard.weight.dtype == (torch.float32 if "lora_" in name else dtype)
        assert shard.weight.numel() <= 0.52 * shard.shape.numel()
