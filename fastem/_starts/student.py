"""How a mixture of Student-t's is started: from Gaussians that no far row has stretched."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata

from fastem._data.in_memory import InMemory
from fastem._engine.protocol import Initial
from fastem._kernels.runtime.routines import routine
from fastem._kernels.runtime.vectors import add_to, dense, sums_by_label
from fastem._models.families.degrees_of_freedom import GIVEN
from fastem._models.gaussian.layout import Layout
from fastem._models.mixture import MixtureParams
from fastem._policy import POLICY
from fastem._starts.builder import Builder
from fastem._starts.samples import mean_filled
from fastem._starts.split import Split, cell_moments, viable
from fastem._starts.trials import Sample
from fastem._typing import FLOAT64, Array


@dataclass(frozen=True)
class StudentBuilder(Builder):
    model: Any
    rows: InMemory

    is_fitted = False

    @classmethod
    def of(cls, model: Any, rows: InMemory, is_soft: bool) -> Self:
        """Its trials take expanded steps, and on few rows they keep the degrees of freedom."""
        family = replace(model.family, rules=model.family.rules._replace(is_expanded=True))
        if rows.n_weighted < POLICY.least_df_rows and family.given_df is None:
            rules = family.rules._replace(df_kind=GIVEN)
            family = replace(family, rules=rules, given_df=np.array(POLICY.first_df))
        return cls(replace(model, family=family), rows)

    @functools.cached_property
    def ends(self) -> Array:
        """(2, D): where each feature's tails are cut off."""
        rows, fraction = self.rows, POLICY.clipped_fraction
        used = np.flatnonzero(rows.weights)
        used = used[:: 1 + len(used) // POLICY.least_sample_rows]
        some = mean_filled(rows.subset(used, rows.weights[used]))
        options: Any = {"method": "inverted_cdf", "weights": some.weights}
        return np.quantile(some.X, [fraction, 1 - fraction], 0, **options)

    @property
    def layout(self) -> Layout:
        return self.model.family.gaussian.layout

    def outline(self, rows: InMemory) -> InMemory:
        """Without their tails, which would take k-means' centres and most of a sample."""
        X = mean_filled(rows).X.clip(*self.ends)
        return InMemory.of(X, None if rows.relative_weights is None else rows.weights, rows.dtype)

    def other_labels(
        self, split: Split, sample: Sample, rng: np.random.RandomState
    ) -> Iterator[Array]:
        """Even clipped tails can outweigh clusters that overlap. Ranks have no tails at all."""
        ranks = rankdata(sample.X, axis=0) / len(sample.X)
        yield split.labels(InMemory.of(ranks, sample.weights), self.layout, rng)[0].astype(np.intp)

    def build(self, rows: InMemory, labels: Array, size: int) -> Initial:
        family, X, labels = self.model.family, mean_filled(rows).X, labels.astype(np.intp)
        weights = _discounted(dense(X), dense(rows.weights), labels, size)
        cells = InMemory.of(X, weights, FLOAT64).with_statistics(rows.statistics)
        moments = viable(cell_moments(cells, self.layout, labels, size).moments, None, rows)
        components = family.around(family.gaussian.update(None, moments))
        proportions = self.model.weights.update(None, moments.counts)
        return Initial(MixtureParams(proportions, components), None, True)

    def component_size(self, n_features: int) -> int:
        return n_features + self.layout.n_parameters(1, n_features) + 1


@routine
def _discounted(X: Array, weights: Array, labels: Array, size: int) -> Array:
    """Each row's weight in the moments of a diagonal Student-t that is fitted to its cell alone.

    A cell keeps its total weight.
    """
    (n_rows, n_features), found, df = X.shape, weights.copy(), float(POLICY.first_df)
    counts, earlier = sums_by_label(labels, weights, size), np.zeros((size, n_features))
    for step in range(POLICY.discounting_steps):
        means, variances = np.zeros((size, n_features)), np.zeros((size, n_features))
        for i in range(n_rows):
            add_to(means[labels[i]], found[i] / max(counts[labels[i]], 1e-300), X[i])
        for i in range(n_rows):
            k, share = labels[i], found[i] / max(counts[labels[i]], 1e-300)
            for j in range(n_features if share > 0 else 0):
                variances[k, j] += share * (X[i, j] - means[k, j]) ** 2
        is_settled = step > 0
        for k in range(size):
            for j in range(n_features):
                is_settled &= variances[k, j] >= POLICY.settled_variance * earlier[k, j]
        if is_settled:
            break
        for i in range(n_rows):
            k, distance = labels[i], 0.0
            for j in range(n_features):
                distance += (X[i, j] - means[k, j]) ** 2 / max(variances[k, j], 1e-300)
            found[i] = weights[i] / (df + distance)
        totals, earlier = sums_by_label(labels, found, size), variances
        for i in range(n_rows):
            found[i] *= counts[labels[i]] / max(totals[labels[i]], 1e-300)
    return found
