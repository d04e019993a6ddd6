import numpy as np
import pytest

from fastem._data.in_memory import InMemory
from fastem._kernels.passes.lloyd import LloydPass
from fastem._kernels.passes.seeding import greedy_seeds
from fastem._models.lloyd import Partition
from tests import reference
from tests.reference import assert_close


@pytest.mark.parametrize(
    "size", [(3, 1, 3), (100, 2, 1), (5000, 2, 40), (5000, 16, 7), (4500, 3, 1100)], ids=str
)
def test_pruned_assignment_equals_brute_force_however_the_centres_move(size, dtype, tolerance):
    rng = np.random.default_rng(0)
    X = reference.blobs(*size, separation=8)[0].astype(dtype)
    weights = rng.uniform(0.5, 2, len(X))
    centres = X[: size[2]].copy()
    partition = Partition(InMemory.of(X, weights), len(centres))
    for turn in range(14):
        clusters = partition.assign(centres.astype(float))
        distances = reference.squared_distances(X, centres)
        labels = distances.argmin(axis=1)
        np.testing.assert_array_equal(partition.labels(), labels)
        assert_close(-clusters.objective, weights @ distances.min(axis=1), tolerance)
        counts = np.bincount(labels, weights, len(centres))
        assert_close(clusters.counts, counts, tolerance)
        sums = np.array([np.bincount(labels, weights * column, len(centres)) for column in X.T])
        assert_close(clusters.means * counts[:, None], sums.T, tolerance)
        centres = clusters.means.astype(dtype)
        if turn % 4 == 3:
            centres[rng.integers(len(centres))] = rng.choice(X) + 0.01


@pytest.mark.parametrize("unit", [1e-110, 1, 1e110])
@pytest.mark.parametrize("remoteness", [1, 1e9, 1e16, 1e25])
def test_margins_in_float32_hold_for_rows_of_any_size(unit, remoteness):
    rng = np.random.default_rng(0)
    X = reference.blobs(3000, 3, 20, separation=8)[0] * unit
    X[0] *= remoteness
    centres = X[:20].copy()
    partition = Partition(InMemory.of(X), len(centres))
    for turn in range(16):
        means = partition.assign(centres).means
        labels = reference.squared_distances(X, centres).argmin(axis=1)
        np.testing.assert_array_equal(partition.labels(), labels)
        centres = means
        if turn % 4 == 1:  # away, and then back
            centres[5] = X[0] * 1e3
        if turn % 4 == 2:
            centres[5] = rng.choice(X[1:])


@pytest.mark.parametrize(("unit", "remoteness"), [(1e-45, 1), (1, 1e40), (1e-130, 1e140)])
def test_centres_beyond_the_range_of_margins_list_no_centre_that_is_not_there(unit, remoteness):
    X = reference.blobs(500, 2, 3)[0]
    rows = InMemory.of(X * unit)
    block = rows.pack()
    lloyd = LloydPass(block.rows, block.weights, 3, rows.statistics.reach)
    for centres in (X[:3] * remoteness, X[:3] * unit, X[:3] * remoteness, X[:3] * unit):
        assert lloyd(centres).n_measured <= 3 * len(block.rows)
    expected = reference.squared_distances(X, X[:3]).argmin(axis=1)
    np.testing.assert_array_equal(block.in_given_order(lloyd.state.labels), expected)


def test_seeds_are_those_of_plain_greedy_kmeans_plus_plus(dtype):
    rng = np.random.default_rng(0)
    X = reference.blobs(999, 5, 8, separation=10)[0].astype(dtype)
    weights, uniforms = rng.uniform(0.1, 3, len(X)), rng.uniform(size=(12, 5))
    expected, closest = [7], reference.squared_distances(X, X[[7]])[:, 0]
    for draws in uniforms[:-1, 1:]:
        running = np.cumsum(weights * closest)
        candidates = np.searchsorted(running, draws * running[-1])
        trials = np.minimum(closest, reference.squared_distances(X, X[candidates]).T)
        best = (trials @ weights).argmin()
        expected.append(candidates[best])
        closest = trials[best]
    block = InMemory.of(X, weights).pack()
    assert greedy_seeds(block.rows, block.weights, 5, 7, uniforms).tolist() == expected
