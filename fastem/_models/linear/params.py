"""A linear model, x = mean + A s + noise, and what rows say of its sources: E-step and scoring."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from fastem._data.block import Block, PackedBlock
from fastem._data.in_memory import InMemory
from fastem._data.missing import incomplete_parts
from fastem._data.statistics import add
from fastem._data.views import as_view, float_type, views
from fastem._errors import TOO_FAR
from fastem._formulas import mixture_moments
from fastem._kernels.micro.regression import RowOutputs
from fastem._kernels.passes.inspection import MISSING, worst_cell
from fastem._kernels.runtime.processor import strip_rows
from fastem._models.gaussian.components import GaussianParams, Gaussians, draw_gaussians
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.linear.beam import search_states
from fastem._models.linear.sources import Coordinates, IndependentSources, SharedSources, Sources
from fastem._models.linear.tables import (
    LinearSums,
    PrecisionTables,
    Structure,
    SubspaceTables,
    affine,
)
from fastem._models.mixture import MixtureParams
from fastem._policy import POLICY
from fastem._typing import FLOAT64, Array, DType

# The source pass adds the prior to AᵀΨ⁻¹A, which leaves it 16 digits less those of the signal.
_MOST_SIGNAL_IF_INCOMPLETE, _MOST_SIGNAL_TO_FIT = 1e10, 1e13
# Within these, a whole covariance scores rows sooner than the subspace does, and as accurately.
_MOST_DENSE_FEATURES, _MOST_DENSE_SIGNAL = 8, 1e3
_MOST_FEATURE_ENTRIES = 2**24  # 128 MiB, of which a fit holds a few copies


class LinearParams(Structure):
    @property
    def n_features(self) -> int:
        return self.means.shape[1]

    def count_parameters(self, is_diagonal: bool) -> int:
        """The free ones: all, less those that a change of the sources' coordinates would undo."""
        (n_subspaces, n_features, n_sources) = self.mixing.shape
        n_states = self.sources.weights.shape[1]
        each = n_features * (1 + n_sources) + (n_features if is_diagonal else 1)
        if isinstance(self.sources, IndependentSources) and n_states > 1:
            return each + 3 * n_sources * (n_states - 1)
        each += n_states * _gaussian_size(n_sources) - n_sources * (1 + n_sources)
        return n_subspaces * (min(each, n_states * _gaussian_size(n_features)) + n_states) - 1

    def feature_moments(self) -> tuple[Array, Array]:
        """Each feature's mean and variance, if the sources are standardised, as after any fit."""
        weights = self.sources.weights.sum(axis=1)[: len(self.means)]
        return mixture_moments(weights, self.means, self.noise * (1 + self.signal()))

    def signal(self) -> Array:
        """Each feature's variance from sources of unit variance, over that from the noise."""
        return (self.mixing**2).sum(axis=2) / self.noise

    def with_sources(self, sources: Sources, change: Coordinates) -> Self:
        means = self.means + np.einsum("cdi,ci->cd", self.mixing, change.origin)
        return type(self)(self.mixing @ change.axes, means, self.noise, sources)

    def with_noise_for_missing(self) -> Self:
        """With enough noise for the E-step of incomplete rows, if it has too little."""
        excess = self.signal().max(axis=1, keepdims=True) / _MOST_SIGNAL_TO_FIT
        return replace(self, noise=self.noise * np.maximum(excess, 1))

    def marginal(self, features: Array | None = None) -> GaussianParams:
        """The density of some features or all, with a full covariance for every joint state."""
        features = np.arange(self.n_features) if features is None else features
        states, mixing, layout = self.sources.states, self.mixing[:, features], LAYOUTS["full"]
        layout.check_size(states.weights.size, len(features))
        roots = mixing[:, None] @ np.linalg.cholesky(states.covariances)
        covariances = roots @ roots.mT + self.noise[:, None, features, None] * np.eye(len(features))
        means = self.means[:, None, features] + states.means @ mixing.mT
        gaussians = Gaussians.of(layout, np.concatenate(means), np.concatenate(covariances))
        return MixtureParams(states.weights.ravel(), gaussians)

    def draw(self, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Rows, and their labels."""
        deviations = np.sqrt(self.noise)
        if isinstance(self.sources, IndependentSources) and not self.sources.has_few_states:
            sources, labels = self.sources.draw(n_rows, rng)
            no_loadings = self.mixing.mT[:, :0]
            X = draw_gaussians(np.ones(1), self.means, deviations, no_loadings, n_rows, rng)[0]
            X += affine(sources, 0, self.mixing[0].T, 0)
            return X, labels
        states = self.sources.states
        means = np.concatenate(self.means[:, None] + states.means @ self.mixing.mT)
        loadings = np.concatenate(self.mixing[:, None] @ np.linalg.cholesky(states.covariances)).mT
        deviations = deviations.repeat(states.weights.shape[1], axis=0)
        X, joint = draw_gaussians(states.weights.ravel(), means, deviations, loadings, n_rows, rng)
        return X, joint if states is self.sources else self.sources.joint_labels.take(joint, axis=0)

    def rebuild(self, sources: Array, labels: Array | None = None) -> Array:
        """The mean of x given the sources and each row's subspace, or averaged over subspaces."""
        if labels is None:
            weights = self.sources.weights[:, 0] if len(self.means) > 1 else np.ones(1)
            return affine(sources, 0, np.tensordot(weights, self.mixing, 1).T, weights @ self.means)
        rebuilt = self.means[labels]
        for c, mixing in enumerate(self.mixing):
            rebuilt[labels == c] += sources[labels == c] @ mixing.T
        return rebuilt.astype(float_type(sources), copy=False)

    def impute(self, X: Array, deviations: Array | None, rng: np.random.Generator | None) -> None:
        """As `MixtureParams.impute`."""
        n_subspaces, n_features, n_sources = self.mixing.shape
        is_square = n_features == n_sources and self._is_gaussian
        if n_subspaces > 1 or is_square or deviations is not None or rng is not None:
            return self.marginal().impute(X, deviations, rng)
        # Means need only the sources. That takes no D × D matrix, and serves mean field too.
        for indices, rows, _ in incomplete_parts(X):
            means = self.infer(rows, "sources") @ self.mixing[0].T + self.means
            X[indices] = np.where(np.isnan(rows), means, X[indices])

    def sums(self, block: Block) -> LinearSums:
        """The E-step."""
        if block.most_missing and not self._has_room_for_features:
            assert isinstance(block, PackedBlock)
            return self._sums_by_pattern(block)
        tables = self._incomplete if block.most_missing else self._complete
        return tables.in_source_terms(
            tables.run(block.rows, block.weights, self._outputs(0), block.shortlists), block
        )

    def _sums_by_pattern(self, block: PackedBlock) -> LinearSums:
        """With the missing values as hidden variables, so that all features share one gram."""
        places = np.flatnonzero(block.weights)
        X, weights = block.rows_at(places), block.weights.ravel()[places] * block.weight_unit
        total = None
        for rows, is_missing, observed in self._patterns(X):
            part = InMemory.of(np.where(is_missing, 0, X[rows]), weights[rows])
            found = observed.sums(part.pack())
            grams = found.grams[:, 0]
            cross = self.mixing @ grams[:, 1:] * is_missing[:, None]
            squares = grams[:, :1, 0] * self.noise * is_missing + (
                cross[..., 1:] * self.mixing
            ).sum(2)
            found = replace(found, squares=found.squares + squares, cross=found.cross + cross)
            total = add(total, found)
        assert total is not None
        return total

    @property
    def _has_room_for_features(self) -> bool:
        """The source pass keeps a q × q matrix for each feature of incomplete rows."""
        return self.mixing.size * self.mixing.shape[2] <= _MOST_FEATURE_ENTRIES

    def infer(self, X: Array, wanted: str, dtype: DType = FLOAT64) -> Array:
        """One field of `RowOutputs`. It is computed in float64, and then rounded to `dtype`."""
        if wanted == "evidence" and self._dense is not None:
            return self._dense.infer(X, wanted).astype(dtype, copy=False)
        out = self._infer(X, wanted)
        if wanted != "evidence" and not np.isfinite(out.evidence).all():
            raise ValueError(TOO_FAR)
        np.copyto(out.evidence, -np.inf, where=np.isnan(out.evidence))
        found = getattr(out, wanted)
        return found if wanted == "labels" else found.astype(dtype, copy=False)

    def own_sources(self, X: Array, dtype: DType) -> Array:
        """E[s | x, c] for each row's likeliest subspace c, whose sources are standard normal."""
        labels, n_sources = self.infer(X, "labels")[:, 0], self.mixing.shape[2]
        found, order = np.empty((len(X), n_sources), dtype), np.argsort(labels, kind="stable")
        used, firsts = np.unique(labels[order], return_index=True)
        for c, rows in zip(used, np.split(order, firsts[1:]), strict=True):
            for part in np.split(rows, range(2**16, len(rows), 2**16)):
                found[part] = self._alone(c).infer(X[part], "sources")
        return found

    def project(self, X: Array) -> Array:
        """E[s | x] for complete rows, which is affine in x if s is standard normal."""
        return affine(X, self.means[0], self._gain, 0)

    def rough_labels(self, X: Array) -> Array:
        """Labels for sorting rows, where any will do for a row with no density."""
        return self._infer(X, "labels").labels[:, 0]

    @property
    def _is_gaussian(self) -> bool:
        return isinstance(self.sources, SharedSources) and self.sources.weights.size == 1

    def _infer(self, X: Array, wanted: str) -> RowOutputs:
        out, no_weights = self._outputs(len(X), wanted), np.empty((0, strip_rows(FLOAT64)))
        is_direct = not self.sources.is_exact and self._has_room_for_features
        for rows, view in views(X, float_type(X)):
            # Mean field would take NaN for the mean, so it must be told. The subspace pass gives
            # such a row no score, and it is scored again below.
            has_missing = is_direct and worst_cell(view) == MISSING
            tables = self._incomplete if has_missing else self._complete
            tables.run(view, no_weights, RowOutputs(*(each[rows] for each in out)))
        if not (is_direct or (self.sources.is_exact and np.isfinite(out.evidence).all())):
            for indices, part, _ in incomplete_parts(X, out.responsibilities.shape[1]):
                found = self._outputs(len(part), wanted)
                if self.signal().max() < _MOST_SIGNAL_IF_INCOMPLETE and self._has_room_for_features:
                    self._incomplete.run(as_view(part), no_weights, found)
                else:
                    self._by_pattern(part, wanted, found)
                out.evidence[indices] = found.evidence
                getattr(out, wanted)[indices] = getattr(found, wanted)
        if isinstance(self.sources, IndependentSources) and self.sources.misleads_mean_field:
            self._search_states(X, wanted, out)
        return out

    def _search_states(self, X: Array, wanted: str, out: RowOutputs) -> None:
        """An incomplete row with no values to spare gets the beam's results, if they are better."""
        assert isinstance(self.sources, IndependentSources)
        mixing, (mean, variance) = self.mixing[0], self.sources.overall()
        normal = SharedSources(np.ones((1, 1)), mean[None, None], np.diag(variance)[None, None])
        gaussian, n_sources = replace(self, sources=normal), len(mean)
        for indices, part, _ in incomplete_parts(
            X, n_sources * (POLICY.beam_width * n_sources + len(mixing)), 1
        ):
            is_short = np.sum(~np.isnan(part), axis=1) <= n_sources
            if not is_short.any():
                continue
            indices, part = indices[is_short], part[is_short]
            first = gaussian._infer(part, "sources")
            curvatures = (mixing.T * (~np.isnan(part) / self.noise)[:, None]) @ mixing
            covariances = np.linalg.inv(curvatures + np.diag(1 / variance))
            found = search_states(self.sources, first.evidence, first.sources, covariances)
            is_higher = found.evidence > out.evidence[indices]
            for name in ("evidence", wanted):
                getattr(out, name)[indices[is_higher]] = getattr(found, name)[is_higher]

    def _by_pattern(self, X: Array, wanted: str, out: RowOutputs) -> None:
        """Slow, but accurate at any noise: each pattern of NaN gets a model of the other values."""
        for rows, is_missing, observed in self._patterns(X):
            found = observed._infer(np.where(is_missing, 0, X[rows]), wanted)
            out.evidence[rows], getattr(out, wanted)[rows] = found.evidence, getattr(found, wanted)

    def _patterns(self, X: Array) -> Iterator[tuple[Array, Array, "LinearParams"]]:
        """For each pattern of NaN: its rows, itself, and a model that ignores zeros put there."""
        patterns, members = np.unique(np.isnan(X), axis=0, return_inverse=True)
        order, ends = np.argsort(members.ravel()), np.cumsum(np.bincount(members.ravel()))
        for is_missing, rows in zip(patterns, np.split(order, ends[:-1]), strict=True):
            mixing, means = self.mixing * ~is_missing[:, None], self.means * ~is_missing
            noise = np.where(is_missing, 1 / (2 * np.pi), self.noise)  # whose density at 0 is 1
            yield rows, is_missing, LinearParams(mixing, means, noise, self.sources)

    def _outputs(self, n_rows: int, wanted: str = "") -> RowOutputs:
        return RowOutputs.allocate(n_rows, self.mixing.shape[2], self.sources.label_shape, wanted)

    # What scoring derives from the parameters is kept, since that takes longer than a few rows do.

    def _alone(self, c: int) -> "LinearParams":
        """Subspace c, with standard normal sources."""
        if c not in self._singles:
            own = self.mixing[c, None], self.means[c, None], self.noise[c, None]
            sources = SharedSources.standard(np.ones(1), self.mixing.shape[2])
            self._singles[c] = LinearParams(*own, sources)
        return self._singles[c]

    @functools.cached_property
    def _singles(self) -> dict[int, "LinearParams"]:
        return {}

    @functools.cached_property
    def _gain(self) -> Array:
        Q, lengths, rotation = (each[0] for each in self.whitened_axes())
        return Q / np.sqrt(self.noise.T) * (lengths / (1 + lengths**2)) @ rotation

    @functools.cached_property
    def _dense(self) -> GaussianParams | None:
        if not self._is_gaussian or self.n_features > _MOST_DENSE_FEATURES:
            return None
        is_noisy = self.n_features == 1 or self.signal().max() <= _MOST_DENSE_SIGNAL
        return self.marginal() if is_noisy else None

    @functools.cached_property
    def _complete(self) -> SubspaceTables | PrecisionTables:
        return SubspaceTables(self) if self.sources.is_exact else PrecisionTables(self, False)

    @functools.cached_property
    def _incomplete(self) -> PrecisionTables:
        return PrecisionTables(self, has_missing=True)


def _gaussian_size(n_dimensions: int) -> int:
    return n_dimensions + math.comb(n_dimensions + 1, 2)
