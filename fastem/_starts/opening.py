"""Starting `partial_fit` again, if its first batches had too little in them to start from.

Stepwise EM never recovers from components that coincide, or sources that are zero. So a stream's
first distinct rows are kept until there are enough of them. These rules are fastem's own.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._data.statistics import ColumnStatistics
from fastem._data.thinning import tallied
from fastem._engine.stepwise import Arrays
from fastem._policy import POLICY
from fastem._typing import Array


@dataclass(frozen=True)
class Opening:
    rows: Array  # all the distinct ones so far; or none, once they have been enough
    n_used: int  # by the latest start

    @classmethod
    def of(cls, batch: InMemory, size: int) -> Self:
        """After a start from this batch, of a model with `size` components or sources."""
        rows = _distinct(batch.X[batch.weights > 0], size)
        return cls(batch.X[:0].copy(), batch.n_weighted) if rows is None else cls(rows, len(rows))

    @classmethod
    def restore(cls, arrays: Arrays, n_features: int) -> Self:
        return cls(np.reshape(arrays["rows"], (-1, n_features)), arrays["n_used"])

    def arrays(self) -> Arrays:
        return {"rows": self.rows, "n_used": self.n_used}

    def including(
        self, batch: InMemory, size: int, before: ColumnStatistics
    ) -> tuple["Opening", InMemory | None]:
        """The opening with the batch, and the rows from which to start again, if it is time to.

        `before` are the statistics of the earlier batches.
        """
        opening = self if len(self.rows) or not _were_idle(before, batch) else Opening(self.rows, 0)
        if opening.n_used and not len(opening.rows):
            return self, None
        X = np.concatenate([opening.rows, batch.X[batch.weights > 0]])
        rows = _distinct(X, size)
        if rows is not None and len(rows) < max(size, 2 * opening.n_used):
            return Opening(rows, opening.n_used), None
        X = X if rows is None else rows
        again = InMemory.of(X, None, batch.dtype, bool(np.isnan(X).any()))
        return Opening.of(again, size), again


def _were_idle(before: ColumnStatistics, batch: InMemory) -> bool:
    """Whether most features vary far more in this batch than they did in all the earlier ones."""
    own, least = batch.statistics, before.variance * POLICY.idle_ratio
    half = np.count_nonzero(own.variance) / 2
    # The second test is slower, but one far row cannot pass it.
    return np.sum(own.variance > least) > half and np.sum(own.scale.variance > least) > half


def _distinct(X: Array, size: int) -> Array | None:
    """None if they are enough."""
    found = tallied(X, None, POLICY.opening_rows * size - 1)
    return found and found[0].copy()
