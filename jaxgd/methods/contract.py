"""What the loop asks of a method."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array


class State(NamedTuple):
    """The parameters, whether the method has given up or arrived, and what it remembers."""

    x: Array
    done: Array = np.False_
    memory: Any = ()


class Method:
    """A pytree whose leaves are its hyperparameters, so a new value needs no compile.

    An `adaptive` method chooses its own step lengths, and sets `done` when it can go no
    further. That is only its opinion: the verdict checks it.
    """

    name: str
    adaptive: ClassVar[bool] = True
    compiles: ClassVar[bool] = True  # False if its steps use SciPy, and so run only from Python

    def init(self, objective: Any, x: Array) -> State:
        raise NotImplementedError

    def step(self, objective: Any, state: State) -> tuple[State, Array]:
        """The next state, and the cost before the step."""
        raise NotImplementedError

    def has_proof(self, state: State) -> Array:
        """Whether it has shown a minimum at a kink, by more than the verdict could see there."""
        return False

    def gain_left(self, state: State) -> Array:
        """About how much lower the cost can go, if it knows. Zero only once it has arrived."""
        return np.inf

    def duals(self, state: State) -> Any:
        """What it has learnt of the constraints, if it honours them."""
        return None

    def learning_rate(self, state: State) -> float | None:
        return None
