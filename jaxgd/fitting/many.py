"""`fit_many`: one model on many data sets."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd.descent.progress import Progress
from jaxgd.descent.request import interrupt, warn
from jaxgd.errors import JaxgdError
from jaxgd.fitting.batcher import Batcher
from jaxgd.fitting.datasets import Datasets, read_datasets
from jaxgd.fitting.fit import Options
from jaxgd.fitting.source import source_of
from jaxgd.fitting.uncertainty import on_bound
from jaxgd.problem import devices
from jaxgd.problem.problem import refuse_tracers
from jaxgd.results import Fits, Status

SECOND_LIMIT = 1000
FIRST_LIMIT = 25  # steps; the few fits that need more are gathered, so they hold up only each other
STATISTICS = ("chi_square", "reduced_chi_square", "dof", "r_squared", "aic", "bic")


def fit_many(
    model: Callable[..., Any],
    x: Any,
    ys: Any,
    start: Any = None,
    sigma: Any = None,
    *,
    absolute_sigma: bool = False,
    bounds: Any = None,
    missing: str = "raise",
    progress: bool | None = None,
    device: Any = None,
) -> Fits:
    """What `fit` gives for each row of `ys`, computed many at a time.

    `x` and `sigma` are shared, unless they have the shape of `ys`. A parameter's start is shared,
    unless it has a value for each row. A data set that cannot be fitted gets its own status and
    message and spoils no other; one warning counts them.

    >>> fits = fit_many(lambda x, a: a * x, [1, 2], [[2, 4], [3, 6]], {"a": 1})
    >>> fits.params["a"].round(6).tolist()
    [2.0, 3.0]
    """
    refuse_tracers("fit_many", [x, ys, start])
    if device is None and isinstance(ys, jax.Array) and ys.committed and not devices.is_sharded(ys):
        (device,) = ys.devices()
    options = Options(absolute_sigma, bounds, missing=missing, progress=progress, device=device)
    work = _Work(read_datasets(model, x, ys, start, sigma, options))
    try:
        with Progress(len(work.status), "fit", progress) as bar:
            slow = work.in_batches(np.arange(len(work.status)), FIRST_LIMIT, bar)
            work.in_batches(slow, SECOND_LIMIT, bar)
            for index in np.flatnonzero(~work.settled):
                work.alone(int(index))
                bar.update(work.finished)
    except KeyboardInterrupt:
        interrupt(work.result())
    fits = work.result()
    if (failed := np.flatnonzero(~fits.converged)).size:
        warn(
            f"{failed.size:,} of {len(fits):,} fits did not converge; see `status` and `message`. "
            f"The first is data set {failed[0]}: {fits.message[failed[0]]}"
        )
    return fits


class _Work:
    """The table of results as it fills. Plain fits are settled in batches, the rest by `fit`."""

    def __init__(self, datasets: Datasets) -> None:
        self.datasets, self.batcher = datasets, Batcher(datasets)
        count, size = datasets.starts.shape
        self.x = np.full((count, size), np.nan, datasets.starts.dtype)
        self.covariance = np.full((count, size, size), np.nan)
        self.facts = {name: np.full(count, 0 if name == "dof" else np.nan) for name in STATISTICS}
        self.steps, self.settled, self.finished = np.zeros(count, int), np.zeros(count, bool), 0
        self.status, self.message = np.empty((2, count), object)
        self.status[:], self.message[:] = Status.INTERRUPTED, "Not reached."

    def in_batches(self, rows: np.ndarray, limit: int, bar: Progress) -> np.ndarray:
        """Settle the plain fits among `rows`. Returns those that ran out of steps."""
        slow = [rows[:0]]
        for batch in self.batcher.run(rows, limit):
            kept, bound = batch.rows, on_bound(self.batcher.objective.bounds, batch.x)
            batch.covariance[bound[:, :, None] | bound[:, None, :]] = np.nan
            self.x[kept], self.covariance[kept] = batch.x, batch.covariance
            self.steps[kept] = batch.steps
            for name, values in batch.facts.items():
                self.facts[name][kept] = values
            self.status[kept], self.message[kept] = Status.CONVERGED, "Converged."
            self.message[kept[bound.any(1)]] = "Converged, with a parameter at a bound."
            self.settled[kept], self.finished = True, self.finished + len(kept)
            bar.update(self.finished)
            slow.append(batch.slow)
        return np.concatenate(slow)

    def alone(self, index: int) -> None:
        try:
            fit = self.datasets.single(index)
        except Exception as error:  # whatever befalls one fit must not lose the others
            kind = "" if isinstance(error, JaxgdError) else f"{type(error).__name__}: "
            self.status[index], self.message[index] = Status.NOT_FINITE, f"{kind}{error}"
        else:
            self.x[index] = self.datasets.model.shown.vector(fit.params, "params")
            self.covariance[index], self.steps[index] = fit.covariance, fit.steps
            self.status[index], self.message[index] = fit.status, fit.message
            for name, values in self.facts.items():
                values[index] = getattr(fit, name)
        self.settled[index], self.finished = True, self.finished + 1

    def result(self) -> Fits:
        shown, absolute = self.datasets.model.shown, self.datasets.options.absolute_sigma
        return Fits(
            params=shown.tree(self.x),
            stderr=shown.tree(np.sqrt(np.diagonal(self.covariance, axis1=1, axis2=2))),
            names=tuple(map(shown.name, range(shown.size))),
            covariance=self.covariance,
            converged=self.status == Status.CONVERGED,
            status=self.status,
            message=self.message,
            **self.facts,
            steps=self.steps,
            device=devices.describe(self.batcher.home),
            error_dof=math.inf if absolute else np.maximum(self.facts["dof"], 1),
            source=source_of(self.datasets, self.x),
        )
