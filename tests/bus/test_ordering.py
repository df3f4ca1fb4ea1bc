import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evtrain import ConfigError
from evtrain.bus import Bus, Stage, Verbs
from tests.bus.test_bus import Tick, done, ring


def order_of(count, edges):
    """Each edge is (earlier, later, whether the earlier one states it)."""
    verbs, seen = Verbs(Bus([ring])), []
    for index in range(count):
        verbs.on(
            ring,
            lambda event, index=index: seen.append(index),
            name=f"h{index}",
            before=[f"h{later}" for earlier, later, own in edges if own and earlier == index],
            after=[f"h{earlier}" for earlier, later, own in edges if not own and later == index],
        )
    verbs.bus.plan.emit[ring](Tick())
    return tuple(seen)


handlers = st.integers(0, 4)
constraints = st.tuples(handlers, handlers, st.booleans()).filter(lambda edge: edge[0] != edge[1])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(constraints, max_size=6))
def test_the_order_is_the_first_that_meets_all_constraints_or_there_is_a_cycle(edges):
    valid = [
        order
        for order in itertools.permutations(range(5))
        if all(order.index(earlier) < order.index(later) for earlier, later, _ in edges)
    ]
    if valid:
        assert order_of(5, edges) == min(valid)
    else:
        with pytest.raises(ConfigError, match="ordering cycle"):
            order_of(5, edges)


def test_a_cycle_names_its_handlers():
    with pytest.raises(ConfigError, match=r"h\d \(.*\) before h\d \(.*\) before h\d"):
        order_of(2, [(0, 1, True), (1, 0, True)])


def test_an_unknown_name_gets_a_suggestion():
    verbs = Verbs(Bus([ring]))
    verbs.on(ring, print, name="logger")
    verbs.on(ring, repr, after="loger")
    with pytest.raises(ConfigError, match="Did you mean 'logger'"):
        verbs.bus.compile()


def test_a_name_that_is_elsewhere_or_gone_constrains_nothing():
    verbs, seen = Verbs(Bus([ring, done])), []
    verbs.on(done, print, name="elsewhere")
    verbs.on(ring, print, name="gone").remove()
    verbs.on(ring, seen.append, after=["elsewhere", "gone"])
    verbs.bus.plan.emit[ring](Tick())
    assert len(seen) == 1


def test_an_innermost_wrapper_runs_inside_later_ones():
    stage, seen = Stage("work", Tick), []
    verbs = Verbs(Bus([stage]))
    for name in ("inner", "outer"):
        verbs.wrap(
            stage,
            lambda event, proceed, name=name: (seen.append(name), proceed()),
            innermost=name == "inner",
        )
    verbs.bus.plan.run[stage](Tick())
    assert seen == ["outer", "inner"]
