"""A mixture's weights: distributions over them, and the rules by which EM updates them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import xlogy

from fastem._data.dataset import Dataset
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import dense, sum_of
from fastem._models.distributions import digamma, kl_dirichlet, log_beta
from fastem._typing import Array

# The weight, in rows, that keeps an empty component's logarithms and quotients finite.
LEAST_COUNT = 10 * np.finfo(float).eps


@dataclass(frozen=True)
class Dirichlet:
    """It is conjugate to the weights: counts add to its concentration."""

    concentration: Array  # (K,)

    is_sticks: ClassVar[bool] = False

    @property
    def rows(self) -> Array:
        """The concentration as routines take it, with a row for each Dirichlet."""
        return dense(np.atleast_2d(self.concentration))

    def updated(self, counts: Array) -> Self:
        found = add_counts(self.rows, dense(counts), self.is_sticks)
        return type(self)(found.reshape(self.concentration.shape))

    def mean(self) -> Array:
        return self.concentration / self.concentration.sum()

    def peak(self) -> Array:
        """The mode; or the mean, if the mode would leave some component with no weight."""
        excess = self.concentration - 1
        return excess / excess.sum() if excess.min() > 0 else self.mean()

    def expected_logs(self) -> Array:
        return expected_logs(self.rows, self.is_sticks)

    def divergence(self, prior: Self) -> float:
        return divergence(self.rows, prior.rows, self.is_sticks)

    def log_density(self, weights: Array) -> float:
        return float(xlogy(self.concentration - 1, weights).sum() - log_beta(self.concentration))


class StickBreaking(Dirichlet):
    """A Dirichlet process: component k takes a Beta fraction of what the earlier ones left.

    `concentration` is (K, 2). What the last leaves goes to components that are never used,
    except that a lone component takes everything. See Blei and Jordan (2006), "Variational
    inference for Dirichlet process mixtures".
    """

    is_sticks = True

    def mean(self) -> Array:
        taken, left = (self.concentration / self.concentration.sum(axis=1, keepdims=True)).T
        weights = taken * np.append(1, np.cumprod(left[:-1]))
        return weights / weights.sum()


@routine
def add_counts(rows: Array, counts: Array, is_sticks: bool) -> Array:
    found, later = rows.copy(), 0.0
    for k in range(len(counts) - 1, -1, -1):
        if is_sticks:
            found[k, 0], found[k, 1] = found[k, 0] + counts[k], found[k, 1] + later
        else:
            found[0, k] += counts[k]
        later += counts[k]
    return found


@routine
def expected_logs(rows: Array, is_sticks: bool) -> Array:
    """E log π."""
    found, left = np.zeros(len(rows) if is_sticks else rows.shape[1]), 0.0
    for k in range(len(found) if len(found) > 1 else 0):
        if is_sticks:
            whole = digamma(rows[k, 0] + rows[k, 1])
            found[k], left = left + digamma(rows[k, 0]) - whole, left + digamma(rows[k, 1]) - whole
        else:
            left = left if k else -digamma(sum_of(rows[0]))
            found[k] = left + digamma(rows[0, k])
    return found


@routine
def divergence(rows: Array, prior: Array, is_sticks: bool) -> float:
    found = 0.0
    for i in range(0 if is_sticks and len(rows) == 1 else len(rows)):
        found += kl_dirichlet(rows[i], prior[i])
    return found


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


@jitable
def likeliest_log_weights(counts: Array, weight_unit: float) -> Array:
    """The logarithm of `MaximumLikelihood.update`, for compiled runs."""
    found, least = counts.copy(), LEAST_COUNT * weight_unit
    total = sum_of(counts) + len(counts) * least
    for k in range(len(counts)):
        found[k] = math.log((counts[k] + least) / total)
    return found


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
