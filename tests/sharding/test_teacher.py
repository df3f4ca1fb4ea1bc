"""A teacher is sharded wherever the model's parameters are, and gives what a whole one gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_model
from torch import nn

import evtrain
from evtrain import ConfigError, split
from evtrain_plugins import FSDP, ClipNorm, Pretrained, Teacher
from tests.helpers import Net, assert_same, loader, mse, plain_loop, sgd
from tests.sharding.backends import each, under
from tests.sharding.test_forward_edits import constrained, halve
from tests.sharding.test_memory import LAYER, Memory, deep
from tests.sharding.test_uneven import GATHERING, build, generate, iterate, prompts

pytestmark = pytest.mark.cpu

two_ranks = pytest.mark.ranks(2)


def dpo(reference):
    def margin(model, batch):
        chosen, rejected = (
            model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))
            for ids in batch
        )
        return chosen - rejected

    def loss(model, batch):
        ours = margin(model, batch)
        with torch.no_grad():
            theirs = reference(margin, model, batch)
        return -F.logsigmoid(0.5 * (ours - theirs)).mean()

    return loss


def pairs():
    generator = torch.Generator().manual_seed(0)
    return [list(pair) for pair in torch.randint(32, (7, 2, 2, 5), generator=generator)]


def assert_dpo_as_a_plain_loop(backend, kind, losses, packs):
    trainer = under(backend, build(kind), losses[0], sgd, packs, weight="rows")
    trainer.fit(split(pairs()))
    expected = plain_loop(build(kind), pairs(), window=2, optimizer=sgd, loss=losses[1])
    assert_same(trainer, expected, 2e-6)
    return trainer


@two_ranks
@each(GATHERING, soak=["zero3"])
def test_dpo_with_a_sharded_reference(backend, tmp_path):
    sharded, whole = build("llama"), build("llama").to(evtrain.world().device)
    losses = [dpo(lambda margin, _, batch, r=r: margin(r, batch)) for r in (sharded, whole)]
    trainer = assert_dpo_as_a_plain_loop(backend, "llama", losses, [Teacher(sharded)])
    held = sum(p.piece.untyped_storage().nbytes() for p in sharded.parameters())
    assert held == sum(p.nbytes for p in whole.parameters()) / 2
    own = prompts("llama", 2)[trainer.world.rank]
    own["x"] = own["x"].to(trainer.device)
    assert generate(sharded, own).equal(generate(whole.eval(), own))
    if trainer.world.rank == 0:
        with pytest.raises(ConfigError, match="shard=False"):
            sharded.save_pretrained(tmp_path / "folder")
        with pytest.raises(ConfigError, match="shard=False"):
            torch.save(sharded.state_dict(), tmp_path / "file")


@two_ranks
@each(["fsdp", "zero3"], soak=["fsdp"])
def test_dpo_with_the_adapter_turned_off_as_the_reference(backend):
    def without_adapter(margin, model, batch):
        with model.disable_adapter():
            return margin(model, batch)

    assert_dpo_as_a_plain_loop(backend, "lora", [dpo(without_adapter)] * 2, [])


@two_ranks
@each(["ddp", "fsdp", "zero3"], soak=["zero3"])
def test_a_teacher_on_the_meta_device_is_loaded_block_by_block(backend, tmp_path):
    def loss(teacher):
        return lambda model, batch: model(batch[0]).mean() * teacher(torch.ones(384)).sum()

    if evtrain.world().rank == 0:
        save_model(deep(), tmp_path / "teacher.safetensors")
    evtrain.world().barrier()
    with FSDP().init_context():
        teacher = deep()
    packs = [Teacher(teacher, Pretrained(tmp_path / "teacher.safetensors"))]
    trainer = under(backend, loss=loss(teacher), packs=packs)
    with Memory() as memory:
        trainer.fit(loader(12))
    assert backend == "ddp" or 8 * LAYER < memory.peak < 11.2 * LAYER
    assert_same(trainer, plain_loop(Net(), loader(12), window=2, loss=loss(deep())))
    trainer.save(tmp_path / "run")
    assert sum(path.stat().st_size for path in (tmp_path / "run").rglob("*")) < LAYER


@two_ranks
@each(["fsdp", "zero3"], soak=["fsdp"])
def test_any_use_of_a_sharded_teacher(backend):
    def judged_by(teacher):
        def loss(model, batch):
            x = model.blocks[0](model.first(batch[0]))
            x = x + iterate(teacher.blocks[0], x.detach(), 2 * evtrain.world().rank)
            through = teacher(model.blocks[1](x)[:, :5])
            return (through * F.linear(x, teacher.head.weight)).mean()

        return loss

    def run(**options):
        teacher = Net(seed=5)
        trainer = under(backend, loss=judged_by(teacher), packs=[Teacher(teacher, **options)])
        trainer.fit(loader(12))
        teacher.load_state_dict(trainer.full_state_dict())
        teacher.head.weight.data[1:].mul_(2)
        for tensor in teacher.state_dict().values():
            tensor.mul_(0.9)
        trainer.fit(loader(12))
        return trainer, teacher

    (trainer, sharded), (expected, whole) = run(), run(shard=False)
    assert type(whole.head.weight) is nn.Parameter is not type(sharded.head.weight)
    assert_same(trainer, expected)
    assert_same({key: each.clone() for key, each in sharded.state_dict().items()}, whole)
    x = torch.ones(5, device=trainer.device)
    with pytest.raises(ConfigError, match="out of step"):
        sharded(x) if trainer.world.rank == 0 else trainer.world.barrier()


@two_ranks
@each(["fsdp"])
@pytest.mark.parametrize("way", ["data", "assigned"])
def test_a_sharded_teacher_keeps_what_its_forward_pass_changes(backend, way):
    def run(**options):
        teacher = constrained(lambda weight: halve(weight, way))
        packs = [Teacher(teacher, **options)]
        trainer = under(backend, loss=lambda m, b: mse(m, (b[0], teacher(b[0]))), packs=packs)
        trainer.on("post_step", lambda event: halve(teacher.head.weight, way))
        trainer.fit(loader(18))
        return {key: each.clone() for key, each in teacher.state_dict().items()}

    assert_same(run(), run(shard=False), 0)


def test_what_is_no_teacher_or_no_loader_is_refused():
    with pytest.raises(ConfigError, match=r"ClipNorm.* loads no weights"):
        Teacher(Net(), ClipNorm(1.0))
    with pytest.raises(ConfigError, match=r"Teacher\(module, Pretrained"):
        under("ddp", packs=[Teacher(copy.deepcopy(Net()).to("meta"))])
