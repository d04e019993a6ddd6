"""A mixture of Student-t's, whose degrees of freedom have no closed-form M-step."""

from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize, special, stats

import fastem


class Params(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    dofs: np.ndarray


class StudentMixture(fastem.em.Model):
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


if __name__ == "__main__":
    X = make_data()
    result = fastem.em.fit(StudentMixture(2), X, tol=1e-7, max_iter=1000, random_state=0)
    gaussian = fastem.GaussianMixture(2, random_state=0).fit(X)

    grid = np.stack(np.mgrid[-8:12:0.05, -7:7:0.05], axis=-1)
    student = sum(
        w * stats.multivariate_t(*rest).pdf(grid) for w, *rest in zip(*result.params, strict=True)
    )
    dofs = np.sort(result.params.dofs).round(1)
    densities = {
        f"Student-t, degrees of freedom {dofs}; truly 2 and 6": np.log(student),
        "Gaussian": gaussian.score_samples(grid.reshape(-1, 2)).reshape(student.shape),
    }
    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for axis, (title, log_density) in zip(axes, densities.items(), strict=True):
        axis.scatter(*X.T, s=2, color="grey")
        axis.contour(
            *grid.transpose(2, 0, 1), log_density, levels=range(-9, -1), linestyles="solid"
        )
        axis.set(title=title, xlim=(-8, 12), ylim=(-7, 7), aspect="equal")
    figure.savefig("student_mixture.png", dpi=90)
    print(f"Stopped ({result.stop_reason}) at {result.bound:.4f}. Wrote student_mixture.png.")
