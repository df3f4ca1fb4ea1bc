"""The errors that evtrain raises on purpose, and the wording of its messages."""

import difflib
import importlib.util
import inspect
import re
import shlex
from collections.abc import Callable, Iterable
from importlib import metadata
from numbers import Real
from typing import Any


class ConfigError(ValueError):
    """A request that cannot be honoured. The message names the cause and the remedy."""


class OutOfStep(ConfigError):
    """The ranks have met in different calls. All of them raise it."""


class CheckpointError(RuntimeError):
    """A checkpoint that cannot be written or read. The message names the cause and the remedy."""


class RunMismatchError(CheckpointError):
    """A sound checkpoint of this model, which this run's data or optimizers cannot go on from."""


class NonFiniteError(FloatingPointError):
    """Too many windows in a row had NaN or infinite gradients."""


class Terminated(SystemExit):
    """Raised on every rank, after `on_fit_end`, when any rank got SIGTERM. The status is 143."""

    def __init__(self) -> None:
        super().__init__(143)


def printable(text: str) -> str:
    """Users' text with control characters spelt out, so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def unknown(kind: str, name: object, known: Iterable[str], remedy: str = "") -> ConfigError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    listed = ", ".join(choices[:40]) + (", ..." if len(choices) > 40 else "")
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {listed}."
    return ConfigError(f"Unknown {kind} {name!r}. {hint} {remedy}".rstrip())


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{name} is {value!r}. Give a whole number, {least} or more.")


def positive(name: str, value: object) -> float:
    """The value as a float. Anything but a number above zero is refused."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ConfigError(f"{name} is {value!r}. Give a number above zero.")
    return float(value)


def best_mode(owner: str, metric: str, mode: object) -> str:
    """Whether `metric` is best at its "min" or its "max". Only a loss may leave that unsaid."""
    if mode is None and re.search(r"(^|[/_.\- ])loss$", metric, re.IGNORECASE):
        return "min"
    if mode is None:
        raise ConfigError(
            f"{owner} cannot tell whether {metric!r} is best when low or when high. Pass "
            'mode="min" or mode="max".'
        )
    if mode not in ("min", "max"):
        raise unknown("mode", mode, ["min", "max"])
    return str(mode)


def unfit_signature(function: Callable[..., object], *arguments: str) -> inspect.Signature | None:
    """The function's signature, if it cannot take that many arguments."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # some builtins publish none
        return None
    try:
        signature.bind(*arguments)
    except TypeError:
        return signature
    return None


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Refuse what cannot be called as `name(*parameters)`."""
    usage = f"{name} must be a function of ({', '.join(parameters)})"
    # nn.MSELoss() and F.cross_entropy would take the two arguments, and fail obscurely.
    is_criterion = getattr(function, "__module__", None) in (
        "torch.nn.modules.loss",
        "torch.nn.functional",
    )
    if not callable(function) or is_criterion:
        example = " For example: lambda model, batch: criterion(model(batch[0]), batch[1])."
        raise ConfigError(f"{usage}, not {function!r}.{example if is_criterion else ''}")
    if (signature := unfit_signature(function, *parameters)) is not None:
        raise ConfigError(f"{usage}, but it takes {signature}.")


def require_extra(module: str, extra: str) -> None:
    """Refuse a pack whose library is not installed, without importing that library."""
    if importlib.util.find_spec(module) is None:
        marker = re.compile(rf"(.*?) *; *extra *== *.{extra}.")
        matches = filter(None, map(marker.fullmatch, metadata.requires("evtrain") or ()))
        wanted = shlex.join([match[1] for match in matches] or [module])
        raise ConfigError(f"{module} is not installed. Run `pip install {wanted}`.")
