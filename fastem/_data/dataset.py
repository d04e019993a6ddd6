"""What estimators know of their rows, whether those are in memory or not."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fastem._typing import FLOAT32, FLOAT64, Array, DType, T

if TYPE_CHECKING:
    from fastem._data.in_memory import Rows

# Spreads whose squares, and the reciprocals of those, are far from overflow.
_SPREAD_RANGE = {FLOAT32: (1e-10, 1e10), FLOAT64: (1e-140, 1e140)}


class Summary(NamedTuple):
    """Weighted statistics of each feature. The variance of a constant one is exactly 0."""

    mean: Array
    variance: Array
    reach: Array  # rough: from one deviation to the whole range, and 0 only for a constant


class Dataset(ABC):
    """A validated table, its weights, and the precision in which it is worked on."""

    head: Any  # anything with its columns
    n_rows: int
    n_features: int
    n_weighted: int  # rows of positive weight
    total_weight: float
    lightest: float  # the least positive weight, in units of `weight_unit`
    dtype: DType
    summary: Summary
    has_missing = False

    @abstractmethod
    def widened(self) -> Self:
        """The same rows, to be worked on in float64."""

    @abstractmethod
    def sum(self, function: Callable[["Rows"], T]) -> T:
        """The sum of `function` over parts that are in memory, and have the whole's summary."""

    @abstractmethod
    def map(self, function: Callable[[Array], Array]) -> Any:
        """The results for every row, which are lazy if the rows are."""

    @abstractmethod
    def sample(self, n_clusters: int, rng: np.random.RandomState) -> "Rows":
        """Rows in memory from which to start."""

    @abstractmethod
    def sort_by(self, labels: Callable[[Array], Array]) -> None:
        """Put rows with the same label together, if that would let passes skip enough."""

    @property
    def weight_unit(self) -> float:
        return self.total_weight / self.n_weighted

    def describe_count(self) -> str:
        left_out = "" if self.n_weighted == self.n_rows else " (not counting rows of weight zero)"
        return f"{self.n_weighted}{left_out}"

    def in_safe_precision(self) -> Self:
        """These rows, in float64 if their squares or weights would not fit in float32."""
        is_extreme = _outside_range(self.summary.reach, self.dtype).any() or self.lightest < 1e-15
        return self.widened() if is_extreme else self


def check_reach(reach: Array) -> Array:
    if (outside := _outside_range(reach, FLOAT64)).any():
        column = outside.argmax()
        raise ValueError(
            f"Column {column} of X spans {reach[column]:.1e}, which is too large or too small "
            "to be squared in float64. Rescale it."
        )
    return reach


def _outside_range(reach: Array, dtype: DType) -> Array:
    low, high = _SPREAD_RANGE[dtype]
    return (reach > high) | ((reach > 0) & (reach < low))
