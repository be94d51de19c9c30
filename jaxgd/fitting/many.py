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
from jaxgd.problem.problem import refuse_tracers
from jaxgd.results import Fits, Status
from jaxgd.runtime import devices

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
    own = [array for array in (ys, x, sigma) if isinstance(array, jax.Array)]
    if (
        device is None
        and (sharding := devices.sharding_of(own)) is not None
        and not devices.is_mesh(sharding)
    ):
        (device,) = devices.devices_of(sharding)
    options = Options(absolute_sigma, bounds, missing=missing, progress=progress, device=device)
    work = _Work(read_datasets(model, x, ys, start, sigma, options))
    try:
        with Progress(len(work.settled), "fit", progress) as bar:
            slow = work.in_batches(np.arange(len(work.settled)), FIRST_LIMIT, bar)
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
        self.numbers = {
            "params": np.empty((count, size), datasets.starts.dtype),
            "stderr": np.empty((count, size)),
            "covariance": np.empty((count, size, size)),
            "steps": np.empty(count, int),
            **{name: np.empty(count, int if name == "dof" else float) for name in STATISTICS},
        }
        self.settled, self.at_bound = np.zeros((2, count), bool)
        self.endings: dict[int, tuple[Status, str]] = {}  # of the fits that were done alone
        self.finished = 0

    def in_batches(self, rows: np.ndarray, limit: int, bar: Progress) -> np.ndarray:
        """Settle the plain fits among `rows`. Returns those that ran out of steps."""
        slow = np.zeros_like(self.settled)
        for part, outcome in self.batcher.run(rows, limit):
            for name, values in outcome.numbers.items():
                self.numbers[name][part] = values
            slow[part], self.at_bound[part] = outcome.slow, outcome.at_bound
            self.settled[part] = outcome.settled
            self.finished += int(outcome.settled.sum())
            bar.update(self.finished)
        return np.flatnonzero(slow)

    def alone(self, index: int) -> None:
        try:
            fit = self.datasets.single(index)
        except Exception as error:  # whatever befalls one fit must not lose the others
            kind = "" if isinstance(error, JaxgdError) else f"{type(error).__name__}: "
            self.endings[index] = Status.NOT_FINITE, f"{kind}{error}"
        else:
            for name, values in self.numbers.items():
                value = getattr(fit, name)
                is_tree = name in ("params", "stderr")
                values[index] = self.datasets.model.shown.vector(value, name) if is_tree else value
            self.endings[index], self.settled[index] = (fit.status, fit.message), True
        self.finished += 1

    def result(self) -> Fits:
        shown, absolute = self.datasets.model.shown, self.datasets.options.absolute_sigma
        blank, converged = np.flatnonzero(~self.settled), self.settled.copy()
        for values in self.numbers.values():
            values[blank] = np.nan if values.dtype.kind == "f" else 0
        status, message = np.empty((2, len(converged)), object)
        status[:], message[:] = Status.CONVERGED, "Converged."
        message[self.at_bound] = "Converged, with a parameter at a bound."
        status[blank], message[blank] = Status.INTERRUPTED, "Not reached."
        for index, (ending, reason) in self.endings.items():
            status[index], message[index] = ending, reason
            converged[index] = ending == Status.CONVERGED
        trees = {name: shown.tree(self.numbers[name]) for name in ("params", "stderr")}
        return Fits(
            **self.numbers | trees,
            names=tuple(map(shown.name, range(shown.size))),
            converged=converged,
            status=status,
            message=message,
            device=devices.describe(self.batcher.sharding),
            error_dof=math.inf if absolute else np.maximum(self.numbers["dof"], 1),
            source=source_of(self.datasets, self.numbers["params"]),
        )
