"""Every private name of torch that evtrain uses, each with its reason.

A name that only buys speed may be missing, and a slower public path then runs. The others have no
public counterpart. tests/test_torch_internals.py pins them on the oldest and the newest torch.
"""

import functools
import importlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module
from torch.overrides import has_torch_function_unary
from torch.utils import _python_dispatch

T = TypeVar("T", bound=Tensor)

# Names that only buy speed.


def _foreach(method: str) -> Callable[..., Any]:
    """A tensor method over a list, in one call and, on a GPU, in a few kernels."""

    def one_by_one(tensors: list[Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
        return [
            getattr(tensor, method)(
                *(each[index] if isinstance(each, list) else each for each in arguments), **options
            )
            for index, tensor in enumerate(tensors)
        ]

    return getattr(torch, f"_foreach_{method}", one_by_one)


foreach_norm, foreach_copy_, foreach_lerp_ = map(_foreach, ("norm", "copy_", "lerp_"))
foreach_mul_, foreach_div_ = map(_foreach, ("mul_", "div_"))
foreach_add_, foreach_mul, foreach_zero_ = map(_foreach, ("add_", "mul", "zero_"))
foreach_clamp_min_, foreach_clamp_max_ = map(_foreach, ("clamp_min_", "clamp_max_"))

# The kernels behind `fused=True`. Called directly, they skip the optimizer's sorting of its
# tensors on every step, which takes longer than the kernel on a small model.
fused_adam_: Any = getattr(torch, "_fused_adam_", None)
fused_adamw_: Any = getattr(torch, "_fused_adamw_", None)
fused_sgd_: Any = getattr(torch, "_fused_sgd_", None)

_engine = getattr(torch.autograd.Variable, "_execution_engine", None)
_run_backward: Any = getattr(_engine, "run_backward", None)


def backward(loss: Tensor, retain_graph: bool | None, create_graph: bool) -> None:
    """`loss.backward()`. On a CPU, it saves the 8 µs of Python around the engine's call."""
    is_plain = loss.is_cpu and loss.is_floating_point() and not has_torch_function_unary(loss)
    if create_graph or not is_plain or _run_backward is None:
        loss.backward(retain_graph=retain_graph, create_graph=create_graph)
        return
    seeds, retain = (torch.ones_like(loss),), bool(retain_graph)
    _run_backward((loss,), seeds, retain, False, (), allow_unreachable=True, accumulate_grad=True)


def local(tensor: Tensor) -> Tensor:
    """This rank's plain tensor, from inside a DTensor. `to_local` goes through autograd."""
    if type(tensor) in (Tensor, nn.Parameter) or not hasattr(tensor, "to_local"):
        return tensor
    inner: Tensor | None = getattr(tensor, "_local_tensor", None)
    return tensor.to_local().detach() if inner is None else inner


# Asking first is much quicker than a `record_function` that no profiler hears.
profiler_enabled: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)

# Names that have no public counterpart.

# The common base of all BatchNorm modules, other libraries' too.
BatchNorm = nn.modules.batchnorm._BatchNorm
# The documented way to see each operation, those of a backward pass too.
DispatchMode = _python_dispatch.TorchDispatchMode
# What `torch.compile(model)` calls the model that it wraps.
COMPILED_CHILD = "_orig_mod"
# MultiheadAttention and Transformer initialise themselves by the second name.
RESET_METHODS = ("reset_parameters", "_reset_parameters")


def version(tensor: Tensor) -> int:
    """A counter that rises with each change in place, except those made through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers. `named_buffers` leaves out those that are None."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. `setattr` would run other libraries' hooks."""
    return module._parameters


def renamed_state(state: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """A state dict under other names, with the version numbers that loading it depends on."""
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    renamed._metadata = {rename(f"{key}.").removesuffix("."): v for key, v in versions.items()}
    return cast(dict[str, Any], renamed)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether the buffer is part of the state dict."""
    return buffer not in module._non_persistent_buffers_set


def convert_own_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `module.to()` does, without going on into the children."""
    nn.Module._apply(module, convert, recurse=False)


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = vars(optimizer)  # a wrapper need not be an Optimizer
    return bool(
        own.get("_optimizer_step_pre_hooks")
        or own.get("_optimizer_step_post_hooks")
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
    )


def prepend_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> Any:
    """Register a hook that runs before the user's. Returns its handle."""
    handle = optimizer.register_step_post_hook(hook)
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(handle.id, last=False)
    return handle


def has_custom_step(optimizer: Optimizer) -> bool:
    """Whether `optimizer.step` has hooks, or was assigned by anyone but a scheduler."""
    step = optimizer.__dict__.get("step")
    is_assigned = step is not None and not hasattr(step, "_wrapped_by_lr_sched")
    return is_assigned or has_step_hooks(optimizer)


def mark_stepped(optimizer: Optimizer) -> None:
    """Otherwise a scheduler warns that it was stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def inner_schedulers(scheduler: Any) -> Iterable[Any]:
    """The members of a SequentialLR or a ChainedScheduler."""
    return getattr(scheduler, "_schedulers", ())


def process_groups() -> set[Any]:
    """All that this rank is in."""
    return set(torch.distributed.distributed_c10d._world.pg_map)


def default_timeout() -> timedelta:
    """The timeout that `init_process_group` was given."""
    group: Any = torch.distributed.group.WORLD
    return cast(timedelta, group._get_backend(group._device_types[0]).options._timeout)


def forget_persistent_workers(loader: Any) -> None:
    """The next pass over this DataLoader starts new workers."""
    loader._iterator = None


def remove_ddp_hooks(module: nn.parallel.DistributedDataParallel) -> None:
    """Otherwise they stay on the parameters until the module is collected."""
    module._remove_autograd_hooks()


# Hugging Face's `datasets` has no public way to ask these two either.


def selected_rows(dataset: Any) -> Any:
    """The rows that `train_test_split`, `shuffle` or `select` has chosen, or none."""
    is_theirs = hasattr(type(dataset), "train_test_split")
    indices = getattr(dataset, "_indices", None) if is_theirs else None
    return () if indices is None else indices.column(0).to_numpy()


def is_shuffle_buffer(part: Any) -> bool:
    """Whether it is the part of a shuffled stream that holds samples, and saves none of them."""
    return type(part).__name__ == "BufferShuffledExamplesIterable"


def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows it as a view of another tensor."""
    return tensor._base is not None


def is_newest_node(node: Any) -> bool:
    """Whether autograd has made no node since. A backward pass runs the newest nodes first."""
    return node is not None and node._sequence_nr() + 1 >= torch._C._autograd._get_sequence_nr()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_recomputing() -> bool:
    """Whether a forward pass runs inside a backward pass.

    A custom Function's forward pass has gradients off, but unlike its backward pass, in both modes.
    """
    return in_backward() and (torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled())


def gradient_shape(node: Any, index: int) -> list[int]:
    """The shape of the tensor that this node of a graph made."""
    return list(node._input_metadata[index].shape)


def saved_for_backward(node: Any, name: str) -> Any:
    """What the node has kept. None if there is no such thing, or a hook would have to fetch it."""
    raw = getattr(node, f"_raw_saved_{name}", ())
    if any(getattr(each, "unpack_hook", None) for each in (raw if type(raw) is tuple else [raw])):
        return None
    return getattr(node, "saved_tensors" if name == "tensors" else f"_saved_{name}", None)


def has_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def parameter_dtype(module: nn.Module) -> torch.dtype | None:
    """That of the first floating parameter. `parameters()` would take several µs on each call."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.is_floating_point():
            return parameter.dtype
    for child in module._modules.values():
        if child is not None and (dtype := parameter_dtype(child)) is not None:
            return dtype
    return None


def offset_in_file(tensor: torch.Tensor) -> int:
    """Where the storage begins of a tensor that `torch.load` has put on the meta device.

    With `mmap=True` instead, every page that was read would count as the process's memory.
    """
    offset = tensor.untyped_storage()._checkpoint_offset
    assert offset is not None
    return offset


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's live table of children. `named_children` leaves out a child's second name."""
    return module._modules


def wrapped_child(module: nn.Module) -> nn.Module | None:
    """The module inside what `torch.compile` or `checkpoint_wrapper` has returned."""
    children = module._modules
    return children.get(COMPILED_CHILD, children.get("_checkpoint_wrapped_module"))


@contextmanager
def without_weak_references(module: nn.Module) -> Iterator[None]:
    """A recurrent layer refers weakly to its weights, and `swap_tensors` refuses such a tensor."""
    if not isinstance(module, nn.RNNBase):
        yield
        return
    module._flat_weight_refs.clear()
    yield
    module._init_flat_weights()


def parameter_without_memory(kind: type[T], like: Tensor) -> T:
    """A frozen parameter of a subclass, whose `__torch_dispatch__` gets every operation on it."""
    maker: Any = kind
    parameter = maker._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)
    parameter._is_param = True
    return cast(T, parameter)


def unmark_sharded(module: nn.Module) -> None:
    """By this mark, transformers' `generate` would wait for the other ranks at every token."""
    vars(module).pop("_is_fsdp_managed_module", None)


def forget_forward_order(units: Iterable[Any]) -> None:
    """FSDP's backward pass fetches ahead by the order of all calls, with gradients or not."""
    for unit in units:
        state = unit._get_fsdp_state()
        state._comm_ctx.post_forward_order.clear()
        if (group := state._fsdp_param_group) is not None:
            group._post_forward_indices.clear()


def set_gathering_policies(unit: Any, policy_of: Callable[[Tensor], Any]) -> None:
    """Give each shard of an FSDP unit its own MixedPrecisionPolicy. Call it between passes.

    torch reads the policy once, with which parameters are trained, and before 2.16 a unit has one.
    """
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    for each in group.fsdp_params:
        policy, before = policy_of(each.sharded_param), getattr(each, "param_dtype", None)
        apply = functools.partial(type(each).init_dtype_attrs, each, policy)
        each.init_dtype_attrs = lambda units_policy, apply=apply: apply()
        apply()
        if each.param_dtype != before:  # the whole parameter is then made anew
            each.all_gather_outputs = []
            vars(each).pop("_unsharded_param", None)
    group._init_mp_dtypes()


def is_compilers_own(frame: FrameType) -> bool:
    """A compiled graph's first call reads its parameters' `data`, only to look for aliases."""
    return str(frame.f_globals.get("__name__")).startswith("torch._functorch.")


def may_hook_saved_tensors() -> bool:
    """New hooks would displace those of checkpointing or offloading, and torch.func allows none."""
    autograd: Any = torch._C._autograd
    is_allowed = autograd._saved_tensors_hooks_is_enabled()
    return bool(is_allowed and autograd._top_saved_tensors_default_hooks(False) is None)


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """Such a hook may use or change the module's weights."""
    return bool(module._forward_pre_hooks)


# What replaying a pass needs.

# `Tensor.numpy`, even while Capture has put a watcher in its place.
as_array: Callable[[Tensor], Any] = torch._C.TensorBase.numpy


def in_dispatch_mode() -> bool:
    """Whether someone, such as a FLOP counter, watches each operation."""
    return bool(torch._C._len_torch_dispatch_stack())


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def use_counter(tensor: Tensor) -> Callable[[], int]:
    """A function that counts the tensors on this one's memory. Keep the tensor alive beside it."""
    return functools.partial(torch._C._storage_Use_Count, tensor.untyped_storage()._cdata)


@contextmanager
def without_gradient_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """`torch.autograd.grad` runs a parameter's hooks, which only the real gradient should meet."""
    tables = [(hooks, dict(hooks)) for p in parameters if (hooks := p._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in tables:
            hooks.update(before)


def global_module_hooks() -> list[dict[Any, Any]]:
    tables = vars(nn.modules.module).items()
    return [
        table for name, table in tables if name.startswith("_global_") and isinstance(table, dict)
    ]


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def below_autograd_and_autocast() -> Any:
    """A context in which operations go straight to their kernels."""
    return torch._C._ExcludeDispatchKeyGuard(_above_kernels())


@functools.cache
def _above_kernels() -> Any:
    keys: Any = torch._C.DispatchKey
    skipped = torch._C.DispatchKeySet(keys.AutocastCPU)
    return skipped.add(keys.AutogradFunctionality).add(keys.ADInplaceOrView)


def bound_call(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """`op(*args, **kwargs)` for later, with no Python frame in between."""
    return functools.partial(getattr(op, "_op", op), *args, **kwargs)


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation changes."""
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    # BatchNorm's schemas do not say so.
    also = ("running_mean", "running_var") if given.get("training") else ()
    return [given[a.name] for a in arguments if a.name in given and (a.is_write or a.name in also)]


@functools.cache
def out_variant(op: Any) -> tuple[Any, list[str]]:
    """The overload that writes into given tensors, with their names. There may be none."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [each for each in other._schema.arguments if each.is_out]
        if outs and inputs(other) == inputs(op) and all(str(a.type) == "Tensor" for a in outs):
            return other, [each.name for each in outs]
    return None, []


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


def state_dict_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's live table of hooks that edit its `state_dict`. Nothing public lists them."""
    return module._state_dict_hooks


# The operation behind `Tensor.to`.
TO_COPY = torch.ops.aten._to_copy.default


def enters_compiled_code(frame: FrameType) -> bool:
    """Whether this is the call of a function that `torch.compile` has returned."""
    is_dynamos = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
    return is_dynamos and frame.f_code.co_name == "compile_wrapper"


def function_modes() -> list[Any]:
    """The TorchFunctionModes that are active, outermost first."""
    return list(torch.overrides._get_current_function_mode_stack())


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[[Tensor], Any]]:
    """The live table that `register_hook` fills, by the ids of the handles."""
    return tensor._backward_hooks or {}


def compile_checkpoints_with_side_effects() -> None:
    """By default torch does not compile a checkpointed block that changes any Python object.

    The blocks of transformers do. With this setting, the second run does not repeat the change.
    """
    config: Any = importlib.import_module("torch._dynamo.config")
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
