"""Write a cost once: JAX minimises it, and the result says whether it is the minimum."""

import importlib
import os
from typing import TYPE_CHECKING, Any

import jax

# The one global setting that jaxgd touches. A scoped switch is unsound, since JAX caches its
# converted copy of an array whatever the mode; clearing the caches covers code that ran before.
if "JAX_ENABLE_X64" not in os.environ and not jax.config.jax_enable_x64:
    jax.config.update("jax_enable_x64", True)
    jax.clear_caches()

from jaxgd.descent.argmin import argmin
from jaxgd.descent.minimize import minimize, resume
from jaxgd.descent.request import last_interrupted
from jaxgd.descent.stopping import cost_rises, no_improvement, time_limit, tolerance
from jaxgd.errors import (
    ConvergenceWarning,
    CostError,
    FitError,
    InputError,
    InputTypeError,
    Interrupted,
    JaxgdError,
    NotFiniteError,
)
from jaxgd.fitting.comparison import compare
from jaxgd.fitting.fit import fit
from jaxgd.fitting.likelihood import uncertainty
from jaxgd.fitting.many import fit_many
from jaxgd.fitting.regress import regress
from jaxgd.gradients.check import assert_gradient, check_gradient
from jaxgd.methods.bfgs import bfgs
from jaxgd.methods.gradient_descent import gradient_descent
from jaxgd.methods.lbfgs import lbfgs
from jaxgd.methods.newton import newton
from jaxgd.problem.constraints import at_least, at_most, equal
from jaxgd.program.numeric import numeric
from jaxgd.results import (
    Estimate,
    Fit,
    Fits,
    GradientReport,
    History,
    Multistart,
    Run,
    Snapshot,
    Status,
    Surface,
    Sweep,
)
from jaxgd.results.comparison import Comparison
from jaxgd.runtime.devices import shard_rows
from jaxgd.search.grid import grid_search
from jaxgd.search.multistart import multistart
from jaxgd.search.sweep import sweep

__version__ = "0.2.0"
__all__ = [
    "Comparison",
    "ConvergenceWarning",
    "CostError",
    "Estimate",
    "Fit",
    "FitError",
    "Fits",
    "GradientReport",
    "History",
    "InputError",
    "InputTypeError",
    "Interrupted",
    "JaxgdError",
    "Multistart",
    "NotFiniteError",
    "Run",
    "Snapshot",
    "Status",
    "Surface",
    "Sweep",
    "argmin",
    "assert_gradient",
    "at_least",
    "at_most",
    "bfgs",
    "check_gradient",
    "compare",
    "cost_rises",
    "equal",
    "fit",
    "fit_many",
    "gradient_descent",
    "grid_search",
    "last_interrupted",
    "lbfgs",
    "minimize",
    "multistart",
    "newton",
    "no_improvement",
    "numeric",
    "plot",
    "regress",
    "resume",
    "shard_rows",
    "sweep",
    "time_limit",
    "tolerance",
    "uncertainty",
]

if TYPE_CHECKING:
    import jaxgd.plot as plot


def __getattr__(name: str) -> Any:
    if name == "plot":  # matplotlib is slow to import
        return importlib.import_module("jaxgd.plot")
    raise AttributeError(f"module 'jaxgd' has no attribute {name!r}")
