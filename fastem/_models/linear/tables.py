"""A linear model as the tables that its kernels read, and their sums in the sources' terms."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastem._data.block import Block
from fastem._data.views import float_type, views
from fastem._errors import TOO_FAR
from fastem._formulas import per_count
from fastem._kernels.micro.mean_field import SourceMixtures
from fastem._kernels.micro.products import in_quads
from fastem._kernels.micro.regression import RowOutputs, Subspaces
from fastem._kernels.micro.scores import TRIANGULAR, GaussianTables, pack_triangles
from fastem._kernels.micro.shortlists import Shortlists
from fastem._kernels.micro.strips import View
from fastem._kernels.passes.affine import affine_pass
from fastem._kernels.passes.sources import Priors, SourceSums, source_pass
from fastem._kernels.passes.subspace import States, SubspaceSums, subspace_pass
from fastem._kernels.runtime.elementary import exp_limit
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.gaussian.moments import Moments
from fastem._models.linear.sources import IndependentSources, Sources, grams_of
from fastem._typing import FLOAT64, Array

_LOG_EPS = math.log(np.finfo(FLOAT64).eps)


# Up to this ratio of signal to noise variance, ‖z‖² − ‖y‖² keeps twelve digits of the residual.
_MOST_SIGNAL = 1e3


@dataclass(frozen=True)
class Structure:
    """The parameters of C subspaces, which share one softmax over their sources' states."""

    mixing: Array  # (C, D, q)
    means: Array  # (C, D)
    noise: Array  # (C, D): variances
    sources: Sources

    def whitened_axes(self) -> tuple[Array, Array, Array]:
        """The SVD of each mixing matrix, in units of the noise."""
        whitened = self.mixing / np.sqrt(self.noise)[..., None]
        Q, lengths, rotation = np.linalg.svd(whitened, full_matrices=False)
        # Rounding would give a column of zeros a length, which tiny noise would magnify.
        lengths *= np.arange(lengths.shape[1]) < self.mixing.any(axis=1).sum(axis=1)[:, None]
        return Q, lengths, rotation


@dataclass(frozen=True)
class LinearSums:
    """Sums over rows for each subspace, with z = x − mean and s̃ = [1, s]. NaN adds nothing."""

    objective: float
    weight: float
    sources: Moments  # of s in each state
    squares: Array  # (C, D): Σ w z²
    cross: Array  # (C, D, 1 + q): Σ w z E s̃ᵀ
    grams: Array  # (C, D, 1 + q, 1 + q): Σ w E s̃ s̃ᵀ; (C, 1, …) if all features share it

    def scaled(self, factor: float) -> Self:
        arrays = (each * factor for each in (self.squares, self.cross, self.grams))
        return type(self)(
            self.objective * factor, self.weight * factor, self.sources.scaled(factor), *arrays
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def affine(X: Array, origin: Array | float, matrix: Array, offset: Array | float) -> Array:
    """(X − origin) matrix + offset, rounded to the precision of X."""
    out = np.empty((len(X), matrix.shape[1]), float_type(X))
    origin, offset = np.full(len(matrix), origin, FLOAT64), np.full(out.shape[1], offset, FLOAT64)
    for rows, view in views(X, out.dtype):
        if not affine_pass(view, origin, matrix, offset, out[rows]):
            raise ValueError(TOO_FAR)
    return out


def _groups(sources: Sources) -> Array:
    n_labels, n_values = sources.label_shape
    return sources.joint_labels + n_values * np.arange(n_labels)


def _logs_and_cutoffs(weights: Array) -> tuple[Array, Array]:
    """A responsibility is skipped below rounding error times its weight, as in any mixture."""
    with np.errstate(divide="ignore"):
        logs = np.log(weights)
    return logs, np.maximum(logs + _LOG_EPS, exp_limit(FLOAT64))


def _screens(Q: Array, R: Array) -> tuple[Array, Array]:
    """For `States`: distances under the marginal of the first features, by Woodbury's identity."""
    n_subspaces, n_features, n_sources = Q.shape
    stops = [n_features * eighths // 8 for eighths in (1, 2, 4, 6)] if n_subspaces > 1 else []
    stops = [stop for stop in stops if stop >= 2 * n_sources + 8]
    screens = np.empty((n_subspaces, len(stops), n_sources, n_sources))
    for stage, stop in enumerate(stops):
        stacked = np.concatenate([Q[:, :stop] @ R, np.broadcast_to(np.eye(n_sources), R.shape)], 1)
        screens[:, stage] = R @ np.linalg.inv(np.linalg.qr(stacked, mode="r"))
    return np.array([0, *stops, n_features]), in_quads(screens)


class SubspaceTables:
    """Tables for the subspace pass. Given state k, y = R s + N(0, I) and s ~ N(m, V)."""

    def __init__(self, params: Structure) -> None:
        states, (_, n_features, n_sources) = params.sources.states, params.mixing.shape
        deviations = np.sqrt(params.noise)[..., None]
        # The SVD, not QR, so that Σ is graded and factors accurately at any noise level.
        Q, lengths, rotation = params.whitened_axes()
        R = (lengths[..., None] * rotation)[:, None]
        V, identity = states.covariances, np.eye(n_sources)
        centres, covariances = (R @ states.means[..., None])[..., 0], R @ V @ R.mT + identity
        whitening = np.linalg.inv(np.linalg.cholesky(covariances))
        gains = V @ R.mT @ whitening.mT @ whitening
        unlearnt = identity - gains @ R
        self.spreads = unlearnt @ V @ unlearnt.mT + gains @ gains.mT  # V − G R V would cancel
        self.prior_means, self.gains = states.means, gains

        log_weights, cutoffs = _logs_and_cutoffs(states.weights)
        normalisers = np.log(deviations).sum(axis=1) + n_features / 2 * math.log(2 * math.pi)
        log_determinants = np.log(np.einsum("ckii->cki", whitening)).sum(axis=2)
        constants = (log_weights + log_determinants - normalisers).ravel()
        signal = (np.einsum("ckii->ck", covariances) + (centres**2).sum(axis=2)).max() / n_features
        loadings = (Q * deviations).mT[: len(Q) if signal > _MOST_SIGNAL else 0]
        self.subspaces = _subspaces(params, Q / deviations, loadings)
        means = centres.reshape(-1, n_sources)
        factors = whitening.reshape(-1, n_sources, n_sources) * math.sqrt(0.5)
        densities = GaussianTables(
            TRIANGULAR, 0.0, constants, means, pack_triangles(factors), means[0], cutoffs.ravel()
        )
        offsets = in_quads((unlearnt @ states.means[..., None]).reshape(-1, 1, n_sources))
        self.states = States(
            densities,
            in_quads(gains.reshape(factors.shape).mT),
            offsets.reshape(len(means), -1),
            _groups(params.sources),
            *_screens(Q, R[:, 0]),
        )

    def run(
        self,
        strips: Array | View,
        weights: Array,
        out: RowOutputs,
        shortlists: Shortlists | None = None,
    ) -> Any:
        return subspace_pass(strips, weights, self.subspaces, self.states, out, shortlists)

    def in_source_terms(self, sums: SubspaceSums, block: Block) -> LinearSums:
        (objective, counts, (first, second)), unit = sums.states, block.weight_unit
        shifts = per_count(first, counts[:, None])
        gains = self.gains.reshape(second.shape)
        means = self.prior_means.reshape(first.shape) + (gains @ shifts[..., None])[..., 0]
        scatter = gains @ (second - LAYOUTS["full"].outer(counts, shifts)) @ gains.mT
        scatter += counts[:, None, None] * self.spreads.reshape(second.shape)
        moments = Moments(LAYOUTS["full"], counts * unit, means, scatter * unit)
        return LinearSums(
            objective * unit,
            block.total_weight,
            moments,
            sums.squares * unit,
            np.concatenate([sums.linear[..., None], sums.cross], axis=2) * unit,
            grams_of(moments, len(sums.cross))[:, None],
        )


class PrecisionTables:
    """Tables for the source pass."""

    def __init__(self, params: Structure, has_missing: bool) -> None:
        mixing, sources = params.mixing, params.sources
        gains = mixing / params.noise[..., None]
        rows, columns = self.triangle = np.tril_indices(mixing.shape[2])
        normalisers = -np.log(2 * np.pi * params.noise)[..., None] / 2
        if has_missing:
            outers = np.concatenate([gains[..., rows] * mixing[..., columns], normalisers], axis=2)
        else:  # every feature is seen, so the first can stand for the sum of them all
            curvatures = (gains.mT @ mixing)[:, None, rows, columns]
            outers = np.concatenate([curvatures, normalisers.sum(axis=1, keepdims=True)], axis=2)
        self.outers = in_quads(outers)
        self.subspaces, self.has_missing = _subspaces(params, gains, mixing.mT), has_missing
        self.sources: Priors | SourceMixtures
        if isinstance(sources, IndependentSources) and not sources.is_exact:
            precision = (sources.weights / sources.variances).sum(axis=1)
            log_weights, cutoffs = _logs_and_cutoffs(sources.weights)
            self.sources = SourceMixtures(
                log_weights,
                sources.means,
                sources.variances,
                *sources.overall(),
                precision,
                cutoffs.min(axis=0),
            )
            return
        states, layout = sources.states, LAYOUTS["full"]
        means = states.means.reshape(-1, mixing.shape[2])
        factors = layout.factor(states.covariances.reshape(*means.shape, -1))
        log_weights, cutoffs = _logs_and_cutoffs(states.weights.ravel())
        constants = log_weights + layout.log_determinants(factors, means.shape[1])
        precisions = np.ascontiguousarray(layout.precisions(factors)[:, rows, columns])
        self.sources = Priors(constants, means, precisions, cutoffs, _groups(sources))

    def run(
        self,
        strips: Array | View,
        weights: Array,
        out: RowOutputs,
        shortlists: Shortlists | None = None,
    ) -> Any:
        """This pass keeps to no lists."""
        return source_pass(
            strips, weights, self.subspaces, self.outers, self.has_missing, self.sources, out
        )

    def in_source_terms(self, sums: SourceSums, block: Block) -> LinearSums:
        unit = block.weight_unit
        is_exact = isinstance(self.sources, Priors)
        layout = LAYOUTS["full" if is_exact else "diag"]
        n_each = self.sources.means.shape[1] if is_exact else 1
        own = _as_grams(sums.states * unit, n_each)
        counts = own[:, 0, 0]
        shifts = per_count(own[:, 0, 1:], counts[:, None])
        scatter = own[:, 1:, 1:] - LAYOUTS["full"].outer(counts, shifts)
        means = self.sources.means.reshape(shifts.shape) + shifts
        return LinearSums(
            sums.objective * unit,
            block.total_weight,
            Moments(layout, counts, means, scatter if is_exact else scatter[:, 0]),
            sums.squares * unit,
            sums.cross * unit,
            _as_grams(sums.columns * unit, sums.cross.shape[2] - 1),
        )


def _as_grams(columns: Array, n_sources: int) -> Array:
    """[1, s, the lower triangle of s sᵀ] as the matrix s̃ s̃ᵀ."""
    index = np.empty((1 + n_sources, 1 + n_sources), np.intp)
    index[0] = index[:, 0] = np.arange(1 + n_sources)
    i, j = np.tril_indices(n_sources)
    index[1 + i, 1 + j] = index[1 + j, 1 + i] = 1 + n_sources + np.arange(len(i))
    return columns[..., index]


def _subspaces(params: Structure, gains: Array, loadings: Array) -> Subspaces:
    means, precisions = (np.ascontiguousarray(each) for each in (params.means, 1 / params.noise))
    return Subspaces(means, precisions, in_quads(gains), in_quads(loadings))
