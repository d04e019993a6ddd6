"""Distributions over mixing weights. Each is conjugate: counts add to its concentration."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import xlogy

from fastem._formulas import expected_log_shares, kl_dirichlet, log_beta
from fastem._typing import Array


@dataclass(frozen=True)
class Dirichlet:
    concentration: Array  # (K,)

    def updated(self, counts: Array) -> Self:
        return type(self)(self.concentration + counts)

    def mean(self) -> Array:
        return self.concentration / self.concentration.sum()

    def expected_logs(self) -> Array:
        return expected_log_shares(self.concentration)

    def divergence(self, prior: Self) -> float:
        return float(kl_dirichlet(self.concentration, prior.concentration).sum())

    def log_density(self, weights: Array) -> float:
        return float(xlogy(self.concentration - 1, weights).sum() - log_beta(self.concentration))


class StickBreaking(Dirichlet):
    """A Dirichlet process: component k takes a Beta share of what the earlier ones left.

    `concentration` is (K, 2). What the last leaves goes to components that are never used,
    except that a lone component takes everything.
    """

    def updated(self, counts: Array) -> Self:
        later = np.append(np.cumsum(counts[:0:-1])[::-1], 0)
        return super().updated(np.stack([counts, later], axis=1))

    def mean(self) -> Array:
        taken, left = (self.concentration / self.concentration.sum(axis=1, keepdims=True)).T
        weights = taken * np.append(1, np.cumprod(left[:-1]))
        return weights / weights.sum()

    def expected_logs(self) -> Array:
        taken, left = super().expected_logs().T
        return taken + np.append(0, np.cumsum(left[:-1])) if len(taken) > 1 else np.zeros(1)

    def divergence(self, prior: Self) -> float:
        return super().divergence(prior) if len(self.concentration) > 1 else 0.0
