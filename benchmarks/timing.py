"""The method: warm up, then alternate the two sides and take the best time of each."""

import math
import statistics
import time

import jax


def once(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def best(*functions, seconds=1.0):
    """The best repeat time of each function. Slow ones get two turns, quick ones up to 50."""
    for function in functions:
        function()
    rounds = [[once(function) for function in functions]]
    for _ in range(min(max(int(seconds / sum(rounds[0])), 1), 50)):
        rounds.append([once(function) for function in functions])
    return [min(times) for times in zip(*rounds)]


def report(work, peer, ours, theirs, target=None):
    """Print a row, and return its ratio. `target` is the least ratio that is aimed for."""
    ratio = theirs / ours
    print(f"  {work:<44}{ours * 1e3:>10.2f} ms  {peer:<24}{theirs * 1e3:>11.2f} ms", end="")
    print(f"{ratio:>11.2f}x{_against(ratio, target)}", flush=True)
    return ratio


def compare(work, peer, ours, theirs, target=None, scale=1, seconds=1.0):
    """`scale` multiplies the time of a peer that was given only part of the work."""
    ours_time, their_time = best(ours, theirs, seconds=seconds)
    return report(work, peer, ours_time, their_time * scale, target)


def mean_ratio(work, ratios, target):
    mean = statistics.geometric_mean(ratios) if ratios else math.nan
    print(f"  {work + ', geometric mean':<97}{mean:>11.2f}x{_against(mean, target)}", flush=True)


def _against(ratio, target):
    return (
        "" if target is None else f"  target {target:.3g}x{'' if ratio >= target else ', MISSED'}"
    )
