"""Synthetic workloads, and the three measurements that every fit gets."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning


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


class _Fit:
    """Subclasses give `prepare`, which returns an estimator and its data."""

    timeout = 300
    number, repeat, rounds, warmup_time = 1, (3, 7, 5.0), 1, 0

    def setup(self, *params):
        warnings.simplefilter("ignore", ConvergenceWarning)
        self.model, self.X = self.prepare(*params)
        self.model.fit(self.X)  # loads the compiled kernels

    def time_fit(self, *params):
        self.model.fit(self.X)

    def peakmem_fit(self, *params):
        self.model.fit(self.X)

    def track_score(self, *params):
        """The likelihood reached, or minus the inertia: a faster fit must not be a worse one."""
        return self.model.score(self.X)

    track_score.unit = "score"
