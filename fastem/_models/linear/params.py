"""A linear model, x = mean + A s + noise, and what rows say of its sources: E-step and scoring."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastem._data.arrays import as_view, batches, float_type
from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.missing import incomplete_parts
from fastem._data.validation import TOO_FAR
from fastem._kernels.micro.regression import RowOutputs
from fastem._kernels.passes.inspection import MISSING, worst_cell
from fastem._kernels.runtime.processor import strip_rows
from fastem._models.gaussian.family import Mixture, draw
from fastem._models.gaussian.layout import SHAPES
from fastem._models.linear.sources import Coordinates, IndependentSources, Sources
from fastem._models.linear.tables import LinearSums, PrecisionTables, SubspaceTables, affine
from fastem._typing import FLOAT64, Array

# The source pass adds the prior to AᵀΨ⁻¹A, which leaves it 16 digits less those of the signal.
_MOST_SIGNAL_IF_INCOMPLETE, _MOST_SIGNAL_TO_FIT = 1e10, 1e13


@dataclass(frozen=True)
class Linear:
    """The parameters of C subspaces, which share one softmax over their sources' states."""

    mixing: Array  # (C, D, q)
    means: Array  # (C, D)
    noise: Array  # (C, D): variances
    sources: Sources

    def with_sources(self, sources: Sources, change: Coordinates) -> Self:
        means = self.means + np.einsum("cdi,ci->cd", self.mixing, change.origin)
        return type(self)(self.mixing @ change.axes, means, self.noise, sources)

    def marginal(self, features: Array) -> Mixture:
        """The density of some features, with a full covariance for every joint state."""
        states, mixing = self.sources.states, self.mixing[:, features]
        SHAPES["full"].check_size(states.weights.size, len(features))
        roots = mixing[:, None] @ np.linalg.cholesky(states.covariances)
        covariances = roots @ roots.mT + self.noise[:, None, features, None] * np.eye(len(features))
        means = self.means[:, None, features] + states.means @ mixing.mT
        return Mixture.of(
            SHAPES["full"],
            states.weights.ravel(),
            np.concatenate(means),
            np.concatenate(covariances),
        )

    def draw(self, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Rows, and their labels."""
        deviations = np.sqrt(self.noise)
        if isinstance(self.sources, IndependentSources) and not self.sources.has_few_states:
            sources, labels = self.sources.draw(n_rows, rng)
            X = draw(np.ones(1), self.means, deviations, self.mixing.mT[:, :0], n_rows, rng)[0]
            X += affine(sources, 0, self.mixing[0].T, 0)
            return X, labels
        states = self.sources.states
        means = np.concatenate(self.means[:, None] + states.means @ self.mixing.mT)
        loadings = np.concatenate(self.mixing[:, None] @ np.linalg.cholesky(states.covariances)).mT
        deviations = deviations.repeat(states.weights.shape[1], axis=0)
        X, joint = draw(states.weights.ravel(), means, deviations, loadings, n_rows, rng)
        return X, joint if states is self.sources else self.sources.joint_labels.take(joint, axis=0)

    def signal(self) -> Array:
        """Each feature's variance from sources of unit variance, over that from the noise."""
        return (self.mixing**2).sum(axis=2) / self.noise

    def with_noise_for_missing(self) -> Self:
        """With enough noise for the E-step of incomplete rows, if it has too little."""
        excess = self.signal().max(axis=1, keepdims=True) / _MOST_SIGNAL_TO_FIT
        return replace(self, noise=self.noise * np.maximum(excess, 1))

    def gain(self) -> Array:
        """For one subspace with standard normal sources, E[s | x] = (x − mean) gain."""
        Q, lengths, rotation = (each[0] for each in self.whitened_axes())
        return Q / np.sqrt(self.noise.T) * (lengths / (1 + lengths**2)) @ rotation

    def whitened_axes(self) -> tuple[Array, Array, Array]:
        """The SVD of each mixing matrix, in units of the noise."""
        whitened = self.mixing / np.sqrt(self.noise)[..., None]
        Q, lengths, rotation = np.linalg.svd(whitened, full_matrices=False)
        # Rounding would give a column of zeros a length, which tiny noise would magnify.
        lengths *= np.arange(lengths.shape[1]) < self.mixing.any(axis=1).sum(axis=1)[:, None]
        return Q, lengths, rotation

    def sums(self, block: Block) -> LinearSums:
        """The E-step."""
        passes = self._passes(block.most_missing > 0)
        found = passes.run(block.strips, block.weights, self._room(0))
        return passes.in_source_terms(found, block.weight_unit)

    def implied_sums(self) -> LinearSums:
        """What one row from this model would add, on average. Their M-step would change nothing."""
        grams = self.sources.grams()
        cross = self.mixing @ grams[:, 1:]
        squares = grams[:, :1, 0] * self.noise + (cross[..., 1:] * self.mixing).sum(axis=2)
        return LinearSums(0.0, self.sources.as_moments(0, 1), squares, cross, grams[:, None])

    def sort(self, rows: Dataset) -> None:
        """Pack the rows by their best component, so that the E-step can skip the others."""
        n_labels, n_values = self.sources.label_shape
        if n_labels == 1 and n_values > 1:
            rows.sort_by(lambda X: self._findings(X, "labels").labels[:, 0])

    def infer(self, X: Array, wanted: str, dtype: np.dtype[Any] = FLOAT64) -> Array:
        """One field of `RowOutputs`."""
        out = self._findings(X, wanted)
        if wanted != "evidence" and not np.isfinite(out.evidence).all():
            raise ValueError(TOO_FAR)
        np.copyto(out.evidence, -np.inf, where=np.isnan(out.evidence))
        found = getattr(out, wanted)
        return found if wanted == "labels" else found.astype(dtype, copy=False)

    def _findings(self, X: Array, wanted: str) -> RowOutputs:
        out, no_weights = self._room(len(X), wanted), np.empty((0, strip_rows(FLOAT64)))
        for rows, batch in batches(X, float_type(X)):
            # Mean field would mistake a gap for the mean. The subspace pass gives its row no score.
            passes = self._passes(not self.sources.is_exact and worst_cell(batch) == MISSING)
            passes.run(batch, no_weights, RowOutputs(*(each[rows] for each in out)))
        if self.sources.is_exact and not np.isfinite(out.evidence).all():
            for indices, part, _ in incomplete_parts(X, out.probabilities.shape[1]):
                found = self._room(len(part), wanted)
                if self.signal().max() < _MOST_SIGNAL_IF_INCOMPLETE:
                    self._incomplete.run(as_view(part), no_weights, found)
                else:
                    self._by_pattern(part, wanted, found)
                out.evidence[indices] = found.evidence
                getattr(out, wanted)[indices] = getattr(found, wanted)
        return out

    def _by_pattern(self, X: Array, wanted: str, out: RowOutputs) -> None:
        """Slow, but accurate at any noise: each pattern of gaps gets a model of what it has."""
        patterns, members = np.unique(np.isnan(X), axis=0, return_inverse=True)
        order, ends = np.argsort(members.ravel()), np.cumsum(np.bincount(members.ravel()))
        for is_missing, rows in zip(patterns, np.split(order, ends[:-1]), strict=True):
            mixing, means = self.mixing * ~is_missing[:, None], self.means * ~is_missing
            noise = np.where(is_missing, 1 / (2 * np.pi), self.noise)  # whose density at 0 is 1
            found = Linear(mixing, means, noise, self.sources)._findings(
                np.where(is_missing, 0, X[rows]), wanted
            )
            out.evidence[rows], getattr(out, wanted)[rows] = found.evidence, getattr(found, wanted)

    def _room(self, n_rows: int, wanted: str = "") -> RowOutputs:
        n_labels, n_values = self.sources.label_shape
        length = dict.fromkeys(RowOutputs._fields, 0) | {"evidence": n_rows, wanted: n_rows}
        return RowOutputs(
            np.empty(n_rows),
            np.empty((length["sources"], self.mixing.shape[2])),
            np.empty((length["probabilities"], n_labels * n_values)),
            np.empty((length["labels"], n_labels), np.intp),
        )

    def _passes(self, has_missing: bool) -> SubspaceTables | PrecisionTables:
        return self._incomplete if has_missing else self._complete

    @functools.cached_property
    def _complete(self) -> SubspaceTables | PrecisionTables:
        return (
            SubspaceTables(self)
            if self.sources.is_exact
            else PrecisionTables(self, has_missing=False)
        )

    @functools.cached_property
    def _incomplete(self) -> PrecisionTables:
        return PrecisionTables(self, has_missing=True)
