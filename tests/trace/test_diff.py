import random

import pytest
import torch

import evtrain
from evtrain import ConfigError, Trace, on, veto, wrap
from evtrain_plugins import ClipNorm, ClipValue
from tests.helpers import Net, loader, quiet
from tests.trace.helpers import cli, traced

pytestmark = pytest.mark.cpu


def diff(tmp_path, a=(), b=(), **options):
    traced(tmp_path / "a", *a, **options)
    traced(tmp_path / "b", *b, **options)
    return cli("diff", tmp_path / "a", tmp_path / "b")


@pytest.mark.ranks(1, 2)
def test_equal_runs_do_not_part_though_an_unused_generator_differs(tmp_path):
    traced(tmp_path / "a", watch=True)
    random.seed()
    traced(tmp_path / "b", watch=True)
    status, out, _ = cli("diff", tmp_path / "a", tmp_path / "b")
    assert (status, out.count(": the same")) == (0, 2)


def test_a_harmless_listener_parts_the_flow_and_no_value(tmp_path):
    @on("on_skip")
    @on("post_step", once=3)
    def harmless(event):
        pass

    skip = veto("pre_optimizer_step", once=4)(lambda event: True)
    _, out, _ = diff(tmp_path, [skip, harmless], [skip], watch=True, steps=6)
    assert "Control flow: they part at step 3.\n  only A: runs post_step > harmless" in out
    assert "Values: the same" in out


def test_the_same_handler_with_another_setting_parts_the_values_alone(tmp_path):
    _, out, _ = diff(tmp_path, [ClipNorm(0.1)], [ClipNorm(0.2)], watch=True)
    assert "Control flow: the same" in out
    assert "Values: they part at step 1.\n  A: ClipNorm.clip" in out
    assert "\n  B: ClipNorm.clip" in out


def test_different_handlers_are_both_named_and_values_need_watch(tmp_path):
    _, out, _ = diff(tmp_path, [ClipNorm(1.0)], [ClipValue(1.0)])
    assert "  A: runs [step] > [clip] > ClipNorm.clip" in out
    assert "  B: runs [step] > [clip] > ClipValue.clip" in out
    assert "Values: not compared" in out


def test_a_veto_in_one_run_is_named(tmp_path):
    def guard(at):
        return veto("pre_step", name="picky")(lambda event: event.step == at and "not now")

    out = diff(tmp_path, [guard(9)], [guard(2)]).out
    assert "they part at step 3.\n  only B: pre_step* > <lambda>.picky" in out
    assert "vetoes: not now" in out


def test_other_first_weights_and_a_draw_from_a_generator_are_found(tmp_path):
    traced(tmp_path / "seed", model=Net(seed=1), watch=True)

    @on("post_step", once=2)
    def draws(event):
        torch.rand(1)

    assert "on post_step changes random.torch" in diff(tmp_path, [], [draws], watch=True).out
    assert "at step 0.\n  A: has weights" in cli("diff", tmp_path / "a", tmp_path / "seed").out


def test_chosen_steps_are_compared_where_they_overlap(tmp_path):
    for name, chosen in {"all": None, "some": range(2, 4), "late": range(5, 7)}.items():
        traced(tmp_path / name, watch=True, chosen=chosen, steps=7)
    traced(tmp_path / "short", watch=True, steps=3)
    status, out, _ = cli("diff", tmp_path / "all", tmp_path / "some")
    assert (status, "compared from step 2" in out) == (0, True)
    assert "no step in common" in cli("diff", tmp_path / "some", tmp_path / "late").err
    assert "flow: they part at step 3." in cli("diff", tmp_path / "all", tmp_path / "short").out


@pytest.mark.ranks(2)
def test_sound_ranks_do_not_part_for_their_own_listeners_data_or_fillers(tmp_path):
    trainer = quiet(Net(), packs=[Trace(tmp_path, watch=True)], accumulate=2)
    trainer.veto("pre_backward", lambda event: None)
    if trainer.world.rank == 0:
        trainer.on("post_step", lambda event: random.random())
    trainer.fit(loader(15), loader(3))
    trainer.packs[0].close()
    trainer.world.barrier()
    status, out, _ = cli("diff", tmp_path)
    assert (status, out.count(": the same")) == (0, 2)


@pytest.mark.ranks(2)
def test_a_rank_that_edits_its_weights_is_found(tmp_path):
    @on("post_step", once=2)
    def drift(event):
        event.model.head.bias.data.add_(evtrain.world().rank)

    traced(tmp_path, drift, watch=True)
    status, out, _ = cli("diff", tmp_path)
    assert status == 1
    assert "Values: they part at step 2.\n  only rank 1: drift (" in out


@pytest.mark.ranks(2)
def test_ranks_that_each_update_other_weights_do_not_part(tmp_path):
    @wrap("prepare", fillers=True)
    def divide(event, proceed):
        layout = proceed()
        own = layout.weights()[evtrain.world().rank :: 2]
        layout.weights = lambda: own

    traced(tmp_path, divide, watch=True)
    assert "Values: the same" in cli("diff", tmp_path).out


@pytest.mark.ranks(2)
def test_a_barrier_on_one_rank_is_found(tmp_path):
    world, trace = evtrain.world(), Trace(tmp_path)
    trainer = quiet(Net(), packs=[trace])
    trainer.on("post_step", lambda event: world.rank or world.barrier(), once=2, name="alone")
    with pytest.raises(ConfigError, match="out of step"):
        trainer.fit(loader())
    trace.close()
    world.barrier()
    out = cli("diff", tmp_path).out
    assert "they part at step 2.\n  rank 0: runs post_step > alone (" in out
    assert "> wait in barrier()" in out


def test_one_rank_has_nothing_to_be_compared_with(tmp_path):
    traced(tmp_path, steps=1)
    assert "Give a second run" in cli("diff", tmp_path).err
