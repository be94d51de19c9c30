"""Starting values drawn at random, on the scales and at the places that the data suggest."""

import numpy as np

from jaxgd.fitting.starts.magnitudes import Magnitudes
from jaxgd.problem.bounds import Bounds

NEGATIVE = 0.25  # of the draws: most models are written for positive parameters
AS_MEANT = 0.8  # of the draws of a place or a frequency. The rest are of any scale
MOST_DECADES = 8  # a value nearer to zero than this, beside the largest, is zero in effect


def draw(
    found: Magnitudes,
    entry: int,
    count: int,
    points: int,
    box: Bounds | None,
    random: np.random.Generator,
) -> np.ndarray:
    """Values for one parameter of a model of so many `points`."""
    finest = np.log10(points) + 0.3  # decades from the range of the data down to their spacing
    widest = max(min(found.decades, MOST_DECADES), finest) + 1
    reach = random.choice([1, finest, widest], count, p=[0.45, 0.4, 0.15])
    others = random.choice([0, 0, *found.data, *np.negative(found.data)], count)
    trusted = random.random(count) < (0.95 if found.is_known[entry] else 0.3)
    logs = np.where(trusted, found.sizes[entry], others) + reach * random.uniform(-1, 1, count)
    values = 10**logs * np.where(random.random(count) < NEGATIVE, -1, 1)
    is_meant = random.random(count) < AS_MEANT
    if (wave := found.waves.get(entry)) is not None:
        # Up to two points to a period: evenly, since every peak of a spectrum is as narrow.
        most, shares = np.pi * points, random.random(count)
        phases = np.where(random.random(count) < 0.75, most * (1 - shares), most**shares)
        rest = wave.powers @ found.sizes - wave.powers[entry] * found.sizes[entry] + wave.offset
        values = np.where(is_meant, 10 ** ((np.log10(phases) - rest) / wave.powers[entry]), values)
    elif (places := found.places.get(entry)) is not None:
        places = np.unique(places)
        among = np.interp(random.uniform(0, len(places) - 1, count), np.arange(len(places)), places)
        values = np.where(is_meant, among, values)
    return values if box is None else _within(values, box.low[entry], box.high[entry], random)


def _within(values: np.ndarray, low: float, high: float, random: np.random.Generator) -> np.ndarray:
    def is_outside(values: np.ndarray) -> np.ndarray:
        return (values < low) | (values > high)

    values = np.where(is_outside(values), -values, values)
    if np.isfinite(high - low):
        is_even = is_outside(values) | (random.random(len(values)) < 0.2)
        return np.where(is_even, random.uniform(low, high, len(values)), values)
    return np.where(
        is_outside(values), low + abs(values) if low > -np.inf else high - abs(values), values
    )
