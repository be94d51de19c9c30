"""The result of a gradient check."""

import itertools
from dataclasses import dataclass

from jaxgd.results import trees
from jaxgd.results.table import Result, Table, number
from jaxgd.results.trees import PyTree


@dataclass(frozen=True, repr=False, eq=False)
class GradientReport(Result):
    """Three gradients side by side at `params`, each in the structure of the parameters.

    `analytic` is None without a formula. With many parameters `numeric` is NaN for those that were
    only checked together, along random directions. `wrong` names the components that disagree,
    here or at a point nearby, and `cause` is one of "sign", "factor", "swapped", "missing term",
    "formula", "custom rule", "kink" and "not finite", or None when there is nothing to report.
    """

    ok: bool
    params: PyTree
    autodiff: PyTree
    analytic: PyTree | None
    numeric: PyTree
    wrong: tuple[str, ...]
    cause: str | None
    message: str

    def table(self) -> Table:
        columns = {"autodiff": self.autodiff, "analytic": self.analytic, "numeric": self.numeric}
        columns = {name: tree for name, tree in columns.items() if tree is not None}
        wrong = set(self.wrong)

        def rows(flag: str) -> "itertools.chain[tuple[str, ...]]":
            return itertools.chain(
                (row[0][0], *(number(value) for _, value in row), flag)
                for row in zip(*map(trees.entries, columns.values()))
                if (row[0][0] in wrong) == bool(flag)
            )

        title = f"Gradient check: {'ok' if self.ok else 'not ok'}"
        wrong_first = itertools.chain(rows("WRONG") if wrong else (), rows(""))
        header = ("parameter", *columns, "")
        return Table(title, {}, header, wrong_first, trees.size(self.params), self.message)
