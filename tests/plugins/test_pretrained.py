"""Pretrained gives the tensors that `from_pretrained` gives, or says why it cannot."""

import copy

import pytest
import torch

import evtrain
from evtrain_plugins import FSDP, Pretrained
from tests.helpers import quiet
from tests.sharding.backends import each, pack

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SMALL | {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 1}
IMAGE = SMALL | {"image_size": 8, "patch_size": 4}
TWO_STACKS = {"vocab_size": 40, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1} | {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
FAMILIES = {
    "LlamaForCausalLM": GROUPED | {"tie_word_embeddings": True},
    "GPT2LMHeadModel": TEXT,
    "GPTNeoXForCausalLM": TEXT,
    "Gemma2ForCausalLM": GROUPED | {"head_dim": 8},
    # Over ten, so that their order as numbers differs from their order as text.
    "MixtralForCausalLM": GROUPED | {"num_local_experts": 12},
    "Qwen3MoeForCausalLM": GROUPED
    | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8},
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24}
    | {"num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "WhisperForConditionalGeneration": TWO_STACKS
    | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 9, "eos_token_id": 2}
    | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    "Wav2Vec2ForCTC": TEXT
    | {"conv_dim": [8, 8], "conv_stride": [2, 2], "conv_kernel": [3, 3]}
    | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    "ViTForImageClassification": IMAGE,
    "ResNetForImageClassification": {
        "embedding_size": 4,
        "hidden_sizes": [8, 16],
        "depths": [2, 2],
    },
    "LlavaForConditionalGeneration": {
        "text_config": GROUPED | {"model_type": "llama"},
        "vision_config": IMAGE | {"model_type": "clip_vision_model"},
    },
}
families = pytest.mark.parametrize("family", FAMILIES)


def scrambled(model):
    """No stored value is one that an initialiser would give."""
    torch.manual_seed(3)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 10)
    return model


def saved(folder, family="LlamaForCausalLM", changes=None, **options):
    kind = getattr(transformers, family)
    model = scrambled(kind(kind.config_class(**copy.deepcopy(FAMILIES[family]) | (changes or {}))))
    if evtrain.world().rank == 0:
        model.save_pretrained(folder, **options)
    evtrain.world().barrier()
    return kind


def with_lora(model, **options):
    targets = ["convolution"] if "ResNet" in type(model).__name__ else "all-linear"
    if "Mixtral" in type(model).__name__ or "Moe" in type(model).__name__:
        targets = ["q_proj", "v_proj"]
    options = {
        "r": 2,
        "target_modules": targets,
        "fan_in_fan_out": "GPT2" in type(model).__name__,
    } | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def empty(kind, folder, change=lambda model: model, context=None, **changes):
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    with context or torch.device("meta"):
        return change(kind._from_config(config))


def loaded(model, *packs):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return quiet(model, optimizer=torch.optim.SGD(trained, 0.1), packs=packs)


def everything(trainer_or_model):
    """With the buffers that no file holds."""
    model = getattr(trainer_or_model, "full_state_dict", None) and trainer_or_model.model
    state = trainer_or_model.full_state_dict() if model else trainer_or_model.state_dict()
    buffers = (model or trainer_or_model).named_buffers(remove_duplicate=False)
    return {name: buffer.cpu() for name, buffer in buffers} | state


def assert_equal(actual, expected, random=("lora_A", "lora_embedding_B")):
    """But for what is drawn at random."""
    actual, expected = everything(actual), everything(expected)
    assert actual.keys() == expected.keys()
    for name in list(expected):
        if any(part in name for part in random):
            assert actual.pop(name).std() > 0
            del expected[name]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@families
@pytest.mark.filterwarnings("error:The model has no place")
def test_a_family_gets_the_tensors_of_from_pretrained(family, tmp_path):
    kind = saved(tmp_path, family, max_shard_size="8KB")
    assert_equal(
        loaded(empty(kind, tmp_path), Pretrained(tmp_path)), kind.from_pretrained(tmp_path)
    )
    model = empty(kind, tmp_path, with_lora)
    assert_equal(loaded(model, Pretrained(tmp_path)), with_lora(kind.from_pretrained(tmp_path)))


@pytest.mark.ranks(2)
@each(["fsdp", "zero3"])
def test_every_family_loads_into_shards(backend, tmp_path):
    for family in FAMILIES:
        kind = saved(folder := tmp_path / family, family)
        for change in (lambda model: model, with_lora):
            model = empty(kind, folder, change, FSDP().init_context())
            trainer = loaded(model, pack(backend), Pretrained(folder))
            assert_equal(trainer, change(kind.from_pretrained(folder)))


@pytest.mark.ranks(2)
@each(["zero3"])
def test_a_model_that_zero3_sharded_as_it_was_built_is_loaded(backend, tmp_path):
    kind, sharding = saved(tmp_path, "MixtralForCausalLM"), pack(backend)
    model = empty(kind, tmp_path, with_lora, sharding.init_context())
    assert all(parameter.numel() == 0 for parameter in model.parameters())
    trainer = loaded(model, sharding, Pretrained(tmp_path))
    assert_equal(trainer, with_lora(kind.from_pretrained(tmp_path)))


@pytest.mark.hub
def test_a_hub_name_loads_under_lora():
    name, kind = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.LlamaForCausalLM
    model, expected = empty(kind, name, with_lora), with_lora(kind.from_pretrained(name))
    assert_equal(loaded(model, Pretrained(name)), expected)
    assert model.generation_config == expected.generation_config
