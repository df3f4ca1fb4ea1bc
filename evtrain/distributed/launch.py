"""Running a function on several ranks of this machine, from a script, a test or a notebook."""

import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from evtrain.errors import ConfigError, check_function, require_count

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"
# A new interpreter: a fork breaks CUDA and threads, and a spawn would run the user's script again.
_RANK_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from evtrain.distributed.launch import _serve; _serve(sys.argv[1])"
)


def launch(fn: Callable[[], T], processes: int) -> list[T]:
    """Call `fn()` on each of `processes` new ranks, and return their results by rank.

    `fn` is copied with all that it refers to, so it may be a closure or come from a notebook.
    Tensors in the results arrive on the CPU. If a rank fails, the others are ended, and the first
    error is raised here with that rank's traceback in a note.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    check_function("launch's fn", fn)
    require_count("launch's processes", processes)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError(
            "launch() was called in a job that has several ranks already. Call the function "
            "itself, or start the script without torchrun."
        )
    with tempfile.TemporaryDirectory(prefix="evtrain-launch-") as name:
        folder = Path(name)
        _store(fn, folder / "fn", "launch's fn", "Create that inside the function.")
        with _loopback_store() as port, _signal_handlers_kept():
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=processes,
                logs_specs=DefaultLogsSpecs(str(folder / "logs")),
                run_id=folder.name,
                rdzv_backend="static",
                rdzv_endpoint=f"{_LOOPBACK}:{port}",
                rdzv_configs={"rank": 0},
                max_restarts=0,
            )
            try:
                elastic_launch(config, sys.executable)("-u", "-c", _RANK_PROGRAM, name, *sys.path)
            except ChildFailedError as failure:
                raise _first_error(folder, failure) from None
        return [_fetch(folder / f"result-{rank}") for rank in range(processes)]


def _serve(name: str) -> None:
    """What each rank runs: call the function, and store its result or its error."""
    folder, rank = Path(name), os.environ["RANK"]
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // int(os.environ["WORLD_SIZE"]), 1))
    try:
        result = torch.load(folder / "fn", weights_only=False)()
        _store(result, folder / f"result-{rank}", "The function's result", "Return plain data.")
    except BaseException as error:
        # A rank that exits with a status of 0 has no result either.
        (folder / f"traceback-{rank}").write_text(traceback.format_exc(), errors="replace")
        with suppress(ConfigError):
            _store(error, folder / f"error-{rank}", "The error", "")
        sys.exit(1)


def _store(value: object, path: Path, subject: str, remedy: str) -> None:
    import cloudpickle

    try:
        torch.save(value, path, cloudpickle, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ConfigError(
            f"{subject} holds something that cannot go to another process: {error}. {remedy}"
        ) from error


def _fetch(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)


def _first_error(folder: Path, failure: Any) -> BaseException:
    """The error of the rank that failed first. The others mostly say that it is gone."""
    for rank, process in failure.failures.items():
        was_killed = process.exitcode < 0 and process.exitcode != -signal.SIGTERM
        if was_killed and not (folder / f"traceback-{rank}").exists():
            return RuntimeError(f"Rank {rank} was killed by {process.signal_name()}.")
    first = min(folder.glob("traceback-*"), key=lambda path: path.stat().st_mtime_ns, default=None)
    if first is None:
        rank, process = failure.get_first_failure()
        return RuntimeError(f"Rank {rank} ended with status {process.exitcode}, and no result.")
    rank = first.name.removeprefix("traceback-")
    error: BaseException = RuntimeError(f"Rank {rank} failed.")
    # Not every exception survives pickling, and a rank's exit must not end this process.
    with suppress(Exception):
        if isinstance(original := _fetch(folder / f"error-{rank}"), Exception):
            error = original
    error.add_note(f"evtrain: on rank {rank} of launch():\n{first.read_text(errors='replace')}")
    return error


@contextmanager
def _loopback_store() -> Iterator[int]:
    """The port of a store that the launcher will share. Its own would listen on every address."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(  # type: ignore[attr-defined]
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    try:
        yield port
    finally:
        del store


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """Put back the signal handlers that the launcher replaces, and raise Ctrl-C as usual."""
    from torch.distributed.elastic.multiprocessing.api import SignalException

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    except SignalException as error:
        if error.sigval == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)
