"""Every optimizer of torch, pytorch-optimizer and schedulefree, as a function of a model."""

import importlib
import inspect

import torch

# What some of them must be told, or need in order to move at all.
NEEDED = {"lr": 0.01, "num_iterations": 20, "num_data": 64}
ESTIMATE_THEIR_RATE = ("Prodigy", "DAdapt")


def _classes():
    for library in ("torch.optim", "pytorch_optimizer", "schedulefree", "prodigyopt"):
        if importlib.util.find_spec(library):
            for name, each in vars(importlib.import_module(library)).items():
                is_own = isinstance(each, type) and each.__module__.startswith(library)
                if (
                    is_own
                    and hasattr(each, "zero_grad")
                    and hasattr(each, "step")
                    and name != "Optimizer"
                ):
                    yield f"{library}.{name}", each


CLASSES = dict(_classes())


def constructions(name):
    """Ways to build it. They differ in what their first argument is."""
    kind = CLASSES[name]
    arguments = inspect.signature(kind.__init__).parameters
    options = {key: value for key, value in NEEDED.items() if key in arguments}
    if kind.__name__.startswith(ESTIMATE_THEIR_RATE):
        options["lr"] = 1.0

    def matrices(model, wanted=True):
        return [p for p in model.parameters() if (p.ndim == 2) == wanted]

    def for_muon(model):
        return [{"params": matrices(model, each), "use_muon": each} for each in (True, False)]

    def inner(model):
        return torch.optim.AdamW(model.parameters(), 0.01)

    def stateless(model):
        return torch.optim.SGD(model.parameters(), 0.01)

    firsts = [lambda model: [*model.parameters()], for_muon, matrices, lambda model: model]
    firsts += [inner, stateless]
    return [lambda model, first=first: kind(first(model), **options) for first in firsts]
