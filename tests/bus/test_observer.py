from evtrain.bus import Bus, Verbs, dispatch
from tests.bus.test_bus import Tick, done, emit, ring, run, work


class Log:
    def __init__(self):
        self.calls, self.aside = [], {}

    def around_point(self, point, part, call, aside):
        self.aside[point.name, part] = aside
        return self._logged(f"{part} {point.name}", call)

    def around_handler(self, subscription):
        return self._logged(subscription.name, subscription.handler)

    def _logged(self, name, call):
        return lambda *arguments: (self.calls.append(name), call(*arguments))[1]


def observed():
    verbs, log = Verbs(Bus([ring, done, work])), Log()
    verbs.bus.observe(log)
    return verbs, log


def test_an_observer_sees_points_and_handlers_and_changes_no_result():
    verbs, log = observed()
    verbs.wrap(work, lambda event, proceed: proceed() + "!", name="shout")
    verbs.replace(work, lambda event: "own", name="mine")
    verbs.veto(ring, lambda event: "no", name="guard")
    assert run(verbs) == "own!"
    assert verbs.bus.plan.judge[ring](Tick()) == "no"
    assert log.calls == ["stage work", "shout", "mine", "guards ring", "guard"]
    assert log.aside["work", "stage"][0].endswith(": mine replaces it")


def test_a_handler_that_its_filter_holds_back_is_not_seen():
    verbs, log = observed()
    verbs.on(ring, lambda event: None, every=2, name="even")
    emit(verbs, 1, 2)
    assert log.calls == ["signal ring", "signal ring", "even"]


def test_a_spent_handler_stays_spent_when_the_observer_changes():
    verbs, _ = observed()
    seen = []
    verbs.on(ring, seen.append, once=True)
    emit(verbs, 1)
    verbs.bus.observe(None)
    emit(verbs, 2)
    assert len(seen) == 1


def test_without_an_observer_the_plan_holds_no_stand_in():
    verbs, log = observed()
    handle = verbs.on(ring, print)
    verbs.bus.observe(None)
    assert handle.subscriptions[0].call is print
    assert verbs.bus.plan.emit[done] is dispatch.nobody
    assert run(verbs) == "default"
    assert log.calls == []
