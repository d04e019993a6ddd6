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
    weights: Array  # of all their copies
    n_used: int  # by the latest start

    @classmethod
    def of(cls, batch: InMemory, size: int) -> Self:
        """After a start from this batch, of a model with `size` components or sources."""
        if found := _distinct(*_weighted_rows(batch), size):
            return cls(*found, len(found[0]))
        return cls(batch.X[:0].copy(), np.empty(0), batch.n_weighted)

    @classmethod
    def restore(cls, arrays: Arrays, n_features: int) -> Self:
        rows = np.reshape(arrays["rows"], (-1, n_features))
        return cls(rows, np.reshape(arrays["weights"], len(rows)), arrays["n_used"])

    def arrays(self) -> Arrays:
        return {"rows": self.rows, "weights": self.weights, "n_used": self.n_used}

    def including(
        self, batch: InMemory, size: int, before: ColumnStatistics
    ) -> tuple["Opening", InMemory | None]:
        """The opening with the batch, and the rows from which to start again, if it is time to.

        `before` are the statistics of the earlier batches.
        """
        n_used = self.n_used if len(self.rows) or not _were_idle(before, batch) else 0
        if n_used and not len(self.rows):
            return self, None
        new, new_weights = _weighted_rows(batch)
        X, weights = np.concatenate([self.rows, new]), np.concatenate([self.weights, new_weights])
        # Rows too alike to start from were idle, if others follow. They must not cost a component.
        if len(self.rows) < size and tallied(X, None, len(self.rows) + 1) is None:
            weights[: len(self.rows)] = np.minimum(self.weights, batch.weight_unit)
        if found := _distinct(X, weights, size):
            if len(found[0]) < max(size, 2 * n_used):
                return Opening(*found, n_used), None
            X, weights = found
        again = InMemory.of(X, weights, batch.dtype, bool(np.isnan(X).any()))
        return Opening.of(again, size), again


def _were_idle(before: ColumnStatistics, batch: InMemory) -> bool:
    """Whether most features vary far more in this batch than they did in all the earlier ones."""
    if batch.n_weighted < POLICY.least_waking_rows:
        return False
    # The more rows a new start would forget, the plainer the change must be.
    ratio = POLICY.idle_ratio * max(1, before.n_rows / batch.n_weighted) ** 2
    own, least = batch.statistics, before.variance * ratio
    half = np.count_nonzero(own.variance) / 2
    # The second test is slower, but one far row cannot pass it.
    return bool(np.sum(own.variance > least) > half and np.sum(own.scale.variance > least) > half)


def _weighted_rows(batch: InMemory) -> tuple[Array, Array]:
    counted = batch.weights > 0
    return batch.X[counted], batch.weights[counted].astype(np.float64)


def _distinct(X: Array, weights: Array, size: int) -> tuple[Array, Array] | None:
    """The rows and their weights; or None, if they are enough."""
    found = tallied(X, weights, POLICY.opening_rows * size - 1)
    return found and (found[0].copy(), found[1].copy())
