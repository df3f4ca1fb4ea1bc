"""Activation checkpointing, for every backend."""

import copy
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from evtrain import ConfigError, Pack, Trainer, map_tensors, wrap
from evtrain.events import PrepareEvent
from evtrain.sharding import Selector, find_blocks
from evtrain.toolkit import Snapshot, buffer_slots
from evtrain.torch_internals import (
    BatchNorm,
    forward_hooks,
    is_persistent,
    own_buffers,
    own_parameters,
)

# Up to this many entries, a buffer is copied in every pass, in case it changes in a later one.
_SMALL_BUFFER = 2**16
_WHY_EAGER = "A recomputed block that may change its buffers runs eagerly. Leave fullgraph out."
_WHY_KEPT = (
    "ActivationCheckpointing cannot recompute a block that reads a filled transformers cache."
)
# One of a module's dictionaries, and some of its entries as they once were.
_Entries = tuple[dict[str, Any], dict[str, Any]]


class ActivationCheckpointing(Pack):
    """Keep only each block's inputs, and compute the rest again in the backward pass.

    Args:
        blocks: The modules to treat in this way, as classes or as a function that tests a module.
            By default, the model's repeated blocks.
    """

    def __init__(self, blocks: Selector = None) -> None:
        self._selector = blocks

    def setup(self, trainer: Trainer) -> None:
        self._blocks = find_blocks(trainer.model, self._selector)
        if not self._blocks:
            raise ConfigError(
                "ActivationCheckpointing found no repeated blocks. Give it their class."
            )

    @wrap("recompute", fillers=True)
    def patch_blocks(self, event: PrepareEvent, proceed: Callable[[], Any]) -> None:
        # No wrapper module, so that parameter names stay, and backends' hooks stay outside.
        for block in self._blocks:
            if not isinstance(block.forward, _Checkpointed):
                block.forward = _Checkpointed(block)
        proceed()


class _Checkpointed:
    """A block's `forward`. Its second run must compute just what its first did.

    torch sees to that only for its own random numbers. Buffers that the block changes, as
    `spectral_norm` does, and the generators of Python and NumPy are put back here. So are the
    attributes that were assigned in between, such as a mode or peft's active adapter, the hooks,
    and the contents of the lists, dicts and other objects that the block was given.
    """

    def __init__(self, block: nn.Module) -> None:
        self._block, self._forward = block, block.forward
        # The buffers that the block's first call has changed, once it has been called.
        self._changing: set[Any] | None = None
        # The model's own attributes. A backend adds more later, and manages those itself.
        self._attributes = {module: set(vars(module)) for module in block.modules()}
        # A compiled graph would recompute from the changed values. BatchNorm's are not read.
        self._must_be_eager = any(map(_is_read, buffer_slots(block)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        if any(map(_is_filled_cache, (*args, *kwargs.values()))):
            warnings.warn(_WHY_KEPT, stacklevel=1)
            return self._forward(*args, **kwargs)
        return (self._run_eagerly if self._must_be_eager else self._run)(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The second run would append to a transformers cache again, and training needs none.
        args = tuple(None if _is_cache(value) else value for value in args)
        kwargs = {key: None if _is_cache(value) else value for key, value in kwargs.items()}
        first: list[_State] = []
        assigned: list[_Entries] = []
        given: dict[int, Any] = {}

        # torch keeps the random state of the devices that it finds among the positional arguments.
        def run(keywords: dict[str, Any], *positional: Any) -> Any:
            if torch.compiler.is_compiling():  # a graph recomputes from its own inputs
                return self._forward(*positional, **keywords)
            inputs = dict(enumerate((keywords, *positional)))
            if first:
                keywords, *values = (inputs | _copied(given)).values()
                with _rewound(first[0]), _reassigned(assigned):
                    return self._forward(*values, **keywords)
            given.update(_copied({i: v for i, v in inputs.items() if not torch.is_tensor(v)}))
            assigned.extend(self._assigned([*keywords.values(), *positional]))
            with self._noting(first):
                output = self._forward(*positional, **keywords)
            # Only now, since a hook that has removed itself must not run again.
            assigned.extend((vars(module), forward_hooks(module)) for module in self._attributes)
            return output

        return checkpoint(run, kwargs, *args, use_reentrant=False)

    @torch.compiler.disable(reason=_WHY_EAGER)  # type: ignore[untyped-decorator]
    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run(args, kwargs)

    @contextmanager
    def _noting(self, first: list["_State"]) -> Iterator[None]:
        """Around a first run, whose starting state it appends to `first`."""
        slots = buffer_slots(self._block)
        if self._changing is not None:
            first.append(_State(filter(self._needs_copy, slots)))
            yield
            return
        first.append(state := _State(slots))
        before = {slot: buffer.clone() for slot in slots if (buffer := _dense(slot)) is not None}
        yield
        self._changing = {s for s, old in before.items() if not _is_equal(old, _dense(s))}
        self._must_be_eager = any(map(_is_read, self._changing))
        state.buffers = {s: each for s, each in state.buffers.items() if self._needs_copy(s)}

    def _assigned(self, inputs: list[Any]) -> Iterator[_Entries]:
        for each in inputs:
            if hasattr(each, "__dict__") and not (callable(each) or torch.is_tensor(each)):
                yield vars(each), dict(vars(each))
        for module, names in self._attributes.items():
            yield vars(module), {k: v for k, v in vars(module).items() if k in names}
            buffers, parameters = own_buffers(module), own_parameters(module)
            yield buffers, {k: v for k, v in buffers.items() if not is_persistent(module, k)}
            # Tensors that stand in for parameters, as under `torch.func.functional_call`.
            yield parameters, {k: v for k, v in parameters.items() if type(v) is Tensor}

    def _needs_copy(self, slot: Any) -> bool:
        """A large buffer that stays as it is, such as a quantised weight, does not."""
        buffer = _dense(slot)
        return buffer is None or buffer.numel() <= _SMALL_BUFFER or slot in (self._changing or ())


@contextmanager
def _rewound(then: "_State") -> Iterator[None]:
    now = _State(then.buffers)
    then.restore()
    try:
        yield
    finally:
        now.restore()


@contextmanager
def _reassigned(earlier: list[_Entries]) -> Iterator[None]:
    now = [(table, {k: table[k] for k in entries if k in table}) for table, entries in earlier]
    for table, entries in earlier:
        table.update({k: v for k, v in entries.items() if k in table})
    try:
        yield
    finally:
        for table, entries in now:
            table.update(entries)


class _State:
    """A copy of some buffers, and of the generators that torch does not know."""

    def __init__(self, slots: Iterable[Any]) -> None:
        self._python, self._numpy = random.getstate(), numpy.random.get_state(legacy=False)
        self.buffers = {slot: Snapshot([slot]) for slot in slots}
        for snapshot in self.buffers.values():
            snapshot.take()

    def restore(self) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        for snapshot in self.buffers.values():
            snapshot.restore()


def _copied(inputs: Any) -> Any:
    """New containers and random generators, with the same tensors."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
        return copy.deepcopy(leaf) if isinstance(leaf, numpy.random.Generator) else leaf

    return map_tensors(lambda tensor: tensor, inputs, copied)


def _dense(slot: Any) -> Tensor | None:
    buffer: Tensor | None = getattr(*slot[:2])
    return None if buffer is None or is_lazy(buffer) or buffer.layout != torch.strided else buffer


def _is_equal(old: Tensor, new: Tensor | None) -> bool:
    return new is not None and old.equal(new)


def _is_read(slot: Any) -> bool:
    return not isinstance(slot[0], BatchNorm)


def _is_cache(value: object) -> bool:
    """Not the mapping in which Gemma's layers share their keys and values within a pass."""
    return type(value).__module__ == "transformers.cache_utils" and not isinstance(value, Mapping)


def _is_filled_cache(value: object) -> bool:
    """One that holds earlier tokens or a trained prefix, and so cannot be left out."""
    if not _is_cache(value):
        return False
    layers = getattr(getattr(value, "self_attention_cache", value), "layers", ())
    return any(getattr(layer, "is_initialized", False) for layer in layers)
