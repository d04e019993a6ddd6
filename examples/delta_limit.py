"""Watch variational Bayes become MAP-EM as q(θ) narrows to a delta.

Raising the posterior to a power narrows it about the same point. Here that is done by giving
every row, and the prior, the same extra weight.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

import fastem

warnings.simplefilter("ignore", ConvergenceWarning)  # each call takes just one step
X = load_iris().data[::8, 2:3]  # 19 petal lengths; Anderson 1935, Fisher 1936
poor_start = (X[:, 0] > 4.0).astype(int)
STEPPING = {"init_params": poor_start, "tol": 0, "max_iter": 1, "warm_start": True}


def both_models(power):
    variational = fastem.BayesianGaussianMixture(
        n_components=2,
        weight_concentration_prior_type="dirichlet_distribution",
        mean_prior=[4],
        mean_precision_prior=0.1 * power,
        degrees_of_freedom_prior=2 * power,
        covariance_prior=[[0.3 * power]],
        weight_concentration_prior=2 * power,
        **STEPPING,
    )
    prior = fastem.ConjugatePrior([4], 0.1 * power, 2 * power, 0.3 * power, 2 * power)
    return variational, fastem.GaussianMixture(2, prior=prior, **STEPPING)


def path(model, power):
    """The first component's mean after each step."""
    return [model.fit(X, sample_weight=power).means_[0, 0] for _ in range(6)]


figure, (beliefs, steps, gaps) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
grid = np.linspace(1.1, 1.9, 600)
for power, colour in zip((1, 4, 64), plt.cm.viridis([0.75, 0.45, 0.1]), strict=True):
    variational, delta = both_models(power)
    steps.plot(range(1, 7), path(variational, power), color=colour, label=f"VB, power {power}")
    steps.plot(range(1, 7), path(delta, power), "--", color=colour, label=f"MAP, power {power}")
    spread = np.sqrt(variational.covariances_[0, 0, 0] / variational.mean_precision_[0])
    q = stats.t(variational.degrees_of_freedom_[0], variational.means_[0, 0], spread)
    beliefs.plot(grid, q.pdf(grid), color=colour, label=f"power {power}")
beliefs.set(title="q narrows", xlabel="first mean μ", ylabel="q(μ)")
steps.set(title="The steps draw together", xlabel="iteration", ylabel="first mean")
beliefs.legend()
steps.legend(fontsize="small")

powers = np.logspace(0, 6, 13)
paths = np.array([[path(model, power) for model in both_models(power)] for power in powers])
gaps.loglog(powers, np.abs(paths[:, 0] - paths[:, 1]).max(axis=1), "o-", color="black")
gaps.set(title="The gap falls as 1 / power", xlabel="power", ylabel="largest gap between paths")

figure.savefig("delta_limit.png", dpi=100)
print("Wrote delta_limit.png.")
