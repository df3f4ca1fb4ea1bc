import csv
import json
import math
import random
import struct
from unittest import mock

import pytest
import torch

from evtrain import ConfigError, split
from evtrain.testing import check_pack
from evtrain_plugins import Checkpoint, ClipNorm
from evtrain_plugins.loggers import CSVLogger, JSONLogger, MLflow, TensorBoard, WandB
from tests.helpers import (
    Net,
    adam,
    decay,
    large_batches,
    line_loss,
    line_trainer,
    loader,
    mse,
    quiet,
    rows,
    run_python,
)
from tests.sharding.backends import each, pack

DATA = [rows(1)] * 8
# The loss of step n, on DATA.
LOSSES = [(step, 1.0 - step) for step in range(1, 9)]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_API_KEY": "0" * 40,
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_SILENT": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [{k: float(v) for k, v in row.items() if v != ""} for row in csv.DictReader(file)]


def read_json(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def read_tensorboard(logger):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(logger.dir), tensor_size_guidance={"scalars": 0})
    events.Reload()
    return [
        {"step": event.step, tag: event.tensor_proto.float_val[0]}
        for tag in events.Tags()["tensors"]
        for event in events.Tensors(tag)
    ]


def read_mlflow(logger):
    from mlflow import MlflowClient

    client = MlflowClient(logger._uri)
    return [
        {"step": metric.step, name: metric.value}
        for name in client.get_run(logger.run_id).data.metrics
        for metric in client.get_metric_history(logger.run_id, name)
    ]


def read_wandb(logger):
    """The history in the client's own files: LevelDB's log format, with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    run_id, found = logger.path.with_suffix(".finished").read_text(), []
    for path in logger.path.parent.parent.glob(f"offline-run-*/run-{run_id}.wandb"):
        data, at, message = path.read_bytes(), 7, b""
        while at < len(data):
            _, length, kind = struct.unpack_from("<IHB", data, at)
            message, at = message + data[at + 7 : at + 7 + length], at + 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                items, message = Record.FromString(message).history.item, b""
                found.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    return sorted(filter(None, found), key=lambda row: row["time"])


@pytest.fixture(scope="session")
def tracking_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"


def make(kind, folder, uri, every=1):
    if kind == "mlflow":
        return MLflow("tests", every, tracking_uri=uri, params={"width": 1})
    if kind == "wandb":
        settings = {"x_disable_stats": True, "x_disable_meta": True, "console": "off"}
        return WandB("tests", every, dir=folder, mode="offline", settings=settings)
    return {"csv": CSVLogger, "json": JSONLogger, "tensorboard": TensorBoard}[kind](folder, every)


def read(logger):
    if type(logger) in (CSVLogger, JSONLogger):
        return (read_csv if type(logger) is CSVLogger else read_json)(logger.path)
    readers = {TensorBoard: read_tensorboard, MLflow: read_mlflow, WandB: read_wandb}
    return readers[type(logger)](logger)


def curve(logger, name="loss"):
    return [(row["step"], row[name]) for row in read(logger) if name in row]


@pytest.fixture(params=["csv", "json", "tensorboard", "mlflow", "wandb"])
def kind(request, monkeypatch, tmp_path):
    if request.param not in ("csv", "json"):
        pytest.importorskip(request.param)
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture
def new(kind, tmp_path, tracking_uri):
    return lambda every=1: make(kind, tmp_path / "logs", tracking_uri, every)


files = pytest.mark.parametrize("kind", ["csv", "json"])


def test_rows_new_names_and_a_second_run(new):
    logger = new(every=2)
    trainer = line_trainer(packs=[logger])
    trainer.on("post_step", lambda event: trainer.log("late", 7), when=lambda e: e.step > 3)
    trainer.fit(DATA, [rows(2)])
    second = new()
    line_trainer(packs=[second]).fit([rows(3)] * 2)
    assert curve(logger) == [(step, loss + 0.5) for step, loss in LOSSES[1::2]]  # a mean of two
    assert curve(logger, "late") == [(6, 7), (8, 7)]
    assert curve(logger, "val/loss") == [(8, -16)]
    assert curve(logger, "lr") == curve(logger, "grad_norm") == [(2, 1), (4, 1), (6, 1), (8, 1)]
    assert curve(second) == [(1, 0), (2, -9)]


def test_a_resume_from_an_older_checkpoint_and_from_the_last(new, tmp_path):
    first = line_trainer(packs=[new()])
    first.on("between_steps", lambda event: first.save(tmp_path / "3"), once=3)
    first.fit(DATA, steps=5)
    for step, limit in [(3, 6), (6, 8)]:
        logger = new()
        trainer = line_trainer(packs=[logger])
        trainer.load(tmp_path / str(step))
        trainer.fit(DATA, steps=limit)
        trainer.save(tmp_path / str(limit))
    assert curve(logger) == LOSSES


@pytest.mark.parametrize("kind", ["wandb"], indirect=True)
def test_a_finished_wandb_run_is_continued(new, tmp_path):
    ids = []
    for steps in (2, 4):
        trainer = line_trainer(packs=[logger := new(), Checkpoint(tmp_path / "run")])
        trainer.on("post_step", lambda event: ids.append(event.trainer.packs[0].run.id))
        trainer.fit(DATA, steps=steps)
    assert (len(set(ids)), curve(logger)) == (1, LOSSES[:4])


@pytest.mark.parametrize("kind", ["tensorboard", "mlflow", "wandb"])
@pytest.mark.cpu
def test_it_passes_the_check_for_pack_authors(kind, tracking_uri):
    # Their state is the name of the run's log, which no two runs share.
    names = ["TensorBoard", "MLflow", "WandB"]
    check_pack(
        lambda folder: make(kind, folder, tracking_uri), beside=list, ranks=1, steps=3, ignore=names
    )


def test_logging_draws_no_random_number(new):
    trainer = line_trainer(packs=[new()])
    before = random.getstate(), torch.get_rng_state().tolist()
    trainer.fit(DATA[:2])
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.cpu
def test_a_resume_after_kill_9(tmp_path, tracking_uri):
    for library in ("tensorboard", "mlflow", "wandb"):
        pytest.importorskip(library)
    kinds = ["csv", "json", "tensorboard", "mlflow", "wandb"]
    script = f"""if True:
        import os, pathlib
        from tests.plugins.test_loggers import *
        folder = pathlib.Path({str(tmp_path)!r})
        loggers = [make(kind, folder / kind, {tracking_uri!r}) for kind in {kinds}]
        trainer = line_trainer(packs=[*loggers, Checkpoint(folder / "run", every=4)])
        trainer.on("post_step", lambda event: trainer.wait_for_save())
        trainer.on("post_step", lambda event: os.kill(os.getpid(), 9), once=7)
        trainer.fit(DATA)
    """
    assert run_python("-c", script, check=False).returncode == -9
    for torn in ("csv/metrics.csv", "json/metrics.jsonl"):
        with (tmp_path / torn).open("a") as file:
            file.write("7,0,1")
    loggers = [make(kind, tmp_path / kind, tracking_uri) for kind in kinds]
    line_trainer(packs=[Checkpoint(tmp_path / "run", every=4), *loggers]).fit(DATA, epochs=1)
    assert [curve(logger) for logger in loggers] == [LOSSES] * 5


@files
def test_a_save_before_its_steps_rows_neither_loses_nor_repeats_them(new, tmp_path):
    first = line_trainer(packs=[new()])
    first.on("post_step", lambda event: first.save(tmp_path / "saved"), once=4)
    first.fit(DATA, [rows(1)], steps=6, val_every=4)
    trainer = line_trainer(packs=[logger := new()])
    trainer.load(tmp_path / "saved")
    trainer.fit(DATA, [rows(1)], steps=8, val_every=4)
    assert curve(logger) == LOSSES
    assert curve(logger, "val/loss") == [(4, -4), (8, -8)]
    undone = read_json(logger.path.with_name(f"{logger.path.name}.undone"))
    assert [row["step"] for row in undone] == [5, 6]


@files
def test_a_checkpoint_from_before_the_first_row_is_resumed_twice(new, tmp_path):
    for steps in (1, 3, 5):
        trainer = line_trainer(packs=[logger := new()])
        if steps > 1:
            trainer.load(tmp_path / f"{steps - 3}")
        trainer.on("post_step", lambda event: event.trainer.save(tmp_path / f"{event.step}"))
        trainer.fit(DATA, steps=steps)
    assert curve(logger) == LOSSES[:5]


@files
def test_evaluating_an_old_checkpoint_undoes_nothing(new, tmp_path):
    first = line_trainer(packs=[new()])
    first.on("between_steps", lambda event: first.save(tmp_path / "saved"), once=2)
    first.fit(DATA)
    trainer = line_trainer(packs=[logger := new()])
    trainer.load(tmp_path / "saved")
    trainer.evaluate([rows(1)])
    assert (curve(logger), curve(logger, "val/loss")) == (LOSSES, [(2, -2)])


@files
def test_an_evaluation_before_the_resume_does_not_lose_the_log(new, tmp_path):
    for steps in (4, 8):
        trainer = line_trainer(packs=[logger := new(), Checkpoint(tmp_path / "run")])
        trainer.evaluate([rows(1)])
        trainer.fit(DATA, steps=steps)
    assert curve(logger) == LOSSES


@files
def test_another_runs_file_of_the_same_name_is_left_alone(kind, tmp_path):
    first = line_trainer(packs=[make(kind, tmp_path / "a", None)])
    first.fit(DATA, steps=2)
    first.save(tmp_path / "saved")
    line_trainer(packs=[other := make(kind, tmp_path / "b", None)]).fit(DATA)
    before = other.path.read_bytes()
    trainer = line_trainer(packs=[logger := make(kind, tmp_path / "b", None)])
    trainer.load(tmp_path / "saved")
    trainer.fit(DATA, steps=4)
    assert (other.path.read_bytes(), curve(logger)) == (before, LOSSES[2:4])


@files
def test_a_loop_of_ones_own_and_a_rollback_in_it(new, tmp_path):
    trainer = line_trainer(packs=[logger := new()])
    for step in range(10):
        trainer.train_step([rows(1)])
        if step in (2, 4):
            (trainer.save if step == 2 else trainer.load)(tmp_path / "saved")
    assert curve(logger) == LOSSES


ODD = {"=1+1": 1, "-x": 2, "'=1+1": 3, "1/2": 4, 'a;"b",\n\x1b': 5, "step": 6, "../é": 7}


def test_any_name_is_logged_and_kept_apart(new):
    def loss(model, batch):
        return {"loss": line_loss(model, batch), **ODD}

    line_trainer(loss=loss, packs=[logger := new()]).fit([rows(10)])
    values = {name: value for row in read(logger) for name, value in row.items()}
    for name, value in ODD.items():
        assert values[logger.label("metric/step" if name == "step" else name)] == value


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    logger = CSVLogger(tmp_path / "log.csv", every=1)
    line_trainer(loss=lambda m, b: {"loss": line_loss(m, b), **ODD}, packs=[logger]).fit(DATA[:1])
    header, _ = logger.path.read_text().splitlines()
    assert '''"'=1+1","'-x","\'\'=1+1","'1/2","a;""b"",\\n\\x1b","metric/step"''' in header


@files
def test_nan_and_infinity_survive_a_resume(new, tmp_path):
    for steps in (1, 2):
        trainer = line_trainer(packs=[logger := new(), Checkpoint(tmp_path / "run")])
        trainer.on("post_step", lambda event: event.trainer.log("a", math.nan))
        trainer.on("post_step", lambda event: event.trainer.log("b", -math.inf))
        trainer.fit(DATA, steps=steps)
    assert [(str(float(r["a"])), float(r["b"])) for r in read(logger)] == [("nan", -math.inf)] * 2


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero3", "sddp"])
@pytest.mark.cpu
def test_the_log_is_the_plain_loops_in_any_order(backend, tmp_path):
    model, expected = Net(), []
    scheduler = decay(optimizer := adam(model))
    for batch in large_batches(loader(), 2):
        optimizer.zero_grad()
        (loss := mse(model, batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        expected.append([loss.item(), norm.item(), *scheduler.get_last_lr()])
        optimizer.step()
        scheduler.step()
    for first, second, rows_in_second in ((0, 1, 6), (2, 3, 5)):
        total = 6 * expected[first][0] + rows_in_second * expected[second][0]
        expected[second][0] = total / (6 + rows_in_second)
    for order in (1, -1):
        model, logger = Net(), JSONLogger(tmp_path / str(order), every=2)
        optimizer, packs = adam(model), [logger, ClipNorm(0.5), pack(backend)][::order]
        trainer = quiet(model, mse, optimizer, scheduler=decay(optimizer), packs=packs)
        trainer.fit(loader())
        logged = [[r[k] for k in ("loss", "grad_norm", "lr/0", "lr/1")] for r in read(logger)]
        torch.testing.assert_close(logged, expected[1::2], atol=1e-6, rtol=0)
        assert len(list(logger.path.parent.iterdir())) == 1


@pytest.mark.ranks(2)
def test_the_norm_is_logged_under_sharding_when_nothing_else_measures_it(tmp_path):
    logger = JSONLogger(tmp_path, every=1)
    line_trainer(2, packs=["fsdp", logger], without=["nonfinite"]).fit(split([rows([3, 4])] * 2))
    assert curve(logger, "grad_norm") == [(1, 5)]


@pytest.mark.cpu
def test_nothing_is_read_between_rows(tmp_path):
    trainer = line_trainer(packs=[JSONLogger(tmp_path, every=4)], without=["nonfinite"])
    read_at = set()

    def spying(name):
        original = getattr(torch.Tensor, name)
        spy = lambda self: (read_at.add(trainer.state.step), original(self))[1]  # noqa: E731
        return mock.patch.object(torch.Tensor, name, spy)

    with spying("item"), spying("tolist"), spying("__float__"), spying("__bool__"):
        trainer.fit(DATA)
    assert read_at == {4, 8}


@pytest.mark.cpu
def test_throughput_leaves_out_validation(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def loss(model, batch):
        clock[0] += 0.5 if model.training else 100
        return line_loss(model, batch)

    logger = CSVLogger(tmp_path, every=4)
    line_trainer(loss=loss, packs=[logger]).fit([rows(1, 2, 3)] * 8, [rows(1)], val_every=3)
    assert curve(logger, "perf/steps_per_second") == [(4, 2), (8, 2)]
    assert curve(logger, "perf/items_per_second") == [(4, 6), (8, 6)]
    assert 0.01 < curve(logger, "perf/host_peak_gib")[0][1] < 100


def test_bad_input_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(ConfigError, match="every is 0"):
        CSVLogger(tmp_path, every=0)
    with pytest.raises(ConfigError, match="Give a path"):
        JSONLogger("memory://logs")
    with mock.patch("importlib.util.find_spec", return_value=None):
        for logger in (TensorBoard, MLflow, WandB):
            with pytest.raises(ConfigError, match="pip install"):
                logger("x")
    (tmp_path / "file").touch()
    trainer = line_trainer(packs=[CSVLogger(tmp_path / "file" / "log.csv")])
    with pytest.raises(ConfigError, match="cannot write"):
        trainer.fit(DATA)
    assert trainer.state.step == 0


def test_a_row_has_the_rate_of_an_update_from_before_the_resume(tmp_path):
    for steps in (1, 2):
        trainer = line_trainer(packs=[logger := JSONLogger(tmp_path, 2), Checkpoint(tmp_path)])
        trainer.veto("pre_optimizer_step", lambda event: event.step == 1)
        trainer.fit(DATA, steps=steps)
    assert [row.values["lr"] for row in logger.rows()] == [1]
