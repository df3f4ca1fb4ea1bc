"""The trainer's signals and stages, in the order in which they happen."""

from typing import Any

from evtrain.bus import Point, Signal, Stage
from evtrain.events import (
    BackwardEvent,
    BatchEvent,
    CheckpointEvent,
    EpochEvent,
    EvalEvent,
    ExceptionEvent,
    FetchEvent,
    FitEvent,
    InitializeEvent,
    MetricsEvent,
    NormEvent,
    PrepareEvent,
    StepEvent,
    TurnEvent,
    UpdateEvent,
)

convert = Stage("convert", PrepareEvent)
parallelize = Stage("parallelize", PrepareEvent)
recompute = Stage("recompute", PrepareEvent)
compile = Stage("compile", PrepareEvent)
prepare = Stage("prepare", PrepareEvent, result="layout")
initialize = Stage("initialize", InitializeEvent, depth=1)
pre_train = Signal("pre_train", TurnEvent)
on_fit_start = Signal("on_fit_start", FitEvent)
on_epoch_start = Signal("on_epoch_start", EpochEvent, depth=1)
fetch = Stage("fetch", FetchEvent, result="batches", depth=2)
pre_step = Signal("pre_step", StepEvent, vetoable=True, depth=2)
step = Stage("step", StepEvent, depth=2)
micro_batch = Stage("micro_batch", BatchEvent, depth=3)
forward = Stage("forward", BatchEvent, result="output", depth=4)
pre_backward = Signal("pre_backward", BatchEvent, vetoable=True, depth=4)
backward = Stage("backward", BackwardEvent, depth=4)
post_backward = Signal("post_backward", BatchEvent, depth=4)
finish_gradients = Stage("finish_gradients", UpdateEvent, depth=3)
grad_norm = Stage("grad_norm", NormEvent, result="norm", depth=3)
pre_optimizer_step = Signal("pre_optimizer_step", UpdateEvent, vetoable=True, depth=3)
clip = Stage("clip", UpdateEvent, depth=3)
optimizer_step = Stage("optimizer_step", UpdateEvent, depth=3)
post_optimizer_step = Signal("post_optimizer_step", UpdateEvent, depth=3)
on_skip = Signal("on_skip", StepEvent, depth=2)
post_step = Signal("post_step", StepEvent, depth=2)
on_epoch_end = Signal("on_epoch_end", EpochEvent, depth=1)
between_steps = Signal("between_steps", TurnEvent, depth=1)
on_fit_end = Signal("on_fit_end", FitEvent)
evaluation = Stage("evaluation", EvalEvent)
on_eval_start = Signal("on_eval_start", EvalEvent, depth=1)
on_eval_batch = Signal("on_eval_batch", BatchEvent, depth=1)
finish_evaluation = Stage("finish_evaluation", EvalEvent, depth=1)
on_eval_end = Signal("on_eval_end", EvalEvent, depth=1)
on_metrics = Signal("on_metrics", MetricsEvent)
on_save = Signal("on_save", CheckpointEvent, vetoable=True)
write_checkpoint = Stage("write_checkpoint", CheckpointEvent)
on_load = Signal("on_load", CheckpointEvent)
on_exception = Signal("on_exception", ExceptionEvent)

ALL: tuple[Point[Any], ...] = tuple(p for p in list(globals().values()) if isinstance(p, Point))
