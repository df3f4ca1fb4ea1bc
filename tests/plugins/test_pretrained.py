"""Pretrained gives the tensors that `from_pretrained` gives, or says why it cannot."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evtrain
from evtrain import ConfigError
from evtrain_plugins import FSDP, Pretrained
from evtrain_plugins.pretrained import files
from tests.helpers import assert_same, plain_loop, quiet
from tests.sharding.backends import each, pack

pytestmark = pytest.mark.cpu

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


# The others take as long, and wait for the soak.
SHARDED = ["LlamaForCausalLM", "MixtralForCausalLM"]


@pytest.mark.ranks(2)
@each(["fsdp", "zero3"])
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in SHARDED else pytest.mark.soak) for f in FAMILIES]
)
def test_a_family_loads_into_shards(family, backend, tmp_path):
    kind = saved(tmp_path, family)
    for change in (lambda model: model, with_lora):
        model = empty(kind, tmp_path, change, FSDP().init_context())
        trainer = loaded(model, pack(backend), Pretrained(tmp_path))
        assert_equal(trainer, change(kind.from_pretrained(tmp_path)))


@pytest.mark.ranks(2)
@each(["fsdp", "zero3"])
def test_training_from_there_is_the_plain_loop(backend, tmp_path):
    def loss(model, batch):
        return model(batch[0], labels=batch[0]).loss

    def optimizer(model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)

    kind, adapt = saved(tmp_path), partial(with_lora, modules_to_save=["norm"])
    model, expected = empty(kind, tmp_path, adapt), adapt(kind.from_pretrained(tmp_path))
    trainer = quiet(model, loss, optimizer(model), packs=[pack(backend), Pretrained(tmp_path)])
    drawn = {key: value for key, value in trainer.full_state_dict().items() if "lora_A" in key}
    expected.load_state_dict(drawn, strict=False)
    tokens = torch.randint(40, (8, 6), generator=torch.Generator().manual_seed(0))
    trainer.fit(data := DataLoader(TensorDataset(tokens), 2))
    assert_same(trainer, plain_loop(expected, data, window=2, optimizer=optimizer, loss=loss))


@pytest.mark.ranks(2)
@each(["zero3"])
def test_a_model_that_zero3_sharded_as_it_was_built_is_loaded(backend, tmp_path):
    kind, sharding = saved(tmp_path, "MixtralForCausalLM"), pack(backend)
    model = empty(kind, tmp_path, with_lora, sharding.init_context())
    assert all(parameter.numel() == 0 for parameter in model.parameters())
    trainer = loaded(model, sharding, Pretrained(tmp_path))
    assert_equal(trainer, with_lora(kind.from_pretrained(tmp_path)))


@pytest.mark.hub
@pytest.mark.soak  # docs/fine-tuning.md loads the same model, in test_docs.py
def test_a_hub_name_loads_under_lora():
    name, kind = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.LlamaForCausalLM
    model, expected = empty(kind, name, with_lora), with_lora(kind.from_pretrained(name))
    assert_equal(loaded(model, Pretrained(name)), expected)
    assert model.generation_config == expected.generation_config


@pytest.mark.hub
@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "family", "fresh"),
    [
        ("google/flan-t5-small", "T5ForConditionalGeneration", ()),  # tied, but stored apart
        ("google-bert/bert-base-uncased", "BertModel", ()),  # gamma and beta, and a head
        ("distilbert/distilgpt2", "GPT2LMHeadModel", ()),  # stored masks
        ("openai/whisper-tiny", "WhisperForConditionalGeneration", ()),
        ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", ["wav2vec2.masked_spec_embed"]),
        ("google/vit-base-patch16-224", "ViTForImageClassification", ()),
    ],
)
def test_files_that_older_versions_wrote_load_from_the_hub(name, family, fresh):
    kind = getattr(transformers, family)
    model, expected = empty(kind, name), kind.from_pretrained(name)
    assert_equal(loaded(model, Pretrained(name, fresh=fresh)), expected, random=fresh)
    assert getattr(model, "generation_config", 0) == getattr(expected, "generation_config", 0)


@pytest.mark.hub
def test_a_timm_model_loads_by_its_hub_name():
    timm = pytest.importorskip("timm")
    with FSDP().init_context():
        model = timm.create_model("resnet18")
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert_equal(loaded(model, Pretrained("timm/resnet18.a1_in1k")), expected)


@pytest.mark.parametrize("name", ["maxvit_pico_rw_256", "swinv2_tiny_window8_256"])
def test_a_timm_model_computes_the_buffers_that_are_not_stored(name, tmp_path):
    timm = pytest.importorskip("timm")
    save_file((expected := timm.create_model(name)).state_dict(), tmp_path / "model.safetensors")
    with FSDP().init_context():
        model = timm.create_model(name)
    assert_equal(loaded(model, Pretrained(tmp_path)), expected)


def rewrite(folder, change):
    state = load_file(folder / "model.safetensors")
    save_file({key: value.clone() for key, value in change(state).items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def test_a_subfolder_a_variant_and_the_home_folder_are_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    kind = saved(folder := tmp_path / "model" / "text", variant="ema", max_shard_size="8KB")
    save_file({"other": torch.ones(1)}, folder / "model.safetensors")
    trainer = loaded(empty(kind, folder), Pretrained("~/model", subfolder="text", variant="ema"))
    assert_equal(trainer, kind.from_pretrained(folder, variant="ema"))


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_bin_file_with_legacy_names_loads(is_archive, tmp_path):
    expected = (kind := saved(tmp_path, "BertForMaskedLM")).from_pretrained(tmp_path)
    state = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in expected.state_dict().items()
    }
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_archive)
    (tmp_path / "model.safetensors").unlink()
    if not is_archive and torch.__version__ >= "2.16":  # which cannot read that safely
        with pytest.raises(ConfigError, match="not in the zipfile format"):
            loaded(empty(kind, tmp_path), Pretrained(tmp_path))
        return
    assert_equal(loaded(empty(kind, tmp_path), Pretrained(tmp_path)), expected)


def test_the_base_models_prefix_is_added_or_dropped(tmp_path):
    kind = saved(tmp_path / "head", "BertForMaskedLM")
    base = empty(transformers.BertModel, tmp_path / "head")
    with pytest.warns(UserWarning, match=r"no place for cls\.predictions"):
        trainer = loaded(base, Pretrained(tmp_path / "head", fresh="pooler"))
    key = "encoder.layer.1.output.dense.weight"
    expected = kind.from_pretrained(tmp_path / "head").bert.state_dict()[key]
    assert torch.equal(trainer.full_state_dict()[key], expected)
    base.save_pretrained(tmp_path / "base")
    model = empty(transformers.BertForSequenceClassification, tmp_path / "base")
    with pytest.raises(ConfigError, match=r"fresh=\['classifier'\]"):
        loaded(model, Pretrained(tmp_path / "base"))
    state = loaded(model, Pretrained(tmp_path / "base", fresh="classifier")).full_state_dict()
    assert torch.equal(state[f"bert.{key}"], expected)
    assert 0.01 < state["classifier.weight"].std() < 0.04


def test_tied_weights_that_are_stored_apart_are_untied_and_both_trained(tmp_path):
    kind = saved(tmp_path)
    rewrite(tmp_path, lambda state: state | {"lm_head.weight": torch.randn(40, 16)})
    trainer = loaded(model := empty(kind, tmp_path), Pretrained(tmp_path))
    assert_equal(trainer, expected := kind.from_pretrained(tmp_path))
    assert set(trainer.optimizers[0].param_groups[0]["params"]) == set(model.parameters())
    model.save_pretrained(tmp_path / "again")
    assert_equal(kind.from_pretrained(tmp_path / "again"), expected)


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_new_tokens_start_at_the_mean_of_the_old(family, tmp_path):
    model = empty(kind := saved(tmp_path, family), tmp_path, vocab_size=43)
    with pytest.raises(ConfigError, match="new_tokens=True"):
        loaded(model, Pretrained(tmp_path))
    expected = {
        key: torch.cat([old, *[old.mean(0, keepdim=True)] * 3]) if len(old) == 40 else old
        for key, old in kind.from_pretrained(tmp_path).state_dict().items()
    }
    assert_same(loaded(model, Pretrained(tmp_path, new_tokens=True)), expected, tolerance=0)


def test_what_from_pretrained_keeps_in_float32_is_kept(tmp_path):
    kind = saved(tmp_path, "T5ForConditionalGeneration")
    trainer = loaded(model := empty(kind, tmp_path, dtype=torch.float16), Pretrained(tmp_path))
    assert_equal(trainer, kind.from_pretrained(tmp_path, dtype=torch.float16))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.float32}


def test_the_generation_config_is_loaded_under_the_users_changes(tmp_path):
    kind = saved(tmp_path)
    transformers.GenerationConfig(num_beams=3, max_new_tokens=5).save_pretrained(tmp_path)
    model = empty(kind, tmp_path, with_lora)
    model.generation_config.max_new_tokens = 7
    loaded(model, Pretrained(tmp_path))
    assert (model.generation_config.num_beams, model.generation_config.max_new_tokens) == (3, 7)


ADAPTERS = {
    "dora": {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]},
    "copies": {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
    "tied copies": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [3, 5]},
    "experts": {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
}


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_starts_as_it_does_on_a_loaded_model(adapter, device, tmp_path):
    kind = saved(tmp_path, "MixtralForCausalLM" if adapter == "experts" else "LlamaForCausalLM")
    adapt = partial(with_lora, **ADAPTERS[adapter])
    trainer = loaded(empty(kind, tmp_path, adapt, torch.device(device)), Pretrained(tmp_path))
    assert_equal(trainer, adapt(kind.from_pretrained(tmp_path)))


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods_of_peft_load(config, tmp_path):
    kind, adapt = saved(tmp_path), partial(peft.get_peft_model, peft_config=config)
    trainer = loaded(empty(kind, tmp_path, adapt, FSDP().init_context()), Pretrained(tmp_path))
    assert_equal(trainer, adapt(kind.from_pretrained(tmp_path)), random=["prompt_encoder"])


def test_a_new_heads_copy_is_initialised_and_the_adapters_have_no_effect(tmp_path):
    class Sweeping(transformers.LlamaForSequenceClassification):
        def _init_weights(self, module):
            for layer in module.modules():
                super()._init_weights(layer)

    saved(tmp_path)
    model = empty(Sweeping, tmp_path, partial(with_lora, task_type="SEQ_CLS", use_dora=True))
    trainer = loaded(model, Pretrained(tmp_path, fresh=["score", "model.layers.0.mlp.up_proj"]))
    state, tokens = trainer.full_state_dict(), torch.arange(1, 9)[None]
    assert 0.01 < state["base_model.model.score.modules_to_save.default.weight"].std() < 0.04
    with model.disable_adapter():
        expected = model.get_base_model().model(tokens).last_hidden_state
    torch.testing.assert_close(model.get_base_model().model(tokens).last_hidden_state, expected)


def test_an_adapter_that_was_made_from_other_weights_is_refused(tmp_path):
    adapt = partial(with_lora, init_lora_weights="pissa")
    model = empty(saved(tmp_path), tmp_path, adapt, torch.device("cpu"))
    with pytest.raises(ConfigError, match=r"init_lora_weights='pissa'.*from_pretrained"):
        loaded(model, Pretrained(tmp_path))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_saved_adapter_loads_with_its_base(adapter, tmp_path):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    kind = saved(base, "MixtralForCausalLM" if adapter == "experts" else "LlamaForCausalLM")
    expected = with_lora(kind.from_pretrained(base), **ADAPTERS[adapter])
    for parameter in filter(lambda each: each.requires_grad, expected.parameters()):
        parameter.data.normal_()
    expected.save_pretrained(folder)
    (config := peft.PeftConfig.from_pretrained(folder)).inference_mode = False
    for weights in (Pretrained(folder), Pretrained(base, adapter=folder)):
        model = empty(kind, base, partial(peft.get_peft_model, peft_config=config))
        assert_equal(loaded(model, weights), expected, random=())


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_an_adapter_that_peft_itself_has_loaded_is_not_lost(tmp_path):
    kind = saved(base := tmp_path / "base")
    expected = with_lora(kind.from_pretrained(base), use_dora=True)
    for parameter in filter(lambda each: each.requires_grad, expected.parameters()):
        parameter.data.normal_()
    expected.save_pretrained(folder := tmp_path / "adapter")
    adapt = partial(peft.PeftModel.from_pretrained, model_id=folder, is_trainable=True)
    trainer = loaded(empty(kind, base, adapt, torch.device("cpu")), Pretrained(base))
    assert_equal(trainer, expected, random=())
    inside = empty(kind, base, adapt, FSDP().init_context())
    for model in (inside, empty(kind, base, adapt), adapt(empty(kind, base))):
        with pytest.raises(ConfigError, match="where they are lost"):
            loaded(model, Pretrained(base))
        assert_equal(loaded(model, Pretrained(base, adapter=folder)), expected, random=())


def test_lora_may_be_added_outside_the_context(tmp_path):
    kind = saved(tmp_path)
    model = with_lora(empty(kind, tmp_path, context=FSDP().init_context()), use_dora=True)
    expected = with_lora(kind.from_pretrained(tmp_path), use_dora=True)
    assert_equal(loaded(model, Pretrained(tmp_path)), expected)


def test_a_saved_adapter_needs_the_same_one_in_the_model(tmp_path):
    kind = saved(base := tmp_path / "base")
    with_lora(kind.from_pretrained(base)).save_pretrained(tmp_path / "adapter")
    for change, cause in [
        (lambda model: model, "the model has none"),
        (partial(with_lora, lora_alpha=99), "lora_alpha=8, and the model 99"),
        (partial(with_lora, r=3), "differ in .*lora_A"),
        (partial(with_lora, target_modules=["q_proj"]), "differ in .*down_proj"),
    ]:
        with pytest.raises(ConfigError, match=f"{cause}.*PeftConfig.from_pretrained"):
            loaded(empty(kind, base, change), Pretrained(tmp_path / "adapter"))


def test_two_pretrained_parts_of_a_users_module_load(tmp_path):
    text = saved(tmp_path / "text")
    image = saved(tmp_path / "image", "ViTForImageClassification")
    parts = {"text": empty(text, tmp_path / "text", with_lora)}
    parts |= {"image": empty(image, tmp_path / "image"), "head": nn.Linear(2, 2, device="meta")}
    model = nn.ModuleDict(parts)
    with pytest.raises(ConfigError, match="pass module='text'"):
        loaded(model, Pretrained(tmp_path / "text"))
    packs = [Pretrained(tmp_path / "text", module="text")]
    loaded(model, *packs, Pretrained(tmp_path / "image", module=model.image)).full_state_dict()
    assert_equal(model.text, with_lora(text.from_pretrained(tmp_path / "text")))
    assert_equal(model.image, image.from_pretrained(tmp_path / "image"))


@pytest.mark.parametrize("packs", [["activation-checkpointing", "compile"], ["bf16-true"]])
def test_packs_that_change_the_model_first_do_not_matter(packs, tmp_path):
    kind = saved(tmp_path)
    trainer = loaded(empty(kind, tmp_path, with_lora), *packs, Pretrained(tmp_path))
    assert_equal(trainer, loaded(with_lora(kind.from_pretrained(tmp_path)), *packs))


def test_a_second_trainer_does_not_undo_the_training(tmp_path):
    loaded(model := empty(saved(tmp_path), tmp_path), Pretrained(tmp_path)).full_state_dict()
    with pytest.raises(ConfigError, match="would undo any training"):
        loaded(model, Pretrained(tmp_path))


def test_each_tensor_is_read_once_and_only_when_its_block_is_due(tmp_path, monkeypatch):
    kind, reads, index = saved(tmp_path, "MixtralForCausalLM"), [], files.index

    def counted(key, found):
        return replace(found, read=lambda: (reads.append(key), found.read())[1])

    monkeypatch.setattr(files, "index", lambda p: {k: counted(k, v) for k, v in index(p).items()})
    trainer = loaded(empty(kind, tmp_path, with_lora), Pretrained(tmp_path))
    assert not reads
    trainer.full_state_dict()
    in_blocks = [key for key in reads if ".layers." in key]
    stored = [key for key in load_file(tmp_path / "model.safetensors") if ".layers." in key]
    assert sorted(in_blocks) == sorted(stored)
    assert in_blocks == sorted(in_blocks, key=lambda key: key.split(".")[2])


Q = "model.layers.0.self_attn.q_proj"
FLOAT8 = {f"{Q}.weight": torch.ones(16, 16).to(torch.float8_e4m3fn)}


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (FLOAT8 | {f"{Q}.weight_scale_inv": torch.ones(1, 1)}, "quantised.*weight_scale_inv"),
        (FLOAT8, "float8_e4m3fn, so it is quantised"),
        ({f"{Q}.qweight": torch.ones(2, 16, dtype=torch.int32)}, "quantised.*qweight"),
        ({f"{Q}.weight": torch.ones(128, 1, dtype=torch.uint8)}, "uint8, so it is quantised"),
        ({f"{Q}.bias": torch.ones(16)}, r"q_proj\.bias.*compute something else"),
        ({"model.layers.0.self_attn.q_norm.weight": torch.ones(8)}, "q_norm.*something else"),
        ({f"{Q}.weight": torch.ones(16, 8)}, r"shape \[16, 16\].*\[16, 8\].*config that came"),
        ({"model.embed_tokens.weight": torch.ones(41, 16)}, r"\[41, 16\].*config that came"),
    ],
)
def test_what_does_not_fit_is_refused_with_no_advice_to_start_anew(tensors, cause, tmp_path):
    kind = saved(tmp_path)
    rewrite(tmp_path, lambda state: state | tensors)
    with pytest.raises(ConfigError, match=cause) as refusal:
        loaded(empty(kind, tmp_path, with_lora), Pretrained(tmp_path))
    assert "fresh" not in str(refusal.value)


def test_weights_by_other_names_get_no_advice_to_start_anew(tmp_path):
    kind = saved(tmp_path, changes={"tie_word_embeddings": False})
    for old, new in [("lm_head", "output"), ("embed_tokens", "words"), ("q_proj", "query")]:
        rewrite(tmp_path, lambda s, a=old, b=new: {k.replace(a, b): v for k, v in s.items()})
        with pytest.raises(ConfigError, match=f"has no .*{old}") as refusal:
            loaded(empty(kind, tmp_path), Pretrained(tmp_path))
        assert "fresh" not in str(refusal.value)
    back = {"^output": "lm_head", "words": "embed_tokens", "query": "q_proj"}
    trainer = loaded(empty(kind, tmp_path), Pretrained(tmp_path, key_mapping=back))
    assert_equal(trainer, kind.from_pretrained(tmp_path, key_mapping=back))


def test_a_quantised_config_is_refused_by_its_method(tmp_path):
    model = empty(saved(tmp_path), tmp_path)
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    with pytest.raises(ConfigError, match="quantised, with 'gptq'"):
        loaded(model, Pretrained(tmp_path))


def test_layers_are_only_dropped_on_purpose(tmp_path):
    model = empty(kind := saved(tmp_path), tmp_path, num_hidden_layers=1)
    with pytest.raises(ConfigError, match=r"model\.layers\.1.*unused="):
        loaded(model, Pretrained(tmp_path))
    trainer = loaded(model, Pretrained(tmp_path, unused="model.layers.1"))
    assert_equal(trainer, kind.from_pretrained(tmp_path, num_hidden_layers=1))


def test_mistaken_arguments_are_named(tmp_path):
    model = empty(saved(tmp_path), tmp_path)
    for options, cause in [
        ({"fresh": "lm_hed"}, "Did you mean 'lm_head'"),
        ({"module": "modl"}, "Did you mean 'model'"),
        ({"revison": "main"}, "Did you mean 'revision'"),
        ({"prefix": "net"}, "Unknown prefix"),
        ({"variant": "fp16"}, r"model\.fp16\.safetensors"),
        ({"subfolder": "none"}, "Found no model.safetensors"),
        ({"adapter": tmp_path / "none"}, "does not exist"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            loaded(model, Pretrained(tmp_path, **options))
