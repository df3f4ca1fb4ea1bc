"""A pack in a package of its own. After `pip install .` here, `packs=["shrink"]` finds it."""

from evtrain import ConfigError, Pack, on
from evtrain.events import UpdateEvent


class Shrink(Pack):
    """Multiply the trained weights by `factor` after every `every` applied updates."""

    name = "shrink"

    def __init__(self, factor: float = 0.9, every: int = 3) -> None:
        if not 0 < factor <= 1 or every < 1:
            raise ConfigError("Shrink needs a factor in (0, 1], and every=1 or more.")
        self.factor, self.every = factor, every

    @on("post_optimizer_step")
    def shrink(self, event: UpdateEvent) -> None:
        # The trainer's counters are in checkpoints, so the pack needs no state of its own.
        if event.trainer.state.updates % self.every:
            return
        # The layout gives this rank's pieces, so the same lines serve every sharding backend.
        layout = event.trainer.layout
        for name, shard in layout.shards().items():
            if name in layout.assigned and layout.parameters[name].requires_grad:
                shard.weight.mul_(self.factor)
        layout.publish()
