"""Feeds data sets to the compiled fits of `batch`, and keeps those that `fit` would agree with."""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.fitting.batch import Outcome, fit_groups
from jaxgd.fitting.datasets import Datasets
from jaxgd.fitting.missing import should_drop, with_missing, zero_weight_drops
from jaxgd.fitting.model import Model
from jaxgd.fitting.observations import Observations, refuse_too_few, trace_residuals
from jaxgd.fitting.statistics import goodness
from jaxgd.problem import devices
from jaxgd.problem.cache import run_compiled
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.problem import problem_from
from jaxgd.problem.tracing import Trace

CPU_GROUP, GPU_GROUP = 2**12, 2**22  # points that step together: a CPU's cache, or a whole GPU
CPU_GROUPS = 16  # to one compiled call, so that Python's share is small


class Batch(NamedTuple):
    """The fits of `rows` are settled. Those of `slow` ran out of steps."""

    rows: np.ndarray
    x: np.ndarray
    covariance: np.ndarray
    steps: np.ndarray
    facts: dict[str, np.ndarray]
    slow: np.ndarray


class Inputs(NamedTuple):
    """Each has a row for each fit. `arrays` are by position in the traced data."""

    arrays: dict[int, np.ndarray]
    points: np.ndarray
    log_sigmas: np.ndarray


class Batcher:
    def __init__(self, datasets: Datasets) -> None:
        self.datasets, options, model = datasets, datasets.options, datasets.model
        self.drop = should_drop(options.missing)
        self.weighted = self.drop or datasets.sigma is not None
        first = datasets.row(0)
        self.first = replace(first, sigma=np.ones_like(first.y) if self.weighted else None)
        _, trace = trace_residuals(model, self.first)
        bad, whole_x = with_missing(self.first, model, trace), jax.tree.leaves(datasets.x)
        shared_x_has_gaps = any(array is leaf for array in bad.values() for leaf in whole_x)
        if not trace.arguments.arrays and not datasets.own_x:
            trace = _with_x_built_in(model, self.first, trace)
        self.can_batch = bool(trace.arguments.arrays) and not shared_x_has_gaps

        is_shared = not datasets.starts.strides[0]  # if so, a bad start is a fault of the call
        start = datasets.starts[0] if is_shared and len(datasets.ys) > 1 else None
        self.objective = problem_from(
            trace, model.layout, start, options.bounds, options.device, "model", LeastSquares
        ).objective
        refuse_too_few(first.y.size, self.objective)
        self.home = devices.batch_home(self.objective.home)

    def run(self, rows: np.ndarray, limit: int) -> Iterator[Batch]:
        """Take up to `limit` steps on each of `rows`."""
        if not self.can_batch or not rows.size:
            return
        shape = self._shape()
        step = math.prod(shape)
        calls = [rows[first : first + step] for first in range(0, len(rows), step)]
        yield self._call(calls[0], shape, limit)  # alone, so that it compiles once
        # XLA runs such small arrays on one core, so Python's threads bring in the others.
        is_one_cpu = devices.on_cpu(self.home) and devices.batch_parts(self.home) == 1
        pool = ThreadPoolExecutor(devices.cores() if is_one_cpu else 1)
        try:
            yield from pool.map(lambda rows: self._call(rows, shape, limit), calls[1:])
        finally:
            pool.shutdown(cancel_futures=True)

    def _shape(self) -> tuple[int, int]:
        """The groups in a call and the fits in a group: few shapes, since each is compiled."""
        on_cpu, parts = devices.on_cpu(self.home), devices.batch_parts(self.home)
        count = 2 ** math.ceil(math.log2(len(self.datasets.ys) / parts + 1))
        group = min(max((CPU_GROUP if on_cpu else GPU_GROUP) // self.first.y.size, 1), count)
        return parts * min(CPU_GROUPS if on_cpu else 1, math.ceil(count / group)), group

    def _call(self, rows: np.ndarray, shape: tuple[int, int], limit: int) -> Batch:
        padded = np.resize(rows, math.prod(shape))
        inputs, starts = self._inputs(padded), self.datasets.starts[padded]
        wanted = self._is_clean(inputs, starts) & (np.arange(padded.size) < rows.size)
        batch = inputs.arrays, self.objective.clip(starts), np.int32(limit) * wanted
        batch = jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), batch)
        found = run_compiled(
            fit_groups,
            self.objective,
            *batch,
            home=self.home,
            weighted=self.weighted,
            over=self.home,
        )
        out = Outcome(*(np.asarray(a).reshape(-1, *a.shape[2:]) for a in found))
        return self._settled(padded, wanted, inputs, out)

    def _settled(self, rows: np.ndarray, wanted: np.ndarray, inputs: Inputs, out: Outcome) -> Batch:
        rank = (np.diagonal(out.inverse, axis1=1, axis2=2) > 0).sum(1)
        plain = wanted & out.plain & (inputs.points > rank)
        absolute = self.datasets.options.absolute_sigma
        facts = goodness(
            out.chi_square, out.total, inputs.points, rank, inputs.log_sigmas, absolute
        )
        facts = {name: values[plain] for name, values in facts.items()}
        variance = 1 if absolute else facts["reduced_chi_square"][:, None, None]
        covariance, slow = out.inverse[plain] * variance, rows[wanted & ~plain & ~out.done]
        return Batch(rows[plain], out.x[plain], covariance, out.steps[plain], facts, slow)

    def _inputs(self, rows: np.ndarray) -> Inputs:
        data, axes = self.datasets.row(rows), tuple(range(1, self.datasets.ys.ndim))
        xs = self.datasets.own_inputs(self.objective.function, 1 + self.weighted, rows)
        if not self.weighted:
            points = np.full(len(rows), self.first.y.size)
            return Inputs({0: data.y, **xs}, points, np.zeros(len(rows)))
        sigma = np.broadcast_to(1 if data.sigma is None else data.sigma, data.y.shape)
        present = np.ones(data.y.shape, bool)
        if self.drop:  # a sigma that is not positive stays, to be refused
            present = (np.isfinite(data.y) & np.isfinite(sigma)) | (sigma <= 0)
        with np.errstate(all="ignore"):
            weight = np.where(present, 1 / sigma, 0).astype(data.y.dtype)
            log_sigmas = np.where(present, np.log(sigma), 0).sum(axes, float)
        arrays = {0: np.where(present, data.y, 0), 1: weight, **xs}
        return Inputs(arrays, present.sum(axes), log_sigmas)

    def _is_clean(self, inputs: Inputs, starts: np.ndarray) -> np.ndarray:
        """Which data sets hold nothing that `fit` would refuse, or would treat otherwise."""
        clean = np.isfinite(inputs.log_sigmas)
        for array in (starts, *inputs.arrays.values()):
            clean &= np.isfinite(array).reshape(len(array), -1).all(1)
        if (box := self.objective.bounds) is not None:
            clean &= ((box.clip(starts) == starts) | (box.low == box.high)).all(1)
        is_whole = inputs.points == self.first.y.size
        return clean if is_whole.all() or self._zero_weight_drops else clean & is_whole

    @functools.cached_property
    def _zero_weight_drops(self) -> bool:
        return zero_weight_drops(self.datasets.model, self.first)


def _with_x_built_in(model: Model, data: Observations, trace: Trace) -> Trace:
    """For a model that runs NumPy on x: a shared x can be a constant while y stays an input."""
    x = trace.arguments.build(())[-1]
    closed = replace(model, function=lambda _, *args, **named: model.function(x, *args, **named))
    return trace_residuals(closed, replace(data, x=None))[1]
