"""The bootstrap's resamples: drawing them, sharing them out, and lining up their estimates."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from fastem._data.in_memory import InMemory
from fastem._errors import warn
from fastem._kernels.runtime.side_by_side import side_by_side
from fastem._typing import Array

Estimates = dict[str, Array]

_MOST_BATCHED, _BATCH_CELLS = 64, 2**16  # the resamples in one batch, and the numbers in them


def are_counts(rows: InMemory) -> bool:
    """Whether the weights are whole numbers, which stand for copies of the rows."""
    return bool((rows.weights == rows.weights.round()).all()) and rows.total_weight < 2**53


def in_batches(
    batch: Callable[[int, int], Any],
    n_resamples: int,
    rows: InMemory,
    rng: np.random.Generator,
    is_compiled: bool,
) -> list[Any]:
    """`batch(size, seed)` for each. The results do not depend on the number of threads."""
    n_cells = max(rows.n_rows, round(rows.total_weight) * are_counts(rows)) * rows.n_features
    step = min(_MOST_BATCHED, 1 + _BATCH_CELLS // n_cells)
    sizes = [min(step, n_resamples - start) for start in range(0, n_resamples, step)]
    jobs = list(zip(sizes, rng.integers(2**31, size=len(sizes)).tolist(), strict=True))
    return side_by_side(batch, jobs) if is_compiled else [*itertools.starmap(batch, jobs)]


def resampled_weights(rows: InMemory, size: int, rng: np.random.Generator) -> Array:
    """Each resample has the rows' own total weight."""
    weights, total, n_rows = rows.weights, rows.total_weight, rows.n_rows
    if are_counts(rows) and total > n_rows:
        return rng.multinomial(round(total), weights / total, size).astype(np.float64)
    drawn = rng.integers(n_rows, size=(size, n_rows)) + n_rows * np.arange(size)[:, None]
    found = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape) * weights
    return found * (total / found.sum(axis=1, keepdims=True))


def check_failures(values: Array) -> Array:
    """Which resamples could be fitted."""
    are_sound = ~np.isnan(values)
    message = f"{np.sum(~are_sound)} of {len(values)} resamples gave a singular covariance"
    if 2 * are_sound.sum() <= len(values):
        raise ValueError(f'{message}. Try reg_covar="auto", or fewer components.')
    if not are_sound.all():
        warn(f'{message}, and were left out. reg_covar="auto" would keep them.', RuntimeWarning)
    return are_sound


def match_components(resamples: Estimates, estimates: Estimates) -> None:
    """Put each resample's components in the order that brings them nearest to the model's.

    Each estimate is measured in its median deviation, which a few swapped resamples do not move.
    """
    size = len(estimates["weights"])
    own = np.hstack([estimates[name].reshape(size, -1) for name in resamples])
    found = np.dstack([each.reshape(len(each), size, -1) for each in resamples.values()]) - own
    deviations = np.median(np.abs(found), axis=0)
    scales = np.divide(1, deviations, out=np.zeros(own.shape), where=deviations > 1e-12 * abs(own))
    costs = np.stack(
        [np.abs((found + (own - own[k])) * scales[k]).sum(axis=2) for k in range(size)], axis=1
    )
    for index in np.flatnonzero((costs.argmin(axis=2) != np.arange(size)).any(axis=1)):
        order = linear_sum_assignment(costs[index])[1]
        for each in resamples.values():
            each[index] = each[index, order]
