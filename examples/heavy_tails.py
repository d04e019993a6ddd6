"""Three clusters with heavy tails. Gaussians spend a component on the tails, and lose a cluster."""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import fastem

rng, truth = np.random.default_rng(0), np.arange(3).repeat(1000)
means, scales = [[0, 0], [7, 0], [3, 6]], [[[1, 0.6], [0.6, 1]], 0.7, [[2, -0.7], [-0.7, 0.6]]]
parts = (stats.multivariate_t(*each, 2) for each in zip(means, scales, strict=True))
X = np.vstack([each.rvs(1000, random_state=rng) for each in parts])

figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, kind in zip(axes, (fastem.StudentMixture, fastem.GaussianMixture), strict=True):
    labels = kind(3, random_state=0).fit_predict(X)
    ax.scatter(*X.T, c=[f"C{k}" for k in labels], s=5, alpha=0.6, linewidths=0)
    title = f"{kind.__name__}: adjusted Rand index {adjusted_rand_score(truth, labels):.2f}"
    ax.set(title=title, xlim=(-10, 17), ylim=(-8, 13), aspect="equal")
figure.savefig("heavy_tails.png", dpi=90)
print("Wrote heavy_tails.png.")
