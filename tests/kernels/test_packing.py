import numpy as np
import pytest

from fastem._data import views
from fastem._data.in_memory import InMemory
from fastem._kernels.passes.inspection import FINITE, INFINITE, MISSING, worst_cell
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.gaussian.moments import pooled_moments


@pytest.fixture(autouse=True)
def several_views(monkeypatch):
    monkeypatch.setattr(views, "_VIEW_SIZE", 2000)
    monkeypatch.setattr(views, "_COPY_SIZE", 2000)


@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray, lambda X: X[::-1, ::-1]])
@pytest.mark.parametrize("n_features", [1, 5, 16])
def test_rows_are_sorted_stably_and_weightless_ones_dropped(dtype, arrange, n_features):
    rng = np.random.default_rng(0)
    X = arrange(rng.normal(size=(1001, n_features)).astype(dtype))
    weights, labels = rng.integers(3, size=len(X)).astype(float), rng.integers(7, size=len(X))
    block = InMemory.of(X, weights).with_extra("label", labels).pack(labels)
    order = [row for row in np.argsort(labels, kind="stable") if weights[row]]
    np.testing.assert_array_equal(block.rows_at(np.arange(len(order))), X[order])
    packed = block.weights.ravel() * block.weight_unit
    np.testing.assert_allclose(packed[: len(order)], weights[order], rtol=1e-6)
    assert not packed[len(order) :].any()
    assert np.isin(block.rows_at(np.arange(block.weights.size)), X).all()
    assert (block.in_given_order(block.extras["label"]) == labels)[weights > 0].all()


def test_statistics_are_weighted_and_exact_for_constant_features(dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(3000, 3)) * [1, 0, 5] + [1e4, 0.1, 0]).astype(dtype)
    weights = rng.integers(3, size=len(X)).astype(float)
    X[weights == 0] = 1e30
    statistics = InMemory.of(X, weights).statistics
    mean = np.average(X, axis=0, weights=weights)
    np.testing.assert_allclose(statistics.mean, mean, rtol=1e-12)
    variance = np.average((X - mean) ** 2, axis=0, weights=weights)
    np.testing.assert_allclose(statistics.variance, variance * [1, 0, 1], rtol=1e-10)


@pytest.mark.parametrize("n_features", [3, 8, 16, 21])
@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray])
def test_rows_read_in_place_give_their_moments(dtype, arrange, n_features, monkeypatch):
    monkeypatch.setattr(views, "_VIEW_SIZE", 8000)
    rng = np.random.default_rng(0)
    X = arrange(rng.normal(size=(1501, n_features)).astype(dtype))
    weights = rng.integers(1, 3, size=len(X)) * (np.arange(len(X)) % 1000 > 300.0)
    found = pooled_moments(InMemory.of(X, weights.astype(float), np.dtype(float)), LAYOUTS["tied"])
    errors = X - np.average(X.astype(float), axis=0, weights=weights)
    np.testing.assert_allclose(found.scatter, weights * errors.T @ errors, atol=1e-9)


@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_every_cell_is_probed(dtype, arrange, value):
    X = arrange(np.full((75, 3), np.finfo(dtype).max))
    view = next(views.views(X, dtype))[1]
    assert worst_cell(view) == FINITE
    for cell in np.ndindex(X.shape):
        X[cell] = value
        assert worst_cell(view) == (MISSING if np.isnan(value) else INFINITE)
        X[cell] = 0
