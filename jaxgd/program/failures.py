"""Words what goes wrong in tracing in the user's terms."""

import traceback
from pathlib import Path

import jax

from jaxgd.errors import CostError, InputError, InputTypeError
from jaxgd.inputs.data import Arguments
from jaxgd.inputs.labelled import NotTraceable
from jaxgd.program.source import line_of_error


def is_about_tracing(error: BaseException | None) -> bool:
    kinds = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, NotTraceable)
    return error is not None and (isinstance(error, kinds) or is_about_tracing(error.__cause__))


def in_users_terms(error: Exception, arguments: Arguments, role: str) -> Exception:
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
    if in_frame_library and (is_about_tracing(error) or "Tracer" in text):
        return CostError(
            f"The {role} combines a parameter with a pandas or polars object{where}, which JAX "
            "cannot trace. Pass that data as an argument, or use its .to_numpy()."
        )
    in_scipy_sparse = any(Path(file).parts[-3:-1] == ("scipy", "sparse") for file in files)
    if in_scipy_sparse or (isinstance(error, TypeError) and ".sparse." in text):
        return CostError(
            f"The {role} uses a sparse matrix in a way that JAX cannot trace{where}. "
            f"Pass the matrix in args=, and multiply it with @. {text}"
        )
    if is_about_tracing(error):
        return CostError(
            f"The {role} hands a parameter to NumPy, SciPy or `math`{where}, where JAX "
            "cannot differentiate it. Use jax.numpy: jnp.exp for np.exp or math.exp, jnp.array for "
            "np.array, jax.scipy for scipy, and no float(). Or wrap that function, or the whole "
            f"{role}, in jaxgd.numeric, which uses finite differences."
        )
    if isinstance(error, KeyError) and in_frame_library:
        return CostError(
            f"The {role} asks a pandas object for the label {text}, which it lacks{where}. For a "
            "position, use .iloc[...] or .to_numpy()."
        )
    if arguments.unread and isinstance(error, TypeError):
        return InputTypeError(f"{arguments.unread[0]} The {role} failed{where}: {text}")
    if any(
        sign in text.lower()
        for sign in ("incompatible shapes", "same shape", "broadcast", "length")
    ):
        shapes = f" Here {arguments.described()}." if arguments.described() else ""
        return InputError(f"Lengths do not match in the {role}{where}: {text}{shapes}")
    return CostError(f"The {role} raised {type(error).__name__}{where}: {text}")
