"""Tiny models of real families, and what the tests of export do with them."""

import json

import peft
import torch
import transformers as tf
from safetensors.torch import load_file

import evtrain
from evtrain.cli import main
from tests.sharding.backends import under

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT = {**SIZES, "num_attention_heads": 2, "vocab_size": 37}
DECODER = {**TEXT, "num_key_value_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def text():
    ids = torch.randint(3, 36, (2, 6))
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}


def speech():
    return {"input_features": torch.randn(2, 4, 12), "labels": torch.randint(3, 36, (2, 4))}


def sound():
    return {"input_values": torch.randn(2, 64), "labels": torch.tensor([0, 1])}


# By name: the class, its config, a batch, and the modules that LoRA adapts.
FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}, text, "all-linear"),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 37, **TOKENS},
        text,
        ["c_attn", "c_proj"],
    ),
    "neox": ("GPTNeoXForCausalLM", TEXT, text, ["query_key_value"]),
    "bert": ("BertForMaskedLM", TEXT, text, ["query", "value"]),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 37}
        | {"decoder_start_token_id": 0},
        text,
        ["q", "v"],
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 3}, text, ["q_proj", "w2"]),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        text,
        ["q_proj", "v_proj"],
    ),
    "vit": (
        "ViTForImageClassification",
        SIZES
        | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        | {"problem_type": "single_label_classification"},
        images,
        ["q_proj", "projection"],
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {"d_model": 16, "vocab_size": 37, "num_mel_bins": 4, "max_source_positions": 6, **TOKENS}
        | {f"{side}_layers": 2 for side in ("encoder", "decoder")}
        | {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
        | {f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")}
        | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
        speech,
        ["q_proj", "v_proj"],
    ),
    "wav2vec2": (
        "Wav2Vec2ForSequenceClassification",
        TEXT
        | {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2), "layerdrop": 0.0}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0},
        sound,
        ["q_proj", "v_proj"],
    ),
}


def on_disk(family, folder):
    """Saves a model of the family, as if it had been downloaded, and returns its class."""
    name, config, *_ = FAMILIES[family]
    kind = getattr(tf, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**config))
    if model.can_generate():
        model.generation_config.num_beams = 3
    if evtrain.world().rank == 0:
        model.save_pretrained(folder)
    evtrain.world().barrier()
    return kind


def lora(family, **options):
    return peft.LoraConfig(**{"r": 2, "target_modules": FAMILIES[family][3]} | options)


def trained(backend, model, family="llama", **options):
    def optimizer(model):
        return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.03)

    trainer = under(backend, model, lambda m, batch: m(**batch).loss, optimizer, **options)
    torch.manual_seed(1)
    trainer.fit(evtrain.split([FAMILIES[family][2]() for _ in range(2 * trainer.world.size)]))
    return trainer


def holding(model, trainer):
    """The plain model, with the trainer's weights."""
    model.load_state_dict(trainer.full_state_dict())
    return model.eval()


def export_both_ways(trainer, folder, merge=False):
    """Returns the folder that `trainer.export` wrote, having found that the command's is equal."""
    ours, theirs = (folder / f"{name}-{merge}" for name in ("trainer", "command"))
    trainer.export(ours, merge=merge)
    if not (folder / "saved").exists():
        trainer.save(folder / "saved")
    if trainer.world.rank == 0:
        flags = ["--merge"] * merge
        assert main(["checkpoint", "export", str(folder / "saved"), str(theirs), *flags]) == 0
        assert_same_files(theirs, ours)
    trainer.world.barrier()
    return ours


def contents(folder):
    def read(path):
        if path.suffix == ".safetensors":
            return load_file(path)
        if path.name == "adapter_config.json":  # peft writes sets in any order
            values = json.loads(path.read_text()).items()
            return {k: sorted(v) if isinstance(v, list) else v for k, v in values}
        return path.read_text()

    return {str(p.relative_to(folder)): read(p) for p in folder.rglob("*") if p.is_file()}


def assert_same_files(actual, expected):
    actual, expected = contents(actual), contents(expected)
    assert actual.keys() == expected.keys()
    for name, content in expected.items():
        if name.endswith(".safetensors"):
            torch.testing.assert_close(actual[name], content, atol=0, rtol=0)
        else:
            assert actual[name] == content, name


def reloaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_logits(actual, expected, family="llama"):
    batch = FAMILIES[family][2]()
    torch.testing.assert_close(actual.eval()(**batch).logits, expected.eval()(**batch).logits)
