"""The step shared by methods that learn curvature from successive gradients."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.arrival import has_arrived
from jaxgd.methods.contract import Method, State
from jaxgd.methods.line_search import Point, downhill, line_search, without
from jaxgd.methods.linear import inner
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either
from jaxgd.verdict.tolerances import cost_noise

WOLFE_CURVATURE = 0.9  # the usual choice: most first trials pass
CAUTION = 1e-2  # of the first guess at a step; one that is too long may leave the nearest basin


class Memory(NamedTuple):
    start: Array
    cost: Array
    gradient: Array
    idle: Array
    learnt: Array  # how many pairs of step and change of gradient the model has seen
    model: Any


class SecantMethod(Method):
    """A subclass keeps a `model` of the inverse Hessian."""

    patience: ClassVar[int]  # steps in a row with no fall that the cost can show
    margin: ClassVar[float]  # a model may understate the distance left, so aim well inside it

    def first_model(self, cost: Array, gradient: Array, rate: Array) -> Any:
        raise NotImplementedError

    def times(self, model: Any, gradient: Array) -> Array:
        raise NotImplementedError

    def diagonal(self, model: Any) -> Array:
        raise NotImplementedError

    def update(self, model: Any, learnt: Array, moved: Array, change: Array, valid: Array) -> Any:
        """Learn from a step and its change of gradient. Where not `valid`, change nothing."""
        raise NotImplementedError

    def init(self, objective: Objective, x: Array) -> State:
        cost, gradient = objective.value_and_grad(x)
        xp = namespace(gradient)
        # A first step that would take the cost to zero, but not beyond the size of x.
        norm = xp.linalg.norm(without(objective, objective.held(x, gradient), gradient))
        reach = xp.minimum(xp.abs(cost) / norm, xp.maximum(xp.linalg.norm(x), 1))
        rate = xp.where(norm > 0, CAUTION * xp.where(reach > 0, reach, 1) / norm, 1)
        model, zero = self.first_model(cost, gradient, rate.astype(x.dtype)[()]), np.int32(0)
        return State(x, memory=Memory(x, cost, gradient, zero, zero, model))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        x, (start, cost, gradient, idle, learnt, model) = state.x, state.memory
        xp, eps = namespace(x), objective.eps
        kinked, held = objective.traits.kinked, objective.held(x, gradient)
        free_gradient = without(objective, held, gradient)
        direction = without(objective, held, -self.times(model, free_gradient))
        direction = downhill(objective, x, direction)

        # Along a kink the model's curvature grows without end, and says nothing about rounding.
        hessian_diagonal = xp.zeros_like(x) + (0 if kinked else 1 / self.diagonal(model))
        noise = cost_noise(x, cost, hessian_diagonal, eps)
        new, length = line_search(
            objective, Point(x, cost, free_gradient), direction, noise, WOLFE_CURVATURE
        )

        moved, change = new.x - x, without(objective, held, new.gradient - gradient)
        valid = (inner(moved, change) > 0) & xp.isfinite(inner(change, change))
        model = self.update(model, learnt, moved, change, valid)
        margin = self.margin**2 if kinked else self.margin
        arrived = has_arrived(x, direction, cost, hessian_diagonal, start, eps, margin, eps)
        idle = either(new.cost < cost - noise, np.int32(0), idle + 1)
        done = (
            (arrived & (learnt > 0)) | ~moved.any() | (idle >= self.patience + kinked * 2 * x.size)
        )
        gradient = either(length > 0, new.gradient, gradient)
        memory = Memory(start, new.cost, gradient, idle, learnt + valid, model)
        return State(new.x, done, memory), cost
