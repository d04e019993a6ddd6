"""One linear model, two kinds of source: clusters from a shared mixture, ICA from independent ones.

Each model is built from known parameters, sampled, and fitted again from the samples alone.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastem

A, noise = [[1, -1], [1, 1]], 0.01
shared = fastem.MixtureSourcePPCA.from_parameters(
    A, noise, weights=[0.5, 0.5], source_means=[[0, 0], [3, 0]], source_covariances=[np.eye(2)] * 2
)
independent = fastem.IndependentFactorAnalysis.from_parameters(
    A,
    noise,
    weights=np.full((2, 2), 0.5),
    source_means=np.zeros((2, 2)),
    source_variances=[[1, 0.3**2]] * 2,
)

figure, rows = plt.subplots(2, 3, figsize=(11, 7.2), layout="constrained")
for truth, name, (left, middle, right) in zip(
    (shared, independent), ("One shared mixture", "Independent mixtures"), rows, strict=True
):
    X = truth.sample(20_000, random_state=0)[0]
    fit = type(truth)(n_sources=2, n_components=2, random_state=0).fit(X)
    print(f"{name}: {truth.score(X):.4f} a row for the truth, {fit.score(X):.4f} for the fit.")

    fastem.plot.density(truth, ax=left, colors="black")
    fastem.plot.density(fit, X, ax=middle, colors="C3")
    fastem.plot.components(fit, X, ax=right)
    limits = (-4.5, 7.5) if truth is shared else (-4.5, 4.5)
    for ax, title in zip(
        (left, middle, right), (name, "Fitted to samples", "Its states"), strict=True
    ):
        ax.set(title=title, xlabel="x₁", ylabel="x₂", xlim=limits, ylim=limits, aspect="equal")

figure.savefig("mixture_sources.png", dpi=90)
print("Wrote mixture_sources.png.")
