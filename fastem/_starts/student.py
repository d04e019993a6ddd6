"""How a mixture of Student-t's is started: from Gaussians that no far row has stretched."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata

from fastem._data.in_memory import InMemory
from fastem._engine.protocol import Initial
from fastem._models.gaussian.layout import Layout
from fastem._models.mixture import MixtureParams
from fastem._policy import POLICY
from fastem._starts.builder import Builder
from fastem._starts.samples import mean_filled
from fastem._starts.split import Split, cell_moments, viable
from fastem._starts.trials import Sample
from fastem._typing import Array


@dataclass(frozen=True)
class StudentBuilder(Builder):
    model: Any
    ends: Array  # (2, D): where each feature's tails are cut off

    is_fitted = False

    @classmethod
    def of(cls, model: Any, rows: InMemory, is_soft: bool) -> Self:
        used = np.flatnonzero(rows.weights)
        used = used[:: 1 + len(used) // POLICY.least_sample_rows]
        some, fraction = mean_filled(rows.subset(used, rows.weights[used])), POLICY.clipped_fraction
        options: Any = {"method": "inverted_cdf", "weights": some.weights}
        hasty = replace(model.family, rules=model.family.rules._replace(is_expanded=True))
        return cls(
            replace(model, family=hasty),
            np.quantile(some.X, [fraction, 1 - fraction], 0, **options),
        )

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
        family = self.model.family
        clipped = self.outline(rows).with_statistics(rows.statistics)
        moments = viable(cell_moments(clipped, self.layout, labels, size).moments, None, clipped)
        components = family.around(family.gaussian.update(None, moments))
        proportions = self.model.weights.update(None, moments.counts)
        return Initial(MixtureParams(proportions, components), None, True)

    def component_size(self, n_features: int) -> int:
        return n_features + self.layout.n_parameters(1, n_features) + 1
