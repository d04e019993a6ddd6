import itertools

import numpy as np
from scipy.special import logsumexp
from sklearn.decomposition import PCA, FactorAnalysis

import fastem

from .common import _Fit
from .data import mixed, subspaces


class Gaussian(_Fit):
    params = (["isotropic", "diagonal"], ["fastem", "scikit-learn"])
    param_names = ["noise", "library"]

    def prepare(self, noise, library):
        peer = PCA(8) if noise == "isotropic" else FactorAnalysis(8)
        return fastem.PPCA(8, noise) if library == "fastem" else peer, mixed(200_000, 64, 8)


def numpy_step(X, mixing, mean, noise, weights, means, covariances):
    """One iteration for sources with these joint states, by the same algebra, vectorised."""
    (n_rows, n_features), n_sources = X.shape, mixing.shape[1]
    Z = X - mean
    Q, R = np.linalg.qr(mixing)
    Y = Z @ Q
    residuals = np.einsum("nd,nd->n", Z, Z) - np.einsum("ni,ni->n", Y, Y)
    spreads = R @ covariances @ R.T + noise * np.eye(n_sources)
    whitening = np.linalg.inv(np.linalg.cholesky(spreads))
    gains = covariances @ R.T @ np.linalg.inv(spreads)
    scores = np.empty((len(weights), n_rows))
    for k, centre in enumerate(means @ R.T):
        white = (Y - centre) @ whitening[k].T
        scores[k] = -np.einsum("ni,ni->n", white, white) / 2
    scores += (np.log(weights) - np.linalg.slogdet(spreads)[1] / 2)[:, None]
    evidence = logsumexp(scores, axis=0)
    shares = np.exp(scores - evidence)
    counts, sources = shares.sum(axis=1), np.zeros((n_rows, n_sources))
    new_means, seconds = np.empty_like(means), np.empty_like(covariances)
    for k, centre in enumerate(means @ R.T):
        own = means[k] + (Y - centre) @ gains[k].T
        weighted = shares[k][:, None] * own
        sources += weighted
        new_means[k] = shares[k] @ own / counts[k]
        seconds[k] = (
            weighted.T @ own + counts[k] * (np.eye(n_sources) - gains[k] @ R) @ covariances[k]
        )
    first = counts @ new_means
    gram = np.block([[seconds.sum(axis=0), first[:, None]], [first, n_rows]])
    cross = np.column_stack([Z.T @ sources, Z.sum(axis=0)])
    slopes = np.linalg.solve(gram, cross.T).T
    new_noise = (np.vdot(Z, Z) - np.vdot(slopes, cross)) / Z.size
    constant = (n_features - n_sources) * np.log(noise) + n_features * np.log(2 * np.pi)
    log_likelihood = (evidence - residuals / (2 * noise)).mean() - constant / 2
    return log_likelihood, slopes, new_noise, counts, new_means, seconds


def joint_states(model):
    if hasattr(model, "source_covariances_"):
        return model.weights_, model.source_means_, model.source_covariances_
    n_sources, n_components = model.weights_.shape
    labels = list(itertools.product(range(n_components), repeat=n_sources))
    own = np.arange(n_sources), np.array(labels)
    covariances = model.source_variances_[own][..., None] * np.eye(n_sources)
    return model.weights_[own].prod(axis=1), model.source_means_[own], covariances


MIXTURE_SOURCES = {
    "shared": lambda: fastem.MixtureSourcePPCA(8, 8),
    "independent": lambda: fastem.IndependentFactorAnalysis(8, 2),
    "mean field": lambda: fastem.IndependentFactorAnalysis(8, 3),
}


class TwentyIterations(_Fit):
    """Each fit after the first is warm, so the start is not timed."""

    params, param_names = list(MIXTURE_SOURCES), ["sources"]

    def prepare(self, sources):
        options = {"tol": 0, "max_iter": 20, "warm_start": True, "random_state": 0}
        return MIXTURE_SOURCES[sources]().set_params(**options), mixed(200_000, 64, 8)


class OneIterationInNumPy:
    params, param_names = ["shared", "independent"], ["sources"]
    number, repeat, rounds, warmup_time, timeout = 1, 3, 1, 0, 300

    def setup(self, sources):
        self.X = mixed(200_000, 64, 8)
        self.model = MIXTURE_SOURCES[sources]().set_params(tol=1, random_state=0).fit(self.X)

    def time_iteration(self, sources):
        model = self.model
        numpy_step(self.X, model.mixing_, model.mean_, model.noise_variance_, *joint_states(model))


class ManySubspaces(_Fit):
    """Against full covariances, on clusters that overlap and on clusters that do not."""

    params, param_names = (["MixtureOfPPCA", "GaussianMixture"], [0.03, 1]), ["model", "own share"]

    def prepare(self, name, own_share):
        options = {
            "tol": 0,
            "max_iter": 10,
            "warm_start": True,
            "init_params": np.arange(50_000) % 16,
        }
        options |= {"n_sources": 8} if name == "MixtureOfPPCA" else {}
        return getattr(fastem, name)(16, **options), subspaces(50_000, 256, 8, 16, own_share)
