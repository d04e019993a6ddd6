import numpy as np
import pytest

from fastem._data import arrays
from fastem._data.arrays import batches
from fastem._data.in_memory import Rows
from fastem._kernels.passes.inspection import FINITE, INFINITE, MISSING, worst_cell


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(arrays, "_VIEW_SIZE", 2000)
    monkeypatch.setattr(arrays, "_COPY_SIZE", 2000)


@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray, lambda X: X[::-1, ::-1]])
@pytest.mark.parametrize("n_features", [1, 5, 16])
def test_rows_are_sorted_stably_and_weightless_ones_dropped(dtype, arrange, n_features):
    rng = np.random.default_rng(0)
    X = arrange(rng.normal(size=(1001, n_features)).astype(dtype))
    weights, labels = rng.integers(3, size=len(X)).astype(float), rng.integers(7, size=len(X))
    block = Rows(X, weights).pack(labels)
    order = [row for row in np.argsort(labels, kind="stable") if weights[row]]
    np.testing.assert_array_equal(block.rows_at(np.arange(len(order))), X[order])
    packed = block.weights.ravel() * block.weight_unit
    np.testing.assert_allclose(packed[: len(order)], weights[order], rtol=1e-6)
    assert not packed[len(order) :].any()
    assert np.isin(block.rows_at(np.arange(block.weights.size)), X).all()
    assert (block.in_user_order(block.lay_out(labels)) == labels)[weights > 0].all()


def test_summary_is_weighted_and_exact_for_constant_features(dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(3000, 3)) * [1, 0, 5] + [1e4, 0.1, 0]).astype(dtype)
    weights = rng.integers(3, size=len(X)).astype(float)
    X[weights == 0] = 1e30
    summary = Rows(X, weights).summary
    mean = np.average(X, axis=0, weights=weights)
    np.testing.assert_allclose(summary.mean, mean, rtol=1e-12)
    variance = np.average((X - mean) ** 2, axis=0, weights=weights)
    np.testing.assert_allclose(summary.variance, variance * [1, 0, 1], rtol=1e-10)


@pytest.mark.parametrize("n_features", [3, 8, 16, 21])
@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray])
def test_unpacked_rows_give_the_moments_of_packed_ones(dtype, arrange, n_features, monkeypatch):
    monkeypatch.setattr(arrays, "_VIEW_SIZE", 8000)
    rng = np.random.default_rng(0)
    X = arrange(rng.normal(size=(1501, n_features)).astype(dtype))
    weights = rng.integers(1, 3, size=len(X)) * (np.arange(len(X)) % 1000 > 300.0)
    blocks = Rows(X, weights.astype(float), np.dtype(float)).unpacked_blocks(np.zeros(n_features))
    found = sum(block.whole_moments.second[0] * block.weight_unit for block in blocks)
    np.testing.assert_allclose(found, weights * X.T.astype(float) @ X, atol=1e-9)


@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_every_cell_is_probed(dtype, arrange, value):
    X = arrange(np.full((75, 3), np.finfo(dtype).max))
    batch = next(batches(X, dtype))[1]
    assert worst_cell(batch) == FINITE
    for cell in np.ndindex(X.shape):
        X[cell] = value
        assert worst_cell(batch) == (MISSING if np.isnan(value) else INFINITE)
        X[cell] = 0
