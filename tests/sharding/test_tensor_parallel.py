"""A model that is divided among ranks trains as it does on one process."""

import random
from argparse import Namespace
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import evtrain
from evtrain import ConfigError
from evtrain.cli import demo
from evtrain_plugins import (
    EMA,
    SAM,
    ActivationCheckpointing,
    ClipNorm,
    Compile,
    CSVLogger,
    Float8,
    Precision,
    Pretrained,
    TensorParallel,
)
from evtrain_plugins.tensor_parallel import across_all_ranks
from tests.conftest import on_ranks
from tests.helpers import adam, assert_same, clip_norm, plain_loop, quiet, record, sgd
from tests.sharding.backends import pack
from tests.sharding.divided import (
    GPT,
    Block,
    build,
    divided,
    from_transformers,
    meshes,
    next_token,
    texts,
)
from tests.sharding.test_matrix import TOLERANCES

soak = pytest.mark.soak


def soaked(*values):
    return [pytest.param(value, marks=soak) for value in values]


def plain(trainer, model, **options):
    window = trainer.accumulate * trainer.mesh.data_size
    return plain_loop(model, texts(), window=window, loss=next_token, **options)


def assert_copies_agree(trainer):
    """`full_state_dict` takes each from one rank, and so could not tell."""
    pieces = {(n, s.region): s.weight.cpu().tolist() for n, s in trainer.layout.shards().items()}
    for theirs in trainer.world.all_gather(pieces):
        assert all(pieces[key] == theirs[key] for key in pieces.keys() & theirs.keys())


def check_parity(backend, kind, accumulate=2):
    trainer = divided(build(kind), backend, packs=[ClipNorm(0.5)], accumulate=accumulate)
    trainer.fit(texts())  # which ends with one row, and nothing for the other replica
    expected = plain(trainer, build(kind), edit=clip_norm(0.5))
    assert_same(trainer, expected)
    assert_copies_agree(trainer)
    shards = trainer.layout.shards()
    parts = 2 * (trainer.mesh.data_size if backend in ("fsdp", "offload") else 1)
    for name in (name for name in shards if name.endswith(("q.weight", "o_proj.weight"))):
        assert shards[name].weight.untyped_storage().nbytes() == 16 * 16 * 4 // parts
    whole = [texts().dataset[:][0].to(trainer.device)]
    assert trainer.evaluate(texts())["loss"] == pytest.approx(next_token(expected, whole).item())
    return trainer, expected


@meshes()
@pytest.mark.parametrize("kind", [*soaked("llama"), "qwen3"])
def test_a_transformers_model_follows_its_own_plan(backend, kind):
    trainer, expected = check_parity(backend, kind)
    prompt = torch.tensor([[3, 4, 5]], device=trainer.device)
    ours, theirs = (m.generate(prompt, max_new_tokens=3) for m in (trainer.model, expected))
    assert torch.equal(ours, theirs)


@meshes("fsdp")
def test_a_model_written_by_hand(backend):
    trainer, expected = check_parity(backend, "gpt")
    logits = expected(texts().dataset[:][0].to(trainer.device)).cpu()
    torch.testing.assert_close(torch.cat(trainer.predict(texts())), logits)


@soak
@pytest.mark.parametrize(
    ("world_size", "backend", "accumulate"),
    [(2, "fsdp", 2), (4, "hybrid", 1), (4, "hybrid", 2), (4, "offload", 2)],
)
def test_other_ways_to_shard(backend, accumulate):
    check_parity(backend, "gpt", accumulate)


LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 4, "num_key_value_heads": 4, "first_k_dense_replace": 2}


@soak
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["phi3", "gemma3_text", "olmo2", "mixtral", "deepseek_v3"])
def test_the_other_styles_of_transformers(kind):
    def model():
        return from_transformers(kind, **(LATENT if kind == "deepseek_v3" else {}))

    trainer = divided(model(), packs=[ClipNorm(0.5)], accumulate=2)
    trainer.fit(texts())
    assert_same(trainer, plain(trainer, model(), edit=clip_norm(0.5)))


@soak
@meshes()
def test_lora_layers_are_divided_with_their_base(backend):
    peft = pytest.importorskip("peft")

    def model():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(build("llama"), config)

    trainer = divided(model(), backend, packs=[ClipNorm(0.5)], accumulate=2)
    trainer.fit(texts())
    assert_same(trainer, plain(trainer, model(), edit=clip_norm(0.5)))


@meshes()
@pytest.mark.parametrize("precision", ["bf16-mixed", *soaked("16-mixed", "bf16-true")])
def test_precisions(backend, precision):
    packs = [ClipNorm(0.5), Precision(precision, initial_scale=1024)]
    trainer = divided(GPT(), backend, packs=packs, accumulate=2)
    trainer.fit(texts())
    actual = {name: value.float() for name, value in trainer.full_state_dict().items()}
    expected = plain(trainer, GPT(), edit=clip_norm(0.5))
    # The norms' weights are near 1, where 16 bits round twice as coarsely as the matrix allows for.
    assert_same(actual, expected, TOLERANCES[precision] * (2 if "true" in precision else 1))


OPTIMIZERS = {
    "sgd": sgd,
    "foreach": lambda model: torch.optim.AdamW(model.parameters(), 0.05, eps=0.1, foreach=True),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.05, eps=0.1, fused=True),
    "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), eps=0.1, foreach=True),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters(), eps=(1e-3, 1e-3)),
}


@meshes()
@pytest.mark.parametrize("name", ["foreach", *soaked("sgd", "fused", "rmsprop", "adafactor")])
def test_an_optimizer_holds_divided_and_whole_tensors_and_resumes(backend, name, tmp_path):
    first, second = (
        divided(GPT(), backend, OPTIMIZERS[name], without=["fused"], accumulate=2) for _ in range(2)
    )
    first.fit(texts(), steps=1)
    first.save(tmp_path)
    second.load(tmp_path)
    second.fit(texts(), epochs=1)
    assert_same(second, plain(second, GPT(), optimizer=OPTIMIZERS[name]))


@meshes()
def test_gradients_can_be_read_changed_and_vetoed(backend):
    def edit(model):
        seen.append((model.blocks[0].down.weight.grad.clone(), clip_norm(1e9)(model)))
        model.blocks[0].down.weight.grad *= ramp

    def listen(event):
        if event.step != 1:
            heard.append((event.grad("blocks.0.down.weight"), event.grad_norm))
        event.set_grad("blocks.0.down.weight", event.grad("blocks.0.down.weight") * ramp)

    trainer, seen, heard = divided(GPT(), backend), [], []
    ramp = torch.linspace(0, 2, 22, device=trainer.device)
    trainer.on("pre_optimizer_step", listen)
    is_last = trainer.world.rank == trainer.world.size - 1
    trainer.veto("pre_optimizer_step", lambda event: "no" if is_last and event.step == 1 else None)
    trainer.fit(texts())
    assert_same(trainer, plain(trainer, GPT(), edit=edit, skip=[1]), 2e-6)
    for (ours, norm), (theirs, expected) in zip(heard, seen, strict=True):
        torch.testing.assert_close(ours, theirs)
        assert norm == pytest.approx(expected.item(), rel=1e-5)


@meshes()
def test_freezing_averaging_and_recomputing(backend):
    def drop(model):
        if len(averages) < 2:
            for parameter in model.blocks[0].parameters():
                parameter.grad = None
        averages.append(model.blocks[1].up.weight.detach().clone())

    model, averages = GPT(), []
    model.blocks[0].requires_grad_(False)
    trainer = divided(model, backend, packs=[ema := EMA(0.5), ActivationCheckpointing()])
    trainer.fit(data := texts(), steps=2)
    trainer.unfreeze("blocks.0")
    trainer.fit(data, epochs=1)
    expected = plain(trainer, GPT(), edit=drop)
    assert_same(trainer, expected)
    average = averages[0]
    for weight in [*averages[1:], expected.blocks[1].up.weight.detach()]:
        average = average.lerp(weight, 0.5)
    torch.testing.assert_close(ema.full_state_dict()["blocks.1.up.weight"], average.cpu())


@soak
@meshes()
@pytest.mark.parametrize("kind", ["gpt", "qwen3"])
def test_compiled_and_traced(backend, kind, tmp_path):
    from evtrain.trace import Trace

    packs = [Compile(backend="aot_eager", fullgraph=backend == "ddp")]
    packs += [Trace(tmp_path), ClipNorm(0.5), *[ActivationCheckpointing()] * (kind == "gpt")]
    trainer = divided(build(kind), backend, packs=packs, accumulate=2)
    trainer.fit(texts())
    assert "compiled graphs in a pass" in trainer.explain()
    assert_same(trainer, plain(trainer, build(kind), edit=clip_norm(0.5)))


@soak
@pytest.mark.ranks(2)
def test_a_compiled_block_recomputes_its_dropout():
    def train(*packs):
        trainer = divided(GPT(dropout=0.5), packs=packs)
        trainer.fit(texts())
        return trainer

    compiled = train(Compile(backend="aot_eager", fullgraph=True), ActivationCheckpointing())
    assert_same(compiled, train(), 1e-5)


@pytest.mark.ranks(2)
def test_a_gradient_penalty_reaches_the_divided_layers():
    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    def train(*packs):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
        optimizer, x = torch.optim.SGD(model.parameters(), lr=1), torch.randn(2, 4)
        if not packs:
            penalty(model, x).backward()
            optimizer.step()
            return model.state_dict()
        (trainer := quiet(model, penalty, optimizer, packs=packs)).train_step([x])
        return trainer.full_state_dict()

    parallel = TensorParallel(2, {"0": "colwise", "2": "rowwise"})
    if torch.__version__ < "2.13":
        with pytest.raises(ConfigError, match="create_graph"):
            train(parallel)
    else:
        torch.testing.assert_close(train(parallel), train())


class Masked(Block):
    """It notes its masks, of a tensor that all ranks have whole and of one that they divide."""

    def forward(self, x):
        hidden = self.up(x)
        whole, part = self.dropout(x.type_as(hidden)), self.dropout(hidden)
        self.masks += [[(each == 0).tolist() for each in (whole, part)]]
        return super().forward(whole + self.down(part))


@meshes()
@pytest.mark.parametrize("packs", [[], *soaked(["capture"])])
def test_each_rank_drops_its_own_entries_of_a_divided_tensor(backend, packs):
    model = GPT(dropout=0.5, block=Masked)
    model.blocks[0].masks = model.blocks[1].masks = masks = []
    trainer = divided(model, backend, packs=packs)
    trainer.fit(texts(4), steps=1)
    masks.clear()  # the first pass also checks the plan, without dropout
    trainer.fit(texts(24))
    (whole, parts), (same, others) = (
        zip(*m, strict=True) for m in trainer.world.all_gather(masks)[:2]
    )
    assert whole == same
    assert len(set(map(str, parts + others))) == 2 * len(masks) >= 20


@meshes()
def test_attention_dropout_differs_between_heads_and_is_recomputed_and_resumed(backend, tmp_path):
    def build(*packs):
        model = from_transformers("qwen3", attention_dropout=0.5)
        # With one position, a head's output is zero exactly if its only weight was dropped.
        model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
            lambda layer, inputs: dropped.append((inputs[0][:, 0] == 0).tolist())
        )
        return divided(model, backend, packs=packs)

    dropped, data = [], texts(24, 4)
    (expected := build()).fit(data, steps=2)
    first, second, *_ = expected.world.all_gather(dropped)
    assert all(ours != theirs for ours, theirs in zip(first, second, strict=True))
    (stopped := build()).fit(texts(24, 4), steps=1)
    stopped.save(tmp_path / "saved")
    # A logger counts the first step's operations, so Python sees those of the backward pass.
    (resumed := build(ActivationCheckpointing(), CSVLogger(tmp_path / "log"))).load(
        tmp_path / "saved"
    )
    resumed.fit(texts(24, 4), steps=2)
    assert_same(resumed, expected, 0)
    assert_copies_agree(resumed)


@soak
@pytest.mark.ranks(2)
@pytest.mark.parametrize("recomputed", [False, True])
def test_attention_dropout_in_a_compiled_block(recomputed):
    def train(*packs):
        trainer = divided(from_transformers("qwen3", attention_dropout=0.5), packs=packs)
        trainer.fit(texts(8))
        return trainer

    torch.compiler.reset()
    compiled = train(Compile(backend="aot_eager"), *[ActivationCheckpointing()] * recomputed)
    assert_same(compiled, train(), 1e-5)
    assert recomputed or "compiled graphs in a pass" in compiled.explain()


@soak
@pytest.mark.parametrize("world_size", [4])
def test_a_group_of_four():
    def model():
        return from_transformers("qwen3", num_key_value_heads=4, tie_word_embeddings=True)

    trainer = quiet(model(), next_token, packs=[TensorParallel(4), ClipNorm(0.5)], accumulate=2)
    trainer.fit(texts())
    assert_same(trainer, plain(trainer, model(), edit=clip_norm(0.5)))


@soak
@pytest.mark.ranks(2)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_with_inductor(dropout):
    def train(*packs):
        trainer = divided(from_transformers("qwen3", attention_dropout=dropout), packs=packs)
        trainer.fit(texts(12))
        return trainer

    torch.compiler.reset()
    assert_same(compiled := train(Compile(), ClipNorm(0.5)), train(ClipNorm(0.5)), 1e-5)
    assert "compiled graphs in a pass" in compiled.explain()


@soak
@pytest.mark.ranks(2)
def test_sam_climbs_by_the_global_norm():
    trainer, model = divided(GPT(), packs=[SAM()]), GPT()
    whole = quiet(model, next_token, adam(model), packs=[SAM()])
    trainer.fit(texts(12, 4))
    whole.fit(texts(12, 2))
    assert_same(trainer, whole)


class Noisy:
    """Augmentation by the global generators, or by one that is this rank's own."""

    def __init__(self, private):
        self.rows, self.draw = texts().dataset, random.Random() if private else random

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return [self.rows[index][0].roll(self.draw.randrange(7))]


@meshes()
@pytest.mark.parametrize("private", [False, True])
def test_ranks_that_were_seeded_apart_get_the_same_batches_and_dropout(backend, private):
    rank = evtrain.world().rank
    random.seed(rank)
    trainer = divided(GPT(seed=rank, dropout=0.5), backend)
    assert_same(trainer, GPT(seed=0), tolerance=0)
    trainer.on("post_step", lambda event: torch.manual_seed(rank + 10 * event.step) and None)
    seen = record(trainer, "pre_backward", lambda e: (e.batch[0].tolist(), e.loss.item()))
    trainer.fit(DataLoader(Noisy(private), 2, shuffle=True))
    everyones = trainer.world.all_gather(seen)
    assert everyones[0::2] == everyones[1::2]
    assert_copies_agree(trainer)


@meshes()
def test_rounding_that_differs_between_the_ranks_does_not_add_up(backend):
    def loss(model, batch):
        return next_token(model, batch) + 1e-5 * rank * model.positions.sum()

    rank = evtrain.world().rank % 2
    trainer = divided(GPT(), backend, loss=loss)
    trainer.fit(texts())
    assert_copies_agree(trainer)


@meshes()
def test_a_model_from_the_meta_device_is_loaded_and_exported(backend, tmp_path):
    source, world = build("qwen3"), evtrain.world()
    if world.rank == 0:
        source.save_pretrained(tmp_path / "source")
    world.barrier()
    with TensorParallel(2).init_context():
        model = build("qwen3")
    trainer = divided(model, backend, packs=[Pretrained(tmp_path / "source"), ClipNorm(0.5)])
    trainer.fit(texts(), steps=2)
    trainer.export(tmp_path / "out")
    batches = list(texts())[: 2 * trainer.mesh.data_size]
    plain_loop(source, batches, window=world.size // 2, loss=next_token, edit=clip_norm(0.5))
    assert_same(type(source).from_pretrained(tmp_path / "out"), source)
    with pytest.raises(ConfigError, match=r"needs whole weights"):
        model.save_pretrained(tmp_path / "shards")


def hop(folder, steps, backend=None):
    model = GPT()
    packs = [ClipNorm(0.5)]
    if backend in ("ddp", "fsdp"):
        trainer = divided(model, backend, packs=packs)
    else:
        trainer = quiet(model, next_token, packs=[*packs, *([pack(backend)] if backend else [])])
    if folder.exists():
        trainer.load(folder)
    trainer.accumulate = 2 // trainer.mesh.data_size
    trainer.fit(texts(40), steps=steps)
    trainer.save(folder)
    batches = list(texts(40))[: 2 * steps]
    assert_same(trainer, plain_loop(GPT(), batches, window=2, loss=next_token, edit=clip_norm(0.5)))


def test_a_run_hops_from_one_process_to_two_by_two_to_zero3_and_back(tmp_path):
    pytest.importorskip("deepspeed")
    hop(tmp_path / "run", 2)
    on_ranks(4, hop, folder=tmp_path / "run", steps=4, backend="fsdp")
    on_ranks(2, hop, folder=tmp_path / "run", steps=6, backend="zero3")
    on_ranks(2, hop, folder=tmp_path / "run", steps=8, backend="ddp")
    hop(tmp_path / "run", 10)


@soak
@meshes()
def test_the_meta_device_gives_the_weights_that_it_gives_a_whole_model(backend):
    with TensorParallel(2).init_context():
        model, twin = build("llama"), build("llama")
    trainer, whole = divided(model, backend), quiet(twin, next_token)
    for each in (trainer, whole):
        torch.manual_seed(0)
        assert each.layout
    assert_same(trainer, whole, tolerance=0)


class Clamping(Block):
    def forward(self, x):
        for layer in (self.up, self.down):
            layer.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@meshes()
def test_a_forward_pass_may_change_a_divided_weight(backend):
    trainer = divided(GPT(block=Clamping), backend)
    trainer.fit(texts())
    assert_same(trainer, plain(trainer, GPT(block=Clamping)))


@soak
@meshes()
@pytest.mark.parametrize("name", ["capture", "auto-microbatch", "summary", "spike-guard"])
def test_packs_that_change_no_result(backend, name):
    trainer = divided(GPT(), backend, packs=[name, ClipNorm(0.5)])
    trainer.fit(texts(), epochs=2)
    assert_same(trainer, plain(trainer, GPT(), epochs=2, edit=clip_norm(0.5)), 2e-6)


@soak
@meshes()
def test_divided_layers_multiply_in_float8(backend):
    pytest.importorskip("torchao")

    def losses(*packs):
        model = from_transformers("llama", hidden_size=64, intermediate_size=128, head_dim=16)
        trainer = divided(model, backend, packs=["bf16-mixed", *packs, ClipNorm(0.5)])
        seen = record(trainer, "pre_backward", lambda event: event.loss.item())
        trainer.fit(texts(16, 4), epochs=2)
        assert_copies_agree(trainer)
        return seen

    if evtrain.world().device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 hardware")
    narrow, expected = losses(Float8("model.layers")), losses()
    assert narrow != expected
    assert narrow == pytest.approx(expected, rel=0.05)


def demo_losses(*packs):
    seen = []
    listen = evtrain.on("pre_backward")(lambda event: seen.append(event.loss.item()))
    with mock.patch.object(demo, "sample", return_value=""):
        demo.run(Namespace(steps=2, text=None, pack=[*packs, listen]))
    return seen


@soak
@pytest.mark.ranks(2)
def test_the_demo_has_a_plan():
    # Each of two replicas runs one of the micro-batches that a divided model runs in turn.
    rank = evtrain.world().rank
    assert demo_losses(across_all_ranks())[rank::2] == pytest.approx(demo_losses(), rel=1e-5)


@pytest.mark.ranks(2)
def test_a_penalty_on_all_weights():
    def loss(model, batch, gather=True):
        terms = [parameter.square().sum() for parameter in model.parameters()]
        terms = [t.full_tensor() if gather and hasattr(t, "full_tensor") else t for t in terms]
        return next_token(model, batch) + 0.01 * sum(terms)

    with pytest.raises(ConfigError, match=r"Call full_tensor\(\) on that term"):
        divided(GPT(), loss=lambda model, batch: loss(model, batch, False)).fit(texts())
    trainer = divided(GPT(), loss=loss)
    losses = record(trainer, "post_step", lambda event: event.metrics["loss"])
    trainer.fit(texts())
    assert losses[0] == pytest.approx(loss(GPT(), next(iter(texts()))).item(), rel=1e-5)
    assert_same(trainer, plain_loop(GPT(), texts(), loss=loss))


@meshes("ddp")
def test_a_loss_that_gathers_sees_each_batch_once(backend):
    def over_the_window(model, batch, gather=lambda rows: [rows]):
        rows = torch.cat(gather(model(batch[0]).mean(1)))
        return (rows @ rows.T).logsumexp(1).mean()

    def by(peers):
        gather = lambda rows: peers().all_gather(rows, differentiable=True)  # noqa: E731
        return lambda model, batch: over_the_window(model, batch, gather)

    trainer = divided(build("gpt"), backend, loss=by(lambda: trainer.mesh), weight="rows")
    trainer.fit(texts(8))
    size = trainer.mesh.data_size
    assert_same(trainer, plain_loop(build("gpt"), texts(8), window=size, loss=over_the_window))
    assert trainer.mesh.reduce(torch.ones(())) == trainer.mesh.reduce(1) == size
    with pytest.raises(ConfigError, match=r"count each batch 2 times.*trainer.mesh.all_gather"):
        trainer.evaluate(texts(8), by(evtrain.world))
