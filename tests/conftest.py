"""`@pytest.mark.ranks(1, 2)` runs a test's body on every rank of worlds of those sizes."""

import contextlib
import inspect
import os
import signal

import pytest
import torch

import evtrain
from tests.pool import SKIPPED, Pool

os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    # TF32 would hide a wrong result among its rounding.
    NVIDIA_TF32_OVERRIDE="0",
)
torch.set_num_threads(1)
with contextlib.suppress(AttributeError, OSError):  # not every system has it
    # A gloo thread that wakes must not preempt its rank's main thread, or it spins on a lock that
    # the main thread holds. With more ranks than cores, that triples the time of a collective.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# A shell starts background jobs with SIGINT ignored, and Python then raises no KeyboardInterrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
SHORT_OF_GPUS = "device", "cpu"
_pools = {}


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("world_size", marker.args, ids=lambda size: f"{size}-ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("cpu"):
            item.add_marker("device")


@pytest.fixture(autouse=True)
def world_size():
    return 1


@pytest.fixture(autouse=True)
def cpu_unless_device_generic(request, monkeypatch):
    if not request.node.get_closest_marker("device"):
        monkeypatch.setattr(evtrain.world(), "device", torch.device("cpu"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    size = pyfuncitem.funcargs["world_size"]
    if size == 1 and not pyfuncitem.get_closest_marker("isolated"):
        return None
    gpus = torch.cuda.device_count() if pyfuncitem.get_closest_marker("device") else 0
    on_gpu = gpus >= size or (gpus, size) == (1, 2)  # two ranks may share one
    if gpus and not on_gpu:
        pyfuncitem.user_properties.append(SHORT_OF_GPUS)
    names = inspect.signature(pyfuncitem.obj).parameters
    on_ranks(size, pyfuncitem.obj, on_gpu, **{name: pyfuncitem.funcargs[name] for name in names})
    return True


def on_ranks(size, function, on_gpu=False, /, **arguments):
    """Call a module's function on every rank of a world of that size."""
    key = (size, on_gpu)
    if key not in _pools:
        _pools[key] = Pool(size, torch.cuda.device_count() * on_gpu)
    if failure := _pools[key].run(function, arguments):
        if failure.startswith(SKIPPED):
            pytest.skip(failure.removeprefix(SKIPPED))
        _pools.pop(key).close()
        pytest.fail(failure, pytrace=False)


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    if count := sum(SHORT_OF_GPUS in map(tuple, report.user_properties) for report in passed):
        terminalreporter.line(f"{count} tests ran on CPUs, for want of a GPU a rank.")


def pytest_sessionfinish():
    for pool in _pools.values():
        pool.close()
