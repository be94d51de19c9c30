"""What we know of the derivative rules and callbacks of JAX, and of Equinox under diffrax."""

import os
from typing import Any

import jax

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# The rules written here call no code of the user's but what their function's own jaxpr shows.
FIXED_RULES = tuple(
    os.path.join(JAX_FOLDER, *path.split("/"))
    for path in (
        *("_src/numpy/", "_src/nn/", "_src/ops/", "_src/lax/other.py", "_src/scipy/special.py"),
        "experimental/ode.py",
    )
)
CHECK, LOOP = ("equinox", "_errors.py"), ("_loop", "checkpointed.py")
FIXED_IN_EQUINOX = {"prevbefore_jvp", "nextafter_jvp", "_nondifferentiable_jvp", "_two_norm_jvp"}


def rule_source(op: Any) -> str:
    """Where a custom derivative rule was written, as "name at file:line"."""
    rule = op.params.get("jvp_jaxpr_fun") or op.params.get("fwd_jaxpr_thunk")
    return (rule and rule.debug_info.func_src_info) or ""


def has_fixed_rule(op: Any) -> bool:
    """Whether a custom rule is a library's own, and so follows from the function and is true."""
    name, _, place = rule_source(op).partition(" at ")
    is_known = name in FIXED_IN_EQUINOX and not {"equinox", "lineax"}.isdisjoint(
        place.split(os.sep)
    )
    return place.startswith(FIXED_RULES) or is_known or made_in(op) in (CHECK, LOOP)


def made_in(op: Any) -> tuple[str, ...]:
    """The folder and file of the code that asked for `op`, past JAX and Equinox's wrappers."""
    for code in op.source.traceback.raw_frames()[0] if op.source.traceback else ():
        parts = code.co_filename.split(os.sep)
        is_wrapper = "equinox" in parts and ("_module" in parts or parts[-1] == "_ad.py")
        if not (is_wrapper or code.co_filename.startswith(JAX_FOLDER)):
            return tuple(parts[-2:])
    return ()


def is_failed_check(callback: Any) -> bool:
    """Whether all that a callback does is raise Equinox's error. It is new in every trace."""
    return getattr(getattr(callback, "callback_func", None), "__module__", "") == "equinox._errors"
