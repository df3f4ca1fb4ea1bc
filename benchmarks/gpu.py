"""evtrain on one GPU, beside its peers, their compiled modes and loops written by hand.

Each job has a process of its own. The launch-bound ones compile side by side, and only one job is
timed at a time. Without a GPU the models are toys, which shows only that the benchmark runs.
"""

import argparse
import contextlib
import copy
import io
import logging
import math
import multiprocessing
import os
import statistics
import time
import traceback
import warnings
from functools import partial
from importlib.util import find_spec

import torch

import evtrain
from benchmarks import contenders as c
from benchmarks.gpu_workloads import jobs
from benchmarks.timing import interleaved, report
from benchmarks.workloads import classify
from evtrain_plugins import Capture, Compile

ON_GPU = torch.cuda.is_available()
JOBS = jobs(ON_GPU)
PEERS = {
    "Ignite": partial(c.ignite, fused=True),
    "Accelerate": partial(c.accelerate, fused=True),
    "Lightning": partial(c.lightning, fused=True, barebones=True),
}
GRAPHED, NO_READ = ", reduce-overhead", "loop with no host read"
CAPTURE, BOTH = "Capture()", "Capture(), Compile()"
# Steps at each end of an epoch that are not timed: set-up, reading ahead and Capture's last check.
MARGIN = 3
# The last seconds of the budget are for timing, so a job that is still compiling is given up.
TIMING_SECONDS = 60


class Timed:
    """Batches that note the time as they are fetched, so that all contenders are timed alike."""

    def __init__(self, source, steps):
        self.source, self.steps, self.times = source, steps, []

    def __len__(self):
        return self.steps + 2 * MARGIN

    def __iter__(self):
        for index in range(len(self)):
            if index in (MARGIN, MARGIN + self.steps):
                torch.get_device_module(evtrain.world().device).synchronize()
                self.times.append(time.perf_counter())
            yield self.source[index % len(self.source)]


def line_up(job, device):
    """Each contender with its loss function. The peers get fused optimizers."""

    def loss(model, batch):
        with torch.autocast(device.type, torch.bfloat16, job.autocast, cache_enabled=False):
            return classify(model, batch)

    def ours(*packs):
        return partial(c.ours, packs=[*packs, *["bf16-mixed"][: job.autocast]]), classify

    options = {} if ON_GPU else {"backend": "aot_eager"}
    peers = {name: peer for name, peer in PEERS.items() if find_spec(name.lower())}
    if not job.launch_bound:
        theirs = torch.compile(loss, **options) if job.compiled else loss
        # One peer, since each contender holds a model and its optimizer's state.
        others = dict([*peers.items()][:1]) | {NO_READ: partial(c.plain, fused=True)}
        first = ours(Compile(**options)) if job.compiled else ours()
        return {"evtrain": first} | {name: (each, theirs) for name, each in others.items()}
    graphed = torch.compile(loss, **options or {"mode": "reduce-overhead"})
    return {
        "evtrain": ours(),
        CAPTURE: ours(Capture()),
        BOTH: ours(Capture(), Compile(**options)),
        **{name: (peer, loss) for name, peer in peers.items()},
        **{name + GRAPHED: (peer, graphed) for name, peer in peers.items()},
        NO_READ: (partial(c.plain, fused=True), loss),
        **({"one hand-made graph": (c.one_graph, loss)} if ON_GPU else {}),
    }


def warmed_up(job, steps):
    """A function for each contender that trains an epoch, and returns the seconds that count."""
    device, epochs = evtrain.world().device, {}
    torch.manual_seed(0)
    with device:
        model = job.model().train()
    batches = list(job.data(4))
    if ON_GPU and not job.launch_bound:
        batches = [tuple(part.pin_memory() for part in batch) for batch in batches]

    def epoch(train, data, model):
        train()
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise RuntimeError("A contender's weights are not finite.")
        return data.times[-1] - data.times[-2]

    for name, (contender, loss) in line_up(job, device).items():
        own, data = copy.deepcopy(model), Timed(batches, steps)
        epochs[name] = partial(epoch, contender(own, loss, data, device), data, own)
        try:
            epochs[name]()
        except Exception as error:
            error.add_note(f"The contender was {name}.")
            raise
    return epochs


def serve(name, connection):
    """In a job's process: warm up, say so, and take the times when asked to."""
    job = JOBS[name]
    steps, rounds = (20, 5) if job.launch_bound else (8, 3)
    steps, rounds = (steps, rounds) if ON_GPU else (2, 3)
    warnings.simplefilter("ignore")
    # Progress bars are dropped, but not a word that a pack runs eagerly.
    logging.getLogger("evtrain").addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter(f"{name}: %(message)s"))
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            epochs = warmed_up(job, steps)
            connection.send(True)
            connection.recv()
            times = interleaved(epochs, rounds, own_clock=True, warm_up=False)
        report(job.title, times, steps)
        connection.send({each: statistics.median(seconds) for each, seconds in times.items()})
    except Exception:
        connection.send(traceback.format_exc())


class Benchmark:
    """`start` may come early, so that compiling overlaps other work. `finish` needs an idle GPU."""

    def __init__(self, names=(), seconds=math.inf):
        self._deadline = time.monotonic() + seconds
        self._names, self._workers, self._times = [], {}, {}
        self._failed = False
        self._notes = [f"{peer} is not installed" for peer in PEERS if not find_spec(peer.lower())]
        if not ON_GPU:
            self._notes.append("there is no GPU, so these toy models' figures mean nothing")
        for name in names or JOBS:
            if missing := [each for each in JOBS[name].needs if not find_spec(each)]:
                self._notes.append(f"{name} was left out, since {missing[0]} is not installed")
            else:
                self._names.append(name)

    def start(self):
        # Or each job's compiler would take all cores.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        for name in self._names:
            if JOBS[name].launch_bound:
                self._launch(name)

    def finish(self):
        """Time and report. Returns whether no job has failed; a missed target is no failure."""
        for name in [name for name in self._workers if self._answer(name, TIMING_SECONDS)]:
            self._time(name)
        for name in self._names:
            if not JOBS[name].launch_bound:  # these need the GPU's memory to themselves
                self._launch(name)
                if self._answer(name):
                    self._time(name)
        self._print_targets()
        print(*(f"Note: {note}." for note in self._notes), sep="\n")
        return not self._failed

    def close(self):
        for name in self._workers:
            self._end(name)

    def _launch(self, name):
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(name, theirs))
        process.start()
        theirs.close()
        self._workers[name] = process, ours

    def _end(self, name):
        process, _ = self._workers[name]
        process.kill()
        process.join()

    def _answer(self, name, spare=0):
        _, connection = self._workers[name]
        left = max(self._deadline - spare - time.monotonic(), 0)
        try:
            answer = connection.recv() if connection.poll(min(left, 3600)) else None
        except EOFError:
            answer = "Its process died."
        if answer is None:
            self._notes.append(f"{name} ran out of time; run `python -m benchmarks.gpu {name}`")
        elif isinstance(answer, str):
            self._failed = True
            self._notes.append(f"{name} failed")
            print(f"\n{name} failed:\n{answer}", flush=True)
        else:
            return answer
        self._end(name)
        return None

    def _time(self, name):
        self._workers[name][1].send(True)
        if times := self._answer(name):
            self._times[name] = times
            self._workers[name][0].join(3)
        self._end(name)

    def _print_targets(self):
        def line(title, ratios, least):
            if ratios:
                ratio = statistics.geometric_mean(ratios)
                verdict = ("met" if ratio >= least else "missed") if ON_GPU else "not judged"
                print(f"{title:<68}{ratio:>6.2f}  target {least:.2f}, {verdict}")

        def gains(names, own, rivals):
            """How many times faster it is than the fastest rival, in each job that has one."""
            found = [
                (times[own], [times[rival] for rival in rivals if rival in times])
                for times in map(self._times.get, names)
            ]
            return [min(theirs) / ours for ours, theirs in found if theirs]

        small = [name for name in self._times if JOBS[name].launch_bound]
        print(f"\nTimes faster, by the geometric mean of {len(small)} of 5 launch-bound jobs")
        line(f"{CAPTURE} against the fastest eager peer", gains(small, CAPTURE, PEERS), 4)
        graphed = [peer + GRAPHED for peer in PEERS]
        line(f"{BOTH} against the fastest peer{GRAPHED}", gains(small, BOTH, graphed), 2)
        print("Times faster, in each compute-bound job")
        for name in (name for name in self._times if name not in small):
            line(f"{name} against a peer", gains([name], "evtrain", PEERS), 1)
            line(f"{name} against a {NO_READ}", gains([name], "evtrain", [NO_READ]), 0.99)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the time budget")
    arguments = parser.parse_args()
    if wrong := set(arguments.jobs) - set(JOBS):
        parser.error(f"there is no job {min(wrong)!r}")
    with contextlib.closing(Benchmark(arguments.jobs, arguments.seconds)) as benchmark:
        benchmark.start()
        raise SystemExit(not benchmark.finish())
