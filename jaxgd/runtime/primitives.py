"""JAX's primitives in NumPy. Each rule takes the parameters and the avals, and gives a function.

A rule gives None where the two might differ. The operation is then compiled, as is one that is not
here.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgd.runtime import indexing

Function = Callable[..., Any]
Rule = Callable[[dict[str, Any], Sequence[Any], Any], Function | None]

# Python's operators are several times quicker than ufuncs on single numbers.
ON_ANY: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("sub", "neg", "abs", "eq", "ne", "lt", "le")},
    **{name: getattr(operator, name) for name in ("gt", "ge", "xor", "add", "mul")},
    "add_any": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": np.maximum,
    "min": np.minimum,
    "sign": np.sign,
    "square": lambda x: x * x,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "real": np.real,
    "imag": np.imag,
    "conj": np.conj,
    "copy": lambda x: x,
    "stop_gradient": lambda x: x,
    "name": lambda x: x,
}
ON_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    **{name: getattr(np, name) for name in ("atan2", "sqrt", "cbrt", "floor", "ceil", "nextafter")},
    "div": operator.truediv,
    "rem": np.fmod,
    "is_finite": np.isfinite,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
}
IN_SCIPY = {"erf": "erf", "erfc": "erfc", "bessel_i0e": "i0e", "bessel_i1e": "i1e"}
REDUCTIONS = {
    "reduce_sum": np.add,
    "reduce_prod": np.multiply,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_and": np.bitwise_and,
    "reduce_or": np.bitwise_or,
}
RUNNING = {"cumsum": np.add, "cumprod": np.multiply, "cummax": np.maximum, "cummin": np.minimum}
PLAIN_TYPES = {np.dtype(code) for code in "?bBhHiIlLqQfd"}
COMPLEX_TYPES = {np.dtype(code) for code in "FD"}
ON_EMPTY = {"add", "add_any", "sub", "mul", "neg", "slice", "split", "pad", "concatenate", "rev"}
ON_EMPTY |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type"}
ON_COMPLEX = {*ON_EMPTY, "real", "imag", "conj", "complex", "abs", "div", "exp", "square", "stack"}
ON_COMPLEX |= {"integer_pow", "reduce_sum", "dot_general", "select_n", "eq", "ne", "unstack"}


def in_numpy(name: str, params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    """The primitive on arrays like `inputs`, whose (first) result is like `out`."""
    avals = (*inputs, out)
    types = PLAIN_TYPES | COMPLEX_TYPES if name in ON_COMPLEX else PLAIN_TYPES
    if not types.issuperset(aval.dtype for aval in avals) or params.get("out_dtype") is not None:
        return None
    if name not in ON_EMPTY and any(0 in aval.shape for aval in avals):
        return None
    if name in ON_ANY:
        return ON_ANY[name]
    if name in ("div", "rem") and out.dtype.kind in "iu":
        return functools.partial(_divided, name == "rem")
    if name in ON_FLOATS:
        return ON_FLOATS[name] if inputs[0].dtype.kind in "fc" else None
    if name in REDUCTIONS:
        reduce, axes, dtype = REDUCTIONS[name].reduce, tuple(params["axes"]), out.dtype
        return lambda x: reduce(x, axes, dtype)
    if name in RUNNING:
        return _running(RUNNING[name], params["axis"], params["reverse"], out.dtype)
    if name in IN_SCIPY:
        from scipy import special  # slow to import

        return getattr(special, IN_SCIPY[name])
    return RULES[name](params, inputs, out) if name in RULES else None


def _running(ufunc: np.ufunc, axis: int, reverse: bool, dtype: np.dtype) -> Function:
    order = (slice(None),) * axis + (slice(None, None, -1 if reverse else 1),)
    return lambda x: ufunc.accumulate(x[order], axis, dtype)[order]


def _divided(wants_rest: bool, x: Any, y: Any) -> Any:
    """Towards zero. By zero, XLA leaves x as the rest, and sets every bit of the quotient."""
    rest = np.where(y == 0, x, np.fmod(x, y))
    return rest if wants_rest else np.where(y == 0, ~np.zeros_like(rest), (x - rest) // y)


def _power(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    # `np.power` may be a last digit off even where the result is a whole number.
    return lambda x, y: np.float_power(x, y).astype(out.dtype, copy=False)


def _whole_power(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    def power(n: int, x: Any) -> Any:
        if n < 2:
            return x if n == 1 else np.ones_like(x) if n == 0 else 1 / power(-n, x)
        return power(n // 2, x * x) * x if n % 2 else power(n // 2, x * x)

    is_safe = params["y"] >= 0 or out.dtype.kind in "fc"
    return functools.partial(power, params["y"]) if is_safe else None


def _rounded(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    return np.rint if params["rounding_method"].name == "TO_NEAREST_EVEN" else None


def _converted(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    old, new = inputs[0].dtype, out.dtype
    if old.kind == "f" and new.kind in "iu":  # XLA saturates, where NumPy leaves it undefined
        low, high = new.type(np.iinfo(new).min), new.type(np.iinfo(new).max)
        return lambda x: np.select([x >= high, x <= low, x == x], [high, low, x.astype(new)], 0)[()]
    if old.kind == "c" and new.kind != "c":
        return (lambda x: x.real.astype(new)) if new.kind == "f" else None
    return (lambda x: x) if old == new else lambda x: x.astype(new)


def _reinterpreted(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    return (lambda x: x.view(out.dtype)) if inputs[0].shape == out.shape else None


def _complex(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    def joined(real: Any, imag: Any) -> Any:
        result = np.empty(out.shape, out.dtype)
        result.real, result.imag = real, imag
        return result[()]

    return joined


def _selected(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    if inputs[0].dtype != bool or len(inputs) != 3:
        return None
    if not inputs[0].shape:
        return lambda test, no, yes: yes if test else no
    return lambda test, no, yes: np.where(test, yes, no)


def _broadcast(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    lengths = dict(zip(params["broadcast_dimensions"], inputs[0].shape))
    padded = tuple(lengths.get(axis, 1) for axis in range(out.ndim))
    shape, dtype = out.shape, out.dtype

    def spread(x: Any) -> np.ndarray:
        result = np.empty(shape, dtype)
        result[...] = x.reshape(padded) if lengths else x
        return result

    return (lambda x: x.reshape(shape)) if padded == shape else spread


def _reshaped(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    shape = out.shape
    return (lambda x: x.reshape(shape)) if shape else lambda x: x.reshape(())[()]


def _sliced(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    strides = params["strides"] or [1] * out.ndim
    parts = map(slice, params["start_indices"], params["limit_indices"], strides)
    return operator.itemgetter(tuple(parts))


def _split(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    before, ends = (slice(None),) * params["axis"], np.cumsum(params["sizes"]).tolist()
    parts = [(*before, slice(start, end)) for start, end in zip([0, *ends], ends)]
    return lambda x: [x[part] for part in parts]


def _unstacked(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    axis = params["axis"]
    order = (axis, *range(axis), *range(axis + 1, inputs[0].ndim))
    return lambda x: list(x.transpose(order))


def _stacked(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    axis, dtype = params["axis"], out.dtype
    order = (*range(1, axis + 1), 0, *range(axis + 1, out.ndim))
    return lambda *parts: np.array(parts, dtype).transpose(order)


def _padded(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    config = params["padding_config"]
    added = [(max(low, 0), max(high, 0), gap) for low, high, gap in config]
    kept = tuple(slice(max(-low, 0), high if high < 0 else None) for low, high, _ in config)
    shape = [n + max(-low, 0) + max(-high, 0) for (low, high, _), n in zip(config, out.shape)]
    inside = tuple(slice(low, n - high, gap + 1) for (low, high, gap), n in zip(added, shape))

    def pad(x: Any, fill: Any) -> np.ndarray:
        result = np.empty(shape, out.dtype)
        result[...] = fill
        result[inside] = x
        return result[kept]  # negative padding cuts

    return pad


def _iota(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    counted = np.indices(out.shape, out.dtype, sparse=True)[params["dimension"]]
    return lambda: np.broadcast_to(counted, out.shape)


def _product(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    if {aval.dtype for aval in inputs} != {out.dtype} or out.dtype == bool:
        return None
    summed, batch = params["dimension_numbers"]
    plans = []
    for side, aval in enumerate(inputs):
        free = [axis for axis in range(aval.ndim) if axis not in (*summed[side], *batch[side])]
        groups = [batch[side], *((free, summed[side]) if side == 0 else (summed[side], free))]
        sizes = [math.prod(aval.shape[axis] for axis in group) for group in groups]
        plans.append((tuple(axis for group in groups for axis in group), sizes[not batch[0] :]))
    (a_order, a_shape), (b_order, b_shape), shape = *plans, out.shape
    return lambda a, b: (
        a.transpose(a_order).reshape(a_shape) @ b.transpose(b_order).reshape(b_shape)
    ).reshape(shape)


def _polynomial(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    """Horner's rule. The coefficients come with the constant term first."""

    def horner(x: Any, *coefficients: Any) -> np.ndarray:
        total = functools.reduce(lambda total, c: total * x + c, coefficients[::-1])
        return np.broadcast_to(total, out.shape)

    return horner


def _gamma(name: str, params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    from scipy import special

    def polygamma(order: Any, x: Any) -> Any:
        sign = np.where(order % 2 == 0, -1, 1)
        above = sign * special.gamma(order + 1.0) * special.zeta(order + 1.0, x)
        return np.where(order == 0, digamma(x), above).astype(out.dtype)

    def digamma(x: Any) -> Any:
        return np.where(x == 0, np.nan, special.digamma(x))

    def lgamma(x: Any) -> Any:
        return special.gammaln(np.where(x == -np.inf, np.inf, x))

    return polygamma if name == "polygamma" else digamma if name == "digamma" else lgamma


RULES: dict[str, Rule] = {
    "pow": _power,
    "integer_pow": _whole_power,
    "round": _rounded,
    "convert_element_type": _converted,
    "complex": _complex,
    "bitcast_convert_type": _reinterpreted,
    "select_n": _selected,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda p, inputs, out: None if p["dimensions"] else _reshaped(p, inputs, out),
    "squeeze": _reshaped,
    "transpose": lambda p, *_: operator.methodcaller("transpose", p["permutation"]),
    "rev": lambda p, *_: lambda x: np.flip(x, p["dimensions"]),
    "tile": lambda p, *_: lambda x: np.tile(x, p["reps"]),
    "slice": _sliced,
    "split": _split,
    "unstack": _unstacked,
    "stack": _stacked,
    "concatenate": lambda p, *_: lambda *parts: np.concatenate(parts, p["dimension"]),
    "pad": _padded,
    "iota": _iota,
    "dot_general": _product,
    "polynomial": _polynomial,
    "argmax": lambda p, _, out: lambda x: np.argmax(x, p["axes"][0]).astype(out.dtype),
    "argmin": lambda p, _, out: lambda x: np.argmin(x, p["axes"][0]).astype(out.dtype),
    **{name: functools.partial(_gamma, name) for name in ("lgamma", "digamma", "polygamma")},
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "scatter": functools.partial(indexing.scatter, False),
    "scatter-add": functools.partial(indexing.scatter, True),
    "sort": indexing.sort,
}
