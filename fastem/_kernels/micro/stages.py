"""What a family of components plugs into the mixture passes.

The passes read strips, take the softmax and share the work among threads. A family supplies the two
ends: a `Scorer`, which gives each row a score for each component, and an `Accumulator`, which sums
statistics weighted by the responsibilities. A pass is compiled apart for each set of stages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastem._kernels.runtime.compiler import Compiled, inlined
from fastem._kernels.runtime.scratch import Room, vectors
from fastem._typing import Array, DType


class Scorer(NamedTuple):
    """The micro-kernel `score(strip, tables, favourite, spare, scores, ahead, listed) -> int`.

    It reads `strip` (D, lanes), and writes log π_k + log p(x | k) − `offset` to `scores`, which is
    (K, lanes). `spare` is scratch. The other arguments are hints, which it may ignore: `favourite`
    is what it returned for the strip before, `ahead` is the distance in bytes to the next strip,
    and only the scores of the components that are `listed` will be read (see `shortlists.py`).
    """

    score: Compiled
    tables: Any  # arrays and numbers, or tuples of them
    cutoffs: Array  # (K,), in the pass's precision: a score this far below a row's best is −∞
    offset: float = 0.0  # the part of every score that is too large to be rounded to float32
    n_spare: int = 1  # the rows of `spare`
    work: int = 0  # roughly, the multiply-adds for one row and one component
    by_row: bool = False  # whether `strip` is (lanes, D) instead, as a function of one row needs

    def rooms(self) -> tuple[Room, Room, Room]:
        """For `spare`, `scores`, and a list of components."""
        size, dtype = len(self.cutoffs), self.cutoffs.dtype
        return (
            vectors(self.n_spare, dtype=dtype),
            vectors(size, dtype=dtype),
            Room((size,), np.uintp),
        )


class RawSums(NamedTuple):
    """What a pass adds up, where w is a row's weight and r a responsibility."""

    objective: float  # Σ w logsumexp(scores)
    counts: Array  # (K,): Σ w r
    values: tuple[Array, ...]  # Σ w r t, for each statistic t


class Accumulator(NamedTuple):
    """Two micro-kernels, which add to one slab's `sums`.

    `add(strips, place, odds, live, scale, spare, tables, scratch, sums)` is called for each strip.
    The strip is `strips[place]`, and its w r is `odds[k] * scale` for each k in `live`.
    `flush(strips, tables, scratch, sums)` is called after each `tile` of strips.
    """

    add: Compiled
    flush: Compiled
    tile: int  # a power of two
    tables: Any
    scratch: Any  # a `Room`, or a tuple of them, for each thread
    sums: Any  # likewise for each slab
    collect: Callable[[float, Any], RawSums]  # given the objective, and the total of all `sums`
    work: int  # as for `Scorer`


@inlined
def score_nothing(
    strip: Array,
    tables: None,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: None,
) -> int:
    return 0


@inlined
def flush_nothing(strips: Array, tables: Any, scratch: Any, sums: Any) -> None:
    """For an accumulator that adds each strip as it comes."""


def no_scorer(n_components: int, dtype: DType, by_row: bool) -> Scorer:
    """For a pass that is given its responsibilities."""
    return Scorer(score_nothing, None, np.full(n_components, -1, dtype), by_row=by_row)
