"""The adapter to a DeepSpeed engine: its private parts are used here, in `stages` and in `large`.

The engine reduces gradients and spreads weights, around an idle optimizer. The user's optimizers
step on each parameter's own run of the engine's flat master copy. So groups, step counts and
unused parameters mean what they do on one process, which they would not on the flat tensor.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pydantic
import torch
import torch.nn.functional as F
from deepspeed.runtime.config import DeepSpeedConfigError
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain import ConfigError, Layout, Trainer, torch_internals
from evtrain.concerns import Dtypes
from evtrain.sharding import Idle, Objective, Shard, ShardedLayout, find_blocks, place
from evtrain.toolkit import under_autocast
from evtrain_plugins.deepspeed import library
from evtrain_plugins.deepspeed.config import Config


class EngineLayout(ShardedLayout):
    """What the stages have in common."""

    def __init__(self, trainer: Trainer, config: Config, dtypes: Dtypes | None, name: str) -> None:
        super().__init__(trainer)
        self.lockstep = name if config.stage > 1 else None
        self._dtypes = dtypes or Dtypes()
        self._linear = F.linear
        self._dirty = self._mid_pass = False
        self._engines_arrivals = 0
        self._in_view = False  # whether hooks or wrappers surround this optimizer step
        # Where the shards are copies: the model's side of them, from when both last agreed.
        self._agreed: Tensor | None = None
        # By name: what the model shows as `p.grad`, and the shard's gradient behind that.
        self._shown: dict[str, tuple[Tensor | None, Tensor | None]] = {}
        self._members: set[str] = set()
        entries = sum(map(_entries, self.model.parameters()))
        blocks = [sum(map(_entries, block.parameters())) for block in find_blocks(self.model)]
        largest = max([*blocks, entries - sum(blocks)])
        self._dtype = config.engine_dtype(dtypes)
        spare = library.spare_entries(self._dtype)
        self._config = config.for_engine(dtypes, trainer.accumulate, entries, largest, spare)
        allowed = [self._dtype] if config.stage else [torch.float32, torch.bfloat16, torch.half]
        for each in sorted(self._trainable()):
            self.require_dtype(name, [each], allowed)
        for parameter in self.model.parameters():
            # The engine needs row-major strides, which a 1x1 kernel may lack and be "contiguous".
            if parameter.ndim > 1:
                parameter.data = parameter.data.flatten().view(parameter.shape)
        try:
            with library.loaded(self.device) as deepspeed:
                self.place_model(trainer, deepspeed)
            self.bind(self._start())
        except (pydantic.ValidationError, DeepSpeedConfigError, AssertionError) as error:
            raise ConfigError(f"{config} is not valid: {error}") from None

    def place_model(self, trainer: Trainer, deepspeed: Any) -> None:
        list(place(trainer, broadcast=True))

    def locate(self) -> dict[str, Shard]:
        """This rank's shards in the new engine."""
        return Layout.shards(self)

    def reshard(self) -> dict[str, Shard]:
        # An engine can leave a parameter alone, but cannot take a new one in.
        if self._trainable() <= self._members:
            return self._shards
        self.engine.destroy()
        return self._start()

    def bind(self, shards: dict[str, Shard]) -> None:
        self._agreed = None
        super().bind(shards)
        self.note_weights()

    def call(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        # On CUDA the engine turns off an autocast that is outside it.
        work = partial(under_autocast, partial(fn, self.model, batch), self._dtypes, self.device)
        return self.engine(work)

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        self._dirty = self._mid_pass = True
        self.engine.set_gradient_accumulation_boundary(last)
        with library.linear_as(self._linear):
            yield

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        before = self.arrivals()
        self.engine.backward(loss, retain_graph=retain_graph, scale_wrt_gas=False)
        self._engines_arrivals += self.arrivals() - before
        self._mid_pass = False

    def agree_usage(self) -> set[str]:
        self.stray_gradient = self.arrivals() != self._engines_arrivals
        return super().agree_usage()

    def finish_gradients(self) -> None:
        super().finish_gradients()
        for name in self._members:
            if self._shards[name].held is not self.parameters[name]:
                self._show_gradient(name)

    def adopt_gradient_edits(self) -> None:
        for name, (shown, piece) in self._shown.items():
            edited, shard = self.parameters[name].grad, self._shards[name]
            assert shard.held is not None
            if edited is shown and (shown is None or shown.is_set_to(piece)):  # type: ignore[arg-type]
                if shard.held.grad is piece:
                    continue
            elif edited is None:
                shard.held.grad = None
            elif edited.shape == shard.shape and edited is not shown:
                self.set_gradient(shard, edited)
            else:
                shard.held.grad = edited.detach().to(shard.held).view_as(shard.held)
            self._show_gradient(name)

    def adopt_edits(self) -> None:
        """Copy to the master weights what was changed in the model since `note_weights`.

        Comparing the model with the master weights would not tell which of the two was changed.
        """
        super().adopt_edits()
        if self._agreed is None:
            return
        pairs = self.copies()
        pieces = [piece for piece, _ in pairs]
        if _joined(pieces).equal(self._agreed):
            return
        agreed = self._agreed.split([piece.numel() for piece in pieces])
        for (piece, masters), before in zip(pairs, agreed, strict=True):
            changed = piece != before
            for master in masters:
                master.copy_(torch.where(changed.to(master.device), piece.to(master), master))
            before.copy_(piece)

    def copies(self) -> list[tuple[Tensor, list[Tensor]]]:
        """Flat pieces of the model's weights, each with the engine's copies of it."""
        return []

    def note_weights(self) -> None:
        """Remember the model's weights. Call it just after they were set from the shards."""
        pieces, self._agreed = [piece for piece, _ in self.copies()], None
        if pieces:
            self._agreed = torch.cat(pieces)

    def step_shards(self, optimizer: Optimizer, step: Callable[[], Any], wrapped: bool) -> None:
        """Run an optimizer's step, with the model up to date for any hook or wrapper around it."""
        self.adopt_edits()
        hooked = torch_internals.has_step_hooks(optimizer)
        in_view = self.world.distinct("the optimizer step", (hooked, wrapped))
        hooked, self._in_view = any(theirs for theirs, _ in in_view), any(map(any, in_view))
        with ExitStack() as hooks:
            if hooked:
                last = optimizer.register_step_pre_hook(lambda *_: self.adopt_edits())
                first = torch_internals.prepend_step_post_hook(optimizer, lambda *_: self.publish())
                hooks.callback(last.remove)
                hooks.callback(first.remove)
            step()
        if self._in_view:
            self.publish()

    def step(self) -> None:
        """After the optimizers: the engine spreads the new weights, and clears its gradients."""
        if self._in_view:
            self.adopt_edits()
        self._shown = {}
        ShardedLayout.drop_gradients(self)
        self.engine.step()
        self.note_weights()
        self._dirty = False

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._engines_arrivals, self._shown = 0, {}
        if self._dirty:
            self._dirty = False
            self.drop_hidden_gradients()

    def drop_hidden_gradients(self) -> None:
        """Clear the engine's own gradients, as it does after an overflow, with no collective."""

    def stand_in(self, name: str, start: int, weight: Tensor) -> Shard:
        """The shard for a stretch of the master weights, with a parameter for the optimizer."""
        parameter = self.parameters[name]
        shape = torch.Size(getattr(parameter, "ds_shape", parameter.shape))
        held = nn.Parameter(weight) if name in self._members and weight.numel() else None
        return Shard.run(shape, start, weight, held)

    def as_master(self, name: str, gradient: Tensor) -> Tensor:
        """A gradient, unscaled and in the master weights' dtype. In float32 it is not copied."""
        weight = self._shards[name].weight
        gradient = gradient.reshape(-1)[: weight.numel()].to(weight)
        scale = self.engine.optimizer.loss_scale
        return gradient if scale == 1 else gradient / scale

    def _show_gradient(self, name: str) -> None:
        parameter, shard = self.parameters[name], self._shards[name]
        if shard.held is not None:
            piece = shard.held.grad
        else:
            piece = shard.weight[:0] if name in self.used else None
        shown = None if piece is None else parameter.new_empty(()).expand_as(parameter)
        parameter.grad = shown
        if shown is not None and piece is not None:
            shown.data = piece  # assigning `grad` checks the shape, and this does not
        if shard.held is not None:
            self._shown[name] = shown, piece

    def _trainable(self) -> set[str]:
        """The parameters to train, but for empty ones, which the engine does not take."""
        named = ((name, self.parameters[name]) for name in self.assigned)
        return {name for name, p in named if p.requires_grad and _entries(p)}

    def _start(self) -> dict[str, Shard]:
        # A parameter that was trained once stays a member, and so keeps its optimizer state.
        self._members |= self._trainable()
        self._agreed = None
        members = [p for name, p in self.parameters.items() if name in self._members]
        # They will lie end to end, and view_as_complex needs an even offset.
        members.sort(key=lambda parameter: _entries(parameter) % 2)
        flags = {parameter: parameter.requires_grad for parameter in self.model.parameters()}
        self.model.requires_grad_(False)
        try:
            for parameter in members:
                parameter.requires_grad_(True)
            with library.loaded(self.device) as deepspeed:
                self.engine = deepspeed.initialize(
                    model=Objective(self.model), optimizer=Idle(members), config=self._config
                )[0]
        finally:
            for parameter, flag in flags.items():
                parameter.requires_grad_(flag)
        # The verdict is the trainer's. The engine's buffers also hold other phases' gradients,
        # and those from before an edit, and an overflow there would skip the spreading of weights.
        self.engine.optimizer.check_overflow = lambda partition_gradients=True: None
        # This hook divides by the accumulation steps if the engine's own output is differentiated,
        # whatever `scale_wrt_gas` says. Each loss has its share of the window already.
        self.engine._backward_prologue_per_tensor = lambda gradient: gradient
        return self.locate()


def _entries(parameter: Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
