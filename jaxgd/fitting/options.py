"""The settings of a fit, checked."""

from dataclasses import dataclass
from typing import Any

from jaxgd.errors import InputError, unknown_name
from jaxgd.inputs.arrays import positive_number
from jaxgd.problem.least_squares import LOSSES

MAX_PARAMETERS = 5000  # the covariance alone is then 200 MB


@dataclass(frozen=True)
class Options:
    bounds: Any = None
    noise: str | None = None
    absolute_sigma: bool = False
    loss: str | None = None
    loss_scale: float | None = None
    missing: str = "raise"
    progress: bool | None = None
    device: Any = None
    constraints: Any = None
    centred: bool = True  # whether R-squared compares with the mean, or with zero

    def __post_init__(self) -> None:
        if self.missing not in ("raise", "drop"):
            raise unknown_name("missing =", self.missing, ("raise", "drop"))
        if self.loss is not None and self.loss not in LOSSES:
            raise unknown_name("The loss", self.loss, LOSSES)
        if self.loss is not None and self.noise == "poisson":
            raise InputError("A robust loss is for normal noise. Leave out loss= or noise=.")
        if self.loss_scale is not None:
            positive_number(self.loss_scale, "loss_scale")
            if self.loss is None:
                raise InputError("loss_scale has no effect without loss=, such as loss='huber'.")


def refuse_too_many(size: int) -> None:
    if size > MAX_PARAMETERS:
        raise InputError(
            f"A fit takes up to {MAX_PARAMETERS:,} parameters, not {size:,}, since it holds their "
            "covariance. Use jaxgd.minimize."
        )
