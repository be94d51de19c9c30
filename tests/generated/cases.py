"""Seeded costs and models, as source text, so that one that fails can be pasted and run."""

import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Each side of the sizes at which sums are folded, rows go in blocks, and blocks are sampled.
FEW_ROWS = (1, 7, 8, 9, 15, 16, 32, 33, 63, 64, 300)
MANY_ROWS = (2048, 2049, 4096, 4097, 16_384, 16_385, 32_767, 32_768, 99_999, 100_000)
ARGUMENTS = "x, t, h, bad, i, j, mask, g, M"
GROUPS = 4

# All that NumPy has as a ufunc, by the types that it takes.
UFUNCS = {
    name: ufunc
    for name in dir(jnp)
    if isinstance(ufunc := vars(np).get(name), np.ufunc) and ufunc.signature is None
}
SPECIAL = {
    "ldexp": "jnp.ldexp({0}, g)",
    "frexp": "jnp.frexp({0})[0]",
    "modf": "jnp.modf({0})[0]",
    "divmod": "sum(jnp.divmod({0}, 0.75))",
    "nextafter": "{0} * jnp.nextafter(x, t)",  # which have no derivative
    "spacing": "({0} + jnp.spacing(t))",
    "bitwise_count": "{0} * jnp.bitwise_count(g)",
    **{name: f"{{0}} * jnp.{name}(g)" for name in ("invert", "bitwise_not", "bitwise_invert")},
    **{name: f"jnp.{name}({{0}})" for name in ("sinc", "i0", "real", "angle", "nan_to_num")},
    "imag": "jnp.imag(jnp.exp(1j * {0}))",
    "round": "jnp.round({0}, 1)",
    "clip": "jnp.clip({0}, -0.5, 1)",
    "interp": "jnp.interp({0}, np.arange(-2.0, 2), np.array([1.0, 0, 2, -1]))",
    "polyval": "jnp.polyval(w, {0})",
}
POSITIVE, UNIT, MODEST = "(0.5 + {0} ** 2)", "(0.9 * jnp.sin({0}))", "(3 * jnp.tanh({0}))"
DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "reciprocal"), POSITIVE),
    **dict.fromkeys(("pow", "power", "float_power"), "(1.5 + jnp.sin({0}))"),
    **dict.fromkeys(("asin", "acos", "atanh", "arcsin", "arccos", "arctanh", "tan"), UNIT),
    **dict.fromkeys(("acosh", "arccosh"), "(1.5 + {0} ** 2)"),
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh", "i0"), MODEST),
}
DIVIDING = {"divide", "true_divide", "floor_divide", "mod", "remainder", "fmod"}


def _form(name, ufunc):
    if name in DIVIDING:
        return f"jnp.{name}({{0}}, 0.5 + {{1}} ** 2)"
    if "dd->d" in ufunc.types or "d->d" in ufunc.types:
        return f"jnp.{name}({', '.join(['{0}', '{1}'][: ufunc.nin])})"
    if "dd->?" in ufunc.types or "d->?" in ufunc.types:
        return f"jnp.where(jnp.{name}({', '.join(['{0}', '{1}'][: ufunc.nin])}), a, h * b)"
    return f"{{0}} * jnp.{name}(g + 2, 3)"


ELEMENTWISE = {name: _form(name, ufunc) for name, ufunc in sorted(UFUNCS.items())} | SPECIAL
ARITHMETIC = ["({0} + {1})", "({0} - {1})", "({0} * {1})", "({0} / t)", "{0} ** 2", "{0} ** 3"]
OTHERS = [
    *(f"jax.nn.{name}({{0}})" for name in ("relu", "sigmoid", "softplus", "gelu", "elu")),
    *(f"jax.scipy.special.{name}({POSITIVE})" for name in ("gammaln", "digamma", "erf", "erfc")),
    "jax.scipy.special.xlogy(1.0 * mask, 0.5 + {0} ** 2)",
    "jax.scipy.special.log_ndtr({0})",
    "t ** jnp.tanh({0})",
    "with_jvp({0})",
    "with_vjp({0})",
    "{0} * lax.stop_gradient({1})",
    "jax.checkpoint(lambda v: jnp.sin(v) * b)({0})",
    "jax.jit(lambda v: v * t - a)({0})",
    "lax.cond(a > 0, jnp.cos, lambda v: v * b, {0} + x)",
    "lax.fori_loop(0, 3, lambda k, v: jnp.sin(v) * a + k, {0} + x)",
    "lax.scan(lambda v, c: (v * jnp.tanh(c) + t, None), {0} + x, w)[0]",
]
MIXING = [
    "jnp.cumsum({0} + x) / len(x)",
    "({0} - jnp.mean({1}))",
    "({0} + x)[::-1]",
    "jnp.roll({0} + x, 1)",
    "jax.nn.softmax({0} + x)",
    f"jax.ops.segment_sum({{0}} + x, g, {GROUPS})[g] / len(x)",
    "M @ (({0} + x) @ M) / len(x)",
    "lax.scan(lambda s, v: (0.5 * s + v, s * b), a, {0} + x)[1]",
]
LINEAR = ["a * x", "(b + h)", "(M @ w)", "u[g]", "(a * h - b)", "(M * w).sum(1)", "b * mask"]
LINEAR += ["jnp.tile(w, (2, 1))[0] @ M.T", "M[:, 1] * w[2]", "jnp.take(u, g) * t"]
CURVED = ["jnp.tanh(M @ jnp.outer(w, u)) @ u", "jax.nn.logsumexp(M * w, axis=1)", "t ** a"]
# Exact at the start of a case with ties, where all the parameters are halves.
TIES = [
    *(f"a * (h * b {test} a)" for test in ("<", "<=", "==", "!=", ">=", ">")),
    "b * ((g + 1.0) ** (a / a * 2) >= (g + 1) * (g + 1))",
    "jnp.maximum(h, a)",
    "jnp.abs(h - b)",
    "b * jnp.floor(3 * h * a / 3)",
    "b * (h * a).astype(int)",
    "a * jnp.sqrt(1 - t / t.max())",
    "jnp.max(h * a) * x",
]
NOT_FINITE = [
    "a * jnp.nan_to_num(bad, posinf=2, neginf=-2)",
    "jnp.where(jnp.isfinite(bad), h, b)",
    "jnp.fmin(jnp.fmax(bad, a), 3)",
    "b * (bad * a > 0.3)",
    "jnp.where(bad == bad, jnp.tanh(a + jnp.where(bad == bad, bad, 0)), b)",
    "jnp.where(jnp.isfinite(bad), a * bad, 0)",  # its gradient is NaN, and its value is not
    "jnp.zeros_like(x) * jnp.sqrt(a + 1)",
    "(jnp.log(b + 1.25) - jnp.log(b + 1.25) + x)",
    "0 * (x / (a + 2))",
]
INTEGERS = ["i", "(i - j)", "(i * j)", "jnp.abs(i - j)", "(i + j) // 3", "(-i)", "(i * 300)"]
INTEGERS += ["i ** 2", "jnp.maximum(i - j, 0)", "(i - i.max())", "jnp.where(mask, i + j, j)"]
INTEGERS += [
    "(1 * (i > j))",
    "(mask * i * 7)",
    "jnp.sum(mask)",
    "(i[::-1] + i)",
    "(1 * (i + j > 120))",
]
OF_INTEGERS = [
    "a * {0} / 255",
    "jnp.sin({0}) * b",
    "jnp.log1p(jnp.abs({0} * 1)) * a",
    "{0} * b / 99",
]
SQUARES = ["jnp.sum({0} ** 2)", "jnp.mean(jnp.square({0}))", "jnp.vdot({0}, {0} * t)"]
TOTALS = [
    *SQUARES,
    *("jnp.sum({0})", "jnp.mean(jnp.abs({0}))", "jnp.max({0})", "jnp.min({0})", "jnp.var({0})"),
    *("jnp.linalg.norm({0})", "jax.nn.logsumexp({0})", "jnp.nansum({0})", "{0} @ t"),
    *("jnp.mean({0}, where=g > 0)", "jnp.log1p(jnp.mean({0} ** 2))", "jnp.median({0})"),
    f"jnp.sum(jnp.zeros({GROUPS}, x.dtype).at[g].add({{0}}.astype(x.dtype)) ** 2)",
    "jnp.sum(jnp.sin(({0} * M.T) @ M / len(x)))",
]


@jax.custom_jvp
def with_jvp(v):
    return jnp.tanh(v)


with_jvp.defjvp(lambda v, dv: (with_jvp(*v), dv[0] / jnp.cosh(jnp.clip(v[0], -20, 20)) ** 2))


@jax.custom_vjp
def with_vjp(v):
    return jnp.arctan(v)


with_vjp.defvjp(lambda v: (with_vjp(v), v), lambda v, cotangent: (cotangent / (1 + v * v),))


@dataclass
class Case:
    """`expression` reads the parameters a, b, w and u, and the data in `ARGUMENTS`."""

    expression: str
    start: dict
    data: tuple

    def __post_init__(self):
        scope = {"jax": jax, "jnp": jnp, "np": np, "lax": lax}
        scope |= {"with_jvp": with_jvp, "with_vjp": with_vjp}
        self._function = eval(f"lambda a, b, w, u, {ARGUMENTS}: {self.expression}", scope)

    def __repr__(self):
        types = self.data[0].dtype, self.data[4].dtype
        return f"{self.expression} on {len(self.data[0])} rows of {types} from {self.start}"

    def cost(self, p, *data):
        return self._function(p["a"], p["b"], p["w"], p["u"], *data)

    def of_two(self, a, b, *data):
        """With the other parameters at their start."""
        return self._function(a, b, *jax.device_put((self.start["w"], self.start["u"])), *data)

    @property
    def eps(self):
        return np.finfo(self.data[0].dtype).eps

    @property
    def wide_data(self):
        """With integers that cannot wrap, and that JAX turns into float64, as NumPy does."""
        return jax.device_put([a.astype(int) if a.dtype.kind in "iu" else a for a in self.data])


def _rows(draw, depth, mixes):
    """An expression with a value for each row."""
    if not depth:
        kind = draw.choices([LINEAR, CURVED, TIES, NOT_FINITE, INTEGERS], [12, 2, 3, 1, 3])[0]
        leaf = draw.choice(kind)
        return f"({draw.choice(OF_INTEGERS).format(leaf) if kind is INTEGERS else leaf})"
    parts = _rows(draw, depth - 1, mixes), _rows(draw, draw.randrange(depth), mixes)
    kind = draw.choices([ELEMENTWISE, ARITHMETIC, OTHERS, MIXING], [8, 5, 3, 1.5 * mixes])[0]
    if kind is not ELEMENTWISE:
        return f"({draw.choice(kind).format(*parts)})"
    return _applied(draw.choice(list(ELEMENTWISE)), *parts, is_inside=draw.random() < 0.9)


def _applied(name, first, second, is_inside=True):
    """Unless `is_inside`, the argument may leave the function's domain."""
    domain = DOMAINS.get(name, "{0}") if is_inside else "{0}"
    return f"({ELEMENTWISE[name].format(domain.format(first), second)})"


def _case(expression, draw, rows=None, may_be_single=True):
    rows = rows or draw.choice(MANY_ROWS if draw.random() < 0.2 else FEW_ROWS)
    floats = np.float32 if may_be_single and draw.random() < 0.15 else np.float64
    integers = draw.choice([np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
    rng = np.random.default_rng(draw.getrandbits(32))

    def numbers(*shape, halves=False):
        values = rng.normal(size=shape)
        return np.asarray(np.round(2 * values) / 2 if halves else values, floats)

    has_ties = draw.random() < 0.3
    shapes = {"a": (), "b": (), "w": (3,), "u": (GROUPS,)}
    start = {name: numbers(*shape, halves=has_ties) for name, shape in shapes.items()}
    bad = np.where(rng.random(rows) < 0.3, rng.choice([np.nan, np.inf, -np.inf], rows), 1)
    data = numbers(rows), rng.uniform(0.5, 2, rows).astype(floats), numbers(rows, halves=True)
    data += ((bad * numbers(rows)).astype(floats), *rng.integers(0, 128, (2, rows), integers))
    data += rng.random(rows) < 0.5, rng.integers(0, GROUPS, rows), numbers(rows, 3)
    return Case(expression, start, data)


def cost(seed, rows=None):
    draw = random.Random(seed)
    if draw.random() < 0.12:  # a quadratic, unless its last part spoils that
        parts = [*draw.sample(LINEAR, 2), draw.choice(["x", "jnp.log(t)", _rows(draw, 0, True)])]
        terms = [draw.choice(SQUARES).format(f"({' - '.join(parts)})")]
    else:
        parts = [_rows(draw, draw.randint(1, 3), True) for _ in range(draw.randint(1, 2))]
        terms = [draw.choice(TOTALS).format(f"({part} - x)") for part in parts]
    return _case(" + ".join([*terms, "0.1 * a * b"]), draw, rows)


def model(seed):
    draw = random.Random(f"model {seed}")
    expression = f"{_rows(draw, draw.randint(1, 2), True)} + a * x + b"
    case = _case(expression, draw, draw.choice([*FEW_ROWS[1:], 2048, 2049, 16_385]), False)
    np.nan_to_num(case.data[3], copy=False, posinf=9, neginf=-9)  # a fit refuses such an x
    return case


def tour(names):
    """A cost with each of these elementwise functions, inside its domain."""
    terms = (_applied(name, "(a * x + b)", "(b * t)") for name in names)
    weighted = " + ".join(f"{1 + k / 7:.3f} * {term}" for k, term in enumerate(terms))
    return _case(f"jnp.mean(({weighted}) * t)", random.Random(1), 33, may_be_single=False)
