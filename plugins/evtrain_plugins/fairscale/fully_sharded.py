"""fairscale's FullyShardedDataParallel, with one flat shard for each parameter."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import FullyShardedDataParallel, TrainingState
from torch import nn
from torch.compiler import disable

from evtrain import ConfigError, Trainer
from evtrain.concerns import Dtypes
from evtrain.sharding import (
    GatheringLayout,
    Objective,
    Selector,
    Shard,
    SlicedParameter,
    find_blocks,
    outputs_in,
    place,
    round_again_in_backward,
    take_over,
)
from evtrain_plugins.fairscale.partitioned import copy_gradient

_WRAPPERS = re.compile(r"_fsdp_wrapped_module\.|_fpw_module\.")


class _Unit(FullyShardedDataParallel):  # type: ignore[misc]
    """It stands in a block's place, so what is assigned to the block's attributes must go on."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and name in vars(block := self.module.module):
            setattr(block, name, value)
        else:
            super().__setattr__(name, value)


class FullyShardedLayout(GatheringLayout):
    """The optimizer holds the model's own parameters, whose data is a padded shard at rest."""

    lockstep = "FairScale('fsdp')"

    def __init__(self, trainer: Trainer, selector: Selector) -> None:
        blocks = find_blocks(trainer.model, selector, untied=True)
        take_over(trainer, self.lockstep)
        super().__init__(trainer)
        self.require_dtype(self.lockstep, self.names, [torch.float32, torch.bfloat16, torch.half])
        for name in (name for name in self.names if not self.parameters[name].numel()):
            raise ConfigError(
                f"{name} is empty, and {self.lockstep} cannot gather it. Remove it, or use FSDP()."
            )
        self.world.ensure_process_group()
        self._dtype = self.parameters[self.names[0]].dtype
        self._shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        if (trainer.declared(Dtypes) or Dtypes()).autocast:
            round_again_in_backward(self.model)
        self._units: list[Any] = []
        self._gathered = False
        self._hooked: set[torch.Tensor] = set()
        self._sums: dict[str, torch.Tensor] = {}
        for unit in place(trainer, blocks, broadcast=True):
            self._units.append(self._wrap(Objective(unit) if unit is self.model else unit))
            for name, module in self._modules.items():
                if module is unit and name:
                    parent, _, child = name.rpartition(".")
                    setattr(self._modules[parent], child, self._units[-1])
        self.root = self._units[-1]
        for unit, gathered in zip(self._units[:-1], self.gathered_units, strict=False):
            gather = partial(self._gather, gathered.slots, unit)
            self.take_turns(unit, gather, partial(self._release, gathered.slots, unit))
        self.track()
        self.bind(self.reshard())

    def _wrap(self, module: nn.Module) -> Any:
        own = [
            parameter for parameter in module.parameters() if not hasattr(parameter, "_is_sharded")
        ]
        # Its constructor takes nothing but float32 or float16, though it runs in any dtype.
        for parameter in own:
            wanted = torch.float16 if self._dtype == torch.float16 else torch.float32
            parameter.data = parameter.data.to(wanted, copy=True)
            if not parameter.ndim and self.world.size == 1:  # it slices what it has not flattened
                parameter.data = parameter.data.reshape(1)
        gathered = self.keep_forward_edits(module)
        names = list(gathered.slots)
        unit = FullyShardedDataParallel(
            module,
            process_group=dist.group.WORLD,
            process_group_reduce_scatter=dist.group.WORLD,
            flatten_parameters=False,
            compute_dtype=self._dtype,
            compute_device=self.device,
        )
        for parameter in own:
            parameter.data = parameter.data.to(self._dtype)
        unit.__class__ = _Unit
        unit._cast_buffers = lambda: None  # their dtypes are not its business
        # It would insist that every backward pass reach some parameter of every unit.
        unit.assert_state = lambda state: None
        unit._apply = partial(_convert, gathered.forget, unit._apply)
        unit._register_pre_backward_hooks = partial(
            _hook_outputs, unit._register_pre_backward_hooks
        )
        unit._rebuild_full_params = partial(self._rebuild, names, unit._rebuild_full_params)
        unit.register_forward_pre_hook(disable(lambda *_: self._adopt_assigned_shards(names, unit)))
        unit.register_forward_hook(disable(lambda *_: self._mark_slices(names)))
        return unit

    def _gather(self, names: Iterable[str], unit: Any) -> None:
        self._adopt_assigned_shards(names, unit)
        unit._rebuild_full_params()

    def _release(self, names: Iterable[str], unit: Any) -> None:
        unit._free_full_params()
        unit._use_fp32_param_shard()
        self._mark_slices(names)

    @disable  # type: ignore[untyped-decorator]
    def _rebuild(self, names: Iterable[str], rebuild: Any, *args: Any, **kwargs: Any) -> Any:
        self._unmark_slices(names)
        return rebuild(*args, **kwargs)

    def _adopt_assigned_shards(self, names: Iterable[str], unit: Any) -> None:
        """During a pass, what is assigned to a parameter that is not gathered is its shard."""
        if not unit.has_full_params or self.world.size == 1:
            self.adopt_assignments(names)

    def _mark_slices(self, names: Iterable[str]) -> None:
        for name in names:
            parameter: Any = self.parameters[name]
            if type(parameter) is nn.Parameter and parameter.numel() != self._shapes[name].numel():
                parameter.__class__ = SlicedParameter

    def _unmark_slices(self, names: Iterable[str]) -> None:
        for parameter in (self.parameters[name] for name in names):
            if type(parameter) is SlicedParameter:
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]

    @contextmanager
    def plain_parameters(self) -> Iterator[None]:
        """For the code that knows the parameters to be shards, and so may compute with them."""
        self._unmark_slices(self.names)
        try:
            yield
        finally:
            self._mark_slices(self.names)

    def bind(self, shards: dict[str, Shard]) -> None:
        with self.plain_parameters():
            super().bind(shards)
        for parameter in (self.parameters[name] for name in self.names):
            if parameter.requires_grad and parameter not in self._hooked:
                self._hooked.add(parameter)
                parameter.register_post_accumulate_grad_hook(copy_gradient)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((_WRAPPERS.sub("", name), p) for name, p in super().named_parameters())

    @contextmanager
    def unwrapped(self) -> Iterator[None]:
        """The wrappers' own `state_dict` gathers every parameter."""
        places = [
            (parent, name, child)
            for parent in self._modules.values()
            for name, child in parent._modules.items()
            if isinstance(child, FullyShardedDataParallel)
        ]
        try:
            for parent, name, child in places:
                parent._modules[name] = child.module.module  # inside a second wrapper
            with super().unwrapped():
                yield
        finally:
            for parent, name, child in places:
                parent._modules[name] = child

    def reshard(self) -> dict[str, Shard]:
        shards = {}
        self._unmark_slices(self.names)
        for name in self.names:
            parameter, shape = self.parameters[name], self._shapes[name]
            start = min(self.world.rank * parameter.numel(), shape.numel())
            weight = parameter.detach()
            if self.world.size > 1:
                weight = weight[: shape.numel() - start]
            held = parameter if name in self.assigned else None
            shards[name] = Shard.run(shape, start, weight, held)
        return shards

    def call(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        if self.root._is_root is None:
            # Root first. A unit that waited for its own first call would fail in a pass without it.
            with self.plain_parameters():
                for unit in reversed(self._units):
                    unit._lazy_init()
        self.publish()  # or a copy that an earlier pass left behind would be written back
        self.adopt_edits()
        self._gathered = True
        if torch.is_grad_enabled():
            self._set_gradients_aside()
        try:
            output = self.root(partial(self.in_turns, fn, batch))
            for unit, gathered in zip(self._units, self.gathered_units, strict=True):
                self._adopt_assigned_shards(gathered.slots, unit)
            self.root._wait_for_previous_optim_step()  # its gathering stream waits for the shards
            return output
        except RuntimeError as error:
            layer, module = self.layer_of(error)
            shapes = {id(self.parameters[name]): shape for name, shape in self._shapes.items()}
            if all(p.numel() == shapes[id(p)].numel() for p in module.parameters(recurse=False)):
                raise
            raise ConfigError(
                f"{_WRAPPERS.sub('', layer)} is used outside its block's forward pass, where "
                f"{self.lockstep} holds only a shard of it. Call the block itself, or choose other "
                "blocks."
            ) from error
        finally:
            if not torch.is_grad_enabled():
                self.publish()

    def adopt_edits(self) -> None:
        if not self._gathered:  # or the library itself has assigned `p.data`
            super().adopt_edits()

    def _set_gradients_aside(self) -> None:
        """Add them up here: fairscale fails on a parameter that a later micro-batch leaves out."""
        for name, shard in self._shards.items():
            if shard.held is not None and (gradient := shard.held.grad) is not None:
                earlier, shard.held.grad = self._sums.get(name), None
                self._sums[name] = gradient if earlier is None else earlier.add_(gradient)

    def reduced_gradient(self, name: str) -> torch.Tensor | None:
        return self._sums.pop(name, None)

    def finish_gradients(self) -> None:
        # It frees a whole parameter when its gradient arrives, so frozen and unused ones remain.
        self.publish()
        self._set_gradients_aside()
        super().finish_gradients()

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._sums = {}
        self.publish()
        self.root._post_backward_callback_queued = False
        for unit in self._units:
            unit.training_state, unit._pre_backward_hook_has_run = TrainingState.IDLE, False
            for parameter in unit.params:
                vars(parameter).pop("_saved_grad_shard", None)
                # It keeps an autograd node alive, to which every forward pass adds a hook.
                vars(parameter).pop("_shard_bwd_hook", None)

    def publish(self) -> None:
        """Whole parameters are reused while they exist, and so would go stale."""
        gathered, self._gathered = self._gathered, False
        for unit, members in zip(self._units, self.gathered_units, strict=True):
            if gathered and all(hasattr(parameter, "_fp32_shard") for parameter in unit.params):
                self._release(members.slots, unit)


def _convert(forget: Callable[[], None], convert: Any, *args: Any, **kwargs: Any) -> Any:
    """After `model.to(...)`, a unit gathers its parameters into new memory."""
    forget()
    return convert(*args, **kwargs)


def _hook_outputs(register: Callable[[Any], Any], output: Any) -> Any:
    """fairscale would return a copy of each dict or list, and look into no other container."""
    register(outputs_in(output))
    return output
