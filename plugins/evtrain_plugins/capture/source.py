"""Which Python code a pass runs, and which of it is the user's own."""

import contextlib
import functools
import gc
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

import evtrain
from evtrain.torch_internals import enters_compiled_code

_FOLDERS = (torch.__path__[0], evtrain.__path__[0], Path(__file__).parents[1])
_FRAMEWORK = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)
_BUS = f"{evtrain.__path__[0]}{os.sep}bus{os.sep}"
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_PYTHON = (sysconfig.get_path("stdlib"), "<frozen")
_GET_VARIABLE = type(os.environ).__getitem__.__code__


@functools.cache
def is_framework(filename: str) -> bool:
    """Whether the file belongs to torch, evtrain or Python itself."""
    is_pythons = filename.startswith(_PYTHON) and not filename.startswith(_INSTALLED)
    return is_pythons or filename.startswith(_FRAMEWORK)


@functools.cache
def is_users(filename: str) -> bool:
    """Whether the file belongs to neither the framework nor an installed library."""
    return not is_framework(filename) and not filename.startswith(_INSTALLED)


class Calls:
    """The functions that passes have called, and the environment variables that they have read."""

    def __init__(self, loss: Any) -> None:
        # Each function's code, with its globals. Those of the framework are left out.
        self.code: dict[CodeType, dict[str, Any]] = {}
        self.variables: set[str] = set()
        self.has_compiled_code = False
        entry = _plain_function(loss)
        if hasattr(entry, "__globals__"):
            self.code[entry.__code__] = entry.__globals__

    def __len__(self) -> int:
        return len(self.code) + len(self.variables)

    def noting(self) -> contextlib.AbstractContextManager[None]:
        """Note what is called inside. No compiled code may run there."""

        def note(frame: FrameType, event: str, argument: Any) -> None:
            code = frame.f_code
            # A namedtuple's constructor has no file, and no globals that could change.
            if not is_framework(code.co_filename) and "_tuple_new" not in frame.f_globals:
                self.code[code] = frame.f_globals
            elif code is _GET_VARIABLE:
                self.variables.add(frame.f_locals["key"])

        return _tracing(note)

    def looking_for_compiled_code(self) -> contextlib.AbstractContextManager[None]:
        """Set `has_compiled_code` if any is called inside."""

        def look(frame: FrameType, event: str, argument: Any) -> None:
            if enters_compiled_code(frame):
                self.has_compiled_code = True
                sys.settrace(None)  # or torch would try to compile this function too

        return _tracing(look)


@contextlib.contextmanager
def _tracing(on_call: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    before = sys.gettrace()
    with no_collection():
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Hold off the garbage collector while a pass is watched or recorded.

    Its callbacks and finalizers would pass for the pass's own code. It could also destroy an old
    CUDA graph, which would spoil the one being recorded.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def user_line() -> str:
    """The user's innermost line that is running, and that of a library which it has called."""
    frame: FrameType | None = sys._getframe(1)
    library = None
    while frame is not None and not (filename := frame.f_code.co_filename).startswith(_BUS):
        if is_users(filename):
            own = f"{filename}:{frame.f_lineno}"
            return f"{own}, through {library}," if library else own
        if library is None and not is_framework(filename):
            library = f"{filename.rpartition(f'-packages{os.sep}')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return library or "the loss function"


def failed_line(error: BaseException) -> str | None:
    """The user's innermost line on the way to this error."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f"{f.filename}:{f.lineno}" for f in frames if is_users(f.filename)), None)


def definition(function: Any) -> str:
    """The file and line at which a function begins."""
    code = getattr(_plain_function(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _plain_function(function: Any) -> Any:
    """The function inside partials, decorators and callable objects."""
    while isinstance(function, functools.partial) or hasattr(function, "__wrapped__"):
        function = getattr(function, "__wrapped__", None) or function.func
    if hasattr(function, "__code__"):
        return function
    return function.forward if isinstance(function, torch.nn.Module) else type(function).__call__
