"""The default method on CUTEst, as the sif2jax package writes it.

Development uses the half of the problems whose names have an even CRC. The other half is held
out, to tell whether what works on the first is more than tuning.
"""

import argparse
import functools
import importlib
import importlib.util
import json
import re
import sys
import time
import types
import warnings
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxgd

LOWEST = Path(__file__).parents[2] / "shared" / "cutest-lowest.json"
KINDS = ("free", "bounded", "constrained")
VIOLATION = 1e-6  # the most that counts as feasible


class Case(NamedTuple):
    name: str
    lowest: float
    cost: Any
    start: np.ndarray
    bounds: Any  # (lows, highs) or None
    equalities: Any  # a function that must be zero, or None
    inequalities: Any  # one that must not be negative, or None


class Outcome(NamedTuple):
    converged: bool
    lowest: bool
    false: bool


@functools.cache
def modules():
    """Each problem's module. Bare packages stand in for sif2jax's, whose import takes minutes."""
    root = Path(importlib.util.find_spec("sif2jax").origin).parent

    def dotted(path):
        return ".".join(path.relative_to(root.parent).with_suffix("").parts)

    for folder in [root, root / "cutest", *root.glob("cutest/_[a-z]*/")]:
        sys.modules[dotted(folder)] = package = types.ModuleType(dotted(folder))
        package.__path__ = [str(folder)]
    bases = vars(importlib.import_module("sif2jax._problem"))
    vars(sys.modules["sif2jax"]).update({k: v for k, v in bases.items() if "Abstract" in k})
    return {
        name: dotted(path)
        for path in sorted(root.glob("cutest/_[a-z]*/*.py"), key=lambda p: "equations" not in str(p))
        for name in re.findall(r"^class (\w+)\(", path.read_text(), re.MULTILINE)
    }


def load(name, lowest):
    problem = getattr(importlib.import_module(modules()[name]), name)()
    start, args = np.asarray(problem.y0, float), problem.args
    bounds = getattr(problem, "bounds", None)
    if bounds is not None:
        bounds = tuple(np.asarray(end, float) for end in bounds)
        start = start.clip(*bounds)
    sides = [None, None]
    if hasattr(problem, "constraint"):
        for i, shapes in enumerate(jax.eval_shape(problem.constraint, start)):
            if any(leaf.size for leaf in jax.tree.leaves(shapes)):
                sides[i] = lambda y, i=i: ravel_pytree(problem.constraint(y)[i])[0]
    return Case(name, lowest, lambda y: problem.objective(y, args), start, bounds, *sides)


def cases(kinds, held_out=False, most=10_000, names=()):
    listed = json.loads(LOWEST.read_text())
    for kind in kinds:
        for name, lowest in listed[kind].items():
            if zlib.crc32(name.encode()) % 2 == held_out and (not names or name in names):
                case = load(name, lowest)
                if case.start.size <= most:
                    yield case


def solve(case, seconds):
    options = {"bounds": case.bounds and list(zip(*case.bounds)), "progress": False}
    if case.equalities or case.inequalities:
        sides = ((jaxgd.equal, case.equalities), (jaxgd.at_least, case.inequalities))
        options["constraints"] = [kind(function, 0) for kind, function in sides if function]
    return jaxgd.minimize(case.cost, case.start, stop=jaxgd.time_limit(seconds), **options)


def judge_free(case, run):
    """A success is false if a tight L-BFGS-B goes lower by more than the tolerance."""
    both = jax.jit(jax.value_and_grad(case.cost))
    excess = float(both(case.start)[0]) - case.lowest
    slack = 1e-6 * abs(case.lowest) + 1e-10 * min(1, excess)
    if not run.converged or run.cost <= case.lowest + slack:
        return Outcome(run.converged, run.converged, False)
    polished = scipy.optimize.minimize(
        lambda x: tuple(np.asarray(part, float) for part in both(x)),
        run.params,
        jac=True,
        method="L-BFGS-B",
        bounds=case.bounds and scipy.optimize.Bounds(*case.bounds),
        options={"ftol": 0, "gtol": 0, "maxiter": 1000},
    )
    return Outcome(True, False, polished.fun < run.cost - slack - 1e-6 * abs(run.cost))


def violation(case, x):
    equal = np.abs(jax.jit(case.equalities)(x)).max() if case.equalities else 0
    return max(equal, -np.min(jax.jit(case.inequalities)(x)) if case.inequalities else 0, 0)


def slsqp(case, start, **options):
    """SciPy's SLSQP, on jitted derivatives."""

    def with_jacobian(function):
        value, jacobian = jax.jit(function), jax.jit(jax.jacobian(function))
        return {"fun": lambda x: np.array(value(x)), "jac": lambda x: np.array(jacobian(x))}

    sides = (("eq", case.equalities), ("ineq", case.inequalities))
    both = jax.jit(jax.value_and_grad(case.cost))
    return scipy.optimize.minimize(
        lambda x: tuple(np.array(part) for part in both(x)),
        start,
        jac=True,
        method="SLSQP",
        bounds=case.bounds and scipy.optimize.Bounds(*case.bounds),
        constraints=[{"type": kind, **with_jacobian(f)} for kind, f in sides if f],
        options=options,
    )


def judge_constrained(case, run):
    """A success is false if it is infeasible, or if SLSQP finds a lower feasible point nearby."""
    if not run.converged:
        return Outcome(False, False, False)
    if violation(case, run.params) > VIOLATION:
        return Outcome(True, False, True)
    slack = 1e-5 * max(abs(case.lowest), 0.01)
    if run.cost <= case.lowest + slack:
        return Outcome(True, True, False)
    reach = 0.01 * (np.abs(run.params) + 1)
    low, high = case.bounds or (-np.inf, np.inf)
    box = np.maximum(low, run.params - reach), np.minimum(high, run.params + reach)
    polished = slsqp(case._replace(bounds=box), run.params, ftol=1e-14)
    is_lower = polished.fun < run.cost - slack and violation(case, polished.x) <= VIOLATION / 100
    return Outcome(True, False, bool(is_lower))


def summarise(title, outcomes):
    if outcomes:
        converged, lowest, false = np.sum(outcomes, 0)
        print(
            f"  {title}: {converged} of {len(outcomes)} converged ({converged / len(outcomes):.1%}),"
            f" {lowest} at the lowest cost ({lowest / max(converged, 1):.1%} of those),"
            f" {false} false successes"
        )


def main(kinds=KINDS, held_out=False, most=10_000, seconds=15.0, names=()):
    warnings.simplefilter("ignore")
    small, free, constrained = [], [], []
    for case in cases(kinds, held_out, most, names):
        began = time.perf_counter()
        run = solve(case, seconds)
        taken = time.perf_counter() - began
        if case.equalities or case.inequalities:
            constrained.append(outcome := judge_constrained(case, run))
        else:
            free.append(outcome := judge_free(case, run))
            small += [outcome] * (case.start.size <= 200)
        note = "FALSE SUCCESS" if outcome.false else "" if outcome.lowest else f"{case.lowest:.8g}"
        print(f"  {case.name:<12}{case.start.size:>6} {run.status:<11}{run.steps:>6} steps", end="")
        print(f"{taken:>7.2f} s {run.cost:>16.8g}  {note:<16}{run.method}", flush=True)
    summarise("Free and bounded, up to 200 parameters", small)
    summarise("Free and bounded", free)
    summarise("Constrained", constrained)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these problems")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--held-out", action="store_true", help="the odd half, not the even")
    parser.add_argument("--most", type=int, default=10_000, help="parameters")
    parser.add_argument("--seconds", type=float, default=15.0, help="for each problem")
    main(**vars(parser.parse_args()))
