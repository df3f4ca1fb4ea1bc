"""A list of the operations that some code runs: to compare two passes, and to replay on a CPU."""

import contextlib
import gc
import inspect
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from evtrain import map_tensors, torch_internals
from evtrain.toolkit import randomness, tensors_of
from evtrain_plugins.capture.source import user_line

_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
# On a CPU these read a tensor's memory with no operation that a mode could see.
_DIRECT_READS = ("tolist", "numpy", "__dlpack__")
_COPIES = (torch.ops.aten.copy_.default, torch_internals.TO_COPY)
_HOST_READ = "reads a tensor's values on the host"
REWINDS = "sets the state of torch's generator, as checkpointing a block with dropout does"


class Unreplayable(Exception):
    """The message says what the code does, and where."""


class View(NamedTuple):
    """A tensor, as a part of one of the tape's `memory` blocks."""

    block: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def on(self, storage: Any) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Block(NamedTuple):
    """A storage. The tape keeps it alive only if it was there before, and is no input."""

    storage: Callable[[], Any]
    nbytes: int
    made_at: str | None


class Operation(NamedTuple):
    """A call of one of torch's operations, with views in the place of its tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[View | None]  # None stands for what is in no new memory
    blocks: set[int]
    line: str


class Tape(torch_internals.DispatchMode):
    """Lists the operations that run inside `watching`. `fault` says why a replay would differ.

    If it is `undoable`, memory that was there before gets its values back afterwards.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, inputs: list[Tensor], undoable: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._undoable = device, undoable
        self.operations: list[Operation] = []
        self.memory: list[Block] = []
        self.fault: str | None = None
        # Of the memory that was there before: by block, a tensor in each that was written, and by
        # address, the line that used each that needs a gradient.
        self.written: dict[int, Tensor] = {}
        self.trained: dict[int, str] = {}
        self.draws = self.rewinds = self.writes_inputs = False
        self._drawn = randomness.default_generator(device).get_state()
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._before: list[tuple[Any, Any]] = []
        # What must be the same in each pass, as text, with the line that each part comes from.
        self.signature: list[tuple[str, str]] = []
        for tensor in inputs:
            self._add(tensor.untyped_storage(), "an input")
            if tensor.device != device:
                self.fault = f"the batch holds a tensor on {tensor.device}"
        self._inputs = len(self.memory)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def noticing(owner: Any, name: str, deed: str) -> contextlib.AbstractContextManager[None]:
            function = getattr(owner, name)

            def noticed(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() == thread:
                    self.refuse(deed)
                return function(*args, **kwargs)

            return patched(owner, name, noticed)

        with contextlib.ExitStack() as stack:
            for name in _DIRECT_READS:
                stack.enter_context(noticing(Tensor, name, _HOST_READ))
            stack.callback(self._undo)
            stack.enter_context(noticing(torch.autograd, "backward", "runs a backward pass itself"))
            # Compiled kernels would run unseen.
            with torch.compiler.set_stance("force_eager"), self:
                yield

    def refuse(self, deed: str) -> None:
        """Note the first thing that cannot be replayed, with the line that is running."""
        self.fault = self.fault or f"{user_line()} {deed}"

    def note(self, value: object, line: str) -> None:
        """Add something that must be the same in each pass, besides the operations."""
        self.signature.append((repr(map_tensors(self.view, value)), line))

    def difference(self, other: "Tape") -> str | None:
        """The line at which the two passes part, if they do."""
        for ours, theirs in zip_longest(self.signature, other.signature):
            if not (ours and theirs and ours[0] == theirs[0]):
                return str((ours or theirs)[1])
        return None

    def survivor(self, returned: set[int]) -> str | None:
        """Where a tensor was made that is still alive, and is in none of the `returned` blocks."""
        numbered = enumerate(self.memory[self._inputs :], self._inputs)
        made = [block for number, block in numbered if block.made_at and number not in returned]
        if any(block.storage() is not None for block in made):
            gc.collect()
        return next((block.made_at for block in made if block.storage() is not None), None)

    def block_of(self, tensor: Tensor) -> int:
        return self.view(tensor).block

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, tensors_of((args, kwargs))
        if obstacle := _obstacle(op, operands, kwargs):
            self.refuse(obstacle)
            return op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            return self._constant(args[0])
        seen_args, seen_kwargs = map_tensors(self.view, (args, kwargs))
        written = torch_internals.written_by(op, args, kwargs)
        for tensor in tensors_of(written):
            self._note_write(tensor)
        known, line = len(self.memory), user_line()
        may_draw = torch.Tag.nondeterministic_seeded in op.tags
        result = self._draw(op, args, kwargs) if may_draw else op(*args, **kwargs)
        results = [self._result(each, known, line) for each in flat_results(result)]
        # Later operations name the memory itself, so a view, or bare memory, takes no replaying.
        is_work = (written or any(results)) and torch.Tag.inplace_view not in op.tags
        if is_work and "empty" not in op.__name__:
            blocks = {*map(self.block_of, operands), *(each.block for each in results if each)}
            self._append(Operation(op, seen_args, seen_kwargs, results, blocks, line))
        return result

    def _undo(self) -> None:
        """Put back what the operations have written into memory that was there before."""
        while self._before:
            storage, copy = self._before.pop()
            storage.copy_(copy)

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A graph only draws on from where the generator stands."""
        generator = randomness.default_generator(self._device)
        before, result = generator.get_state(), op(*args, **kwargs)
        if not torch.equal(before, after := generator.get_state()):
            if not torch.equal(before, self._drawn):
                self.rewinds = True
                self.refuse(REWINDS)
            self.draws, self._drawn = True, after
        return result

    def _append(self, operation: Operation) -> None:
        self.operations.append(operation)
        self.signature.append((repr(operation[:4]), operation.line))

    def _constant(self, tensor: Tensor) -> Tensor:
        """As from `torch.tensor([1, 2])`: its values are Python's."""
        line, copy = user_line(), tensor.clone()
        view = self._result(tensor, len(self.memory), line) or self.view(tensor)
        op, values = torch.ops.aten.copy_.default, copy.cpu().contiguous().view(-1)
        self.operations.append(Operation(op, (view, copy), {}, [], {view.block}, line))
        checksum = zlib.crc32(torch_internals.as_array(values.view(torch.uint8)).data)
        self.signature.append((f"{view} {checksum}", line))
        return tensor

    def _result(self, value: object, known: int, line: str) -> View | None:
        if not isinstance(value, Tensor):
            return None
        if not is_plain(value):
            self.refuse(f"makes a {type(value).__name__} of layout {value.layout}")
            return None
        if (storage := value.untyped_storage()) not in self._numbers:
            self._add(storage, line)
        view = self.view(value)
        return view if view.block >= known else None

    def view(self, tensor: Tensor) -> View:
        """Where the tensor lies. Memory that is new to the tape was there before the pass."""
        storage = tensor.untyped_storage()
        if (block := self._numbers.get(storage)) is None:
            block = self._add(storage, None)
            self.signature.append((f"memory at {storage.data_ptr()}", user_line()))
            if tensor.device != self._device:
                self.refuse(f"uses a tensor on {tensor.device}, whose value a graph would freeze")
        if self.memory[block].made_at is None and tensor.requires_grad:
            self.trained.setdefault(storage.data_ptr(), user_line())
        if storage.nbytes() > self.memory[block].nbytes:  # it was resized
            self.memory[block] = self.memory[block]._replace(nbytes=storage.nbytes())
        offset = int(tensor.storage_offset())
        return View(block, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def _add(self, storage: Any, line: str | None) -> int:
        self._numbers[storage] = len(self.memory)
        held = weakref.ref(storage) if line else lambda: storage
        self.memory.append(Block(held, storage.nbytes(), line))
        return len(self.memory) - 1

    def _note_write(self, tensor: Tensor) -> None:
        block, storage = self.block_of(tensor), tensor.untyped_storage()
        if block < self._inputs:
            self.refuse("changes the batch in place")
            self.writes_inputs = True
        elif self.memory[block].made_at is None and block not in self.written:
            self.written[block] = torch_internals.base_of(tensor)
            if self._undoable:
                self._before.append((storage, storage.clone()))


def is_plain(tensor: Tensor) -> bool:
    """Whether a `View` describes the tensor fully."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and not is_lazy


def flat_results(result: Any) -> list[Any]:
    """An operation's results, which may be nested in lists."""
    if not isinstance(result, tuple | list):
        return [result]
    return [each for part in result for each in flat_results(part)]


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Inside, the attribute has this value."""
    before = inspect.getattr_static(owner, name) if name in vars(owner) else None
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


def _obstacle(op: Any, operands: list[Tensor], kwargs: dict[str, Any]) -> str | None:
    """What the operation does that no graph can repeat."""
    if "c10d" in op.namespace:
        return "talks to other ranks"
    if op.namespace == "higher_order":
        return f"calls {op.__name__}"
    if odd := [tensor for tensor in operands if not is_plain(tensor)]:
        return f"uses a {type(odd[0]).__name__} of layout {odd[0].layout} and dtype {odd[0].dtype}"
    # A graph would go on reading, or writing, host memory that has long been freed.
    if (
        op in _COPIES
        and (kwargs.get("device") or operands[-1].device).type != operands[0].device.type
    ):
        return "copies a tensor between the host and the device"
    if kwargs.get("generator") is not None:
        return "draws from a generator of its own"
    # Indexing by integers has the tag too, though only a mask decides the shape.
    is_lookup = op is torch.ops.aten.index.Tensor and all(
        index.dtype not in (torch.bool, torch.uint8) for index in operands[1:]
    )
    is_sized = kwargs.get("output_size") is not None
    reads_values = any(tag in op.tags for tag in _READS)
    return _HOST_READ if reads_values and not (is_lookup or is_sized) else None
