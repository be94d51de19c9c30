"""`numeric`: a NumPy function as a cost or a model, or as a part of one."""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError, InputTypeError
from jaxgd.inputs.arrays import Array, default_float, is_number_list
from jaxgd.inputs.stand_in import with_labels_of, without_stand_in
from jaxgd.program.failures import is_about_tracing
from jaxgd.program.numeric import primitive
from jaxgd.program.numeric.primitive import Call
from jaxgd.program.source import line_of_error
from jaxgd.results import trees


def numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which is written in NumPy or SciPy, made fit to be traced and differentiated.

    It may take and return any pytrees of arrays. Its derivatives come from finite differences,
    within the run's bounds, while those of the code around it stay exact. It must give the same
    result for the same arguments, and get all that depends on the parameters as arguments.

    >>> import jaxgd, scipy.special
    >>> bessel = numeric(scipy.special.j1)
    >>> round(jaxgd.minimize(lambda x: -bessel(x), 1).params, 5)
    1.84118
    """
    if not callable(function):
        raise InputTypeError(f"numeric takes a function, not a {type(function).__name__}.")
    return _wrapped(function, True)


def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same with no derivatives, for a cost whose gradient comes from elsewhere."""
    return _wrapped(function, False)


def _wrapped(function: Callable[..., Any], is_differentiable: bool) -> Callable[..., Any]:
    # A partial, so that a result can copy and pickle it as it does any other function.
    partial = functools.partial(_call, function, is_differentiable)
    return functools.update_wrapper(partial, function, updated=())


class _Found(BaseException):
    """Ends a rehearsal. It is no `Exception`, so that the user's code cannot catch it."""


@dataclass
class _Rehearsal:
    """A trace needs the shape of a function's result, which only calling it can tell.

    `perform` runs the whole cost at its start, to find arguments at which the function is valid.
    """

    perform: Callable[[], Any] | None
    found: dict[Hashable, tuple[Array, ...]] = field(default_factory=dict)
    sought: Hashable = None

    def arguments(self, key: Hashable) -> tuple[Array, ...]:
        """Those of the first call of this kind, or none if the cost cannot be run so."""
        if key not in self.found and self.perform is not None and self.sought is None:
            self.sought = key
            with jax.core.eval_context(), jax.disable_jit(), contextlib.suppress(Exception, _Found):
                self.perform()
            self.sought = None
        return self.found.setdefault(key, ())

    def meet(self, key: Hashable, arrays: list[Array]) -> None:
        def note(*values: Array) -> None:
            self.found.setdefault(key, values)

        if key != self.sought:
            return
        if any(isinstance(array, jax.core.Tracer) for array in arrays):  # under vmap or grad
            jax.debug.callback(note, *arrays)
            jax.effects_barrier()
        else:
            note(*arrays)
        raise _Found


_rehearsal: contextvars.ContextVar[_Rehearsal | None] = contextvars.ContextVar("", default=None)


@contextlib.contextmanager
def rehearsed_by(perform: Callable[[], Any] | None) -> Iterator[None]:
    primitive.forget()
    token = _rehearsal.set(_Rehearsal(perform))
    try:
        yield
    finally:
        _rehearsal.reset(token)


def _call(
    function: Callable[..., Any], is_differentiable: bool, /, *args: Any, **named: Any
) -> Any:
    _, passed, treedef = trees.flatten((args, named))
    leaves = list(map(without_stand_in, passed))
    is_ufunc = isinstance(function, np.ufunc) and function.signature is None and not named
    positions = [i for i, leaf in enumerate(leaves) if _is_array(leaf)]
    others = {i: leaf for i, leaf in enumerate(leaves) if not _is_array(leaf)}
    arrays = [leaves[i] for i in positions]

    def on_arrays(*values: Array) -> Any:
        given = others | dict(zip(positions, values))
        args, named = treedef.unflatten(given[i] for i in range(len(given)))
        return function(*args, **named)

    shapes = (np.shape(leaf) if _is_array(leaf) else _plain(leaf) for leaf in leaves)
    key = _origin(function), *shapes
    if (rehearsal := _rehearsal.get()) is None:
        primitive.forget()
        rehearsal = _Rehearsal(None)
    rehearsal.meet(key, arrays)
    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        return on_arrays(*(np.asarray(a)[()] if isinstance(a, jax.Array) else a for a in arrays))
    name = getattr(function, "__name__", type(function).__name__)
    if is_ufunc and treedef.num_nodes == len(leaves) + 3:
        shape = np.broadcast_shapes(*map(np.shape, leaves))
        arrays = [jnp.broadcast_to(a, shape) if np.size(a) > 1 else a for a in arrays]
        parts = [np.broadcast_to(0.0, shape)] * function.nout  # type: ignore[attr-defined]
        example = tuple(parts) if parts[1:] else parts[0]
    else:
        is_ufunc = False
        example = _example(on_arrays, rehearsal.arguments(key) or ones_for_tracers(arrays), name)
    _, outputs, output_tree = trees.flatten(example, _is_row)

    def flat_outputs(*values: Array) -> list[Any]:
        result = on_arrays(*values)
        return [result] if output_tree.num_nodes == 1 else trees.flatten(result, _is_row)[1]

    floats = [a for a in arrays if isinstance(a, jax.core.Tracer) and a.dtype.kind == "f"]
    call = Call(
        flat_outputs,
        (_identity(function), treedef, *((i, _identity(leaf)) for i, leaf in others.items())),
        name,
        tuple(map(np.shape, arrays)),
        tuple(map(np.shape, outputs)),
        np.dtype(jnp.result_type(*floats)) if floats else default_float(),
        is_ufunc,
        is_differentiable,
    )
    flat = primitive.apply(call, list(map(jnp.asarray, arrays)))
    ends = itertools.pairwise((0, *itertools.accumulate(map(math.prod, call.outputs))))
    results = (flat[a:b].reshape(s) for (a, b), s in zip(ends, call.outputs))
    return with_labels_of(example, output_tree.unflatten(results), passed)


def ones_for_tracers(arrays: Sequence[Array]) -> list[Array]:
    return [np.ones(a.shape, a.dtype) if isinstance(a, jax.core.Tracer) else a for a in arrays]


def _example(on_arrays: Callable[..., Any], arrays: Sequence[Array], name: str) -> Any:
    try:
        with np.errstate(all="ignore"):
            result = on_arrays(*(np.array(array)[()] for array in arrays))
    except Exception as error:
        where = line_of_error(error)
        problem = f"raised {type(error).__name__}{where}: {error}"
        if is_about_tracing(error):
            problem = f"reads a parameter that is not one of its arguments{where}. Pass it in."
        raise CostError(f"numeric({name}) {problem}") from error
    parts = trees.flatten(result, _is_row)[1]
    if any(isinstance(part, jax.core.Tracer) for part in parts):
        raise CostError(f"numeric({name}) returns a traced value. Pass that as an argument.")
    if not parts or any(np.asarray(part).dtype.kind not in "biuf" for part in parts):
        raise CostError(
            f"numeric({name}) must return real numbers, not {result!r:.60}. For a complex result, "
            "return its real and imaginary parts."
        )
    return result


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biuf"
    return isinstance(leaf, jax.Array | float)


def _is_row(value: Any) -> bool:
    """A list of numbers is one array, as it would be to SciPy."""
    return type(value) is list and is_number_list(value)


def _origin(function: Any) -> Hashable:
    """What stays the same if the cost makes the function anew each time that it is called."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", getattr(function, "__name__", type(function)))


def _plain(leaf: Any) -> Any:
    return leaf if isinstance(leaf, int | str) else None


def _identity(value: Any) -> Any:
    """The call holds `value`, so its address cannot pass to another object."""
    return (type(value), value) if isinstance(value, int | str) else id(value)
