"""Scripts in processes of their own that start with torch imported, for tests that wreck them."""

import os
import runpy
from typing import NamedTuple

from tests.pool import WATCHDOG_SECONDS, free_port, process_context


class Ended(NamedTuple):
    statuses: list[int]
    output: str


def _run(path, environment):
    os.environ.update(environment)
    output = os.open(path.with_suffix(".out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    runpy.run_path(str(path), run_name="__main__")


def run_forked(folder, script, ranks=1, **variables):
    """Run `script`, as job.py in that folder, on so many ranks."""
    (path := folder / "job.py").write_text(script)
    shared = {**os.environ, **variables, "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": str(ranks)}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [
        process_context().Process(target=_run, args=(path, shared | {"RANK": str(rank)}))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(WATCHDOG_SECONDS)
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert None not in statuses, "It hangs."
    return Ended(statuses, path.with_suffix(".out").read_text())
