"""`make gpu-check`: the device-generic tests, then the benchmark. Arguments go to pytest."""

import contextlib
import math
import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import torch

from benchmarks.gpu import ON_GPU, Benchmark

# Ten minutes, less starting and reporting. Without a GPU there is no limit.
SECONDS = 560 if ON_GPU else math.inf
TEST_SECONDS = 420 if ON_GPU else None
# A test process and its ranks each hold a CUDA context, and the benchmark needs room too.
BYTES_A_WORKER = 10 * 2**30


def workers() -> int:
    """Each runs two ranks."""
    most = (os.cpu_count() or 1) // 2
    if ON_GPU:
        most = min(most, torch.cuda.get_device_properties(0).total_memory // BYTES_A_WORKER)
    return most


def run_tests(arguments: list[str]) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "device and not hub and not soak"]
    command += ["--ignore", "tests/export"]  # they stay on the CPU, and import many libraries
    if not find_spec("xdist"):
        print("pytest-xdist is not installed, so the tests run one at a time.", flush=True)
    elif workers() > 1:
        command += ["-n", str(workers()), "--dist", "worksteal"]
    # A group of its own, so that no rank outlives it and disturbs the timing.
    with subprocess.Popen([*command, *arguments], process_group=0) as tests:
        try:
            return tests.wait(TEST_SECONDS) == 0
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            tests.send_signal(signal.SIGINT)  # pytest then reports what it has run
            with contextlib.suppress(subprocess.TimeoutExpired):
                tests.wait(20)
            if isinstance(error, KeyboardInterrupt):
                raise
            print(f"The tests were stopped after {TEST_SECONDS} s, so some have not run.")
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tests.pid, signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.closing(Benchmark(seconds=SECONDS)) as benchmark:
        benchmark.start()
        results = {"tests": run_tests(sys.argv[1:]), "benchmark": benchmark.finish()}
    print(*(f"{part}: {'passed' if ok else 'FAILED'}" for part, ok in results.items()), sep="\n")
    sys.exit(not all(results.values()))
