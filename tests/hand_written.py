"""Models as a user would write them, which are also built in."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

import fastem


def log_density(x, k, params):
    log_odds, log_all_off = params
    total = log_all_off[k]
    for j in range(len(x)):
        total += x[j] * log_odds[k, j]
    return total


def statistics(x, out):
    for j in range(len(x)):
        out[j] = x[j]


def m_step(counts, averages, params):
    chances = averages.clip(1e-6, 1 - 1e-6)
    return np.log(chances / (1 - chances)), np.log(1 - chances).sum(axis=1)


bernoulli = fastem.Family(log_density, statistics, lambda n_features: n_features, m_step)


class Params(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    dofs: np.ndarray


class Students(fastem.em.Model):
    """Each row has a hidden precision u ~ Gamma(dof/2, dof/2), which discounts outliers."""

    def __init__(self, n_components):
        self.n_components = n_components

    def initialize(self, data, rng):
        hard = fastem.KMeans(self.n_components, random_state=rng)
        labels = hard.fit_predict(np.tanh(stats.zscore(data.X)), sample_weight=data.weights)
        counts, means, scales = fastem.weighted_moments(data.X, np.eye(self.n_components)[labels])
        return Params(counts / counts.sum(), means, scales, np.full(self.n_components, 10.0))

    def e_step(self, params, block):
        X, n_features = block.X, block.X.shape[1]
        joint = [
            np.log(w) + stats.multivariate_t(*rest).logpdf(X)
            for w, *rest in zip(*params, strict=True)
        ]
        resp, evidence = fastem.responsibilities(np.transpose(joint))
        resp *= block.weights[:, None]
        errors = X[:, None] - params.means
        distances = np.einsum("nki,kij,nkj->nk", errors, np.linalg.inv(params.scales), errors)
        shapes, rates = (params.dofs + n_features) / 2, (params.dofs + distances) / 2
        u, log_u = shapes / rates, special.digamma(shapes) - np.log(rates)
        pull, means, spreads = fastem.weighted_moments(X, resp * u)
        shift = means - params.means  # sums about the current means add across blocks
        return fastem.em.Statistics(
            objective=block.weights @ evidence,
            counts=resp.sum(axis=0),
            pull=pull,
            first=pull[:, None] * shift,
            second=pull[:, None, None] * (spreads + shift[:, :, None] * shift[:, None]),
            unevenness=(resp * (u - log_u - 1)).sum(axis=0),
        )

    def m_step(self, params, sums):
        shift = sums.first / sums.pull[:, None]
        scales = (sums.second - sums.first[:, :, None] * shift[:, None]) / sums.counts[
            :, None, None
        ]
        dofs = np.array([solve_dof(value) for value in sums.unevenness / sums.counts])
        return Params(sums.counts / sums.counts.sum(), params.means + shift, scales, dofs)


def solve_dof(unevenness):
    return optimize.brentq(
        lambda dof: np.log(dof / 2) - special.digamma(dof / 2) - unevenness, 1e-3, 1e9
    )


def make_data(n_each=1500):
    parts = [
        stats.multivariate_t([0, 0], [[1, 0.6], [0.6, 1]], 2),
        stats.multivariate_t([5, 0], 0.5, 6),
    ]
    return np.vstack([part.rvs(n_each, random_state=k) for k, part in enumerate(parts)])
