"""The results of `fit_many` as they fill. Plain fits are settled in batches, the rest by `fit`."""

from dataclasses import replace

import numpy as np

from jaxgd.descent.progress import Progress
from jaxgd.errors import JaxgdError
from jaxgd.fitting.batches.batcher import Batcher
from jaxgd.fitting.batches.datasets import Datasets
from jaxgd.fitting.batches.source import Source, checksums_of, fit_one
from jaxgd.fitting.grouped.long_table import LongTable
from jaxgd.fitting.model import KeptModel, Model
from jaxgd.fitting.options import Options
from jaxgd.fitting.residuals import refuse_too_few
from jaxgd.fitting.starts.evidence import (
    Standing,
    chance_of_fall,
    has_structure,
    is_better,
    is_suspect,
    order_of,
)
from jaxgd.fitting.starts.guessed import CHOSEN, KEPT
from jaxgd.fitting.starts.search import Search, affordable, drawn_entries, feasible
from jaxgd.problem.bounds import read_bounds
from jaxgd.program.frozen import snapshot
from jaxgd.results import Fits, Status
from jaxgd.results.fit import STATISTICS
from jaxgd.runtime import devices

# Steps. The few fits that need more are gathered, so that they hold up only each other.
FIRST_LIMIT, SECOND_LIMIT, LAST_LIMIT = 25, 75, 1000
AT_ONCE = 2**22  # residuals that are held to be looked at
FEW_CURVED = 8  # data sets, which take less time one by one than tracing the Hessian would
FEW_BLANK = 2  # data sets without a signal, which may each have the time that a whole `fit` takes
NO_SIGNAL = 1e-4  # a fit whose gain over a constant is likelier than this by chance shows none
UNSEARCHED = (
    " The residuals still hold a signal, and the search for starts had no time left for this data "
    "set. Give a start, or fit fewer at once."
)
BLANK = (
    "The data show no signal beyond noise, and the fit found no minimum that they determine. "
    "Index this data set for a full account."
)


class Workload:
    def __init__(
        self, model: Model, starts: np.ndarray, datasets: Datasets | LongTable, options: Options
    ) -> None:
        self.model, self.datasets, self.options = model, datasets, options
        count, size = starts.shape
        box, groups = read_bounds(options.bounds, model.layout), datasets.groups
        first = datasets.row(0 if groups is None else int(groups.sizes.argmax()))
        refuse_too_few(first.y.size * (1 + (first.y.dtype.kind == "c")), size, box)
        if box is not None and count > 1 and not starts.strides[0]:  # it is a fault of the call
            box.admit(starts[0], model.layout)
        self.starts = starts.copy() if model.guessed else starts
        self.kept = KeptModel(model, first.x, model.trace(first.x))
        self.batchers = [
            Batcher(b.prepared(model, options), options) for b in datasets.buckets(model)
        ]
        is_shared = isinstance(datasets, Datasets) and not datasets.own_x
        self.order = order_of(first.x, first.y.size) if is_shared else None
        self.numbers = {
            "params": starts.copy(),
            "stderr": np.full((count, size), np.nan),
            "released": np.full((count, size), np.nan),
            "covariance": np.full((count, size, size), np.nan),
            **{name: np.full(count, np.nan) for name in (*STATISTICS, "shift", "terms")},
            **{name: np.zeros(count, int) for name in ("steps", "dof")},
        }
        self.settled, self.clean, self.stopped, self.ended, self.is_batched = np.zeros(
            (5, count), bool
        )
        self.is_exact = False  # until JᵀJ has left more than a few fits in doubt
        self.remarks: dict[int, str] = {}  # on a search
        self.status, self.message = np.empty((2, count), object)
        self.status[:], self.message[:] = Status.INTERRUPTED, "Not reached."

    def run(self, bar: Progress) -> None:
        for batcher in self.batchers:
            if batcher.repays_batch(self._may_search(batcher)):
                self._in_batches(batcher, bar)
                self.is_batched[batcher.bucket.rows] = True
        for finished, row in enumerate(np.flatnonzero(~self.ended), int(self.ended.sum()) + 1):
            self._alone(int(row))
            bar.update(finished)

    def _may_search(self, batcher: Batcher) -> bool:
        return bool(drawn_entries(batcher.bucket.objective, self.model.guessed))

    def _in_batches(self, batcher: Batcher, bar: Progress) -> None:
        rows = batcher.bucket.rows
        members = np.arange(len(rows))
        if self.options.missing != "drop" and isinstance(self.datasets, LongTable):
            members = members[~self.datasets.has_gaps()[rows]]
        self._step(batcher, self._step(batcher, members, FIRST_LIMIT, bar), SECOND_LIMIT, bar)
        curved = np.flatnonzero((self.clean & self.stopped & ~self.settled)[rows])
        if len(curved) > FEW_CURVED and not batcher.rules.is_exact:
            self.is_exact = True
            self._step(batcher, curved, SECOND_LIMIT, bar)
        if self._may_search(batcher):
            self._search(batcher, members, bar)
        self._end_blanks(batcher, np.flatnonzero((self.clean & ~self.settled)[rows]))
        slow = np.flatnonzero((self.clean & ~self.ended & ~self.stopped)[rows])
        self._step(batcher, slow, LAST_LIMIT, bar)

    def _step(self, batcher: Batcher, members: np.ndarray, limit: int, bar: Progress) -> np.ndarray:
        """Settle the plain fits among `members`. Returns those that ran out of steps."""
        numbers = self.numbers
        self.ended[batcher.bucket.rows[members]] = False
        finished = int(self.ended.sum())
        for part, stepped, outcome in batcher.run(
            members, self.starts, numbers["params"], limit, self.is_exact
        ):
            rows = batcher.bucket.rows[part]
            for name, values in outcome.numbers.items():
                numbers[name][rows] = values
            numbers["params"][rows] = stepped.x
            numbers["steps"][rows] += stepped.steps
            self.clean[rows], self.stopped[rows] = outcome.clean, stepped.done
            self.settled[rows] = self.ended[rows] = outcome.settled
            finished += int(outcome.settled.sum())
            bar.update(finished)
        return members[(self.clean & ~self.settled & ~self.stopped)[batcher.bucket.rows[members]]]

    def _residuals(self, batcher: Batcher, members: np.ndarray) -> tuple[np.ndarray, ...]:
        """In the order of x; with each data set's number of points, and its total chi-square."""
        stack, weighed, totals = batcher.bucket.stack(members)
        xs = self.numbers["params"][batcher.bucket.rows[members]]
        residuals = stack.map(type(stack.objective).residuals, xs, np.arange(len(xs)))
        if self.order is not None and len(self.order) == residuals.shape[1]:
            residuals = residuals[:, self.order]
        return batcher.bucket.in_order(residuals, members), weighed.points, totals

    def _end_blanks(self, batcher: Batcher, doubtful: np.ndarray) -> None:
        """Data sets that are only noise would take most of the time, for nothing."""
        if len(doubtful) <= FEW_BLANK:
            return
        residuals, points, totals = self._residuals(batcher, doubtful)
        rows, size = batcher.bucket.rows[doubtful], self.starts.shape[1]
        chance = chance_of_fall(totals, self.numbers["chi_square"][rows], size, points - size)
        blank = rows[(chance > NO_SIGNAL) & ~has_structure(residuals, points, caution=1.5)]
        if len(blank) > FEW_BLANK:
            self.ended[blank], self.message[blank] = True, BLANK
            self.status[blank] = Status.STALLED
            self.status[blank[~self.stopped[blank]]] = Status.STEP_LIMIT

    def _search(self, batcher: Batcher, members: np.ndarray, bar: Progress) -> None:
        """For other starts, where the plain one ended badly or left a signal in the residuals."""
        bucket, numbers, size = batcher.bucket, self.numbers, self.starts.shape[1]
        ranks = np.zeros(len(members))
        for part in np.array_split(
            np.arange(len(members)), 1 + len(members) * bucket.objective.points // AT_ONCE
        ):
            residuals, points, totals = self._residuals(batcher, members[part])
            rows = bucket.rows[members[part]]
            is_poor = is_suspect(
                residuals, numbers["chi_square"][rows], totals, points, size, bucket.objective.eps
            )
            is_wanted = (is_poor | ~self.settled[rows]) & (totals > 0) & (points > size)
            ranks[part] = is_wanted * (
                1 + ~self.settled[rows] + 2 * has_structure(residuals, points, 1.5)
            )
        most = min(affordable(bucket.objective, self.model.guessed), np.count_nonzero(ranks))
        order = np.argsort(-ranks, kind="stable")
        unsearched = order[most:][ranks[order[most:]] > 2]
        self.remarks |= dict.fromkeys(bucket.rows[members[unsearched]].tolist(), UNSEARCHED)
        if not (members := np.sort(members[order[:most]])).size:
            return
        rows, (stack, weighed, totals) = bucket.rows[members], bucket.stack(members)
        found = Search(stack, self.starts[rows], self.model.guessed, totals).run()
        state = [self.starts, self.settled, self.clean, self.stopped, self.ended, *numbers.values()]
        saved = [array[rows] for array in state]
        old = Standing(numbers["chi_square"][rows], self.settled[rows])
        self.starts[rows] = numbers["params"][rows] = feasible(stack, found.x)
        self._step(batcher, members, SECOND_LIMIT, bar)
        new = Standing(numbers["chi_square"][rows], self.settled[rows])
        is_taken = is_better(new, old, totals, weighed.points, size, found)
        for array, values in zip(state, saved):
            array[rows[~is_taken]] = values[~is_taken]
        for row, remark in zip(rows.tolist(), np.where(is_taken, CHOSEN, KEPT)):
            self.remarks[row] = remark.format(found.tried)

    def _alone(self, row: int) -> None:
        numbers = self.numbers
        model = replace(self.model, guessed=()) if self.is_batched[row] else self.model
        try:
            fit = fit_one(model, self.datasets, row, self.starts[row], self.options)
        except Exception as error:  # whatever befalls one fit must not lose the others
            kind = "" if isinstance(error, JaxgdError) else f"{type(error).__name__}: "
            self.status[row], self.message[row] = Status.NOT_FINITE, f"{kind}{error}"
            for values in numbers.values():
                values[row] = np.nan if values.dtype.kind == "f" else 0
        else:
            spread = fit.spread
            if model.guessed and fit.converged:
                self.starts[row] = spread.x
            found = {
                "params": spread.x,
                "stderr": spread.stderr(),
                "released": spread.released * spread.scatter,
            }
            found["shift"], found["terms"] = fit.model.law or (0, fit.dof)
            for name, values in numbers.items():
                values[row] = found[name] if name in found else getattr(fit, name)
            self.status[row], self.message[row] = fit.status, fit.message
        self.ended[row] = True

    def result(self) -> Fits:
        shown, numbers, options = self.model.shown, self.numbers, self.options
        status, message, converged = self.status.copy(), self.message.copy(), self.settled.copy()
        status[self.settled], message[self.settled] = Status.CONVERGED, "Converged."
        if (box := read_bounds(options.bounds, shown)) is not None:
            is_held = (box.touched(numbers["params"]) & (box.low < box.high)).any(1)
            message[self.settled & is_held] = "Converged, with a parameter at a bound."
        converged[~self.settled] = status[~self.settled] == Status.CONVERGED
        for name in ("stderr", "released", "covariance"):
            numbers[name][~self.ended | (message == BLANK)] = np.nan
        for row, remark in self.remarks.items():
            message[row] += remark
        kept = {
            name: numbers[name].copy()
            for name in ("params", "stderr", "released", "dof", "shift", "terms")
        }
        options = replace(options, bounds=snapshot(options.bounds))
        given = self.kept, shown, self.datasets, options, self.starts, kept
        source = Source(*given, np.arange(len(converged)), checksums_of(self.datasets))
        sharding = self.batchers[0].sharding if self.batchers else None
        return Fits(
            **{name: shown.tree(numbers[name]) for name in ("params", "stderr")},
            **{name: numbers[name] for name in ("covariance", "steps", *STATISTICS)},
            names=tuple(map(shown.name, range(shown.size))),
            labels=None if self.datasets.groups is None else source.labels,
            converged=converged,
            status=status,
            message=message,
            device=devices.describe(sharding),
            source=source,
        )
