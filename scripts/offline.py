"""Run from the source tree on a host that has torch and no network.

offline.py fetch      with a network: put the other dependencies in .offline/
offline.py run ARGS   run Python with ARGS, with evtrain and .offline/ importable
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".offline"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
WITH_DEPENDENCIES = [
    *(each for each in PROJECT["dependencies"] if not each.startswith("torch")),
    "hjson",
    "hypothesis",
    "msgpack",
    "psutil",
    "py-cpuinfo",
    "pydantic",
    "pytest",
    "pytest-xdist",
    "einops",
    "lightning-utilities",
    "transformers>=5",
]
# Theirs include torch, which must stay the host's.
ALONE = [
    "deepspeed==0.20.4",
    "fairscale==0.4.13",
    "accelerate",
    "lightning",
    "peft",
    "pytorch-ignite",
    "torchmetrics",
]


def fetch() -> None:
    install = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--no-compile"]
    subprocess.run([*install, "--target", FOLDER / "packages", *WITH_DEPENDENCIES], check=True)
    subprocess.run([*install, "--target", FOLDER / "packages", "--no-deps", *ALONE], check=True)


def write_entry_points() -> None:
    """Packs and exporters are found by entry point, which an install would write."""
    info = FOLDER / f"evtrain-{PROJECT['version']}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: evtrain\nVersion: {PROJECT['version']}\n")
    lines = []
    for group, entries in PROJECT["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (info / "entry_points.txt").write_text("\n".join([*lines, ""]))


def run(arguments: list[str]) -> int:
    write_entry_points()
    # The host's own packages come before the fetched ones, which may be for another Python.
    paths = [ROOT, ROOT / "plugins", FOLDER, *filter(None, sys.path[1:]), FOLDER / "packages"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    environment["HF_HUB_OFFLINE"] = "1"
    report = "import torch; print('torch', torch.__version__, 'GPUs:', torch.cuda.device_count())"
    subprocess.run([sys.executable, "-c", report], check=True)
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fetch"]:
            fetch()
        case ["run", *arguments]:
            sys.exit(run(arguments))
        case _:
            sys.exit(__doc__)
