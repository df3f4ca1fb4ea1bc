"""The `evtrain` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from evtrain.cli import checkpoint, demo, trace
from evtrain.errors import CheckpointError, ConfigError, printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="evtrain", description="An event-driven PyTorch trainer.")
    parser.add_argument("--version", action="version", version=metadata.version("evtrain"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo.add_command(commands)
    checkpoint.add_command(commands)
    trace.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except (ConfigError, CheckpointError, OSError) as error:
        print(f"evtrain: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
