"""The exceptions and warnings that jaxgd raises."""

import difflib
from collections.abc import Iterable
from typing import Any


class JaxgdError(Exception):
    """The base of every jaxgd error."""


class InputError(JaxgdError, ValueError):
    """An argument has a value that cannot be used."""


class InputTypeError(JaxgdError, TypeError):
    """An argument is of a kind that cannot be used."""


class CostError(InputError, TypeError):
    """The cost or model does something that JAX cannot trace, or returns the wrong thing."""


class NotFiniteError(InputError):
    """The data, or the cost or its gradient at the start, holds NaN or infinity."""


class FitError(JaxgdError, RuntimeError):
    """A fit did not reach a minimum. `fit` is the partial result."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the work. `run` is the result so far."""

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run


class ConvergenceWarning(RuntimeWarning):
    """A descent fell short of a minimum. The result's `message` says why."""


def unknown_name(what: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest known one."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {listed}."
    return InputError(f"{what} {name!r} is not known. {hint}")
