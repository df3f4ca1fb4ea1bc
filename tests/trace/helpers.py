"""Traced runs, and the commands that read them."""

import contextlib
import io
import time
from pathlib import Path
from typing import NamedTuple

from evtrain import Trace
from evtrain.cli import main
from tests.helpers import Net, loader, quiet

VERSION_1 = Path(__file__).parent / "version_1"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["trace", *map(str, arguments)])
    return Result(status, out.getvalue(), err.getvalue())


def traced(folder=None, *packs, model=None, steps=4, watch=False, chosen=None, **options):
    """The trace of a short fit, complete on every rank."""
    trace = Trace(folder, watch, **({"steps": chosen} if chosen else {}))
    trainer = quiet(model or Net(), packs=[*packs, trace], **options)
    trainer.fit(loader(24), steps=steps)
    trace.close()
    trainer.world.barrier()
    return trace


def named(trace, name):
    return [span for span in trace.spans() if span.name == name]


def wait_until(condition):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def all_ranks_wrote(folder, text, ranks):
    files = list(folder.rglob("*.jsonl"))
    return len(files) == ranks and all(text in file.read_text() for file in files)
