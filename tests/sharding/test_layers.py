"""Ordinary layers train under every backend, or are refused by name."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from evtrain import ConfigError
from tests.helpers import Block, Net, assert_same, loader, mse, plain_loop
from tests.sharding.backends import ALIKE, each, under

pytestmark = pytest.mark.ranks(2)
SHARDED = ["fsdp", "zero0", "zero1", "zero2", "zero3", "sddp", "fairscale-fsdp"]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def in_place_after():
    layers = [nn.Unflatten(1, (1, 5)), nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 3)]
    return nn.Sequential(*layers, nn.Flatten())


def in_place_before():
    blocks = (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(7, n)) for n in (7, 3))
    return nn.Sequential(nn.Linear(5, 7), *blocks)


def channels_last():
    layers = [nn.Linear(5, 18), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 4, 3), nn.Conv2d(4, 3, 1)]
    return nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)


def old_weight_norm():
    last = nn.utils.spectral_norm(nn.Linear(7, 3))
    return nn.Sequential(nn.utils.weight_norm(nn.Linear(5, 7)), nn.Tanh(), last)


class Extra(Net):
    def __init__(self, value):
        super().__init__()
        self.extra = nn.Parameter(value)

    def forward(self, x):
        return super().forward(x) * (1 + self.extra.abs().sum())


class Pairs(nn.Module):
    """Complex numbers as real pairs, after parameters of odd sizes."""

    def __init__(self):
        super().__init__()
        self.odd = nn.ParameterList(torch.ones(1) for _ in range(3))
        self.pairs = nn.ParameterList(torch.randn(5, 3, 2) for _ in range(2))

    def forward(self, x):
        weight = torch.mul(*map(torch.view_as_complex, self.pairs))
        return (x.to(weight) @ weight).abs() * sum(self.odd) / 9


class Summed(nn.Module):
    """Autograd gives both parameters views of the same gradient."""

    def __init__(self):
        super().__init__()
        self.terms = nn.ParameterList(torch.randn(15) for _ in range(2))

    def forward(self, x):
        return x @ (self.terms[0].view(5, 3) + self.terms[1].view(5, 3))


class Table(nn.Module):
    """Its layers only hold weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 7), nn.Linear(7, 3)])

    def forward(self, x):
        for layer in self.layers:
            x = F.linear(x, layer.weight, layer.bias).tanh()
        return x


class Reaching(Net):
    def forward(self, x):
        return self.head(self.blocks[0].inner(self.first(x)))


class Direct(Net):
    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0].forward(self.first(x))))


class Handing(Block):
    """It hands out its weight, and keeps a term that it computes after its output."""

    def forward(self, x):
        output = super().forward(x)
        self.term = self.inner(output).square()
        return output, self.inner.weight, self.inner.bias.detach()


class Boxing(Block):
    def forward(self, x):
        return SimpleNamespace(x=super().forward(x))


class Unpacking(Net):
    def __init__(self, kind):
        super().__init__()
        self.blocks = nn.ModuleList([kind(), kind()])

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            out = block(x)
            x = out.x if hasattr(out, "x") else out[0] @ out[1] + out[2] + block.term
        return self.head(x)


def in_doubles(model, batch):
    return mse(model, [part.double() for part in batch])


def penalised(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return mse(model, batch) + slope.square().mean()


def adversarial(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(mse(model, (x, batch[1])), x)
    return mse(model, (x.detach() + 0.1 * slope.sign(), batch[1]))


CASES = {
    "in_place_after": (in_place_after, mse),
    "in_place_before": (in_place_before, mse),
    "channels_last": (channels_last, mse),
    "old_weight_norm": (old_weight_norm, mse),
    "empty": (lambda: Extra(torch.empty(0, 3)), mse),
    "scalar": (lambda: Extra(torch.tensor(0.5)), mse),
    "complex": (lambda: Extra(torch.tensor([0.1 + 0.2j, 0.3j, 0.1])), mse),
    "pairs": (Pairs, mse),
    "float64": (lambda: Net().double(), in_doubles),
    "summed": (Summed, mse),
    "handing": (lambda: Unpacking(Handing), mse),
    "boxing": (lambda: Unpacking(Boxing), mse),
    "table": (Table, mse),
    "reaching": (Reaching, mse),
    "direct": (Direct, mse),
    "penalised": (Net, penalised),
    "adversarial": (Net, adversarial),
}
REFUSED = {
    ("in_place_before", "fsdp"): r"1\.0 changes a block's input in place.*inplace=False",
    ("empty", "fairscale-fsdp"): "extra is empty",
    ("reaching", "fsdp"): r"blocks\.0\.inner uses a parameter outside its block",
    ("reaching", "fairscale-fsdp"): r"blocks\.0\.inner is used outside its block",
    **{("complex", name): "extra is torch.complex64.*view_as_complex" for name in SHARDED},
    **{("float64", n): r"\w is torch.float64.*DDP" for n in SHARDED if n not in ("fsdp", "sddp")},
}


@pytest.mark.ranks(1)
@pytest.mark.isolated
@each(["fairscale-fsdp"])
def test_a_scalar_on_one_rank(backend):
    trainer = under(backend, Extra(torch.tensor(0.5)), optimizer=sgd)
    trainer.fit(loader(9))
    assert_same(trainer, plain_loop(Extra(torch.tensor(0.5)), loader(9), optimizer=sgd))


@each(SHARDED, soak=ALIKE)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_it_trains_or_is_refused_by_name(backend, case):
    def build():
        torch.manual_seed(0)
        return CASES[case][0]()

    loss = CASES[case][1]
    if message := REFUSED.get((case, backend)):
        with pytest.raises(ConfigError, match=message):
            under(backend, build(), loss, sgd).fit(loader(18))
        return
    trainer = under(backend, build(), loss, sgd)
    trainer.fit(loader(18))
    assert_same(trainer, plain_loop(build(), loader(18), window=2, optimizer=sgd, loss=loss))
