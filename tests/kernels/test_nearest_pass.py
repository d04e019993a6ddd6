"""The product form must give the labels and errors that measuring every centre gives."""

import numpy as np
import pytest

from fastem._data.in_memory import InMemory
from fastem._models.neighbours import measure_all
from tests import reference


def assert_as_if_all_were_measured(X, centres):
    rows = InMemory.of(X)
    measured = measure_all(rows, centres, "labels", "errors", "runner_up")
    np.testing.assert_array_equal(measure_all(rows, centres, "labels").labels, measured.labels)
    found = measure_all(rows, centres, "labels", "errors")
    np.testing.assert_array_equal(found.labels, measured.labels)
    np.testing.assert_array_equal(found.errors, measured.errors)
    return found.labels


@pytest.mark.parametrize("n_features", [1, 3, 16, 70])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_labels_are_those_of_dense_algebra(n_features, offset, dtype):
    X = (reference.blobs(3001, n_features, 9)[0] + offset).astype(dtype)
    expected = reference.squared_distances(X, X[:53]).argmin(axis=1)
    np.testing.assert_array_equal(assert_as_if_all_were_measured(X, X[:53]), expected)


def test_rows_within_rounding_of_a_boundary_far_from_the_origin(dtype):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(60, 5))
    centres[-2:] += 30
    X = rng.normal(size=(40_000, 5))
    nudges = rng.normal(size=(400, 5)) * np.geomspace(1, 1e5, 400)[:, None] * np.finfo(dtype).eps
    X[::100] = centres[-2:].mean(axis=0) + nudges  # few, so that the pass keeps to products
    assert_as_if_all_were_measured(X.astype(dtype), centres.astype(dtype))


def test_the_lowest_number_wins_among_equal_centres(dtype):
    X = np.random.default_rng(0).integers(9, size=(4000, 2)).astype(dtype)
    expected = reference.squared_distances(X, X[:60]).argmin(axis=1)
    np.testing.assert_array_equal(assert_as_if_all_were_measured(X, X[:60]), expected)


@pytest.mark.parametrize("unit", [1e-30, 1e-20, 1e-14, 1e14, 1e18, 1e30])
@pytest.mark.parametrize("is_one_centre", [False, True])
def test_squares_near_underflow_or_overflow(unit, is_one_centre):
    X = reference.blobs(3000, 4, 9)[0].astype(np.float32)
    centres = X[:60].copy()
    if is_one_centre:
        centres[7] *= unit
    else:
        X, centres = X * np.float32(unit), centres * np.float32(unit)
    assert_as_if_all_were_measured(X, centres)


def test_near_ties_are_settled_in_the_longer_scratch_of_several_threads():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(2, 100)).astype(np.float32)
    X = (centres.mean(axis=0) + 1e-6 * rng.normal(size=(20_000, 100))).astype(np.float32)
    expected = reference.squared_distances(X, centres).argmin(axis=1)
    np.testing.assert_array_equal(assert_as_if_all_were_measured(X, centres), expected)
