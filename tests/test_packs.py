from dataclasses import dataclass

import pytest

import evtrain
from evtrain import Bundle, ConfigError, Event, Pack, Signal, Stage, Trainer, on, signals
from evtrain_plugins import ClipNorm, ClipValue, NonFinite, Precision
from tests import loose_handlers
from tests.helpers import Net, adam, line_trainer, mse, record, rows


def names(trainer):
    return [pack.name for pack in trainer.packs]


def test_the_defaults_are_on_until_turned_off_or_superseded():
    model = Net()
    assert names(Trainer(model, mse, adam(model))) == ["nonfinite", "fused", "progress"]
    assert names(Trainer(model, mse, adam(model), without=evtrain.DEFAULT_PACKS)) == []
    mine = NonFinite(limit=2)
    trainer = Trainer(model, mse, adam(model), packs=[mine], without="fused")
    assert names(trainer) == ["nonfinite", "progress"]
    assert trainer.packs[0] is mine


def test_bundles_nest_and_names_come_from_entry_points():
    trainer = line_trainer(packs=[Bundle("bf16", Bundle(ClipNorm(2.0)), name="recipe")])
    assert "recipe, Precision('bf16-mixed'), Bundle, ClipNorm(2)" in trainer.explain()


def test_another_distribution_can_name_a_pack(tmp_path, monkeypatch):
    info = tmp_path / "stranger-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: stranger\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[evtrain.packs]\nloose = tests.loose_handlers\n")
    monkeypatch.syspath_prepend(tmp_path)
    trainer = line_trainer(packs=["loose"])
    trainer.fit([rows(1)] * 3)
    assert trainer.state.updates == 2


@pytest.mark.parametrize(
    "packs", [[loose_handlers], [loose_handlers.skip_the_second, loose_handlers.note_reason]]
)
def test_decorated_functions_serve_each_trainer_that_lists_them(packs):
    for _ in range(2):
        trainer = line_trainer(packs=packs)
        trainer.fit([rows(1)] * 3)
        assert (trainer.model.w.item(), trainer.model.reasons) == (-2, ["second"])
    other = line_trainer()
    other.fit([rows(1)] * 3)
    assert other.state.updates == 3


def test_packs_are_ordered_by_name_and_subclasses_keep_their_marks():
    seen = []

    class First(Pack):
        @on(signals.post_step, after="Second")
        def report(self, event):
            seen.append("parent")

    class Child(First):
        def report(self, event):
            seen.append("child")

    class Second(Pack):
        @on("post_step", after="ddp")
        def report(self, event):
            seen.append("second")

    line_trainer(packs=[Child(), Second()]).train_step([rows(1)])
    assert seen == ["second", "child"]


@dataclass
class Sample(Event):
    text: str
    score: float | None = None


on_sample = Signal("on_sample", Sample, vetoable=True)
score = Stage("score", Sample, default=lambda event: len(event.text), result="score")


@pytest.mark.ranks(1, 2)
def test_a_pack_brings_signals_and_stages_of_its_own():
    class Sampler(Pack):
        signals = (on_sample, score)

    trainer = line_trainer(packs=[Sampler()])
    texts = record(trainer, "on_sample", lambda event: event.text)
    assert trainer.emit(on_sample, text="hello") is None
    if trainer.world.rank == trainer.world.size - 1:
        trainer.veto("on_sample", lambda event: "rude")
    assert trainer.emit("on_sample", text="bye") == "rude"
    assert texts == ["hello", "bye"]
    trainer.wrap("score", lambda event, proceed: 2 * proceed())
    assert trainer.run(score, text="four") == 8
    assert "[score]" in trainer.explain()


def test_explain_shows_what_runs_in_order():
    trainer = line_trainer(packs=[ClipNorm(1.0)])
    trainer.on("post_step", print, name="late", every=5)
    trainer.on("post_step", repr, name="early", before="late")
    plan = trainer.explain()
    assert plan.index("[forward]") < plan.index("pre_optimizer_step*") < plan.index("ClipNorm.clip")
    assert plan.index("early") < plan.index("late (built in) every=5")
    assert "pre_backward" not in plan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"packs": ["bf16-mixd"]}, "Unknown pack 'bf16-mixd'. Did you mean 'bf16-mixed'"),
        ({"without": ["nonfinit"]}, "Did you mean 'nonfinite'"),
        ({"packs": [NonFinite]}, r"Write NonFinite\(...\)"),
        ({"packs": [print]}, "is no pack"),
        ({"packs": [Precision("bf16"), "fp32"]}, "both declare Dtypes"),
        ({"packs": [ClipNorm(1), ClipValue(1)]}, "both declare Clipping"),
    ],
)
def test_wrong_packs_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        line_trainer(**options)


@pytest.mark.ranks(2)
def test_several_ranks_without_sharding_are_refused():
    with pytest.raises(ConfigError, match="no pack that keeps their weights equal"):
        line_trainer(without=["ddp"])


def test_a_missing_extra_gives_the_command_for_the_tested_version(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"Run `pip install deepspeed==[\d.]+`"):
        line_trainer(packs=["zero2"])
