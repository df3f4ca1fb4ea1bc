"""A batch's weight: the user's own, or a count that is checked against what the loss averaged."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

from torch import Tensor

from evtrain.data.batches import Count, count_rows, default_weight, token_counts, token_weight
from evtrain.distributed.mesh import Mesh
from evtrain.errors import ConfigError, check_function, unknown
from evtrain.loop.averaged import Divisors, MeanWatcher
from evtrain.loop.metrics import Meter, scalars_of

Weight = Callable[[Any], float] | Literal["rows", "tokens"] | None
# What a batch would weigh, by each way of counting. The way in use comes first.
Tally = dict[Count | str, float]
# So many windows are checked, since two counts can be equal by chance in one.
CHECKED_WINDOWS = 4
_NAMED = {None: default_weight, "rows": count_rows, "tokens": token_weight}


class Weigher:
    """`weigh(batch)` gives the weight. It is `settled` once a loss has confirmed the count."""

    def __init__(self, given: Weight) -> None:
        self.given = given
        if given is None or isinstance(given, str):
            if given not in _NAMED:
                raise unknown("weight", given, ["rows", "tokens"], "Or give a function.")
            self._first: Callable[[Any], float] = _NAMED[given]
        else:
            check_function("weight", given, "batch")
            self._first = given
        self._per_row: float | None = None  # of all batches so far, while nothing has settled it
        self._checks = CHECKED_WINDOWS if given in (None, "tokens") else 0
        self.weigh, self.settled = self._first, False
        self.chosen: Count | str = "default"

    def wants_check(self, batches: list[Any]) -> bool:
        """True in the first windows, and later if rows and tokens stop being in proportion."""
        if self._checks:
            self._checks -= 1
            return any(map(token_counts, batches))
        if self.settled or self._per_row is None:
            return False
        return any(self.weigh(batch) != self._per_row * count_rows(batch) for batch in batches)

    def tally(self, batch: Any) -> Tally:
        """The batch's weight by each way of counting. It is empty if only rows can be counted."""
        counts: Tally = {count: count(batch) or 0 for count in token_counts(batch)}
        if not counts:
            return {}
        tally: Tally = {self.chosen: self.weigh(batch), "default": self._first(batch)}
        tally |= {
            count: n
            for count, n in counts.items()
            if isinstance(count, Count) and count.key == "labels"
        }
        if self.given is None:
            tally["rows"] = count_rows(batch)
        return tally | counts

    def choose(self, way: Count | str) -> None:
        self.chosen, self.settled = way, True
        if isinstance(way, Count):
            self.weigh = lambda batch: self._first(batch) if (n := way(batch)) is None else n
        else:
            self.weigh = count_rows if way == "rows" else self._first

    def alternatives(self, tally: Tally) -> list[Count | str]:
        """The plausible ways of counting. Until one is confirmed, all must give the same result."""
        labels = [way for way in tally if isinstance(way, Count) and way.is_of_labels]
        if self.given is None:
            return ["default", "rows", *labels] if labels else []
        return [] if labels else [way for way in tally if way != "rows"]

    def settle(
        self, mesh: Mesh, watched: Tally, divisors: Divisors, tallies: list[Tally]
    ) -> tuple[Count | str, float] | None:
        """On all ranks, after a window's first forward pass, which ran the `watched` batch.

        Returns a way of counting that the window must change to, and its total weight by that.
        """
        own = fitting(watched, divisors) if watched else None
        ranks = mesh.exchange("checking the weight", (own, tallies))
        # A window that is run again does not repeat this, so it is no obstacle to a retry.
        mesh.world.exchanges -= mesh.world.size > 1
        fits = [ways for ways, _ in ranks if ways is not None]
        window = [tally for _, theirs in ranks for tally in theirs]
        for way in fits[0] if fits else ():
            if all(way in ways for ways in fits) and all(tally.get(way) for tally in window):
                is_new = way != self.chosen
                self.choose(way)
                return (way, sum(tally[way] for tally in window)) if is_new else None
        for way in () if self.settled or not all(window) else self.alternatives(window[0]):
            first = window[0]
            if way == "rows" and len(window) > 1:
                self._per_row = first["default"] / first["rows"]
            if any(t.get(way, 0) * first["default"] != first[way] * t["default"] for t in window):
                raise undecided("the loss", "Trainer")
        return None


class MetricWeights:
    """In evaluation, each metric is weighted by what the first batches show it to average."""

    def __init__(self, weigher: Weigher, is_loss: bool) -> None:
        self.weigher, self._is_loss = weigher, is_loss
        self._by_name: dict[str, Weigher] = {}
        self._watched, self._in_doubt = 0, False

    def log(self, meter: Meter, batch: Any, forward: Callable[[bool], Any]) -> None:
        """Run `forward`, which is told whether it is watched, and log its output."""
        weigher, by_name, base = self.weigher, self._by_name, meter.weight
        self._watched += 1
        watching = self._watched <= CHECKED_WINDOWS and weigher.given in (None, "tokens")
        # Counted first, since the function may take its batch apart.
        tally = weigher.tally(batch) if watching or self._in_doubt else {}
        if not tally and not by_name:
            meter.log_output(forward(False))
            return
        weights = {
            name: base if own.chosen == weigher.chosen else own.weigh(batch)
            for name, own in by_name.items()
            if own.settled
        }
        watcher = MeanWatcher()
        with watcher.watching() if watching else nullcontext():
            output = forward(watching)
        values, self._in_doubt = dict(scalars_of(output)), self._in_doubt and not tally
        for name, value in values.items():
            own = by_name.setdefault(name, Weigher(weigher.given))
            if ways := fitting(tally, watcher.divisors(value)):
                way = own.chosen if own.chosen in ways else ways[0]
                own.choose(way)
                weights[name] = tally[way]
        for name, value in values.items():
            meter.weight = weights.get(name, weights.get("loss", base))
            meter.log(name, value)
            # What comes beside a loss is weighted like it, unless Python has worked it out.
            follows = "loss" in weights and (self._is_loss or isinstance(value, Tensor))
            if name not in weights and not follows and not (self._is_loss and weigher.settled):
                for index, way in enumerate(weigher.alternatives(tally)):
                    meter.weight, self._in_doubt = tally[way], True
                    meter.log(f"{name}\0{index}", value)
        meter.weight = base

    def decided(self, means: dict[str, float]) -> dict[str, float]:
        """The means without their alternatives, which must all have come to the same."""
        for key, mean in means.items():
            name, is_alternative, _ = key.partition("\0")
            first = means.get(f"{name}\0{0}", mean)
            if (
                is_alternative
                and not math.isclose(mean, first, rel_tol=1e-6)
                and math.isfinite(first)
            ):
                raise undecided(repr(name), "Trainer" if self._is_loss else "evaluate")
        return {name: mean for name, mean in means.items() if "\0" not in name}


def fitting(tally: Tally, divisors: Divisors) -> list[Count | str]:
    """The ways of counting that give one of these divisors, the likeliest first."""
    ways = [way for way, count in tally.items() if any(count in each for each in divisors)]
    # A mean over pairs of rows, as in DPO, or over larger groups.
    if divisors and "rows" in tally and tally["rows"] % max(d.start for d in divisors) == 0:
        ways.append("rows")
    return ways


def undecided(subject: str, call: str) -> ConfigError:
    return ConfigError(
        f"Weighting these batches by rows or by tokens gives different results, and nothing shows "
        f'what {subject} is a mean over. Pass weight="rows", weight="tokens" or a function '
        f"weight(batch) to {call}()."
    )
