"""The names of trace files: `DIR/run-N/rank-R.jsonl`, so that no run replaces another."""

import itertools
import re
from pathlib import Path
from typing import BinaryIO

from evtrain.distributed.world import World
from evtrain.errors import ConfigError

FORMAT, VERSION = "evtrain-trace", 2


def create(folder: Path, world: World) -> tuple[Path, BinaryIO]:
    """Open this rank's file in a new run, with no collective, since a rank may trace alone."""
    store = world.store if world.size > 1 else None
    attempts = itertools.count()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        while True:
            number = str(max(_runs(folder), default=0) + 1)
            if store is not None:
                # The first rank to get here chooses. The count tells one trainer from the next.
                key = f"evtrain/run/{folder}/{world.exchanges}/{next(attempts)}"
                number = store.compare_set(key, "", number).decode()
            path = folder / f"run-{number}" / f"rank-{world.rank}.jsonl"
            try:
                path.parent.mkdir(exist_ok=True)
                return path, path.open("xb")
            except FileExistsError:
                continue
    except OSError as error:
        raise ConfigError(
            f"No trace can be written in {folder}: {error.strerror}. Choose another folder."
        ) from None


def find(path: Path) -> list[Path]:
    """The files of a run, by rank. `path` is a file, a run, or a folder whose latest run counts."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ConfigError(f"{path} does not exist. Give the folder that Trace was given.")
    runs = _runs(path)
    for folder in (path, *(runs[number] for number in sorted(runs, reverse=True))):
        if ranks := _numbered(folder, r"rank-(\d+)\.jsonl"):
            return [ranks[rank] for rank in sorted(ranks)]
    raise ConfigError(f"{path} holds no trace. Record one with EVTRAIN_TRACE={path}.")


def _runs(folder: Path) -> dict[int, Path]:
    return _numbered(folder, r"run-(\d+)")


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return {int(match[1]): path for path in entries if (match := re.fullmatch(pattern, path.name))}
