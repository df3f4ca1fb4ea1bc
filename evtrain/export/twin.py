"""A copy of a model's structure, on which its library can work without touching the model."""

import copy
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, nn

from evtrain.torch_internals import (
    own_buffers,
    own_children,
    own_parameters,
    state_dict_hooks,
    wrapped_child,
)

# Gives what a wrapper wraps, and None for any other module.
Unwrap = Callable[[nn.Module], nn.Module | None]


def own_class(module: nn.Module) -> type:
    """The class that the module was built from. Sharding may have given it a subclass."""
    return next(c for c in type(module).__mro__ if not c.__module__.startswith("torch.distributed"))


def modules_held(holder: Any, among: Container[nn.Module]) -> dict[str, nn.Module]:
    """The attributes of an object whose values are among these modules."""
    attributes = getattr(holder, "__dict__", {})
    return {k: v for k, v in attributes.items() if isinstance(v, nn.Module) and v in among}


def make_twin(
    model: nn.Module, value: Callable[[Tensor], Tensor], unwrap: Unwrap = wrapped_child
) -> Any:
    """A copy with `value(parameter)` for each parameter, and none of a backend's hooks or wrappers.

    `deepcopy` would copy the weights, and follow the hooks into the backend.
    """
    return _Copier(set(model.modules()), value, unwrap).module(model)


class _Copier:
    """Copies each thing once, so that what the model shares is shared in the twin too."""

    def __init__(
        self, modules: set[nn.Module], value: Callable[[Tensor], Tensor], unwrap: Unwrap
    ) -> None:
        self._modules, self._value, self._unwrap = modules, value, unwrap
        self._copies: dict[int, Any] = {}

    def module(self, original: nn.Module) -> Any:
        if (inner := self._unwrap(original)) is not None:
            return self.module(inner)
        if id(original) in self._copies:
            return self._copies[id(original)]
        kind: Any = own_class(original)
        twin = self._copies[id(original)] = object.__new__(kind)
        nn.Module.__init__(twin)
        tables = {key for key, table in vars(twin).items() if isinstance(table, dict)}
        for key, item in vars(original).items():
            is_replaced_method = callable(item) and callable(getattr(kind, key, None))
            if key not in tables and not is_replaced_method:
                vars(twin)[key] = self._attribute(item)
        state_dict_hooks(twin).update(state_dict_hooks(original))  # they may rename keys
        for table, make in (
            (own_parameters, lambda parameter: nn.Parameter(self._value(parameter), False)),
            (own_buffers, lambda buffer: buffer.detach().to("meta" if buffer.is_meta else "cpu")),
            (own_children, self.module),
        ):
            table(twin).update({k: self._once(make, item) for k, item in table(original).items()})
        return twin

    def _attribute(self, item: Any) -> Any:
        if type(item) is dict:
            return self._once(lambda _: {k: self._config(v) for k, v in item.items()}, item)
        if type(item) in (list, set):
            return self._once(copy.copy, item)
        # Such as the model card of sentence-transformers, which runs the model that it refers to.
        if held := modules_held(item, self._modules):
            item = copy.copy(item)
            vars(item).update({key: self.module(module) for key, module in held.items()})
            return item
        return self._config(item)

    def _config(self, item: Any) -> Any:
        """Saving writes in a model's configs, so they are copied."""
        is_config = hasattr(type(item), "save_pretrained") and hasattr(type(item), "to_dict")
        return self._once(copy.deepcopy, item) if is_config else item

    def _once(self, make: Callable[[Any], Any], original: Any) -> Any:
        if original is not None and id(original) not in self._copies:
            self._copies[id(original)] = make(original)
        return self._copies.get(id(original))
