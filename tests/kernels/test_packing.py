import numpy as np
import pytest

from fastem._data import rows as rows_module
from fastem._data.rows import Rows


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(rows_module, "_VIEW_SIZE", 2000)
    monkeypatch.setattr(rows_module, "_COPY_SIZE", 2000)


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
