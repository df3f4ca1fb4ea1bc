"""`evtrain checkpoint inspect | verify | export`."""

import argparse
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from evtrain.checkpoint import manifest, runs
from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.storage import Folder
from evtrain.errors import printable
from evtrain.export.stored import export_checkpoint
from evtrain.export.target import Target


@contextmanager
def _opened(path: str) -> Iterator[Reader]:
    folder = runs.find(Folder(path))
    with manifest.reading(folder):
        yield Reader(folder).index()


def inspect(options: argparse.Namespace) -> None:
    with _opened(options.path) as reader:
        summary, common = reader.manifest, reader.common
        size = sum(file["bytes"] for rank in summary["ranks"] for file in rank.values())
        entries = sum(map(math.prod, common["shapes"].values()))
        rows = {
            "checkpoint": reader.folder,
            "written": f"{summary['time']}, by {len(reader.ranks)} rank(s)",
            "progress": "{step} steps, {updates} updates, {epoch} epochs".format(**summary),
            "size": f"{size / 1e6:,.1f} MB, in format {summary['version']}",
            "parameters": f"{entries:,} in {len(common['shapes'])} tensors",
            "optimizers": ", ".join(each["class"] for each in common["optimizers"]),
            "schedulers": ", ".join(each["class"] for each in common["schedulers"]),
            "packs": ", ".join(summary["packs"]),
            "metrics": ", ".join(
                f"{name} {float(v):.6g}" for name, v in summary["metrics"].items()
            ),
        }
        lines = [f"{label:<12}{text}" for label, text in rows.items() if text]
        if options.tensors:
            lines += [f"  {name} {shape}" for name, shape in common["shapes"].items()]
    print("\n".join(map(printable, lines)))


def verify(options: argparse.Namespace) -> None:
    with _opened(options.path) as reader:
        reader.verify()
    print(printable(f"{reader.folder} is sound."))


def export(options: argparse.Namespace) -> None:
    target = Target(options.out, options.force)
    with _opened(options.path) as reader:
        export_checkpoint(reader, target, options.tokenizer, options.merge, options.trained)
    print(printable(f"Wrote {options.out} from {reader.folder}."))


def add_command(commands: Any) -> None:
    summary = "Look at a checkpoint, check it, or export its weights."
    actions = commands.add_parser("checkpoint", help=summary, description=summary).add_subparsers(
        required=True, metavar="ACTION"
    )

    def add(action: Any, text: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = actions.add_parser(
            action.__name__, help=text, description=text
        )
        parser.add_argument(
            "path", help="a checkpoint, or a run's folder for its newest; a path or URL"
        )
        parser.set_defaults(run=action)
        return parser

    parser = add(inspect, "Say what a checkpoint holds.")
    parser.add_argument("--tensors", action="store_true", help="list the parameters too")
    add(verify, "Read every byte against its checksum. The status is 2 if one fails.")
    parser = add(export, "Write the model as its own library would, or as plain safetensors.")
    parser.add_argument("out", help="a folder, or a .safetensors file for the bare state dict")
    parser.add_argument("--merge", action="store_true", help="merge a peft adapter into its base")
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="include this folder's or hub name's, or its processor"
    )
    parser.add_argument(
        "--trained", action="store_true", help="the trained weights, not an average"
    )
    parser.add_argument("--force", action="store_true", help="replace an export that is there")
