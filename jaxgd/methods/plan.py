"""From the user's `method` argument to the methods that will run, in order."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import Array
from jaxgd.methods.augmented_lagrangian import AugmentedLagrangian
from jaxgd.methods.banded_newton import BandedNewton
from jaxgd.methods.barzilai_borwein import BarzilaiBorwein
from jaxgd.methods.bfgs import BFGS, BFGSFromHessian
from jaxgd.methods.contract import Method
from jaxgd.methods.lbfgs import LBFGS
from jaxgd.methods.merit_newton import MeritNewton
from jaxgd.methods.newton import Newton
from jaxgd.methods.optax_method import from_optax, is_optimiser
from jaxgd.methods.proximal_newton import ProximalNewton
from jaxgd.methods.restoration import Restoration
from jaxgd.methods.rounded_lagrangian import RoundedLagrangian
from jaxgd.methods.smoothing import Smoothing
from jaxgd.methods.truncated_newton import TruncatedNewton
from jaxgd.problem.feasible_set import MAX_DENSE_PARAMETERS
from jaxgd.problem.objective import Objective
from jaxgd.problem.penalty import smooth_traits

MAX_NEWTON_PARAMETERS = 128  # above this a Hessian costs more than the steps that it saves
HANDFUL = 32  # parameters for which it pays whatever the data
SEVERAL = 8  # parameters whose Hessian costs little more than a gradient
PAIRS = 5, 30  # the least and the most that L-BFGS keeps
CHEAP_HESSIAN = 10**7  # numbers computed
MAX_FALLBACK_PARAMETERS = 2000  # for which a matrix is still a fair last resort: 32 MB
MAX_MATRIX_PARAMETERS = 20_000  # a 3.2 GB matrix
CONSTRAINED_STEPS = 2000  # for one stage; a few dozen are usual
STEP_LIMIT = 1_000_000  # for first-order methods; a line with a condition number of 1e4 needs half


class Stage(NamedTuple):
    """A method, and the most steps that it gets. The next stage runs only if it falls short."""

    method: Method
    limit: int


def default_plan(objective: Objective) -> list[Stage]:
    if objective.constraints is not None:
        return constrained_plan(objective)
    if (rest := smooth_traits(objective)) is None:
        return _general_plan(objective)
    # The rest may be smooth at the minimum even if it has kinks, as Huber's loss is.
    others = _general_plan(objective) if rest.kinked else []
    return [Stage(ProximalNewton(), 100 if others else 2000), *others]


def _general_plan(objective: Objective) -> list[Stage]:
    size, traits = objective.layout.size, objective.traits
    # A pair costs each step a few passes over the parameters, which only a heavy cost dwarfs.
    limited = LBFGS(int(np.clip(traits.work // (4 * size), *PAIRS)))
    if size > MAX_FALLBACK_PARAMETERS:
        if traits.kinked:
            return plan(limited)
        # L-BFGS crawls where the cost is ill-conditioned, and Newton where it is far from convex.
        newton = [Stage(BandedNewton(), 200), Stage(TruncatedNewton(), 200)]
        return [Stage(limited, 500), *newton, *plan(limited)]
    if not traits.kinked:
        is_cheap = size <= MAX_NEWTON_PARAMETERS and size * traits.work <= CHEAP_HESSIAN
        if not is_cheap and size > SEVERAL and traits.work >= size**2 and objective.bounds is None:
            gradients = size * traits.hessian_work // traits.work  # that take as long as a Hessian
            first = [Stage(limited, gradients)] if size > MAX_NEWTON_PARAMETERS else []
            return [*first, Stage(BFGSFromHessian(), 40 + 2 * gradients), Stage(Newton(), 5000)]
        if is_cheap or size <= HANDFUL:
            return plan(Newton())
        return [Stage(limited, 10 * size), Stage(Newton(), 500)]
    # A smooth method crawls along a kink, but the minimum may well lie away from all of them.
    smooth = Stage(Newton(), 30 if traits.corners else 200)
    first = [smooth if size <= MAX_NEWTON_PARAMETERS else Stage(limited, 500)]
    rounded = [Stage(Smoothing(), 300)] if traits.corners and objective.formula is None else []
    return [
        *([] if rounded and traits.is_l1 else first),
        *rounded,
        Stage(BFGS(), 2000 + 100 * min(size, MAX_NEWTON_PARAMETERS)),
        Stage(Newton(), 200),
    ]


def constrained_plan(
    objective: Objective, traceable: bool = False, inner: Method | None = None
) -> list[Stage]:
    """A `traceable` plan leaves out the stages that run only from Python."""
    feasible, size = objective.feasible, objective.layout.size
    newton = MeritNewton(is_sparse=feasible.is_sparse and not traceable)
    smooth, parts = AugmentedLagrangian(newton), (objective.traits, feasible.vector.traits)
    has_corners = objective.formula is None and any(traits.corners for traits in parts)
    secant = BFGS() if size <= MAX_DENSE_PARAMETERS else LBFGS()
    stages = [Stage(smooth, CONSTRAINED_STEPS)]
    if inner is not None and inner != Newton():
        stages = [Stage(AugmentedLagrangian(inner), plan(inner)[0].limit)]
    elif inner is None and any(traits.kinked for traits in parts):
        # The minimum may well lie away from all kinks.
        stages = [Stage(smooth, 60 if has_corners else 500)]
        if has_corners and not traceable:
            stages.append(Stage(RoundedLagrangian(smooth), CONSTRAINED_STEPS))
        stages.append(Stage(AugmentedLagrangian(secant), CONSTRAINED_STEPS))
    if traceable:
        return stages
    again = stages[-2] if has_corners and inner is None else stages[-1]
    return [*stages, Stage(Restoration(secant if parts[1].kinked else newton), 100), again]


def plan_for(objective: Objective, method: Any, x: Array, traceable: bool = False) -> list[Stage]:
    """The plan for a checked `method` argument."""
    if objective.constraints is not None:
        return constrained_plan(objective, traceable, method)
    stages = default_plan(objective) if method is None else plan(bind(method, objective, x))
    # Proximal Newton is quicker from Python, but can be traced.
    kept = (s for s in stages if s.method.compiles or isinstance(s.method, ProximalNewton))
    return list(kept) if traceable else stages


def plan(method: Method) -> list[Stage]:
    first_order = not method.adaptive or isinstance(method, BarzilaiBorwein)
    return [Stage(method, STEP_LIMIT if first_order else 5000 if method == Newton() else 50_000)]


def check_method(method: Any, size: int) -> None:
    """Refuse what is neither None, a jaxgd method, an optax optimiser nor a schedule."""
    if isinstance(method, Newton | BFGS) and size > MAX_MATRIX_PARAMETERS:
        raise InputError(
            f"{method.name} keeps a matrix, which for {size:,} parameters would take "
            f"{8 * size**2 / 1e9:,.1f} GB. Its limit is {MAX_MATRIX_PARAMETERS:,}. "
            "Use jaxgd.lbfgs()."
        )
    if method is None or isinstance(method, Method) or is_optimiser(method) or _is_schedule(method):
        return
    call = f" Call it: {method.__name__}(...)." if hasattr(method, "__name__") else ""
    raise InputTypeError(
        "method must be jaxgd.gradient_descent(rate), jaxgd.newton(), jaxgd.bfgs(), jaxgd.lbfgs(), "
        f"or an optax optimiser or schedule, not {method!r}.{call} Without it, jaxgd chooses."
    )


def check_honours_constraints(method: Any) -> None:
    if not (method is None or isinstance(method, Newton | BFGS | LBFGS)):
        name = method.name if isinstance(method, Method) else "an optax optimiser"
        raise InputError(
            f"The method, {name}, cannot honour constraints. Leave out method=, or use "
            "jaxgd.newton(), jaxgd.bfgs() or jaxgd.lbfgs()."
        )


def _is_schedule(value: Any) -> bool:
    try:
        return callable(value) and np.asarray(value(0)).dtype.kind in "fi"
    except (TypeError, ValueError):
        return False


def bind(method: Any, objective: Any, x: Array) -> Method:
    """A checked `method`, other than None, as a `Method` on `objective`."""
    if isinstance(method, Method):
        return method
    import optax

    optimiser = method if is_optimiser(method) else optax.sgd(method)
    return from_optax(lambda _: optimiser, None, objective, x)


def stochastic_default() -> Any:
    """Adam, with a rate that falls as 1/sqrt(step), so that the noise of the batches dies down."""
    import optax

    return optax.adam(lambda step: 0.01 / (1 + step / 100) ** 0.5)
