"""Newton's method for many parameters: conjugate gradients on products with the Hessian."""

from dataclasses import dataclass

import jax

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.conjugate_gradients import Product, conjugate_gradients, equilibrate
from jaxgd.methods.contract import Method, State
from jaxgd.methods.line_search import without
from jaxgd.methods.linear import evened, inner, least_shift
from jaxgd.methods.trust_region import (
    Model,
    Proposal,
    Region,
    assumed_curvature,
    first_state,
    take_step,
)
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either

OPEN = 1e3  # times the first radius; a longer step rests on curvature that is all but zero


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TruncatedNewton(Method):
    name = "truncated Newton"

    def init(self, objective: Objective, x: Array) -> State:
        return first_state(x)

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        return take_step(objective, state, model_from_products(objective, state.x))[:2]


def model_from_products(objective: Objective, x: Array) -> Model:
    cost, gradient = objective.value_and_grad(x)
    xp, held, full = namespace(gradient), objective.held(x, gradient), objective.hessian_times(x)
    gradient, hessian_diagonal = without(objective, held, gradient), equilibrate(full, x)
    assumed = assumed_curvature(x, gradient, hessian_diagonal)
    scales = evened(hessian_diagonal + assumed)
    addend = assumed + least_shift(1, objective.eps) * scales

    def times(v: Array) -> Array:
        return full(v) + addend * v

    def solve(gradient: Array, held: Array, region: Region) -> Proposal:
        inverse = xp.where(held | (scales == 0), 0, 1 / scales)
        return steihaug(times, -gradient, lambda v: inverse * v, region)

    return Model(cost, gradient, held, hessian_diagonal, scales, times, solve, is_iterative=True)


def steihaug(times: Product, b: Array, precondition: Product, region: Region) -> Proposal:
    """Steihaug's rule: if the iteration would leave the region, or curves down, go to its edge."""
    weights, radius = region.weights, region.radius
    farthest = either(region.is_open, OPEN * radius, radius) ** 2
    found = conjugate_gradients(
        times, b, precondition, region.accuracy, lambda step: inner(weights * step, step) > farthest
    )
    step, way = found.solution, found.direction
    across, along = inner(weights * way, way), inner(weights * way, step)
    spare = namespace(b).maximum(radius**2 - inner(weights * step, step), 0)
    edge = step + way * either(
        spare > 0, spare / (along + (along**2 + across * spare) ** 0.5), spare
    )
    return Proposal(either(found.stopped, edge, step), radius * 0, found.stopped)
