"""Traces the user's function, and words what goes wrong in the user's terms."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError, InputError, InputTypeError, JaxgdError
from jaxgd.inputs.data import Arguments, readings
from jaxgd.inputs.layout import Layout
from jaxgd.program.broadcasting import refuse_column_against_vector
from jaxgd.program.integers import without_overflow
from jaxgd.program.program import Traced, trace
from jaxgd.program.source import line_of_error

CLOSED_OVER = "an array that the function closes over"


@dataclass(frozen=True)
class Trace:
    """`function` takes the parameters' leaves. Its data starts with `arguments.arrays`."""

    function: Traced
    arguments: Arguments

    @property
    def data_names(self) -> list[str]:
        closed_over = len(self.function.data) - len(self.arguments.names)
        return [*self.arguments.names, *[CLOSED_OVER] * closed_over]


def trace_user(
    function: Callable[..., Any],
    layout: Layout,
    args: Sequence[Any],
    names: Sequence[str],
    role: str,
) -> Trace:
    """Trace `function(params, *args)`, which messages call `role`."""
    failures: list[tuple[Exception, Arguments]] = []
    for arguments in readings(args, names):
        try:
            return trace_reading(function, layout, arguments)
        except JaxgdError:
            raise
        except Exception as error:
            failures.append((error, arguments))
    untraceable = [failure for failure in failures if _is_about_tracing(failure[0])]
    cause = (untraceable[-1] if untraceable else failures[0])[0]
    raise _in_users_terms(cause, failures[0][1], role) from cause


def trace_reading(function: Callable[..., Any], layout: Layout, arguments: Arguments) -> Trace:
    def flat(leaves: list[Any], arrays: Sequence[Any]) -> Any:
        return function(layout.treedef.unflatten(leaves), *arguments.build(arrays))

    shapes = [a if type(a) is float else _shape_of(a) for a in arguments.arrays]
    program, closed_over, _ = trace(flat, layout.leaf_shapes(), shapes)
    data = (*arguments.arrays, *map(_plain, closed_over))
    result = Trace(Traced(data, program), arguments)
    refuse_column_against_vector(program, [*layout.leaf_names, *result.data_names])
    return Trace(without_overflow(result.function), arguments)


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    dtype = array.dtype if is_key else jax.dtypes.canonicalize_dtype(array.dtype)
    return jax.ShapeDtypeStruct(array.shape, dtype)


def _plain(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)


def require_callable(function: Any, role: str, example: str) -> None:
    if not callable(function):
        raise InputTypeError(
            f"{role} must be a function, {example}, not a {type(function).__name__}."
        )


def scalar_cost(cost: Callable[..., Any]) -> Callable[..., Any]:
    """`cost`, checked to return one real number."""

    def checked(*arguments: Any) -> Any:
        value = cost(*arguments)
        if value is None:
            raise CostError("The cost returns None. Is its `return` missing?")
        if isinstance(value, tuple | list | dict | str):
            raise CostError(f"The cost returns a {type(value).__name__}. Return one number.")
        if np.size(value) != 1:
            raise CostError(
                f"The cost returns an array of shape {np.shape(value)}, but must return one "
                "number. Reduce it with jnp.sum or jnp.mean, or use jaxgd.fit for residuals."
            )
        dtype = jnp.result_type(value)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise CostError("The cost is complex. Return a real number, such as jnp.abs(z) ** 2.")
        if not jnp.issubdtype(dtype, jnp.floating):
            value = jnp.asarray(value, float)
        return jnp.reshape(value, ()) if np.ndim(value) else value

    return checked


def _is_about_tracing(error: BaseException | None) -> bool:
    kinds = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
    return error is not None and (isinstance(error, kinds) or _is_about_tracing(error.__cause__))


def _in_users_terms(error: Exception, arguments: Arguments, role: str) -> Exception:
    where, text = line_of_error(error), str(error).split("\n")[0]
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return CostError(
            f"The {role} branches on a parameter{where}. JAX traces it once for all values, so "
            "`if`, `while`, `and`, `max` and `min` cannot look at one. Use jnp.where(test, a, b), "
            "jnp.maximum or jnp.minimum, or pass bounds=."
        )
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return CostError(
            f"The {role} picks entries by a test on the parameters{where}, so shapes would vary. "
            "Write jnp.where(test, values, 0) in place of values[test]."
        )
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    in_frame_library = any({"pandas", "polars"} & set(Path(file).parts) for file in files)
    if in_frame_library and (_is_about_tracing(error) or "Tracer" in text):
        return CostError(
            f"The {role} combines a parameter with a pandas or polars object{where}, which JAX "
            "cannot trace. Pass that data as an argument, or use its .to_numpy()."
        )
    if _is_about_tracing(error):
        return CostError(
            f"The {role} hands a parameter to NumPy, SciPy or `math`{where}, where JAX "
            "cannot differentiate it. Use jax.numpy: jnp.exp for np.exp or math.exp, jnp.array for "
            "np.array, jax.scipy for scipy, and no float()."
        )
    if any(sign in text.lower() for sign in ("incompatible shapes", "same shape", "broadcast")):
        shapes = f" Here {arguments.described()}." if arguments.described() else ""
        return InputError(f"Lengths do not match in the {role}{where}: {text}{shapes}")
    return CostError(f"The {role} raised {type(error).__name__}{where}: {text}")
