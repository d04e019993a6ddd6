"""A linear variational auto-encoder, whose bound rises to the likelihood of PPCA.

The model is x = decoder z + noise. Its E-step is never solved: q(z | x) = N(encoder x, spread²)
has parameters of its own, which climb the bound by gradient steps.
"""

from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from sklearn.datasets import load_wine

import fastem


class Params(NamedTuple):
    decoder: np.ndarray
    noise: float
    encoder: np.ndarray
    spread: np.ndarray


def squared_error(decoder, encoder, spread, moment):
    """E ‖x − decoder z‖² under q, for centred rows whose second moment is `moment`."""
    residual = np.eye(len(moment)) - decoder @ encoder
    return np.trace(residual @ moment @ residual.T) + np.sum((decoder * spread) ** 2)


class LinearVAE(fastem.em.Model):
    def __init__(self, n_sources):
        self.n_sources = n_sources

    def initialize(self, data, rng):
        decoder = 0.1 * rng.standard_normal((data.X.shape[1], self.n_sources))
        return Params(decoder, 1.0, np.zeros_like(decoder.T), np.ones(self.n_sources))

    def e_step(self, params, block):
        decoder, noise, encoder, spread = params
        count, scatter = block.weights.sum(), (block.weights * block.X.T) @ block.X
        error = squared_error(decoder, encoder, spread, scatter / count)
        fit = -(len(scatter) * np.log(2 * np.pi * noise) + error / noise) / 2
        kl = (np.trace(encoder @ scatter @ encoder.T) / count + np.sum(spread**2 - 1)) / 2 - np.log(
            spread
        ).sum()
        return fastem.em.Statistics(objective=count * (fit - kl), count=count, scatter=scatter)

    def m_step(self, params, sums):
        (decoder, noise, encoder, spread), moment = params, sums.scatter / sums.count
        curvature = np.eye(self.n_sources) + decoder.T @ decoder / noise
        rate = 1 / (np.linalg.norm(curvature, 2) * np.linalg.norm(moment, 2))  # never overshoots
        for _ in range(10):
            encoder = encoder + rate * (decoder.T / noise - curvature @ encoder) @ moment
            spread = spread + rate * (1 / spread - np.diag(curvature) * spread)
        decoder = (
            moment @ encoder.T @ np.linalg.inv(encoder @ moment @ encoder.T + np.diag(spread**2))
        )
        return Params(
            decoder, squared_error(decoder, encoder, spread, moment) / len(moment), encoder, spread
        )


def ppca_likelihood(X, n_sources):
    """The maximum, a row, in Tipping and Bishop's closed form."""
    variances = np.linalg.eigvalsh(np.cov(X.T, bias=True))
    variances[:-n_sources] = variances[:-n_sources].mean()
    return -np.sum(np.log(2 * np.pi * variances) + 1) / 2


if __name__ == "__main__":
    X = stats.zscore(load_wine().data)  # Forina and others' wines, as scikit-learn ships them
    result = fastem.em.fit(LinearVAE(3), X, tol=1e-11, max_iter=5000, random_state=0)
    gaps = ppca_likelihood(X, 3) - np.array(result.bounds)

    figure, axis = plt.subplots(figsize=(6, 3.4), layout="constrained")
    axis.semilogy(gaps)
    axis.set(xlabel="iteration", ylabel="nats a row", title="PPCA's likelihood less the bound")
    figure.savefig("linear_vae.png", dpi=90)
    print(f"The bound ends {gaps[-1]:.0e} below PPCA's likelihood. Wrote linear_vae.png.")
