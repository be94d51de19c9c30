import jax.numpy as jnp

import jaxgd
from jaxgd.inputs.layout import read_start
from jaxgd.program.tracing import scalar_cost, trace_user


def seen(expression, *args):
    """What `expression(*args)` comes to inside a cost, through the public call."""
    return jaxgd.minimize(lambda p, *a: (p - expression(*a)) ** 2, 0, args).params


def value(cost, params, *args, **options):
    """The reference program's value at `params`, which is quicker than a whole run."""
    layout, x = read_start(params)
    names = [f"arg{i}" for i in range(len(args))]
    trace = trace_user(scalar_cost(cost), layout, args, names, "cost", **options)
    return float(trace.function(*layout.leaves(jnp.asarray(x)))[0])


def traced(expression, *args, **options):
    return value(lambda p, *a: p * expression(*a), 1.0, *args, **options)
