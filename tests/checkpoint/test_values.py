import collections
import datetime
import math
import pathlib
import pickle

import numpy
import pytest
import torch

import evtrain
from tests.helpers import Net, adam, loader, quiet

VALUES = {
    "tuples": (1, (2.5, [None, True]), "\ud800é"),
    "keys": {1: "a", (2, 3): "b", "$": "c", None: "d", 1.5: "e"},
    "floats": [math.inf, -math.inf, math.nan, -0.0, 1e-320, 2**80, 1 + 2j],
    "counter": collections.Counter({3: 1, 9: 2}),
    "ordered": collections.OrderedDict(b=1, a=2),
    "default": collections.defaultdict(list, a=[1]),
    "deque": collections.deque([1, 2], maxlen=5),
    "sets": [{1}, frozenset({"a"})],
    "others": [b"\0\xff", range(1, 9, 2), pathlib.Path("a/b"), datetime.timedelta(1, 2, 3)],
    "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")],
    "scalars": [numpy.float32(0.1), numpy.float64(0.1), numpy.int64(3), numpy.bool_(True)],
    "arrays": [
        numpy.arange(6).reshape(2, 3).T,
        numpy.array(["a", "bc"]),
        numpy.zeros((0, 2)),
        numpy.array(3),
    ],
    "tensors": [
        torch.arange(6.0).view(2, 3).T,
        torch.arange(6)[::6],
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.zeros(0, 3, dtype=torch.bool),
        torch.tensor([1j], dtype=torch.complex128).conj(),
        torch.ones(1).expand(3),
    ],
}


def round_trip(folder, values):
    trainer, loaded = quiet(Net()), {}
    trainer.on("on_save", lambda event: event.checkpoint.update(values))
    trainer.on("on_load", lambda event: loaded.update(event.checkpoint))
    trainer.save(folder)
    trainer.load(folder)
    return loaded


@pytest.mark.parametrize("kind", VALUES)
def test_ordinary_values_come_back_as_they_went_in(kind, tmp_path, caplog):
    assert repr(round_trip(tmp_path, {kind: VALUES[kind]})[kind]) == repr(VALUES[kind])
    assert not caplog.text


def test_a_value_that_cannot_be_stored_costs_only_itself(tmp_path, caplog):
    loop = [1]
    loop.append(loop)
    values = {
        "settings": {"rate": 0.1, "activation": lambda x: x, "layers": [1, Net()]},
        "loop": loop,
    }
    assert round_trip(tmp_path, values) == {"settings": {"rate": 0.1}}
    assert [record.args[0].split()[4] for record in caplog.records] == [
        "user/settings/activation,",
        "user/settings/layers,",
        "user/loop,",
    ]


def test_a_lambda_among_the_hyperparameters_is_named_once(tmp_path, caplog):
    optimizer = adam(model := Net())
    optimizer.param_groups[0]["filter"] = abs
    trainer = quiet(model, optimizer=optimizer)
    for _ in range(2):
        trainer.save(tmp_path)
    trainer.load(tmp_path)
    assert optimizer.param_groups[0]["filter"] is abs
    assert caplog.text.count("optimizers/0/groups/0/filter") == 1


def test_loading_never_unpickles(tmp_path, monkeypatch):
    trainer = quiet(Net())
    trainer.fit(loader(), steps=2)
    trainer.save(tmp_path)
    for module, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.setattr(module, name, None)
    (resumed := quiet(Net())).load(tmp_path)
    assert resumed.state.step == 2


@pytest.mark.ranks(2)
def test_each_rank_gets_its_own_values_back_and_all_get_rank_zeros(tmp_path):
    trainer, rank, loaded = quiet(Net()), evtrain.world().rank, []

    @trainer.on("on_save")
    def add(event):
        event.checkpoint["common"] = torch.tensor(rank)
        event.checkpoint.per_rank["own"] = torch.tensor(rank)

    trainer.on(
        "on_load", lambda event: loaded.append((event.checkpoint, event.checkpoint.per_rank))
    )
    trainer.save(tmp_path)
    trainer.load(tmp_path)
    assert loaded == [({"common": 0}, {"own": rank})]


def test_a_modules_extra_state_is_kept(tmp_path):
    class Noting(Net):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    (model := Noting()).note = {"seen": (1, 2)}
    quiet(model).save(tmp_path)
    quiet(other := Noting()).load(tmp_path)
    assert other.note == {"seen": (1, 2)}
