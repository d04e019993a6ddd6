"""How latent classes are started. Their categories are no points, so they are given some."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastem._data.block import Block
from fastem._data.in_memory import InMemory
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._models.centred import CentredSums
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.mixture import MixtureParams
from fastem._policy import POLICY
from fastem._starts.family import FamilyBuilder, with_average_row
from fastem._starts.split import CELL, natural_units
from fastem._typing import Array


@dataclass(frozen=True)
class ClassBuilder(FamilyBuilder):
    model: Any

    is_built_in = True

    @property
    def layout(self) -> Layout:
        return LAYOUTS["spherical"]  # `points` are already in the right units

    def points(self, rows: InMemory, rng: np.random.RandomState) -> InMemory:
        """Numbers are standardised, and a row's categories are the sum of a random point for each.

        That keeps about the distances of a one-hot table (Johnson and Lindenstrauss 1984).
        """
        (categorical, numeric, n_categories, _), X = self.model.family.rules.columns, rows.X
        width = POLICY.category_dimensions * (n_categories > 0)
        found = np.zeros((rows.n_rows, width + len(numeric)))
        for j, _, size in categorical:
            codes = np.nan_to_num(X[:, j], nan=size).astype(np.intp)
            own = rng.standard_normal((size + 1, width)) / np.sqrt(width)
            own[size] = np.average(
                own[:size], 0, np.bincount(codes, rows.weights, size + 1)[:size] + 1e-300
            )
            found[:, :width] += own[codes]
        if len(numeric):
            centre, variance, _ = (each[numeric] for each in rows.statistics.scale)
            units = natural_units(LAYOUTS["diag"], variance)
            found[:, width:] = np.nan_to_num((X[:, numeric] - centre) / units)
        return InMemory.of(found * (rows.weights > 0)[:, None], rows.weights)

    def loosened(self, params: Any, rows: InMemory) -> Any:
        """As for a soft start: a category that a class lacks here may be common in other rows."""
        family = self.model.family
        found = family.implied_statistics(params.components, params.weights)
        least = found.sums.sum(axis=0) / rows.n_weighted  # what one average row would add
        found = found._replace(sums=np.maximum(found.sums, least))
        others = family.update(params.components, found).values.others
        components = family.components(params.components.values._replace(others=others))
        return MixtureParams(params.proportions, components)

    def trial_loop(self, rows: InMemory, n_steps: int, goal: float) -> Loop:
        """Short runs misjudge classes that overlap, and on few rows long ones are cheap."""
        if n_steps < POLICY.trial_steps or rows.n_rows > POLICY.most_rows_to_merge:
            return super().trial_loop(rows, n_steps, goal)
        return Loop(POLICY.sample_steps, "auto", slack=1 / POLICY.convergence_margin)

    def build(self, rows: InMemory, labels: Array, size: int) -> Initial:
        cells = self.model.readable(None, rows.widened().with_extra(CELL, labels))
        found = cells.reduce(functools.partial(self._sum_by_label, size))
        proportions = self.model.weights.update(None, found.counts)
        if self.is_soft:
            found = found._replace(sums=with_average_row(found, rows.row_weight)[1])
        return Initial(
            MixtureParams(proportions, self.model.family.update(None, found)), None, True
        )

    def _sum_by_label(self, size: int, block: Block) -> CentredSums:
        family = self.model.family
        blank, columns, unread = family.blank(size), family.rules.columns, np.full(size, -1.0)
        given = functools.partial(
            family.sums_about, blank, unread, unread, block, labels=block.extras[CELL]
        )
        guess = block.centre[columns.numeric[: columns.n_gaussian]].repeat(size)[:, None]
        return family.centred(given, guess, block)

    def component_size(self, n_features: int) -> int:
        return max(1, self.model.family.blank(1).n_parameters)
