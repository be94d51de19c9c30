"""Frozen results. Each prints as a short table, and `to_dict` makes it plain data."""

from jaxgd.results.fit import Derived, Estimate, Fit, Fits, Interval
from jaxgd.results.report import GradientReport
from jaxgd.results.run import History, Multistart, Run, Snapshot, Status, Sweep
from jaxgd.results.surface import Surface

__all__ = [
    "Derived",
    "Estimate",
    "Fit",
    "Fits",
    "GradientReport",
    "History",
    "Interval",
    "Multistart",
    "Run",
    "Snapshot",
    "Status",
    "Surface",
    "Sweep",
]
