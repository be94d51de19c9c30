import dataclasses
import functools
import pickle
import types

import jax
import numpy as np
import pandas as pd
import pytest

import jaxgd
from jaxgd.inputs.layout import read_start
from jaxgd.program.frozen import Fingerprint, Frozen
from jaxgd.program.tracing import trace_user

TABLE = np.array([2.0])


def helper(x, turns):
    return helper(x, turns - 1) if turns else x * TABLE[0]


@dataclasses.dataclass
class Scaler:
    table: np.ndarray

    def __call__(self, x):
        return x * self.table[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda table: lambda x: x * table[0],
        lambda table: lambda x, t=table: x * t[0],
        lambda table: lambda x, *, t=({"deep": [table]},): x * t[0]["deep"][0][0],
        lambda table: lambda x: helper(x, 2),
        lambda table: lambda x: sum(x * globals()["TABLE"][i] for i in range(1)),
        lambda table: functools.partial(lambda t, x: x * t[0], table),
        lambda table: lambda x, s=types.SimpleNamespace(t=table): x * s.t[0],  # noqa: B008
        lambda table: lambda x, s=pd.Series(table, copy=False): x * s[0],  # noqa: B008
        lambda table: Scaler(table),
        lambda table: Scaler(table).__call__,
        lambda table: jax.grad(lambda x: x * x * table[0] / 2),
    ],
)
def test_a_frozen_function_ignores_later_writes_to_what_it_reads(make, monkeypatch):
    table = np.array([2.0])
    monkeypatch.setitem(globals(), "TABLE", table)
    function = make(table)
    frozen = Frozen(function)
    table[0] = 5
    assert (frozen(3.0), function(3.0)) == (6, 15)


def test_a_frozen_function_pickles_if_the_function_does():
    assert pickle.loads(pickle.dumps(Frozen(helper)))(3, 1) == 6


@pytest.mark.parametrize(("first", "changed"), [(2, 3), (1.1, 2.1), (np.ones(2), np.zeros(2))])
def test_a_fingerprint_catches_what_cannot_be_copied(first, changed):
    class Settings:
        power = first

    def traced():
        return trace_user(lambda p: p**Settings.power, read_start(1.0)[0], (), (), "cost")

    fingerprints = [Fingerprint(traced()), pickle.loads(pickle.dumps(Fingerprint(traced())))]
    for fingerprint in fingerprints:
        fingerprint.require_same(traced(), "cost")
    Settings.power = changed
    for fingerprint in fingerprints:
        with pytest.raises(jaxgd.InputError, match="no longer computes"):
            fingerprint.require_same(traced(), "cost")
