"""Reads NIST's Statistical Reference Datasets from ../shared/nist, where that exists."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, pi, sin

FOLDER = Path(__file__).parents[2] / "shared" / "nist"


def _rational(above):
    return lambda x, *b: (
        sum(c * x**i for i, c in enumerate(b[:above]))
        / (1 + sum(c * x ** (i + 1) for i, c in enumerate(b[above:])))
    )


def _gauss(x, a, b, c, d, e, f, g, h):
    return a * exp(-b * x) + c * exp(-((x - d) ** 2) / e**2) + f * exp(-((x - g) ** 2) / h**2)


def _lanczos(x, a, b, c, d, e, f):
    return a * exp(-b * x) + c * exp(-d * x) + e * exp(-f * x)


def _enso(x, a, b, c, d, e, f, g, h, i):
    def wave(period, p, q):
        return p * cos(2 * pi * x / period) + q * sin(2 * pi * x / period)

    return a + wave(12, b, c) + wave(d, e, f) + wave(g, h, i)


def _chwirut(x, a, b, c):
    return exp(-a * x) / (b + c * x)


def _saturation(x, a, b):
    return a * (1 - exp(-b * x))


NONLINEAR = {
    "Bennett5": lambda x, a, b, c: a * (b + x) ** (-1 / c),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda x, a, b: a * x**b,
    "ENSO": _enso,
    "Eckerle4": lambda x, a, b, c: a / b * exp(-0.5 * ((x - c) / b) ** 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational(4),
    "Kirby2": _rational(3),
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda x, a, b, c, d: a * (x**2 + x * b) / (x**2 + x * c + d),
    "MGH10": lambda x, a, b, c: a * exp(b / (x + c)),
    "MGH17": lambda x, a, b, c, d, e: a + b * exp(-x * d) + c * exp(-x * e),
    "Misra1a": _saturation,
    "Misra1b": lambda x, a, b: a * (1 - (1 + b * x / 2) ** -2),
    "Misra1c": lambda x, a, b: a * (1 - (1 + 2 * b * x) ** -0.5),
    "Misra1d": lambda x, a, b: a * b * x / (1 + b * x),
    "Nelson": lambda x, a, b, c: a - b * x[:, 0] * exp(-c * x[:, 1]),
    "Rat42": lambda x, a, b, c: a / (1 + exp(b - c * x)),
    "Rat43": lambda x, a, b, c, d: a / (1 + exp(b - c * x)) ** (1 / d),
    "Roszman1": lambda x, a, b, c, d: a - b * x - jnp.arctan(c / (x - d)) / pi,
    "Thurber": _rational(4),
}
LINEAR = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"]
LINEAR += [f"Wampler{i}" for i in range(1, 6)]


def read(name):
    lines = (FOLDER / ("nonlinear" if name in NONLINEAR else "linear") / f"{name}.dat").read_text()
    first, last = map(int, re.search(r"Data +\(lines +(\d+) +to +(\d+)\)", lines).groups())
    data = np.loadtxt(lines.splitlines()[first - 1 : last])
    rows = re.findall(r"^ *(?:b\d+ *=|B\d+ )((?: +[-+.\dE]+)+) *$", lines, re.MULTILINE)
    table = np.array([row.split() for row in rows], float)
    return SimpleNamespace(
        x=data[:, 1:].squeeze(),
        y=np.log(data[:, 0]) if name == "Nelson" else data[:, 0],
        starts=table[:, :-2].T,
        params=table[:, -2],
        stderr=table[:, -1],
    )


def digits(estimate, certified):
    """The fewest correct digits among the entries."""
    error = np.max(np.abs(np.asarray(estimate) - certified) / np.abs(certified))
    return -np.log10(max(error, 1e-16)) if np.isfinite(error) else 0
