"""The variables are as SLURM 22.05, Open MPI 4.1 and MPICH 4.0 set them."""

import os
from unittest import mock

import pytest

from evtrain import ConfigError
from evtrain.distributed.launchers import adopt_launcher

pytestmark = pytest.mark.cpu

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
BATCH = {
    "SLURM_JOB_ID": "41",
    "SLURM_JOB_NODELIST": "gpu[01-04,07]",
    "SLURM_NTASKS": "40",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[03-04]",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_PROCID": "11",
    "SLURM_LOCALID": "3",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "5",
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    "PMIX_NAMESPACE": "1234",
}
HYDRA = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}


@pytest.fixture(autouse=True)
def no_process_group(monkeypatch):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)


def adopted(env, **more):
    with mock.patch.dict(os.environ, env | more, clear=True):
        adopt_launcher()
        return dict(os.environ)


def place(env, **more):
    return [adopted(env, **more).get(name) for name in NAMES[:4]]


def test_a_step_is_one_job_on_its_own_nodes():
    assert place(STEP) == place(STEP, PMI_RANK="11", PMI_SIZE="16") == ["11", "16", "3", "gpu03"]
    assert place(STEP, SLURM_STEP_NUM_NODES="1")[3] == "127.0.0.1"


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[01-04,07]", "gpu01"),
        ("gpu[007,009-012],cpu1", "gpu007"),
        ("login,gpu[1-2]", "login"),
        ("rack[1-2]-n[08,10]-ib,x", "rack1-n08-ib"),
        ("a-1.example,b", "a-1.example"),
    ],
)
def test_the_first_node_of_a_list(nodes, first):
    assert place(STEP, SLURM_STEP_NODELIST=nodes)[3] == first


def test_jobs_and_steps_get_different_ports_and_their_ranks_the_same():
    def port(env=STEP, **more):
        return int(adopted(env, **more)["MASTER_PORT"])

    jobs = range(67_000_000, 67_000_100)
    ports = {port(SLURM_JOB_ID=str(j), SLURM_STEP_ID=str(s)) for j in jobs for s in range(4)}
    assert len(ports) == 400
    assert 10_000 <= min(ports) < max(ports) < 29_000
    assert port() == port(SLURM_PROCID="0", SLURM_LOCALID="0")
    assert port(BATCH | OPEN_MPI) != port(BATCH | OPEN_MPI, PMIX_NAMESPACE="1235")


@pytest.mark.parametrize(
    "env",
    [
        {},
        BATCH,
        STEP | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
        STEP | {"WORLD_SIZE": "1"},
        STEP | {"RANK": "2", "WORLD_SIZE": "16", "LOCAL_RANK": "2"},
        STEP | OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"},
    ],
    ids=["nothing", "batch script", "one task", "a sweep", "torchrun", "mpirun -n 1"],
)
def test_other_processes_stay_what_they_are(env):
    assert adopted(env) == env


def test_what_the_user_has_set_is_kept():
    own = {"MASTER_ADDR": "gpu03-ib", "MASTER_PORT": "5000", "WORLD_SIZE": "16"}
    assert adopted(STEP | own).items() >= (own | {"RANK": "11"}).items()


def test_the_child_of_a_rank_is_alone_unless_it_is_launched(monkeypatch):
    inherited = adopted(STEP)
    assert adopted(inherited) == inherited
    monkeypatch.setattr(os, "getpid", lambda: 0)
    assert place(inherited) == [None] * 4
    assert place(inherited, RANK="0", WORLD_SIZE="2")[:2] == ["0", "2"]
    assert place(inherited, SLURM_STEP_ID="1", SLURM_PROCID="4")[:2] == ["4", "16"]


def test_a_process_group_of_the_users_gets_only_the_local_rank():
    joined = {"is_initialized": lambda: True, "get_rank": lambda: 11, "get_world_size": lambda: 16}
    with mock.patch.multiple("torch.distributed", **joined):
        assert place(STEP) == [None, None, "3", None]


@pytest.mark.parametrize("mpi", [OPEN_MPI, HYDRA], ids=["Open MPI", "Hydra"])
def test_mpirun_on_several_machines(mpi):
    assert place(STEP | mpi) == ["5", "8", "1", "gpu01"]
    assert place(mpi, MASTER_ADDR="head") == ["5", "8", "1", "head"]
    with pytest.raises(ConfigError, match="Set MASTER_ADDR"):
        adopted(mpi)


def test_rank_zero_says_if_it_is_not_where_the_others_will_look():
    with pytest.raises(ConfigError, match="Set MASTER_ADDR"):
        adopted(STEP, SLURM_PROCID="0", SLURMD_NODENAME="gpu04")
