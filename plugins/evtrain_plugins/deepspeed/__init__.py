"""ZeRO sharding on a DeepSpeed engine. The library is imported when a trainer first needs it."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

import evtrain
from evtrain import ConfigError, Layout, Pack, Trainer, on, replace, signals, veto, wrap
from evtrain.concerns import Clipping, Dtypes, LossScale, Sharding
from evtrain.errors import require_extra
from evtrain.events import (
    BackwardEvent,
    BatchEvent,
    FitEvent,
    PrepareEvent,
    StepEvent,
    UpdateEvent,
)
from evtrain.sharding import require_divisible
from evtrain.toolkit import cast_forward, cast_model
from evtrain_plugins.deepspeed import library, sections
from evtrain_plugins.deepspeed.config import Config

if TYPE_CHECKING:
    from evtrain_plugins.deepspeed.engine import EngineLayout

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class DeepSpeed(Pack):
    """Shard optimizer state (stage 1), gradients too (2), or parameters too (3).

    Args:
        stage: The ZeRO stage, 0 to 3. By default the config's, else 2.
        config: A DeepSpeed JSON file or dict. "auto" values come from the trainer and its packs.
        offload_optimizer: Keep optimizer state in CPU memory, from stage 1.
        offload_parameters: Keep parameters there too, at stage 3.
    """

    _layout: "EngineLayout"

    def __init__(
        self,
        stage: int | None = None,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
    ) -> None:
        require_extra("deepspeed", "deepspeed")
        self.config = Config(config, stage, offload_optimizer, offload_parameters)

    def __repr__(self) -> str:
        return f"DeepSpeed(stage={self.config.stage})"

    @property
    def engine(self) -> Any:
        """The DeepSpeedEngine, once the trainer has been used."""
        return self._layout.engine

    def declarations(self) -> list[object]:
        return [Sharding(repr(self))]

    @contextmanager
    def init_context(self, dtype: torch.dtype = torch.float32) -> Iterator[None]:
        """At stage 3, each module built inside is sharded as soon as it is initialised."""
        if self.config.stage != 3:
            yield
            return
        with library.loaded(evtrain.world().device):
            from evtrain_plugins.deepspeed.building import sharding_new_modules

            config = self.config.for_engine(Dtypes(dtype), accumulate=1, entries=0)
            with library.transformers_told(config), sharding_new_modules(config, dtype):
                yield

    def setup(self, trainer: Trainer) -> None:
        config = self.config
        self._dtypes = config.agree_dtypes(trainer.claim(Dtypes, self))
        self._clipping = config.agree_clipping(trainer.claim(Clipping, self))
        self._micro_batch = config.agree_batch(trainer.accumulate, trainer.world.size)
        with library.loaded(trainer.device):
            library.require_dtype((self._dtypes or Dtypes()).parameters)
            sections.add_optimizer(config, trainer)
            self._open_ended = sections.add_scheduler(config, trainer)
        if config.stage:
            require_divisible(trainer, repr(self), flat=True)
        if config.engine_dtype(self._dtypes) == torch.float16 and config.scales_loss:
            declared = trainer.claim(LossScale, self)
            trainer.use(_EngineLossScale(self, declared, config.agree_scaling(declared)))

    @wrap("convert")
    def convert_model(self, event: PrepareEvent, proceed: Callable[[], Any]) -> None:
        if self._dtypes is not None:
            cast_model(event.model, self._dtypes)
        proceed()

    @replace("prepare")
    def start_engine(self, event: PrepareEvent) -> Layout:
        from evtrain_plugins.deepspeed.stages import layout_for

        self._layout = layout_for(event.trainer, self.config, self._dtypes, repr(self))
        return self._layout

    @on("on_fit_start")
    def check_fit(self, event: FitEvent) -> None:
        batch_size = getattr(event.data, "batch_size", None)
        if self._micro_batch is not None and batch_size not in (None, self._micro_batch):
            raise ConfigError(
                f"{self.config} asks for micro-batches of {self._micro_batch}, and the loader has "
                f'batch_size={batch_size}. Make them agree, or set the config\'s sizes to "auto".'
            )
        if self._open_ended is not None and event.last_step is not None:
            self._open_ended.total_num_steps, self._open_ended = event.last_step, None

    @wrap("micro_batch", fillers=True)
    def mark_boundary(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        if self._open_ended is not None:
            raise ConfigError(
                f'{self.config} has total_num_steps "auto", and the length of this run is not '
                "known. Write the number there, or call fit() with steps=."
            )
        with self._layout.micro_batch(event.last):
            proceed()

    @wrap("forward", fillers=True)
    def convert_batch(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        if self._dtypes is None:
            proceed()
        else:
            cast_forward(event, proceed, self._dtypes.parameters)

    @replace("backward")
    def backward(self, event: BackwardEvent) -> None:
        if event.create_graph:
            raise ConfigError(f"{self!r} cannot differentiate with create_graph. Use DDP().")
        self._layout.backward(event.loss, bool(event.retain_graph))

    @replace("clip", fallback=True, queued=True)
    def clip(self, event: UpdateEvent) -> None:
        # The engine's own clipping knows only the 2-norm, and under offload misses edits.
        if self._clipping is not None:
            event.gradients.clip(self._clipping)

    @wrap("optimizer_step", fillers=True)
    def step_engine(self, event: UpdateEvent, proceed: Callable[[], Any]) -> None:
        proceed()
        if event.last:
            self._layout.step()

    @wrap("optimizer_step", fillers=True, innermost=True)
    def step_shards(self, event: UpdateEvent, proceed: Callable[[], Any]) -> None:
        wrappers = event.trainer.bus.plan.handlers(signals.optimizer_step, "wrap")
        is_wrapped = any(s.pack is not self and not s.options.get("queued") for s in wrappers)
        self._layout.step_shards(event.optimizer, proceed, is_wrapped)


class _EngineLossScale(Pack):
    """A config that enables fp16 has the engine scale the loss. The verdict stays the trainer's."""

    name = "DeepSpeedLossScale"

    def __init__(
        self, owner: DeepSpeed, declared: LossScale | None, settings: dict[str, float]
    ) -> None:
        self._owner, self._settings = owner, settings
        # DeepSpeed's window takes one update more than Precision's interval.
        self._head_start = int("scale_window" in settings)
        self._scale = declared or LossScale()
        self._first: Any = None
        self._scalers: dict[str | None, Any] = {}
        self._declares = declared is None
        self._overflowed = False

    def declarations(self) -> list[object]:
        return [self._scale] if self._declares else []

    def state_dict(self) -> dict[str | None, dict[str, Any]]:
        return {
            phase: {key: value for key, value in vars(scaler).items() if key in _SCALER_STATE}
            for phase, scaler in self._scalers.items()
        }

    def load_state_dict(self, state: dict[str | None, dict[str, Any]]) -> None:
        for phase, values in state.items():
            vars(self._scaler(phase)).update(values)

    def _scaler(self, phase: str | None) -> Any:
        """The engine has one, so each phase gets a copy of it as it began."""
        self._first = self._first or self._owner.engine.optimizer.loss_scaler
        if phase not in self._scalers:
            self._scalers[phase] = scaler = copy.copy(self._first)
            scaler.raise_error_at_min_scale = False  # another pack's choice
            vars(scaler).update(self._settings, last_overflow_iter=-1 - self._head_start)
        return self._scalers[phase]

    @wrap("micro_batch", fillers=True)
    def choose_scaler(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        self._owner.engine.optimizer.loss_scaler = self._scaler(event.phase)
        proceed()

    @veto("pre_optimizer_step", pure=True, before="nonfinite")
    def catch_overflow(self, event: UpdateEvent) -> str | None:
        scaler = self._scaler(event.phase)
        self._scale.by_phase[event.phase] = scaler.cur_scale
        self._scale.floor = getattr(scaler, "min_scale", scaler.cur_scale)
        self._overflowed = not math.isfinite(event.grad_norm)
        return f"fp16 overflow at loss scale {scaler.cur_scale:g}" if self._overflowed else None

    @on("on_skip")
    def back_off(self, event: StepEvent) -> None:
        if self._overflowed:
            self._overflowed = False
            scaler = self._scaler(event.phase)
            scaler.update_scale(True)
            scaler.last_overflow_iter -= self._head_start
            self.show_scale(event)

    @on("post_optimizer_step")
    def show_scale(self, event: StepEvent | UpdateEvent) -> None:
        self._scale.by_phase[event.phase] = self._scaler(event.phase).cur_scale


zero0, zero1, zero2, zero3 = (partial(DeepSpeed, stage) for stage in range(4))
