"""`uncertainty`: standard errors for a run whose cost is a negative log-likelihood."""

from jaxgd.descent.request import judged
from jaxgd.errors import InputError, InputTypeError
from jaxgd.fitting.fit import MAX_PARAMETERS
from jaxgd.fitting.uncertainty import estimate_fields
from jaxgd.results import Estimate, Run, Status
from jaxgd.verdict.verdict import examine


def uncertainty(run: Run) -> Estimate:
    """Standard errors from the inverse Hessian at the minimum of `run`.

    The cost must be the negative log-likelihood summed over the observations. A mean would make
    the errors too large by the square root of their number.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda mean: ((mean - 3) / 0.5) ** 2 / 2, 0)
    >>> round(uncertainty(run).stderr, 6)
    0.5
    """
    if not isinstance(run, Run):
        raise InputTypeError(
            f"uncertainty takes the result of minimize, not a {type(run).__name__}."
        )
    if not run.converged:
        raise InputError(f"Errors have meaning only at a minimum. {run.message}")
    problem = run.checkpoint.request.traced(run.params)
    if problem.layout.size > MAX_PARAMETERS:
        raise InputError(f"A covariance is limited to {MAX_PARAMETERS:,} parameters.")
    objective = judged(problem)
    finding = examine(
        objective, problem.start, run.checkpoint.run_state.start, dense=MAX_PARAMETERS
    )
    if finding.at_kink:
        raise InputError("The minimum lies at a kink, where curvature gives no errors.")
    message = "Errors are from the Hessian, with the cost as a negative log-likelihood."
    fields = estimate_fields(objective, problem.layout, finding, 1.0, message)
    return Estimate(**fields, converged=True, status=Status.CONVERGED)
