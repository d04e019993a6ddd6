"""A mixture is weights and a family: p(x) = Σₖ πₖ p(x | k).

Dempster, Laird and Rubin (1977), "Maximum likelihood from incomplete data via the EM algorithm".
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from fastem._data.block import ROW_TERMS, Block
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.views import readable_type, views
from fastem._engine.charts import Chart
from fastem._engine.protocol import Outcome, Stop
from fastem._engine.stepwise import Arrays, Stepwise, surviving_memory
from fastem._errors import NeedsFloat64
from fastem._kernels.micro.stages import Scorer
from fastem._kernels.passes.scoring import Outputs, scoring_pass
from fastem._kernels.runtime.elementary import exp_limit
from fastem._kernels.runtime.routines import jitable
from fastem._models.family import C, ComponentFamily
from fastem._models.rarity import rarity
from fastem._models.weights import LEAST_COUNT, Dirichlet, WeightRule
from fastem._typing import FLOAT32, FLOAT64, Array, DType

EPS = float(np.finfo(np.float64).eps)
# How many times too high a component's cutoff may turn out to have been.
_TOLERATED_FALL = 100
# Below this, the differences between a row's scores are lost in float32's rounding.
_LEAST_FLOAT32_SCORE = -1e4


@dataclass(frozen=True)
class MixtureParams(Generic[C]):
    """The parameters of a mixture, and all that it says of rows."""

    proportions: Array | Dirichlet  # the weights, or in variational Bayes their distribution
    components: C

    @property
    def weights(self) -> Array:
        found = self.proportions
        return found.mean() if isinstance(found, Dirichlet) else found

    @functools.cached_property
    def log_weights(self) -> Array:
        """What is added to each component's log density, to give its score."""
        if isinstance(self.proportions, Dirichlet):
            return self.proportions.expected_logs() + self.components.log_bias
        with np.errstate(divide="ignore"):
            return np.log(self.proportions) + self.components.log_bias

    @property
    def n_features(self) -> int:
        return self.components.n_features

    @property
    def n_parameters(self) -> int:
        return len(self.weights) - 1 + self.components.n_parameters

    def infer(self, X: Array, wanted: str, dtype: DType = FLOAT64, is_strict: bool = True) -> Array:
        """For each row, its "labels", "responsibilities", "scores" or "evidence": its log density.

        A row with no density has no label or responsibilities. That is an error if `is_strict`.
        """
        n_components, (scorer, cutoff) = len(self.log_weights), self.scorer(wanted, dtype)
        outputs = Outputs.allocate(len(X), n_components, dtype, wanted)
        found, has_failed, has_missing = getattr(outputs, wanted), False, False
        is_relative = is_strict and wanted in ("labels", "responsibilities")
        least = _LEAST_FLOAT32_SCORE if is_relative and dtype == FLOAT32 else -math.inf
        for rows, view in views(X, readable_type(X) if scorer.by_row else dtype):
            flags = scoring_pass(view, scorer, Outputs(*(each[rows] for each in outputs)), least)
            has_failed, has_missing = has_failed or flags[0], has_missing or flags[1]
        if wanted == "scores":
            found += scorer.offset
        if wanted in ("scores", "evidence") and (terms := self.components.row_terms(X)) is not None:
            found.T[...] += terms
        if has_missing:
            has_failed |= self.components.infer_incomplete(self, X, wanted, cutoff, found)
        if has_failed and dtype == FLOAT32:
            wider = self.infer(X, wanted, FLOAT64, is_strict)
            return wider.astype(found.dtype, copy=False) if is_relative else wider
        if has_failed and is_relative:
            raise ValueError(self.components.why_no_density)
        return found

    def scorer(self, wanted: str, dtype: DType) -> tuple[Scorer, float]:
        """With the cutoff. It is kept, since making it takes longer than scoring a few rows."""
        n_components = len(self.log_weights)
        if (wanted, dtype) not in self._scorers:
            negligible = math.log(np.finfo(dtype).eps / n_components)
            cutoff = {"labels": -1, "evidence": negligible}.get(wanted, exp_limit(dtype))
            cutoffs = np.full(n_components, -np.inf if wanted == "scores" else cutoff, dtype)
            self._scorers[wanted, dtype] = self.components.scorer(self.log_weights, cutoffs), cutoff
        return self._scorers[wanted, dtype]

    @functools.cached_property
    def _scorers(self) -> dict[tuple[str, DType], tuple[Scorer, float]]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_scorers"}

    def rough_labels(self, X: Array, dtype: DType = FLOAT64) -> Array:
        """Labels for sorting or splitting rows, where any will do for a row with no density."""
        return self.infer(X, "labels", dtype, is_strict=False)

    def rarity(self, X: Array, dtype: DType) -> Array:
        labels = functools.partial(self.rough_labels, X, dtype)
        return rarity(self.infer(X, "evidence", dtype), X.shape[1], self.weights, labels)

    def surprise(self, X: Array, dtype: DType = FLOAT64) -> Array:
        """Minus the log of each row's largest responsibility."""
        parts = responsibilities_in_parts(self, X, dtype)
        return -np.log(np.concatenate([table.max(axis=1) for _, table in parts]))

    def draw(self, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        return self.components.draw(self.weights, n_rows, rng)

    def impute(self, X: Array, deviations: Array | None, rng: np.random.Generator | None) -> None:
        """Replace NaN in X with conditional means, or with draws if there is an `rng`."""
        self.components.impute(self, X, deviations, rng)


def draw_labels(responsibilities: Array, rng: np.random.Generator) -> Array:
    """A component for each row of the table (N, K)."""
    edges = responsibilities.cumsum(axis=1)
    return (edges[:, :-1] <= rng.random((len(edges), 1)) * edges[:, -1:]).sum(axis=1)


def responsibilities_in_parts(
    params: Any, X: Array, dtype: DType = FLOAT64
) -> Iterator[tuple[slice, Array]]:
    """Of any mixture, a few rows at a time, so that no table of them all exists."""
    start, step = 0, 1024
    while start < len(X):
        table = params.infer(X[start : start + step], "responsibilities", dtype)
        yield slice(start, start + step), table
        start, step = start + step, max(256, 2**20 // table.shape[1])


@dataclass(frozen=True)
class Mixture(Stepwise[MixtureParams[C]]):
    family: ComponentFamily[C]
    weights: WeightRule

    is_averaged = takes_samples = True

    def arrange(self, data: Dataset, params: MixtureParams[C], is_once: bool = False) -> Dataset:
        data = data.prepared(functools.partial(self.readable, params.components))
        if is_once or self.family.by_row:
            return data
        labeller = functools.partial(params.rough_labels, dtype=data.dtype)
        return data.ordered_by(labeller if len(params.weights) > 1 else None)

    def readable(self, components: C | None, rows: InMemory) -> InMemory:
        """The rows as the family's stages take them, and with any of the components' row terms."""
        rows = rows.unparted() if self.family.takes_nan else rows
        rows = rows.unconverted() if self.family.by_row else rows
        terms = (
            components.row_terms(rows.X) if components and ROW_TERMS not in rows.extras else None
        )
        return rows if terms is None else rows.with_extra(ROW_TERMS, terms)

    def e_step(self, params: MixtureParams[C], block: Block) -> Any:
        statistics = pruned_e_step(self.family, params, block)
        if not math.isfinite(statistics.objective):
            if block.dtype == FLOAT32:
                raise NeedsFloat64
            raise ValueError(params.components.why_no_density)
        return statistics

    def m_step(self, params: MixtureParams[C] | None, statistics: Any) -> MixtureParams[C]:
        """With no `params`, it gives the first ones, from the statistics of a split of the rows."""
        proportions = self.weights.update(params and params.proportions, statistics.counts)
        components = self.family.update(params.components if params else None, statistics)
        return MixtureParams(proportions, components)

    def begin(self, params: MixtureParams[C]) -> MixtureParams[C]:
        return MixtureParams(params.proportions, self.family.begin(params.components))

    def run_compiled(
        self, data: Dataset, params: MixtureParams[C], loop: Any, stop: Stop
    ) -> Outcome | None:
        if loop.has_converged or (stop.is_auto and not loop.is_accelerated):
            return None
        return self.family.run_compiled(self, data, params, loop, stop)

    def penalty(self, params: MixtureParams[C]) -> float:
        return self.weights.penalty(params.proportions) + self.family.penalty(params.components)

    def count_parameters(self, params: MixtureParams[C]) -> int:
        return params.n_parameters

    def chart(self, params: MixtureParams[C], total_weight: float) -> Chart[Any] | None:
        return self.family.chart(self, params, total_weight)

    def suits_float32(self, params: MixtureParams[C]) -> bool:
        return self.family.suits_float32(params.components)

    def count_components(self, params: MixtureParams[C]) -> int:
        return len(params.weights)

    def shortlisted(self, data: InMemory, params: MixtureParams[C]) -> InMemory:
        labeller = functools.partial(params.rough_labels, dtype=data.dtype)
        return self.readable(params.components, data).shortlisted(labeller, params.weights)

    def rarity(self, params: MixtureParams[C], X: Array, dtype: DType) -> Array:
        return params.rarity(X, dtype)

    @property
    def implies_statistics(self) -> bool:
        return self.family.implies_statistics

    @property
    def needs_fit_statistics(self) -> bool:
        return self.family.has_prior or not self.implies_statistics

    def implied_statistics(self, params: MixtureParams[C]) -> Any:
        return self.family.implied_statistics(params.components, params.weights)

    def least_memory(self, params: MixtureParams[C], statistics: Any) -> float:
        surviving = surviving_memory(statistics.counts, self.family.n_spanned(params.components))
        return max(params.components.n_parameters / 2, surviving)

    def restore(self, params: MixtureParams[C], arrays: Arrays) -> Any:
        return self.family.restore(params.components, len(params.weights), arrays)


@jitable
def least_cutoff(n_rows: float) -> float:
    """In float64, it skips only responsibilities that could not matter to an empty component."""
    return math.log(EPS * LEAST_COUNT / n_rows)


def pruned_e_step(family: ComponentFamily[C], params: MixtureParams[C], block: Block) -> Any:
    """The family's E-step, which may skip only the responsibilities that rounding would lose.

    One is skipped when it is below rounding error times its component's weight, so that all those
    skipped add up to no more than the rounding of that component's count. Only a block with most
    of the rows can tell how small a count has become. Any other skips only what could not matter
    even to an empty component. This rule is fastem's own.
    """
    least, dtype = LEAST_COUNT * block.weight_unit / block.total_weight, block.dtype
    log_eps, log_weights = math.log(np.finfo(dtype).eps), params.log_weights
    expected = log_weights.clip(math.log(least), 0 if block.holds_most else math.log(least))
    if block.label >= 0:
        log_weights = np.where(block.allows(len(log_weights)), log_weights, -np.inf)
    for _ in range(2):  # again if a count fell so far that what was skipped could matter
        cutoffs = np.maximum(expected + log_eps, exp_limit(dtype)).astype(dtype)
        statistics = family.e_step(params.components, log_weights, cutoffs, block)
        found = np.log(statistics.counts / block.total_weight + least)
        if not (found <= expected - math.log(_TOLERATED_FALL)).any():
            break
        expected = np.minimum(expected, found)
    return statistics
