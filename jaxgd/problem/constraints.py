"""Constraints as users write them: `equal`, `at_most`, `at_least`, and SciPy's forms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.data import as_tuple
from jaxgd.problem.bounds import is_scipy
from jaxgd.program.frozen import Frozen, snapshot
from jaxgd.program.tracing import require_callable

SIGNATURE = "function(params, *args)"


@dataclass(frozen=True)
class Constraint:
    """`low <= function(params, *args) <= high`, entry by entry.

    If it `takes_vector`, as SciPy's do, the function gets all parameters as one flat array.
    """

    function: Callable[..., Any]
    low: Any
    high: Any
    args: tuple[Any, ...] = ()
    takes_vector: bool = False

    def __post_init__(self) -> None:
        require_callable(self.function, "A constraint's first argument", SIGNATURE)

    def frozen(self) -> "Constraint":
        """As it is now, whatever the user later does to its globals, closures and arrays."""
        low, high, args = snapshot((self.low, self.high, self.args))
        return Constraint(Frozen(self.function), low, high, args, self.takes_vector)


def equal(function: Callable[..., Any], value: Any, args: Any = ()) -> Constraint:
    """Require `function(params, *args) == value`. Both may be arrays.

    >>> import jaxgd, jax.numpy as jnp
    >>> run = jaxgd.minimize(lambda w: w @ w, [0, 0], constraints={"sum": equal(jnp.sum, 1)})
    >>> run.params.round(6).tolist(), round(run.multipliers["sum"], 6)
    ([0.5, 0.5], 1.0)
    """
    return Constraint(function, value, value, as_tuple(args))


def at_most(function: Callable[..., Any], limit: Any, args: Any = ()) -> Constraint:
    """Require `function(params, *args) <= limit`. Both may be arrays."""
    return Constraint(function, -np.inf, limit, as_tuple(args))


def at_least(function: Callable[..., Any], limit: Any, args: Any = ()) -> Constraint:
    """Require `function(params, *args) >= limit`. Both may be arrays."""
    return Constraint(function, limit, np.inf, as_tuple(args))


def by_key(constraints: Any) -> dict[Any, Constraint]:
    """The `constraints` argument by name, or by position if it has no names."""
    if constraints is None:
        return {}
    if not isinstance(constraints, Mapping) or _is_scipy_dict(constraints):
        is_list = isinstance(constraints, list | tuple)
        constraints = dict(enumerate(constraints if is_list else [constraints]))
    return {key: _read(item, f"constraints[{key!r}]") for key, item in constraints.items()}


def _is_scipy_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and (
        isinstance(value.get("type"), str) or callable(value.get("fun"))
    )


def _read(item: Any, name: str) -> Constraint:
    if isinstance(item, Constraint):
        return item
    if _is_scipy_dict(item):
        kind = str(item.get("type")).lower()
        if kind not in ("eq", "ineq") or "fun" not in item:
            raise InputError(
                f'{name} is in SciPy\'s form, so it needs "fun" and a "type" of "eq" or "ineq".'
            )
        high = 0 if kind == "eq" else np.inf
        return Constraint(item["fun"], 0, high, tuple(item.get("args", ())), True)
    function: Callable[..., Any]
    args: list[Any]
    if is_scipy(item, "Bounds"):
        function, args = _itself, []
    elif is_scipy(item, "NonlinearConstraint"):
        function, args = item.fun, []
    elif is_scipy(item, "LinearConstraint"):
        function, args = _product, [item.A.astype(float)]
    else:
        raise InputTypeError(
            f"{name} must be jaxgd.equal(function, value), jaxgd.at_most(function, limit), "
            f"jaxgd.at_least(function, limit) or one of SciPy's, not a {type(item).__name__}."
        )
    if np.any(item.keep_feasible):
        raise InputError(
            f"{name} has keep_feasible=True, but the steps may pass outside a constraint. Only "
            "bounds= holds at every step."
        )
    return Constraint(function, np.squeeze(item.lb), np.squeeze(item.ub), tuple(args), True)


def _itself(x: Any) -> Any:
    return x


def _product(x: Any, matrix: Any) -> Any:
    if (columns := matrix.shape[1]) != x.size:
        raise InputError(f"A LinearConstraint has {columns} columns, for {x.size} parameters.")
    return matrix @ x
