"""What the verdict can find at a point."""

import enum
from dataclasses import dataclass

import numpy as np

from jaxgd.verdict.local import Local


class Kind(enum.IntEnum):
    MINIMUM = enum.auto()
    SHORT = enum.auto()
    SADDLE = enum.auto()
    PLATEAU = enum.auto()
    UNBOUNDED = enum.auto()
    NOT_FINITE = enum.auto()
    INFEASIBLE = enum.auto()


class Cause(enum.IntEnum):
    """What was shown beyond the kind. A message gives advice for these and for nothing else."""

    UNKNOWN = enum.auto()
    KINK = enum.auto()  # the minimum lies at one
    CORRELATED = enum.auto()  # the way down lies along a direction that the Hessian lost
    RUNAWAY = enum.auto()  # the cost levels off towards a limit that no finite point reaches
    NO_EFFECT = enum.auto()  # it is level both ways, though the parameters are read
    JUMP = enum.auto()
    SINGULAR = enum.auto()  # its slope grows without end towards a point within the tolerance
    RIDGE = enum.auto()  # the same, on both sides of a curve that the steps cannot follow
    RULE = enum.auto()  # the gradient is not that of the cost


@dataclass(frozen=True)
class Finding:
    """`involved` holds the entries that a cause, a saddle, a fall or a flat valley concerns."""

    kind: Kind
    x: np.ndarray
    local: Local
    left: np.ndarray  # each entry of the step, as a multiple of its tolerance
    better: np.ndarray | None = None  # a lower point, from which a method may go on
    involved: tuple[int, ...] = ()
    cause: Cause = Cause.UNKNOWN
    zeros: tuple[int, int] | None = None  # how many entries are zero, of how many in an L1 penalty

    @property
    def at_kink(self) -> bool:
        return self.cause == Cause.KINK
