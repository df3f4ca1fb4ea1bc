"""Carry one run through a crash, two changes of backend, and an export to plain torch.

    python examples/change_backends.py runs/backends [STEPS]

The demo's GPT starts on two ranks under ZeRO-3, which are killed a third of the way through. It
goes on under FSDP, and finishes on one process. It needs the `deepspeed` extra and a new folder.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import evtrain
from evtrain.cli.demo import GPT, loaders, next_byte_loss, read_text
from evtrain_plugins import Checkpoint, ClipNorm

WINDOW, SAVE_EVERY = 2, 4


def train(folder, steps, *packs, die_at=None):
    """Train up to `steps` in all, from the folder's newest checkpoint if it has one."""
    torch.manual_seed(0)
    data, _ = loaders(read_text(None))
    model = GPT()
    trainer = evtrain.Trainer(
        model,
        next_byte_loss,
        torch.optim.AdamW(model.parameters(), 2e-3),
        packs=[*packs, ClipNorm(1.0), Checkpoint(folder, every=SAVE_EVERY)],
        window=WINDOW,  # the same window on one rank or two
    )
    if die_at:
        trainer.on("post_step", lambda event: os.kill(os.getpid(), signal.SIGKILL), once=die_at)
    trainer.fit(data, steps=steps)
    return trainer.full_state_dict()


def main(folder="runs/backends", steps=150):
    steps = int(steps)
    run, exported = Path(folder, "checkpoints"), Path(folder, "model.safetensors")
    if run.exists():
        raise SystemExit(f"{run} holds an earlier run. Remove it, or name another folder.")

    try:
        evtrain.launch(lambda: train(run, steps, "zero3", die_at=steps // 3), 2)
    except RuntimeError as error:
        if "SIGKILL" not in str(error):
            raise
        print(error)
    evtrain.launch(lambda: train(run, 2 * steps // 3, "fsdp"), 2)
    train(run, steps)
    export = [sys.executable, "-m", "evtrain", "checkpoint", "export", run, exported]
    subprocess.run(export, check=True)

    model = GPT()
    model.load_state_dict(load_file(exported))
    _, val = loaders(read_text(None))
    with torch.no_grad():
        loss = next_byte_loss(model.eval(), next(iter(val))).item()
    print(f"loss of the exported model on a held-out batch: {loss:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
