"""The results of descents."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgd.results import trees
from jaxgd.results.table import INTERNAL, Result, Table, number
from jaxgd.results.trees import PyTree


class Status(enum.StrEnum):
    """Why a run ended. Each compares equal to its text."""

    CONVERGED = "converged"
    COMPLETED = "completed"
    STOPPED = "stopped"
    STEP_LIMIT = "step_limit"
    DIVERGED = "diverged"
    NOT_FINITE = "not_finite"
    STALLED = "stalled"
    SADDLE = "saddle"
    PLATEAU = "plateau"
    UNBOUNDED = "unbounded"
    INFEASIBLE = "infeasible"
    INTERRUPTED = "interrupted"

    @property
    def went_wrong(self) -> bool:
        """False for a minimum, and for an end that the user chose."""
        chosen = (Status.COMPLETED, Status.STOPPED, Status.INTERRUPTED)
        return self != Status.CONVERGED and self not in chosen

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, repr=False, eq=False)
class History(Result):
    """The cost and the parameters before each step.

    `cost[i]` belongs to step `steps[i]`. `params` has the structure of the start with a leading
    axis, whose entry i belongs to step `param_steps[i]`; likewise `aux`, with `has_aux=True`. A
    huge run keeps every second, fourth, eighth... step, so that each stays within 128 MiB. With
    `history=False` they are empty.
    """

    cost: np.ndarray
    params: PyTree
    cost_stride: int = 1
    param_stride: int = 1
    aux: Any = None
    aux_stride: int = 1

    @property
    def steps(self) -> np.ndarray:
        return np.arange(len(self.cost)) * self.cost_stride

    @property
    def param_steps(self) -> np.ndarray:
        return np.arange(len(trees.flatten(self.params)[1][0])) * self.param_stride

    @property
    def aux_steps(self) -> np.ndarray:
        leaves = trees.flatten(self.aux)[1]
        return np.arange(len(leaves[0]) if leaves else 0) * self.aux_stride

    def table(self) -> Table:
        shown = np.unique(np.linspace(0, len(self.cost) - 1, min(len(self.cost), 6), dtype=int))
        rows = [(f"{i * self.cost_stride:,}", number(self.cost[i])) for i in shown]
        return Table("History", {"costs": f"{len(self.cost):,}"}, ("step", "cost"), rows, len(rows))


@dataclass(frozen=True)
class Snapshot:
    """What a callback sees: the parameters after `step` steps, and their cost."""

    step: int
    cost: float
    params: PyTree


@dataclass(frozen=True, repr=False, eq=False)
class Run(Result):
    """One descent: where it ended, how it got there, and whether that is a minimum.

    `path` says how the cost was evaluated: "plain", "quadratic" (reduced to its Hessian) or
    "blocks" (rows in cache-sized blocks). `at_bounds` maps the name of each parameter that is
    held to "lower", "upper" or "fixed". `converged_at` is the first step from which the run stayed
    within the tolerance, or None if it did not converge. `aux` is what else the cost returns at
    `params`, with `has_aux=True`.

    Four dicts describe each constraint, by its name or its position in a list: `constraints` holds
    its function's value, `binding` whether that is at a limit, `multipliers` the derivative of the
    lowest cost by that limit, and `unique_multipliers` False where other constraints or bounds
    could share that price in another way. `violation` is the largest distance outside a limit.
    """

    params: PyTree
    cost: float
    steps: int
    converged: bool
    status: Status
    message: str
    history: History
    method: str
    learning_rate: float | None
    path: str
    device: str
    at_bounds: dict[str, str]
    converged_at: int | None = field(default=None, kw_only=True)
    aux: Any = field(default=None, kw_only=True)
    constraints: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    multipliers: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    binding: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    unique_multipliers: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    violation: float = field(default=0.0, kw_only=True)
    checkpoint: Any = field(kw_only=True, metadata=INTERNAL)

    @property
    def feasible(self) -> bool:
        """Whether every constraint is met, to its rounding. If not, the multipliers are NaN."""
        return not any(np.isnan(multiplier).any() for multiplier in self.multipliers.values())

    def table(self) -> Table:
        facts = {"cost": number(self.cost), "steps": f"{self.steps:,}", "method": self.method}
        facts |= {"path": self.path, "device": self.device}
        rows = (
            (name, number(value), bound_note(self.at_bounds.get(name)))
            for name, value in trees.entries(self.params)
        )
        title = f"Run: {verdict(self.status, self.converged)}"
        header = ("parameter", "value", "")
        return Table(title, facts, header, rows, trees.size(self.params), self.message)

    def __repr__(self) -> str:
        return "\n".join(table.text() for table in (self.table(), *constraint_tables(self)))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in (self.table(), *constraint_tables(self)))


def constraint_name(key: Any) -> str:
    return key if isinstance(key, str) else f"constraints[{key!r}]"


def constraint_tables(result: Any) -> list[Table]:
    """A table of the constraints of a run or a fit, or none if it has none."""

    def rows() -> Iterator[tuple[str, ...]]:
        columns = result.constraints, result.binding, result.multipliers, result.unique_multipliers
        for key in result.constraints:
            values, binds, multipliers, are_unique = (np.asarray(column[key]) for column in columns)
            for at in np.ndindex(values.shape):
                name = trees.entry_name(constraint_name(key), at)
                cells = number(values[at]), "yes" if binds[at] else "no", number(multipliers[at])
                yield name, *cells, "" if are_unique[at] else "not unique"

    header = ("constraint", "value", "at limit", "multiplier", "")
    length = sum(map(np.size, result.constraints.values()))
    facts = {"largest violation": f"{result.violation:.2g}"}
    return [Table("Constraints", facts, header, rows(), length)] if length else []


@dataclass(frozen=True, repr=False, eq=False)
class Multistart(Run):
    """The best of many runs. `minima` holds a run for each distinct minimum, lowest first."""

    minima: tuple[Run, ...]
    runs: tuple[Run, ...]

    def table(self) -> Table:
        best = super().table()
        facts = {"starts": str(len(self.runs)), "distinct minima": str(len(self.minima))}
        title = f"Best run: {verdict(self.status, self.converged)}"
        return Table(title, {**facts, **best.facts}, best.header, best.rows, best.length, best.note)


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Result):
    """A run for each learning rate, in order. It indexes and iterates like a list."""

    learning_rates: tuple[float, ...]
    runs: tuple[Run, ...]

    @property
    def best(self) -> Run:
        """The run that ended on the lowest cost, preferring those in which nothing went wrong."""
        return min(self.runs, key=lambda run: (run.status == Status.DIVERGED, rank(run)))

    def __len__(self) -> int:
        return len(self.runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __getitem__(self, index: Any) -> Any:
        return self.runs[index]

    def to_frame(self) -> Any:
        """A pandas frame with a row for each rate: the parameters, the cost, and how it ended."""
        import pandas as pd

        facts = ("cost", "steps", "converged", "converged_at", "status")
        rows = [
            [value[()] for _, value in trees.entries(run.params)]
            + [run.cost, run.steps, run.converged, run.converged_at, run.status.value]
            for run in self.runs
        ]
        names = [name for name, _ in trees.entries(self.runs[0].params)]
        index = pd.Index(self.learning_rates, name="learning_rate")
        return pd.DataFrame(rows, index, [*names, *facts]).astype({"converged_at": "Int64"})

    def table(self) -> Table:
        rows = (
            (f"{rate:.4g}", number(run.cost), f"{run.steps:,}", verdict(run.status, run.converged))
            for rate, run in zip(self.learning_rates, self.runs)
        )
        header = ("learning rate", "cost", "steps", "status")
        return Table("Sweep", {"runs": str(len(self))}, header, rows, len(self))


def rank(run: Run) -> float:
    """A run's cost for sorting, with NaN last."""
    return np.inf if np.isnan(run.cost) else run.cost


def verdict(status: Status, converged: bool) -> str:
    if status in (Status.COMPLETED, Status.STOPPED):
        return f"{status}, {'converged' if converged else 'not converged'}"
    return str(status)


def bound_note(side: str | None) -> str:
    return {None: "", "fixed": "fixed"}.get(side, f"at {side} bound")
