"""Finding a table's distinct rows, with a hash table."""

import numpy as np

from fastem._kernels.micro.strips import View
from fastem._kernels.runtime.compiler import kernel
from fastem._typing import Array, DType


@kernel
def _add_rows(
    view: View, weights: Array, slots: Array, rows: Array, totals: Array, n_found: int
) -> int:
    """Rows are compared by their bits, so NaN equals NaN. Returns −1 if `rows` is full."""
    mask = np.uint64(len(slots) - 1)
    for row in range(view.n_rows):
        key = np.uint64(0)
        for j in range(view.n_features):
            rows[n_found, j] = view.values[row * view.row_step + j * view.feature_step]
            key = (key ^ np.uint64(rows[n_found, j])) * np.uint64(0x9E3779B97F4A7C15)
            key ^= key >> np.uint64(32)
        key = (key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
        while True:
            key &= mask
            if slots[key] == 0:  # a slot holds a row's number plus one
                n_found += 1
                slots[key] = n_found
                break
            is_same = True
            for j in range(view.n_features):
                is_same &= rows[slots[key] - 1, j] == rows[n_found, j]
            if is_same:
                break
            key += np.uint64(1)
        totals[slots[key] - 1] += weights[row] if len(weights) else 1.0
        if n_found == len(rows):
            return -1
    return n_found


class Tally:
    """Up to `most` distinct rows, in the order in which they came, and their total weights."""

    def __init__(self, most: int, n_features: int, dtype: DType) -> None:
        self._rows, self._totals = np.empty((most + 1, n_features), dtype), np.zeros(most + 1)
        self._slots, self._n_found = np.zeros(2 << most.bit_length(), np.int32), 0

    def add(self, view: View, weights: Array) -> bool:
        """Empty `weights` count as ones. Returns False if there are too many distinct rows."""
        bits = np.dtype(f"u{self._rows.itemsize}")
        view = view._replace(values=view.values.view(bits))
        state = self._slots, self._rows.view(bits), self._totals
        self._n_found = _add_rows(view, np.array(weights), *state, self._n_found)
        return self._n_found >= 0

    def result(self) -> tuple[Array, Array]:
        return self._rows[: self._n_found], self._totals[: self._n_found]
