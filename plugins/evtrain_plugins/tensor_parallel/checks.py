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
from evtrain.sharding import map_tensors
from evtrain.toolkit import Snapshot, buffer_slots, random_state_kept, tensors_of
from evtrain_plugins.tensor_parallel.plans import Entry, enclosing_modules
from evtrain_plugins.tensor_parallel.styles import leaves_output_divided, takes_divided_input

_FAULT = (
    "{} computes something else on one rank's features than on all of them, so no update was made. "
    "Reshape heads with -1 and head_dim, not with their count, and keep queries, keys and values "
    'in separate layers. Or use "colwise_gather_output" with "rowwise_split_input" there.'
)


class PlanCheck:
    """Checks one module of each kind that holds both a column-wise and a row-wise layer."""

    def __init__(self, trainer: Trainer, entries: dict[nn.Module, Entry]) -> None:
        self._trainer = trainer
        self._column_wise = [m for m, e in entries.items() if leaves_output_divided(e.style)]
        self._row_wise = {m for m, e in entries.items() if takes_divided_input(e.style, m)}
        # A style of the user's own may put the features together again.
        is_known = all(
            isinstance(e.style, ColwiseParallel | RowwiseParallel) for e in entries.values()
        )
        if self._column_wise and is_known and not self._row_wise:
            raise ConfigError(
                f"{entries[self._column_wise[0]].name} gives each rank only some of its features, "
                "and no row-wise layer puts them together again. Add one to the plan, or use "
                '"colwise_gather_output".'
            )
        kinds: dict[object, tuple[nn.Module, str]] = {}
        for module, name in enclosing_modules(trainer.model, entries).items():
            children = tuple((key, type(child)) for key, child in module.named_children())
            kinds.setdefault((type(module), children), (module, name))
        self._unchecked = dict(kinds.values())
        self.is_due = bool(self._unchecked)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the first forward pass, on all ranks. That pass must run eagerly."""
        self._due, self._wrong = dict(self._unchecked), list[str]()
        with ExitStack() as hooks:
            for module in self._unchecked:
                hooks.enter_context(module.register_forward_pre_hook(self._check, with_kwargs=True))
            yield
        for wrong in filter(None, self._trainer.world.distinct("checking the plan", self._wrong)):
            raise ConfigError(_FAULT.format(wrong[0]))
        self.is_due = False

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
                if whole and layer in self._column_wise:
                    stack.enter_context(layer.register_forward_hook(gather))
                if layer in self._row_wise:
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
