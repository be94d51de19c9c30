"""`fit_many`: one model on many data sets."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd.descent.progress import Progress
from jaxgd.descent.request import interrupt, warn
from jaxgd.fitting.batches.datasets import Datasets, read_datasets
from jaxgd.fitting.batches.starts import starts_by_label
from jaxgd.fitting.batches.workload import UNSEARCHED, Workload
from jaxgd.fitting.grouped.long_table import LongTable, read_long_table
from jaxgd.fitting.options import Options, refuse_too_many
from jaxgd.problem.problem import refuse_tracers
from jaxgd.results import Fits
from jaxgd.runtime import devices


def fit_many(
    model: Callable[..., Any],
    x: Any,
    ys: Any,
    start: Any = None,
    sigma: Any = None,
    *,
    sigma_x: Any = None,
    by: Any = None,
    absolute_sigma: bool = False,
    noise: str | None = None,
    bounds: Any = None,
    loss: str | None = None,
    loss_scale: float | None = None,
    missing: str = "raise",
    progress: bool | None = None,
    device: Any = None,
) -> Fits:
    """What `fit` gives for each row of `ys`, computed many at a time.

    `x`, `sigma` and `sigma_x` are shared, unless they have the shape of `ys`. A parameter's start
    is shared, unless it has a value for each row. A data set that cannot be fitted gets its own
    status and message and spoils no other; one warning counts them.

    With `by`, a column of labels, `x`, `ys` and `sigma` are columns of a long table, and each group
    of rows is a data set.

    >>> fits = fit_many(lambda x, a: a * x, [1, 2], [[2, 4], [3, 6]], {"a": 1})
    >>> fits.params["a"].round(6).tolist()
    [2.0, 3.0]
    """
    refuse_tracers("fit_many", [x, ys, start])
    own = [array for array in (ys, x, sigma) if isinstance(array, jax.Array)]
    if (
        device is None
        and (sharding := devices.sharding_of(own)) is not None
        and not devices.is_mesh(sharding)
    ):
        (device,) = devices.devices_of(sharding)
    options = Options(bounds, noise, absolute_sigma, loss, loss_scale, missing, progress, device)
    datasets: Datasets | LongTable
    if by is None:
        read, starts, datasets = read_datasets(model, x, ys, start, sigma, sigma_x, options)
    else:
        table = read_long_table(x, ys, sigma, by, options, sigma_x)
        read, starts = starts_by_label(model, start, bounds, table.groups)
        read, datasets = table.settled(read), table
    refuse_too_many(read.layout.size)
    work = Workload(read, starts, datasets, options)
    try:
        with Progress(len(datasets), "fit", progress) as bar:
            work.run(bar)
    except KeyboardInterrupt:
        interrupt(work.result())
    fits = work.result()
    if (failed := np.flatnonzero(~fits.converged)).size:
        warn(
            f"{failed.size:,} of {len(fits):,} fits did not converge; see `status` and `message`. "
            f"The first is data set {fits.source.labels[failed[0]]}: {fits.message[failed[0]]}"
        )
    if unsearched := list(work.remarks.values()).count(UNSEARCHED):
        warn(f"{unsearched:,} of {len(fits):,} fits may be at a poor minimum.{UNSEARCHED}")
    return fits
