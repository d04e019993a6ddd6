"""The sufficient statistics of Gaussian components, taken without cancellation."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.pooling import pool_means
from fastem._data.statistics import add
from fastem._engine.stepwise import Arrays
from fastem._formulas import per_count
from fastem._kernels.micro.accumulators import moment_accumulator
from fastem._kernels.micro.moments import DISTANCES, FIRST, PRODUCTS
from fastem._kernels.micro.scores import (
    DIAGONAL,
    ISOTROPIC,
    TRIANGULAR,
    WHITENED,
    GaussianTables,
    gaussian_scorer,
)
from fastem._kernels.micro.stages import RawSums
from fastem._kernels.micro.strips import View
from fastem._kernels.passes.mixture import mixture_pass
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import add_to, dense
from fastem._models.gaussian.blocks import add_outers, add_variance, blend, diagonal, pooled
from fastem._models.gaussian.conditioning import Conditioner
from fastem._models.gaussian.layout import Layout
from fastem._typing import Array

# How many times larger than their difference two sums of squares may be.
TOLERATED_LOSS = 100

# Where responsibilities come from: components to score complete or incomplete rows, labels that are
# laid out like the weights, or a table (N, K).
Responsibilities = GaussianTables | Conditioner | Array | View


@by_reference
class Statistics(NamedTuple):
    """`Moments` as routines take them, with a stack."""

    counts: Array
    means: Array
    scatter: Array

    @routine
    def plus(self, other: "Statistics") -> "Statistics":
        """Pool two sets of rows: the scatter gains that of their means about the joint mean."""
        means, differences, between = pool_means(self.counts, self.means, other.counts, other.means)
        counts, scatter = self.counts.copy(), self.scatter.copy()
        add_to(counts, 1.0, other.counts)
        for c in range(len(scatter)):
            blend(scatter[c], 1.0, other.scatter[c], 1.0)
        add_outers(scatter, between, differences, 1.0)
        return Statistics(counts, means, scatter)

    def as_moments(self, layout: Layout, objective: float = 0.0) -> "Moments":
        scatter = self.scatter.reshape(layout.dimensions(*self.means.shape))
        return Moments(layout, self.counts, self.means, scatter, objective)


@dataclass(frozen=True)
class Moments:
    """Each component's weight, its mean, and the scatter about that mean, in float64."""

    layout: Layout
    counts: Array  # (K,)
    means: Array  # (K, D)
    scatter: Array  # like the layout's covariances
    objective: float = 0.0

    def __add__(self, other: Self) -> "Moments":
        both = self.as_statistics().plus(other.as_statistics())
        return both.as_moments(self.layout, self.objective + other.objective)

    def as_statistics(self) -> Statistics:
        return Statistics(dense(self.counts), dense(self.means), self.layout.blocks(self.scatter))

    def scaled(self, factor: float) -> Self:
        """As if every weight were this many times larger."""
        counts, scatter = self.counts * factor, self.scatter * factor
        return type(self)(self.layout, counts, self.means, scatter, self.objective * factor)

    @property
    def weight(self) -> float:
        return float(self.counts.sum())

    def arrays(self) -> Arrays:
        return {"counts": self.counts, "means": self.means, "scatter": self.scatter}

    def in_layout(self, layout: Layout) -> Self:
        """From matrices for each component, or from variances if this layout has no more."""
        scatter = self.scatter
        if layout.name == "tied":
            scatter = self.layout.blocks(scatter).sum(axis=0)
        elif layout.is_diagonal:
            scatter = layout.from_second_moments(self.layout.diagonal(scatter)).copy()
        return replace(self, layout=layout, scatter=scatter)

    def about(self, means: Array | None) -> Self:
        """With the scatter taken about these means instead, if there are any."""
        if means is None:
            return self
        scatter = self.scatter + self.layout.outer(self.counts, self.means - means)
        return replace(self, means=means, scatter=scatter)


def take_moments(
    block: Block,
    layout: Layout,
    source: Responsibilities,
    guess: Array,
    floor: Array | float = 0,
    elsewhere: Array | float = 0,
) -> Moments:
    """The block's moments, under responsibilities from any `source`.

    Sums are taken about a `guess` at the means, and again about the true means if the guess
    was so far off that digits were lost. Variances much below `floor` need not be accurate,
    nor a scatter much below what other blocks will add to it, `elsewhere`.
    """
    form = source.form if isinstance(source, GaussianTables) else None
    if isinstance(source, GaussianTables) and form == WHITENED:
        moments = _by_subtraction(block, layout, source, guess)
        if moments is not None:
            return moments
    # Isotropic scoring finds the squared distances from the means, which the guess then is.
    for kind in (DISTANCES if form == ISOTROPIC else layout.moment_kind, layout.moment_kind):
        origins = guess.astype(block.dtype)
        raw = _sums(block, source, origins, kind)
        first, second = raw.values
        scatter = layout.from_second_moments(second).copy()
        stack = layout.blocks(scatter)
        hidden = (
            floor * layout.pool(raw.counts + 1e-9)[:, None] + elsewhere + np.zeros(stack.shape[:2])
        )
        guess, eps = origins.astype(np.float64), float(np.finfo(block.dtype).eps)
        if recentre(raw.counts, first.copy(), guess, stack, hidden, eps):
            break
    return Moments(layout, raw.counts, guess, scatter, raw.objective).scaled(block.weight_unit)


@jitable
def hidden_by(floor: Array, counts: Array, stack: Array) -> Array:
    """For `recentre`: what a floor on each row of a block adds to the scatter."""
    found, behind = np.zeros(stack.shape[:2]), pooled(counts, stack)
    for c in range(len(stack)):
        add_to(found[c], behind[c], floor)
    return found


@routine
def recentre(
    counts: Array, first: Array, origins: Array, stack: Array, hidden: Array, eps: float
) -> bool:
    """Turn `origins` into the means, and a `stack` of second moments into the scatter about those.

    Say whether that left enough digits in each variance, beside the `hidden` amounts that will be
    added to it. `eps` is the precision of the sums.
    """
    shifts, moved, is_accurate = np.zeros(origins.shape), np.zeros(stack.shape), True
    for k in range(len(counts)):
        for j in range(origins.shape[1]):
            shifts[k, j] = first[k, j] / (counts[k] if counts[k] > 0 else 1.0)
            origins[k, j] += shifts[k, j]
    add_outers(moved, counts, shifts, 1.0)
    for c in range(len(stack)):
        block = stack[c]
        blend(block, 1.0, moved[c], -1.0)
        for i in range(len(block)):
            variance, lost = diagonal(block, i), diagonal(moved[c], i)
            is_accurate &= lost <= TOLERATED_LOSS * (variance + hidden[c, i])
            if variance <= 8 * eps * lost:  # only rounding is left
                add_variance(block, i, -variance)
    return is_accurate


def _sums(block: Block, source: Responsibilities, origins: Array, kind: int) -> RawSums:
    if isinstance(source, Conditioner):
        return source.moments(block, origins, kind)
    accumulator = moment_accumulator(origins, kind)
    if isinstance(source, GaussianTables):
        scorer = gaussian_scorer(source)
        return mixture_pass(block.rows, block.weights, scorer, accumulator, None, block.shortlists)
    # Nothing will be scored. A blank scorer of the fit's own form lets both share a compiled pass.
    form = TRIANGULAR if kind >= PRODUCTS else DIAGONAL
    cutoffs = np.full(len(origins), -1, block.dtype)
    blank = GaussianTables(form, 0.0, cutoffs, origins, origins[None], origins[0], cutoffs)
    return mixture_pass(
        block.rows, block.weights, gaussian_scorer(blank)._replace(work=0), accumulator, source
    )


def pooled_moments(data: Dataset, layout: Layout) -> Moments:
    """Those of all rows as one component, which must be complete. Nothing is packed."""
    return data.reduce_chunks(functools.partial(_pooled_moments, layout))


def _pooled_moments(layout: Layout, rows: InMemory) -> Moments:
    # The median of a few rows is near enough to the mean, exact for a constant, and takes no pass.
    step, weights = 1 + rows.n_weighted // 32, rows.relative_weights
    some = rows.X[::step] if weights is None else rows.X[np.flatnonzero(weights)[::step]]
    centre = np.sort(some.astype(np.float64), axis=0)[len(some) // 2]
    blocks = rows.blocks_in_place(centre)
    return add(
        *(take_moments(each, layout, np.zeros_like(each.weights), centre[None]) for each in blocks)
    )


def _by_subtraction(
    block: Block, layout: Layout, tables: GaussianTables, guess: Array
) -> Moments | None:
    """Pooled scatter as the whole scatter less that of the means, at O(KD) a row for O(KD²).

    None if the means hold so much of the scatter that the difference would be inaccurate.
    """
    if (2 * tables.means**2).max() > TOLERATED_LOSS:
        return None
    origins, centre = guess.astype(block.dtype), block.centre.astype(block.dtype)
    if "products" not in block.cache:
        everyone = np.zeros_like(block.weights)
        block.cache["products"] = _sums(block, everyone, centre[None], PRODUCTS).values[1][0]
    whole, raw = block.cache["products"], _sums(block, tables, origins, FIRST)
    means = origins + per_count(raw.values[0], raw.counts[:, None])
    scatter = whole - layout.outer(raw.counts, means - centre)
    largest = np.diagonal(whole + layout.outer(raw.counts, means - origins))
    if (largest > TOLERATED_LOSS * np.diagonal(scatter)).any():
        return None
    return Moments(layout, raw.counts, means, scatter, raw.objective).scaled(block.weight_unit)
