"""Feeds data sets to the compiled fits of `batch`."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.fitting.batch import Job, Outcome, Rules, fit_groups
from jaxgd.fitting.datasets import Datasets, Rows
from jaxgd.fitting.missing import should_drop, with_missing, zero_weight_drops
from jaxgd.fitting.model import Model
from jaxgd.fitting.observations import Observations, refuse_too_few, trace_residuals
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.problem import problem_from
from jaxgd.program.tracing import Trace
from jaxgd.runtime import devices
from jaxgd.runtime.cache import run_compiled

CPU_GROUP, GPU_GROUP = 2**12, 2**22  # points that step together: a CPU's cache, or a whole GPU
CPU_GROUPS = 16  # to one compiled call, so that Python's share is small
FEEDERS = 4  # threads for an accelerator, so that copies to and from it overlap its work


class Batcher:
    def __init__(self, datasets: Datasets) -> None:
        self.datasets, options, model = datasets, datasets.options, datasets.model
        first = datasets.row(0)
        weighed = replace(first, sigma=np.ones_like(first.y))
        drop = should_drop(options.missing) and zero_weight_drops(model, weighed)
        self.rules = Rules(options.absolute_sigma, drop)
        self.sigma = np.ones(()) if drop and first.sigma is None else first.sigma
        self.first = first if self.sigma is None else weighed
        _, trace = trace_residuals(model, self.first)
        bad, whole_x = with_missing(self.first, model, trace), jax.tree.leaves(datasets.x)
        shared_x_has_gaps = any(array is leaf for array in bad.values() for leaf in whole_x)
        if not trace.arguments.arrays and not datasets.own_x:
            trace = _with_x_built_in(model, self.first, trace)
        self.can_batch = bool(trace.arguments.arrays) and not shared_x_has_gaps

        is_shared = not datasets.starts.strides[0]  # if so, a bad start is a fault of the call
        start = datasets.starts[0] if is_shared and len(datasets.ys) > 1 else None
        given = trace, model.layout, start, options.bounds, options.device
        self.objective = problem_from(*given, "model", LeastSquares).objective
        self.objective = accelerate(self.objective, is_template=True)
        refuse_too_few(first.y.size, self.objective)
        self.sharding = devices.batch_sharding(self.objective.sharding)

    def run(self, rows: np.ndarray, limit: int) -> Iterator[tuple[Rows, Outcome]]:
        """Take up to `limit` steps on each of `rows`, which are in order."""
        if not self.can_batch or not rows.size:
            return
        groups, size = self._shape()
        calls = [rows[first : first + size] for first in range(0, len(rows), size)]
        yield self._call(calls[0], groups, size, limit)  # alone, so that it compiles once
        # XLA runs such small arrays on one core, so Python's threads bring in the others.
        threads = devices.cores() if devices.on_cpu(self.sharding) else FEEDERS
        pool = ThreadPoolExecutor(threads if devices.batch_parts(self.sharding) == 1 else 1)
        try:
            yield from pool.map(lambda rows: self._call(rows, groups, size, limit), calls[1:])
        finally:
            pool.shutdown(cancel_futures=True)

    def _shape(self) -> tuple[int, int]:
        """A device's groups and all the fits in a call: few shapes, since each is compiled."""
        on_cpu, parts = devices.on_cpu(self.sharding), devices.batch_parts(self.sharding)
        count = 2 ** math.ceil(math.log2(len(self.datasets.ys) / parts + 1))
        group = min(max((CPU_GROUP if on_cpu else GPU_GROUP) // self.first.y.size, 1), count)
        groups = min(CPU_GROUPS if on_cpu else 1, math.ceil(count / group))
        return groups, parts * groups * group

    def _call(self, rows: np.ndarray, groups: int, size: int, limit: int) -> tuple[Rows, Outcome]:
        datasets, count = self.datasets, len(rows)
        kept = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < count else rows
        taken = kept if count == size else np.resize(rows, size)
        jobs = Job(
            datasets.ys[taken],
            datasets.sigma[taken] if datasets.sigma is not None and datasets.own_sigma else None,
            datasets.own_inputs(self.objective.function, 1 + (self.sigma is not None), taken),
            datasets.starts[taken],
            np.int32(limit) * (np.arange(size) < count),
        )
        settings: dict[str, Any] = {"groups": groups, "rules": self.rules, "over": self.sharding}
        settings["options"] = self.objective.evaluator.options
        found = run_compiled(
            fit_groups, self.objective, self.sigma, jobs, sharding=self.sharding, **settings
        )
        return kept, jax.tree.map(lambda array: array[:count], devices.to_host(found))


def _with_x_built_in(model: Model, data: Observations, trace: Trace) -> Trace:
    """For a model that runs NumPy on x: a shared x can be a constant while y stays an input."""
    x = trace.arguments.build(())[-1]
    closed = replace(model, function=lambda _, *args, **named: model.function(x, *args, **named))
    return trace_residuals(closed, replace(data, x=None))[1]
