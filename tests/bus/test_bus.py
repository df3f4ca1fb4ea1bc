import gc
from dataclasses import dataclass

import pytest

from evtrain import ConfigError
from evtrain.bus import BaseEvent, Bus, Signal, Stage, Verbs


@dataclass
class Tick(BaseEvent):
    number: int = 1
    answer: object = None

    @property
    def count(self):
        return self.number


ring = Signal("ring", Tick, vetoable=True)
done = Signal("done", Tick)
work = Stage("work", Tick, default=lambda event: "default", result="answer")


@pytest.fixture
def verbs():
    return Verbs(Bus([ring, done, work]))


def emit(verbs, *numbers):
    for number in numbers:
        verbs.bus.plan.emit[ring](Tick(number))


def run(verbs):
    return verbs.bus.plan.run[work](Tick())


def test_listeners_run_in_order_of_registration_and_are_held_strongly(verbs):
    seen = []
    for index in range(30):
        verbs.on("ring", lambda event, index=index: seen.append(index))
    gc.collect()
    emit(verbs, 1)
    assert seen == list(range(30))


def test_buses_share_nothing(verbs):
    seen = []
    verbs.on(ring, seen.append)
    emit(Verbs(Bus([ring])), 1)
    assert seen == []


def test_every_guard_runs_and_reasons_are_joined(verbs):
    verbs.veto(ring, lambda event: "too hot")
    verbs.veto(ring, lambda event: None)
    verbs.veto(ring, lambda event: False)
    verbs.veto(ring, lambda event: True, name="terse")
    assert verbs.bus.plan.judge[ring](Tick()) == "too hot; vetoed by terse"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"every": 3}, [3, 6]),
        ({"once": 4}, [4]),
        ({"once": True}, [2]),
        ({"when": lambda event: event.number > 5}, [6, 7]),
        ({"every": 2, "when": lambda event: event.number > 2, "once": True}, [4]),
    ],
)
def test_filters_read_the_events_counter(verbs, options, expected):
    seen = []
    verbs.on(ring, lambda event: seen.append(event.number), **options)
    emit(verbs, *range(2, 8))
    assert seen == expected


def test_a_wrapper_that_is_not_due_lets_the_stage_through(verbs):
    verbs.wrap(work, lambda event, proceed: "wrapped", every=2)
    assert [verbs.bus.plan.run[work](Tick(n)) for n in (1, 2)] == ["default", "wrapped"]


def test_wrappers_nest_from_the_first_and_outlive_a_replacement(verbs):
    verbs.wrap(work, lambda event, proceed: f"a({proceed()})")
    verbs.wrap(work, lambda event, proceed: f"b({proceed()})")
    assert run(verbs) == "a(b(default))"
    with verbs.replace(work, lambda event: "mine"):
        assert run(verbs) == "a(b(mine))"
    assert run(verbs) == "a(b(default))"


def test_a_wrapper_may_retry_and_need_not_return_the_result(verbs):
    failures = [OSError(), OSError()]

    @verbs.replace(work)
    def flaky(event):
        if failures:
            raise failures.pop()
        event.answer = "third time"

    @verbs.wrap(work)
    def retry(event, proceed):
        while event.answer is None:
            try:
                proceed()
            except OSError:
                continue

    assert run(verbs) == "third time"


def test_two_replacers_are_named_with_file_and_line(verbs):
    verbs.replace(work, lambda event: 1, name="one")
    verbs.replace(work, lambda event: 2, name="two")
    place = r"\(bus/test_bus.py:\d+\)"
    with pytest.raises(ConfigError, match=f"one {place} and two {place} both replace the work"):
        run(verbs)


def test_a_fallback_gives_way_and_the_plan_says_so(verbs):
    verbs.replace(work, lambda event: "fallback", fallback=True, name="modest")
    assert run(verbs) == "fallback"
    verbs.replace(work, lambda event: "chosen", name="bold")
    assert run(verbs) == "chosen"
    assert "bold replaces it" in "\n".join(verbs.bus.plan.describe())


def test_a_claim_sets_the_concerns_handlers_aside(verbs):
    verbs.wrap(work, lambda event, proceed: "generic", concern=int)
    verbs.bus.claim(int, "Engine")
    assert run(verbs) == "default"
    assert "Engine claimed int" in "\n".join(verbs.bus.plan.describe())
    with pytest.raises(ConfigError, match="Engine and Other both claim"):
        verbs.bus.claim(int, "Other")


def test_removal_takes_effect_inside_a_running_plan(verbs):
    seen = []
    verbs.on(ring, lambda event: second.remove())
    second = verbs.on(ring, seen.append)
    emit(verbs, 1)
    second.remove()
    assert seen == []


def test_stacked_decorators_are_removed_together_and_stay_callable(verbs):
    seen = []

    @verbs.on(ring)
    @verbs.on(done)
    def both(event):
        seen.append(event)

    both("direct")
    both.remove()
    emit(verbs, 1)
    verbs.bus.plan.emit[done](Tick())
    assert seen == ["direct"]


def test_the_same_handler_twice_runs_once_unless_its_filters_differ(verbs):
    seen = []
    for options in ({}, {}, {"every": 2}):
        verbs.on(ring, seen.append, **options)
    emit(verbs, 1, 2)
    assert [event.number for event in seen] == [1, 2, 2]


def test_an_error_keeps_its_type_and_gains_one_note(verbs):
    verbs.wrap(work, lambda event, proceed: proceed())
    verbs.replace(work, lambda event: 1 / 0, name="divider")
    with pytest.raises(ZeroDivisionError) as caught:
        run(verbs)
    (note,) = caught.value.__notes__
    assert "work, handler divider (bus/test_bus.py" in note


async def asynchronous(event):
    pass


def generator(event):
    yield


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda v: v.on("rign"), "Unknown signal or stage 'rign'. Did you mean 'ring'"),
        (lambda v: v.on(print), "needs a signal or a stage first"),
        (lambda v: v.on(work, print), "is a stage"),
        (lambda v: v.wrap(ring, print), "is a signal"),
        (lambda v: v.veto(done, print), "cannot be vetoed"),
        (lambda v: v.on(ring, lambda: None), r"calls it with \(event\)"),
        (lambda v: v.wrap(work, lambda event: None), r"calls it with \(event, proceed\)"),
        (lambda v: v.on(ring, asynchronous), "would never run"),
        (lambda v: v.on(ring, generator), "would never run"),
        (lambda v: v.on(ring, 3), "not callable"),
        (lambda v: v.on(ring, print, every=0), "every= .* is 0"),
        (lambda v: v.on(ring, print, once=False), "once= .* is False"),
        (lambda v: v.on(ring, print, when=True), "must be a function"),
        (lambda v: v.on(ring, print, evry=2), "Did you mean 'every'"),
        (lambda v: v.on(ring, print, after=[print]), "take a name"),
        (lambda v: v.on(Signal("ring", Tick), print), "Two signals or stages are named"),
    ],
)
def test_mistakes_are_refused_at_registration(verbs, register, message):
    with pytest.raises(ConfigError, match=message):
        register(verbs)
