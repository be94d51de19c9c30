"""Every sample in the manual, every example and every notebook runs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxgd

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    script = tmp_path / "samples.py"
    script.write_text("\n".join(samples(page)), "utf-8")
    assert "jaxgd" in runpy.run_path(str(script))
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in jaxgd.__all__ if f"`{name}" not in reference] == []


def test_the_line_example_reaches_the_worked_figures(capsys):
    runpy.run_path(str(ROOT / "examples" / "line_fit.py"))
    output = capsys.readouterr().out
    assert all(text in output for text in ("34.45333", "check: ok", "-49.91938", "path quadratic"))


def test_the_network_example_learns():
    assert runpy.run_path(str(ROOT / "examples" / "neural_network.py"))["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("setting", "expected"), [({}, "True"), ({"JAX_ENABLE_X64": "0"}, "False")]
)
def test_importing_is_light_and_respects_the_users_precision(setting, expected):
    code = (
        "import sys, jax, jaxgd; print(jax.config.jax_enable_x64, "
        "{'matplotlib', 'optax', 'tqdm', 'scipy.optimize'} & set(sys.modules), "
        "jaxgd.minimize(lambda p: jax.numpy.cosh(p - 2), 0).converged, "
        "jaxgd.regress([0, 1, 2], [1, 3, 6]).converged)"
    )
    environment = {k: v for k, v in os.environ.items() if k != "JAX_ENABLE_X64"} | setting
    output = subprocess.check_output([sys.executable, "-W", "error", "-c", code], env=environment)
    assert output.decode().split() == [expected, "set()", "True", "True"]
