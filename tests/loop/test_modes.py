import pytest
import torch
from torch import nn

from tests.helpers import quiet, record

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
IDS = [torch.arange(6).view(2, 3)]


@pytest.fixture
def pretrained(tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    return lambda: transformers.GPT2LMHeadModel.from_pretrained(tmp_path)


def with_head(body):
    return nn.ModuleDict({"body": body, "head": nn.Linear(8, 1)})


def head_loss(model, ids):
    return model.head(model.body(ids).logits).mean()


def modes_while_training(trainer, module):
    seen = record(trainer, "pre_backward", lambda event: {m.training for m in module.modules()})
    trainer.fit(IDS)
    return seen[0]


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_the_base_of_a_peft_model_trains_in_training_mode(config, pretrained):
    model = peft.get_peft_model(pretrained(), config)
    trainer = quiet(model, lambda model, ids: model(input_ids=ids, labels=ids))
    assert modes_while_training(trainer, model) == {True}


def test_a_body_under_a_new_head_trains_in_training_mode_once_it_is_thawed(pretrained):
    model = with_head(pretrained())
    assert modes_while_training(quiet(model, head_loss), model) == {True}
    trainer = quiet(model := with_head(pretrained()), head_loss)
    trainer.freeze("body")
    assert modes_while_training(trainer, model.body) == {False}
    trainer.unfreeze("body")
    assert modes_while_training(trainer, model.body) == {True}


def test_so_it_does_when_it_is_thawed_again_after_a_load(pretrained, tmp_path):
    trainer = quiet(model := with_head(pretrained()), head_loss)
    trainer.freeze("body")
    trainer.fit(IDS)
    trainer.save(tmp_path / "frozen")
    for _ in range(2):
        trainer.load(tmp_path / "frozen")
        trainer.unfreeze("body")
        assert modes_while_training(trainer, model.body) == {True}


def test_a_mode_that_the_user_has_set_stays(pretrained):
    trainer = quiet(model := with_head(pretrained()), head_loss)
    model.body.eval()
    assert modes_while_training(trainer, model.body) == {False}
    (model := with_head(pretrained())).train()
    model.body.transformer.eval()
    assert modes_while_training(quiet(model, head_loss), model.body.transformer) == {False}
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)
    model = with_head(transformers.GPT2LMHeadModel(config).eval())
    assert modes_while_training(quiet(model, head_loss), model.body) == {False}
