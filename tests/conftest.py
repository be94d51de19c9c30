import os

import jax
import pytest
from hypothesis import settings

from tests import worked

# For the workers of `-n auto`, whose threads would otherwise spin while they wait for a core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **__: _compiled.append(event) if "backend_compile" in event else None
)


@pytest.fixture
def compiles():
    """A list that grows by one for each XLA compile."""
    _compiled.clear()
    return _compiled


@pytest.fixture
def a():
    """The data of worked problem A."""
    return worked.data_a()


@pytest.fixture(params=["direct", "compiled"])
def either_way(request, monkeypatch):
    """Runs a test once with all steps taken from Python, and once with all of them compiled."""
    monkeypatch.setattr("jaxgd.runtime.budget.forced", request.param == "direct")
