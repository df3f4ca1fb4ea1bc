"""Timing by turns, so that a drifting machine treats all contenders alike."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any


def interleaved(
    contenders: dict[str, Callable[[], Any]],
    rounds: int,
    own_clock: bool = False,
    warm_up: bool = True,
) -> dict[str, list[float]]:
    """Each contender's seconds in each round, after one round to `warm_up`.

    With `own_clock`, a contender returns the seconds that count.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    gc.collect()
    for turn in range(rounds + warm_up):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            began = time.perf_counter()
            result = contenders[name]()
            times[name].append(result if own_clock else time.perf_counter() - began)
    return {name: seconds[warm_up:] for name, seconds in times.items()}


def report(title: str, times: dict[str, list[float]], steps: int) -> None:
    """A table of median times, and of each round's ratio to the first contender."""
    baseline = next(iter(times.values()))
    print(f"\n{title}\n{'':<28}{'µs/step':>10}{'ratio':>8}  quartiles")
    for name, seconds in times.items():
        ratios = [own / base for own, base in zip(seconds, baseline, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        each = statistics.median(seconds) / steps * 1e6
        print(f"{name:<28}{each:>10.1f}{middle:>8.3f}  {low:.3f}-{high:.3f}", flush=True)
