"""Under every backend, things mean what they mean on one process."""

import io
import math
from functools import partial
from operator import setitem
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import evtrain
from evtrain import ConfigError, per_rank, split
from evtrain.torch_internals import process_groups
from evtrain_plugins import ActivationCheckpointing, ClipNorm, Precision
from tests.helpers import (
    Net,
    adam,
    assert_ranks_agree,
    assert_same,
    clip_norm,
    dataset,
    groups,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    sgd,
    with_batch_norm,
)
from tests.sharding.backends import ALIKE, BACKENDS, WITH_VARIANTS, each, pack, under

pytestmark = pytest.mark.isolated
two_ranks = pytest.mark.ranks(2)
FLAT = ["zero1", "zero2", "zero3", "fairscale-fsdp"]


@two_ranks
@each(WITH_VARIANTS)
def test_a_veto_on_one_rank_at_any_signal_leaks_nothing(backend):
    trainer = under(backend, accumulate=2)
    for step, signal in enumerate(["pre_backward", "pre_step", "pre_optimizer_step"]):
        if trainer.world.rank == step % 2:
            trainer.veto(signal, lambda event: True, once=2 * step + 1)
    trainer.fit(loader(72))
    assert_same(trainer, plain_loop(Net(), loader(72), window=4, skip=[0, 2, 4]))


@pytest.mark.ranks(1)
@each(BACKENDS)
def test_a_window_that_is_broken_off_leaks_nothing(backend):
    trainer, data = under(backend, accumulate=2), loader(24)
    trainer.veto("pre_backward", lambda event: event.step == 1 and event.last)
    with (
        trainer.on("pre_backward", lambda event: 1 / 0, when=lambda e: e.step == 2 and e.last),
        pytest.raises(ZeroDivisionError),
    ):
        trainer.fit(data)
    trainer.fit(data)
    assert_same(trainer, plain_loop(Net(), loader(24), window=2, skip=[1]))


@two_ranks
@each(WITH_VARIANTS, soak=ALIKE)
def test_a_nan_batch_on_one_rank_is_dropped(backend):
    batches = list(loader(18))
    batches[3][0][0, 0] = math.nan
    trainer = under(backend)
    trainer.fit(split(batches))
    assert_same(trainer, plain_loop(Net(), loader(18), window=2, skip=[1]))


@two_ranks
@each(WITH_VARIANTS)
@pytest.mark.parametrize("way", ["set_grad", "p.grad"])
def test_a_handler_reads_true_gradients_and_its_edit_is_applied(backend, way):
    def edit(model):
        expected.append((model.head.weight.grad.cpu().clone(), clip_norm(math.inf)(model).item()))
        model.unmix.weight.grad.mul_(-3)
        expected.append(clip_norm(0.3)(model).item())

    trainer, seen, expected = under(backend, packs=[ClipNorm(0.3)], accumulate=2), [], []

    @trainer.on("pre_optimizer_step")
    def edit_sharded(event):
        seen.append((event.grad("head.weight").cpu(), event.grad_norm))
        if way == "set_grad":
            event.set_grad("unmix.weight", -3 * event.grad("mix.weight"))
        elif (gradient := event.model.unmix.weight.grad) is not None:
            gradient.mul_(-3)

    trainer.veto("pre_optimizer_step", lambda event: seen.append(event.grad_norm))
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=4, edit=edit))
    torch.testing.assert_close(seen, expected, atol=1e-6, rtol=1e-6)


@two_ranks
@each(BACKENDS)
def test_under_loss_scaling_a_handler_reads_unscaled_gradients_and_an_overflow_skips(backend):
    precision = Precision("16-mixed", initial_scale=256)
    trainer, batches = under(backend, packs=[precision]), list(loader(18))
    batches[2][1] *= 1e4
    biases = record(trainer, "pre_optimizer_step", lambda event: event.grad("head.bias").cpu())
    trainer.fit(split(batches))
    mse(model := Net(), dataset(18)[:6]).backward()
    torch.testing.assert_close(biases[0], model.head.bias.grad, atol=1e-3, rtol=0)
    assert (trainer.state.updates, precision.loss_scale.value()) == (2, 128)
    assert_same(trainer, plain_loop(Net(), loader(18), window=2, skip=[1]), 2e-4)


@two_ranks
@each(BACKENDS)
@pytest.mark.parametrize("signal", ["pre_optimizer_step", "post_optimizer_step"])
def test_one_rank_alone_may_read_the_norm(backend, signal):
    trainer, norms = under(backend, packs=[ClipNorm(0.01)], without=["nonfinite"]), []
    if trainer.world.rank == 1:
        trainer.on(signal, lambda event: norms.append(event.grad_norm))
    trainer.fit(loader(6))
    mse(model := Net(), dataset(6)[:]).backward()
    assert norms == [pytest.approx(clip_norm(1)(model).item())] * trainer.world.rank


@two_ranks
@each(BACKENDS, soak=ALIKE)
@pytest.mark.parametrize("order", [1, math.inf])
def test_other_norms(backend, order):
    trainer = under(backend, optimizer=sgd, packs=[ClipNorm(0.1, order)])
    trainer.fit(loader(12))
    expected = plain_loop(Net(), loader(12), window=2, optimizer=sgd, edit=clip_norm(0.1, order))
    assert_same(trainer, expected)


@two_ranks
@each(BACKENDS, soak=ALIKE)
def test_evaluating_and_predicting_between_fits_with_uneven_counts(backend):
    trainer, (x, y) = under(backend), dataset(13)[:]
    for epochs in (1, 2):
        trainer.fit(loader(), loader(13))
        expected = plain_loop(Net(), loader(), window=2, epochs=epochs).cpu()
        assert trainer.evaluate(loader(13))["loss"] == pytest.approx(mse(expected, (x, y)).item())
        torch.testing.assert_close(torch.cat(trainer.predict(loader(13))), expected(x))
    Net().load_state_dict(trainer.full_state_dict())


@two_ranks
@each(BACKENDS, soak=ALIKE)
def test_uneven_streams_with_batch_norm_are_as_under_ddp(backend):
    def run(backend):
        trainer = under(backend, with_batch_norm(), accumulate=2)
        trainer.fit(per_rank(list(loader(24))[: 3 + 2 * trainer.world.rank]))
        return trainer

    assert_same(sharded := run(backend), run("ddp"))
    assert_ranks_agree(sharded)


class Awkward(Net):
    """A scalar, a frozen layer, a layer that is never used, and one that is used at times."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.spare, self.rare = nn.Linear(3, 3), nn.Linear(3, 3)
        self.blocks[0].requires_grad_(False)

    def twice(self, x):
        return (self(x) + self(-x)) * self.temperature


@two_ranks
@each(WITH_VARIANTS)
def test_an_awkward_model_from_differently_seeded_ranks(backend):
    def loss(model, batch):
        x, y, rare = batch
        output = model.twice(x)
        return F.mse_loss(model.rare(output) if rare else output, y)

    # Only the first micro-batch of the second window uses `rare`, on both ranks.
    batches = [(*batch, index in (4, 5)) for index, batch in enumerate(loader(36))]
    trainer = under(backend, Awkward(evtrain.world().rank), loss, accumulate=2)
    trainer.fit(split(batches))
    optimizer = adam(expected := Awkward())
    for start in (0, 4, 8):
        optimizer.zero_grad()
        torch.stack([loss(expected, b) for b in batches[start : start + 4]]).mean().backward()
        optimizer.step()
    assert_same(trainer, expected)


@two_ranks
@each(BACKENDS)
def test_ranks_that_use_different_parameters_are_right_or_refused(backend):
    def build():
        torch.manual_seed(0)
        return nn.ParameterList(torch.randn(5, 3) for _ in range(2))

    def loss(experts, batch):
        return F.mse_loss(batch[0] @ experts[batch[2]], batch[1])

    batches = [(*batch, index) for index, batch in enumerate(loader(6))]
    trainer, expected = under(backend, build(), loss), build()
    if backend in ("ddp", "zero0", "zero1", "oss", "sddp"):
        trainer.fit(split(batches))
        (sum(loss(expected, batch) for batch in batches) / 2).backward()
        adam(expected).step()
    else:
        with pytest.raises(ConfigError, match="ranks used different parameters"):
            trainer.fit(split(batches))
    assert_same(trainer, expected)


@two_ranks
@each(WITH_VARIANTS)
def test_freezing_and_thawing_by_hand(backend):
    def change(model, step):
        model.first.requires_grad_(step >= 2)
        model.blocks[1].requires_grad_(step not in (1, 2))

    def changing_loss(model, batch):
        change(model, next(steps))
        return mse(model, batch)

    change(model := Net(), 0)
    trainer, steps = under(backend, model), iter(range(5))
    trainer.on("pre_step", lambda event: change(event.model, event.step))
    trainer.fit(loader(30))
    assert_same(trainer, plain_loop(Net(), loader(30), window=2, loss=changing_loss))


@two_ranks
@each(BACKENDS, soak=ALIKE)
def test_state_from_earlier_training_and_several_optimizers_carry_over(backend):
    def build():
        model = Net().to(evtrain.world().device)
        matrices, others = groups(model)
        optimizers = [
            torch.optim.Adagrad([matrices], eps=0.1),
            torch.optim.NAdam([others], eps=0.1),
        ]
        train(model, optimizers)
        return model, optimizers

    def train(model, optimizers):
        model.zero_grad()
        mse(model, [part.to(evtrain.world().device) for part in dataset(6)[:]]).backward()
        for optimizer in optimizers:
            optimizer.step()

    model, optimizers = build()
    trainer = quiet(model, mse, optimizers, packs=[pack(backend)])
    trainer.fit(loader(6))
    train(*(expected := build()))
    assert_same(trainer, expected[0])


@two_ranks
@each(["fsdp", "sddp"])
@pytest.mark.parametrize("before", [torch.float32, torch.bfloat16])
def test_only_state_that_had_its_weights_dtype_follows_it_into_16_bits(backend, before):
    model = Net().to(before)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model.parameters():
        optimizer.state[parameter]["sum"] = torch.ones(parameter.shape)
    trainer = quiet(model, mse, optimizer, packs=[pack(backend), "bf16-true"])
    trainer.fit(loader(6))
    dtypes = {state["sum"].dtype for state in optimizer.state.values()}
    assert dtypes == {torch.bfloat16 if before == torch.float32 else torch.float32}


class Sign(torch.optim.Optimizer):
    """Unknown to evtrain, and each entry goes its own way."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * parameter.grad.tanh()


@two_ranks
@each(BACKENDS)
@pytest.mark.parametrize("name", ["Sign", "Adafactor", "Muon"])
def test_an_optimizer_is_right_or_refused_if_it_needs_shapes(backend, name):
    def make(model):
        kind = Sign if name == "Sign" else getattr(torch.optim, name)
        # More iterations would amplify Muon's bf16 rounding, and test no more of the wiring.
        options = {"ns_steps": 1} if name == "Muon" else {}
        return kind([p for p in model.parameters() if p.ndim == 2], **options)

    if name != "Sign" and backend in FLAT:
        with pytest.raises(ConfigError, match=f"{name} needs whole parameters with their shapes"):
            under(backend, optimizer=make)
        return
    trainer = under(backend, optimizer=make)
    trainer.fit(loader(12))
    # Muon orthogonalises in bf16, whose rounding is 4e-3 of an update of 1e-3.
    tolerance = 5e-5 if name == "Muon" else 1e-6
    assert_same(trainer, plain_loop(Net(), loader(12), window=2, optimizer=make), tolerance)


@two_ranks
@each(BACKENDS, soak=ALIKE)
def test_activation_checkpointing_recomputes_and_changes_nothing(backend):
    def run(packs):
        model, calls = Net(), []
        for block in model.blocks:
            block.inner = nn.Sequential(block.inner, nn.BatchNorm1d(7), nn.Dropout(0.2))
            block.inner.register_forward_pre_hook(lambda *_: calls.append(1))
        trainer = under(backend, model, packs=packs)
        trainer.fit(loader(12))
        return trainer, len(calls)

    (saving, more), (plain, fewer) = run([ActivationCheckpointing()]), run([])
    assert (more, fewer) == (8, 4)
    assert_same(saving, plain)


@two_ranks
@each(BACKENDS[1:], soak=ALIKE)
def test_what_sharding_cannot_do_is_refused(backend):
    with pytest.raises(ConfigError, match="LBFGS works on all parameters as one vector"):
        under(backend, optimizer=lambda m: torch.optim.LBFGS(m.parameters())).fit(loader())
    trainer = under(backend)
    trainer.fit(loader(6))
    with pytest.raises(ConfigError, match="for another trainer"):
        quiet(trainer.model).fit(loader())
    with pytest.raises(ConfigError, match="both declare Sharding"):
        under(backend, packs=[pack("fsdp-offload")])


@two_ranks
@each(["fsdp", "zero3"])
def test_gathering_on_one_rank_alone_is_an_error_and_not_a_hang(backend):
    trainer = under(backend)
    trainer.fit(loader(6))
    call = trainer.full_state_dict if trainer.world.rank == 0 else partial(trainer.fit, loader())
    with pytest.raises(ConfigError, match=r"rank 0 is in full_state_dict\(\)"):
        call()


@two_ranks
@each(WITH_VARIANTS, soak=ALIKE)
def test_a_handler_that_clamps_a_weight(backend):
    def clamping_loss(model, batch):
        model.head.bias.data.clamp_(-0.05, 0.05)
        return mse(model, batch)

    trainer = under(backend)
    trainer.on("pre_step", lambda event: event.model.head.bias.data.clamp_(-0.05, 0.05))
    trainer.fit(loader(6))
    trainer.fit(loader(6))
    assert_same(trainer, plain_loop(Net(), loader(6), window=2, epochs=2, loss=clamping_loss))


@two_ranks
@each(["fsdp", "zero3", "fairscale-fsdp"])
def test_a_penalty_on_sharded_parameters_is_refused(backend):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(5, size)) for size in (5, 5, 3)))

    def penalised(model, batch):
        return mse(model, batch) + sum(p.square().sum() for p in model.parameters())

    trainer = quiet(build(), penalised, packs=[pack(backend)])
    with pytest.raises(ConfigError, match="outside its block's forward pass"):
        trainer.fit(loader())


@two_ranks
@each(["zero3", "fairscale-fsdp"])
@pytest.mark.parametrize("where", ["loss", "post_backward", "pre_optimizer_step", "post_step"])
def test_reading_a_parameter_that_is_not_gathered_is_refused(backend, where):
    def read(*_):
        with torch.no_grad():
            for way in ways if kept.shape != (7, 7) or not reads else ():  # ZeRO-3 may keep it
                with pytest.raises(ConfigError, match="outside its block's forward pass"):
                    way()
        reads.append(where)

    def loss(model, batch):
        value = mse(model, batch)
        return (where == "loss" and read()) or value

    model, reads = Net(), []
    kept = (block := model.blocks[0]).inner.weight
    ways = [
        lambda: nn.utils.get_total_norm(model.parameters()),
        lambda: [p.detach().norm() for p in block.parameters()],
        lambda: kept.data.abs().float().mean(),
        lambda: kept.cpu().tolist(),
        lambda: torch.save(kept.detach().clone(), io.BytesIO()),
    ]
    if backend == "fairscale-fsdp":  # ZeRO-3 refuses any change to an empty parameter
        ways += [lambda: kept.data.flip(0), lambda: kept.cumsum_(0), lambda: setitem(kept, 0, 1)]
    trainer = under(backend, model, loss)
    if "_" in where:
        trainer.on(where, read)
    trainer.fit(loader(12))
    read()
    assert len(reads) == 3
    expected = plain_loop(Net(), loader(12), window=2)
    assert_same(trainer, expected)
    torch.testing.assert_close(trainer.layout.whole_weight("unmix.weight"), expected.mix.weight)


@two_ranks
@each(["zero3", "fairscale-fsdp"])
def test_the_loss_may_still_describe_sharded_parameters(backend):
    def loss(model, batch):
        zero = sum(p.new_zeros(()) for p in model.parameters() if p.is_floating_point())
        return mse(model.requires_grad_(True), batch) + zero

    trainer = under(backend, loss=loss)
    trainer.fit(loader(18))
    assert_same(trainer, plain_loop(Net(), loader(18), window=2))


@two_ranks
@each(["zero3"])
def test_an_edit_of_a_parameter_that_is_not_there_is_refused(backend):
    trainer = under(backend)
    trainer.on("post_step", lambda event: nn.init.zeros_(event.model.first.weight))
    with pytest.raises(ConfigError, match=r"first\.weight was changed in place"):
        trainer.fit(loader())


@two_ranks
@each(["fairscale-fsdp"])
def test_fairscales_backward_hooks_do_not_pile_up(backend):
    from fairscale.nn import FullyShardedDataParallel as Unit

    hook, trainer = Unit._post_backward_hook, under(backend)
    with mock.patch.object(Unit, "_post_backward_hook", autospec=True, side_effect=hook) as calls:
        counts = record(trainer, "post_step", lambda event: calls.call_count)
        trainer.fit(loader(24))
    assert counts == [counts[0] * steps for steps in (1, 2, 3, 4)] != [0] * 4


@two_ranks
@each(WITH_VARIANTS, soak=ALIKE)
def test_a_last_window_of_one_whole_batch_a_rank_has_its_full_weight(backend):
    """The loss then goes into the backward pass unscaled, as the very tensor that was returned."""
    trainer = under(backend, optimizer=sgd, accumulate=2)
    trainer.fit(loader(18))
    assert_same(trainer, plain_loop(Net(), loader(18), window=4, optimizer=sgd))


@two_ranks
@each(["fsdp", "zero3", "fairscale-fsdp"])
def test_a_block_that_is_never_called_does_no_harm(backend):
    def build():
        model = Net()
        model.forward = lambda x: model.head(model.blocks[1](model.first(x)))
        return model

    trainer = under(backend, build())
    trainer.fit(loader(12))
    assert_same(trainer, plain_loop(build(), loader(12), window=2))


@two_ranks
@each(BACKENDS, soak=ALIKE)
def test_another_trainer_makes_no_more_process_groups(backend):
    under(backend).layout.shards()
    before = process_groups()
    under(backend).layout.shards()
    assert process_groups() == before


@two_ranks
@each(["fairscale-fsdp"])
def test_the_model_may_be_converted_and_back_between_fits(backend):
    (trainer := under(backend)).fit(loader(6))
    trainer.model.double().float()
    trainer.fit(loader(6))
    assert_same(trainer, plain_loop(Net(), loader(6), window=2, epochs=2))
