"""A run is of the moment when it was made."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxgd

SHIFT = 1.0


class Settings:
    shift = 1.0


def test_resume_is_blind_to_later_changes(monkeypatch):
    data, closed_over, runs = np.array([1.0, 3.0]), np.ones(2), []
    for power in (1, 2):

        def cost(p, data):
            return jnp.sum((p - data**power - closed_over - SHIFT) ** 2)  # noqa: B023

        runs.append(jaxgd.minimize(cost, 0, (data,), method=jaxgd.gradient_descent(0.1), steps=1))
    data += 10
    closed_over += 10
    monkeypatch.setattr(sys.modules[__name__], "SHIFT", 50.0)
    assert [jaxgd.resume(run).params for run in runs] == approx([4, 7])


def test_a_change_that_cannot_be_undone_is_refused(monkeypatch):
    run = jaxgd.minimize(lambda p: (p - Settings.shift) ** 2, 0, steps=1)
    monkeypatch.setattr(Settings, "shift", 2.7)
    with pytest.raises(jaxgd.InputError, match="no longer computes"):
        jaxgd.resume(run)


def test_a_large_array_that_is_overwritten_does_not_reach_a_resumed_run():
    y = np.ones(100_000)
    descent = jaxgd.gradient_descent(0.1)
    run = jaxgd.minimize(lambda p, y: ((p - y) ** 2).mean(), 0, (y,), method=descent, steps=2)
    y *= 5
    assert jaxgd.resume(run).params == approx(1)
