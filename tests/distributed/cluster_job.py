"""A job for a scheduler, which notes what becomes of each rank in the folder that it is given."""

import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from evtrain import Trainer
from evtrain_plugins import Checkpoint

folder, fate = Path(sys.argv[1]), sys.argv[2]
restarted = "SLURM_RESTART_COUNT" in os.environ
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
packs = [Checkpoint(folder / "run", every=10**6)]
trainer = Trainer(model, lambda model, batch: model(*batch).square().mean(), optimizer, packs=packs)


def note(text):
    with (folder / f"rank-{trainer.world.rank}").open("a") as file:
        print(text, file=file)


@trainer.on("post_step")
def dawdle(event):
    (folder / "training").touch()
    time.sleep(0.1)
    if fate == "fail" and trainer.world.rank == 1:
        raise ValueError("a mistake in the script")
    if restarted:
        trainer.stop()


trainer.on("on_fit_start", lambda event: note(f"from {event.step} on {trainer.world.size}"))
# Long enough for a second SIGTERM, or a SIGKILL, to cost the checkpoint.
trainer.on("on_save", lambda event: time.sleep(0 if restarted else 5))
trainer.on("on_fit_end", lambda event: note(f"saved {event.step}"))
trainer.fit(DataLoader(TensorDataset(torch.ones(10**5, 1)), num_workers=1))
