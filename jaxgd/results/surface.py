"""The result of a grid search."""

from dataclasses import dataclass

import numpy as np

from jaxgd.results import trees
from jaxgd.results.table import Result, Table, number
from jaxgd.results.trees import PyTree


@dataclass(frozen=True, repr=False, eq=False)
class Surface(Result):
    """The cost over a grid, and its lowest point.

    `axes` maps each searched parameter's name to its values, in the order written, and
    `costs[i, j]` is the cost at the i-th value of the first and the j-th of the second. `edges`
    names the axes on which the best point is the smallest or largest value tried. Under
    constraints, `feasible` is like `costs` and marks the cells that meet them, as the best does.
    """

    params: PyTree
    cost: float
    costs: np.ndarray
    axes: dict[str, np.ndarray]
    index: tuple[int, ...]
    on_edge: bool
    edges: tuple[str, ...]
    path: str
    device: str
    feasible: np.ndarray | None = None

    @property
    def message(self) -> str:
        if not self.on_edge:
            return "The best point lies inside the grid."
        return (
            f"The best point lies on the edge of the grid in {', '.join(self.edges)}, so the "
            "minimum may be outside it. Widen the grid, or start minimize from this point."
        )

    def table(self) -> Table:
        def searched(name: str) -> str:
            axis = self.axes.get(name)
            return "fixed" if axis is None else f"{axis.min():.4g} to {axis.max():.4g}"

        facts = {"cost": number(self.cost), "cells": " x ".join(map(str, self.costs.shape))}
        if self.feasible is not None:
            facts["feasible"] = f"{self.feasible.sum():,}"
        facts |= {"path": self.path, "device": self.device}
        rows = ((name, number(best), searched(name)) for name, best in trees.entries(self.params))
        header = ("parameter", "best", "searched")
        return Table("Grid search", facts, header, rows, trees.size(self.params), self.message)
