import jax.numpy as jnp
import numpy as np
from scipy import stats

TIGHT = {"xtol": 1e-14, "ftol": 1e-14}


def decay(t, height, rate):
    return height * jnp.exp(-rate * t)


def numpy_decay(t, height, rate):
    return height * np.exp(-rate * t)


def is_about(hits, chance):
    """Whether so many of the trials could well be hits, at that chance for each."""
    return stats.binomtest(int(np.sum(hits)), np.size(hits), chance).pvalue > 0.002
