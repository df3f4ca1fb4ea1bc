"""ZeRO-3 follows the backward pass by replacing each module's inputs and outputs with aliases.

These functions call the engine's hooks for that, in a way that the model cannot notice.
"""

from typing import Any

from torch import Tensor, nn

from evtrain.sharding import replace_tensors
from evtrain.toolkit import tensors_of
from evtrain.torch_internals import version_kept

# An alias's attribute while its module runs: the caller's tensor, and the alias's first grad_fn.
_SOURCE = "_evtrain_source"


def alias_inputs(hook: Any, module: nn.Module, inputs: Any) -> Any:
    """Only bare tensors get one. The engine would copy a list, which the module may change."""
    given = tuple(dict.fromkeys(each for each in inputs if isinstance(each, Tensor)))
    aliases = dict(zip(given, hook(module, given), strict=True))
    for original, alias in aliases.items():
        vars(alias)[_SOURCE] = original, alias.grad_fn
    return tuple(aliases[each] if isinstance(each, Tensor) else each for each in inputs)


def alias_outputs(hook: Any, module: nn.Module, inputs: Any, output: Any) -> Any:
    """The engine would copy a list, and find no tensors in a dataclass or another mapping."""
    for alias in (each for each in inputs if isinstance(each, Tensor)):
        original, first = vars(alias).pop(_SOURCE, (alias, alias.grad_fn))
        if alias.grad_fn is not first:
            # It was changed in place. The two share their values, so this passes on only the graph.
            with version_kept(original):
                original.copy_(alias)
    made = tuple(dict.fromkeys(tensors_of(output)))
    return replace_tensors(output, dict(zip(made, hook(module, inputs, made), strict=True)))
