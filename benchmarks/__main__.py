"""Prints each ratio, peer's time over jaxgd's, from one run."""

import argparse
import importlib
import platform
import warnings

import jax

import jaxgd
from jaxgd.runtime.devices import cores

PARTS = ("first_call", "descent", "large_data", "methods", "constraints", "argmin", "lasso")
PARTS += ("training", "fitting")
EXTRA = ("fitting_tasks", "scaling", "gpu")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS + EXTRA)}")
    warnings.simplefilter("ignore", jaxgd.ConvergenceWarning)
    print(f"jax {jax.__version__}, Python {platform.python_version()}, {cores()} cores, ", end="")
    print(jax.devices()[0].device_kind)
    for part in parser.parse_args().parts or PARTS:
        print(f"\n{part}")
        importlib.import_module(f"benchmarks.{part}").main()
