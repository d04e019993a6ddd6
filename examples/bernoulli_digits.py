"""A mixture of Bernoulli components on binarised digits: three functions make a new family."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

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

if __name__ == "__main__":
    X = load_digits().data > 8  # Alpaydin and Kaynak's digits, as scikit-learn ships them
    model = fastem.FamilyMixture(bernoulli, 12, n_init=3, random_state=0).fit(X)

    figure, axes = plt.subplots(1, 12, figsize=(12, 1.5), layout="constrained")
    for axis, log_odds, weight in zip(axes, model.params_[0], model.weights_, strict=True):
        axis.imshow(1 / (1 + np.exp(-log_odds.reshape(8, 8))), cmap="Greys", vmin=0, vmax=1)
        axis.set(title=f"{weight:.0%}", xticks=[], yticks=[])
    figure.savefig("bernoulli_digits.png", dpi=90)
    print(f"Log-likelihood {model.score(X):.2f} a digit. Wrote bernoulli_digits.png.")
