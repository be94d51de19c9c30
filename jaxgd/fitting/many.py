"""`fit_many`: one model on many data sets."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.descent.progress import Progress
from jaxgd.descent.request import interrupt, warn
from jaxgd.errors import InputError, JaxgdError
from jaxgd.fitting.batch import Outcome, fit_groups
from jaxgd.fitting.datasets import Datasets, read_datasets
from jaxgd.fitting.fit import Options
from jaxgd.fitting.observations import Observations, should_drop, trace_residuals
from jaxgd.fitting.solve import STEP_LIMIT
from jaxgd.fitting.statistics import goodness
from jaxgd.problem import devices
from jaxgd.problem.cache import run_compiled
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.problem import problem_from, refuse_tracers
from jaxgd.results import Fits, Status, trees

FIRST_LIMIT = 25  # steps; the few fits that need more are gathered, so they hold up only each other
CPU_GROUP, GPU_GROUP = 2**12, 2**22  # points in all the fits that step together
CPU_GROUPS = 16  # to one compiled call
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
            work.in_batches(slow, STEP_LIMIT, bar)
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
        self.datasets, options, model = datasets, datasets.options, datasets.model
        count, size = datasets.starts.shape
        self.drop = should_drop(options.missing)
        self.weighted = self.drop or datasets.sigma is not None

        first = datasets.row(0)
        sigma = np.ones_like(first.y) if self.weighted else None
        _, trace = trace_residuals(model, Observations(first.x, first.y, sigma))
        if not trace.arguments.arrays and not any(
            map(datasets.is_own, jax.tree.leaves(datasets.x))
        ):
            # The model runs NumPy on x. A shared x can be built in while y stays an input.
            x, function = trace.arguments.build(())[-1], model.function
            closed = replace(model, function=lambda _, *a, **k: function(x, *a, **k))
            _, trace = trace_residuals(closed, Observations(None, first.y, sigma))
        self.can_batch = bool(trace.arguments.arrays)
        self.objective = problem_from(
            trace, model.layout, None, options.bounds, options.device, "model", LeastSquares
        ).objective
        self.box = self.objective.bounds
        self.home = devices.batch_home(self.objective.home)
        self.starts = datasets.starts
        if self.box is not None:
            self.starts = self.box.admit(datasets.starts, model.shown)
        free = size if self.box is None else int((self.box.low < self.box.high).sum())
        if first.y.size < free:
            raise InputError(f"{first.y.size} points cannot determine {free} parameters.")

        self.x = np.full((count, size), np.nan, model.layout.dtype)
        self.covariance = np.full((count, size, size), np.nan)
        self.facts = {name: np.full(count, 0 if name == "dof" else np.nan) for name in STATISTICS}
        self.steps, self.settled, self.finished = np.zeros(count, int), np.zeros(count, bool), 0
        self.status, self.message = np.empty((2, count), object)
        self.status[:], self.message[:] = Status.INTERRUPTED, "Not reached."

    def in_batches(self, indices: np.ndarray, limit: int, bar: Progress) -> np.ndarray:
        """Settle the plain fits among `indices`. Returns those that ran out of steps."""
        if not self.can_batch or not indices.size:
            return indices[:0]
        on_cpu, parts = devices.on_cpu(self.home), devices.batch_parts(self.home)
        count = 2 ** math.ceil(math.log2(len(self.status) / parts + 1))
        group = min(max((CPU_GROUP if on_cpu else GPU_GROUP) // self.datasets.ys[0].size, 1), count)
        shape = parts * min(CPU_GROUPS if on_cpu else 1, -(-count // group)), group
        step = math.prod(shape)
        calls = [indices[first : first + step] for first in range(0, len(indices), step)]
        slow = [self._call(calls[0], shape, limit)]  # alone, so that it compiles once
        # XLA runs such small arrays on one core, so Python's threads bring in the others.
        pool = ThreadPoolExecutor(devices.cores() if on_cpu and parts == 1 else 1)
        try:
            for unfinished in pool.map(lambda rows: self._call(rows, shape, limit), calls[1:]):
                slow.append(unfinished)
                bar.update(self.finished)
        finally:
            pool.shutdown(cancel_futures=True)
        return np.concatenate(slow)

    def _call(self, rows: np.ndarray, shape: tuple[int, int], limit: int) -> np.ndarray:
        padded = np.resize(rows, math.prod(shape))
        own, points, log_sigmas = self._arrays(padded)
        limits = np.where(np.arange(padded.size) < rows.size, limit, 0).astype(np.int32)
        batch = jax.tree.map(
            lambda a: a.reshape(*shape, *a.shape[1:]), (own, self.starts[padded], limits)
        )
        found = run_compiled(
            fit_groups,
            self.objective,
            *batch,
            home=self.home,
            weighted=self.weighted,
            over=self.home,
        )
        out = Outcome(*(np.asarray(a).reshape(-1, *a.shape[2:])[: rows.size] for a in found))
        rank = (np.diagonal(out.inverse, axis1=1, axis2=2) > 0).sum(1)
        points, log_sigmas = (
            np.broadcast_to(a, padded.shape)[: rows.size] for a in (points, log_sigmas)
        )
        plain = out.plain & (points > rank) & np.isfinite(log_sigmas)
        absolute = self.datasets.options.absolute_sigma
        facts = goodness(2 * out.cost, out.total, points, rank, log_sigmas, absolute)

        kept, x = rows[plain], out.x[plain]
        covariance = out.inverse[plain] * (
            1 if absolute else facts["reduced_chi_square"][plain, None, None]
        )
        self.message[kept] = "Converged."
        if self.box is not None:
            bound = ((x <= self.box.low) | (x >= self.box.high)) & (self.box.low < self.box.high)
            covariance[bound[:, :, None] | bound[:, None, :]] = np.nan
            self.message[kept[bound.any(1)]] = "Converged, with a parameter at a bound."
        self.x[kept], self.covariance[kept], self.steps[kept] = x, covariance, out.steps[plain]
        for name, values in facts.items():
            self.facts[name][kept] = values[plain]
        self.status[kept], self.settled[kept] = Status.CONVERGED, True
        self.finished += len(kept)
        return rows[~plain & ~out.done]

    def _arrays(self, rows: np.ndarray) -> tuple[dict[int, np.ndarray], Any, Any]:
        """Each fit's own arrays by position in the traced data, its points, and its log sigmas."""
        data, axes = self.datasets.row(rows), tuple(range(1, self.datasets.ys.ndim))
        pairs = zip(trees.flatten(self.datasets.x)[1], trees.flatten(data.x)[1])
        xs = {
            1 + self.weighted + i: a
            for i, (whole, a) in enumerate(pairs)
            if self.datasets.is_own(whole)
        }
        xs = {i: a.astype(self.objective.function.data[i].dtype) for i, a in xs.items()}
        if not self.weighted:
            return {0: data.y, **xs}, data.y[0].size, 0.0
        sigma = np.broadcast_to(1 if data.sigma is None else data.sigma, data.y.shape)
        present = np.isfinite(data.y + sigma) if self.drop else np.ones(data.y.shape, bool)
        with np.errstate(all="ignore"):
            weight = np.where(present, 1 / sigma, 0).astype(data.y.dtype)
            log_sigmas = np.where(present, np.log(sigma), 0).sum(axes)
        return {0: np.where(present, data.y, 0), 1: weight, **xs}, present.sum(axes), log_sigmas

    def alone(self, index: int) -> None:
        try:
            fit = self.datasets.single(index)
        except JaxgdError as error:
            self.status[index], self.message[index] = Status.NOT_FINITE, str(error)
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
            device=devices.describe(self.home),
            error_dof=math.inf if absolute else np.maximum(self.facts["dof"], 1),
            source=self.datasets,
        )
