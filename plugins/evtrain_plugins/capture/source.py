"""Telling the user's own code from that of libraries, for messages that name a line."""

import functools
import os
import site
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch

import evtrain

_FOLDERS = (torch.__path__[0], evtrain.__path__[0], Path(__file__).parents[1])
_MACHINERY = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)
_LOOP = f"{evtrain.__path__[0]}{os.sep}bus{os.sep}"
_LIBRARIES = (
    *_MACHINERY,
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<frozen",
)


@functools.cache
def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def user_line() -> str:
    """The user's innermost line that is running, and that of a library which it has called."""
    frame: FrameType | None = sys._getframe(1)
    library = None
    while frame is not None and not (filename := frame.f_code.co_filename).startswith(_LOOP):
        if is_users(filename):
            own = f"{filename}:{frame.f_lineno}"
            return f"{own}, through {library}," if library else own
        if library is None and "-packages" in filename and not filename.startswith(_MACHINERY):
            library = f"{filename.rpartition(f'-packages{os.sep}')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return library or "the loss function"


def failed_line(error: BaseException) -> str | None:
    """The user's innermost line on the way to this error."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f"{f.filename}:{f.lineno}" for f in frames if is_users(f.filename)), None)


def definition(function: Any) -> str:
    """Where a function begins."""
    while isinstance(function, functools.partial) or hasattr(function, "__wrapped__"):
        function = getattr(function, "__wrapped__", None) or function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)
