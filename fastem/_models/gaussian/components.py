"""Weighted Gaussian densities, evaluated by the kernels: the E-step and all scoring."""

import math
from dataclasses import dataclass

import numpy as np

from fastem._data.arrays import batches
from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.validation import TOO_FAR
from fastem._kernels.micro.moments import POOLED_PRODUCTS
from fastem._kernels.micro.scores import WHITENED, GaussianTables, pack_triangles
from fastem._kernels.passes.scoring import Outputs, scoring_pass
from fastem._kernels.passes.student import student_pass
from fastem._kernels.runtime.elementary import exp_limit
from fastem._models.gaussian.conditioning import Conditioner
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import TOLERATED_LOSS, Moments, take_moments
from fastem._typing import FLOAT64, Array, DType

# The weight, in rows, that keeps an empty component's logarithms and quotients finite.
LEAST_COUNT = 10 * np.finfo(float).eps


@dataclass(frozen=True)
class Gaussians:
    """score[k] = log_weights[k] + log N(x; means[k], (U Uᵀ)⁻¹), where U is factors[k]."""

    shape: Layout
    log_weights: Array
    means: Array
    factors: Array
    log_priors: Array | None = None  # for a row with nothing in it, if not `log_weights`

    def moments(self, block: Block, floor: Array | float = 0) -> Moments:
        """The E-step. `floor` is as for `take_moments`.

        A responsibility is skipped when it is below rounding error times the component's weight,
        so that all those skipped add up to no more than the rounding of the component's count.
        Only a block with most of the rows can tell how small a count has become. The others skip
        only what could not matter even to an empty component.
        """
        dtype = block.dtype
        least = LEAST_COUNT * block.weight_unit / block.total_weight
        log_shares = np.minimum(np.maximum(self.log_weights, math.log(least)), 0)
        if not block.is_most:
            cutoffs = np.full(len(log_shares), math.log(least * np.finfo(dtype).eps))
            has_missing = block.most_missing > 0
            source = self.conditioner(cutoffs) if has_missing else self._components(dtype, cutoffs)
            # A block of a sorted file has little scatter of its own, but others will add theirs.
            n_rows = block.total_weight / block.weight_unit
            expected = self.shape.pool(np.exp(log_shares) * n_rows)[:, None]
            elsewhere = 0.1 * expected / self.shape.precision_diagonal(self.factors)
            return take_moments(block, self.shape, source, self.means, floor, elsewhere)
        for _ in range(2):  # again if a count fell so far that what was skipped could matter
            components = self._components(dtype, log_shares + math.log(np.finfo(dtype).eps))
            moments = take_moments(block, self.shape, components, self.means, floor)
            found = np.log(moments.counts / block.total_weight + least)
            if (found > log_shares - math.log(TOLERATED_LOSS)).all():
                break
            log_shares = np.minimum(log_shares, found)
        return moments

    def sort(self, rows: Dataset) -> None:
        """Pack the rows by their best component, so that the E-step can skip the others."""
        if len(self.means) > 1:
            rows.sort_by(lambda X: self.rough_labels(X, rows.dtype))

    def conditioner(self, cutoffs: Array | float = -np.inf, is_even: bool = False) -> Conditioner:
        components = self._components(FLOAT64, np.full(len(self.means), cutoffs), may_whiten=False)
        log_priors = self.log_weights if self.log_priors is None else self.log_priors
        roots = self.shape.kernel_factors(self.factors)
        return Conditioner.of(components, roots, log_priors, is_even)

    def labels(self, X: Array, dtype: DType) -> Array:
        return self._infer(X, dtype, "labels", -1).labels

    def rough_labels(self, X: Array, dtype: DType) -> Array:
        """`labels`, but any label will do for a row whose scores overflow."""
        return self._infer(X, dtype, "labels", -1, may_overflow=True).labels

    def log_density(self, X: Array, dtype: DType) -> Array:
        negligible = math.log(np.finfo(dtype).eps / len(self.means))
        return self._infer(X, dtype, "evidence", negligible, may_overflow=True).evidence

    def responsibilities(self, X: Array, dtype: DType) -> Array:
        return self._infer(X, dtype, "responsibilities", -np.inf).responsibilities

    def surprise(self, X: Array, dtype: DType) -> Array:
        """Minus the log of each row's largest responsibility."""
        step = max(256, 2**20 // len(self.means))
        parts = (
            self.responsibilities(X[start : start + step], dtype)
            for start in range(0, len(X), step)
        )
        return -np.log(np.concatenate([part.max(axis=1) for part in parts]))

    def log_joint(self, X: Array, dtype: DType) -> Array:
        scores = self._infer(X, dtype, "scores", -np.inf, may_overflow=True).scores
        scores += self._constants().max()
        return scores

    def student_log_density(self, X: Array, constants: Array, tails: Array, shrink: Array) -> Array:
        """For Student-t components, as `Belief.predictive` gives them, in the Gaussians' places."""
        dtype, ones = FLOAT64, np.ones(len(self.means))
        distances = self._components(dtype, 0 * ones)
        distances.constants.fill(0)
        distances.cutoffs.fill(-np.inf)
        negligible = ones * math.log(np.finfo(dtype).eps / len(ones))
        # The components' factors are scaled to give half of each squared distance.
        terms = np.array([self.log_weights + constants, tails, 2 * shrink, negligible])
        out = np.empty(len(X))
        for rows, batch in batches(X, dtype):
            student_pass(batch, distances, terms, out[rows])
        return out

    def _infer(
        self, X: Array, dtype: DType, wanted: str, cutoff: float, may_overflow: bool = False
    ) -> Outputs:
        outputs = Outputs.room(len(X), len(self.means), dtype, wanted)
        components = self._components(dtype, np.full(len(self.means), float(cutoff)))
        if wanted == "scores":  # none may be abandoned
            components.cutoffs.fill(-np.inf)
        overflowed = has_missing = False
        for rows, batch in batches(X, dtype):
            flags = scoring_pass(batch, components, Outputs(*(out[rows] for out in outputs)))
            overflowed, has_missing = overflowed or flags[0], has_missing or flags[1]
        if has_missing:
            overflowed |= self.conditioner(cutoff).infer(X, wanted, getattr(outputs, wanted))
        if overflowed and dtype == np.float32:
            return self._infer(X, FLOAT64, wanted, cutoff, may_overflow)
        if overflowed and not may_overflow:
            raise ValueError(TOO_FAR)
        return outputs

    def _constants(self) -> Array:
        n_features = self.means.shape[1]
        log_determinants = self.shape.log_determinants(self.factors, n_features)
        return self.log_weights + log_determinants - n_features / 2 * math.log(2 * math.pi)

    def _components(self, dtype: DType, cutoffs: Array, may_whiten: bool = True) -> GaussianTables:
        shape, means, constants = self.shape, self.means, self._constants()
        factors = shape.kernel_factors(self.factors) * math.sqrt(0.5)
        form, origin = shape.score_form, means[0]
        if may_whiten and shape.moment_kind == POOLED_PRODUCTS:
            # One factor can be applied once for all, if one origin is near enough to every mean.
            origin = ((means.min(axis=0) + means.max(axis=0)) / 2).astype(dtype)
            remoteness = (means - origin) ** 2 * shape.precision_diagonal(self.factors)
            if remoteness.max() < TOLERATED_LOSS**2:
                form, means = WHITENED, (means - origin) @ factors[0].T
        factors = factors if shape.is_diagonal else pack_triangles(factors)
        offset = float(constants.max())
        arrays = constants - offset, means, factors, origin, np.maximum(cutoffs, exp_limit(dtype))
        return GaussianTables(form, offset, *(array.astype(dtype, order="C") for array in arrays))
