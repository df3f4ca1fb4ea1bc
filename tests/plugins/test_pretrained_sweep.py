"""Pretrained beside `from_pretrained`, for every family of transformers that can be made small."""

import re

import pytest
import torch

from evtrain_plugins import FSDP, Pretrained
from tests.plugins.test_pretrained import assert_equal, loaded, scrambled, transformers, with_lora

pytestmark = [pytest.mark.cpu, pytest.mark.soak]

LIMITS = {
    r"^(hidden_size|d_model|n_embd|embed_dim|dim|hidden_dim|embedding_size|projection_dim)$": 64,
    r"(intermediate_size|ffn_dim|d_ff|ffn_hidden_size|_lora_rank|mlp_dim)": 32,
    r"^(num|n)_(\w+_)?(heads?|experts)$|_attention_heads$": 4,
    r"^(num_experts_per_tok|moe_topk|top_k|moe_k|n_group|topk_group)$": 1,
    r"^(num_hidden_layers|n_layers?|num_layers|depth|(num_)?(en|de)coder_layers)$": 4,
    r"^head_dim$": 16,
    r"vocab_size|^max_position_embeddings$|^n_positions$": 128,
    r"_token_id$": 1,
}
# from_pretrained initialises over a part of what it has loaded, so the saved model is compared.
OVERWRITTEN = {"ChineseCLIPModel", "ZayaForCausalLM"}


def shrunk(settings):
    small = {}
    depth = settings.get("num_hidden_layers")
    for key, value in settings.items():
        limit = next((n for pattern, n in LIMITS.items() if re.search(pattern, str(key))), None)
        if isinstance(value, dict):
            value = shrunk(value)
        elif type(value) is int and limit:
            value = min(value, limit)
        elif isinstance(value, list) and len(value) == depth and "layer" in key:
            value = value[:4]
        small[key] = value
    return small


def class_names():
    """For each family, a class with a head where there is one."""
    auto, names = transformers.models.auto.modeling_auto, {}
    tasks = ["", "FOR_IMAGE_CLASSIFICATION_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_"]
    for task in [*tasks, "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_"]:
        names |= getattr(auto, f"MODEL_{task}MAPPING_NAMES")
    return sorted({name if isinstance(name, str) else name[0] for name in names.values()})


@pytest.mark.parametrize("name", class_names())
@pytest.mark.filterwarnings("error:The model has no place")
def test_a_family_gets_the_tensors_of_from_pretrained(name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some name a backbone
    try:
        kind = getattr(transformers, name)
        config = kind.config_class.from_dict(shrunk(kind.config_class().to_dict()))
        with torch.device("meta"):
            size = sum(tensor.numel() for tensor in kind(config).state_dict().values())
        if size > 15e6:
            pytest.skip("too large")
        (original := scrambled(kind(config))).save_pretrained(tmp_path)
        expected, report = kind.from_pretrained(tmp_path, output_loading_info=True)
        config = kind.config_class.from_pretrained(tmp_path)
    except Exception as error:
        pytest.skip(f"transformers cannot build, save and load it at this size: {error!r:.80}")
    if any(report.values()):
        pytest.skip("from_pretrained does not load all that save_pretrained wrote")
    if name in OVERWRITTEN:
        expected.load_state_dict(original.state_dict())
    layers = [name for name, layer in expected.named_modules() if type(layer) is torch.nn.Linear]
    with FSDP().init_context():
        model = kind._from_config(config)
    assert_equal(loaded(model, Pretrained(tmp_path)), expected)
    try:
        expected = with_lora(expected, target_modules=layers[:-1])
    except (ValueError, NotImplementedError):
        pass  # peft does not take these layers, or this family
    else:
        with FSDP().init_context():
            model = with_lora(kind._from_config(config), target_modules=layers[:-1])
        assert_equal(loaded(model, Pretrained(tmp_path)), expected)
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
