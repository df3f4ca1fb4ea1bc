"""peft's options, and the models whose classes the command cannot build."""

import copy

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import nn

from evtrain import CheckpointError
from evtrain.cli import main
from tests.export.families import (
    assert_same_files,
    assert_same_logits,
    export_both_ways,
    holding,
    lora,
    on_disk,
    reloaded,
    text,
    trained,
)
from tests.helpers import Net, assert_same, dataset, loader, mse, quiet
from tests.sharding.backends import each_on_ranks, under

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::UserWarning")]
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
BOTH_ENDS = ["embed_tokens", "lm_head"]
# peft's own merge of these changes both of two tied layers, and so gives another model.
ON_ONE_TIED_LAYER = {
    "embedding": ("llama", lora("llama", target_modules=["embed_tokens", "q_proj"])),
    "head": ("llama", lora("llama", target_modules=["lm_head"])),
    "both ends": ("llama", lora("llama", target_modules=BOTH_ENDS)),
    "t5 head": ("t5", lora("t5", target_modules=["lm_head"])),
    "bert head": ("bert", lora("bert", target_modules=["decoder"])),
    "tied adapters": ("llama", lora("llama", target_modules=BOTH_ENDS, ensure_weight_tying=True)),
}
MERGING = {
    "dora": ("llama", lora("llama", use_dora=True)),
    "dora on Conv1D": ("gpt2", lora("gpt2", use_dora=True)),
    "rslora": ("llama", lora("llama", use_rslora=True, rank_pattern={"q_proj": 4})),
    "biases": ("bert", lora("bert", bias="all", lora_bias=True)),
    "pissa": ("neox", lora("neox", init_lora_weights="pissa")),
    "untied embedding": ("neox", lora("neox", target_modules=["embed_in"])),
    "modules to save": ("llama", lora("llama", modules_to_save=["lm_head", "norm"])),
    "tied modules to save": (
        "llama",
        lora("llama", modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    ),
    "tokens": ("llama", lora("llama", trainable_token_indices=[4, 5, 6])),
    "ia3": ("llama", peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])),
    "lokr": ("llama", peft.LoKrConfig(target_modules=["v_proj"])),
    "randlora": ("llama", peft.RandLoraConfig(r=2, target_modules=["v_proj"])),
    "norms": ("llama", peft.LNTuningConfig(target_modules=["norm"])),
}
PROMPTS = {
    "prompt": ("llama", peft.PromptTuningConfig(**PROMPT)),
    "prefix": ("llama", peft.PrefixTuningConfig(**PROMPT, prefix_projection=True)),
    "p-tuning": ("llama", peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=8)),
}
CASES = ON_ONE_TIED_LAYER | MERGING | PROMPTS


def check(case, backend, folder):
    family, config = CASES[case]
    kind = on_disk(family, folder / "base")

    def build():
        return peft.get_peft_model(kind.from_pretrained(folder / "base"), copy.deepcopy(config))

    trainer = trained(backend, build(), family)
    expected, adapter = holding(build(), trainer), export_both_ways(trainer, folder)
    if trainer.world.rank == 0:
        expected.save_pretrained(folder / "adapter")
        assert_same_files(adapter, folder / "adapter")
    if case in PROMPTS:
        with pytest.raises(CheckpointError, match="cannot merge"):
            trainer.export(folder / "merged", merge=True)
        return
    merged = export_both_ways(trainer, folder, merge=True)
    assert_same_logits(reloaded(kind, merged), expected, family)
    if case in MERGING and trainer.world.rank == 0:
        expected.merge_and_unload().save_pretrained(folder / "merged")
        assert_same_files(merged, folder / "merged")


@pytest.mark.parametrize("case", CASES)
def test_the_adapter_is_pefts_and_the_merged_model_computes_the_same(case, tmp_path):
    check(case, "ddp", tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("backend", "case"), [("fsdp", "modules to save"), ("fsdp", "prefix"), ("zero3", "embedding")]
)
def test_the_same_from_shards(backend, case, tmp_path):
    check(case, backend, tmp_path)


def test_resized_embeddings_and_several_adapters_are_saved(tmp_path):
    kind = on_disk("llama", tmp_path / "base")
    (base := kind.from_pretrained(tmp_path / "base")).resize_token_embeddings(40)
    model = peft.get_peft_model(base, lora("llama", init_lora_weights=False))
    model.add_adapter("other", lora("llama", r=3, target_modules=["v_proj"]))
    model.set_adapter("other")
    trainer = trained("ddp", model)
    adapter, merged = (export_both_ways(trainer, tmp_path, merge) for merge in (False, True))
    # Only from its second save on does peft know the base of an added adapter.
    assert model.peft_config["other"].base_model_name_or_path is None
    for _ in range(2):
        model.save_pretrained(tmp_path / "expected")
    assert_same_files(adapter, tmp_path / "expected")
    saved = load_file(adapter / "other/adapter_model.safetensors")
    assert len(saved["base_model.model.model.embed_tokens.weight"]) == 40
    assert_same_logits(reloaded(kind, merged), model)


def test_an_adapter_that_is_merged_already_is_not_merged_twice(tmp_path):
    kind = on_disk("llama", tmp_path / "base")
    model = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), lora("llama"))
    trainer = trained("ddp", model)
    model.merge_adapter()
    assert_same_logits(reloaded(kind, export_both_ways(trainer, tmp_path, merge=True)), model)


@pytest.mark.parametrize(
    "add", [lambda config, model: model.add_adapter(config), peft.inject_adapter_in_model]
)
def test_an_adapter_that_was_added_in_place(add, tmp_path):
    kind = on_disk("llama", tmp_path / "base")
    add(lora("llama"), model := kind.from_pretrained(tmp_path / "base"))
    trainer = trained("ddp", model)
    for merge in (False, True):
        assert_same_logits(kind.from_pretrained(export_both_ways(trainer, tmp_path, merge)), model)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_adapter_that_from_pretrained_has_loaded_in_place_merges(family, tmp_path):
    kind = on_disk(family, tmp_path / "base")
    config = lora(family, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), config).save_pretrained(
        tmp_path / "a"
    )
    trainer = quiet(model := kind.from_pretrained(tmp_path / "a"))
    assert_same_logits(reloaded(kind, export_both_ways(trainer, tmp_path, True)), model)
    assert_same_logits(kind.from_pretrained(export_both_ways(trainer, tmp_path)), model)


def test_the_command_merges_no_adapter_whose_constants_it_lacks(tmp_path, capsys):
    kind = on_disk("llama", tmp_path / "base")
    config = peft.OFTConfig(oft_block_size=4, target_modules=["v_proj"])
    trainer = trained("ddp", peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), config))
    export_both_ways(trainer, tmp_path)
    assert main(["checkpoint", "export", str(tmp_path / "saved"), str(tmp_path / "a"), "--merge"])
    assert "tensors that are not stored" in capsys.readouterr().err
    trainer.export(tmp_path / "a", merge=True)
    assert_same_logits(reloaded(kind, tmp_path / "a"), trainer.model)


def test_mixed_adapters_can_only_be_merged(tmp_path):
    kind = on_disk("llama", tmp_path / "base")
    model = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), lora("llama"), mixed=True)
    model.add_adapter("other", peft.LoKrConfig(target_modules=["v_proj"]))
    model.set_adapter(["default", "other"])
    trainer = trained("ddp", model)
    with pytest.raises(CheckpointError, match="cannot save a PeftMixedModel"):
        trainer.export(tmp_path / "out")
    trainer.export(tmp_path / "out", merge=True)
    assert_same_logits(reloaded(kind, tmp_path / "out"), model)


@pytest.mark.parametrize("method", ["pissa", "olora", "pissa_niter_2"])
def test_an_adapter_whose_start_rewrote_the_base_is_right_or_refused(method, tmp_path):
    kind, config = on_disk("neox", tmp_path / "base"), lora("neox", init_lora_weights=method)
    trainer = trained("ddp", peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), config))
    if "niter" in method:
        assert_refused_both_ways(trainer, tmp_path, "has changed the base weights")
        model = reloaded(kind, export_both_ways(trainer, tmp_path, merge=True))
    else:
        folder = export_both_ways(trainer, tmp_path)
        model = peft.PeftModel.from_pretrained(kind.from_pretrained(tmp_path / "base"), folder)
    assert_same_logits(model, trainer.model)


def assert_refused_both_ways(trainer, tmp_path, reason):
    with pytest.raises(CheckpointError, match=reason):
        trainer.export(tmp_path / "adapter")
    trainer.save(tmp_path / "refused")
    assert main(["checkpoint", "export", str(tmp_path / "refused"), str(tmp_path / "adapter")])
    assert not list(tmp_path.glob("adapter/*"))


@pytest.mark.parametrize("frozen", ["never", "by the trainer", "by hand", "as at first"])
def test_a_trained_weight_is_not_left_out_of_an_adapter(frozen, tmp_path):
    kind = on_disk("llama", tmp_path / "base")
    model = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), lora("llama"))
    norm = model.get_base_model().model.norm.requires_grad_(frozen != "as at first")
    trainer = quiet(model, lambda m, batch: m(**batch), torch.optim.Adam(model.parameters()))
    trainer.train_step([text()])
    norm.requires_grad_()
    trainer.train_step([text()])
    if frozen == "by the trainer":
        trainer.freeze("*.model.norm")
    elif frozen != "never":
        norm.requires_grad_(False)
    assert_refused_both_ways(trainer, tmp_path, r"trains .*norm.weight.*modules_to_save")
    assert_same_logits(reloaded(kind, export_both_ways(trainer, tmp_path, merge=True)), model)

    model = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), lora("llama"))
    resumed = quiet(model, optimizer=torch.optim.Adam(model.parameters()))
    resumed.load(tmp_path / "refused")
    with pytest.raises(CheckpointError, match="modules_to_save"):
        resumed.export(tmp_path / "adapter")


@pytest.mark.parametrize("norm", ["moving", "in eval mode", "to save"])
def test_batch_norm_statistics_that_have_moved_are_not_left_out_of_an_adapter(norm, tmp_path):
    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["1"] * (norm == "to save"))
    trainer = quiet(model := peft.get_peft_model(base(), config), lambda m, x: m(x).sin().mean())
    model.get_base_model()[1].train(norm != "in eval mode")
    trainer.fit([x := torch.randn(4, 3)])
    if norm == "moving":
        with pytest.raises(CheckpointError, match=r"1.running_mean.*modules_to_save"):
            trainer.export(tmp_path)
    else:
        trainer.export(tmp_path)
        again = peft.PeftModel.from_pretrained(base(), tmp_path)
        torch.testing.assert_close(again.eval()(x), model.eval()(x))


@pytest.mark.parametrize("case", ["both ends", "dora", "biases", "lokr"])
def test_a_scaling_that_the_script_has_changed_is_exported(case, tmp_path):
    family, config = CASES[case]
    kind = on_disk(family, tmp_path / "base")
    model = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), copy.deepcopy(config))
    trainer = trained("ddp", model, family)
    for index, layer in enumerate(m for m in model.modules() if hasattr(m, "set_scale")):
        layer.set_scale("default", 0.3 * index)
    assert_same_logits(reloaded(kind, export_both_ways(trainer, tmp_path, True)), model, family)
    if case == "lokr":
        assert_refused_both_ways(trainer, tmp_path, "scaling of the adapter")
        return
    base, folder = kind.from_pretrained(tmp_path / "base"), export_both_ways(trainer, tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(base, folder), model, family)


@each_on_ranks(["fairscale-fsdp"], plain=True)
def test_lora_on_a_plain_module(backend, tmp_path):
    def build():
        return peft.get_peft_model(Net(), peft.LoraConfig(r=2, target_modules=["inner", "mix"]))

    def optimizer(model):
        return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.03)

    (trainer := under(backend, build(), optimizer=optimizer)).fit(loader(12))
    expected, batch = holding(build(), trainer), dataset(5)[:]
    trainer.export(tmp_path / "adapter")
    trainer.export(tmp_path / "merged", merge=True)
    adapted = peft.PeftModel.from_pretrained(Net(), tmp_path / "adapter")
    torch.testing.assert_close(mse(adapted, batch), mse(expected, batch))
    merged = Net()
    merged.unmix.weight = torch.nn.Parameter(merged.unmix.weight.clone())
    merged.load_state_dict(load_file(tmp_path / "merged/model.safetensors"))
    torch.testing.assert_close(mse(merged, batch), mse(expected, batch))


class Own(tf.LlamaForCausalLM):
    """As remote code is, it is no class of transformers'."""


def test_the_command_builds_no_class_from_outside_transformers(tmp_path, capsys):
    on_disk("llama", tmp_path / "base")
    trainer = trained("ddp", Own.from_pretrained(tmp_path / "base"))
    trainer.save(tmp_path / "whole")
    assert main(["checkpoint", "export", str(tmp_path / "whole"), str(tmp_path / "a")]) == 0
    assert_same(model := reloaded(Own, tmp_path / "a"), trainer, tolerance=0)
    assert (model.config.architectures, model.generation_config.num_beams) == (["Own"], 3)

    trainer = quiet(peft.get_peft_model(model, lora("llama")))
    trainer.save(tmp_path / "lora")
    assert main(["checkpoint", "export", str(tmp_path / "lora"), str(tmp_path / "b")]) == 2
    assert "needs the code of Own" in capsys.readouterr().err
    assert not (tmp_path / "b").exists()
    trainer.export(tmp_path / "b")
    assert (tmp_path / "b/adapter_model.safetensors").exists()
