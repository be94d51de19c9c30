"""One fit to all the groups of a long table, which share some of their parameters."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.descent.progress import Progress
from jaxgd.errors import NotFiniteError
from jaxgd.fitting import robust
from jaxgd.fitting.batches.workload import Workload
from jaxgd.fitting.fitted import Fitted
from jaxgd.fitting.goodness import Moments, deviance_law, deviance_moments
from jaxgd.fitting.grouped.groups import Groups
from jaxgd.fitting.grouped.joint import Joint, joint_of, read_shared, shown_layout
from jaxgd.fitting.grouped.long_table import LongTable
from jaxgd.fitting.grouped.solve import Solved, apart, held_at, solve_joint, together
from jaxgd.fitting.intervals.profile import Landscape
from jaxgd.fitting.intervals.spread import Spread, on_bound
from jaxgd.fitting.lockstep import Points
from jaxgd.fitting.model import KeptModel, Model
from jaxgd.fitting.noise import InBoth, Poisson
from jaxgd.fitting.options import Options, refuse_too_many
from jaxgd.fitting.reading.observations import Observations
from jaxgd.fitting.residuals import refuse_too_few
from jaxgd.fitting.single import fit_model
from jaxgd.fitting.starts.evidence import POOR, has_structure
from jaxgd.fitting.starts.search import drawn_entries
from jaxgd.fitting.statistics import sum_of_squares
from jaxgd.fitting.summary import Ending, Misfit, Robust, summarise
from jaxgd.inputs.layout import Layout
from jaxgd.methods.levenberg_marquardt import LevenbergMarquardt
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.results import Fit, Status
from jaxgd.runtime import devices
from jaxgd.runtime.run import run

SEARCHED = " The start came from a search in each group, since none was given."


def fit_groups(
    model: Model, starts: np.ndarray, table: LongTable, shared: Any, options: Options
) -> Fit:
    """The fit, whether or not it converged. `starts` has a row for each group."""
    refuse_too_many(model.layout.size)
    is_shared, model = read_shared(shared, model.layout), table.settled(model)
    table, has_rows, present = table.complete(model, starts[0], options.missing)
    joint, starts = joint_of(model, table, is_shared, options), starts[has_rows]
    shown = shown_layout(model, is_shared, table.groups.labels.tolist())
    start = joint.vector(starts)
    start = start if joint.box is None else joint.box.admit(start, shown)
    refuse_too_few(joint.total("points"), start.size, joint.box)

    if isinstance(table.data.noise, InBoth):  # as for one fit
        start = together(joint.on(LeastSquares.ordinary), start, joint.box)[0].x[0]
    job = _Job(model, table, joint, shown, options)
    is_guessed = bool(drawn_entries(joint.objective, model.guessed))
    joint, solved = job.solved_guessed(start, starts) if is_guessed else job.solved(start)
    return _summary(replace(job, joint=joint), solved, present)


@dataclass(frozen=True)
class _Job:
    model: Model
    table: LongTable
    joint: Joint
    shown: Layout
    options: Options

    def solved(self, start: np.ndarray) -> tuple[Joint, Solved]:
        """Also gives the joint with any robust loss, at the scale that it ended on."""
        loss, joint = self.options.loss, self.joint
        if loss is None:
            return joint, self._on(joint, start, None)
        free = start.size if joint.box is None else (joint.box.low < joint.box.high).sum()

        def at_scale(scale: float, x: np.ndarray) -> tuple[Any, np.ndarray, int]:
            weighed = joint.with_loss(loss, x.dtype.type(scale))
            solved = self._on(weighed, x, scale)
            return (weighed, solved), solved.x, solved.steps

        def scale_at(x: np.ndarray) -> float:
            sizes = np.sort(abs(_flat(joint.residuals(x))))
            ranks = robust.ranks_among(free, joint.total("points"), sizes.size)
            return float(robust.scale_from(sizes[ranks], loss, joint.objective.eps))

        (joint, solved), steps = robust.alternate(
            at_scale, scale_at, start, self.options.loss_scale
        )
        return joint, solved._replace(steps=steps)

    def _on(self, joint: Joint, start: np.ndarray, scale: float | None) -> Solved:
        def alone(group: int, row: np.ndarray, box: Bounds) -> Fit | None:
            data, where = self.table.row(group), f"In group {self.table.groups.labels[group]}: "
            if np.isfinite(data.y).sum() <= (box.low < box.high).sum():
                return None
            options = replace(self.options, bounds=box, loss_scale=scale, progress=False)
            try:
                fit = fit_model(replace(self.model, guessed=()), row, data, options)
            except NotFiniteError as error:
                raise NotFiniteError(f"{where}{error}") from None
            return replace(fit, message=where + fit.message)

        return solve_joint(joint, start, self.shown, alone)

    def solved_guessed(self, start: np.ndarray, starts: np.ndarray) -> tuple[Joint, Solved]:
        """If the plain start ends badly, each group's own fit, with its search, gives another."""
        try:
            first = self.solved(start)
        except NotFiniteError:
            return self._searched(starts) or self.solved(start)
        if first[1].status == Status.CONVERGED and not self._is_suspect(first[1].x):
            return first
        if (second := self._searched(starts)) is None:
            return first
        old, new = (second[0].points(one[1].x[None]).cost[0] for one in (first, second))
        is_rescue = first[1].status != second[1].status == Status.CONVERGED
        return second if new < old * (1 + 1e-6 if is_rescue else 1 - 1e-6) else first

    def _is_suspect(self, x: np.ndarray) -> bool:
        for part, residuals in zip(self.joint.parts, self.joint.residuals(x)):
            if has_structure(part.prepared.in_order(residuals), part.weighed.points, 1).any():
                return True
            if ((residuals**2).sum(1) > (1 - POOR) * part.totals).any():
                return True
        return False

    def _searched(self, starts: np.ndarray) -> tuple[Joint, Solved] | None:
        if self.table.groups.sizes.max() < starts.shape[1]:
            return None
        work, joint = Workload(self.model, starts, self.table, self.options), self.joint
        with Progress(len(starts), "fit", False) as bar:
            work.run(bar)
        rows, gains = work.numbers["params"], np.zeros(len(starts))
        for part in joint.parts:
            gains[part.bucket.rows] = part.totals - work.numbers["chi_square"][part.bucket.rows]
        if not np.isfinite(gains).any():
            return None
        # The shared values of one group go together, where medians might mix mirror images.
        best = rows[np.nanargmax(gains)]
        own = np.where(joint.is_shared | np.isnan(rows), best, rows)
        (one, costs), (other, others) = apart(joint, own), apart(joint, own * 0 + best)
        chosen = np.where((np.nan_to_num(costs, nan=np.inf) <= others)[:, None], one, other)
        joint, solved = self.solved(joint.vector(chosen))
        return joint, solved._replace(message=solved.message + SEARCHED)


def _flat(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])


def _summary(job: _Job, solved: Solved, present: np.ndarray) -> Fit:
    """`present` is a mask of the table's rows that were fitted."""
    table, joint, x = job.table, job.joint, solved.x
    spread, law = _spread_and_law(job, x)
    scaled, weighing = joint.residuals(x), None
    if job.options.loss is not None:
        solved, weighing = _under_loss(joint, solved, _flat(scaled), spread.rank)

    buckets, rows = [part.bucket for part in joint.parts], np.flatnonzero(present)
    data = replace(table.of(rows), dropped=np.flatnonzero(~present))
    fitted = _fitted(job, data, table.groups.of_rows(rows), spread, law)
    if isinstance(data.noise, InBoth):
        fitted = replace(fitted, distances=-table.unstacked(buckets, scaled)[rows])
    residuals = table.residuals(buckets, job.model.layout, x[joint.entries])[rows]

    chi_square = 2 * solved.cost if law else float(sum_of_squares(_flat(scaled)))
    total = data.noise.total(data.noise.weighed(data.y, data.sigma, np.isfinite(data.y)))
    misfit = Misfit(chi_square, float(total), joint.total("points"), joint.total("constant"))
    method, device = LevenbergMarquardt.name, devices.describe(joint.objective.sharding)
    ending = Ending(solved.status, solved.message, solved.steps, method, device)
    return summarise(fitted, misfit, residuals, ending, weighing)


def _fitted(job: _Job, data: Observations, groups: Groups, spread: Spread, law: Any) -> Fitted:
    model, table, joint = job.model, job.table, job.joint
    first = table.row(int(table.groups.sizes.argmax())).x
    kept, objective = KeptModel(model, first, model.trace(first)), joint.objective
    options = replace(job.options, bounds=model.box, device=None)
    refit = Refit(kept, table, joint.is_shared, options, objective.loss, objective.scale)
    names = tuple(map(model.layout.name, range(model.layout.size)))
    spread = replace(spread, refit=refit)
    return Fitted(kept, data, spread, options.loss, law, groups, joint.entries, names)


def _under_loss(joint: Joint, solved: Solved, left: np.ndarray, rank: int) -> tuple[Solved, Robust]:
    points, scale, loss = joint.total("points"), joint.objective.scale, joint.objective.loss
    scatter, curvature = run(robust.huber_scatter, left, scale, rank, points, loss=loss)
    is_honest = (abs(left) > robust.FAR * scale).sum() <= robust.MOST * points
    if solved.status == Status.CONVERGED and not is_honest:
        solved = solved._replace(status=Status.STALLED, message=robust.too_small(scale))
        scatter = math.inf
    return solved, Robust(float(scatter), float(robust.robust_dof(points - rank)), float(curvature))


def _spread_and_law(job: _Job, x: np.ndarray) -> tuple[Spread, Any]:
    """The errors for a noise of 1; and for counts, the law of their deviance."""
    joint, here = job.joint, job.joint.points(x[None])
    held = held_at(joint.box, here)
    plain = here if job.options.loss is None else joint.with_loss(None, None).points(x[None])
    spread = _spread(job, plain, held)
    if not isinstance(job.table.data.noise, Poisson):
        return spread, None
    each = joint.by_group(deviance_moments, x[None])
    explained = sum_of_squares(joint.summed(each.pull)[0] @ spread.root)
    law = deviance_law(Moments(*map(np.sum, each)), explained, spread.rank)
    observed = _spread(job, joint.points(x[None], of=Objective.derivatives), held)
    return replace(spread, root=observed.root) if observed.rank == spread.rank else spread, law


def _spread(job: _Job, point: Points, held: np.ndarray) -> Spread:
    box, eps, x, curvature = job.joint.box, job.joint.objective.eps, point.x[0], point.curvature
    factored, diagonal = curvature.factored(held, eps), curvature.diagonal()[0]
    units = np.where(diagonal > 0, diagonal, 1) ** -0.5
    spread = Spread(job.shown, x, factored.root, factored.flat, units, box)
    if box is None or not on_bound(box, x).any():
        return spread
    free = curvature.factored(box.low == box.high, eps)
    errors = np.where(free.is_flat, np.inf, np.sqrt((free.root * free.root).sum(1)))
    return replace(spread, released=errors)


@dataclass(frozen=True)
class Refit:
    """What a profile needs to fit the same table again."""

    kept: KeptModel
    table: LongTable
    is_shared: np.ndarray
    options: Options
    loss: str | None
    scale: float | None

    def landscape(self, x: np.ndarray) -> Landscape:
        joint = joint_of(self.kept.restored(), self.table, self.is_shared, self.options)
        points = joint.with_loss(self.loss, self.scale).points
        return Landscape(x, joint.box, joint.objective.eps, points)
