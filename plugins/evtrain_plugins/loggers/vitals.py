"""What is logged without asking: learning rates, throughput and memory."""

import resource
import sys
import time
from typing import Any

import torch
from torch import Tensor

from evtrain import Trainer
from evtrain.events import UpdateEvent
from evtrain_plugins.loggers.flops import Flops

_GIB = 2**30
# getrusage counts in bytes on macOS, and in KiB elsewhere.
_RSS_BYTES = 1 if sys.platform == "darwin" else 1024


class Vitals:
    """One logger's measurements since its last row. They never pass through another pack."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._queued: dict[str | None, dict[int, list[Any]]] = {}
        self._rates: dict[str | None, dict[int, list[Any]]] = {}
        self._loaded_rates: dict[str, float] = {}
        self.flops = Flops()
        self.restart()

    def restart(self) -> None:
        """Begin a new interval."""
        state = self._trainer.state
        self._began, self._step, self._items = time.perf_counter(), state.step, state.items
        self.flops.total = 0.0

    def leave_out(self, seconds: float) -> None:
        """Leave time that was not spent on training out of the speeds."""
        self._began += seconds

    def note_rates(self, event: UpdateEvent) -> None:
        """Note the rates that this update uses, since the scheduler moves on before the row."""
        rates = [group.get("lr") for group in event.optimizer.param_groups]
        self._queued.setdefault(event.phase, {})[id(event.optimizer)] = [
            rate.clone() if isinstance(rate, Tensor) else rate for rate in rates if rate is not None
        ]

    def keep_rates(self, phase: str | None) -> None:
        """Keep the noted rates, since their update was applied."""
        self._rates[phase] = self._queued.pop(phase, {})

    def rates(self) -> dict[str, float]:
        """The rates of each phase's last update since the last row, by their names in a row."""
        values = dict(self._loaded_rates)
        for phase, optimizers in self._rates.items():
            name = "lr" if phase is None else f"{phase}/lr"
            rates = [rate for groups in optimizers.values() for rate in groups]
            for index, rate in enumerate(rates):
                values[name if len(rates) == 1 else f"{name}/{index}"] = float(rate)
        return values

    def load_rates(self, rates: dict[str, float]) -> None:
        """Go back to what `rates` returned."""
        self._loaded_rates, self._rates = rates, {}

    def take(self) -> dict[str, float]:
        """The values of the interval that ends here, if it has a step."""
        state, device = self._trainer.state, self._trainer.device
        if state.step <= self._step:
            return {}
        values = self.rates()
        self.load_rates({})
        seconds = max(time.perf_counter() - self._began, sys.float_info.epsilon)
        values["perf/steps_per_second"] = (state.step - self._step) / seconds
        values["perf/items_per_second"] = (state.items - self._items) / seconds
        if self.flops.total > 0:
            values["perf/flops_per_second"] = self.flops.total / seconds
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_BYTES
        values["perf/host_peak_gib"] = resident / _GIB
        # MPS keeps no peak.
        if device.type not in ("cpu", "mps"):
            values["perf/device_peak_gib"] = torch.accelerator.max_memory_allocated(device) / _GIB
        self.restart()
        return values
