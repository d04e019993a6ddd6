"""The sufficient statistics of Gaussian components, taken without cancellation."""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastem._data.arrays import per_count
from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._kernels.micro.moments import DISTANCES
from fastem._kernels.micro.scores import ISOTROPIC, WHITENED, GaussianTables
from fastem._kernels.passes.mixture import RawMoments, Shares, mixture_pass
from fastem._models.gaussian.conditioning import Conditioner
from fastem._models.gaussian.layout import Layout
from fastem._typing import Array

# How many times larger than their difference two sums of squares may be.
TOLERATED_LOSS = 100


@dataclass(frozen=True)
class Moments:
    """Each component's weight, its mean, and the scatter about that mean, in float64."""

    shape: Layout
    counts: Array  # (K,)
    means: Array  # (K, D)
    scatter: Array  # like the shape's covariances
    objective: float = 0.0

    def __add__(self, other: Self) -> Self:
        """Pool two sets of rows: the scatter gains that of their means about the joint mean."""
        counts, gap = self.counts + other.counts, other.means - self.means
        share = per_count(other.counts, counts)
        return replace(
            self,
            counts=counts,
            means=self.means + share[:, None] * gap,
            scatter=self.scatter + other.scatter + self.shape.outer(self.counts * share, gap),
            objective=self.objective + other.objective,
        )

    def scaled(self, factor: float) -> Self:
        """As if every weight were this many times larger."""
        return replace(
            self,
            counts=self.counts * factor,
            scatter=self.scatter * factor,
            objective=self.objective * factor,
        )

    def about(self, means: Array | None) -> Self:
        """With the scatter taken about these means instead, if there are any."""
        if means is None:
            return self
        return replace(
            self,
            means=means,
            scatter=self.scatter + self.shape.outer(self.counts, self.means - means),
        )


def take_moments(
    block: Block,
    shape: Layout,
    source: Shares | Conditioner,
    guess: Array,
    floor: Array | float = 0,
    elsewhere: Array | float = 0,
) -> Moments:
    """The block's moments under any `source` of responsibilities that a pass takes.

    Sums are taken about a `guess` at the means, and again about the true means if the guess
    was so far off that digits were lost. Variances much below `floor` need not be accurate,
    nor a scatter much below what other blocks will add to it, `elsewhere`.
    """
    if isinstance(source, GaussianTables) and source.form == WHITENED:
        moments = _by_subtraction(block, shape, source, guess)
        if moments is not None:
            return moments
    dtype = block.dtype
    # Isotropic scoring finds the squared distances from the means, which the guess then is.
    has_distances = isinstance(source, GaussianTables) and source.form == ISOTROPIC
    for kind in (DISTANCES if has_distances else shape.moment_kind, shape.moment_kind):
        origins = guess.astype(dtype)
        if isinstance(source, Conditioner):
            raw = source.moments(block, origins, kind)
        else:
            raw = mixture_pass(block.strips, block.weights, source, origins, kind)
        shifts = per_count(raw.first, raw.counts[:, None])
        guess, moved = origins + shifts, shape.outer(raw.counts, shifts)
        scatter = shape.from_second_moments(raw.second) - moved
        variances, lost = shape.diagonal(scatter), shape.diagonal(moved)
        resolution = variances + floor * shape.pool(raw.counts + 1e-9)[:, None] + elsewhere
        if (lost <= TOLERATED_LOSS * resolution).all():
            break
    variances[variances <= 8 * np.finfo(dtype).eps * lost] = 0  # nothing but rounding is left
    return _in_user_weights(block, shape, raw, guess, scatter)


def pooled_moments(data: Dataset, shape: Layout) -> Moments:
    """Those of all rows as one component, which must have no gaps. Nothing is packed."""
    return data.sum(functools.partial(_pooled_moments, shape))


def _pooled_moments(shape: Layout, rows: Rows) -> Moments:
    centre = rows.rough_centre()
    parts = (
        take_moments(block, shape, np.zeros_like(block.weights), centre[None])
        for block in rows.unpacked_blocks(centre)
    )
    return functools.reduce(operator.add, parts)


def _by_subtraction(
    block: Block, shape: Layout, source: GaussianTables, guess: Array
) -> Moments | None:
    """Pooled scatter as the whole scatter less that of the means, at O(KD) a row for O(KD²).

    None if the means hold so much of the scatter that the difference would be inaccurate.
    """
    if (2 * source.means**2).max() > TOLERATED_LOSS:
        return None
    dtype = block.dtype
    origins, centre = guess.astype(dtype), block.centre.astype(dtype)
    raw = mixture_pass(block.strips, block.weights, source, origins, DISTANCES)
    means = origins + per_count(raw.first, raw.counts[:, None])
    scatter = block.whole_moments.second[0] - shape.outer(raw.counts, means - centre)
    largest = np.diagonal(block.whole_moments.second[0] + shape.outer(raw.counts, means - origins))
    if (largest > TOLERATED_LOSS * np.diagonal(scatter)).any():
        return None
    return _in_user_weights(block, shape, raw, means, scatter)


def _in_user_weights(
    block: Block, shape: Layout, raw: RawMoments, means: Array, scatter: Array
) -> Moments:
    unit = block.weight_unit
    return Moments(shape, raw.counts * unit, means, scatter * unit, raw.objective * unit)
