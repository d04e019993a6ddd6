"""A mixture's weights: distributions over them, and the rules by which EM updates them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import xlogy

from fastem._data.dataset import Dataset
from fastem._formulas import expected_log_weights, kl_dirichlet, log_beta
from fastem._typing import Array

# The weight, in rows, that keeps an empty component's logarithms and quotients finite.
LEAST_COUNT = 10 * np.finfo(float).eps


@dataclass(frozen=True)
class Dirichlet:
    """It is conjugate to the weights: counts add to its concentration."""

    concentration: Array  # (K,)

    def updated(self, counts: Array) -> Self:
        return type(self)(self.concentration + counts)

    def mean(self) -> Array:
        return self.concentration / self.concentration.sum()

    def peak(self) -> Array:
        """The mode; or the mean, if the mode would leave some component with no weight."""
        excess = self.concentration - 1
        return excess / excess.sum() if excess.min() > 0 else self.mean()

    def expected_logs(self) -> Array:
        return expected_log_weights(self.concentration)

    def divergence(self, prior: Self) -> float:
        return float(kl_dirichlet(self.concentration, prior.concentration).sum())

    def log_density(self, weights: Array) -> float:
        return float(xlogy(self.concentration - 1, weights).sum() - log_beta(self.concentration))


class StickBreaking(Dirichlet):
    """A Dirichlet process: component k takes a Beta fraction of what the earlier ones left.

    `concentration` is (K, 2). What the last leaves goes to components that are never used,
    except that a lone component takes everything. See Blei and Jordan (2006), "Variational
    inference for Dirichlet process mixtures".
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


class WeightRule(ABC):
    @abstractmethod
    def update(self, current: Any, counts: Array) -> Array | Dirichlet:
        """The M-step, given each component's total responsibility. A start has no `current`."""

    def penalty(self, proportions: Any) -> float:
        """The weights' part of `Fittable.penalty`."""
        return 0.0


@dataclass(frozen=True)
class MaximumLikelihood(WeightRule):
    least_count: float  # `LEAST_COUNT` times the weight of one row

    @classmethod
    def for_data(cls, data: Dataset) -> Self:
        return cls(LEAST_COUNT * data.weight_unit)

    def update(self, current: Any, counts: Array) -> Array:
        counts = counts + self.least_count
        return counts / counts.sum()


@dataclass(frozen=True)
class PosteriorMode(WeightRule):
    prior: Dirichlet
    least_count: float

    def update(self, current: Any, counts: Array) -> Array:
        excess = self.prior.updated(counts).concentration - 1
        return MaximumLikelihood(self.least_count).update(current, excess)

    def penalty(self, proportions: Array) -> float:
        return -self.prior.log_density(proportions)


@dataclass(frozen=True)
class WholePosterior(WeightRule):
    prior: Dirichlet

    def update(self, current: Any, counts: Array) -> Dirichlet:
        return self.prior.updated(counts)

    def penalty(self, proportions: Dirichlet) -> float:
        return proportions.divergence(self.prior)


@dataclass(frozen=True)
class Held(WeightRule):
    """The weights stay where `rule` starts them."""

    rule: WeightRule

    def update(self, current: Any, counts: Array) -> Array | Dirichlet:
        return self.rule.update(None, counts) if current is None else current

    def penalty(self, proportions: Any) -> float:
        return self.rule.penalty(proportions)
