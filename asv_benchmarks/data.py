"""The made-up tables of every benchmark, here and in kernel_benchmarks and peer_benchmarks."""

import numpy as np
from scipy import stats


def clusters(n_rows, n_features, n_components, dtype="float64", separation=3):
    """Correlated clusters of unit spread. Built in place, so that peak memory shows the fit."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_features), dtype=dtype)
    for k in range(n_components):
        rotation = np.linalg.qr(rng.normal(size=(n_features, n_features)))[0]
        mean = rng.normal(size=n_features) * separation / np.sqrt(2 * n_features)
        rows = X[k::n_components]
        rows[:] = rows * rng.uniform(0.5, 1.5, n_features) @ rotation + mean
    return X


def shuffled_clusters(*arguments, **options):
    return np.random.default_rng(0).permutation(clusters(*arguments, **options))


def embeddings(n_rows, n_features, dtype="float32"):
    """Rows of length 1, around many faint topics in a few dozen fields. Built in place too."""
    rng, X = np.random.default_rng(0), np.empty((n_rows, n_features), dtype)
    fields = rng.normal(0, 0.5, (40, n_features))
    topics = fields[rng.integers(40, size=3000)] + rng.normal(0, 0.6, (3000, n_features))
    axes = np.linalg.qr(rng.normal(size=(n_features, n_features)))[0]
    axes /= np.arange(1, n_features + 1)[:, None] ** (1 / 3)
    for rows in np.array_split(X, 1 + n_rows // 2000):
        found = rng.normal(topics[rng.integers(3000, size=len(rows))]) @ axes
        rows[:] = found / np.linalg.norm(found, axis=1, keepdims=True)
    return X


def mixed(n_rows, n_features, n_sources):
    """Heavy-tailed sources, mixed at random, in noise of unequal size."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_features)) * rng.uniform(0.5, 1.5, n_features)
    X += rng.laplace(size=(n_rows, n_sources)) @ rng.normal(size=(n_sources, n_features))
    return X


def subspaces(n_rows, n_features, n_sources, n_components, own_share):
    """Clusters with one mean. `own_share` scales the part of a subspace that is not common."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_features))
    common = rng.normal(size=(n_sources, n_features))
    for k in range(n_components):
        rows = X[k::n_components]
        mixing = common + own_share * rng.normal(size=common.shape)
        rows += rng.normal(size=(len(rows), n_sources)) @ mixing
    return X


def hide(X, share):
    """Make this share of the cells NaN, in place."""
    X[np.random.default_rng(0).random(X.shape) < share] = np.nan
    return X


def heavy_tails(n_rows, n_features, size, df, distance=5, seed=0):
    """Clusters that are Student-t."""
    rng, parts = np.random.default_rng(seed), []
    for count in rng.multinomial(n_rows, rng.dirichlet(np.full(size, 10))):
        root = rng.standard_normal((n_features, 2 * n_features)) / np.sqrt(2 * n_features)
        mean = rng.standard_normal(n_features) * distance / np.sqrt(n_features)
        parts.append(stats.multivariate_t(mean, root @ root.T, df).rvs(count, random_state=rng))
    return rng.permutation(np.concatenate(parts))


def answers(n_rows, n_columns, size, n_levels, seed=0):
    """Latent classes of categorical columns."""
    rng = np.random.default_rng(seed)
    classes = rng.choice(size, n_rows, p=rng.dirichlet(np.full(size, 10)))
    edges = rng.dirichlet(np.full(n_levels, 3), (n_columns, size)).cumsum(axis=2)[..., :-1]
    return np.transpose([(rng.random((n_rows, 1)) > each[classes]).sum(axis=1) for each in edges])
