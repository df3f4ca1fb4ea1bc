import copy
import gc
import pickle
import random
import re

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from evtrain import Trace, on, wrap
from evtrain.trace.tensors import checksum, has_nan
from evtrain_plugins import Precision
from tests.helpers import Net, assert_same, loader, mse, plain_loop, quiet
from tests.trace.helpers import cli, named, traced

pytestmark = pytest.mark.cpu

NAN = float("nan")
EDITS = {
    "loss": lambda event: setattr(event, "loss", event.loss * 2),
    "weights": lambda event: event.model.first.bias.data.neg_(),
    "lr": lambda event: event.trainer.optimizers[0].param_groups[1].update(lr=0.5),
    "batch": lambda event: setattr(event, "batch", event.batch[::-1]),
    "random.torch": lambda event: torch.rand(1),
    "random.python": lambda event: random.random(),
    "random.numpy": lambda event: numpy.random.rand(),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_change_is_put_down_to_its_author_alone(name):
    trace = Trace(watch=True)
    trainer = quiet(Net(), packs=[trace])
    trainer.on("pre_backward", lambda event: None, name="innocent")
    trainer.on("pre_backward", EDITS[name], name="author")
    trainer.on("pre_backward", lambda event: None, name="innocent")
    trainer.fit(loader(), steps=1)
    assert [change.name for change in named(trace, "author")[0].changes] == [name]
    assert [span.changes for span in named(trace, "innocent")] == [(), ()]


def test_a_wrapper_owns_what_it_does_before_and_after_proceeding():
    @wrap("optimizer_step")
    def around(event, proceed):
        event.gradients.scale(0.5)
        proceed()
        event.model.head.bias.data.add_(1)

    trace = traced(None, around, watch=True, steps=1)
    halved, shifted = named(trace, "around")[0].changes
    assert (halved.name, halved.size / halved.size_before) == ("gradients", 0.5)
    assert (shifted.name, shifted.parts) == ("weights", ("head.bias",))
    assert [change.name for change in named(trace, "fused.step")[0].changes] == ["weights"]


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Between(nn.Module):
    def __init__(self):
        super().__init__()
        self.after = nn.Tanh()

    def forward(self, x):
        return self.after(x * NAN)


def around(layer):
    return nn.Sequential(nn.Linear(5, 7), layer, nn.Linear(7, 3))


@on("post_backward")
def poison(event):
    event.model[0].bias.grad[0] = NAN


@on("pre_backward")
def penalty(event):
    event.loss = event.loss + (event.model[0].bias * 0).sqrt().sum()


@pytest.mark.parametrize(
    ("layer", "options", "source"),
    [
        (Between(), {}, "it comes from module 1 (Between)"),
        (
            Through(lambda x: (x * 0).sqrt()),
            {},
            "the backward pass of module 1 (Through), in MulBackward0",
        ),
        (nn.Tanh(), {"loss": lambda m, b: mse(m, b) * NAN}, "it comes from the loss function"),
        (nn.Tanh(), {"packs": [poison]}, "on post_backward put it in the gradients"),
        (nn.Tanh(), {"packs": [penalty]}, "the backward pass of handler penalty"),
    ],
    ids=["between modules", "backward", "loss", "handler", "added term"],
)
def test_the_source_of_a_nan_is_named(tmp_path, layer, options, source):
    options = {**options, "packs": [*options.get("packs", []), Trace(tmp_path, watch=True)]}
    quiet(around(layer), **options).fit(loader(), steps=2)
    assert re.search(f"First NaN: at step 1 .*{re.escape(source)}", cli("summary", tmp_path).out)


@pytest.mark.ranks(2)
def test_a_nan_in_one_ranks_batch_is_not_blamed_on_the_rank_that_it_reaches(tmp_path):
    data = loader(12)
    data.dataset.tensors[0][9, 0] = NAN
    trainer = quiet(Net(), packs=[Trace(tmp_path, watch=True)])
    trainer.fit(data)
    trainer.world.barrier()
    assert "at step 2 on rank 1, it comes from the batch." in cli("summary", tmp_path).out


def test_a_mask_of_infinities_is_no_nan():
    masked = nn.Sequential(
        Through(lambda x: x.masked_fill(torch.arange(7) > 3, -torch.inf)), nn.Softmax(-1)
    )
    trace = traced(model=around(masked), watch=True)
    assert any("changed" in each for each in trace.records())
    assert not any("nan" in each for each in trace.records())


def recomputed(model, batch):
    return checkpoint(lambda *parts: mse(model, parts), *batch, use_reentrant=False)


needs_a_cast = pytest.mark.xfail(
    torch.__version__ < "2.13", reason="mse_loss is recomputed on two dtypes", strict=True
)


@pytest.mark.parametrize(
    "packs",
    [[], [Precision("bf16-mixed")], pytest.param([Precision("bf16-true")], marks=needs_a_cast)],
    ids=str,
)
def test_watching_leaves_dropout_recomputation_and_precision_bit_for_bit(packs):
    def fit(*more):
        torch.manual_seed(0)
        trainer = quiet(around(nn.Dropout()), recomputed, packs=[*copy.deepcopy(packs), *more])
        trainer.fit(loader(shuffle=True))
        return trainer

    assert_same(fit(Trace(watch=True)), fit(), tolerance=0)


def test_watching_leaves_sparse_gradients_bit_for_bit():
    def fit(*packs):
        torch.manual_seed(0)
        model, batches = nn.Embedding(4, 8, sparse=True), list(torch.randint(4, (12, 32)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss = lambda model, batch: (model(batch) * torch.randn(32, 8)).sin().mean()  # noqa: E731
        trainer = quiet(model, loss, optimizer, packs=packs, accumulate=3, without=["nonfinite"])
        trainer.fit(batches)
        return trainer

    assert_same(fit(Trace(watch=True)), fit(), tolerance=0)


def test_a_watched_model_can_be_pickled_in_the_middle_of_a_forward_pass():
    pickles = []

    @wrap("forward")
    def snapshot(event, proceed):
        pickles.append(pickle.dumps(event.model))
        proceed()

    gc.collect()
    hooks = len(nn.modules.module._global_forward_hooks)
    traced(None, snapshot, watch=True, steps=1)
    assert_same(pickle.loads(pickles[0]), Net(), tolerance=0)
    assert len(nn.modules.module._global_forward_hooks) == hooks


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_model_stays_one_graph_that_is_compiled_once():
    gc.collect()  # an earlier trace that ended in between would change the hooks
    graphs, model = [], Net()
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    traced(model=model, watch=True, chosen=range(1, 3))
    assert len(graphs) == 1
    assert "isnan" not in graphs[0].code
    assert_same(model, plain_loop(Net(), loader(24), skip=range(4, 8)))


def test_a_sharded_layout_is_read_through_its_pieces_alone():
    @wrap("prepare")
    def shard(event, proceed):
        layout = proceed()
        halves = [piece.flatten()[::2] for piece in layout.weights()]
        layout.sharded, layout.weights = True, lambda: halves

    @on("pre_step")
    def edit(event):
        event.model.first.weight.data[0, 1 - event.step] = 5

    others, own = named(traced(None, shard, edit, watch=True, steps=2), "edit")
    assert others.changes == ()
    assert own.changes[0].parts == ("piece 0",)


def test_a_checksum_depends_on_the_entries_and_their_order_alone():
    matrix = torch.arange(6.0).reshape(2, 3)
    assert checksum(matrix.t()) == checksum(matrix.t().contiguous()) != checksum(matrix)
    assert checksum(matrix[:1, 1]) == checksum(torch.tensor(1.0))
    odd = [matrix.bfloat16(), matrix > 2, matrix.cfloat().conj(), matrix[:0]]
    assert len(set(map(checksum, odd))) == len(odd)


def test_tensors_without_memory_are_not_read():
    freed = torch.full((4,), NAN)
    assert has_nan({"nested": [freed]})
    freed.untyped_storage().resize_(0)
    assert not has_nan([freed, torch.empty(2, device="meta")])
    assert torch.vmap(lambda row: row + has_nan(row))(torch.ones(2)).tolist() == [1, 1]
