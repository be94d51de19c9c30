"""A cost proved quadratic, reduced to c + g·d + d·H·d/2, which never reads the data again."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.evaluator import Evaluator
from jaxgd.problem.objective import Objective
from jaxgd.runtime import budget, devices

ALWAYS = 16  # with so few parameters the Hessian is cheap, and the verdict needs it anyway
MOST = 2048  # a 32 MB Hessian
FUSED = 8  # up to here sums written out term by term beat reductions, and vmap into vector code
STEPS_PER_COLUMN = 8  # two Hessians cost about four gradients a parameter; ask for twice that


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quadratic:
    """Stands in for an `Objective` in the loop and the grid. d is the distance from `centre`."""

    centre: Array
    cost: Array
    gradient: Array
    hessian: Array
    bounds: Bounds | None
    layout: Layout = jax.tree.static()
    sharding: devices.OptionalSharding = jax.tree.static()
    evaluator: Evaluator = Evaluator()

    path = "quadratic"

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        d = x - self.centre
        if x.size > FUSED or isinstance(d, np.ndarray):
            bend = self.hessian @ d
            return self.cost + d @ (self.gradient + bend / 2), self.gradient + bend
        bend = sum(column * entry for column, entry in zip(self.hessian, d))
        return self.cost + sum(d * (self.gradient + bend / 2)), self.gradient + bend

    def value(self, x: Array) -> Array:
        return self.value_and_grad(x)[0]

    def account(self, loop: Hashable, weight: float) -> budget.Account:
        return budget.loop_account(loop, 0, self.work, weight)

    @property
    def reference(self) -> "Quadratic":
        return replace(self, evaluator=Evaluator())

    def for_loop(self) -> "Quadratic":
        return self

    def clip(self, x: Array) -> Array:
        return x if self.bounds is None else self.bounds.clip(x)

    @property
    def cost_dtype(self) -> np.dtype:
        return np.result_type(self.cost.dtype, self.gradient.dtype)

    @property
    def width(self) -> int:
        return self.layout.size**2

    @property
    def work(self) -> int:
        return self.layout.size * (self.layout.size + 4)


def reduced(
    objective: Objective, x: np.ndarray, evaluations: float, anywhere: bool = False
) -> Quadratic | None:
    """The reduced cost, if it is proved equal and pays over so many `evaluations`.

    It is expanded about the minimiser, since elsewhere its terms cancel and lose digits. Along a
    direction with almost no curvature they cancel regardless. Descent barely moves that way, but a
    grid does, so such a cost is not reduced when it must hold `anywhere`.
    """
    n = x.size
    pays = n <= ALWAYS or (n * n < objective.work and evaluations > STEPS_PER_COLUMN * n)
    if objective.traits.degree > 2 or objective.formula is not None or n > MOST or not pays:
        return None
    cost, gradient, hessian = objective.derivatives(x)
    if not (np.isfinite(cost) and np.isfinite(gradient).all() and np.isfinite(hessian).all()):
        return None
    inverse, is_regular = _inverse_where_curved(hessian.astype(float), objective.eps)
    if anywhere and not is_regular:
        return None
    for _ in range(2):  # the second round recovers what rounding took from a distant start
        step = inverse @ gradient
        if gradient @ step <= objective.eps * abs(cost):
            break
        x = objective.clip((x - step).astype(x.dtype))
        cost, gradient, hessian = objective.derivatives(x)
    # A loop this small is faster on the CPU than any transfer to another device.
    sharding = objective.sharding
    if not devices.is_one_cpu(sharding):
        sharding = devices.sharding_of((), "cpu")
    return Quadratic(x, cost, gradient, hessian, objective.bounds, objective.layout, sharding)


def _inverse_where_curved(hessian: np.ndarray, eps: float) -> tuple[np.ndarray, bool]:
    """The inverse on clearly curved directions, which moves along no others, as descent would."""
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    curved = np.abs(values) > 10 * np.sqrt(eps) * np.abs(values).max()
    vectors /= scale[:, None]
    inverse = (vectors[:, curved] / values[curved]) @ vectors[:, curved].T
    if curved.all():
        return inverse, True
    flat, _ = np.linalg.qr(vectors[:, ~curved])
    return inverse - flat @ (flat.T @ inverse), False
