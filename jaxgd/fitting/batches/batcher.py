"""Feeds the data sets of one bucket to the compiled fits of `batch`."""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.fitting.batches.batch import Job, Outcome, Rules, Shared, Stepped, on_each
from jaxgd.fitting.batches.buckets import Prepared
from jaxgd.fitting.options import Options
from jaxgd.runtime import devices
from jaxgd.runtime.cache import run_compiled
from jaxgd.runtime.run import Runner

CPU_GROUP, GPU_GROUP = 2**12, 2**22  # points that step together: a CPU's cache, or a whole GPU
CPU_GROUPS = 16  # to one compiled call, so that Python's share is small
SMALL_WORK = 10**7  # numbers in all the Jacobians; NumPy then ends before a compile would
FEEDERS = 4  # threads for an accelerator, so that copies to and from it overlap its work
# For `Objective.account`: a batch's code beside plain descent's, and one `fit` in turns of it.
BATCH_WEIGHT, FIT_EVALUATIONS = 5.0, 15
# Times that: a fit with a search of its own, and one that is traced anew for its length.
SEARCH_WEIGHT, RETRACE_WEIGHT = 30, 4


class Batcher:
    """Its `members` are positions in the bucket."""

    def __init__(self, bucket: Prepared, options: Options) -> None:
        self.bucket, self.options, self.fast = bucket, options, accelerate(bucket.objective)
        finds_scale = options.loss is not None and options.loss_scale is None
        is_exact = options.loss is not None or bucket.objective.loss is not None
        self.rules = Rules(bucket.weighing, options.loss, finds_scale, is_exact)
        self.sharding = devices.batch_sharding(bucket.objective.sharding)

    @property
    def _is_small(self) -> bool:
        objective = self.bucket.objective
        work = len(self.bucket.rows) * objective.work * objective.layout.size
        return work < SMALL_WORK and devices.is_one_cpu(self.sharding)

    def repays_batch(self, may_search: bool) -> bool:
        """If not, the data sets are so few that it is quicker to fit them one by one."""
        account = self.bucket.objective.account(on_each, BATCH_WEIGHT)
        weight = SEARCH_WEIGHT if may_search else RETRACE_WEIGHT if self.rules.weighing.drops else 1
        evaluations = len(self.bucket.rows) * FIT_EVALUATIONS * weight
        if account is None or devices.is_mesh(self.sharding) or not account.affordable(evaluations):
            return True
        account.charge(evaluations)
        return False

    def run(
        self, members: np.ndarray, starts: np.ndarray, xs: np.ndarray, limit: int, is_exact: bool
    ) -> Iterator[tuple[np.ndarray, Stepped, Outcome]]:
        """Take up to `limit` steps from `xs`. It and `starts` have a row for every data set."""
        if not members.size:
            return
        groups, size = self._shape()
        rules = self.rules._replace(is_exact=True) if is_exact else self.rules

        def call(members: np.ndarray) -> Any:
            count = len(members)
            is_run = count == size and members[-1] - members[0] < count
            taken = slice(members[0], members[-1] + 1) if is_run else np.resize(members, size)
            rows = self.bucket.rows[taken]
            scales = np.full(size, self.options.loss_scale or 1, xs.dtype)
            limits = np.int32(limit) * (np.arange(size) < count)
            jobs = Job(self.bucket.taken(taken), starts[rows], xs[rows], scales, limits)
            found = self._on_each(jobs, groups, rules)
            return members, *jax.tree.map(lambda array: array[:count], devices.to_host(found))

        calls = [members[first : first + size] for first in range(0, len(members), size)]
        yield call(calls[0])  # alone, so that it compiles once
        # XLA runs such small arrays on one core, so Python's threads bring in the others.
        threads = devices.cores() if devices.on_cpu(self.sharding) else FEEDERS
        is_alone = devices.batch_parts(self.sharding) > 1 or self._is_small
        pool = ThreadPoolExecutor(1 if is_alone else threads)
        try:
            yield from pool.map(call, calls[1:])
        finally:
            pool.shutdown(cancel_futures=True)

    def _shape(self) -> tuple[int, int]:
        """A device's groups and all the fits in a call: few shapes, since each is compiled."""
        on_cpu, parts = devices.on_cpu(self.sharding), devices.batch_parts(self.sharding)
        count = 2 ** math.ceil(math.log2(len(self.bucket.rows) / parts + 1))
        points = self.bucket.objective.points
        group = min(max((CPU_GROUP if on_cpu else GPU_GROUP) // points, 1), count)
        groups = min(CPU_GROUPS if on_cpu else 1, math.ceil(count / group))
        return groups, parts * groups * group

    def _on_each(self, jobs: Job, groups: int, rules: Rules) -> tuple[Stepped, Outcome]:
        shared = Shared(self.fast, self.bucket.sigma, self.bucket.shared)
        settings: dict[str, Any] = {"groups": groups, "rules": rules, "over": self.sharding}
        how: dict[str, Any] = {"sharding": self.sharding, "options": self.fast.evaluator.options}
        compiled = functools.partial(run_compiled, on_each, shared, **how, **settings)
        if not self._is_small:
            return compiled(jobs)
        plain = shared._replace(objective=self.bucket.objective)
        return Runner(on_each, plain, (jobs,), settings, compiled, self.sharding)(jobs)
