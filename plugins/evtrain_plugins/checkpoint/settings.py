"""The rates and schedulers that a script sets, so that a resume can tell if they have changed."""

import zlib
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from evtrain import Trainer
from evtrain.toolkit import Encoder

_NO_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


class Settings:
    """What the script has set before any step."""

    def __init__(self, trainer: Trainer) -> None:
        schedulers = [schedule.scheduler for schedule in trainer.schedules.all]
        names = [type(each).__name__ for each in schedulers]
        states: list[dict[str, Any]] = [getattr(each, "state_dict", dict)() for each in schedulers]
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for optimizer in trainer.optimizers
            for group in optimizer.param_groups
        ]
        self.by_name = {
            "the number of groups": str(len(groups)),
            "the list of schedulers": str(names),
        }
        for kind, owners in (("group", groups), ("scheduler", states)):
            self.by_name |= {
                f"{key} of {kind} {index}": shown
                for index, values in enumerate(owners)
                for key, value in values.items()
                if key not in _NO_SETTINGS and (shown := _plain(value)) is not None
            }
        # A version 1 checkpoint has only this checksum of them.
        encoded = Encoder("").encode({"settings": [names, states, groups]})
        self._checksum = zlib.crc32(repr(encoded).encode())

    def changes_from(self, stored: Mapping[str, Any], keep_schedule: bool) -> list[str]:
        """How they differ from those in the pack's stored state, in words."""
        if "settings" not in stored:
            # Another release of torch may change the checksum too, so it is no ground for an error.
            return ["its settings"] * (keep_schedule and stored.get("schedule") != self._checksum)
        return [
            f"{name} was {before}, and is {self.by_name[name]}"
            for name, before in stored["settings"].items()
            if self.by_name.get(name, before) != before
        ]


def _plain(value: Any) -> str | None:
    """Numbers and texts, and collections of them, in a form that is the same in the next run."""
    if isinstance(value, Mapping):
        return _plain([item for item in value.items() if item[0] not in _NO_SETTINGS])
    if isinstance(value, list | tuple):
        return f"({', '.join(str(_plain(item)) for item in value)})"
    if isinstance(value, Tensor):
        return _plain(value.item()) if value.numel() == 1 else None
    if isinstance(value, Real) and not isinstance(value, bool):
        return f"{float(value):.7g}"
    return str(value) if isinstance(value, bool | str) else None
