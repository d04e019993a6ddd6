"""The mixture pass for incomplete rows, against dense conditioning one row at a time."""

import numpy as np
import pytest
from scipy.special import logsumexp

from fastem._data.in_memory import InMemory
from fastem._data.missing import missing_counts, pattern_keys
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.mixture import MixtureParams
from tests.kernels.gaussians import e_step
from tests.reference import (
    as_matrices,
    assert_close,
    blobs,
    condition,
    in_shape,
    m_step,
    with_missing,
)


def few_patterns(X):
    X = X.copy()
    X[::3, 0] = X[::4, -1] = np.nan
    return X


def problem(shape, n_features, n_components, hide):
    X, labels = blobs(330, n_features, n_components)
    weights, *rest = m_step(X, np.eye(n_components)[labels] + 0.1, shape)
    return MixtureParams(weights, Gaussians.of(LAYOUTS[shape], *rest)), hide(X)


def dense(params, X):
    """For each row and component: the log joint, and the row's conditional mean and covariance."""
    own = params.components
    matrices = as_matrices(own.covariances, own.layout.name, *own.means.shape)
    found = [[condition(x, *each) for each in zip(own.means, matrices, strict=True)] for x in X]
    scores, means, covariances = (
        np.array([[each[i] for each in row] for row in found]) for i in range(3)
    )
    return scores + np.log(params.weights), means, covariances


@pytest.mark.parametrize(
    "hide", [few_patterns, lambda X: with_missing(X, 0.3)], ids=["few", "many"]
)
@pytest.mark.parametrize("size", [(1, 2), (2, 1), (4, 3), (7, 5), (16, 2), (37, 2)], ids=str)
def test_scores_moments_and_fills(shape, size, hide):
    params, X = problem(shape, *size, hide)
    scores, means, covariances = dense(params, X)
    evidence = logsumexp(scores, axis=1)
    resp = np.exp(scores - evidence[:, None])
    assert_close(params.infer(X, "scores"), scores, 1e-12)
    assert_close(params.infer(X, "evidence"), evidence, 1e-12)
    assert_close(params.infer(X, "responsibilities"), resp, 1e-11)
    np.testing.assert_array_equal(params.infer(X, "labels"), scores.argmax(axis=1))

    filled, deviations = X.copy(), np.zeros(X.shape)
    params.impute(filled, deviations, None)
    assert_close(filled, np.einsum("nk,nkd->nd", resp, means), 1e-11)
    spreads = np.einsum("nkdd->nkd", covariances) + (means - filled[:, None]) ** 2
    assert_close(deviations**2, np.einsum("nk,nkd->nd", resp, spreads), 1e-11)

    weights = np.arange(len(X)) % 5 / 2
    found = InMemory.of(X, weights, has_missing=True).reduce(lambda block: e_step(params, block))
    active = resp * (weights * ~np.isnan(X).all(axis=1))[:, None]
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
def test_keys_count_the_missing_and_tell_patterns_apart(dtype, arrange):
    X = arrange(with_missing(np.ones((3000, 70), dtype), 0.02))
    keys = pattern_keys(X)
    np.testing.assert_array_equal(missing_counts(keys), np.isnan(X).sum(axis=1))
    assert len(set(keys)) == len(np.unique(np.isnan(X), axis=0))
