"""Architectures from transformers and timm, built small. Each gives a model, a loss and batches.

Every one has a parameter of over 100,000 entries, which ZeRO-3 by default does not keep gathered.
"""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

VOCABULARY, WIDTH = 3203, 32
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": WIDTH}
TEXT = {**LAYERS, "vocab_size": VOCABULARY, "intermediate_size": 48, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 16}
WIDE = {**LAYERS, "intermediate_size": VOCABULARY}
SEQ2SEQ = {"d_model": WIDTH, "vocab_size": VOCABULARY, "decoder_start_token_id": 1}
BART = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}
WAVES = {**WIDE, "conv_dim": (8, 8), "conv_kernel": (8, 3), "conv_stride": (4, 2)}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "vocab_size": 9}


def tokens(generator, length=7):
    return torch.randint(3, VOCABULARY, (2, length), generator=generator)


def classes(generator):
    return torch.randint(2, (2,), generator=generator)


def next_tokens(generator):
    return {"input_ids": (ids := tokens(generator)), "labels": ids}


def other_tokens(generator, length=7):
    return {"input_ids": tokens(generator), "labels": tokens(generator, length)}


def text_classes(generator):
    return {"input_ids": tokens(generator), "labels": classes(generator)}


def images(generator):
    return {
        "pixel_values": torch.randn(2, 3, 32, 32, generator=generator),
        "labels": classes(generator),
    }


def waves(generator):
    return {"input_values": torch.randn(2, 200, generator=generator), "labels": classes(generator)}


def spectra(generator):
    return {
        "input_features": torch.randn(2, 8, 20, generator=generator),
        "labels": tokens(generator),
    }


CAUSAL, IMAGES = ("CausalLM", next_tokens), ("ImageClassification", images)
TRANSLATION = ("Seq2SeqLM", partial(other_tokens, length=5))
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
PATCHES = {"image_size": 32, "patch_size": 8}
TRANSFORMERS = {
    "gpt2": (*CAUSAL, {"n_layer": 2, "n_head": 2, "n_embd": WIDTH, "vocab_size": VOCABULARY}),
    "llama": (*CAUSAL, DECODER),
    "qwen3": (*CAUSAL, DECODER),
    "gemma2": (*CAUSAL, DECODER),
    "gpt_neox": (*CAUSAL, TEXT),
    "opt": (*CAUSAL, {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": WIDTH}),
    "mamba": (*CAUSAL, {"hidden_size": WIDTH, "num_hidden_layers": 2, "vocab_size": VOCABULARY}),
    "mixtral": (*CAUSAL, {**DECODER, "num_local_experts": 4}),
    "qwen3_moe": (*CAUSAL, {**DECODER, **EXPERTS, "num_experts": 4}),
    "bert": ("MaskedLM", other_tokens, TEXT),
    "albert": ("MaskedLM", other_tokens, {**TEXT, "embedding_size": WIDTH}),
    "deberta-v2": ("SequenceClassification", text_classes, {**TEXT, "pooler_hidden_size": WIDTH}),
    "t5": (*TRANSLATION, {**SEQ2SEQ, "num_layers": 2, "num_heads": 2, "d_kv": 16, "d_ff": 48}),
    "bart": (*TRANSLATION, {**SEQ2SEQ, **BART}),
    "vit": (*IMAGES, {**WIDE, **PATCHES}),
    "dinov2": (*IMAGES, {**LAYERS, **PATCHES, "mlp_ratio": 100}),
    "swin": (
        *IMAGES,
        {"image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
        | {"window_size": 4, "mlp_ratio": 100},
    ),
    "convnext": (*IMAGES, {"num_stages": 2, "hidden_sizes": [8, 160], "depths": [2, 2]}),
    "wav2vec2": ("AudioClassification", waves, WAVES),
    "whisper": (
        "SpeechSeq2Seq",
        spectra,
        {**SEQ2SEQ, **BART, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0},
    ),
}
TIMM = {
    "resnet10t": {"channels": (8, 8, 16, 112)},
    "test_efficientnet": {},
    "test_vit": {"img_size": 32, "depth": 2, "mlp_ratio": 25},
    "test_nfnet": {},
    "convnext_zepto_rms": {},
}
NAMES = [*TRANSFORMERS, *(f"timm/{name}" for name in TIMM)]
_RANDOM = re.compile(r"drop(out)?(_prob|_rate|_path_rate)?$|mask_\w+_prob")


def architecture(name):
    """A function that builds the model, its loss, and a function that draws a batch."""
    if name.startswith("timm/"):
        return _from_timm(name.removeprefix("timm/"))
    transformers = pytest.importorskip("transformers")
    task, draw, settings = TRANSFORMERS[name]

    def build():
        config = transformers.AutoConfig.for_model(name, **settings)
        # The ranks draw other random numbers than one process would.
        for key, value in config.to_dict().items():
            if _RANDOM.search(key) and isinstance(value, float):
                setattr(config, key, 0.0)
        return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()

    return build, lambda model, batch: model(**batch).loss, draw


def _from_timm(name):
    timm, size = pytest.importorskip("timm"), TIMM[name].get("img_size", 64)

    def draw(generator):
        return torch.randn(4, 3, size, size, generator=generator), classes(generator).repeat(2)

    build = partial(timm.create_model, name, **TIMM[name])
    return build, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), draw
