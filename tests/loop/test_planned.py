"""A scheduler's factory is told the total."""

import pytest
from torch.optim import lr_scheduler

from evtrain import ConfigError, every, per_rank
from evtrain_plugins import Checkpoint
from tests.helpers import Net, adam, assert_same, loader, mse, plain_loop, quiet, record
from tests.sharding.backends import each_on_ranks, under


def cosine(optimizer, steps):
    return lr_scheduler.CosineAnnealingLR(optimizer, steps)


def one_cycle(optimizer, steps):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, steps)


def warm_up(optimizer, steps):
    return pytest.importorskip("transformers").get_linear_schedule_with_warmup(optimizer, 2, steps)


def rates(trainer):
    return record(trainer, "pre_step", lambda event: trainer.optimizers[0].param_groups[0]["lr"])


@each_on_ranks(["ddp", "fsdp", "zero3"], plain=True)
@pytest.mark.parametrize("factory", [cosine, one_cycle, warm_up])
def test_it_is_the_plain_loop_and_resumes_exactly(backend, factory, world_size, tmp_path):
    def start(*packs):
        options = {"scheduler": told, "accumulate": 2 // world_size}
        return under(backend, packs=packs, **options)

    def told(optimizer, steps):
        totals.append(steps)
        return factory(optimizer, steps)

    totals = []
    whole, stopped = start(), start(Checkpoint(tmp_path))
    whole.fit(loader(), epochs=2)
    assert_same(
        whole, plain_loop(Net(), loader(), window=2, epochs=2, schedule=lambda o: factory(o, 8))
    )
    stopped.on("post_step", lambda event: stopped.stop(), once=3)
    stopped.fit(loader(), epochs=2)
    by_pack, by_hand = start(Checkpoint(tmp_path)), start()
    by_hand.load(tmp_path)
    for resumed in (by_hand, by_pack):
        resumed.fit(loader(), epochs=2)
        assert_same(resumed, whole, tolerance=0)
    assert totals == [8] * 4


@pytest.mark.parametrize("factory", [cosine, one_cycle, warm_up])
@pytest.mark.parametrize("restarted", [False, True])
def test_a_longer_run_goes_on_with_the_longer_schedule(factory, restarted, tmp_path, caplog):
    long, trainer = (quiet(Net(), scheduler=factory) for _ in range(2))
    expected = rates(long)
    long.fit(loader(), steps=10)
    trainer.fit(loader(), steps=6)
    if restarted:
        trainer.save(tmp_path)
        (trainer := quiet(Net(), scheduler=factory)).load(tmp_path)
    seen = rates(trainer)
    trainer.fit(loader(), steps=10)
    assert seen == expected[6:]
    assert "last step, from 6 to 10, has changed" in caplog.text


def test_a_changed_factory_is_followed_and_set_lr_is_kept(tmp_path, caplog):
    def start(floor):
        return quiet(Net(), scheduler=lambda o, n: lr_scheduler.LinearLR(o, 1, floor, n))

    first = start(0.5)
    first.on("pre_step", lambda event: first.set_lr(0.05 * 0.875 * 2), once=1)
    first.on("between_steps", lambda event: first.save(tmp_path), once=2)
    first.fit(loader(), steps=4)
    for floor, expected in ((0.5, [0.075, 0.0625]), (0.0, [0.05, 0.025])):
        (resumed := start(floor)).load(tmp_path)
        seen = rates(resumed)
        resumed.fit(loader(), steps=4)
        assert seen == pytest.approx(expected)
        assert ("factory has changed" in caplog.text) == (floor == 0)


def test_a_rollback_keeps_the_scheduler(tmp_path):
    trainer = quiet(Net(), scheduler=cosine)
    trainer.on("between_steps", lambda event: trainer.save(tmp_path), once=2)
    trainer.on(
        "between_steps", lambda event: trainer.load(tmp_path), once=True, when=lambda e: e.step == 4
    )
    seen = rates(trainer)
    trainer.fit(loader(), steps=6)
    assert seen[2:4] == seen[4:6]
    assert_same(trainer, plain_loop(Net(), list(loader())[:6], schedule=lambda o: cosine(o, 6)))


@pytest.mark.ranks(2)
def test_the_longest_ranks_data_counts():
    totals = []
    trainer = quiet(Net(), scheduler=lambda o, steps: totals.append(steps) or cosine(o, steps))
    trainer.fit(per_rank(list(loader())[: 2 + trainer.world.rank]), epochs=2)
    assert totals == [trainer.state.updates] == [6]


def test_each_phase_is_told_its_own_total():
    model, totals = Net(), []
    optimizers = {"often": adam(model.first), "seldom": adam(model.head)}

    def told(optimizer, steps):
        totals.append((optimizer, steps))
        return cosine(optimizer, steps)

    for scheduler, count in ((told, 2), ({"seldom": told}, 1)):
        losses = {"often": mse, "seldom": every(3, mse)}
        quiet(model, losses, optimizers, scheduler=scheduler).fit(loader(), steps=7)
        assert totals[-count:] == [(optimizers["often"], 7), (optimizers["seldom"], 2)][-count:]
    assert len(totals) == 3


def test_what_has_no_total_or_is_no_scheduler_is_refused():
    with pytest.raises(ConfigError, match="Pass steps="):
        quiet(Net(), scheduler=cosine).fit(batch for batch in loader())
    with pytest.raises(ConfigError, match="train_step does not know"):
        quiet(Net(), scheduler=cosine).train_step([next(iter(loader()))])
    for wrong in (lambda o, n: None, lambda o, n: lr_scheduler.ReduceLROnPlateau(o)):
        with pytest.raises(ConfigError, match="counts updates"):
            quiet(Net(), scheduler=wrong).fit(loader())


def test_set_lr_straight_after_a_load_is_kept(tmp_path):
    first = quiet(Net(), scheduler=warm_up)
    first.on("post_step", lambda event: first.stop(), once=3)
    first.fit(data := loader(), steps=8)
    first.save(tmp_path)
    (resumed := quiet(Net(), scheduler=warm_up)).load(tmp_path)
    for trainer in (first, resumed):
        trainer.set_lr(0.005)
        seen = rates(trainer)
        trainer.fit(data, steps=8)
        assert seen == pytest.approx([0.005, 0.004, 0.003, 0.002, 0.001])


@pytest.mark.parametrize("factory", [cosine, warm_up, one_cycle])
def test_a_factory_that_overrides_set_lr_is_told_of(factory, caplog):
    (trainer := quiet(Net(), scheduler=factory)).set_lr(0.003)
    trainer.fit(loader(), steps=4)
    assert ("has chosen its own rates" in caplog.text) == (factory is one_cycle)


@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_fit_can_go_back_to_a_checkpoint_that_had_another_limit(saved_at, tmp_path):
    def linear(optimizer, steps):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    trainer, data, waiting = quiet(Net(), scheduler=linear), loader(), [tmp_path]
    if saved_at:
        trainer.fit(data, steps=saved_at)
    trainer.save(tmp_path)

    @trainer.on("between_steps")
    def go_back(event):
        if trainer.state.step == 4 and waiting:
            trainer.load(waiting.pop())

    seen = rates(trainer)
    trainer.fit(data, steps=8)
    steps = [*range(saved_at, 4), *range(saved_at, 8)]
    assert seen == pytest.approx([0.05 * (1 - step / 8) for step in steps])
