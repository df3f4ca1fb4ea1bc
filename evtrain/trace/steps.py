"""The step numbers in a trace, which are those of logs and checkpoints: the first step is 1.

What happens between two steps, such as a validation or a save, has the number of the step before
it. What happens before the first step has the number 0.
"""

import re
import sys
from typing import Any

from evtrain import signals
from evtrain.errors import ConfigError
from evtrain.trace.spans import Site, Span

ALL_STEPS = range(sys.maxsize)
_PARTS_OF_A_STEP = {
    point.name
    for point in (signals.fetch, signals.pre_step, signals.step, signals.on_skip, signals.post_step)
}


def number_at(site: Site, finished: int, current: int) -> int:
    """The step of a span that lies in no other. `finished` is its event's `step`."""
    if site.kind == "wait" or site.name == signals.on_exception.name:
        return _still_in(current, finished)
    return finished + (site.name in _PARTS_OF_A_STEP)


def _still_in(current: int, finished: int) -> int:
    """A wait or an error can come in the middle of a step, or after it."""
    return current if current == finished + 1 else finished


def parse_steps(text: str) -> range:
    """`100:110` is steps 100 to 109. Either end may be left out."""
    match = re.fullmatch(r"(\d{0,18}):(\d{0,18})", text.strip())
    if not match or not (steps := range(int(match[1] or 0), int(match[2] or sys.maxsize))):
        raise ConfigError(f"{text!r} is no range of steps. Write one as 100:110, 100: or :110.")
    return steps


class Version1Steps:
    """Renumbers the records of a version 1 trace, which hold `event.step`, as they are read."""

    def __init__(self) -> None:
        self._current = 0

    def renumber(
        self, kind: str, record: dict[str, Any], sites: dict[int, Site], inside: list[Span]
    ) -> None:
        """`inside` holds the spans that are open at this record."""
        step = record["step"]
        if kind == "metrics":
            record["step"] = step + 1
            return
        if kind == "in" and not inside and record[kind] in sites:
            self._current = number_at(sites[record[kind]], step, self._current)
        elif kind == "hang" and not inside:  # outside the chosen steps, so only its text has a path
            outermost = re.split(r"[\]* ]", record[kind].lstrip("["))[0]
            self._current = number_at(Site(outermost, outermost), step, self._current)
        elif not inside:
            self._current = _still_in(self._current, step)
        record["step"] = self._current
