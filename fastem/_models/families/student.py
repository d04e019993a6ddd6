"""Student-t components: Gaussians whose precision each row multiplies by its own Gamma(ν/2, ν/2).

Peel and McLachlan (2000), "Robust mixture modelling using the t distribution". A far row has a
small expected precision, which is its weight in the moments. The Gaussians' M-step does the rest.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.missing import incomplete_parts
from fastem._engine.protocol import Outcome, Stop
from fastem._kernels.micro.accumulators import moment_accumulator
from fastem._kernels.micro.stages import Scorer
from fastem._kernels.micro.student import student_accumulator, student_scorer
from fastem._kernels.passes.mixture import mixture_closure, mixture_pass
from fastem._kernels.runtime.vectors import dense
from fastem._models.centred import CentredFamily, CentredSums, Values
from fastem._models.families.degrees_of_freedom import (
    expected_parabolas,
    kind_of,
    parabolas,
    stepped,
    tails_of,
)
from fastem._models.families.student_rules import StudentRules
from fastem._models.family import Components
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.conditioning import Conditioner
from fastem._models.gaussian.family import Gaussian
from fastem._models.gaussian.moments import Statistics
from fastem._models.gaussian.small_passes import passes_for
from fastem._models.mixture import draw_labels
from fastem._models.small_centred import run_centred
from fastem._policy import POLICY
from fastem._typing import Array


@dataclass(frozen=True)
class Students(Components):
    gaussians: Gaussians  # whose covariances are the scale matrices
    df: Array
    df_kind: int

    @property
    def n_features(self) -> int:
        return self.gaussians.n_features

    @property
    def n_parameters(self) -> int:
        return self.gaussians.n_parameters + (0, 1, len(self.df))[self.df_kind]

    def scorer(self, log_weights: Array, cutoffs: Array) -> Scorer:
        tables = self.gaussians.tables(log_weights - self.gaussians.charges, cutoffs)
        df, constants = self.df, tails_of(self.df, self.n_features, 0).normalisers[:, 0, 0]
        return student_scorer(tables, constants, (df + self.n_features) / 2, 2 / df)

    def conditioner(self, log_weights: Array, cutoffs: Array | float) -> Conditioner:
        """A marginal has the same degrees of freedom, and the Gaussian marginal's distances."""
        found = self.gaussians.conditioner(log_weights - self.gaussians.charges, cutoffs)
        return replace(found, tails=tails_of(self.df, self.n_features, self.n_features))

    def infer_incomplete(
        self, mixture: Any, X: Array, wanted: str, cutoff: float, out: Array
    ) -> bool:
        return self.conditioner(mixture.log_weights, cutoff).infer(X, wanted, out)

    def draw(self, weights: Array, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        means = self.gaussians.means
        rows, labels = replace(self.gaussians, means=0 * means).draw(weights, n_rows, rng)
        rows *= np.sqrt(self.df[labels] / rng.chisquare(self.df[labels]))[:, None]
        rows += means.take(labels, axis=0)
        return rows, labels

    def impute(
        self, mixture: Any, X: Array, deviations: Array | None, rng: np.random.Generator | None
    ) -> None:
        """Given n values at squared distance d², a component is a Student-t with ν + n degrees of
        freedom. It has the Gaussian's conditional mean, and its variance × (ν + d²) / (ν + n).
        """
        size, gaussians = len(self.df), self.gaussians
        whole = gaussians.conditioner(np.zeros(size), -np.inf)
        each = [gaussians.only(k).conditioner(np.zeros(1), -np.inf) for k in range(size)]
        for indices, rows, most_missing in incomplete_parts(X, size * X.shape[1]):
            shares, is_missing = mixture.infer(rows, "responsibilities").T, np.isnan(rows)
            sums = (self.df + whole.distances(rows, most_missing)[0]).T
            df = self.df[:, None] + (~is_missing).sum(axis=1)
            means, spreads = np.tile(rows, (size, 1, 1)), np.zeros((size, *rows.shape))
            for k, own in enumerate(each):
                own.impute(means[k], None if deviations is None else spreads[k], None)
            found = np.einsum("kn,knd->nd", shares, means)
            if deviations is not None:
                factors = np.divide(sums, df - 2, out=np.full(df.shape, np.inf), where=df > 2)
                factors = shares * np.where(shares > 0, factors, 0)
                within = np.einsum("kn,knd->nd", factors, spreads**2 + ~is_missing)
                between = np.einsum("kn,knd->nd", shares, (means - found) ** 2)
                deviations[indices] = np.where(is_missing, np.sqrt(within + between), 0)
            if rng is not None:
                picks = draw_labels(shares.T, rng)
                for k, own in enumerate(each):
                    own.impute(drawn := rows[at := picks == k], None, rng)
                    stretch = np.sqrt(sums[k, at] / rng.chisquare(df[k, at]))[:, None]
                    found[at] = means[k, at] + stretch * (drawn - means[k, at])
            X[indices] = np.where(is_missing, found, X[indices])


@dataclass(frozen=True)
class Student(CentredFamily[Students]):
    gaussian: Gaussian
    rules: StudentRules
    given_df: Array | None

    @classmethod
    def of(cls, gaussian: Gaussian, data: Dataset, df: Array | str) -> "Student":
        shares_volume = gaussian.layout.code[0] == "E"
        rules = StudentRules(gaussian.rules(None, data), kind_of(df), shares_volume, False)
        return cls(gaussian, rules, None if isinstance(df, str) else df)

    def around(self, gaussians: Gaussians, df: Array | float = POLICY.first_df) -> Students:
        """Any degrees of freedom that were given replace these."""
        own = np.resize(df if self.given_df is None else self.given_df, len(gaussians.means))
        return Students(gaussians, dense(own), self.rules.df_kind)

    def values(self, components: Students) -> Values:
        found, stack = components.gaussians, self.gaussian.layout.blocks
        spreads, df = (stack(found.covariances), stack(found.factors)), components.df
        charges = np.zeros(len(spreads[0])) + found.charges
        return Values(dense(found.means), *spreads, charges, df[:, None].repeat(2, axis=1))

    def components(self, values: Values) -> Students:
        layout = self.gaussian.layout
        shape = layout.dimensions(*values.means.shape)
        spreads = values.factors.reshape(shape), values.covariances.reshape(shape)
        found = Gaussians(layout, values.means, *spreads, charges=values.charges)
        return self.around(found, values.others[:, 0])

    def sums_about(
        self, components: Students, log_weights: Array, cutoffs: Array, block: Block, origins: Array
    ) -> CentredSums:
        layout, origins = self.gaussian.layout, origins.astype(block.dtype)
        if block.most_missing:
            source = components.conditioner(log_weights, cutoffs)
            raw = source.moments(block, origins, layout.moment_kind)
        else:
            moments = moment_accumulator(origins, layout.moment_kind)
            adding = student_accumulator(moments, tails_of(components.df, block.n_features, 0))
            stages = components.scorer(log_weights, cutoffs), adding
            raw = mixture_pass(block.rows, block.weights, *stages, None, block.shortlists)
        first, second, slopes = raw.values
        stack = layout.blocks(layout.from_second_moments(second))
        found = Statistics(raw.counts, dense(first), stack)
        return CentredSums(raw.objective, *parabolas(slopes, components.df), found)

    def update(self, components: Students | None, statistics: CentredSums) -> Students:
        assert components is not None
        moments = self.rules.moments(statistics)
        found = self.gaussian.update(components.gaussians, moments.as_moments(self.gaussian.layout))
        return self.around(found, stepped(components.df, statistics.sums, self.rules.df_kind))

    def implied_statistics(self, components: Students, weights: Array) -> CentredSums:
        """The expected precision is 1, so the moments are a Gaussian's."""
        moments = self.gaussian.implied_statistics(components.gaussians, weights).as_statistics()
        sums = weights[:, None] * expected_parabolas(components.df, components.n_features)
        return CentredSums(0.0, weights, dense(sums), moments)

    def begin(self, components: Students) -> Students:
        return self.around(self.gaussian.begin(components.gaussians), components.df)

    def suits_float32(self, components: Students) -> bool:
        return self.gaussian.suits_float32(components.gaussians)

    def n_spanned(self, components: Students) -> int:
        return self.gaussian.n_spanned(components.gaussians)

    def kernel(self, components: Students, n_components: int) -> tuple[Any, Any]:
        layout, means, df = self.gaussian.layout, dense(components.gaussians.means), components.df
        moments = moment_accumulator(means, layout.moment_kind)
        adding = student_accumulator(moments, tails_of(df, means.shape[1], 0))
        closure, scratch = mixture_closure(components.scorer(df, df), adding)
        return (closure, passes_for(layout, *means.shape)), scratch

    def run_compiled(
        self, model: Any, data: Dataset, params: Any, loop: Any, stop: Stop
    ) -> Outcome | None:
        size = math.prod(self.gaussian.layout.one_component(data.n_features))
        if params.components.gaussians.raised.largest:
            return None
        return run_centred(model, data, params, loop, stop, size + 2 * data.n_features + 100)
