"""`evtrain checkpoint inspect | verify | export`."""

import argparse
import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from evtrain.checkpoint import manifest, runs
from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.tensors import Outline, write_tensors
from evtrain.distributed.regions import Region
from evtrain.errors import CheckpointError, printable


@contextmanager
def _opened(path: str) -> Iterator[Reader]:
    folder = runs.find(Folder(path))
    with Reader(folder) as reader, manifest.reading(folder):
        yield reader.index()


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
        for rank, document in enumerate(reader.documents):
            for key in document["tensors"]:
                reader.tensor(rank, key)
    print(printable(f"{reader.folder} is sound."))


def export(options: argparse.Namespace) -> None:
    if options.out.endswith((".pt", ".pth", ".bin", ".ckpt")):
        raise CheckpointError(
            f"An export is no pickle. Give {options.out} the suffix .safetensors."
        )
    is_file = options.out.endswith(".safetensors")
    parent, name = posixpath.split(options.out) if is_file else (options.out, "model.safetensors")
    target = Folder(parent or ".")
    with _opened(options.path) as reader:
        common = reader.common
        present = target.listing()
        if name in present and not options.force:
            raise CheckpointError(f"{target}/{name} exists. Choose another path, or pass --force.")
        names, stored_at = _parameter_keys(common), _weight_keys(common, options.trained)
        sources = {key: stored_at[name] for key, name in names.items()}
        stored = reader.decode(common["buffers"])
        buffers: dict[str, Tensor] = {
            key: value for key, value in stored.items() if isinstance(value, Tensor)
        }
        for state in _averages(common, options.trained):
            averaged = reader.decode(state.get("buffers", {}))
            buffers |= {key: value.to(buffers[key].dtype) for key, value in averaged.items()}
        outlines = {key: Outline(value.dtype, tuple(value.shape)) for key, value in buffers.items()}
        for key, source in sources.items():
            shape = common["shapes"][names[key]]
            outlines[key] = Outline(reader.dtype(source), tuple(shape))

        def fetch(key: str) -> Tensor:
            if key in sources:
                size = math.prod(outlines[key].shape)
                return reader.piece(sources[key], Region.run(size, 0, size))
            return buffers[key]

        try:
            target.make()
            with target.replacing(name) as file:
                write_tensors(file, outlines, fetch)
            if not is_file and common["config"] and ("config.json" not in present or options.force):
                with target.replacing("config.json") as file:
                    file.write(common["config"].encode())
        except OSError as error:
            raise CheckpointError(f"Cannot export to {target}: {error}") from error
    print(printable(f"Wrote {target}/{name} from {reader.folder}."))


def _averages(common: dict[str, Any], trained: bool) -> Iterator[dict[str, Any]]:
    """The states of packs with "weights" of their own, and maybe "buffers" that go with them."""
    for state in () if trained else common["packs"].values():
        weights = state.get("weights") if isinstance(state, dict) else None
        if isinstance(weights, dict) and weights.get("$") == "sharded":
            yield state


def _weight_keys(common: dict[str, Any], trained: bool) -> dict[str, str]:
    """Where each name's weight is stored. A pack's "weights", such as an average, come first."""
    keys = {name: f"model/{name}" for name in common["shapes"]}
    for state in _averages(common, trained):
        weights = state["weights"]
        keys |= {name: f"{weights['key']}/{name}" for name in weights["names"]}
    return keys


def _parameter_keys(common: dict[str, Any]) -> dict[str, str]:
    """The parameters' names by their keys in the model's `state_dict`, where it has them."""
    keys: dict[str, str] = common.get("keys", {})
    names, covered = {name: name for name in common["shapes"]} | common["tied"], set(keys.values())
    return keys | {key: name for key, name in names.items() if name not in covered}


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
    parser = add(export, "Write the weights as one plain safetensors file.")
    parser.add_argument("out", help="a .safetensors file, or a folder for from_pretrained")
    parser.add_argument(
        "--trained", action="store_true", help="the trained weights, not an average"
    )
    parser.add_argument("--force", action="store_true", help="replace a file that is there")
