import io
import pickle
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from jaxgd.descent import history, progress
from tests.worked import EXACT_A, START, line

DESCENT = jaxgd.gradient_descent(5e-4)


def test_a_callback_watches_every_k_steps(a):
    seen = []
    run = jaxgd.minimize(
        line, START, a, method=DESCENT, steps=50_000, callback=seen.append, every=10_000
    )
    assert [snapshot.step for snapshot in seen] == [10_000, 20_000, 30_000, 40_000, 50_000]
    assert seen[0].params["b0"] == approx(-38.628342663115)
    assert seen[-1].params == run.params


def test_a_callback_stops_the_run_on_that_very_step(a):
    method = optax.sgd(4e-4, momentum=0.5)
    run = jaxgd.minimize(line, START, a, method=method, callback=lambda now: now.step == 777)
    assert (run.status, run.steps) == ("stopped", 777)
    whole = jaxgd.minimize(line, START, a, method=method, steps=1000)
    assert jaxgd.resume(run, steps=223).params == whole.params


def test_a_tolerance_stops_at_the_first_small_change():
    def cost(p):
        return 1 + p**2  # 1 + 4**-step

    run = jaxgd.minimize(cost, 1, method=jaxgd.gradient_descent(0.25), stop=jaxgd.tolerance(1e-3))
    assert (run.status, run.steps, run.converged) == ("stopped", 6, False)


def test_a_time_limit_ends_an_endless_run(a):
    run = jaxgd.minimize(line, START, a, method=DESCENT, steps=10**13, stop=jaxgd.time_limit(0.2))
    assert run.status == "stopped"
    assert 0 < run.steps < 10**13


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8))
def test_a_thinned_record_holds_evenly_spaced_steps_within_its_bound(lengths):
    record, steps = history.Record((), np.dtype(float), history.MAX_NUMBERS // 50), 0
    for length in lengths:
        record.add(steps, np.arange(steps, steps + length))
        steps += length
    rows = record.close(steps)
    assert rows.tolist() == list(range(0, steps, record.stride))
    assert min(25, steps) <= len(rows) <= 50


def test_a_huge_run_thins_its_history_and_says_which_steps_it_kept(a, monkeypatch):
    whole = jaxgd.minimize(line, START, a, method=DESCENT, steps=50_000).history
    monkeypatch.setattr(history, "MAX_NUMBERS", 1000)
    thin = jaxgd.minimize(line, START, a, method=DESCENT, steps=50_000).history
    assert 500 <= len(thin.cost) <= 1000
    np.testing.assert_array_equal(thin.cost, whole.cost[thin.steps])
    np.testing.assert_array_equal(thin.params["b1"], whole.params["b1"][thin.param_steps])


def test_a_run_resumes_after_pickling_and_is_itself_left_alone(a):
    part = jaxgd.minimize(line, START, a, method=DESCENT, steps=1000)
    whole = jaxgd.minimize(line, START, a, method=DESCENT)
    for run in (part, part, pickle.loads(pickle.dumps(part))):
        np.testing.assert_array_equal(
            jaxgd.resume(run).history.cost[:9000], whole.history.cost[:9000]
        )
    assert len(part.history.cost) == 1000
    finished = jaxgd.resume(part, method=jaxgd.newton())
    assert finished.method == "gradient descent, then Newton"
    assert finished.params == approx(EXACT_A)


def test_an_optax_run_pickles_and_resumes_with_its_optimiser(a):
    run = pickle.loads(
        pickle.dumps(jaxgd.minimize(line, START, a, method=optax.adam(0.1), steps=5))
    )
    with pytest.raises(ValueError, match="method="):
        jaxgd.resume(run)
    whole = jaxgd.minimize(line, START, a, method=optax.adam(0.1), steps=10)
    assert jaxgd.resume(run, steps=5, method=optax.adam(0.1)).params == whole.params


INTERRUPTED = """
import jaxgd
from tests.worked import *
problem, method = (line, START, data_a()), jaxgd.gradient_descent(1e-9)
try:
    jaxgd.minimize(
        *problem, method=method, steps=10**12, every=10**6, callback=lambda _: print(flush=True)
    )
except KeyboardInterrupt as stop:
    run = stop.run
    assert run is jaxgd.last_interrupted() and run.status == "interrupted" and run.steps >= 10**6
    whole = jaxgd.minimize(*problem, method=method, steps=run.steps + 10)
    assert jaxgd.resume(run, steps=10).params == whole.params
    print("resumed")
    raise
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_loses_nothing_and_still_stops_the_script(pytestconfig):
    setup = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", setup + INTERRUPTED]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) as child:
        try:
            child.stdout.readline()
            time.sleep(0.05)
            child.send_signal(signal.SIGINT)
            output, errors = child.communicate(timeout=60)
        finally:
            child.kill()
    assert "resumed" in output, errors
    assert child.returncode != 0


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_bar_shows_in_a_terminal_and_stays_out_of_logs(a, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY", 0)
    jaxgd.minimize(line, START, a, method=DESCENT, steps=100_000)
    assert ("cost=33.94" in stream.getvalue()) == is_terminal


def test_minibatches_visit_each_row_once_an_epoch_reproducibly():
    def visited(seed, steps):
        # At this rate each step lands on its one row.
        options = {"method": jaxgd.gradient_descent(0.5), "batch_size": 1, "seed": seed}
        return jaxgd.minimize(
            lambda p, y: jnp.mean((p - y) ** 2), 0, (range(10),), steps=steps, **options
        )

    rows = visited(0, 21).history.params[1:].tolist()
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]
    assert jaxgd.resume(visited(0, 7), steps=14).history.params[1:].tolist() == rows
    assert visited(1, 21).history.params[1:].tolist() != rows


def test_minibatches_need_rows_and_a_fixed_rate(a):
    with pytest.raises(ValueError, match="args="):
        jaxgd.minimize(lambda p: line(p, *a), START, batch_size=10)
    with pytest.raises(ValueError, match="line search"):
        jaxgd.minimize(line, START, a, batch_size=10, method=jaxgd.newton())
