"""`evtrain trace`. Each reader is imported by the command that needs it."""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from evtrain.errors import ConfigError, printable
from evtrain.trace.steps import parse_steps

if TYPE_CHECKING:
    from evtrain.trace.reader import RankTrace

_TRACE_HELP = "the folder given to Trace, for its latest run; or one run-N in it; or one file"


def add_command(commands: Any) -> None:
    """Add `trace` and its four commands to the parser's `commands`."""
    summary = "Read a trace that Trace(DIR) or EVTRAIN_TRACE=DIR recorded."
    readers = commands.add_parser("trace", help=summary, description=summary).add_subparsers(
        required=True, metavar="COMMAND"
    )

    def add(name: str, run: Callable[[argparse.Namespace], int | None]) -> Any:
        parser = readers.add_parser(name, help=run.__doc__, description=run.__doc__)
        parser.add_argument("trace", type=Path, metavar="DIR", help=_TRACE_HELP)
        parser.set_defaults(run=run)
        return parser

    add("summary", _summary)
    show = add("show", _show)
    show.add_argument("--step", type=int, required=True, metavar="N", help="from 1, as in logs")
    show.add_argument("--rank", type=int, metavar="R", help="default: the first that is traced")
    diff = add("diff", _diff)
    diff.add_argument("other", type=Path, nargs="?", metavar="OTHER", help="a second run")
    export = add("export", _export)
    export.add_argument("out", type=Path, metavar="OUT", help="a .json or an .html file")
    export.add_argument("--steps", default=":", metavar="A:B", help="the timeline's: A to B - 1")
    export.add_argument("--force", action="store_true", help="replace OUT if it exists")


def _summary(options: argparse.Namespace) -> None:
    """Print hangs, errors, NaNs, vetoes, changes, and where the time went."""
    from evtrain.trace.summary import summary

    _print(summary(_open(options.trace)))


def _show(options: argparse.Namespace) -> None:
    """Print one step as a tree."""
    from evtrain.trace.show import show

    traces = {trace.rank: trace for trace in _open(options.trace)}
    rank = min(traces) if options.rank is None else options.rank
    if rank not in traces:
        raise ConfigError(f"{options.trace} has no rank {rank}. Choose from: {list(traces)}.")
    _print(show(traces[rank], options.step))


def _diff(options: argparse.Namespace) -> int:
    """Find where two runs differ, or the ranks of one. If they do, the exit status is 1."""
    from evtrain.trace.diff import between_ranks, between_runs

    run = _open(options.trace)
    differ, lines = between_runs(run, _open(options.other)) if options.other else between_ranks(run)
    _print(lines)
    return int(differ)


def _export(options: argparse.Namespace) -> None:
    """Write a Chrome/Perfetto trace (.json), or a page that stands alone (.html)."""
    from evtrain.trace.chrome import write_chrome
    from evtrain.trace.page import write_page

    out: Path = options.out
    write = {".json": write_chrome, ".html": write_page}.get(out.suffix.lower())
    if write is None:
        raise ConfigError(f"{out} names no format. End it in .json or .html.")
    if out.exists() and not options.force:
        raise ConfigError(f"{out} exists. Choose another name, or pass --force.")
    if not out.parent.is_dir():
        raise ConfigError(f"There is no folder {out.parent}. Make it first.")
    traces, steps = _open(options.trace), parse_steps(options.steps)
    # A bad line half way must leave no half of a file.
    with TemporaryDirectory(dir=out.parent) as scratch:
        draft = Path(scratch, out.name)
        with draft.open("w", encoding="utf-8") as file:
            write(traces, steps, file)
        draft.replace(out)
    _print([f"Wrote {out}"])


def _open(path: Path) -> list["RankTrace"]:
    from evtrain.trace.reader import open_run

    return open_run(path)


def _print(lines: Iterable[str]) -> None:
    sys.stdout.write("".join(f"{printable(line)}\n" for line in lines))
