"""The box over which a background is uniform."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._models.gaussian.layout import Layout
from fastem._typing import Array


@dataclass(frozen=True)
class Box:
    """Its density is taken to hold outside it too, so that a new, far row is background."""

    low: Array
    high: Array

    @classmethod
    def around(cls, data: Dataset, layout: Layout, reg_covar: float | str) -> "Box":
        """Where the rows have no width, it is about as dense as the Gaussians will be."""
        found, (centre, variance, _) = data.reduce_chunks(cls.bounding), data.statistics.scale
        floor = layout.auto_floor(variance) if isinstance(reg_covar, str) else reg_covar
        half = np.sqrt(math.pi / 2 * (layout.natural_variance(variance) + floor))
        half, is_wide = np.maximum(half, np.spacing(abs(centre))), found.high > found.low
        low = np.where(is_wide, found.low, centre - half)
        return cls(low, np.where(is_wide, found.high, centre + half))

    @classmethod
    def bounding(cls, rows: InMemory) -> Self:
        """That of the rows which have weight. It is NaN in a column with no values."""
        X = rows.X if rows.n_weighted == rows.n_rows else rows.X[rows.weights > 0]
        return cls(*(end.reduce(X, axis=0).astype(np.float64) for end in (np.fmin, np.fmax)))

    def __add__(self, other: Self) -> Self:
        return type(self)(np.fmin(self.low, other.low), np.fmax(self.high, other.high))

    @property
    def widths(self) -> Array:
        return self.high - self.low

    @property
    def centre(self) -> Array:
        return self.low + self.widths / 2

    @property
    def variances(self) -> Array:
        return self.widths**2 / 12

    @property
    def log_volume(self) -> float:
        return float(np.log(self.widths).sum())

    def with_density(self, density: float) -> Self:
        """Stretched about its centre, by the same factor in every feature."""
        half = self.widths / 2 * np.exp(-(math.log(density) + self.log_volume) / len(self.low))
        found = type(self)(self.centre - half, self.centre + half)
        if not ((found.widths > 0) & (found.widths < 1e150)).all():
            raise ValueError(
                f"background={density} is out of all proportion to the rows, whose bounding box "
                f"has a density of about 1e{-self.log_volume / math.log(10):.0f}."
            )
        return found

    def select(self, features: Array) -> Self:
        return type(self)(self.low[features], self.high[features])

    def log_densities(self, X: Array) -> Array | float:
        """Of the values that each row has. The features are along the second axis of X."""
        if X.dtype.kind != "f" or not (is_missing := np.isnan(X)).any():
            return -self.log_volume
        return np.einsum("nj...,j->n...", is_missing, np.log(self.widths)) - self.log_volume

    def draw(self, n_rows: int, rng: np.random.Generator) -> Array:
        return rng.uniform(self.low, self.high, (n_rows, len(self.low)))
