"""NumPy functions inside a traced program, differentiated by finite differences."""

from jaxgd.program.numeric.function import numeric

__all__ = ["numeric"]
