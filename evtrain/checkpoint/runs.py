"""A run's folder: checkpoints named by their number and step, such as 0012-step-6000."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from evtrain.checkpoint import manifest
from evtrain.checkpoint.storage import Folder

_NAME = re.compile(r"([0-9]{4,})-step-([0-9]+)")


class Saved(NamedTuple):
    """The number counts saves, so that a run which was rolled back still knows its newest."""

    number: int
    step: int

    def __str__(self) -> str:
        return f"{self.number:04d}-step-{self.step}"


def is_in_a_run(folder: Folder) -> bool:
    return bool(_NAME.fullmatch(posixpath.basename(str(folder))))


def saved_in(run: Folder) -> list[Saved]:
    """Oldest first, whether they are sound or not."""
    with manifest.reading(run):
        matches = filter(None, map(_NAME.fullmatch, run.listing()))
        return sorted(Saved(int(match[1]), int(match[2])) for match in matches)


def finished_in(run: Folder) -> Iterator[Saved]:
    """Newest first, less those whose save or removal was broken off. Each costs a listing."""
    return (s for s in reversed(saved_in(run)) if not manifest.is_unfinished(run / str(s)))


def find(folder: Folder) -> Folder:
    """The folder itself, or the newest finished checkpoint in it, if it is a run's."""
    return next((folder / str(saved) for saved in finished_in(folder)), folder)
