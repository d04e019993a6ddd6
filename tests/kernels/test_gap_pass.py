"""The mixture pass for rows with gaps, against dense conditioning one row at a time."""

import numpy as np
import pytest
from scipy.special import logsumexp

from fastem._data.missing import IncompleteRows, missing_counts, pattern_keys
from fastem._models.gaussian.family import Mixture
from fastem._models.gaussian.layout import SHAPES
from tests.reference import as_matrices, assert_close, blobs, condition, in_shape, m_step, with_gaps

FLOAT64 = np.dtype(float)


def few_patterns(X):
    X = X.copy()
    X[::3, 0] = X[::4, -1] = np.nan
    return X


def problem(shape, n_features, n_components, hide):
    X, labels = blobs(330, n_features, n_components)
    params = Mixture.of(SHAPES[shape], *m_step(X, np.eye(n_components)[labels] + 0.1, shape))
    return params, hide(X)


def dense(params, X):
    """For each row and component: the log joint, and the row's conditional mean and covariance."""
    matrices = as_matrices(params.covariances, params.shape.name, *params.means.shape)
    found = [[condition(x, *each) for each in zip(params.means, matrices, strict=True)] for x in X]
    scores, means, covariances = (
        np.array([[each[i] for each in row] for row in found]) for i in range(3)
    )
    return scores + np.log(params.weights), means, covariances


@pytest.mark.parametrize("hide", [few_patterns, lambda X: with_gaps(X, 0.3)], ids=["few", "many"])
@pytest.mark.parametrize("size", [(1, 2), (2, 1), (4, 3), (7, 5), (16, 2), (37, 2)], ids=str)
def test_scores_moments_and_fills(shape, size, hide):
    params, X = problem(shape, *size, hide)
    scores, means, covariances = dense(params, X)
    evidence, gaussians = logsumexp(scores, axis=1), params.gaussians()
    shares = np.exp(scores - evidence[:, None])
    assert_close(gaussians.log_joint(X, FLOAT64), scores, 1e-12)
    assert_close(gaussians.log_density(X, FLOAT64), evidence, 1e-12)
    assert_close(gaussians.responsibilities(X, FLOAT64), shares, 1e-11)
    np.testing.assert_array_equal(gaussians.labels(X, FLOAT64), scores.argmax(axis=1))

    filled, deviations = X.copy(), np.zeros(X.shape)
    gaussians.conditioner().impute(filled, deviations, None)
    assert_close(filled, np.einsum("nk,nkd->nd", shares, means), 1e-11)
    spreads = np.einsum("nkdd->nkd", covariances) + (means - filled[:, None]) ** 2
    assert_close(deviations**2, np.einsum("nk,nkd->nd", shares, spreads), 1e-11)

    weights = np.arange(len(X)) % 5 / 2
    first, *others = (gaussians.moments(block) for block in IncompleteRows(X, weights).blocks())
    found = sum(others, first)
    active = shares * (weights * ~np.isnan(X).all(axis=1))[:, None]
    counts = active.sum(axis=0)
    centres = np.einsum("nk,nkd->kd", active, means) / counts[:, None]
    errors = means - centres
    scatter = np.einsum(
        "nk,nkij->kij", active, covariances + errors[..., None] * errors[..., None, :]
    )
    assert found.objective == pytest.approx(weights @ evidence, rel=1e-12)
    expected = counts, centres, in_shape(scatter, np.ones(len(counts)), shape)
    assert_close((found.counts, found.means, found.scatter), expected, 1e-11)


@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray])
def test_keys_count_the_gaps_and_tell_patterns_apart(dtype, arrange):
    X = arrange(with_gaps(np.ones((3000, 70), dtype), 0.02))
    keys = pattern_keys(X)
    np.testing.assert_array_equal(missing_counts(keys), np.isnan(X).sum(axis=1))
    assert len(set(keys)) == len(np.unique(np.isnan(X), axis=0))
