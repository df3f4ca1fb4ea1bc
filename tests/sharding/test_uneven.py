"""Without gradients, each rank may call a sharded model in its own way, as `generate` does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import evtrain
from evtrain import ConfigError, split
from evtrain_plugins import FSDP, ActivationCheckpointing
from tests.helpers import Block, Net, assert_same, loader, mse, quiet, sgd
from tests.sharding.backends import each, under
from tests.sharding.divided import from_transformers

pytestmark = pytest.mark.ranks(2)
GATHERING = ["fsdp", "zero3", "fairscale-fsdp"]


def rank():
    return evtrain.world().rank


def iterate(model, x, times):
    with torch.no_grad():
        for _ in range(times):
            x = x + model(x).mean()
    return x


def rollout_on_one_rank(model, batch):
    return mse(model, (iterate(model, batch[0], 2 * rank()), batch[1]))


def rollout_in_inference_mode(model, batch):
    with torch.inference_mode():
        x = iterate(model, batch[0], 2 * rank())
    return mse(model, (x.clone(), batch[1]))


def rollout_last(model, batch):
    return mse(model, batch) * iterate(model, batch[0], 2 * rank()).mean()


def rollout_between(model, batch):
    return mse(model, batch) + rollout_on_one_rank(model, batch)


def rollout_then_collective(model, batch):
    x = iterate(model, batch[0], 2 * rank())
    return mse(model, (x - evtrain.world().reduce(x.mean()), batch[1]))


def own_block(model, batch):
    with torch.no_grad():
        scale = model.blocks[rank()](model.first(batch[0])).mean() + model.head.weight[rank()].sum()
    return mse(model, batch) * scale


LOSSES = {
    rollout_in_inference_mode: "fsdp",
    rollout_on_one_rank: "zero3",
    rollout_last: "fairscale-fsdp",
    rollout_between: "fsdp",
    rollout_then_collective: "fairscale-fsdp",
    own_block: "zero3",
}


def assert_trains_as_ddp(sharded, loss):
    whole = under("ddp", loss=loss, optimizer=sgd)
    for trainer in (sharded, whole):
        trainer.fit(loader(27), loader(9), val_every=3)  # each ends with a filler
    assert_same(sharded, whole)
    assert sharded.evaluate(loader(9)) == pytest.approx(whole.evaluate(loader(9)), abs=1e-6)


def quick_and_soak(quick):
    """Each case under its one backend, and under the others with the long tests."""
    return [
        pytest.param(backend, case, marks=[] if quick[case] == backend else [pytest.mark.soak])
        for backend in GATHERING
        for case in quick
    ]


def require_library(backend):
    pytest.importorskip({"zero3": "deepspeed", "fsdp": "torch"}.get(backend, "fairscale"))


@pytest.mark.parametrize(("backend", "loss"), quick_and_soak(LOSSES))
def test_a_loop_of_another_length_on_each_rank(backend, loss):
    require_library(backend)
    assert_trains_as_ddp(under(backend, loss=loss, optimizer=sgd), loss)


@each([*GATHERING, "fsdp-offload", "zero3-offload"], soak=["fsdp", "zero3-offload"])
def test_with_recomputation_and_offloading(backend):
    packs = [ActivationCheckpointing()]
    assert_trains_as_ddp(under(backend, None, rollout_between, sgd, packs), rollout_between)


def test_with_blocks_inside_blocks():
    model = Net()
    trainer = quiet(model, own_block, sgd(model), packs=[FSDP([Block, nn.Linear])])

    def route(model, batch):
        return iterate(model.blocks[rank()], model.first(batch[0]), 1 + rank()).mean()

    assert trainer.evaluate(loader(6), route) == under("ddp").evaluate(loader(6), route)


@each(GATHERING)
def test_a_pass_with_gradients_on_one_rank_only_is_refused(backend):
    def loss(model, batch):
        return sum(mse(model, batch) for _ in range(1 + rank()))

    with pytest.raises(ConfigError, match="rank 1 is calling the model with gradients"):
        under(backend, loss=loss).fit(loader(6))


def build(kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    tokens = {"vocab_size": 32, "pad_token_id": 0, "eos_token_id": None, "bos_token_id": 1}
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(
            dropout_rate=0.0, decoder_start_token_id=0, **sizes, **tokens
        )
        return transformers.T5ForConditionalGeneration(config)
    if kind == "whisper":
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{side}_{k}": v for k, v in sizes.items() for side in ("encoder", "decoder")}
        sizes |= {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 4}
        tokens |= {"eos_token_id": 2, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
        config = transformers.WhisperConfig(**sizes, **tokens)
        return transformers.WhisperForConditionalGeneration(config)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes, **tokens)
    model = transformers.LlamaForCausalLM(config)
    if kind == "llama":
        return model
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    return peft.get_peft_model(model, adapter)


def prompts(kind, count):
    generator = torch.Generator().manual_seed(0)
    if kind == "whisper":
        inputs = torch.randn(count, 1, 4, 8, generator=generator)
    else:
        inputs = torch.randint(3, 32, (count, 1, 3), generator=generator)
    return [{"x": x, "length": 2 + 3 * (index % 2)} for index, x in enumerate(inputs)]


def generate(model, batch, **options):
    torch.manual_seed(batch["length"])
    name = "input_features" if batch["x"].is_floating_point() else "input_ids"
    return model.generate(**{name: batch["x"]}, max_new_tokens=batch["length"], **options)


QUICK = {"llama": "fairscale-fsdp", "t5": "zero3", "whisper": "fsdp", "lora": None}


@pytest.mark.parametrize(("backend", "kind"), quick_and_soak(QUICK))
def test_generate_in_predict_and_in_the_loss(backend, kind):
    require_library(backend)

    def loss(model, batch):
        ids = generate(model, batch).clone()
        if kind in ("llama", "lora"):
            return model(ids, labels=ids).loss
        return model(batch["x"], labels=ids).loss

    def in_three_ways(model, batch):
        ways = [{}, {"num_beams": 2}, {"do_sample": True, "temperature": 0.7}]
        # The ranks also call generate a different number of times.
        return [generate(model, batch, **way).tolist() for way in ways[: batch["length"]]]

    sharded, whole = (under(b, build(kind), loss, sgd, weight="rows") for b in (backend, "ddp"))
    data = split(prompts(kind, 3))
    for trainer in (sharded, whole):
        trainer.fit(data, data)
    assert_same(sharded, whole, 2e-6)
    assert sharded.predict(data, in_three_ways) == whole.predict(data, in_three_ways)


@each(GATHERING, soak=["fairscale-fsdp"])
def test_generate_outside_the_trainer_and_before_a_collective_of_torch(backend):
    def total_length(model, batch):
        length = torch.tensor(generate(model, batch).numel(), device=batch["x"].device)
        dist.all_reduce(length)
        return length

    trainer, data = under(backend, model := build("llama")), prompts("llama", 2)
    plain = copy.deepcopy(model).to(trainer.device)
    assert trainer.predict(split(data), total_length) == [13, 13]
    own = data[rank()] | {"x": data[rank()]["x"].to(trainer.device)}
    assert generate(model, own).equal(generate(plain, own))
    with pytest.raises(ConfigError, match=r"out of step: rank 0 is in generate\(\)"):
        generate(model, own) if rank() == 0 else trainer.world.barrier()


@each(["zero3"])
def test_an_evaluation_reads_a_listed_parameter_that_was_fetched_ahead(backend):
    """peft keeps trainable tokens in a ParameterDict, which no hook gathers."""
    peft = pytest.importorskip("peft")

    def build():
        config = peft.LoraConfig(r=2, trainable_token_indices=[3, 4, 5])
        return peft.get_peft_model(from_transformers("llama"), config)

    def loss(model, ids):
        return model(ids, labels=ids).loss

    data = [torch.arange(8).view(2, 4)] * 8
    (trainer := under(backend, build(), loss)).fit(split(data))
    (plain := build().eval()).load_state_dict(trainer.full_state_dict())
    assert trainer.evaluate(split(data))["loss"] == pytest.approx(loss(plain, data[0]).item())
