import pytest
from torch import nn

from evtrain import ConfigError
from evtrain_plugins.summary import Summary, summarize
from tests.helpers import Net, loader, quiet, rows
from tests.sharding.backends import BACKENDS, each, pack


@pytest.mark.ranks(2)
@each(BACKENDS)
def test_the_summary_is_the_plain_models_under_any_sharding(backend):
    model = Net()
    model.first.requires_grad_(False).eval()
    model.head.bias.requires_grad_(False)
    model.blocks[1].eval()
    total = sum(p.numel() for p in model.parameters())
    trainer = quiet(model, packs=[pack(backend)])
    before = summarize(trainer)
    trainer.fit(loader(), steps=1)
    summary = summarize(trainer)
    assert summary == before
    assert (summary.total, summary.trainable) == (total, total - 45)
    assert summary.parts == {
        "first": (42, 0),
        "blocks": (112, 112),
        "mix": (49, 49),
        "head": (24, 21),
    }
    assert (summary.frozen, summary.in_eval_mode) == (["first", "head.bias"], ["blocks.1"])


def test_the_pack_prints_once_and_names_stay_text(capsys):
    model = nn.ModuleDict({"a\x1b": nn.Linear(1000, 2), "b": nn.Linear(1, 1).requires_grad_(False)})
    model["a\x1b"].eval()
    trainer = quiet(model, lambda model, batch: model["a\x1b"].bias.sum(), packs=[Summary()])
    trainer.train_step([rows(1)])
    trainer.fit([rows(1)])
    assert capsys.readouterr().err.splitlines() == [
        "       parameters  trainable",
        r"a\x1b       2,002      2,002",
        "b               2          0",
        "total       2,004      2,002",
        "frozen: b",
        r"trainable, but in eval mode: a\x1b",
    ]


def test_depth_and_bad_input():
    assert summarize(quiet(Net()), depth=2).parts["blocks.1"] == (56, 56)
    with pytest.raises(ConfigError, match="Give it the Trainer"):
        summarize(Net())
    with pytest.raises(ConfigError, match="depth is 0"):
        Summary(0)
