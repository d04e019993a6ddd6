"""The rows of one E-step, as the passes take them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from fastem._kernels.micro.shortlists import Shortlists
from fastem._kernels.micro.strips import View
from fastem._kernels.passes import packing
from fastem._kernels.runtime.processor import aligned, strip_rows
from fastem._typing import Array, DType

# The extras are named columns that go with the rows.
WEIGHTS = "sample_weight"
KNOWN = "labels"  # each row's component, or −1 where that is unknown
ROW_TERMS = "row terms"  # the part of each row's log density that no parameter changes


@dataclass(frozen=True)
class Block:
    """Rows in strips. None has weight zero, but for those that pad the last strip."""

    rows: Array | View  # packed as (strips, D or more, lanes), or to be read where they lie
    extras: Mapping[str, Array]  # each is (strips, lanes), in the order of the rows
    weight_unit: float  # the weights are divided by their mean, so that any scale suits float32
    total_weight: float
    centre: Array  # (D,): some point in the midst of the data
    _: KW_ONLY
    most_missing: int = 0  # in any one row
    holds_most: bool = False  # whether most of the data's weight is in this block
    label: int = -1  # the component that all these rows are known to belong to, if any
    shortlists: Shortlists | None = None  # to which an E-step may keep, for a lower bound
    # An E-step may keep here what it derives from the rows alone, for the next pass over them.
    cache: dict[str, Any] = field(default_factory=dict)

    @property
    def weights(self) -> Array:
        return self.extras[WEIGHTS]

    @property
    def n_features(self) -> int:
        return len(self.centre)

    @property
    def dtype(self) -> DType:
        return self.weights.dtype

    @property
    def row_terms(self) -> float:
        """Their sum under `weights`, which an E-step adds to the objective of its pass."""
        terms = self.extras.get(ROW_TERMS)
        return 0.0 if terms is None else float(np.vdot(self.weights, terms))

    def allows(self, n_components: int) -> Array:
        """Whether each component may take these rows. An E-step gives the others no weight."""
        return (np.arange(n_components) == self.label) | (self.label < 0)


@dataclass(frozen=True)
class PackedBlock(Block):
    """A copy of the rows, in any order."""

    rows: Array
    places: Array  # (N,): where each of the dataset's rows went, or −1 if it has no weight

    def in_given_order(self, values: Array) -> Array:
        """The inverse of `lay_out`. Rows that were left out get an arbitrary row's value."""
        return values.ravel()[self.places]

    def rows_at(self, places: Array) -> Array:
        strip, lane = np.divmod(places, self.rows.shape[2])
        return self.rows[strip, : self.n_features, lane].astype(np.float64)


def places_of(n_rows: int, weights: Array | None, labels: Array | None) -> Array:
    """Each row's place in a block that is sorted by any `labels`; or −1 if it has no weight."""
    if labels is None:
        if weights is None:
            return np.arange(n_rows)
        return np.where(weights > 0, np.cumsum(weights > 0) - 1, -1)
    places = np.zeros(n_rows, np.intp) if weights is None else np.where(weights > 0, 0, -1)
    packing.sort_places(labels, places)
    return places


def lay_out(values: Array | float, places: Array | slice, n_rows: int, dtype: DType) -> Array:
    """Values for `n_rows` rows, as (strips, lanes). Those whose place is −1 are left out."""
    lanes = strip_rows(dtype)
    n_places = -(-n_rows // lanes) * lanes
    flat = aligned((n_places + 1,), dtype)
    flat[n_rows:] = 0
    flat[places] = values  # the place −1 is the spare last one
    return flat[:n_places].reshape(-1, lanes)
