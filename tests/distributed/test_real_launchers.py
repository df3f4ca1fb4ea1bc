"""A real SLURM and real mpiruns, in a network of their own that has only loopback."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import ROOT

pytestmark = [pytest.mark.cpu, pytest.mark.soak]
HERE = Path(__file__).parent
WHO = "import evtrain; w = evtrain.world(); print(f'<{w.rank} {w.local_rank} {w.reduce(1)}>')"
PYTHON = [sys.executable, "-c", WHO]
PAIR, ALONE = ["0 0 2", "1 1 2"], ["0 0 1"]


def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command on the cluster. All its processes end with the namespace."""
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not all(map(shutil.which, ["slurmctld", "slurmd", "munged", "unshare", "ip"])):
        pytest.skip("SLURM is not installed")
    if subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("only root can make namespaces")
    folder = tmp_path_factory.mktemp("slurm")
    env = os.environ | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with subprocess.Popen([*isolated, "bash", HERE / "slurm.sh", folder]) as cluster:
        spaces = f"/proc/{cluster.pid}/ns"
        enter = ["nsenter", f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--wd={ROOT}"]
        enter.append(f"--pid={spaces}/pid_for_children")

        def run(*command):
            result = subprocess.run(
                [*enter, *command], env=env, capture_output=True, text=True, timeout=200
            )
            assert result.returncode == 0, result.stdout + result.stderr
            return result.stdout

        try:
            until((folder / "slurmd.pid").exists)
            until(lambda: "idle" in run("sinfo"))
            yield run
        finally:
            cluster.kill()


def ranks(output):
    return sorted(re.findall(r"<(\d \d \d)>", output))


OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo"
WRAPPED = "bash -c '\"$@\"; true' wrapper"


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        ("srun -n2", PAIR),
        (f"srun -n2 --mpi=pmi2 {WRAPPED}", PAIR),
        ("salloc -n2", ALONE),
        ("salloc -n2 srun -n1", ALONE),
        ("salloc -n2 srun --interactive --preserve-env", ALONE),
        ("srun -n2 env WORLD_SIZE=1", ALONE * 2),
        (f"{OPEN_MPI} -n 2", PAIR),
        (f"salloc -n2 {OPEN_MPI}", PAIR),
        (f"mpirun.mpich -n 2 {WRAPPED}", PAIR),
        ("salloc -n2 mpirun.mpich", PAIR),
    ],
)
def test_a_launcher_gives_one_job(run, launcher, expected):
    if not all(map(shutil.which, re.findall(r"mpirun\.\w+", launcher))):
        pytest.skip("that mpirun is not installed")
    assert ranks(run("bash", "-c", f'{launcher} "$@"', "bash", *PYTHON)) == expected


def test_two_jobs_at_once(run):
    assert ranks(run("bash", "-c", '"$@" & "$@"; wait', "bash", "srun", "-n2", *PYTHON)) == sorted(
        PAIR * 2
    )


def test_the_child_of_a_rank_is_alone(run):
    parent = f"import evtrain, subprocess; evtrain.world().rank or subprocess.run({PYTHON})"
    assert ranks(run("srun", "-n2", sys.executable, "-c", parent)) == ALONE


def test_a_shell_in_a_terminal_is_alone_and_can_start_a_job(run, tmp_path):
    (script := tmp_path / "who.py").write_text(WHO)
    typed = f"[ $SLURM_PROCID = 1 ] || (python {script}; srun --overlap python {script})"
    terminal = f"import pty; pty.spawn({['srun', '-n2', '--pty', 'bash', '-c', typed]})"
    assert ranks(run(sys.executable, "-c", terminal)) == ALONE + PAIR


def test_batch_scripts_of_an_array_that_a_step_submits_are_alone(run, tmp_path):
    submit = f'sbatch --wait -n2 --array=0-1 -o {tmp_path}/%a.out --wrap "python {tmp_path}/who.py"'
    (tmp_path / "who.py").write_text(WHO)
    run("srun", "-n2", "bash", "-c", f"[ $SLURM_PROCID = 1 ] || {submit}")
    assert ranks("".join(path.read_text() for path in tmp_path.glob("*.out"))) == ALONE * 2


@pytest.mark.parametrize("fate", ["time", "cancel", "fail"])
@pytest.mark.parametrize("recipe", ["srun", "torchrun"])
def test_a_recipe_requeues_only_at_the_time_limit(run, tmp_path, recipe, fate):
    text = (ROOT / "examples" / f"{recipe}.sbatch").read_text()
    (script := tmp_path / "job.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", text))
    tasks = 2 if recipe == "srun" else 1
    options = f"-N1 --ntasks-per-node={tasks} -c2 --export=ALL,SLURM_GPUS_ON_NODE=2 --parsable"
    arguments = ["-o", tmp_path / "out", script, HERE / "cluster_job.py", tmp_path, fate]
    job = run("sbatch", *options.split(), *arguments).strip()

    def field(name):
        return re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", job))[1]

    until((tmp_path / "training").exists)
    if fate == "time":
        run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
        until(lambda: field("JobState") == "PENDING")
        # SLURM would hold it back for two minutes, and refuses a start in the same second.
        time.sleep(3)
        run("scontrol", "update", f"JobId={job}", "StartTime=now")
    elif fate == "cancel":
        run("scancel", job)
    until(lambda: field("JobState") not in ("PENDING", "RUNNING", "COMPLETING"))
    ends = {"time": ("COMPLETED", "1"), "cancel": ("CANCELLED", "0"), "fail": ("FAILED", "0")}
    assert (field("JobState"), field("Restarts")) == ends[fate], (tmp_path / "out").read_text()
    stories = {
        "time": r"from 0 on 2\nsaved (\d+)\nfrom \1 on 2\nsaved \d+\n",
        "cancel": r"from 0 on 2\nsaved \d+\n",
        "fail": r"(from 0 on 2\n)+",
    }
    for rank in range(2):
        story = (tmp_path / f"rank-{rank}").read_text()
        assert re.fullmatch(stories[fate], story), (tmp_path / "out").read_text()
