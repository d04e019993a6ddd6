"""Dense textbook algebra and test data, independent of fastem."""

import itertools

import numpy as np
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, multivariate_t

SHAPES = ["full", "tied", "diag", "spherical"]


def blobs(n_rows, n_features, n_components, separation=3.0, seed=0):
    """Correlated clusters of about unit spread, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(n_rows) % n_components)
    means = rng.normal(size=(n_components, n_features)) * separation / np.sqrt(2 * n_features)
    X = rng.normal(size=(n_rows, n_features))
    for k in range(n_components):
        mixing = np.eye(n_features) + 0.3 * rng.normal(size=(n_features,) * 2) / n_features**0.5
        X[labels == k] = X[labels == k] @ mixing + means[k]
    return X, labels


def in_shape(matrices, weights, shape):
    variances = np.einsum("kii->ki", matrices)
    return {
        "full": matrices,
        "tied": np.tensordot(weights, matrices, 1),
        "diag": variances,
        "spherical": variances.mean(axis=1),
    }[shape]


def as_matrices(array, shape, n_components, n_features):
    array = np.asarray(array, float)
    if shape in ("full", "tied"):
        return np.broadcast_to(array, (n_components, n_features, n_features))
    return array.reshape(n_components, -1, 1) * np.eye(n_features)


def explicit_start(X, n_components, shape, seed=0):
    """Constructor arguments that fix every starting value."""
    rng = np.random.default_rng(seed)
    n_features = X.shape[1]
    weights = rng.dirichlet(np.full(n_components, 10))
    roots = (
        np.eye(n_features) + 0.1 * rng.normal(size=(n_components, *[n_features] * 2)) / n_features
    )
    rows = X[rng.choice(len(X), n_components, replace=False)]
    return {
        "n_components": n_components,
        "covariance_type": shape,
        "weights_init": weights,
        "means_init": (rows + X.mean(axis=0)) / 2,
        "precisions_init": in_shape(roots @ roots.mT, weights, shape),
    }


def m_step(X, responsibilities, shape):
    """Weights, means and covariances by two passes over the data."""
    X = np.asarray(X, float)
    weights = responsibilities.sum(axis=0) / responsibilities.sum()
    means = np.array([np.average(X, axis=0, weights=r) for r in responsibilities.T])
    matrices = [
        (r * (X - mean).T) @ (X - mean) / r.sum()
        for r, mean in zip(responsibilities.T, means, strict=True)
    ]
    return weights, means, in_shape(np.array(matrices), weights, shape)


def log_joint(X, weights, means, covariances, shape):
    matrices = as_matrices(covariances, shape, *np.shape(means))
    columns = [
        np.log(weight) + multivariate_normal(mean, matrix).logpdf(np.asarray(X, float))
        for weight, mean, matrix in zip(weights, means, matrices, strict=True)
    ]
    return np.array(columns).reshape(len(weights), -1).T


def squared_distances(X, centres):
    return ((np.asarray(X, float)[:, None] - np.asarray(centres, float)) ** 2).sum(axis=2)


def parameters(model):
    return model.weights_, model.means_, model.covariances_


def assert_close(actual, expected, tolerance):
    """The largest error is at most `tolerance` times the largest expected magnitude."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def same_partition(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def grid_clusters(side, rows_each, units=(1, 1), seed=0):
    """Round clusters on a jittered square grid, and their centres."""
    rng = np.random.default_rng(seed)
    centres = 7.0 * np.indices((side, side)).reshape(2, -1).T + rng.normal(size=(side**2, 2)) / 2
    X = np.repeat(centres, rows_each, axis=0)
    return rng.permutation(X + rng.normal(size=X.shape)) * units, centres * units


def missed_clusters(found, truth):
    """How many true centres are nearest to no found one."""
    return len(truth) - len(set(squared_distances(found, truth).argmin(axis=1)))


def mixed(n_rows, n_features, n_sources, noise, seed=0):
    """Laplace sources of unit variance, mixed at random, and their mixing matrix."""
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(n_features, n_sources))
    X = rng.laplace(0, 0.5**0.5, (n_rows, n_sources)) @ mixing.T
    return X + noise * rng.normal(size=X.shape), mixing


def amari_index(found, truth):
    """0 if two mixing matrices differ only in the order and scale of their columns; at most 1."""
    match = np.abs(np.linalg.pinv(found) @ truth)
    excess = (
        (match / match.max(axis=0)).sum() + (match.T / match.max(axis=1)).sum() - 2 * len(match)
    )
    return excess / (2 * len(match) * (len(match) - 1))


def with_missing(X, fraction, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


def condition(x, mean, covariance):
    """For a row with NaN: the log density of the rest, and the whole row's mean and covariance."""
    seen = ~np.isnan(x)
    inner, error = covariance[np.ix_(seen, seen)], (x - mean)[seen]
    gain = np.linalg.solve(inner, covariance[seen]).T
    log_density = multivariate_normal(mean[seen], inner).logpdf(x[seen]) if seen.any() else 0.0
    return log_density, mean + gain @ error, covariance - gain @ covariance[seen]


def source_states(model):
    """The weight, mean and covariance of each joint state of a linear model's sources."""
    if hasattr(model, "source_covariances_"):
        return model.weights_, model.source_means_, model.source_covariances_
    n_sources = model.mixing_.shape[-1]
    if not hasattr(model, "source_variances_"):
        weights = getattr(model, "weights_", np.ones(1))
        return weights, np.zeros((len(weights), n_sources)), [np.eye(n_sources)] * len(weights)
    labels = itertools.product(range(model.weights_.shape[1]), repeat=n_sources)
    own = np.arange(n_sources), np.array(list(labels))
    covariances = model.source_variances_[own][..., None] * np.eye(n_sources)
    return model.weights_[own].prod(axis=1), model.source_means_[own], covariances


def dense_mixture(model):
    """The weights, means and full covariances of any Gaussian density, from its attributes."""
    if hasattr(model, "covariances_"):
        matrices = as_matrices(model.covariances_, model.covariance_type, *model.means_.shape)
        return model.weights_, model.means_, matrices
    weights, means, covariances = source_states(model)
    mixing = model.mixing_.reshape(-1, *model.mixing_.shape[-2:])
    noise = np.reshape(model.noise_variance_, (len(mixing), -1, 1)) * np.eye(mixing.shape[1])
    centres = model.mean_ + (mixing @ means[..., None])[..., 0]
    return weights, centres, mixing @ np.array(covariances) @ mixing.mT + noise


def linear_step(X, model):
    """One plain EM iteration with isotropic noise, by conditioning the joint Gaussian of s and x.

    It gives the mean log-likelihood before it; the new mean, mixing matrix and noise; and the new
    weight, mean and covariance of each joint state.
    """
    A, (weights, centres, spreads) = model.mixing_, dense_mixture(model)
    _, means, covariances = source_states(model)
    joint = log_joint(X, weights, centres, spreads, "full")
    resp, gains = softmax(joint, axis=1), covariances @ A.T @ np.linalg.inv(spreads)
    sources = means + np.einsum("kid,nkd->nki", gains, X[:, None] - centres)
    lifted = np.concatenate([np.ones((*resp.shape, 1)), sources], axis=2)
    grams = np.einsum("nk,nki,nkj->kij", resp, lifted, lifted)
    counts = resp.sum(axis=0)
    grams[:, 1:, 1:] += counts[:, None, None] * (covariances - gains @ A @ covariances)
    cross = np.einsum("nk,nki,nd->di", resp, lifted, X)
    slopes = cross @ np.linalg.inv(grams.sum(axis=0))
    noise = (np.vdot(X, X) - np.vdot(slopes, cross)) / X.size
    grams /= counts[:, None, None]
    means = grams[:, 0, 1:]
    states = counts / len(X), means, grams[:, 1:, 1:] - means[..., None] * means[:, None]
    return logsumexp(joint, axis=1).mean(), (slopes[:, 0], slopes[:, 1:], noise), states


def student_joint(model, X):
    """By scipy. A row's missing values are left out of each component."""
    size, n_features = model.means_.shape
    shape = {3: "full", 1: "spherical", 2: "diag"}[model.scales_.ndim]
    shape = "tied" if model.covariance_type in ("tied", "EEE") else shape
    matrices = as_matrices(model.scales_.astype(float), shape, size, n_features)
    found = np.tile(np.log(model.weights_.astype(float)), (len(X), 1))
    for seen in filter(any, np.unique(~np.isnan(X), axis=0)):
        rows = (np.isnan(X) != seen).all(axis=1)
        for k, (mean, df) in enumerate(zip(model.means_, model.df_.tolist(), strict=True)):
            own = multivariate_t(mean[seen], matrices[k][np.ix_(seen, seen)], df)
            found[rows, k] += own.logpdf(X[rows][:, seen])
    return found
