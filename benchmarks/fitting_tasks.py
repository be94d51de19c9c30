"""Counts, groups, errors in x, profiles and searches, each beside the library that is used for it.

Run it in a new process: a first call is the first of that work there.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pandas as pd
from iminuit import Minuit, cost
from odrpack import odr_fit
from scipy.optimize import curve_fit
from scipy.special import gammaln

import jaxgd
from benchmarks.timing import best, once

RANDOM = np.random.default_rng(0)
TRUTH, START = [3, 1.3, 0.5], [2.0, 1.0, 0.3]


def in_jax(t, height, rate, floor):
    return height * jnp.exp(-rate * t) + floor


def in_numpy(t, height, rate, floor):
    return height * np.exp(-rate * t) + floor


def profiles(events):
    """A peak on a falling background."""
    sample = np.r_[RANDOM.normal(3, 0.4, events // 4), RANDOM.gamma(2, 1.2, events - events // 4)]
    start, bounds = [0.3, 2.9, 0.5, 1.8, 1.0], [(0, 1), (0, 9), (0.01, 5), (1, 9), (0.01, 9)]

    def minus_log_likelihood(p, t, log_t, xp, gammaln):
        share, centre, width, shape, scale = p
        peak = xp.exp(-(((t - centre) / width) ** 2) / 2) / (width * (2 * np.pi) ** 0.5)
        rest = xp.exp((shape - 1) * log_t - t / scale - gammaln(shape) - shape * xp.log(scale))
        return -xp.sum(xp.log(share * peak + (1 - share) * rest))

    def ours():
        function = functools.partial(
            minus_log_likelihood, xp=jnp, gammaln=jax.scipy.special.gammaln
        )
        run = jaxgd.minimize(function, start, (sample, logs), bounds=bounds)
        return jaxgd.uncertainty(run).interval(0.682689, profile=True).high

    def theirs():
        minuit = Minuit(lambda p: minus_log_likelihood(p, sample, logs, np, gammaln), start)
        minuit.errordef, minuit.limits = 0.5, bounds
        errors = minuit.migrad().minos().merrors.values()
        return np.array(minuit.values) + [error.upper for error in errors]

    logs = np.log(sample)
    return ours, theirs, 1


def counts(count):
    t = np.linspace(0, 5, 64)
    ys, some = RANDOM.poisson(10 * in_numpy(t, *TRUTH), (count, 64)), min(count, 200)
    start = np.multiply(START, [10, 1, 10])

    def one(y):
        minuit = Minuit(lambda p: cost.poisson_chi2(y, in_numpy(t, *p)), start)
        return minuit.migrad().hesse().values[1]

    def ours():
        if count == 1:
            return jaxgd.fit(in_jax, t, ys[0], start, noise="poisson").params[1]
        return jaxgd.fit_many(in_jax, t, ys, start, noise="poisson").params[:some, 1]

    return ours, lambda: list(map(one, ys[:some].astype(float))), some / count


def table(groups):
    well = RANDOM.permutation(np.repeat(np.arange(groups), RANDOM.integers(20, 60, groups)))
    t = RANDOM.uniform(0, 5, well.size)
    y = in_numpy(t, RANDOM.uniform(2, 4, groups)[well], 1.3, 0.5) + RANDOM.normal(0, 0.05, t.size)
    return pd.DataFrame({"well": well, "t": t, "y": y})


def each_group(groups):
    df = table(groups)

    def theirs():
        parts = ((part.t.to_numpy(), part.y.to_numpy()) for _, part in df.groupby("well"))
        return [curve_fit(in_numpy, t, y, START)[0] for t, y in parts]

    return lambda: jaxgd.fit_many(in_jax, df.t, df.y, START, by=df.well).params, theirs, 1


def shared(groups):
    df = table(groups)
    parts = [(part.t.to_numpy(), part.y.to_numpy()) for _, part in df.groupby("well")]

    def residuals(p):
        values = p.valuesdict()
        rate, floor = values["rate"], values["floor"]
        curves = (in_numpy(t, values[f"h{i}"], rate, floor) - y for i, (t, y) in enumerate(parts))
        return np.concatenate(list(curves))

    def theirs():
        start = {f"h{i}": START[0] for i in range(groups)} | {"rate": START[1], "floor": START[2]}
        return lmfit.minimize(residuals, lmfit.create_params(**start)).params["rate"].value

    def ours():
        fit = jaxgd.fit(in_jax, df.t, df.y, START, by=df.well, shared=["rate", "floor"])
        return fit.params["rate"]

    return ours, theirs, 1


def errors_in_x(points):
    t = np.linspace(0, 5, points)
    x, y = RANDOM.normal([t, in_numpy(t, *TRUTH)], 0.05)

    def theirs():
        weights = {"weight_x": 400.0, "weight_y": 400.0}
        return odr_fit(lambda x, p: in_numpy(x, *p), x, y, np.array(START), **weights).beta

    return lambda: jaxgd.fit(in_jax, x, y, START, 0.05, sigma_x=0.05).params, theirs, 1


def partly_noise(count):
    t, some = np.linspace(0, 5, 64), min(count, 500)
    has_signal = np.arange(count) % 5 > 0
    ys = has_signal[:, None] * in_numpy(t, *TRUTH) + RANDOM.normal(0, 0.1, (count, 64))

    def one(y):
        try:
            return curve_fit(in_numpy, t, y, START)[0]
        except RuntimeError:
            return np.full(3, np.nan)

    def ours():
        return jaxgd.fit_many(in_jax, t, ys, START).params[:some][has_signal[:some]]

    return ours, lambda: np.array(list(map(one, ys[:some])))[has_signal[:some]], some / count


WORKS = [
    (
        profiles,
        "A likelihood and its profile intervals: {:,} events",
        "MIGRAD and MINOS",
        (1000, 100_000),
    ),
    (counts, "Poisson fits: {:,}", "an iminuit loop", (1, 10_000)),
    (
        each_group,
        "Groups of unequal length, each fitted: {:,}",
        "`groupby` and `curve_fit`",
        (10, 1000),
    ),
    (shared, "Curves with two shared parameters: {:,}", "lmfit", (5, 100)),
    (errors_in_x, "Errors in x: {:,} points", "odrpack", (100, 100_000)),
    (partly_noise, "Fits of which a fifth are only noise: {:,}", "a `curve_fit` loop", (100, 5000)),
]


def main(names=()):
    """Each work gives our side, the peer's, and the share of the work that the peer does."""
    warnings.simplefilter("ignore")
    print("| Work | Beside | First call, ms | Ratio | Repeat, ms | Ratio |\n" + "|---" * 6 + "|")
    for work, title, peer, sizes in WORKS:
        for size in sizes if not names or work.__name__ in names else ():
            ours, theirs, share = work(size)
            first = once(ours), once(theirs)
            np.testing.assert_allclose(ours(), np.squeeze(theirs()), 5e-3)
            pairs = first, best(ours, theirs, seconds=3)
            cells = (f"{1e3 * a:,.1f} | {b / share / a:.2f}" for a, b in pairs)
            print(f"| {title.format(size)} | {peer} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    import sys

    main(sys.argv[1:])
