"""Models with a `save_pretrained` of their own, opened again by their libraries' loaders."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from torch import nn

import evtrain
from evtrain import CheckpointError, ConfigError
from evtrain.cli import main
from evtrain_plugins import EMA, Pretrained
from tests.export.families import TEXT, assert_same_files, holding
from tests.helpers import Net, assert_same, loader, quiet, with_batch_norm
from tests.sharding.backends import BACKENDS, each, under

pytestmark = pytest.mark.cpu

plain_and_sharded = pytest.mark.parametrize(
    ("world_size", "backend"),
    [(1, "ddp")]
    + [pytest.param(2, b, marks=pytest.mark.soak) for b in ("fsdp", "zero3", "fairscale-fsdp")],
)


class Shared(nn.Module, PyTorchModelHubMixin):
    """It has buffers, tied weights, and other names in its files than in memory."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale, self.net, self.normed = scale, Net(), with_batch_norm()
        self.register_state_dict_post_hook(lambda _, state, *a: rename(state, "normed.", "old."))
        self.register_load_state_dict_pre_hook(
            lambda _, state, *a: rename(state, "old.", "normed.")
        )

    def forward(self, x):
        return self.scale * self.net(x) + self.normed(x)

    def _save_pretrained(self, save_directory):
        torch.save(self.state_dict(), save_directory / "pytorch_model.bin")
        torch.rand(1)


def rename(state, old, new):
    state.update({key.replace(old, new): state.pop(key) for key in list(state) if old in key})


@pytest.mark.ranks(2)
@each(BACKENDS, soak=["zero0", "zero1", "oss", "sddp"])
def test_a_model_saves_its_average_in_its_own_way(backend, tmp_path):
    trainer = under(backend, Shared(scale=0.5), packs=[ema := EMA(0.5)])
    trainer.fit(loader(12))
    before, generator = trainer.full_state_dict(), torch.get_rng_state()
    trainer.export(tmp_path)
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same(trainer, before, tolerance=0)
    assert_same(torch.load(tmp_path / "pytorch_model.bin"), ema.full_state_dict(), tolerance=0)
    assert '"scale": 0.5' in (tmp_path / "config.json").read_text()


def test_the_command_writes_no_folder_that_the_models_loader_cannot_open(tmp_path, capsys):
    (trainer := quiet(Shared())).save(tmp_path / "saved")
    command = ["checkpoint", "export", str(tmp_path / "saved")]
    assert main([*command, str(tmp_path / "out")]) == 2
    assert "needs the code of Shared" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "bare.safetensors")]) == 0
    assert_same(load_file(tmp_path / "bare.safetensors"), trainer, tolerance=0)
    with pytest.raises(CheckpointError, match="nothing to merge"):
        trainer.export(tmp_path / "out", merge=True)


def trained(backend, model, loss, batch):
    def optimizer(model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)

    trainer = under(backend, model, loss, optimizer, weight="rows")
    trainer.fit(evtrain.split([batch] * 2 * trainer.world.size))
    return trainer


def unet():
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(4, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)


IMAGES = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def denoise(model, images=IMAGES):
    return model(images, 3).sample


def denoising_loss(model, images):
    return F.mse_loss(denoise(model, images), images)


@plain_and_sharded
def test_diffusers_opens_its_model_and_no_earlier_shard_stays(backend, tmp_path):
    trainer = trained(backend, unet(), denoising_loss, IMAGES)
    expected = holding(unet(), trainer)
    if trainer.world.rank == 0:
        unet().save_pretrained(tmp_path / "out", max_shard_size="10KB")
        expected.save_pretrained(tmp_path / "expected")
    trainer.export(tmp_path / "out")
    assert_same_files(tmp_path / "out", tmp_path / "expected")
    assert_same(type(expected).from_pretrained(tmp_path / "out"), expected, tolerance=0)


@pytest.mark.parametrize("variant", [None, "ema"])
def test_pretrained_loads_one_variant_from_a_folder_of_diffusers(variant, tmp_path):
    saved = {None: unet(), "ema": unet()}
    nn.init.normal_(saved["ema"].conv_in.weight)
    for name, model in saved.items():
        model.save_pretrained(tmp_path, variant=name, max_shard_size="10KB")
    with torch.device("meta"):
        model = unet()
    assert_same(
        quiet(model, packs=[Pretrained(tmp_path, variant=variant)]), saved[variant], tolerance=0
    )


def conditional_unet(adapted=True):
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "cross_attention_dim": 4}
    model = UNet2DConditionModel(
        4, 3, 3, layers_per_block=1, attention_head_dim=2, **blocks, **sizes
    )
    if adapted:
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_v", "conv1"]))
    return model


def conditioned(model, images=IMAGES):
    return model(images, 3, images[:, 0]).sample


@plain_and_sharded
def test_diffusers_opens_its_adapter_and_the_merged_model(backend, tmp_path):
    model = conditional_unet()
    trainer = trained(backend, model, lambda m, x: F.mse_loss(conditioned(m, x), x), IMAGES)
    expected = holding(conditional_unet(), trainer)
    for adapted in (model, expected):
        adapted.set_adapters("default", 0.5)
    trainer.export(tmp_path / "adapter")
    trainer.export(tmp_path / "merged", merge=True)
    adapted = conditional_unet(adapted=False)
    assert not torch.allclose(conditioned(adapted), conditioned(expected), atol=1e-3)
    adapted.load_lora_adapter(tmp_path / "adapter", prefix=None, use_safetensors=True)
    torch.testing.assert_close(conditioned(adapted), conditioned(expected))
    merged = type(expected).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(conditioned(merged), conditioned(expected))


def test_a_trained_weight_is_not_left_out_of_diffusers_adapter(tmp_path):
    (model := conditional_unet()).conv_in.requires_grad_()
    with pytest.raises(CheckpointError, match="trains conv_in"):
        quiet(model).export(tmp_path)


def test_a_peft_model_around_diffusers_merges_into_diffusers_files(tmp_path):
    model = peft.get_peft_model(unet(), peft.LoraConfig(r=2, target_modules=["to_v"]))
    trained("ddp", model, denoising_loss, IMAGES).export(tmp_path, merge=True)
    torch.testing.assert_close(denoise(type(unet()).from_pretrained(tmp_path)), denoise(model))


def encoder(folder):
    from sentence_transformers import SentenceTransformer

    if evtrain.world().rank == 0 and not folder.exists():
        words = Tokenizer(models.WordLevel({"?": 0, "yes": 1, "no": 2}, unk_token="?"))
        tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?").save_pretrained(folder)
        tf.BertModel(tf.BertConfig(**TEXT)).save_pretrained(folder)
    evtrain.world().barrier()
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


@plain_and_sharded
@pytest.mark.parametrize("form", ["whole", "adapter", "merged"])
def test_sentence_transformers_opens_the_model_inside_its_loss(backend, form, tmp_path):
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    def build():
        model = encoder(tmp_path / "base")
        if form != "whole":
            config = peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False)
            model.add_adapter(config)
            if evtrain.world().rank == 0:
                model.save_pretrained(str(tmp_path / "adapted"), create_model_card=False)
            model = encoder(tmp_path / "adapted")  # loading one changes how transformers saves
            for name, parameter in model.named_parameters():
                parameter.requires_grad_("lora_" in name)
            next(m for m in model.modules() if hasattr(m, "set_scale")).set_scale("default", 9)
        return SoftmaxLoss(model, TEXT["hidden_size"], 2)

    loss, words = build(), ["yes", "no"]
    batch = [loss.model.preprocess(words), loss.model.preprocess(words[::-1])], torch.arange(2)
    trainer = trained(backend, loss, lambda loss, b: loss(map(dict, b[0]), b[1]), batch)
    trainer.export(tmp_path / "out", module="model", merge=form == "merged")
    assert (tmp_path / "out/adapter_config.json").exists() == (form == "adapter")
    expected = holding(build(), trainer).model.encode(words, convert_to_tensor=True)
    before, after = (
        encoder(tmp_path / name).encode(words, convert_to_tensor=True) for name in ("base", "out")
    )
    torch.testing.assert_close(after, expected)
    assert not torch.allclose(before, expected, atol=1e-3)


def test_a_part_is_exported_by_its_name_and_not_as_a_companion(tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler

    trainer = quiet(model := nn.ModuleDict({"unet": unet(), "critic": Net()}))
    trainer.export(tmp_path, module="critic")
    assert_same(load_file(tmp_path / "model.safetensors"), model.critic, tolerance=0)
    with pytest.raises(CheckpointError, match="such as: unet, critic"):
        trainer.export(tmp_path, module="generator")
    for companion in (model.unet, DDPMPipeline(model.unet, DDPMScheduler())):
        with pytest.raises(ConfigError, match="module="):
            trainer.export(tmp_path, companion)
