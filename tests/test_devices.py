import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxgd
from tests.worked import EXACT_A, START, line

ROOT = Path(__file__).parents[1]


def launch(commands, devices):
    """Run Python on each of `commands` at once. Gives each one's exit code and output."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    children = [
        subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=environment, **options)
        for command in commands
    ]
    try:
        outputs = [child.communicate(timeout=180)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    return [child.returncode for child in children], outputs


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("check", ["rows", "batches"])
def test_four_devices_give_the_one_device_answer(check):
    codes, outputs = launch([["-m", "tests.sharded", check]], 4)
    assert codes == [0], outputs[0]


def test_two_processes_agree_and_stop_at_the_same_step(port):
    codes, outputs = launch([["-m", "tests.sharded", "two_processes", port, i] for i in (0, 1)], 2)
    assert codes == [0, 0], "\n".join(outputs)
    first, second = (output.split("stopped at")[1].split()[0] for output in outputs)
    assert first == second


def test_when_one_process_dies_the_other_ends_with_an_error(port):
    codes, outputs = launch([["-m", "tests.sharded", "one_dies", port, i] for i in (0, 1)], 1)
    assert codes[0] != 0
    assert (codes[1], "Traceback" in outputs[1]) == (1, False)


def test_the_example_for_many_hosts_runs(port):
    codes, outputs = launch(
        [["examples/many_hosts.py", f"127.0.0.1:{port}", 2, i] for i in (0, 1)], 1
    )
    assert codes == [0, 0], "\n".join(outputs)
    assert "points 200,000" in outputs[0]


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
class TestGpu:
    def test_work_runs_where_the_data_is_or_where_it_is_sent(self, a):
        assert jaxgd.minimize(line, START, a).device.startswith("gpu")
        assert jaxgd.minimize(line, START, a, device="cpu").device == "cpu:0"
        run = jaxgd.minimize(line, START, a, method=jaxgd.gradient_descent(5e-4))
        assert (run.path, run.params) == ("quadratic", approx(EXACT_A))

    def test_float32_products_keep_their_digits(self):
        matrix = np.random.default_rng(0).normal(size=(512, 64)).astype(np.float32)
        y = matrix.astype(float).sum(1).astype(np.float32)
        run = jaxgd.minimize(lambda p: jnp.sum((matrix @ p - y) ** 2), np.zeros(64, np.float32))
        assert run.params == approx(np.ones(64), rel=1e-5)
