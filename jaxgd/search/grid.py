"""`grid_search`: the cost at every point of a grid, vmapped a block of cells at a time."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.accelerate.door import accelerate
from jaxgd.descent.progress import Progress
from jaxgd.errors import InputError, NotFiniteError
from jaxgd.gradients.locate import locate_not_finite
from jaxgd.inputs.arrays import Array, first_not_finite, is_number_list, to_floats
from jaxgd.methods.linear import generic
from jaxgd.problem.agreement import same_cost
from jaxgd.problem.constrained import feasible_set
from jaxgd.problem.constraints import by_key
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import build_problem
from jaxgd.results import Surface, trees
from jaxgd.runtime import devices
from jaxgd.runtime.cache import run_compiled
from jaxgd.runtime.run import Runner

MAX_CELLS = 500_000_000  # 4 GB of costs
CALL_CELLS = 2**18  # to one compiled call, whose output then stays in the cache
CALL_WORK = 2**28  # numbers computed in one call: about a tenth of a second, for Ctrl-C
DIRECT_WORK = 2**25  # numbers; a larger grid repays a compile, even if it is run only once
IN_BLOCKS = 8  # times as much gets done in that time, where many cells share each block of rows
CPU_BATCH, GPU_BATCH = 2**16, 2**24  # numbers in the largest array of one vmapped batch


def grid_search(
    cost: Callable[..., Any],
    grid: Any,
    args: Any = (),
    *,
    constraints: Any = None,
    progress: bool | None = None,
    device: Any = None,
) -> Surface:
    """Evaluate `cost(params, *args)` at every combination of the axes' values.

    `grid` is a dict of axes by parameter name, or a list of axes for a vector. An axis is a range,
    list or array; a single number fixes its parameter. Cells whose cost is NaN never win,
    nor do those that miss any of the `constraints`, which are as in `minimize`.

    >>> surface = grid_search(lambda p: (p["a"] - 2) ** 2 + p["b"], {"a": range(5), "b": [1, 2]})
    >>> surface.params, surface.costs.shape, surface.edges
    ({'a': 2.0, 'b': 1.0}, (5, 2), ('b',))
    """
    names, parts, treedef = trees.flatten(grid, is_number_list)
    _refuse_huge([len(part) for part in parts if isinstance(part, range)])
    axes = list(map(_read_axis, parts, names))
    shape = tuple(len(axis) for axis in axes if axis.ndim)
    _refuse_huge(shape)
    middle = treedef.unflatten([axis.flat[axis.size // 2] for axis in axes])
    problem = build_problem(cost, middle, args, device=device)
    objective, layout = problem.objective, problem.layout

    fast = accelerate(objective, near=problem.start, evaluations=math.prod(shape), is_grid=True)
    flat_axes = [axis.ravel().astype(layout.dtype) for axis in axes]
    feasible = _feasible_cells(objective, constraints, flat_axes, progress)
    costs, best, position, x = _search(fast, flat_axes, feasible, progress)
    if fast is not objective and not same_cost(objective, x, costs[best]):
        fast = objective
        costs, best, position, x = _search(objective, flat_axes, feasible, progress)
    costs[best] = objective.value(x)
    if not costs[best] < np.inf:
        account = locate_not_finite(problem, problem.start)
        cell = "cell" if feasible is None else "feasible cell"
        raise NotFiniteError(f"No {cell} of the grid has a finite cost. In the middle, {account}")

    searched = {layout.name(i): axis for i, axis in enumerate(axes) if axis.ndim}
    index = tuple(int(i) for i, axis in zip(position, axes) if axis.ndim)
    edges = tuple(
        name
        for (name, axis), i in zip(searched.items(), index)
        if (axis[i] == axis.min()) != (axis[i] == axis.max())
    )
    return Surface(
        params=layout.result(x),
        cost=float(costs[best]),
        costs=costs.reshape(shape),
        axes=searched,
        index=index,
        on_edge=bool(edges),
        edges=edges,
        path=fast.path,
        device=devices.describe(devices.batch_sharding(objective.sharding)),
        feasible=None if feasible is None else feasible.reshape(shape),
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Violation(Objective):
    """The largest violation of the constraints, or zero if all are within their rounding."""

    def plain_value(self, x: Array) -> Array:
        feasible, shares = self.feasible, (1.5 + generic(x) / 2) * x
        values = terms = feasible.vector.plain_value(x)
        if self.modes.forward:  # uneven shares, so that the terms of a row do not cancel
            terms = jax.jvp(feasible.vector.plain_value, (x,), (shares,))[1]
            terms = jnp.where(jnp.isfinite(terms), terms, 0)
        violations = feasible.violations(values)
        rounding = self.eps**0.75 * (abs(terms) + abs(feasible.nearest_limits(values)))
        return jnp.where(violations <= rounding, 0, violations).max()


def _feasible_cells(
    objective: Objective, constraints: Any, axes: list[np.ndarray], progress: bool | None
) -> np.ndarray | None:
    if (feasible := feasible_set(objective, by_key(constraints), None)) is None:
        return None
    vector = feasible.vector
    given = vector.function, None, vector.layout, vector.traits, vector.sharding
    violations = _evaluate(_Violation(*given, constraints=feasible), axes, progress)
    if not (cells := violations == 0).any():
        raise InputError(
            "No cell of the grid meets the constraints: the least violation is "
            f"{np.fmin.reduce(violations):.4g}. A grid seldom meets an equality, so allow it some "
            "room with at_least and at_most, or use minimize."
        )
    return cells


def _search(
    objective: Any, axes: list[np.ndarray], feasible: np.ndarray | None, progress: bool | None
) -> tuple[np.ndarray, int, Any, np.ndarray]:
    """All costs, and the lowest's flat index, position and point."""
    costs = _evaluate(objective, axes, progress)
    best = int(costs.argmin())
    if np.isnan(costs[best]) or feasible is not None:
        allowed = True if feasible is None else feasible
        is_lowest = (costs == np.fmin.reduce(costs, where=allowed, initial=np.nan)) & allowed
        best = int(np.argmax(is_lowest if is_lowest.any() else allowed))
    position = np.unravel_index(best, [len(axis) for axis in axes])
    return costs, best, position, np.array([axis[i] for axis, i in zip(axes, position)])


def _read_axis(values: Any, name: str) -> np.ndarray:
    axis = np.array(to_floats(values, f"The axis {name}"))
    axis = axis.ravel() if axis.ndim == 2 and axis.shape[1] == 1 else axis
    if axis.ndim > 1 or not axis.size or first_not_finite(axis) is not None:
        raise InputError(
            f"The axis {name} must be a flat sequence of finite numbers, and not empty. "
            f"It has shape {axis.shape}."
        )
    return axis


def _refuse_huge(shape: Any) -> None:
    if (cells := math.prod(shape)) > MAX_CELLS:
        raise InputError(
            f"A grid of {' x '.join(f'{n:,}' for n in shape)} has {cells:,} cells, whose costs "
            f"would take {8 * cells / 1e9:,.0f} GB. The limit is {MAX_CELLS:,} cells. Use coarser "
            "axes and start minimize from the best point, or use multistart."
        )


def _evaluate(objective: Any, axes: list[np.ndarray], progress: bool | None) -> np.ndarray:
    total, sharding = math.prod(map(len, axes)), devices.batch_sharding(objective.sharding)
    parts = devices.batch_parts(sharding)
    work = objective.work // (IN_BLOCKS if objective.path == "blocks" else 1) + 1
    most = min(CALL_CELLS, CALL_WORK // work + 1)
    most = math.ceil(total / parts / math.ceil(total / parts / most))  # in equal calls
    numbers = CPU_BATCH if devices.on_cpu(sharding) else GPU_BATCH
    batch = min(most, max(numbers // objective.width, 1))
    shape = len(axes), parts * -(-most // batch), batch
    costs, points = np.empty(total), np.empty((len(axes), math.prod(shape[1:])), axes[0].dtype)
    strides = [math.prod(map(len, axes[i + 1 :])) for i in range(len(axes))]
    settings = {"sharding": sharding, "over": sharding, "options": objective.evaluator.options}
    costs_of: Any = functools.partial(run_compiled, _costs, objective, **settings)
    if total * objective.work <= DIRECT_WORK and parts == 1:
        first_batch = (points.reshape(shape),)
        costs_of = Runner(
            _costs, objective.reference, first_batch, {"over": None}, costs_of, sharding
        )
    with Progress(total, "cell", progress) as bar:
        for first in range(0, total, points.shape[1]):
            for row, axis, stride in zip(points, axes, strides):
                row[:] = _coordinates(axis, stride, first, len(row))
            block = costs_of(points.reshape(shape))
            costs[first : first + points.shape[1]] = np.asarray(block).ravel()[: total - first]
            bar.update(min(first + points.shape[1], total))
    return costs


def _coordinates(axis: np.ndarray, stride: int, first: int, count: int) -> np.ndarray:
    """An axis's value in `count` cells from `first`, if it moves on every `stride` cells."""
    low, high = first // stride, (first + count - 1) // stride + 1
    head = axis[low % len(axis) :][: high - low]
    values = np.concatenate([head, np.resize(axis[:count], high - low - len(head))])
    if stride == 1:
        return values
    edges = np.clip(np.arange(low, high + 1) * stride, first, first + count)
    return np.repeat(values, np.diff(edges))


def _costs(objective: Any, points: Array, over: devices.OptionalSharding) -> Array:
    """The costs of `points`, whose axes are parameter, batch and cell."""

    def of_batches(objective: Any, batches: Array) -> Array:
        objective = objective.for_loop()
        return lax.map(jax.vmap(objective.value, in_axes=1), batches)

    return devices.split_batch(of_batches, over)(objective, points.swapaxes(0, 1))
