"""A mixture beside a uniform background, which takes the rows that no component explains.

p(x) = (1 − b) Σₖ ωₖ N(x; μₖ, Σₖ) + b / V, where V is a volume. See Banfield and Raftery (1993),
"Model-based Gaussian and non-Gaussian clustering". An E-step first finds how much of each row the
Gaussians take together. Their own E-step then gets the rows with those weights.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastem._data.block import WEIGHTS, Block, lay_out
from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._engine.charts import StatisticsChart
from fastem._engine.protocol import Stop
from fastem._engine.stepwise import Arrays
from fastem._errors import TOO_FAR
from fastem._kernels.passes.scoring import Outputs, scoring_pass
from fastem._models.gaussian.box import Box
from fastem._models.gaussian.chart import GaussianChart
from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.gaussian.moments import Moments
from fastem._models.mixture import Mixture, MixtureParams, pruned_e_step, responsibilities_in_parts
from fastem._policy import POLICY
from fastem._typing import FLOAT64, Array, DType

_LEAST_WEIGHT = 1e-15  # of the background, and of the Gaussians, so that each has a logarithm
_MOST_GAP = 80  # between two log densities. It keeps what is derived from subnormal numbers.


@dataclass(frozen=True)
class BackgroundParams(MixtureParams[Gaussians]):
    """Its `weights` are the ω, which add up to 1. The background has the label −1."""

    background: float  # b
    box: Box

    @classmethod
    def beside(cls, params: GaussianParams, background: float, box: Box) -> Self:
        weight = min(max(float(background), _LEAST_WEIGHT), 1 - _LEAST_WEIGHT)
        return cls(params.proportions, params.components, weight, box)

    @functools.cached_property
    def plain(self) -> GaussianParams:
        return MixtureParams(self.proportions, self.components)

    def infer(self, X: Array, wanted: str, dtype: DType = FLOAT64, is_strict: bool = True) -> Array:
        """Tables have a last column for the background."""
        if wanted == "labels":
            parts = responsibilities_in_parts(self, X, dtype)
            labels = np.concatenate([table.argmax(axis=1) for _, table in parts])
            return np.where(labels == len(self.weights), -1, labels)
        if wanted == "scores":
            own = self.plain.infer(X, wanted, dtype) + math.log1p(-self.background)
            others = math.log(self.background) + self.box.log_densities(X)
            return np.column_stack([own, np.broadcast_to(others, len(X))]).astype(own.dtype)
        evidence, taken, left = self._share_rows(X, dtype)
        if wanted == "evidence":
            return evidence.astype(dtype, copy=False)
        own = self.plain.infer(X, wanted, dtype, is_strict=False) * taken[:, None]
        return np.column_stack([np.where(taken[:, None] > 0, own, 0), left]).astype(dtype)

    def share(self, evidence: Array, uniform: Array | float) -> tuple[Array, Array, Array]:
        """From the Gaussians' and the box's log densities: the whole one, and what each takes."""
        own = evidence.astype(np.float64) + math.log1p(-self.background)
        other = uniform + math.log(self.background)
        gaps = np.abs(own - other)
        odds = np.exp(-np.minimum(gaps, _MOST_GAP)) * (gaps < _MOST_GAP)
        more, is_own = 1 / (1 + odds), own > other
        less = odds * more
        whole = np.maximum(own, other) + np.log1p(odds)
        return whole, np.where(is_own, more, less), np.where(is_own, less, more)

    def draw(self, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        X, labels = self.plain.draw(n_rows, rng)
        is_left = rng.random(n_rows) < self.background
        X[is_left], labels[is_left] = self.box.draw(is_left.sum(), rng), -1
        return X, labels

    def impute(self, X: Array, deviations: Array | None, rng: np.random.Generator | None) -> None:
        indices = np.flatnonzero(np.isnan(X).any(axis=1))
        if not len(indices):
            return
        rows, box = X[indices].astype(np.float64), self.box
        is_missing, (_, taken, left) = np.isnan(rows), self._share_rows(rows, FLOAT64)
        rows[taken == 0] = np.nan  # they might be too far to condition on
        spreads, taken, left = np.zeros(rows.shape), taken[:, None], left[:, None]
        self.plain.impute(rows, None if deviations is None else spreads, rng)
        if rng is None:
            values = taken * rows + left * box.centre
        else:
            values = np.where(rng.random(left.shape) < left, box.draw(len(rows), rng), rows)
        X[indices] = np.where(is_missing, values, X[indices])
        if deviations is not None:
            within = taken * spreads**2 + left * box.variances
            variances = within + taken * left * (rows - box.centre) ** 2
            deviations[indices] = np.where(is_missing, np.sqrt(variances), 0)

    def _share_rows(self, X: Array, dtype: DType) -> tuple[Array, Array, Array]:
        return self.share(self.plain.infer(X, "evidence", dtype), self.box.log_densities(X))


@dataclass(frozen=True)
class BackgroundMoments:
    own: Moments  # the Gaussians'
    count: float  # the background's
    objective: float = 0.0

    def __add__(self, other: Self) -> Self:
        objective = self.objective + other.objective
        return type(self)(self.own + other.own, self.count + other.count, objective)

    def scaled(self, factor: float) -> Self:
        return type(self)(self.own.scaled(factor), self.count * factor, self.objective * factor)

    @property
    def counts(self) -> Array:
        return self.own.counts

    @property
    def weight(self) -> float:
        return self.own.weight + self.count

    def arrays(self) -> Arrays:
        return self.own.arrays() | {"background": np.array([self.count])}


@dataclass(frozen=True)
class BackgroundMixture(Mixture[Gaussians]):
    """Its parameters are always `BackgroundParams`."""

    box: Box

    @property
    def plain(self) -> Mixture[Gaussians]:
        return Mixture(self.family, self.weights)

    def arrange(self, data: Dataset, params: Any, is_once: bool = False) -> Dataset:
        return super().arrange(data, params.plain, is_once)

    def e_step(self, params: Any, block: Block) -> BackgroundMoments:
        if block.label >= 0:
            own = super().e_step(params.plain, block)
            share = block.total_weight * math.log1p(-params.background)
            return BackgroundMoments(own, 0.0, own.objective + share)
        weights = block.weights.ravel()
        uniform: Array | float = -self.box.log_volume
        if block.most_missing:
            assert isinstance(block.rows, np.ndarray)
            uniform = np.ravel(self.box.log_densities(block.rows[:, : block.n_features]))
        evidence, taken, left = params.share(_evidence(params.plain, block), uniform)
        theirs = lay_out(weights * taken, slice(len(weights)), len(weights), block.dtype)
        own = pruned_e_step(
            self.family, params.plain, replace(block, extras={WEIGHTS: theirs}, cache={})
        )
        count, objective = (float(weights @ each) * block.weight_unit for each in (left, evidence))
        if not math.isfinite(objective):
            raise ValueError(TOO_FAR)
        return BackgroundMoments(own, count, objective)

    def m_step(self, params: Any, statistics: BackgroundMoments) -> BackgroundParams:
        own = super().m_step(params, statistics.own)
        return BackgroundParams.beside(own, statistics.count / statistics.weight, self.box)

    def begin(self, params: Any) -> BackgroundParams:
        return BackgroundParams.beside(super().begin(params), params.background, self.box)

    def run_compiled(self, data: Dataset, params: Any, loop: Any, stop: Stop) -> None:
        return None

    def chart(self, params: Any, total_weight: float) -> "_BackgroundChart":
        return _BackgroundChart(GaussianChart(self.plain, params, total_weight))

    def count_components(self, params: Any) -> int:
        return 1  # the pass that finds the background's share keeps to no shortlists

    def implied_statistics(self, params: Any) -> BackgroundMoments:
        own = super().implied_statistics(params)
        return BackgroundMoments(own.scaled(1 - params.background), params.background)

    def restore(self, params: Any, arrays: Arrays) -> BackgroundMoments:
        count = check_parameter(arrays["background"], "running_statistics_", (1,))[0]
        return BackgroundMoments(super().restore(params, arrays), count)


def _evidence(params: GaussianParams, block: Block) -> Array:
    """For each place in the block's strips."""
    scorer, cutoff = params.scorer("evidence", block.dtype)
    out = Outputs.allocate(block.weights.size, len(params.weights), block.dtype, "evidence")
    if block.most_missing:
        params.components.conditioner(params.log_weights, cutoff).score(block, out)
    else:
        scoring_pass(block.rows, scorer, out)
    return out.evidence


@dataclass(frozen=True)
class _BackgroundChart(StatisticsChart[Any]):
    """The Gaussians' chart, and last the background's count."""

    own: GaussianChart

    def flatten(self, statistics: BackgroundMoments) -> Array:
        return np.append(self.own.flatten(statistics.own), statistics.count / self.own.total_weight)

    def natural(self, params: BackgroundParams) -> Array:
        found = np.append(self.own.natural(params), math.log(params.background))
        found[: len(params.weights)] += math.log1p(-params.background)
        return found

    def params_at(self, position: Array, near: BackgroundParams) -> BackgroundParams:
        weight = position[-1] / (position[-1] + position[: len(near.weights)].sum())
        return BackgroundParams.beside(self.own.params_at(position[:-1], near), weight, near.box)

    def is_too_far(self, position: Array, target: Array, after: BackgroundParams) -> Array:
        own = self.own.is_too_far(position[:-1], target[:-1], after)
        return np.append(own, position[-1] < POLICY.least_kept * target[-1])
