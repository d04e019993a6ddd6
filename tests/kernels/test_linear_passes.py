"""The subspace and source passes against dense algebra on the joint Gaussian of s and x."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logsumexp

from fastem._data.in_memory import InMemory
from fastem._models.linear.params import LinearParams
from fastem._models.linear.sources import IndependentSources, SharedSources
from tests.reference import assert_close, condition, with_missing


def random_model(n_subspaces, n_states, n_features, n_sources, noise=0.5):
    rng = np.random.default_rng(0)
    roots = np.eye(n_sources) + 0.2 * rng.normal(size=(n_subspaces, n_states, n_sources, n_sources))
    weights = rng.dirichlet(np.full(n_subspaces * n_states, 5)).reshape(n_subspaces, n_states)
    sources = SharedSources(weights, rng.normal(size=roots.shape[:3]), roots @ roots.mT)
    means = rng.normal(size=(n_subspaces, n_features))
    mixing = rng.normal(size=(*means.shape, n_sources))
    return LinearParams(mixing, means, noise * rng.uniform(0.5, 2, means.shape), sources)


def independent(params, n_components, is_exact):
    rng, size = np.random.default_rng(1), (params.mixing.shape[2], n_components)
    weights = rng.dirichlet(np.full(n_components, 5), size[0])
    sources = IndependentSources(
        weights, rng.normal(size=size), rng.uniform(0.2, 1, size), is_exact
    )
    return replace(params, sources=sources)


def rows_from(params, n_rows):
    rng = np.random.default_rng(2)
    own = np.sort(rng.integers(len(params.means), size=n_rows))
    sources = rng.normal(size=(n_rows, params.mixing.shape[2], 1))
    X = params.means[own] + (params.mixing[own] @ sources)[..., 0]
    return X + np.sqrt(params.noise[own]) * rng.normal(size=X.shape), rng.uniform(0.5, 2, n_rows)


def dense(params, X):
    """For each row, subspace and state: the log joint, and the moments of s̃ = [1, s]."""
    states, n_sources = params.sources.states, params.mixing.shape[2]
    scores = np.empty((len(X), *states.weights.shape))
    grams = np.ones((*scores.shape, 1 + n_sources, 1 + n_sources))
    for c, k in np.ndindex(states.weights.shape):
        lift = np.vstack([np.eye(n_sources), params.mixing[c]])
        mean = lift @ states.means[c, k] + np.r_[np.zeros(n_sources), params.means[c]]
        covariance = lift @ states.covariances[c, k] @ lift.T
        covariance += np.diag(np.r_[np.zeros(n_sources), params.noise[c]])
        for n, x in enumerate(X):
            score, centre, spread = condition(
                np.r_[np.full(n_sources, np.nan), x], mean, covariance
            )
            scores[n, c, k] = score + np.log(states.weights[c, k])
            grams[n, c, k] = np.outer(*[np.r_[1, centre[:n_sources]]] * 2)
            grams[n, c, k, 1:, 1:] += spread[:n_sources, :n_sources]
    evidence = logsumexp(scores, axis=(1, 2))
    return evidence, np.exp(scores - evidence[:, None, None])[..., None, None] * grams


def sums_of(params, X, weights):
    return InMemory.of(X, weights, has_missing=np.isnan(X).any()).reduce(params.sums)


def check_regression(sums, params, X, weights, grams, tolerance):
    errors, seen = np.nan_to_num(X[:, None] - params.means), ~np.isnan(X)
    weighted = weights[:, None, None, None] * grams.sum(axis=2)
    assert_close(sums.cross, np.einsum("ncd,nci->cdi", errors, weighted[:, :, 0]), tolerance)
    assert_close(sums.squares, np.einsum("ncd,nc->cd", errors**2, weighted[..., 0, 0]), tolerance)
    expected = np.einsum("nd,ncij->cdij", seen, weighted)
    assert_close(np.broadcast_to(sums.grams, expected.shape), expected, tolerance)


def check_exact(params, X, weights, tolerance=1e-10):
    evidence, grams = dense(params, X)
    assert_close(params.infer(X, "evidence"), evidence, tolerance)
    assert_close(params.infer(X, "sources"), grams[..., 0, 1:].sum(axis=(1, 2)), tolerance)
    resp = grams[..., 0, 0].reshape(len(X), -1)
    assert_close(params.infer(X, "responsibilities"), resp, tolerance)
    np.testing.assert_array_equal(params.infer(X, "labels")[:, 0], resp.argmax(axis=1))

    sums = sums_of(params, X, weights)
    assert sums.objective == pytest.approx(weights @ evidence, rel=tolerance)
    check_regression(sums, params, X, weights, grams, tolerance)
    totals, found = np.concatenate(np.tensordot(weights, grams, 1)), sums.sources
    first = found.counts[:, None] * found.means
    assert_close(found.counts, totals[:, 0, 0], tolerance)
    assert_close(first, totals[:, 0, 1:], tolerance)
    assert_close(
        found.scatter + first[..., None] * found.means[:, None], totals[:, 1:, 1:], tolerance
    )


SIZES = [(1, 1, 1, 1), (1, 3, 2, 2), (1, 2, 9, 3), (1, 2, 16, 5), (3, 1, 11, 4), (4, 1, 70, 9)]


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("n_rows", [3, 301])
def test_exact_passes(size, n_rows):
    params = random_model(*size)
    check_exact(params, *rows_from(params, n_rows))


def test_little_noise_and_a_mixing_matrix_of_low_rank():
    params = random_model(1, 2, 9, 3, noise=1e-5)
    params.mixing[..., 2] = params.mixing[..., 1]
    check_exact(params, *rows_from(params, 70), tolerance=1e-8)


def test_the_residual_is_not_found_by_subtraction_when_that_would_cancel():
    params = random_model(1, 1, 6, 2, noise=1e-16)
    params = replace(params, noise=np.full((1, 6), 1e-16), means=np.zeros((1, 6)))
    across = np.linalg.svd(params.mixing[0])[0][:, -1]
    on_plane = params.mixing[0] @ [1.0, 2.0]
    scores = params.infer(np.array([on_plane, on_plane + 3e-8 * across]), "evidence")
    assert scores[0] - scores[1] == pytest.approx(4.5, abs=1e-5)


def own_probabilities(params, grams):
    resp, labels = grams[:, 0, :, 0, 0], params.sources.joint_labels
    members = labels[..., None] == np.arange(params.sources.weights.shape[1])
    return np.tensordot(resp, members, 1).reshape(len(resp), -1)


@pytest.mark.parametrize("is_exact", [True, False])
def test_independent_sources_with_orthogonal_columns_are_exact(is_exact):
    params = independent(random_model(1, 1, 7, 3), 3, is_exact)
    whitened = np.linalg.qr(params.mixing[0])[0] * [1, 2, 3]
    params = replace(params, mixing=whitened * np.sqrt(params.noise)[..., None])
    X, weights = rows_from(params, 70)
    evidence, grams = dense(params, X)
    assert_close(params.infer(X, "evidence"), evidence, 1e-10)
    assert_close(params.infer(X, "sources"), grams[..., 0, 1:].sum(axis=(1, 2)), 1e-10)
    assert_close(params.infer(X, "responsibilities"), own_probabilities(params, grams), 1e-10)
    check_regression(sums_of(params, X, weights), params, X, weights, grams, 1e-10)


def test_mean_field_is_exact_for_gaussian_sources_and_as_the_noise_vanishes():
    for n_components, noise, tolerance in ((1, 0.5, 1e-10), (2, 1e-5, 1e-4)):
        params = independent(random_model(1, 1, 9, 5, noise), n_components, False)
        X, weights = rows_from(params, 40)
        evidence, grams = dense(params, X)
        assert_close(params.infer(X, "evidence"), evidence, tolerance)
        check_regression(sums_of(params, X, weights), params, X, weights, grams, tolerance)


def test_mean_field_gives_the_bound_of_the_q_that_it_describes():
    """Each term of the bound is summed over the joint labels, for the readings that it found."""
    params = independent(random_model(1, 1, 4, 3, noise=1), 2, False)
    X = rows_from(params, 20)[0]
    (A,), (noise,), (weights, means, variances, _) = (
        params.mixing,
        params.noise,
        vars(params.sources).values(),
    )
    J, tau = A.T @ (A / noise[:, None]), (weights / variances).sum(axis=1)
    root = np.linalg.inv(np.linalg.cholesky(J + np.diag(tau)))
    spread = root.T @ root
    precision, U, L = 1 / np.diag(spread) - tau, spread / np.diag(spread), root.T / np.diag(root)
    within = 1 / (1 / variances + (np.diag(root) ** -2 - tau)[:, None])
    found = (params.infer(X, name) for name in ("evidence", "sources", "responsibilities"))
    for x, bound, mean, resp in zip(X - params.means, *found, strict=True):
        resp, shrink = resp.reshape(3, 2), 1 / (1 + precision[:, None] * variances)
        reading = (mean - (resp * shrink * means).sum(axis=1)) / (resp * (1 - shrink)).sum(axis=1)
        jumps = shrink * means + (1 - shrink) * reading[:, None] - mean[:, None]
        expected = 0
        for labels in itertools.product(range(2), repeat=3):
            own = range(3), labels
            s, P = mean + U @ jumps[own], L * within[own] @ L.T
            fit = ((x - A @ s) ** 2 / noise + np.log(2 * np.pi * noise)).sum() + np.trace(J @ P)
            prior = (
                ((s - means[own]) ** 2 + np.diag(P)) / variances[own] + np.log(variances[own])
            ).sum()
            of_labels = np.log(weights[own] / resp[own]).sum()
            expected += resp[own].prod() * (
                of_labels - (fit + prior - np.linalg.slogdet(P)[1] - 3) / 2
            )
        assert bound == pytest.approx(expected, rel=1e-9)
    slack = dense(params, X)[0] - params.infer(X, "evidence")
    assert 0 < slack.min() < slack.mean() < 0.1


@pytest.mark.parametrize("size", SIZES[1:], ids=str)
@pytest.mark.parametrize("fraction", [0.05, 0.6])
def test_exact_passes_with_missing_values(size, fraction):
    params = random_model(*size)
    X, weights = rows_from(params, 301)
    X = with_missing(X, fraction)
    X[7] = np.nan
    check_exact(params, X, weights * ~np.isnan(X).all(axis=1))


def test_mean_field_with_missing_values_is_that_of_the_features_left():
    params = independent(random_model(1, 1, 8, 3), 2, False)
    X, weights = rows_from(params, 70)
    X = with_missing(X, 0.3)
    for name in ("evidence", "sources", "responsibilities"):
        for x, found in zip(X, params.infer(X, name), strict=True):
            seen = ~np.isnan(x)
            rest = LinearParams(
                params.mixing[:, seen], params.means[:, seen], params.noise[:, seen], params.sources
            )
            assert_close(found, rest.infer(x[None, seen], name)[0], 1e-9)
    gaussian = independent(params, 1, False)
    check_regression(
        sums_of(gaussian, X, weights), gaussian, X, weights, dense(gaussian, X)[1], 1e-10
    )
