"""The result of `compare`."""

from dataclasses import dataclass

from jaxgd.results.table import Result, Table


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
    """Two fits of the same data. Each pair holds the first fit's figure, and then the second's.

    `test` is "F" or "likelihood ratio". `p_value` is the chance that the richer model would gain so
    much if the simpler one were right. Where there is no test, all three are None.
    """

    parameters: tuple[int, int]
    chi_square: tuple[float, float]
    aic: tuple[float, float]
    bic: tuple[float, float]
    test: str | None
    statistic: float | None
    p_value: float | None
    message: str

    def table(self) -> Table:
        columns = zip(("first", "second"), self.parameters, self.chi_square, self.aic, self.bic)
        rows = [(name, str(count), *(f"{v:.6g}" for v in rest)) for name, count, *rest in columns]
        facts = {} if self.test is None else {self.test: f"{self.statistic:.4g}"}
        facts |= {} if self.p_value is None else {"p-value": f"{self.p_value:.2g}"}
        header = ("fit", "parameters", "chi-square", "AIC", "BIC")
        return Table("Comparison", facts, header, rows, 2, self.message)
