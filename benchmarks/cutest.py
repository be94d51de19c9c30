"""The default method on CUTEst, as the sif2jax package writes it.

Development uses the half of the problems whose names have an even CRC. The other half is held
out, to tell whether what works on the first is more than tuning. Each problem gets a new process,
so every time is that of a first call.
"""

import argparse
import functools
import importlib
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import re
import statistics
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
SMALL = 200  # parameters
GRACE = 25  # seconds beyond a problem's limit, for loading, compiling and judging it


class Case(NamedTuple):
    name: str
    lowest: float
    cost: Any
    start: np.ndarray
    bounds: Any  # (lows, highs) or None
    equalities: Any  # a function that must be zero, or None
    inequalities: Any  # one that must not be negative, or None


class Outcome(NamedTuple):
    converged: bool = False
    lowest: bool = False
    false: bool = False


class Row(NamedTuple):
    size: int = 0
    seconds: float = np.nan
    outcome: Outcome = Outcome()
    account: str = "out of time"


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
        for path in sorted(
            root.glob("cutest/_[a-z]*/*.py"), key=lambda p: "equations" not in str(p)
        )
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


def listed(kinds, held_out=False, names=()):
    """The kind, name and lowest known cost of each problem."""
    table = json.loads(LOWEST.read_text())
    return [
        (kind, name, lowest)
        for kind in kinds
        for name, lowest in table[kind].items()
        if zlib.crc32(name.encode()) % 2 == held_out and (not names or name in names)
    ]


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


def slsqp_solver(case):
    """SciPy's SLSQP as a function of its options, on derivatives that are jitted once."""

    def with_jacobian(function):
        value, jacobian = jax.jit(function), jax.jit(jax.jacobian(function))
        return {"fun": lambda x: np.array(value(x)), "jac": lambda x: np.array(jacobian(x))}

    sides = (("eq", case.equalities), ("ineq", case.inequalities))
    both = jax.jit(jax.value_and_grad(case.cost))
    constraints = [{"type": kind, **with_jacobian(f)} for kind, f in sides if f]
    return lambda **options: scipy.optimize.minimize(
        lambda x: tuple(np.array(part) for part in both(x)),
        case.start,
        jac=True,
        method="SLSQP",
        bounds=case.bounds and scipy.optimize.Bounds(*case.bounds),
        constraints=constraints,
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
    polished = slsqp_solver(case._replace(bounds=box, start=run.params))(ftol=1e-14)
    is_lower = polished.fun < run.cost - slack and violation(case, polished.x) <= VIOLATION / 100
    return Outcome(True, False, bool(is_lower))


def by_jaxgd(case, seconds):
    began = time.perf_counter()
    run = solve(case, seconds)
    taken = time.perf_counter() - began
    outcome = (judge_constrained if case.equalities or case.inequalities else judge_free)(case, run)
    note = "FALSE SUCCESS" if outcome.false else "" if outcome.lowest else f"{case.lowest:.8g}"
    account = f"{run.status:<11}{run.steps:>6} steps {run.cost:>15.8g}  {note:<16}{run.method}"
    return Row(case.start.size, taken, outcome, account)


def by_slsqp(case, seconds):
    began = time.perf_counter()
    found = slsqp_solver(case)(maxiter=1000)
    taken = time.perf_counter() - began
    run = types.SimpleNamespace(converged=found.success, params=found.x, cost=found.fun)
    return Row(case.start.size, taken, judge_constrained(case, run), f"SLSQP: {found.message}")


def work(pipe, solver, name, lowest, most, seconds):
    warnings.simplefilter("ignore")
    jax.devices()
    case = load(name, lowest)
    pipe.send(Row(case.start.size) if case.start.size <= most else None)
    if case.start.size <= most:
        try:
            pipe.send(solver(case, seconds))
        except jaxgd.JaxgdError as error:
            pipe.send(Row(case.start.size, account=f"refused: {error}"))


def in_processes(solver, problems, most, seconds, workers):
    """Each problem's row, from a process of its own that is ended if it overruns."""
    modules()  # before the forks, which is safe while JAX has run nothing
    context, waiting, running = multiprocessing.get_context("fork"), problems[::-1], {}
    rows = {problem: Row() for problem in problems}
    while waiting or running:
        while waiting and len(running) < workers:
            problem, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
            job = theirs, solver, *problem[1:], most, seconds
            process = context.Process(target=work, args=job)
            process.start()
            theirs.close()
            running[ours] = process, problem, time.monotonic() + seconds + GRACE
        ready = multiprocessing.connection.wait(list(running), 1)
        for pipe, (process, problem, deadline) in list(running.items()):
            try:
                if pipe in ready:
                    rows[problem] = pipe.recv()
                if time.monotonic() < deadline:
                    continue
            except EOFError:
                pass
            process.kill()
            process.join()
            del running[pipe]
            if row := rows[problem]:
                print(f"{problem[1]:<12}{row.size:>6}{row.seconds:>7.2f} s  {row.account}")
                sys.stdout.flush()
    return {problem: row for problem, row in rows.items() if row}


def summary(title, rows):
    converged, lowest, false = np.sum([row.outcome for row in rows], 0)
    shares = converged / len(rows), lowest / max(converged, 1)
    return (
        f"| {title} | {len(rows)} | {converged} ({shares[0]:.1%}) | {lowest} ({shares[1]:.1%}) "
        f"| {false} |"
    )


def main(kinds=KINDS, held_out=False, most=10_000, seconds=15.0, workers=2, peer=False, names=()):
    problems = listed(kinds, held_out, names)
    rows = in_processes(by_jaxgd, problems, most, seconds, workers)
    free = [row for (kind, *_), row in rows.items() if kind != "constrained"]
    constrained = [problem for problem in rows if problem[0] == "constrained"]
    theirs = in_processes(by_slsqp, constrained if peer else [], most, seconds, workers)
    groups = {
        f"Free and bounded, up to {SMALL} parameters": [row for row in free if row.size <= SMALL],
        "Free and bounded": free,
        "Constrained": [rows[problem] for problem in constrained],
        "Constrained, by SLSQP": list(theirs.values()),
    }
    print("\n| CUTEst | Problems | Converged | Of those, at the lowest cost | False successes |")
    print("|---|---|---|---|---|")
    print(*(summary(title, group) for title, group in groups.items() if group), sep="\n")
    if ratios := [r for p in theirs if (r := theirs[p].seconds / rows[p].seconds) > 0]:
        print(
            f"\nFirst call, SLSQP's time over ours: {statistics.geometric_mean(ratios):.2f}x by "
            f"geometric mean, {statistics.median(ratios):.2f}x by median"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these problems")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--held-out", action="store_true", help="the odd half, not the even")
    parser.add_argument("--most", type=int, default=10_000, help="parameters")
    parser.add_argument("--seconds", type=float, default=15.0, help="for each problem")
    parser.add_argument("--workers", type=int, default=2, help="processes at a time")
    parser.add_argument("--peer", action="store_true", help="SLSQP too, on constrained problems")
    main(**vars(parser.parse_args()))
