"""A mixture of linear regressions: a few functions of one row make a new family.

A row holds the inputs, and then the response. Each component is a line with noise of its own.
"""

import math

import matplotlib.pyplot as plt
import numpy as np

import fastem


def log_density(row, k, params):
    coefficients, variances = params
    error = row[-1] - coefficients[k, 0]
    for j in range(len(row) - 1):
        error -= coefficients[k, j + 1] * row[j]
    return -(error**2 / variances[k] + math.log(2 * math.pi * variances[k])) / 2


def statistics(row, out):
    """The product of each pair among 1, the inputs and the response."""
    size = len(row) + 1
    for i in range(size):
        for j in range(size):
            out[i * size + j] = (row[i - 1] if i else 1.0) * (row[j - 1] if j else 1.0)


def m_step(counts, averages, params):
    size = math.isqrt(averages.shape[1])
    moments = averages.reshape(-1, size, size)
    cross = moments[:, :-1, -1]
    coefficients = np.einsum("kij,kj->ki", np.linalg.pinv(moments[:, :-1, :-1]), cross)
    variances = moments[:, -1, -1] - (coefficients * cross).sum(axis=1)
    return coefficients, variances.clip(1e-6)


regression = fastem.Family(
    log_density,
    statistics,
    n_statistics=lambda width: (width + 1) ** 2,
    m_step=m_step,
    n_parameters=lambda width: width + 1,
)

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, lines = rng.uniform(0, 10, 900), np.array([[1, 0.9, 0.4], [9, -0.7, 0.7], [4, 0.1, 0.2]])
    intercepts, slopes, noises = lines.repeat(300, axis=0).T
    X = np.column_stack([x, rng.normal(intercepts + slopes * x, noises)])
    model = fastem.FamilyMixture(regression, 3, random_state=0).fit(X)

    figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for k, (intercept, slope) in enumerate(model.params_[0]):
        ax.scatter(*X[model.predict(X) == k].T, s=6, alpha=0.5, linewidths=0)
        ax.axline((0, intercept), slope=slope, color=f"C{k}")
    ax.set(xlabel="input", ylabel="response")
    figure.savefig("regressions.png", dpi=90)
    print(f"Intercepts and slopes: {model.params_[0].round(2).tolist()}. Wrote regressions.png.")
