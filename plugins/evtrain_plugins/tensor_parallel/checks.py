"""Checking that the code between two divided layers can work on one rank's features alone.

A fixed count of heads, a fused projection or a norm over all features would run without an error
and compute something else. So that code runs once on whole tensors too, and the two are compared.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from evtrain import ConfigError, Trainer
from evtrain.sharding import map_tensors, own_name
from evtrain.toolkit import Snapshot, buffer_slots, random_state_kept, tensors_of
from evtrain_plugins.tensor_parallel.plans import Entry
from evtrain_plugins.tensor_parallel.styles import leaves_output_divided, takes_divided_input

_FAULT = (
    "{} computes something else on one rank's features than on all of them, so no update was made. "
    "Reshape heads with -1 and head_dim, not with their count, and keep queries, keys and values "
    'in separate layers. Or use "colwise_gather_output" with "rowwise_split_input" there.'
)


class FirstPass:
    """Checks one of each kind of module that holds a layer of each side."""

    def __init__(self, trainer: Trainer, entries: dict[nn.Module, Entry]) -> None:
        self._trainer = trainer
        self._makers = {m for m, entry in entries.items() if leaves_output_divided(entry.style)}
        self._takers = {m for m, entry in entries.items() if takes_divided_input(entry.style, m)}
        modules = dict(trainer.model.named_modules())
        kinds: dict[object, tuple[nn.Module, str]] = {}
        # A style of the user's own may put the features together again.
        is_known = all(
            isinstance(e.style, ColwiseParallel | RowwiseParallel) for e in entries.values()
        )
        for name in (name for name, module in modules.items() if module in self._makers):
            if is_known and not self._takers:
                raise ConfigError(
                    f"{name} gives each rank only some of its features, and no row-wise layer puts "
                    'them together again. Add one to the plan, or use "colwise_gather_output".'
                )
            while name:
                module = modules[name := name.rpartition(".")[0]]
                is_called = type(module).forward is not nn.Module.forward
                if is_called and not self._takers.isdisjoint(module.modules()):
                    outline = tuple((key, type(child)) for key, child in module.named_children())
                    kinds.setdefault((type(module), outline), (module, own_name(name)))
                    break
        self._unchecked = dict(kinds.values())

    def __bool__(self) -> bool:
        return bool(self._unchecked)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a forward pass, on all ranks. It runs eagerly, so that no graph has the hooks."""
        self._due, self._wrong = dict(self._unchecked), list[str]()
        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for module in self._unchecked:
                hooks.enter_context(module.register_forward_pre_hook(self._check, with_kwargs=True))
            yield
        for wrong in filter(None, self._trainer.world.distinct("checking the plan", self._wrong)):
            raise ConfigError(_FAULT.format(wrong[0]))

    def _check(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (name := self._due.pop(module, None)) is None:
            return
        name = name or "The model"
        try:
            parts, expected = (self._run(module, args, kwargs, whole) for whole in (False, True))
            is_right = all(map(_is_close, parts, expected))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            raise ConfigError(_FAULT.format(name)) from error
        if not is_right:
            self._wrong.append(name)

    def _run(self, module: nn.Module, args: Any, kwargs: Any, whole: bool) -> list[Tensor]:
        """What this rank's row-wise layers are given, and the output. It leaves no trace."""
        mesh, given = self._trainer.mesh, list[Tensor]()

        def gather(layer: nn.Module, inputs: Any, part: Tensor) -> Tensor:
            parts = [part.new_empty(part.shape) for _ in range(mesh.model_size)]
            dist.all_gather(parts, part.contiguous(), mesh.model_group(part.device))
            return torch.cat(parts, -1)

        def take(layer: nn.Module, inputs: Any) -> Tensor:
            part = inputs[0].chunk(mesh.model_size, -1)[mesh.model_rank] if whole else inputs[0]
            given.append(part.clone())
            return part.contiguous()  # type: ignore[no-any-return]

        with ExitStack() as stack, torch.no_grad(), random_state_kept(self._trainer.device):
            stack.callback(torch.clear_autocast_cache)  # whose copies would have no gradient
            (snapshot := Snapshot(buffer_slots(module))).take()
            stack.callback(snapshot.restore)
            for layer in module.modules():
                stack.callback(vars(layer).update, dict(vars(layer)))
                layer.training = False
                if whole and layer in self._makers:
                    stack.enter_context(layer.register_forward_hook(gather))
                if layer in self._takers:
                    stack.enter_context(layer.register_forward_pre_hook(take, prepend=True))
            args, kwargs = map_tensors(torch.clone, (args, kwargs), _copied)
            with self._trainer.collecting_logs():
                outputs = tensors_of(module.forward(*args, **kwargs))
        return given + outputs[:1]  # later ones may be a rank's own attention weights


def _copied(value: Any) -> Any:
    """A cache of keys and values would grow with each run. A module is shared, not copied."""
    try:
        return value if callable(value) else copy.deepcopy(value)
    except (RuntimeError, TypeError):  # it holds a part of the graph, or something like a lock
        return copy.copy(value)


def _is_close(part: Tensor, expected: Tensor) -> bool:
    if part.shape != expected.shape:
        return False
    is_narrow = part.itemsize < 4 or torch.is_autocast_enabled(part.device.type)
    gap, size = (part.float() - expected.float()).norm(), expected.float().norm()
    return not gap > (2e-2 if is_narrow else 2e-3) * size  # an overflow is for the guards
