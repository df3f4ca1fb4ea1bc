"""What the backends have in common that shard parameters, and gather them for a forward pass."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from evtrain.distributed.world import World
from evtrain.errors import ConfigError
from evtrain.parallel.gathered import Gathered
from evtrain.parallel.layout import ModelOwner
from evtrain.parallel.sharded import ShardedLayout
from evtrain.parallel.shards import Shard
from evtrain.parallel.slices import slices_allowed
from evtrain.parallel.turns import Turns, outside_inference_mode
from evtrain.torch_internals import local, unmark_sharded

# What autograd and the backends say of a gradient in a shard's shape.
_WRONG_SHAPE = ("but expected shape compatible with", "whose size is not same as the params")
# What torch says of a parameter whose memory was freed.
_FREED = ("out of bounds for storage of size 0", "its data is not allocated yet")
# torch 2.11 has only the second name, at which later versions warn.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def gather_pieces(pieces: Sequence[Tensor], world: World, device: torch.device) -> list[Tensor]:
    """For each flat piece, all ranks' pieces end to end. It takes one collective."""
    parts = [piece.detach().to(device).view(torch.uint8) for piece in pieces]
    rows = parts[0].new_empty(world.size, sum(map(len, parts)))
    own = torch.cat(parts, out=rows[world.rank])
    if world.size > 1:
        _all_gather(rows.view(-1), own, world.group_for(rows))
    if len(pieces) == 1:
        return [rows.view(-1).view(pieces[0].dtype)]
    columns = rows.split([len(part) for part in parts], dim=1)
    wholes = [piece.new_empty(world.size * len(piece), device=device) for piece in pieces]
    for whole, column in zip(wholes, columns, strict=True):
        whole.view(torch.uint8).view_as(column).copy_(column)
    return wholes


class GatheringLayout(ShardedLayout):
    """The base of a layout that shards the parameters, and gathers them one unit at a time.

    A unit is a block, or the rest of the model. A subclass calls `keep_forward_edits` and
    `take_turns` for each unit, and its `call` runs the loss function through `in_turns`.
    """

    def __init__(self, trainer: ModelOwner) -> None:
        self.turns = Turns(trainer.world)
        self.gathered_units: list[Gathered] = []
        super().__init__(trainer)

    def bind(self, shards: dict[str, Shard]) -> None:
        if not self._shards:
            self.guard_whole_weights()
            self.follow_generation(self.model)
        super().bind(shards)

    def unwrapped(self) -> AbstractContextManager[Any]:
        return slices_allowed()  # a module's `state_dict` may cut up or join its parameters

    def in_turns(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        """Run `fn(model, batch)`. While gradients are off, each rank may make its own calls."""
        with self.turns.shared():
            return fn(self.model, batch)

    def keep_forward_edits(self, unit: nn.Module) -> Gathered:
        """Keep what a unit's forward pass changes in its gathered parameters.

        Call it just before the unit is sharded, so that these hooks run inside the backend's.
        """
        taken = {name for inner in self.gathered_units for name in inner.slots}
        names = {id(self.parameters[name]): name for name in self.names if name not in taken}
        slots = {
            names[id(parameter)]: (module, key)
            for module in unit.modules()
            for key, parameter in module.named_parameters(recurse=False)
            if id(parameter) in names
        }
        gathered = Gathered(
            unit, slots, lambda name: self._shards[name], self.note_whole, self.turns.news.add
        )
        self.gathered_units.append(gathered)
        return gathered

    def take_turns(
        self, unit: nn.Module, gather: Callable[[], Any], release: Callable[[], Any]
    ) -> None:
        """Let any rank call a sharded unit without gradients, whether or not the others do.

        `gather` and `release` are what the backend does before and after the unit's forward pass.
        """
        turns = self.turns
        index = turns.add(lambda: (gather(), release()))

        def wait(unit: nn.Module, inputs: Any) -> None:
            if turns.is_free():
                turns.take(index)
                if torch.is_inference_mode_enabled():
                    with outside_inference_mode():
                        gather()
            else:
                turns.keep_in_step(index)

        unit.register_forward_pre_hook(torch.compiler.disable(wait), prepend=True)

    def note_whole(self, name: str, whole: Tensor) -> None:
        """Note a weight that a forward pass has used, for `compare_weights`."""
        self.drift.note(name, whole, apart=self.turns.apart)

    def compare_weights(self) -> None:
        self.drift.check()

    def follow_generation(self, model: nn.Module) -> None:
        """Let `generate` be called outside the trainer's calls too, and end on all ranks at once.

        Since no rank is left generating, any collective may follow it.
        """

        def followed(method: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(method)
            def generate(*args: Any, **kwargs: Any) -> Any:
                if self.turns.active:
                    output = method(*args, **kwargs)
                    self.turns.pause()
                    return output
                self.world.distinct("generate() of a sharded model", None)
                self.catch_up()
                with torch.no_grad():
                    return self.call(lambda model, batch: method(*args, **kwargs), None)

            return generate

        for module in model.modules():
            if callable(getattr(type(module), "generate", None)):
                vars(module)["generate"] = followed(module.generate)  # type: ignore[arg-type]
                unmark_sharded(module)

    def layer_of(self, error: BaseException) -> tuple[str, nn.Module]:
        """The innermost of the model's modules that was running when `error` was raised."""
        named = {id(m): (name, m) for name, m in self.model.named_modules() if name}
        found: tuple[str, nn.Module] = ("The model or the loss function", self.model)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            found = named.get(id(frame.f_locals.get("self")), found)
        return found

    @contextmanager
    def differentiating(self, loss: Tensor) -> Iterator[None]:
        """Refuse a loss that was worked out from a parameter while it was not gathered.

        A shard is either a DTensor, and then so is the loss, or has another shape than autograd
        finds for the whole parameter.
        """
        refusal = (
            f"The loss uses a parameter outside its block's forward pass, where {self.lockstep} "
            "holds only a shard of it. For a penalty on the weights, use weight decay, work it out "
            "in the block and collect it with OwnLosses, or use DDP()."
        )
        if local(loss) is not loss:
            raise ConfigError(refusal)
        try:
            yield
        except RuntimeError as error:
            if any(words in str(error) for words in _WRONG_SHAPE):
                raise ConfigError(refusal) from error
            if any(words in str(error) for words in _FREED):
                raise ConfigError(
                    f"The backward pass entered a block that {self.lockstep} had not gathered. It "
                    "does so only for outputs that it can find. Return them as tensors, or in a "
                    "tuple, list or dict, or choose larger blocks."
                ) from error
            raise
