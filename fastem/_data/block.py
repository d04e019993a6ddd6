"""Rows as a pass takes them."""

import functools
from dataclasses import KW_ONLY, dataclass

import numpy as np

from fastem._kernels.micro.moments import PRODUCTS
from fastem._kernels.micro.strips import View
from fastem._kernels.passes.mixture import RawMoments, mixture_pass
from fastem._kernels.runtime.processor import aligned
from fastem._typing import Array, DType


@dataclass(frozen=True)
class Block:
    """Rows as a pass takes them. None has weight zero, but for those that pad the last strip."""

    strips: Array | View  # (strips, D or more, lanes), or rows to be read where they lie
    weights: Array  # (strips, lanes), in units of `weight_unit`
    weight_unit: float  # the mean weight, so that any scale of weights suits float32
    total_weight: float
    centre: Array  # (D,): some point in the midst of the data
    _: KW_ONLY
    most_missing: int = 0  # in any one row
    is_most: bool = True  # whether the block holds most of the data

    @property
    def dtype(self) -> DType:
        return self.weights.dtype

    @functools.cached_property
    def whole_moments(self) -> RawMoments:
        """The moments of all rows as one component, about the centre rounded to their dtype."""
        origin = self.centre[None].astype(self.dtype)
        return mixture_pass(
            self.strips, self.weights, np.zeros_like(self.weights), origin, PRODUCTS
        )


@dataclass(frozen=True)
class Packed(Block):
    """A copy of the rows in strips, in any order."""

    strips: Array
    places: Array  # (N,): where each of the user's rows went, or −1

    def lay_out(self, values: Array) -> Array:
        """One value for each of the user's rows, arranged like the weights."""
        n_places = self.weights.size
        flat = aligned((n_places + 1,), self.weights.dtype)
        flat[n_places - self.weights.shape[1] :] = 0
        flat[self.places] = values  # rows left out land in the spare last place
        return flat[:n_places].reshape(self.weights.shape)

    def in_user_order(self, values: Array) -> Array:
        """The inverse of `lay_out`. Rows that were left out get an arbitrary row's value."""
        return values.ravel()[self.places]

    def rows_at(self, places: Array) -> Array:
        strip, lane = np.divmod(places, self.strips.shape[2])
        return self.strips[strip, : len(self.centre), lane].astype(np.float64)
