"""The same default call in scikit-learn and in fastem, on four clusters that are plain to see."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score

import fastem

rng = np.random.default_rng(0)
groups = rng.choice(4, 2000, p=[0.35, 0.3, 0.25, 0.1])
means = np.array([[0, 0], [0, 1.8], [0, 3.6], [6, -1]])
slanted, small = [[9, 4.2], [4.2, 2.04]], [[0.5, 0], [0, 0.4]]
roots = np.linalg.cholesky([slanted, slanted, slanted, small])
X = means[groups] + np.einsum("nij,nj->ni", roots[groups], rng.standard_normal((2000, 2)))

figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), sharex=True, sharey=True, layout="constrained")
for ax, name, library in zip(axes, ["scikit-learn", "fastem"], [mixture, fastem], strict=True):
    fits = [library.GaussianMixture(4, random_state=seed).fit(X) for seed in range(20)]
    n_right = sum(adjusted_rand_score(groups, fit.predict(X)) > 0.95 for fit in fits)
    first = fits[0]
    shown = fastem.GaussianMixture.from_parameters(first.weights_, first.means_, first.covariances_)
    fastem.plot.components(shown, X, ax=ax).get_legend().remove()
    ax.set(title=f"{name}: right for {n_right} seeds of 20", xlabel="", ylabel="")
figure.savefig("right_by_default.png", dpi=90)
print("Wrote right_by_default.png.")
