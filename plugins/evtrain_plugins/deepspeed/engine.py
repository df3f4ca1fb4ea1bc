"""The adapter to a DeepSpeed engine: every use of its private parts is here or in `stages`.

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

from evtrain import ConfigError, Layout, Trainer
from evtrain.casting import under_autocast
from evtrain.concerns import Dtypes
from evtrain.layout import Shard
from evtrain.sharding import Idle, Objective, ShardedLayout, place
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
        self.expects_edits = False
        self._unedited: dict[str, Tensor] = {}
        self._hooked = self.world.any(any(map(_has_hooks, self.optimizers)))
        self._members: set[str] = set()
        entries = sum(getattr(p, "ds_numel", p.numel()) for p in self.model.parameters())
        self._config = config.for_engine(dtypes, trainer.accumulate, entries)
        self._dtype = config.engine_dtype(dtypes)
        trained = {self.parameters[name].dtype for name in self._trainable()}
        if config.stage and trained != {self._dtype}:
            raise ConfigError(
                f"{name} trains parameters in {self._dtype}, and the model has {trained}. Add the "
                "Precision pack that you mean."
            )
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
            return self.shards()
        self.engine.destroy()
        return self._start()

    def call(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        # On CUDA the engine turns off an autocast that is outside it.
        work = partial(under_autocast, partial(fn, self.model, batch), self._dtypes, self.device)
        return self.checked(self.engine(work))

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

    def step_shards(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        """Wrappers and hooks work on the model's own tensors, and the optimizer on copies."""
        if not (self.exposing or self._hooked):
            step()
            return
        self.collect_gradients()
        self.adopt_edits()
        self.expect_edits(True)
        with ExitStack() as hooks:
            if self._hooked:
                last = optimizer.register_step_pre_hook(lambda *_: self.adopt_edits())
                first = optimizer.register_step_post_hook(lambda *_: self.publish())
                ordered: Any = optimizer._optimizer_step_post_hooks
                ordered.move_to_end(first.id, last=False)
                hooks.callback(last.remove)
                hooks.callback(first.remove)
            step()
        self.adopt_edits()
        self.publish()
        self.expose_gradients()

    def step(self) -> None:
        """After the optimizers: the engine spreads the new weights, and clears its gradients."""
        if self.exposing:
            self.adopt_edits()
        ShardedLayout.drop_gradients(self)
        self.engine.step()
        self.note_weights()
        self._dirty = False

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._engines_arrivals = 0
        if self._dirty:
            self._dirty = False
            self.drop_hidden_gradients()

    def drop_hidden_gradients(self) -> None:
        """What the engine does on an overflow, less the collectives."""

    def own_pieces(self) -> dict[str, Tensor]:
        """This rank's part of the model's own weights, where the shard is a copy of it."""
        return {}

    def expect_edits(self, expected: bool) -> None:
        self.expects_edits = expected
        self.note_weights()

    def note_weights(self) -> None:
        """Handlers may change the model or the master copy. Only this tells which they have."""
        pieces = self.own_pieces() if self.expects_edits else {}
        self._unedited = {name: piece.clone() for name, piece in pieces.items()}

    def take_edits(self) -> None:
        """Bring into the master copy those entries of the model's weights that were changed."""
        for name, piece in self.own_pieces().items():
            master, before = self.shards()[name].weight, self._unedited.get(name)
            changed = piece != (master.to(piece) if before is None else before)
            master.copy_(torch.where(changed.to(master.device), piece.to(master.device), master))
        self.note_weights()

    def stand_in(self, name: str, start: int, weight: Tensor) -> Shard:
        parameter = self.parameters[name]
        shape = torch.Size(getattr(parameter, "ds_shape", parameter.shape))
        held = nn.Parameter(weight) if name in self._members and weight.numel() else None
        return Shard(shape, start, weight, held)

    def as_master(self, name: str, gradient: Tensor) -> Tensor:
        """Unscaled, and in the master copy's dtype. In float32 it is the engine's own memory."""
        weight = self.shards()[name].weight
        gradient = gradient.reshape(-1)[: weight.numel()].to(weight)
        scale = self.engine.optimizer.loss_scale
        return gradient if scale == 1 else gradient / scale

    def _trainable(self) -> set[str]:
        return {name for name in self.assigned if self.parameters[name].requires_grad}

    def _start(self) -> dict[str, Shard]:
        # A parameter that was trained once stays a member, and so keeps its optimizer state.
        self._members |= self._trainable()
        self._unedited = {}
        members = [p for name, p in self.parameters.items() if name in self._members]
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


def _has_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
