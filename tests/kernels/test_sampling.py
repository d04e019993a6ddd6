import numpy as np
import pytest
from scipy import stats

from fastem._kernels.runtime.threads import serial_kernels
from fastem._models.gaussian.components import draw_gaussians
from fastem._models.linear.tables import affine
from tests.reference import assert_close


def standard(n_rows, n_features, seed=0):
    zeros, rng = np.zeros((1, n_features)), np.random.default_rng(seed)
    return draw_gaussians(np.ones(1), zeros, zeros + 1, np.empty((1, 0, n_features)), n_rows, rng)[
        0
    ]


@pytest.mark.parametrize("n_features", [1, 2, 5])
def test_the_numbers_are_independent_and_normal(n_features):
    X = standard(400_000, n_features)
    assert stats.kstest(X.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest((X**2).sum(axis=1), stats.chi2(n_features).cdf).pvalue > 1e-3
    assert (np.abs(X) > 3.5).mean() == pytest.approx(2 * stats.norm.sf(3.5), rel=0.25)
    others = np.c_[X, np.roll(X, 1, axis=0), standard(len(X), n_features, seed=1)]
    correlations = np.corrcoef(np.c_[others, others**2].T)
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.01


def test_a_row_does_not_depend_on_the_threads_or_on_how_many_are_drawn():
    with serial_kernels():
        few = standard(1001, 3)
    np.testing.assert_array_equal(standard(300_000, 3)[:1001], few)


@pytest.mark.parametrize(("n_features", "n_sources"), [(1, 1), (7, 2), (6, 6)])
def test_each_component_has_its_weight_mean_and_covariance(n_features, n_sources):
    rng, weights = np.random.default_rng(0), np.array([0, 0.2, 0, 0.5, 0.3, 0])
    means, deviations = rng.normal(size=(6, n_features)), rng.random((6, n_features))
    loadings = rng.normal(size=(6, n_sources, n_features))
    X, labels = draw_gaussians(weights, means, deviations, loadings, 300_001, rng)
    assert set(labels) == {1, 3, 4}
    assert np.bincount(labels, minlength=6) / len(X) == pytest.approx(weights, abs=0.004)
    for k in set(labels):
        expected = loadings[k].T @ loadings[k] + np.diag(deviations[k] ** 2)
        assert_close(np.atleast_2d(np.cov(X[labels == k].T)), expected, 0.02)
        assert X[labels == k].mean(axis=0) == pytest.approx(means[k], abs=0.05)


@pytest.mark.parametrize("size", [(1, 1, 1), (67, 3, 9), (130, 17, 2), (70_001, 5, 19)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_the_affine_pass(dtype, size, order):
    rng = np.random.default_rng(0)
    X = rng.normal(1e4, size=size[:2]).astype(dtype, order=order)
    origin, matrix, offset = rng.normal(1e4, size=size[1]), rng.normal(size=size[1:]), 1.5
    found = affine(X, origin, matrix, offset)
    assert found.dtype == dtype
    assert_close(found, (X - origin) @ matrix + offset, 4 * np.finfo(dtype).eps)
