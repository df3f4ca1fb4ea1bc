"""`torch.compile`."""

import functools
import importlib
import itertools
from types import FrameType
from typing import Any

import torch
from torch import nn


def is_compilers_own(frame: FrameType) -> bool:
    """A compiled graph's first call reads its parameters' `data`, only to look for aliases."""
    return str(frame.f_globals.get("__name__")).startswith("torch._functorch.")


def graph_compiler(backend: Any, mode: Any, options: Any, dynamic: bool | None) -> Any:
    """What `torch.compile` would hand its graphs to. Wrapping a backend has no public way."""
    backend = backend or getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def compile_as_one_frame(module: nn.Module, options: dict[str, Any]) -> None:
    """`module.compile()` for torch's own classes, in whose code torch never starts to trace."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    # torch limits the compilations of each code object, which only one class should share.
    call.__code__ = _CODE_BY_CLASS.setdefault(type(module), call.__code__.replace())
    module._compiled_call_impl = torch.compile(call, **options)


_CODE_BY_CLASS: dict[type, Any] = {}


def may_be_written(placeholder: Any) -> bool:
    """Whether a traced graph may change this input in place, as its stand-in's version shows."""
    through_data = any("data" in str(user.target) for user in placeholder.users)
    return through_data or getattr(placeholder.meta.get("example_value"), "_version", 1) > 0


@functools.cache
def allow_recomputing_draws_beside_dtensors() -> None:
    """Mend the compiled graphs that recompute dropout or attention, and also hold a DTensor.

    torch saves their random states after the DTensor's mesh, and then expects all tensors first.
    """
    partitioners: Any = importlib.import_module("torch._functorch.partitioners")
    if not hasattr(partitioners, "is_opaque_node"):  # an older torch saves no mesh
        return
    add_states = partitioners.functionalize_rng_ops

    def mended(joint: Any, forward: Any, backward: Any, last: int) -> Any:
        inputs = backward.graph.find_nodes(op="placeholder")
        saved = [*itertools.takewhile(lambda node: "tangent" not in node.name, inputs)]
        meshes = [*filter(partitioners.is_opaque_node, saved)]
        if not meshes or len(saved) == len(inputs):
            return add_states(joint, forward, backward, last)
        last = len(meshes) + sum(map(partitioners.is_sym_node, saved))
        forward, backward = add_states(joint, forward, backward, last)
        for mesh in meshes:
            inputs[len(saved)].prepend(mesh)
        backward.recompile()
        return forward, backward

    partitioners.functionalize_rng_ops = mended


def enters_compiled_code(frame: FrameType) -> bool:
    """Whether this is the call of a function that `torch.compile` has returned."""
    is_dynamos = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
    return is_dynamos and frame.f_code.co_name == "compile_wrapper"


def compile_checkpoints_with_side_effects() -> None:
    """By default torch does not compile a checkpointed block that changes any Python object.

    The blocks of transformers do. With this setting, the second run does not repeat the change.
    """
    config: Any = importlib.import_module("torch._dynamo.config")
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
