"""What every plot shares: its axes, its colours, and text that stays plain."""

from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxgd.errors import InputError, InputTypeError

# Okabe and Ito's colours for colour-blind readers, less yellow and black, which fade into a page.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9")
RED, BLUE, SKY, GREY = COLOURS[0], COLOURS[1], COLOURS[5], "#8C8C8C"
DASHES = ("-", "--", "-.", ":")
COLOUR_MAP = "viridis"
MAX_LISTED = 12  # entries; a longer legend hides the plot
WIDE = 30  # a ratio of sizes beyond which a linear axis flattens the smaller
MAX_DECADES = 30  # on a symmetric log axis; a squared rounding error is about this far down
TEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"}
)


def require(value: Any, kind: Any, wanted: str) -> None:
    """Refuse a `value` that is not of this `kind`. `wanted` says what would do."""
    if not isinstance(value, kind):
        raise InputTypeError(f"{wanted}, not {type(value).__name__}.")


def axes_for(ax: Any, in_3d: bool = False, height: float | None = None) -> Any:
    """The user's axes, checked, or those of a new figure."""
    if ax is None:
        width, usual = mpl.rcParams["figure.figsize"]
        figure = plt.figure(figsize=(width, height or usual), layout="constrained")
        return figure.add_subplot(projection="3d" if in_3d else None)
    require(ax, Axes, "ax must be one matplotlib Axes")
    if in_3d != (ax.name == "3d"):
        how = "with" if in_3d else "without"
        raise InputError(f"This plot needs an ax made {how} projection='3d'.")
    return ax


def pair_of_axes(ax: Any, roles: str) -> tuple[Axes, Axes]:
    """The user's two axes, checked. `roles` says what each is for."""
    if not isinstance(ax, list | tuple | np.ndarray) or np.size(ax) != 2:
        raise InputTypeError(f"ax must be a pair of matplotlib Axes: {roles}.")
    first, second = map(axes_for, np.ravel(ax))
    return first, second


def line_style(index: int) -> dict[str, Any]:
    """A colour for each line, and a new dash once the colours run out."""
    lap, place = divmod(index, len(COLOURS))
    return {"color": COLOURS[place], "linestyle": DASHES[lap % len(DASHES)]}


def plain(text: object) -> str:
    """`text` escaped, so that matplotlib shows it as written."""
    if mpl.rcParams["text.usetex"]:
        return str(text).translate(TEX_ESCAPES)
    escaped = str(text).replace("$", r"\$") if mpl.rcParams["text.parse_math"] else str(text)
    # A legend leaves out any label that starts with an underscore.
    return " " + escaped if escaped.startswith("_") else escaped


def note(ax: Axes, text: str) -> None:
    """Add a line of text, without a symbol, to the legend to come."""
    ax.plot([], [], linestyle="none", label=plain(text))


def legend(ax: Axes, beside: bool = False) -> None:
    """A legend of whatever has a label, in the emptiest corner or `beside` the axes."""
    if not ax.get_legend_handles_labels()[0]:
        return
    if beside:
        ax.legend(
            loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, frameon=False,
            fontsize="small",
        )  # fmt: skip
    else:
        ax.legend(loc="best", fontsize="small")


def signed_scale(values: np.ndarray, smallest: float) -> dict[str, Any]:
    """Arguments of `set_yscale` that show finite values of either sign, down to `smallest`."""
    largest = float(np.abs(values).max(initial=0))
    if not 0 < smallest < largest / WIDE:
        return {"value": "linear"}
    top = np.log10(largest)
    bottom = np.floor(max(np.log10(smallest), top - MAX_DECADES))
    # Widening the linear part keeps the labels on either side of zero apart.
    return {"value": "symlog", "linthresh": 10**bottom, "linscale": max((top - bottom) / 6, 1)}


def least_size(values: Any) -> float:
    """The smallest magnitude other than zero, or infinity if there is none."""
    sizes = np.abs(values)
    return float(sizes[sizes > 0].min(initial=np.inf))
