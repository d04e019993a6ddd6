"""Rows drawn to be the first centres."""

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._kernels.passes.seeding import count_trials, greedy_seeds
from fastem._typing import Array


def draw_rows(
    rows: InMemory, n_rows: int, rng: np.random.RandomState, replace: bool = True
) -> Array:
    """The indices of rows drawn in proportion to their weights."""
    weights = rows.relative_weights
    chances = None if weights is None else weights / weights.sum()
    return rng.choice(rows.n_rows, n_rows, replace, chances)


def random_seeds(rows: InMemory, n_seeds: int, rng: np.random.RandomState) -> Array:
    return draw_rows(rows, n_seeds, rng, replace=False)


def plus_plus_seeds(rows: InMemory, n_seeds: int, rng: np.random.RandomState) -> Array:
    """The indices of rows chosen by weighted, greedy k-means++."""
    block = rows.one_block()
    first = block.places[draw_rows(rows, 1, rng)[0]]
    uniforms = rng.random_sample((n_seeds, count_trials(n_seeds)))
    places = greedy_seeds(block.rows, block.weights, rows.n_features, first, uniforms)
    row_at = np.empty(block.weights.size + 1, np.intp)
    row_at[block.places] = np.arange(len(block.places))
    return row_at[places]


def random_centres(rows: InMemory, n_centres: int, rng: np.random.RandomState) -> Array:
    return rows.take(random_seeds(rows, n_centres, rng))


def plus_plus_centres(rows: InMemory, n_centres: int, rng: np.random.RandomState) -> Array:
    return rows.take(plus_plus_seeds(rows, n_centres, rng))
