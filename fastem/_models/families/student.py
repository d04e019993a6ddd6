"""Student-t components: Gaussians whose precision each row multiplies by its own Gamma(ν/2, ν/2).

Peel and McLachlan (2000), "Robust mixture modelling using the t distribution". A far row has a
small expected precision, which is its weight in the moments. The Gaussians' M-step does the rest.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.few_rows import Packed
from fastem._data.missing import incomplete_parts
from fastem._engine.protocol import Outcome, Stop
from fastem._kernels.micro.accumulators import moment_accumulator
from fastem._kernels.micro.moments import Sums
from fastem._kernels.micro.scores import DIAGONAL, TRIANGULAR, GaussianTables
from fastem._kernels.micro.stages import Scorer
from fastem._kernels.micro.student import (
    N_SUMS,
    StudentTables,
    Tails,
    student_accumulator,
    student_scorer,
)
from fastem._kernels.passes.mixture import mixture_closure, mixture_pass
from fastem._kernels.runtime.closures import run_closure
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import dense, sum_of
from fastem._models.centred import CentredFamily, CentredSums, Values, as_position
from fastem._models.families.degrees_of_freedom import parabolas, stepped, tails_of
from fastem._models.family import Components
from fastem._models.gaussian.blocks import divided, log_determinant, owner
from fastem._models.gaussian.chart import coefficients
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.conditioning import Conditioner
from fastem._models.gaussian.family import Gaussian
from fastem._models.gaussian.moments import Statistics, hidden_by
from fastem._models.gaussian.rules import Estimate, Likelihood
from fastem._models.gaussian.small import Passes, as_stack, gaussian_tables, passes_for
from fastem._models.small_centred import run_centred
from fastem._policy import POLICY
from fastem._typing import Array

GIVEN, SHARED, EACH = range(3)  # how the degrees of freedom are found


def kind_of(df: Any) -> int:
    return GIVEN if not isinstance(df, str) else SHARED if df == "shared" else EACH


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
        return rows + means[labels], labels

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
                picks = (shares.cumsum(axis=0)[:-1] < rng.random(len(rows))).sum(axis=0)
                for k, own in enumerate(each):
                    own.impute(drawn := rows[at := picks == k], None, rng)
                    stretch = np.sqrt(sums[k, at] / rng.chisquare(df[k, at]))[:, None]
                    found[at] = means[k, at] + stretch * (drawn - means[k, at])
            X[indices] = np.where(is_missing, found, X[indices])


@by_reference
class StudentRules(NamedTuple):
    """`Values.others` has ν in its first column."""

    gaussian: Likelihood
    df_kind: int
    shares_volume: bool
    is_expanded: bool  # for plain steps only, since the chart's gradient is that of EM's own

    @routine
    def moments(self, statistics: CentredSums) -> Statistics:
        """Those from which a Gaussian's M-step finds the means and scales.

        If `is_expanded`, the scatter is divided by the precisions' mean, which saves many steps
        (Kent, Tyler and Vardi 1994, "A curious likelihood identity for the multivariate
        t-distribution").
        """
        counts, pulls, scatter = (
            statistics.counts,
            statistics.moments.counts,
            statistics.moments.scatter,
        )
        divisors, usual = np.ones(len(scatter)), sum_of(pulls) / sum_of(counts)
        for c in range(len(scatter) * self.is_expanded):
            divisors[c] = usual if self.shares_volume or not pulls[c] > 0 else pulls[c] / counts[c]
        return Statistics(counts, statistics.moments.means, divided(scatter, divisors, 0.0))

    @routine
    def hidden(self, moments: Statistics) -> Array:
        return hidden_by(self.gaussian.limits.value, moments.counts, moments.scatter)

    @routine
    def natural(self, values: Values, log_weights: Array, origins: Array) -> Array:
        """A determinant goes with a component's count, and not with the weight of its moments."""
        constants, slopes = log_weights.copy(), np.zeros(values.others.shape)
        found = coefficients(origins, np.zeros(len(constants)), values.means, values.factors)
        for k in range(len(constants)):
            c, inverse = owner(values.factors, k), 1 / values.others[k, 0]
            determinant = log_determinant(values.factors[c], origins.shape[1])
            constants[k] = max(constants[k], -700.0) + determinant - values.charges[c]
            found[k] -= determinant
            slopes[k, 0], slopes[k, 1] = -inverse * inverse / 2, inverse
        return as_position(constants, slopes, found, 1.0)

    @routine
    def update(self, earlier: Values, statistics: CentredSums) -> Values:
        found = self.gaussian.m_step(earlier.covariances, self.moments(statistics))
        df = _df_in(earlier)
        if self.df_kind != GIVEN:
            df = stepped(df, statistics.sums, self.df_kind == SHARED)
        others = earlier.others.copy()
        for k in range(len(df)):
            others[k, 0] = df[k] + found.penalty  # which is 0, or NaN if a scale has no factor
        return Values(found.means, found.covariances, found.factors, found.charges, others)

    @jitable
    def sums_about(
        self,
        kernel: tuple[Array, Passes],
        rows: Packed,
        values: Values,
        log_weights: Array,
        cutoff: float,
        origins: Array,
    ) -> CentredSums:
        (closure, passes), size, df = kernel, len(origins), _df_in(values)
        tables, cutoffs, tails = _tables(passes, values, log_weights, cutoff)
        objective, pulls, slopes = (
            np.zeros((1, 1)),
            np.zeros((1, size)),
            np.zeros((1, size, N_SUMS)),
        )
        first, shape = np.zeros((1, size, passes.widths[0])), values.covariances.shape
        second = np.zeros((1, shape[0], passes.widths[1]))
        sums, (slab, strips) = (objective, (Sums(pulls, first, second), slopes)), rows.whole()
        given = rows.weights, rows.weights[:0], None, (tables, cutoffs, 0.0), (origins, tails), sums
        run_closure(closure, (slab, strips, *given))
        moments = Statistics(pulls[0], first[0], as_stack(passes, second[0], shape))
        counts, own = parabolas(slopes[0], df)
        return CentredSums(objective[0, 0], counts, own, moments)


@jitable
def _df_in(values: Values) -> Array:
    found = np.zeros(len(values.others))
    for k in range(len(found)):
        found[k] = values.others[k, 0]
    return found


@jitable
def _tables(
    passes: Passes, values: Values, log_weights: Array, cutoff: float
) -> tuple[StudentTables, Array, Tails]:
    """As `Students.scorer`, with the cutoffs."""
    (size, n_features), df, unread = values.means.shape, _df_in(values), values.charges
    spreads, tails = (values.covariances, values.factors), tails_of(df, n_features, 0)
    found = gaussian_tables(
        passes, Estimate(log_weights, unread, unread, values.means, *spreads, 0.0), cutoff
    )
    exponents, scales, never = df.copy(), df.copy(), df.copy()
    for k in range(size):
        found.constants[k] += tails.normalisers[k, 0, 0] - values.charges[owner(spreads[1], k)]
        exponents[k], scales[k], never[k] = (df[k] + n_features) / 2, 2 / df[k], -math.inf
    form, zeros = TRIANGULAR if spreads[1].shape[2] > 1 else DIAGONAL, np.zeros(size)
    distances = GaussianTables(form, 0.0, zeros, found.means, found.factors, found.origin, never)
    return StudentTables(distances, found.constants, exponents, scales), found.cutoffs, tails


@dataclass(frozen=True)
class Student(CentredFamily[Students]):
    gaussian: Gaussian
    rules: StudentRules
    given_df: Array | None

    @classmethod
    def of(cls, gaussian: Gaussian, data: Dataset, df: Array | str) -> "Student":
        rules = StudentRules(
            gaussian.rules(None, data), kind_of(df), gaussian.layout.code[0] == "E", False
        )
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
        is_shared = self.rules.df_kind == SHARED
        return self.around(found, stepped(components.df, statistics.sums, is_shared))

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
