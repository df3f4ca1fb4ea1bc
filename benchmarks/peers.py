"""evtrain beside Lightning, Accelerate, Ignite and hand-written loops, taking turns in one run.

Under `torchrun --nproc-per-node 2` it compares their data parallelism.
"""

import argparse
import contextlib
import io
import time
import warnings
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

import evtrain
from benchmarks import contenders as c
from benchmarks.timing import interleaved, report
from benchmarks.workloads import WORKLOADS, classify


def compiled(contender):
    def build(model, *arguments):
        model.compile()
        return contender(model, *arguments)

    return build


def replicated(contender, **options):
    return lambda model, *rest: contender(
        nn.parallel.DistributedDataParallel(model, **options), *rest
    )


def line_up(workload):
    """evtrain's default comes first, so that each ratio is how many times slower another is."""
    if evtrain.world().size > 1:
        return {
            "evtrain": c.ours,
            "evtrain, from a stream": partial(c.ours, stream=True),
            "Lightning": c.lightning,
            "Accelerate": c.accelerate,
            "Accelerate, tuned": partial(c.accelerate, fused=True),
            "Ignite": replicated(c.ignite),
            "plain loop": replicated(c.plain),
            "hand-tuned": replicated(c.hand_tuned, gradient_as_bucket_view=True),
        }
    tuned = {
        "Lightning, tuned": partial(c.lightning, fused=True, barebones=True),
        "Accelerate, tuned": partial(c.accelerate, fused=True),
        "Ignite, tuned": partial(c.ignite, fused=True),
    }
    contenders = {
        "evtrain": c.ours,
        "evtrain, Capture()": partial(c.ours, captured=True),
        "Lightning": c.lightning,
        "Lightning, barebones": partial(c.lightning, barebones=True),
        "Accelerate": c.accelerate,
        "Ignite": c.ignite,
        "plain loop": c.plain,
        "evtrain, bare": partial(c.ours, without=evtrain.DEFAULT_PACKS),
        **tuned,
        "hand-tuned": c.hand_tuned,
    }
    if not workload.small:
        contenders["evtrain, Compile()"] = partial(c.ours, compiled=True)
        contenders["Ignite, tuned, compiled"] = compiled(tuned["Ignite, tuned"])
    return contenders


def timed(contender, workload, device):
    """From an epoch's second call of the loss to its last, so that no one's set-up counts."""
    torch.manual_seed(0)
    model, calls, left = workload.model().to(device), [], 0

    def tick():
        nonlocal left
        left -= 1
        if left in (0, workload.steps):
            torch.get_device_module(device).synchronize()
            calls.append(time.perf_counter())

    def loss(model, batch):
        tick()
        return classify(model, batch)

    loss.tick, loss.bare = tick, classify  # for a replay, which calls no function
    train = contender(model, loss, workload.data(workload.steps + 2), device)

    def epoch():
        nonlocal left
        left = workload.steps + 2
        train()
        return calls[-1] - calls[-2]

    return epoch, model


def is_wanted(name, only):
    """A peer that is not installed, as on an offline host, is left out."""
    library = name.partition(",")[0]
    is_missing = library in ("Lightning", "Accelerate", "Ignite") and not find_spec(library.lower())
    return not is_missing and (not only or name in only)


def measure(workload, device, only):
    chosen = {name: each for name, each in line_up(workload).items() if is_wanted(name, only)}
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        built = {name: timed(each, workload, device) for name, each in chosen.items()}
        times = interleaved(
            {name: epoch for name, (epoch, _) in built.items()}, workload.rounds, own_clock=True
        )
    batch = c.on(device, next(iter(workload.data(workload.steps + 1))))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        losses = [classify(model.to(device), batch).item() for _, model in built.values()]
    if evtrain.world().rank == 0:
        report(workload.title, times, workload.steps)
        print(f"final losses: {min(losses):.4f} to {max(losses):.4f}")
    if max(losses) > 1.01 * min(losses):
        raise SystemExit(
            f"The contenders trained differently: {dict(zip(built, losses, strict=True))}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--device", help="by default the accelerator, if there is one")
    parser.add_argument("--only", action="append", metavar="CONTENDER")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.workloads or WORKLOADS:
        measure(WORKLOADS[name], evtrain.world().resolve_device(options.device), options.only)
