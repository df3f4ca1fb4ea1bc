"""Samples that are packed in one row are kept apart, or the model is refused."""

import peft
import pytest
import torch
import transformers as tf

import evtrain
from evtrain import ConfigError
from evtrain_plugins import Compile
from tests.helpers import assert_same, weights
from tests.sharding.backends import under

pytestmark = pytest.mark.cpu

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2}
HEADS = {**SIZES, "num_attention_heads": 2}
MIXING = {
    "bloom": lambda: tf.BloomForCausalLM(tf.BloomConfig(**HEADS)),
    "mamba": lambda: tf.MambaForCausalLM(tf.MambaConfig(**SIZES)),
    "lfm2": lambda: tf.Lfm2ForCausalLM(
        tf.Lfm2Config(**HEADS, num_key_value_heads=2, intermediate_size=16, full_attn_idxs=[1])
    ),
    "bloom with lora": lambda: peft.get_peft_model(
        MIXING["bloom"](), peft.LoraConfig(task_type="CAUSAL_LM")
    ),
}
ROWS = [{"input_ids": [3, 4, 5]}, {"input_ids": [6, 7, 8, 9]}]
pack = tf.DataCollatorWithFlattening()


def loss(model, batch):
    return model(**batch).loss


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)


def falcon():
    """It keeps samples apart, though its attention is not transformers' common one."""
    torch.manual_seed(0)
    return tf.FalconForCausalLM(tf.FalconConfig(**HEADS))


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_packed_samples_is_refused(name):
    trainer = under("ddp", MIXING[name](), loss, sgd, weight="tokens")
    trainer.train_step([pack(ROWS[:1])])
    before = weights(trainer.model)
    with pytest.raises(ConfigError, match="lets each of them see the others"):
        trainer.train_step([pack(ROWS)])
    assert_same(trainer, before, tolerance=0)
    trainer.train_step([pack(ROWS) | {"attention_mask": torch.ones(1, 7, dtype=torch.long)}])
    assert trainer.state.updates == 2


def test_a_cache_that_is_asked_for_does_not_join_them():
    model = under("ddp", falcon(), loss, sgd).layout.model
    assert loss(model, pack(ROWS) | {"use_cache": True}) == loss(model, pack(ROWS))
    assert model(**pack(ROWS[:1]), use_cache=True).past_key_values is not None
    with pytest.raises(ConfigError, match="lets each of them see the others"):
        under("ddp", MIXING["bloom"](), loss, sgd).train_step([pack(ROWS) | {"use_cache": True}])


def test_a_head_without_an_output_for_each_token_does_not_hide_the_mixing():
    config = tf.MegatronBertConfig(**HEADS, intermediate_size=16)
    trainer = under("ddp", tf.MegatronBertForSequenceClassification(config), loss, sgd)
    with pytest.raises(ConfigError, match="this MegatronBertModel lets"):
        trainer.train_step([pack(ROWS) | {"labels": torch.tensor([1])}])


@pytest.mark.parametrize(
    ("world_size", "backend", "compiled"),
    [
        (1, "ddp", False),
        (2, "fsdp", False),
        (2, "zero3", False),
        pytest.param(2, "fairscale-fsdp", False, marks=pytest.mark.soak),
        pytest.param(1, "ddp", True, marks=pytest.mark.soak),
        pytest.param(2, "fsdp", True, marks=pytest.mark.soak),
    ],
)
def test_a_model_that_passes_its_trial_trains_as_on_separate_samples(backend, compiled):
    packs = [Compile(backend="aot_eager")] * compiled
    trainer = under(backend, falcon(), loss, sgd, packs=packs, window=2)
    trainer.fit(evtrain.split([pack(ROWS[:1]), pack(ROWS)] * 2))
    expected = under("ddp", falcon(), loss, sgd, accumulate=3)
    apart = [torch.tensor([row["input_ids"]]) for row in (ROWS[0], *ROWS)]
    expected.fit(evtrain.per_rank([{"input_ids": ids, "labels": ids} for ids in apart] * 2))
    assert_same(trainer, expected)
