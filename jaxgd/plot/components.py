"""`gradients`: a gradient check, component by component."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxgd.plot import canvas, tracks
from jaxgd.results import GradientReport, trees

MAX_ROWS = 12  # whose names fit down the side of one figure
ROW_INCHES, FRAME_INCHES = 0.5, 1.1  # a row holds its marks and a line of text
NEGLIGIBLE = 1e-6  # of the largest component; an axis that reached lower would magnify rounding
# Shapes that nest, so that three equal values still show as three.
MARKS: dict[str, dict[str, Any]] = {
    "autodiff": {"marker": "o", "ms": 11, "mfc": "none", "mew": 1.5, "color": canvas.BLUE},
    "analytic": {"marker": "x", "ms": 7, "mew": 2, "color": canvas.RED},
    "numeric": {"marker": "|", "ms": 15, "mew": 1, "color": canvas.GREY},
}


def gradients(report: GradientReport, ax: Axes | None = None) -> Axes:
    """Draw the result of `check_gradient`: a row for each component, the wrong ones shaded.

    Where the gradients agree, their marks coincide. Of many components, the wrong ones come first.
    """
    canvas.require(report, GradientReport, "plot.gradients takes a result of check_gradient")
    sources = [source for source in MARKS if getattr(report, source) is not None]
    wrong, total, is_own_figure = set(report.wrong), trees.size(report.params), ax is None
    names, values = _rows(report, sources)
    ax = canvas.axes_for(ax, height=FRAME_INCHES + ROW_INCHES * len(names))

    rows = np.arange(len(names))
    for source, column in zip(sources, tracks.drawable(values).T):
        ax.plot(column, rows, linestyle="none", label=source, **MARKS[source])
    ax.set_yticks(rows, [canvas.plain(name) + " (wrong)" * (name in wrong) for name in names])

    finite = values[np.isfinite(values)]
    smallest = canvas.least_size(
        finite[np.abs(finite) > NEGLIGIBLE * np.abs(finite).max(initial=0)]
    )
    ax.set_xscale(**canvas.signed_scale(finite, smallest))
    ax.axvline(0, color=canvas.GREY, linewidth=0.6, linestyle=":", zorder=0)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.margins(x=0.1)
    for row, name in enumerate(names):
        if name in wrong:
            _flag(ax, row, dict(zip(sources, values[row])))
    part = f" ({len(names)} of {total:,} components)" if total > len(names) else ""
    ax.set_xlabel(f"derivative of the cost{part}")
    ax.set_title(report.table().title + (f" ({report.cause})" if report.cause else ""))
    canvas.legend(ax, beside=is_own_figure)
    return ax


def _flag(ax: Axes, row: int, values: dict[str, float]) -> None:
    """Shade a wrong row and spell out its values, which may be too close to see apart, or NaN."""
    ax.axhspan(row - 0.47, row + 0.47, color=canvas.RED, alpha=0.15, linewidth=0)
    ax.get_yticklabels()[row].set(color=canvas.RED, fontweight="bold")
    if np.isnan(values["numeric"]):  # the component had no difference of its own
        del values["numeric"]
    text = ", ".join(f"{source} {value:.6g}" for source, value in values.items())
    place = ax.get_yaxis_transform()
    ax.text(0.02, row + 0.44, text, transform=place, va="bottom", fontsize="x-small")


def _rows(report: GradientReport, sources: list[str]) -> tuple[list[str], np.ndarray]:
    """The names to show, and a row of values for each."""
    wrong = set(report.wrong)

    def every() -> Any:
        for row in zip(*(trees.entries(getattr(report, source)) for source in sources)):
            yield row[0][0], [float(value) for _, value in row]

    rows = every()
    if wrong and trees.size(report.params) > MAX_ROWS:
        rows = itertools.chain(
            (row for row in every() if row[0] in wrong),
            (row for row in every() if row[0] not in wrong),
        )
    names, values = zip(*itertools.islice(rows, MAX_ROWS))
    return list(names), np.array(values)
