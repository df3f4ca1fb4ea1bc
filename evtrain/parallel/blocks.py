"""A model's repeated blocks: the units of sharding, checkpointing and compiling."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from evtrain.errors import ConfigError

Selector = type[nn.Module] | Sequence[type[nn.Module]] | Callable[[nn.Module], bool] | None


def find_blocks(
    model: nn.Module, selector: Selector = None, *, untied: bool = False
) -> list[nn.Module]:
    """Find a model's blocks. A block that is inside another comes before it.

    Args:
        model: The model to search.
        selector: Classes, or a function that tests a module. By default, the blocks are the
            outermost modules that stand in a list beside others of their class.
        untied: Give only blocks that can be sharded alone. That leaves out a block that shares a
            parameter with anything outside itself. With the default selector it also leaves out a
            single layer in a ModuleList, since the model may use its weight without calling it.
    """
    if selector is None:
        blocks = list(dict.fromkeys(_repeated(model, untied, set())))
    else:
        matches = _as_test(selector)
        blocks = [m for m in dict.fromkeys(_inner_first(model)) if m is not model and matches(m)]
        if not blocks:
            raise ConfigError(
                f"No submodule of the model matches {selector!r}. Give the class of its repeated "
                "blocks, or nothing to have them found."
            )
    return _without_ties(model, blocks) if untied else blocks


def _as_test(selector: Any) -> Callable[[nn.Module], bool]:
    classes = tuple(selector) if isinstance(selector, list | tuple | set) else (selector,)
    if all(isinstance(each, type) for each in classes):
        return lambda module: isinstance(module, classes)
    if not callable(selector):
        raise ConfigError(
            f"{selector!r} selects no blocks. Give classes, or a function of a module."
        )
    return lambda module: bool(selector(module))


def _inner_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _inner_first(child)
    yield module


def _repeated(module: nn.Module, sharding: bool, declared: set[str]) -> Iterator[nn.Module]:
    # A transformers model names its layers' classes, which may each occur only once.
    declared = {*declared, *(getattr(module, "_no_split_modules", None) or ())}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    kinds = Counter(map(type, module.children()))
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward
        if sharding and not isinstance(module, nn.Sequential):
            is_called = is_called and any(True for _ in child.children())
        is_repeated = kinds[type(child)] > 1 or type(child).__name__ in declared
        if is_list and is_called and is_repeated and any(True for _ in child.parameters()):
            yield child
        else:
            yield from _repeated(child, sharding, declared)


def _without_ties(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return [
        block
        for block in blocks
        if all(count * places[block] == everywhere[key] for key, count in uses(block).items())
    ]
