"""100 faults of a cluster change nothing in the result or the log of a job under torchrun."""

import contextlib
import json
import os
import subprocess

import pytest
import torch

from tests import s3
from tests.distributed.troubled_job import FATAL, TIMEOUT, faults
from tests.helpers import ROOT, command

pytestmark = [pytest.mark.cpu, pytest.mark.soak]
FAULTS = int(os.environ.get("SOAK_FAULTS", 50))


def run_job(run, notes, seed, count):
    notes.mkdir()
    restarts = [f"--max-restarts={2 * count}", "--shutdown-timeout=8"]
    job = command(
        *restarts, "-m", "tests.distributed.troubled_job", run, notes, seed, count, ranks=2
    )
    with (notes / "output").open("w") as output:
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        status = subprocess.call(
            job, cwd=ROOT, env=environment, stdout=output, stderr=output, timeout=3000
        )
    assert status == 0, (notes / "output").read_text()[-3000:]
    # A job that dies before its first checkpoint is followed by a new run, with a log of its own.
    log = max(notes.glob("log*.jsonl"), key=lambda path: path.stat().st_mtime)
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    names = ("step", "epoch", "loss", "grad_norm", "val/loss")
    return *torch.load(notes / "result.pt"), [[row.get(name) for name in names] for row in rows]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    return run_job(folder / "run", folder / "notes", 0, 0)


@pytest.mark.parametrize(("storage", "seed"), [("disk", 1), ("s3", 2)])
def test_seeded_faults(storage, seed, undisturbed, tmp_path):
    notes, run = tmp_path / "notes", tmp_path / "run"
    with s3.serve() if storage == "s3" else contextlib.nullcontext() as server:
        if server:
            run = "s3://bucket/run"
            rules = [server.fail(fault=each, chance=0.004, times=10**6) for each in s3.FAULTS[:4]]
        weights, history, log = run_job(run, notes, seed, FAULTS)
        assert not server or all(rule.hits for rule in rules)
    torch.testing.assert_close(weights, undisturbed[0], atol=0, rtol=0)
    assert (history, log) == undisturbed[1:]

    times = {
        path.name: json.loads(path.read_text()) for path in notes.glob("*-*") if path.stat().st_size
    }
    ends = sorted(when for name, when in times.items() if name.startswith("end"))
    for step, (kind, _) in faults(seed, FAULTS).items():
        began = times[f"fault-{step}"]  # so every fault has happened
        # When a rank dies at once, torchrun may end the other before it can note the time.
        if kind in FATAL and kind not in ("kill", "kill in a save", "term twice"):
            assert next(end for end in ends if end > began) - began < TIMEOUT + 3, (step, kind)
    assert "Trying the one before" not in (notes / "output").read_text()
