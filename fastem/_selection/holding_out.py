"""Rows that a search does not see, by which its candidates are judged."""

import math

import numpy as np

from fastem._data.block import WEIGHTS
from fastem._data.in_memory import InMemory
from fastem._data.missing import first_observed
from fastem._typing import Array


def hold_out(
    rows: InMemory, fraction: float, rng: np.random.RandomState
) -> tuple[InMemory, InMemory]:
    """Rows to fit, and rows to score. Weights that are all whole numbers are split as copies."""
    weights = rows.weights
    order, held = rng.permutation(np.flatnonzero(weights)), np.zeros(len(weights))
    counts = np.round(weights)
    if np.allclose(weights, counts, rtol=1e-9, atol=0) and 1 < counts.max() < 2**53:
        held += np.random.default_rng(rng.randint(2**31)).binomial(
            counts.astype(np.int64), fraction
        )
        weights = counts
    if not held.any():
        chosen = order[: math.ceil(fraction * rows.n_weighted)]
        held[chosen] = weights[chosen]
    parts = weights - held, held
    if np.isnan(first_observed(rows.X, parts[0])).any():
        raise ValueError(
            "Too few rows or observed values are left to fit. Lower validation_fraction."
        )
    training, held_out = (_with_weights(rows, part) for part in parts)
    return training, held_out


def _with_weights(rows: InMemory, weights: Array) -> InMemory:
    """The rows that have any of these weights."""
    extras = {name: each[weights > 0] for name, each in {**rows.extras, WEIGHTS: weights}.items()}
    return rows.with_rows(rows.X[weights > 0], extras)
