"""A call of a NumPy function as a JAX primitive, with derivatives of any order in either mode.

The k-th derivative is linear in k + 1 vectors, its "ports": one like the output, and a direction in
some of the arguments for each order. The primitive takes all ports but one, and gives that one. So
a derivative adds a port, and a transpose only changes which one is given.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxgd.inputs.arrays import Array
from jaxgd.program.numeric.differences import Differences

NAME = "numeric"
UNDEFINED = (ValueError, ArithmeticError)  # how `math` and LAPACK say that there is no value here

MAX_REMEMBERED = 16  # functions

_latest: dict[Any, Any] = {}  # the derivatives at the last point of each function


def forget() -> None:
    """Drop the remembered derivatives, since what a function reads may have changed."""
    _latest.clear()


@dataclass(frozen=True, eq=False)
class Call:
    """`function` takes arrays of these `shapes`, and gives a list of arrays of shapes `outputs`.

    Calls with equal `identity` compute the same, and so may share compiled code.
    """

    function: Callable[..., Sequence[Any]]
    identity: Any
    name: str
    shapes: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[int, ...], ...]
    dtype: np.dtype
    is_elementwise: bool
    is_differentiable: bool = True

    @functools.cached_property
    def _key(self) -> Any:
        return self.identity, self.shapes, self.outputs, self.dtype, self.is_differentiable

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def port_size(self, group: Sequence[int] | None) -> int:
        shapes = self.outputs if group is None else [self.shapes[i] for i in group]
        return sum(map(math.prod, shapes))

    def value(self, *flat: np.ndarray) -> np.ndarray:
        """With a row for each output if they are alike, and NaN where there is no value."""
        rows = len(self.outputs) if len(set(self.outputs)) == 1 else 1
        try:
            parts = self.function(*(a.reshape(s).copy()[()] for a, s in zip(flat, self.shapes)))
        except UNDEFINED:
            return np.full(self.port_size(None), np.nan).reshape(rows, -1)
        value = np.concatenate(list(map(np.ravel, parts))) if parts[1:] else np.array(parts[0])
        return (value if value.dtype.kind == "f" else value.astype(float)).reshape(rows, -1)

    def differences(self, operands: Sequence[np.ndarray]) -> Differences:
        """A gradient and a Hessian at one point come in several calls, which share their work."""
        key = [operand.tobytes() for operand in operands]
        known_key, known = _latest.get(self, (None, None))
        if known_key != key:
            count = len(self.shapes)
            point = list(map(_flat, operands[:count]))
            bounds = [*zip(map(_flat, operands[count:]), map(_flat, operands[2 * count :]))]
            known = Differences(self.value, point, bounds, self.is_elementwise)
            if len(_latest) >= MAX_REMEMBERED:
                forget()
            _latest[self] = key, known
        return known


def _flat(array: np.ndarray) -> np.ndarray:
    """In float64 if it is a float, since float32 leaves too few digits for a difference."""
    return np.array(array, float if array.dtype.kind == "f" else None).ravel()


def apply(call: Call, arrays: Sequence[Array]) -> Array:
    """The outputs, end to end. After the arrays come their lower and upper bounds."""
    ends = [np.float64(end) for end in (-np.inf, np.inf) for _ in arrays]
    return _primitive.bind(*arrays, *ends, call=call, groups=(), given=0, batch=0)


Groups = tuple[tuple[int, ...], ...]  # for each order, the arguments that its direction is in


def _one(call: Call, groups: Groups, given: int, operands: Sequence[np.ndarray]) -> np.ndarray:
    count = len(call.shapes)
    if not groups:
        return call.value(*map(_flat, operands[:count])).ravel()
    differences = call.differences(operands[: 3 * count])
    ports: list[Any] = list(operands[3 * count :])
    ports.insert(given, None)
    tensor, width = differences.tensor(groups), differences.value.shape[1]
    for port in range(len(groups), 0, -1):
        if port != given:
            amounts = _amounts(differences, groups[port - 1], ports[port])
            tensor = _times(np.moveaxis(tensor, port - 1, -3), amounts[:, None]).sum(-3)
    if not given:
        return tensor.ravel()
    by_direction = _times(tensor, ports[0].reshape(-1, width)).sum(1)
    directions = [d for argument in groups[given - 1] for d in differences.directions(argument)]
    if all(direction.entry is not None for direction in directions):
        return by_direction.sum(1)
    return np.hstack([r if d.entry is None else r.sum() for d, r in zip(directions, by_direction)])


def _amounts(differences: Differences, group: Sequence[int], port: Array) -> np.ndarray:
    """How far `port` goes along each direction: one number, or one for each entry."""
    parts = np.split(port, np.cumsum([differences.point[i].size for i in group])[:-1])
    rows = [
        part[None] if differences.directions(i)[0].entry is None else part[:, None]
        for i, part in zip(group, parts)
    ]
    width = max(row.shape[1] for row in rows)
    return np.concatenate([np.broadcast_to(row, (len(row), width)) for row in rows])


def _times(tensor: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """A slope that is not finite does not count where it is not asked for."""
    return np.where(amounts == 0, 0, tensor * amounts)


def _in_numpy(*operands: Array, call: Call, groups: Groups, given: int, batch: int) -> np.ndarray:
    """The first `batch` axes of every operand come from `vmap`, and may have length 1."""
    arrays = list(map(np.asarray, operands))
    leading = np.broadcast_shapes(*(array.shape[:batch] for array in arrays))
    arrays = [np.broadcast_to(a, leading + a.shape[batch:]) for a in arrays] if batch else arrays
    # The axes along which the point moves go outermost, so that each point is met in one run.
    moves = [any(np.shape(o)[i] > 1 for o in operands[: len(call.shapes)]) for i in range(batch)]
    order = sorted(range(batch), key=lambda axis: not moves[axis])
    result = np.empty((*leading, call.port_size((None, *groups)[given])), call.dtype)
    with np.errstate(all="ignore"):
        for turn in np.ndindex(*(leading[axis] for axis in order)):
            index = tuple(turn[order.index(axis)] for axis in range(batch))
            result[index] = _one(call, groups, given, [a[(*index, ...)] for a in arrays])
    return result


def _result(*operands: Any, call: Call, groups: Groups, given: int, batch: int) -> Any:
    leading = np.broadcast_shapes(*(operand.shape[:batch] for operand in operands))
    return jax.core.ShapedArray((*leading, call.port_size((None, *groups)[given])), call.dtype)


def _by_callback(*operands: Array, **params: Any) -> Array:
    function = functools.partial(_in_numpy, **params)
    return jax.pure_callback(function, _result(*operands, **params), *operands)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Any]:
    call, batch, count = params["call"], params["batch"], len(params["call"].shapes)
    result, terms = _primitive.bind(*operands, **params), []
    if group := tuple(i for i in range(count) if type(tangents[i]) is not ad.Zero):
        if not call.is_differentiable:
            raise NotImplementedError(f"{call.name} is differentiated only by its own formula.")
        leading = np.broadcast_shapes(*(tangents[i].shape[:batch] for i in group))
        parts = [tangents[i].reshape(*tangents[i].shape[:batch], -1) for i in group]
        spread = [jnp.broadcast_to(p, (*leading, p.shape[-1])).astype(call.dtype) for p in parts]
        higher = params | {"groups": (*params["groups"], group)}
        terms.append(_primitive.bind(*operands, jnp.concatenate(spread, -1), **higher))
    for i in range(3 * count, len(operands)):
        if type(tangents[i]) is not ad.Zero:
            terms.append(_primitive.bind(*operands[:i], tangents[i], *operands[i + 1 :], **params))
    return result, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)


def _transposed(cotangent: Array, *operands: Any, **params: Any) -> list[Any]:
    first, given = 3 * len(params["call"].shapes), params["given"]
    ports = list(operands[first:])
    ports.insert(given, ad.instantiate_zeros(cotangent))
    wanted = next(i for i, port in enumerate(ports) if ad.is_undefined_primal(port))
    shape = ports.pop(wanted).aval.shape
    result = _primitive.bind(*operands[:first], *ports, **params | {"given": wanted})
    result = result.sum([i for i, n in enumerate(shape) if n != result.shape[i]], keepdims=True)
    return [result if ad.is_undefined_primal(operand) else None for operand in operands]


def _batched(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    moved = [
        jnp.expand_dims(operand, 0) if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes)
    ]
    return _primitive.bind(*moved, **params | {"batch": params["batch"] + 1}), 0


_primitive: Any = core.Primitive(NAME)
_primitive.in_numpy = _in_numpy
_primitive.def_impl(lambda *operands, **params: jnp.asarray(_in_numpy(*operands, **params)))
_primitive.def_abstract_eval(_result)
mlir.register_lowering(_primitive, mlir.lower_fun(_by_callback, False), cacheable=False)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transposed
batching.primitive_batchers[_primitive] = _batched
