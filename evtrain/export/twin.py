"""A copy of a model's structure, on which its library can work without touching the model."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from evtrain.torch_internals import own_buffers, own_children, own_parameters, wrapped_child


def own_class(module: nn.Module) -> type:
    """Sharding may have given the module a subclass of the class that it was built from."""
    return next(c for c in type(module).__mro__ if not c.__module__.startswith("torch.distributed"))


def make_twin(
    model: nn.Module,
    value: Callable[[Tensor], Tensor],
    inside: Callable[[nn.Module], nn.Module | None] = wrapped_child,
) -> Any:
    """A copy with `value(parameter)` for each parameter, and none of a backend's hooks or wrappers.

    `inside(module)` gives what a wrapper wraps, and None for any other module.
    `deepcopy` would copy the weights, and follow the hooks into the backend.
    """
    copies: dict[int, Any] = {}

    def once(make: Callable[[Any], Any], original: Any) -> Any:
        if original is not None and id(original) not in copies:
            copies[id(original)] = make(original)
        return copies.get(id(original))

    def parameter(original: Tensor) -> nn.Parameter:
        return nn.Parameter(value(original), requires_grad=False)

    def config(item: Any) -> Any:
        """Saving writes in a model's configs, so they are copied."""
        is_config = hasattr(type(item), "save_pretrained") and hasattr(type(item), "to_dict")
        return once(copy.deepcopy, item) if is_config else item

    def attribute(item: Any) -> Any:
        if type(item) is dict:
            return once(lambda _: {key: config(each) for key, each in item.items()}, item)
        return once(copy.copy, item) if type(item) in (list, set) else config(item)

    def module(original: nn.Module) -> Any:
        if (inner := inside(original)) is not None:
            return once(module, inner)
        kind: Any = own_class(original)
        twin = object.__new__(kind)
        nn.Module.__init__(twin)
        fresh = {key for key, table in vars(twin).items() if isinstance(table, dict)}
        for key, item in vars(original).items():
            # A method that was replaced on the instance belongs to the original.
            if key not in fresh and not (callable(item) and callable(getattr(kind, key, None))):
                vars(twin)[key] = attribute(item)
        for table, make in (
            (own_parameters, parameter),
            (own_buffers, lambda buffer: buffer.detach().to("meta" if buffer.is_meta else "cpu")),
            (own_children, module),
        ):
            table(twin).update({key: once(make, item) for key, item in table(original).items()})
        return twin

    try:
        return once(module, model)
    finally:  # these functions refer to each other, and would keep the twin until a collection
        copies.clear()
