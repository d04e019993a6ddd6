"""The Gaussian passes as compiled code calls them, and the tables and sums that they exchange."""

import functools
import math
import threading
from typing import Any, NamedTuple

import numpy as np

from fastem._kernels.micro.accumulators import moment_accumulator
from fastem._kernels.micro.moments import quad_layout
from fastem._kernels.micro.scores import (
    DIAGONAL,
    TRIANGULAR,
    GaussianTables,
    gaussian_scorer,
    pack_triangles,
)
from fastem._kernels.passes.mixture import mixture_closure
from fastem._kernels.passes.scoring import scoring_closure
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable
from fastem._models.gaussian.blocks import log_determinant, owner
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.gaussian.rules import Estimate
from fastem._typing import Array


@by_reference
class Passes(NamedTuple):
    """The two kernels with their scratch, and how they lay out their tables."""

    summing: Array  # a closure
    scoring: Array  # likewise
    order: Array  # the entries of a factor, in the order in which scoring reads them
    places: Array  # (D, a block's width): where each second moment lies in `Sums.second`
    widths: tuple[int, int]  # of `Sums.first` and `Sums.second`
    is_tied: bool


def passes_for(layout: Layout, n_components: int, n_features: int) -> Passes:
    """For up to this many components, on this thread, until it next calls this."""
    size = 1 << (n_components | 15).bit_length()  # a power of two, so that many fits share them
    return _this_thread.passes(LAYOUTS[layout.name], size, n_features)[0]


def _passes(layout: Layout, size: int, n_features: int) -> tuple[Passes, Any]:
    """With the scratch that they point into."""
    means, constants = np.zeros((size, n_features)), np.zeros(size)
    if layout.is_diagonal:
        order = np.arange(n_features) * (layout.name == "diag")
        form, places = DIAGONAL, np.arange(n_features)[:, None].copy()
    else:
        order = pack_triangles(np.arange(n_features**2).reshape(1, n_features, -1).mT).ravel()
        form, places = TRIANGULAR, quad_layout(n_features)
    tables = GaussianTables(form, 0.0, constants, means, means[None], means[0], constants)
    scorer, accumulator = gaussian_scorer(tables), moment_accumulator(means, layout.moment_kind)
    summing, summing_scratch = mixture_closure(scorer, accumulator)
    scoring, scoring_scratch = scoring_closure(scorer)
    widths = accumulator.sums.first.shape[1], accumulator.sums.second.shape[1]
    passes = Passes(summing, scoring, order, places, widths, layout.name == "tied")
    return passes, (summing_scratch, scoring_scratch)


class _PerThread(threading.local):
    """Threads cannot share scratch, so each keeps its own passes."""

    def __init__(self) -> None:
        self.passes = functools.lru_cache(maxsize=8)(_passes)


_this_thread = _PerThread()


@jitable
def as_stack(passes: Passes, second: Array, shape: tuple[int, ...]) -> Array:
    """The second moments in `Sums.second`, as a stack of this shape."""
    found, n_features = np.zeros(shape), len(passes.places)
    for c in range(shape[0]):
        for i in range(n_features):
            row = min(i, shape[1] - 1)
            for j in range(shape[2]):
                found[c, row, j] += second[c, passes.places[i, j]] * (shape[1] / n_features)
    return found


@jitable
def gaussian_tables(passes: Passes, params: Estimate, cutoff: float) -> GaussianTables:
    """`Gaussians.tables`, for compiled runs."""
    (size, n_features), factors = params.means.shape, params.factors
    constants, cutoffs = params.log_weights.copy(), np.zeros(size)
    entries, width = np.zeros((len(factors), 1, len(passes.order))), factors.shape[2]
    for k in range(size):
        constants[k] += log_determinant(factors[owner(factors, k)], n_features)
        constants[k], cutoffs[k] = constants[k] - n_features / 2 * math.log(2 * math.pi), cutoff
    for n in range(len(passes.order)):
        i = passes.order[n] // width
        for c in range(len(factors)):
            entries[c, 0, n] = factors[c, i, passes.order[n] - i * width] * math.sqrt(0.5)
    return GaussianTables(0, 0.0, constants, params.means, entries, params.means[0], cutoffs)
