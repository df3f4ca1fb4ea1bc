"""Reading the variables of srun and mpirun, and setting those that torchrun would."""

import json
import multiprocessing
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from evtrain.errors import ConfigError

# Tells a rank's child processes that the variables they inherit are not about them.
_CLAIM = "EVTRAIN_LAUNCHED"
# Below torchrun's own ports, and below those that Linux gives to outgoing connections.
_PORTS = range(10_000, 29_000)
# Coprime with the number of ports, and far enough apart for a job's steps.
_PORTS_PER_JOB = 997


class _Task(NamedTuple):
    """This process as its launcher sees it. `job` is the same on all its ranks."""

    rank: int
    size: int
    local_rank: int
    one_machine: bool
    job: int
    nodes: str | None


def adopt_launcher() -> None:
    """Under srun or mpirun, set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT.

    What is set already stays, so torchrun and the user have the last word.
    """
    env = os.environ
    claim = json.loads(env.get(_CLAIM, "{}"))
    if claim.get("process") == os.getpid():
        return
    if claim and claim["set"].items() <= env.items():
        for name in claim["set"]:
            del env[name]
    if "RANK" in env or multiprocessing.parent_process():
        return
    task = _open_mpi() or _hydra() or _slurm()
    if task is None or task.size == 1 or env.get("WORLD_SIZE", str(task.size)) != str(task.size):
        return
    if claim.get("job") == task.job:
        if env.get("WORLD_SIZE"):
            env["WORLD_SIZE"] = "1"
        return
    if dist.is_available() and dist.is_initialized():
        if (dist.get_rank(), dist.get_world_size()) == (task.rank, task.size):
            env.setdefault("LOCAL_RANK", str(task.local_rank))
        return
    wanted = {
        "RANK": task.rank,
        "WORLD_SIZE": task.size,
        "LOCAL_RANK": task.local_rank,
        "MASTER_ADDR": env.get("MASTER_ADDR") or _address(task),
        "MASTER_PORT": _PORTS[task.job % len(_PORTS)],
    }
    missing = {name: str(value) for name, value in wanted.items() if name not in env}
    env.update(missing)
    env[_CLAIM] = json.dumps({"process": os.getpid(), "job": task.job, "set": missing})


def _open_mpi() -> _Task | None:
    env = os.environ
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank, size, local_rank, local_size = (
        int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    job = zlib.crc32(env.get("PMIX_NAMESPACE", "").encode())
    return _Task(rank, size, local_rank, local_size == size, job, env.get("SLURM_JOB_NODELIST"))


def _hydra() -> _Task | None:
    """The launcher of MPICH and Intel MPI. srun may set PMI_RANK too, but not the local rank."""
    env = os.environ
    if not {"PMI_RANK", "MPI_LOCALRANKID"} <= env.keys():
        return None
    rank, size, local_rank, local_size = (
        int(env[name]) for name in ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    )
    # Hydra gives a job no name, but the ranks of one machine descend from one process.
    job = _hydra_process() if local_size == size else _slurm_job()
    return _Task(rank, size, local_rank, local_size == size, job, env.get("SLURM_JOB_NODELIST"))


def _hydra_process() -> int:
    """The nearest ancestor that is not a wrapper of this rank, such as a shell script."""
    process = os.getppid()
    with suppress(OSError):
        while b"\0MPI_LOCALRANKID=" in b"\0" + Path(f"/proc/{process}/environ").read_bytes():
            process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
    return process


def _slurm() -> _Task | None:
    """Only a step has tasks. SLURM_NTASKS is also set in a batch script, and by salloc."""
    env = os.environ
    if not {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"} <= env.keys():
        return None
    if _in_terminal() or _in_batch_script():
        return None
    rank, size, local_rank, machines = (
        int(env[f"SLURM_{name}"])
        for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_NODES")
    )
    return _Task(rank, size, local_rank, machines == 1, _slurm_job(), env["SLURM_STEP_NODELIST"])


def _slurm_job() -> int:
    job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
    return job * _PORTS_PER_JOB + step


def _in_terminal() -> bool:
    """Whether this was typed into `srun -n4 --pty bash`, whose other tasks do not run it."""
    if "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        # The tasks of an srun that is typed there inherit the variable, but have no terminal.
        with suppress(OSError), open(os.ctermid(), "rb", buffering=0):  # noqa: PTH123
            return True
    return False


def _in_batch_script() -> bool:
    """A script that was submitted from inside a step inherits that step's variables."""
    with suppress(OSError, KeyError):
        command = Path(f"/proc/{os.environ['SLURM_TASK_PID']}/cmdline").read_bytes()
        return b"/slurm_script\0" in command
    return False


def _address(task: _Task) -> str:
    if task.one_machine:
        return "127.0.0.1"
    first = task.nodes and _first_node(task.nodes)
    if not first or (task.rank == 0 and os.environ.get("SLURMD_NODENAME", first) != first):
        raise ConfigError(
            "The job spans several machines, and its launcher does not say which has rank 0. Set "
            "MASTER_ADDR to that machine's name for all ranks, as in `mpirun -x MASTER_ADDR=gpu01`."
        )
    return first


def _first_node(nodes: str) -> str:
    """In SLURM's notation, `gpu[01-04,07],cpu1` begins with gpu01."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]
