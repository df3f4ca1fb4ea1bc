"""A run's folder: checkpoints named by their number and step, such as 0012-step-6000."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from evtrain.checkpoint import manifest
from evtrain.checkpoint.storage import Folder

_NAME = re.compile(r"([0-9]{4,})-step-([0-9]+)")
# A file that says that the checkpoints before this number are those of an earlier run.
_NEW_RUN = re.compile(r"([0-9]{4,})-new-run")


class Saved(NamedTuple):
    """The number counts saves, so that a run which was rolled back still knows its newest."""

    number: int
    step: int

    def __str__(self) -> str:
        return f"{self.number:04d}-step-{self.step}"


def is_in_a_run(folder: Folder) -> bool:
    return bool(_NAME.fullmatch(posixpath.basename(str(folder))))


def saved_in(run: Folder) -> list[Saved]:
    """Oldest first, whether they are sound or not. Those of earlier runs are left out."""
    with manifest.reading(run):
        names = run.listing()
    first = max(_numbers(_NEW_RUN, names), default=0)
    found = (Saved(int(m[1]), int(m[2])) for m in filter(None, map(_NAME.fullmatch, names)))
    return sorted(saved for saved in found if saved.number >= first)


def next_number(run: Folder) -> int:
    names = run.listing()
    return max([1, *_numbers(_NEW_RUN, names), *(n + 1 for n in _numbers(_NAME, names))])


def begin_new_run(run: Folder, number: int) -> None:
    """No later job resumes from the checkpoints before that number, or prunes them."""
    text = b"The checkpoints with lower numbers belong to an earlier run.\n"
    run.write(f"{number:04d}-new-run", lambda file: file.write(text))


def _numbers(pattern: re.Pattern[str], names: Iterable[str]) -> list[int]:
    return [int(match[1]) for match in map(pattern.fullmatch, names) if match]


def finished_in(run: Folder) -> Iterator[Saved]:
    """Newest first, less those whose save or removal was broken off. Each costs a listing."""
    for saved in reversed(saved_in(run)):
        if not manifest.is_unfinished(run / str(saved)):
            yield saved


def find(folder: Folder) -> Folder:
    """The folder itself, or the newest finished checkpoint in it, if it is a run's."""
    return next((folder / str(saved) for saved in finished_in(folder)), folder)
