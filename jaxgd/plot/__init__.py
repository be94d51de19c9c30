"""Results on matplotlib axes.

Each function takes an optional `ax` and returns what it drew on. None calls `show` or changes
`rcParams`.
"""

from jaxgd.plot.components import gradients
from jaxgd.plot.curves import history, parameters
from jaxgd.plot.fitted import fit
from jaxgd.plot.landscape import surface
from jaxgd.plot.movie import animate

__all__ = ["animate", "fit", "gradients", "history", "parameters", "surface"]
