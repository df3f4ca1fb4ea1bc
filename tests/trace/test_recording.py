import gc
import json
import sys
import threading
from dataclasses import dataclass

import pytest
import torch

import evtrain
from evtrain import ConfigError, Signal, Stage, Trace, on, veto
from evtrain.events import Event
from evtrain.loop.agenda import agenda_of
from evtrain.trace import delayed, sink
from evtrain.trace.reader import open_run
from evtrain_plugins import Checkpoint, ClipNorm
from tests.distributed.forked import run_forked
from tests.helpers import (
    Net,
    assert_same,
    clip_norm,
    line_trainer,
    loader,
    plain_loop,
    quiet,
    record,
    rows,
)
from tests.trace.helpers import cli, named, traced

pytestmark = pytest.mark.cpu


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("watch", [False, True])
def test_tracing_changes_no_result_and_no_collective(world_size, watch):
    def fit(*packs):
        trainer = quiet(Net(), packs=[ClipNorm(0.5), *packs], accumulate=2)
        before = trainer.world.exchanges
        trainer.fit(loader(), loader(6), epochs=2)
        # A trace sees the clip and the verdict where they happen, and asks for nothing else.
        needs = agenda_of(trainer.bus).needs._replace(clip_in_kernel=None, queued_update=None)
        return trainer, trainer.world.exchanges - before, needs

    (plain, *loop), (trainer, *traced_loop) = fit(), fit(Trace(watch=watch))
    assert traced_loop == loop
    assert_same(trainer, plain, tolerance=0)
    expected = plain_loop(Net(), loader(), window=2 * world_size, epochs=2, edit=clip_norm(0.5))
    assert_same(trainer, expected)


@pytest.mark.ranks(2)
def test_one_rank_can_trace_alone(tmp_path):
    trace = Trace(tmp_path, watch=True)
    trainer = quiet(Net(), packs=[trace] * evtrain.world().rank)
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=2))
    assert [path.name for path in tmp_path.rglob("*.jsonl")] == ["rank-1.jsonl"]
    assert "1 of 2 ranks" in cli("summary", tmp_path).out


def test_an_untraced_fit_runs_no_tracing_code():
    trainer, files = line_trainer(), set()
    gc.collect()  # or an earlier test's trace may end during the fit
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        trainer.fit([rows(1.0)])
    finally:
        sys.setprofile(None)
    assert any(file.endswith("evtrain/loop/step.py") for file in files)
    assert not any("evtrain/trace/" in file for file in files)


def test_a_step_is_recorded_in_the_order_that_it_ran():
    spans = [span for span in traced(None, ClipNorm(1.0)).spans() if span.step == 1]
    points = [span.name for span in spans if span.site.kind in ("signal", "stage")]
    order = ["fetch", "pre_step", "forward", "pre_backward", "backward", "clip", "post_step"]
    assert [name for name in points if name in order] == order
    clip = next(span for span in spans if span.name == "ClipNorm.clip")
    assert (clip.site.kind, clip.site.point, clip.site.pack) == ("replace", "clip", "ClipNorm")
    assert clip.site.location.startswith("evtrain_plugins/clip.py:")
    assert clip.parent.start <= clip.start <= clip.end <= clip.parent.end
    assert clip.seconds == (clip.end - clip.start) / 1e9


def test_steps_have_the_numbers_that_logs_and_checkpoints_give_them(tmp_path):
    packs = [trace := Trace(steps=range(2, 3)), Checkpoint(tmp_path, every=2)]
    trainer = quiet(Net(), packs=packs)
    logged = record(trainer, "on_metrics", lambda event: (event.step, event.metrics))
    trainer.fit(loader(), loader(3), steps=3, val_every=2)
    assert {span.step for span in trace.spans()} == {2}
    assert (tmp_path / "0001-step-2").exists()
    for name in ("backward", "evaluation", "write_checkpoint"):
        assert len(named(trace, name)) == 1
    (traced_row,) = [each for each in trace.records() if "metrics" in each]
    assert (traced_row["step"], traced_row["metrics"]) in logged


def test_vetoes_skips_and_replacements_are_recorded():
    @veto("pre_step", once=2)
    def worded(event):
        return "too hot"

    @veto("pre_backward", once=3)
    def terse(event):
        return True

    trace = traced(None, worded, terse)
    vetoes = [(span.step, span.name, span.veto) for span in trace.spans() if span.veto]
    assert vetoes == [(2, "worded", "too hot"), (3, "terse", "vetoed by terse")]
    assert [each["step"] for each in trace.records() if "skip" in each] == [2, 3]
    (aside,) = named(trace, "optimizer_step")[0].site.aside
    assert aside.endswith("fused.step replaces it")


def test_the_loss_and_norm_are_those_that_listeners_get():
    trace = Trace()
    trainer = quiet(Net(), packs=[trace], accumulate=2)
    logged = record(trainer, "on_metrics", lambda event: event.metrics)
    trainer.fit(loader())
    assert [each["metrics"] for each in trace.records() if "metrics" in each] == logged


def test_an_error_is_recorded_even_outside_the_chosen_steps(tmp_path):
    @on("post_step", once=2)
    def fragile(event):
        raise KeyError("lost")

    for chosen, errors in ((range(9), ["KeyError: 'lost'"]), (range(5, 9), [])):
        trace = Trace(tmp_path, steps=chosen)
        with pytest.raises(KeyError):
            quiet(Net(), packs=[fragile, trace]).fit(loader())
        assert [span.error for span in named(trace, "fragile")] == errors
        summary = cli("summary", tmp_path).out
        assert "failed at step 2: KeyError: 'lost'" in summary
        assert "raised in post_step, handler fragile (trace/test_recording.py" in summary


@dataclass(slots=True, eq=False)
class Phased(Event):
    phase: str


def test_own_signals_later_handlers_and_phases_are_recorded():
    trace, sample = Trace(), Signal("on_sample", Phased)
    trainer = line_trainer(packs=[trace])
    trainer.on(sample, lambda event: None, name="late")
    trainer.emit(sample, phase='critic "2"')
    assert [(span.name, span.phase) for span in trace.spans()] == [
        ("on_sample", 'critic "2"'),
        ("late", 'critic "2"'),
    ]


def test_a_stage_in_another_thread_does_not_nest_in_the_loop(tmp_path):
    upload = Stage("upload", Event, default=lambda event: None)

    @on("post_step", once=1)
    def start(event):
        thread = threading.Thread(target=event.trainer.run, args=[upload], name="writer")
        thread.start()
        thread.join()

    (span,) = named(traced(tmp_path, start, watch=True), "upload")
    assert (span.thread, span.parent) == ("writer", None)
    assert "Time in other threads" in cli("summary", tmp_path).out
    assert "[upload], in thread writer" in cli("show", tmp_path, "--step", 1).out


@pytest.mark.ranks(2)
def test_waits_and_fillers_are_recorded_and_another_trainer_is_not():
    trace = Trace()
    trainer = quiet(Net(), packs=[trace])
    trainer.fit(loader(9))
    assert [span.step for span in named(trace, "fit()")] == [1, 2]
    assert [span.filler for span in named(trace, "forward")] == [False, trainer.world.rank == 1]
    recorded = len(trace.spans())
    quiet(Net()).fit(loader(9))
    assert len(trace.spans()) == recorded


def test_only_the_chosen_steps_are_recorded():
    trace = traced(chosen=range(1, 3), watch=True)
    assert {each["step"] for each in trace.records() if "step" in each} == {1, 2}


def test_a_full_trace_stops_growing_but_takes_the_error(tmp_path, caplog):
    trace = Trace(tmp_path, max_bytes=sink.LEAST_BYTES)
    trainer = line_trainer(packs=[trace])
    trainer.on("post_step", lambda event: 1 / 0, once=200)
    with pytest.raises(ZeroDivisionError):
        trainer.fit([rows(1.0)] * 200)
    assert sink.LEAST_BYTES / 2 < trace.path.stat().st_size <= sink.LEAST_BYTES
    assert caplog.text.count("The trace is full") == 1
    summary = cli("summary", tmp_path).out
    assert "reached max_bytes" in summary
    assert "ZeroDivisionError" in summary
    assert "ends at" not in summary


def test_a_disk_that_fills_ends_the_trace_and_not_the_fit(tmp_path, caplog):
    trace = Trace(tmp_path)
    trainer = line_trainer(packs=[trace])

    def refuse(data):
        raise OSError("No space left on device")

    trace._tracer._sink._file.write = refuse
    trainer.fit([rows(1.0)] * 3)
    assert trainer.model.w.item() == -3
    assert caplog.text.count("No space left") == 1


@pytest.mark.ranks(1, 2)
def test_a_second_run_keeps_the_first(tmp_path, world_size):
    world = evtrain.world()
    if world.rank == 0:
        (tmp_path / "run-1").mkdir()
        (tmp_path / "run-1/rank-0.jsonl").write_text("precious")
    world.barrier()
    paths = [traced(tmp_path, steps=steps).path for steps in (1, 2)]
    assert paths == [tmp_path / f"run-{run}/rank-{world.rank}.jsonl" for run in (2, 3)]
    assert (tmp_path / "run-1/rank-0.jsonl").read_text() == "precious"
    assert f"run-3: steps 1 to 2, {world_size} of" in cli("summary", tmp_path).out
    assert "run-2: steps 1 to 1" in cli("summary", tmp_path / "run-2").out


def test_a_trace_ends_when_closed_or_with_its_trainer(tmp_path):
    gc.collect()
    threads, trace = set(threading.enumerate()), Trace(tmp_path)
    trainer = line_trainer(packs=[trace])
    trace.close()
    trainer.fit([rows(1.0)])
    assert trace.spans() == []
    line_trainer(packs=[Trace(tmp_path)]).train_step([rows(1.0)])
    gc.collect()
    assert set(threading.enumerate()) <= threads
    assert "loss 0" in cli("show", tmp_path, "--step", 1).out


def test_a_killed_job_traced_from_the_environment_is_readable(tmp_path):
    script = """
import multiprocessing, os
multiprocessing.set_start_method('fork', force=True)
from tests.helpers import Net, loader, quiet
trainer = quiet(Net())
trainer.on("post_backward", lambda event: os.kill(os.getpid(), 9), once=4, name="crash")
trainer.fit(loader(num_workers=1))
"""
    environment = {"EVTRAIN_TRACE": str(tmp_path), "EVTRAIN_TRACE_WATCH": "1"}
    assert run_forked(tmp_path, script, **environment).statuses == [-9]
    ending = "ends at step 4, inside [step] > [micro_batch] > post_backward > crash"
    assert ending in cli("summary", tmp_path).out


def test_each_finished_step_is_on_disk_before_the_next_begins(tmp_path):
    trace = Trace(tmp_path)
    trainer = line_trainer(packs=[trace])

    def finished(event):
        (rank,) = open_run(tmp_path)
        return [span.step for span in rank.spans() if span.name == "post_step" and span.end]

    on_disk = record(trainer, "pre_step", finished)
    trainer.fit([rows(1.0)] * 3)
    assert on_disk == [[], [1], [1, 2]]


def test_the_environment_sets_every_option(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("EVTRAIN_TRACE", str(tmp_path))
    options = {"WATCH": "true", "STEPS": "2:5", "MAX_BYTES": "100000", "TIMEOUT": "7.5"}
    for name, value in options.items():
        monkeypatch.setenv(f"EVTRAIN_TRACE_{name}", value)
    trace = line_trainer().packs[-1]
    assert (trace.watch, trace.steps, trace.max_bytes) == (True, range(2, 5), 100000)
    assert trace.timeout == 7.5
    line_trainer(packs=[Trace()])
    assert "EVTRAIN_TRACE is not used" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("STEP", "1:2", "Did you mean 'EVTRAIN_TRACE_STEPS'"),
        ("STEPS", "5:2", "no range of steps"),
        ("WATCH", "maybe", "Give 1 or 0"),
        ("TIMEOUT", "soon", "EVTRAIN_TRACE_TIMEOUT is 'soon'. Give a number"),
        ("DEVICE_TIMES", "1", "needs a CUDA device"),
    ],
)
def test_a_bad_variable_is_named(tmp_path, monkeypatch, name, value, message):
    monkeypatch.setenv("EVTRAIN_TRACE", str(tmp_path))
    monkeypatch.setenv(f"EVTRAIN_TRACE_{name}", value)
    with pytest.raises(ConfigError, match=message):
        line_trainer()


@pytest.mark.parametrize(
    "options",
    [
        {"dir": True},
        {"watch": "no"},
        {"steps": (1, 2)},
        {"steps": range(0, 9, 2)},
        {"max_bytes": 10},
        {"timeout": float("nan")},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ConfigError, match=f"Trace's {next(iter(options))} is"):
        Trace(**options)


def test_a_trace_that_cannot_work_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="No trace can be written in"):
        line_trainer(packs=[Trace(tmp_path / "file")])
    with pytest.raises(ConfigError, match="two traces"):
        line_trainer(packs=[Trace(), Trace()])
    with pytest.raises(ConfigError, match="has not begun"):
        Trace().spans()


def test_handlers_appear_by_name_in_the_profiler():
    trainer = line_trainer(packs=[ClipNorm(1.0), Trace()])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.fit([rows(1.0)])
    assert {"[backward]", "clip: ClipNorm.clip"} <= {event.name for event in profile.events()}


def test_device_times_reach_their_spans_however_late_the_device_is(tmp_path, monkeypatch):
    clock = iter(range(10**6))

    class Late:
        """What torch.cuda.Event offers, on a device that finishes only when it is waited for."""

        def __init__(self):
            self.milliseconds, self.done = next(clock), False

        def query(self):
            return self.done

        def synchronize(self):
            self.done = True

        def elapsed_time(self, end):
            assert end.done
            return end.milliseconds - self.milliseconds

    monkeypatch.setattr(delayed.DeviceTimes, "_mark", lambda self: Late())
    trace = Trace(tmp_path, device_times=True)
    trainer = line_trainer()
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "device", torch.device("cuda"))
        trace.setup(trainer)
    trainer.fit([rows(1.0)] * 2)
    # The stage's two events have its handler's two between them.
    assert [span.device_ns for span in named(trace, "forward")] == [3 * 10**6] * 2
    assert "[forward], 3.00 ms on the device" in cli("show", tmp_path, "--step", 1).out
    summary = cli("summary", tmp_path).out
    assert "Times are the host's" in summary
    assert "6.00 ms  [forward]" in summary


@pytest.mark.device
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_device_times_and_fingerprints_on_a_gpu():
    trace = Trace(watch=True, device_times=True)
    trainer = quiet(Net(), packs=[trace])
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader()))
    assert all(span.device_ns > 0 for span in named(trace, "forward"))


def test_every_line_is_strict_json_whatever_the_values(tmp_path):
    trace = Trace(tmp_path, watch=True)
    trainer = line_trainer(packs=[trace])
    trainer.veto("pre_step", lambda event: "\ud800\n" + "x" * 10**6, once=2)
    trainer.fit([rows(float("nan"))] * 2)
    lines = trace.path.read_text("ascii").splitlines()
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert {"loss": "nan", "grad_norm": "nan"} in [each.get("metrics") for each in records]
    assert max(map(len, lines)) < 2 * sink.MOST_CHARACTERS
