"""A repeated call may skip its trace, but never at the price of a stale answer."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxgd
from jaxgd.program import tracing

TARGET = 1.0
SETTINGS = types.ModuleType("settings")
ARRAY, LISTED, BY_NAME = np.ones(3), [1.0], {"target": 1.0}


class Holder:
    target = 1.0


def helper(scale=1.0):
    return TARGET * scale


def least(cost, *args):
    return jaxgd.minimize(cost, 0, args).params


@pytest.fixture
def traces(monkeypatch):
    """A list that grows by one for each trace of a user's function."""
    seen, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *a: seen.append(a) or trace(*a))
    return seen


def test_a_pure_cost_is_traced_once_whatever_its_data(traces):
    def cost(p, y, power):
        return sum(jnp.sum(jnp.abs(p - part) ** power) for part in y.values()) / ARRAY.size

    for shift in (0.0, 1.5, -2):
        y = {"a": np.arange(3.0) + shift, "b": np.arange(3.0, 5) + shift}
        assert least(cost, y, 2) == approx(2 + shift, abs=1e-9)
    assert len(traces) == 1


THIS = sys.modules[__name__]
CHANGES = {
    "global": (lambda p: (p - TARGET) ** 2, lambda m: m.setattr(THIS, "TARGET", 2.0)),
    "helper's global": (lambda p: (p - helper()) ** 2, lambda m: m.setattr(THIS, "TARGET", 2.0)),
    "helper's default": (
        lambda p: (p - helper()) ** 2,
        lambda m: m.setattr(helper, "__defaults__", (2.0,)),
    ),
    "nested function's global": (
        lambda p: (p - sum(TARGET for _ in range(1))) ** 2,
        lambda m: m.setattr(THIS, "TARGET", 2.0),
    ),
    "module": (lambda p: (p - SETTINGS.target) ** 2, lambda m: m.setattr(SETTINGS, "target", 2.0)),
    "module in a branch": (
        lambda p: (p - (SETTINGS if TARGET else jnp).target) ** 2,
        lambda m: m.setattr(SETTINGS, "target", 2.0),
    ),
    "class": (lambda p: (p - Holder.target) ** 2, lambda m: m.setattr(Holder, "target", 2.0)),
    "array": (lambda p: jnp.sum((p - ARRAY) ** 2), lambda m: ARRAY.fill(2)),
    "list": (lambda p: (p - LISTED[0]) ** 2, lambda m: LISTED.insert(0, 2.0)),
    "dict": (lambda p: (p - BY_NAME["target"]) ** 2, lambda m: m.setitem(BY_NAME, "target", 2.0)),
    "patched library": (
        lambda p: (p - jnp.cbrt(1.0)) ** 2,
        lambda m: m.setattr(jnp, "cbrt", lambda x: 2 * x),
    ),
    "shadowed builtin": (
        lambda p: (p - abs(1.0)) ** 2,
        lambda m: m.setattr(THIS, "abs", lambda x: 2 * x, raising=False),
    ),
}


@pytest.mark.parametrize(("cost", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_in_anything_that_the_cost_reads_is_seen(cost, change, monkeypatch):
    SETTINGS.target, LISTED[:], ARRAY[:] = 1.0, [1.0], 1
    assert [least(cost), least(cost)] == approx([1, 1])
    change(monkeypatch)
    assert least(cost) == approx(2)


def test_a_closure_and_the_arguments_that_are_not_traced_are_seen():
    def cost(p, name, count):
        return (p - shift - len(name) * count) ** 2

    for shift, name, count in [(0, "a", 1), (1, "a", 1), (1, "ab", 1), (1, "ab", 3)]:
        assert least(cost, name, count) == approx(shift + len(name) * count)


def test_a_kept_trace_does_not_share_the_array_that_it_read():
    def cost(p):
        return jnp.sum((p - held) ** 2)

    held = first = np.array([0.25, 0.75])
    assert least(cost) == approx(0.5)
    held = first.copy()
    first += 1
    assert least(cost) == approx(0.5)


def test_a_cost_with_a_state_of_its_own_is_traced_each_time():
    random, calls, counter = np.random.default_rng(0), [], np.zeros(1)

    def counted(p):
        counter[0] += 1
        return (p - float(counter[0])) ** 2

    for cost in (
        lambda p: (p - random.normal()) ** 2,
        lambda p: (p - np.random.normal()) ** 2,
        lambda p: calls.append(0) or (p - len(calls)) ** 2,
        counted,
    ):
        assert len({least(cost) for _ in range(3)}) == 3


def test_an_optimiser_is_traced_once_until_a_setting_or_its_schedule_changes(monkeypatch):
    def first_step(optimiser):
        return jaxgd.minimize(lambda p: (p - 1) ** 2 / 2, 0, method=optimiser, steps=1).params

    scheduled = optax.sgd(lambda step: TARGET / 8)
    assert first_step(scheduled) == 1 / 8
    with monkeypatch.context() as patch:
        patch.delattr("jaxgd.methods.optax_method.trace")
        assert first_step(scheduled) == 1 / 8
    monkeypatch.setattr(THIS, "TARGET", 2.0)
    assert first_step(scheduled) == 1 / 4
    assert [first_step(optax.sgd(rate)) for rate in (0.3, 0.7)] == [0.3, 0.7]


def test_a_setting_of_jax_is_seen():
    def cost(p, table):
        return jnp.sum((p * table - jnp.arange(2.0)) ** 2)

    assert least(cost, np.ones((3, 2))) == approx(0.5)
    with jax.numpy_rank_promotion("raise"), pytest.raises(jaxgd.JaxgdError, match="rank"):
        least(cost, np.ones((3, 2)))
