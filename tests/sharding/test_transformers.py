"""Small models of the architectures that people train."""

import pytest
import torch

from evtrain import split
from evtrain_plugins import FSDP, ActivationCheckpointing, DeepSpeed
from tests.helpers import assert_same, quiet, weights
from tests.sharding.backends import each, under

pytestmark = pytest.mark.cpu

transformers = pytest.importorskip("transformers")
KINDS = pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])


def build(kind):
    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        config = transformers.T5Config(
            vocab_size=64, dropout_rate=0.0, decoder_start_token_id=0, **sizes
        )
        return transformers.T5ForConditionalGeneration(config)
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind == "llama":
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(intermediate_size=64, **sizes)
        )
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=64, **sizes, **rates))


def loss(model, batch):
    return model(**batch)


def padded(count):
    generator, batches = torch.Generator().manual_seed(0), []
    for index in range(count):
        ids = torch.randint(1, 64, (2, 6), generator=generator)
        mask = torch.arange(6) < torch.tensor([[6], [2 + index]])
        batches.append(
            {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
        )
    return batches


@pytest.mark.ranks(2)
@each(["fsdp", "zero3"], soak=["fsdp"])
@KINDS
def test_padded_batches_with_activation_checkpointing(backend, kind):
    sharded = under(backend, build(kind), loss, packs=[ActivationCheckpointing()])
    plain = quiet(build(kind), loss)
    for trainer in (sharded, plain):
        trainer.fit(split(padded(4)))
    assert_same(sharded, plain)


def assert_initialised_alike(trainer, kind):
    expected = weights(build(kind))
    for name, weight in weights(trainer).items():
        if weight.numel() > 1000:
            assert weight.std().item() == pytest.approx(expected[name].std().item(), rel=0.15), name


@pytest.mark.ranks(2)
@KINDS
def test_a_meta_model_is_initialised_as_its_constructor_would(kind):
    with torch.device("meta"):
        model = build(kind)
    assert_initialised_alike(under("fsdp", model, loss), kind)


@pytest.mark.ranks(2)
@each(["zero3"])
@KINDS
def test_so_is_one_built_inside_zero_init(backend, kind):
    with (sharding := DeepSpeed(3)).init_context():
        model = build(kind)
    assert_initialised_alike(quiet(model, loss, packs=[sharding]), kind)


@pytest.mark.ranks(2)
@each(["fsdp", "zero3"])
def test_a_head_with_a_tied_bias_can_be_built_in_the_init_context(backend):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    with (sharding := FSDP() if backend == "fsdp" else DeepSpeed(3)).init_context():
        model = transformers.BertForMaskedLM(config)
    trainer = quiet(model, loss, packs=[sharding])
    assert not weights(trainer)["cls.predictions.decoder.bias"].any()
    trainer.fit(split(padded(2)))
    assert trainer.state.updates == 1
