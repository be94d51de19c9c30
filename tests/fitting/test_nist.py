import contextlib
from inspect import Parameter, Signature

import numpy as np
import pytest

import jaxgd
from tests import nist

pytestmark = pytest.mark.skipif(not nist.FOLDER.exists(), reason="needs ../shared/nist")


@pytest.mark.parametrize("name", nist.NONLINEAR)
def test_nonlinear_problems_reach_six_digits_from_both_starts_in_any_units(name):
    data, model = nist.read(name), nist.NONLINEAR[name]
    size = len(data.params)
    for units, y_unit in ((np.ones(size), 1.0), (10.0 ** np.resize([7, -9, 3], size), 1e-11)):

        def in_units(x, *params):
            x, units, y_unit = x
            return y_unit * model(x, *(p / unit for p, unit in zip(params, units)))

        for start in data.starts:
            fit = jaxgd.fit(in_units, (data.x, units, y_unit), y_unit * data.y, start * units)
            assert nist.digits(fit.params / units, data.params) >= 6
            if name != "Lanczos1":  # its residuals are rounding, so float64 cannot give its errors
                assert nist.digits(fit.stderr / units, data.stderr) >= 4


@pytest.mark.parametrize("name", nist.LINEAR)
def test_linear_problems_reach_seven_digits(name):
    data = nist.read(name)
    is_polynomial = data.x.ndim == 1 and len(data.params) > 2
    x = data.x[:, None] ** np.arange(1, len(data.params)) if is_polynomial else data.x
    fit = jaxgd.regress(x, data.y, intercept="NoInt" not in name)
    assert nist.digits(list(fit.params.values()), data.params) >= 7
    if data.stderr.all():
        assert nist.digits(list(fit.stderr.values()), data.stderr) >= 6


@pytest.mark.parametrize(
    ("units", "y_unit", "least"), [([1], 1.0, 27), ([1e3, 1e-4, 1e2], 1e-5, 26)]
)
def test_nonlinear_problems_need_no_start(units, y_unit, least):
    def reaches_minimum(name):
        data, model = nist.read(name), nist.NONLINEAR[name]
        scales = np.resize(units, len(data.params))

        def in_units(x, **params):
            return y_unit * model(x, *(p / unit for p, unit in zip(params.values(), scales)))

        text = (nist.FOLDER / "nonlinear" / f"{name}.dat").read_text()
        certified = float(text.partition("Residual Sum of Squares:")[2].split()[0])
        names = ["x", *(f"b{i}" for i in range(len(scales)))]
        in_units.__signature__ = Signature([Parameter(n, Parameter.KEYWORD_ONLY) for n in names])
        with contextlib.suppress(jaxgd.FitError):
            found = jaxgd.fit(in_units, data.x, y_unit * data.y).chi_square / y_unit**2
            return found <= certified * (1 + 1e-6) + 1e-20

    assert sum(filter(None, map(reaches_minimum, nist.NONLINEAR))) >= least
