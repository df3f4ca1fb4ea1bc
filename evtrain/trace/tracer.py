"""The bus's observer, which wraps each signal, stage and handler in what records it."""

import os
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any

from evtrain import signals
from evtrain.bus import Point, Stage, Subscription
from evtrain.bus.dispatch import reason_for
from evtrain.bus.observer import Part
from evtrain.bus.subscription import Handler, pack_name
from evtrain.distributed.world import World
from evtrain.parallel.layout import Layout
from evtrain.trace.delayed import Curves, DeviceTimes
from evtrain.trace.monitor import Monitor, stack_lines
from evtrain.trace.nans import ModuleHooks, NanSearch
from evtrain.trace.recorder import Recorder, summarise
from evtrain.trace.sink import clipped
from evtrain.trace.spans import Site
from evtrain.trace.steps import number_at
from evtrain.trace.watch import Watch
from evtrain.trainer.trainer import Trainer

# One of these begins each public call of the trainer, and each window.
_OPENERS = (signals.convert, signals.on_fit_start, signals.pre_step, signals.evaluation)
_FAILURE = Site("signal", signals.on_exception.name)


class Tracer:
    """One trainer's trace. Each option adds a wrapper of its own, and costs nothing if off."""

    def __init__(
        self, trainer: Trainer, recorder: Recorder, *, watch: bool, device_times: bool
    ) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._sink = recorder.sink
        self._watch = Watch(trainer, recorder) if watch else None
        self._curves = Curves(recorder)
        self._device_times = DeviceTimes(recorder, trainer.device) if device_times else None
        self._extras: dict[Point[Any], Callable[[Handler, Any], Any]] = {
            signals.prepare: self._prepare,
            signals.on_skip: self._skip,
            signals.post_step: self._end_step,
        }
        self._hooks = hooks = ModuleHooks() if watch else None
        self._search: NanSearch | None = None
        self._delayed = delayed = [each for each in (self._curves, self._device_times) if each]
        world, process = trainer.world, os.getpid()
        monitor = Monitor(recorder, world.rank)

        # It must hold neither `self` nor the trainer, or they would never be collected.
        def finish() -> None:
            if os.getpid() != process:  # a forked loader worker has a copy of the pending lines
                return
            if world.observer == recorder.on_exchange:
                _observe(world, None)
            if hooks is not None:
                hooks.remove()
            for each in delayed:
                with suppress(RuntimeError):  # the device may be what failed
                    each.drain()
            monitor.stop()

        self._finish = weakref.finalize(self, finish)
        self._failures = trainer.on(signals.on_exception, self._record_failure, name="Trace")
        _observe(world, recorder)
        trainer.bus.observe(self)

    def around_point(
        self, point: Point[Any], part: Part, call: Handler, aside: Sequence[str]
    ) -> Handler:
        """Record a signal or stage as a span. A few of them have more to record."""
        if extra := part != "guards" and self._extras.get(point):
            call = partial(extra, call)
        site = Site(part, clipped(point.name), aside=tuple(map(clipped, aside)))
        call = self._recorded(site, call)
        if part != "guards" and point in _OPENERS:
            return partial(self._take_over, call)
        if point is signals.post_step:
            return partial(self._then_flush, call)
        return partial(self._go_idle, call) if point is signals.on_fit_end else call

    def around_handler(self, subscription: Subscription) -> Handler:
        """Record a handler as a span, with its veto and what it changed."""
        call, point, pack = subscription.handler, subscription.point, subscription.pack
        if call == self._record_failure:
            return call
        if subscription.verb == "veto":
            call = partial(self._judge, subscription)
        owner = "" if pack is None else pack_name(pack)
        label, location = clipped(subscription.label), clipped(subscription.location)
        site = Site(subscription.verb, label, clipped(point.name), clipped(owner), location)
        # After an error the device may be lost, and the trace must not add a second one.
        if point is signals.on_exception:
            return self._recorder.span(site, call)
        if self._watch is not None and self._hooks is not None:
            if point is signals.forward and subscription.verb != "wrap":
                call = partial(self._search_modules, self._hooks, call)
            elif point in (signals.forward, signals.pre_backward):
                call = partial(self._search_added_terms, site, call)
            call = partial(self._look_after, self._watch, point, call)
        return self._recorded(site, call)

    def flush(self) -> None:
        """Write all that has happened so far."""
        for each in self._delayed:
            each.drain()
        self._sink.flush()

    def close(self) -> None:
        """End the trace, and take it out of the plan."""
        if self._finish.alive:
            self._failures.remove()
            self._trainer.bus.observe(None)
            self._finish()

    def _recorded(self, site: Site, call: Handler) -> Handler:
        if self._device_times is not None:
            call = self._device_times.timed(site, call)
        if self._watch is None:
            return self._recorder.span(site, call)
        # What changed before a handler began is not its doing, and is recorded outside its span.
        if site.is_handler:
            return partial(self._look_before, self._watch, False, self._recorder.span(site, call))
        return self._recorder.span(site, partial(self._look_before, self._watch, True, call))

    def _look_before(self, watch: Watch, in_span: bool, call: Handler, *arguments: Any) -> Any:
        around = self._recorder.stack[:-1] if in_span else self._recorder.stack
        # Directly inside a signal or stage, nothing has run since the last look.
        if self._recorder.is_recording() and (not around or around[-1].is_handler):
            watch.look(arguments[0])
        return call(*arguments)

    def _look_after(
        self, watch: Watch, point: Point[Any], call: Handler, event: Any, *rest: Any
    ) -> Any:
        result = call(event, *rest)
        if self._recorder.is_recording():
            # The bus stores the result next, but it is this handler's doing.
            if isinstance(point, Stage) and point.result and result is not None:
                setattr(event, point.result, result)
            watch.look(event)
        return result

    def _judge(self, guard: Subscription, event: Any) -> str | None:
        if not (verdict := guard.handler(event)):
            return None
        reason = reason_for(verdict, guard)
        if self._recorder.is_recording():
            self._sink.note(veto=clipped(reason), step=self._recorder.step)
        return reason

    def _take_over(self, call: Handler, event: Any) -> Any:
        """A process may have several trainers. This one is at work now, and in this thread."""
        recorder = self._recorder
        recorder.idle = False
        _observe(self._trainer.world, recorder)
        if not recorder.stack:
            recorder.thread = get_ident()
        return call(event)

    def _then_flush(self, call: Handler, event: Any) -> None:
        call(event)
        self._sink.flush()

    def _go_idle(self, call: Handler, event: Any) -> None:
        call(event)
        self._recorder.idle = True
        self.flush()

    def _prepare(self, call: Handler, event: Any) -> Any:
        layout = call(event)
        if self._watch is not None and isinstance(layout, Layout):
            self._watch.begin(layout)
        return layout

    def _skip(self, call: Handler, event: Any) -> None:
        if self._recorder.is_recording():
            self._sink.note(skip=clipped(str(event.reason)), step=self._recorder.step)
        call(event)

    def _end_step(self, call: Handler, event: Any) -> None:
        call(event)
        if self._recorder.is_recording():
            self._curves.add(event.metrics)

    def _search_modules(self, hooks: ModuleHooks, call: Handler, event: Any) -> Any:
        if event.filler or not self._recorder.is_recording():
            return call(event)
        self._search = search = NanSearch(self._trainer.model, self._sink, self._recorder.step)
        search.follow(event.batch, "the batch")
        hooks.search, event.eager = search, True
        try:
            output = call(event)
        finally:
            hooks.search = None
        search.follow(event.output if output is None else output)
        return output

    def _search_added_terms(self, site: Site, call: Handler, event: Any, *rest: Any) -> Any:
        result = call(event, *rest)
        if self._search is not None and not event.filler and self._recorder.is_recording():
            self._search.follow((result, event.output), f"handler {site}")
        return result

    def _record_failure(self, event: Any) -> None:
        error = event.error
        notes = [clipped(f"  {note}", 300) for note in getattr(error, "__notes__", ())][:10]
        stack = stack_lines(traceback.extract_tb(error.__traceback__)) + notes
        step = number_at(_FAILURE, event.step, self._recorder.step)
        self._sink.note_now(failure=summarise(error), step=step, stack=stack)
        self._recorder.idle = True
        if self._trainer.device.type != "cpu":
            # The device may be stuck in a collective, and reading it would then never return.
            for each in self._delayed:
                each.unread.clear()
        self.flush()


def _observe(world: World, recorder: Recorder | None) -> None:
    world.observer = None if recorder is None else recorder.on_exchange
    if world.size > 1:
        world.watchdog.trace = recorder
