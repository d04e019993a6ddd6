"""A mixture of components from any family."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numba.core.serialize import dumps

from fastem._data.in_memory import Rows
from fastem._engine.loop import Model, NaNError, has_nan
from fastem._kernels.passes.family import FamilyPass, family_pass
from fastem._models.gaussian.components import LEAST_COUNT
from fastem._models.gaussian.layout import SHAPES
from fastem._starts.split import Split
from fastem._typing import Array
from fastem.em import Statistics, Table


@dataclass(frozen=True)
class Family:
    """A kind of component, for `FamilyMixture`.

    `params` holds the parameters of all K components: an array, or a tuple or named tuple of
    arrays and numbers. `x` is one row, in float64. Neither may be changed.

    Parameters
    ----------
    log_density : function (x, k, params) -> float
        log p(x | component k). Numba compiles it.
    statistics : function (x, out), or (x, k, params, out) if they depend on the component
        Writes one row's sufficient statistics into `out`, which starts as zeros. Compiled too.
    n_statistics : int, or function (n_features) -> int
        The length of `out`.
    m_step : function (counts, averages, params) -> params
        In NumPy. `counts` (K,) is each component's weight, and `averages` (K, n_statistics) the
        weighted mean of its statistics. `params` are the current ones, or None at the start.
    start : function (X, labels) -> params, optional
        Parameters for a first split of the rows. Needed if `statistics` takes `params`.
    draw : function (k, params, n_rows, rng) -> array, optional
        Rows from component k, using a NumPy Generator. Needed for `sample`.
    n_parameters : int, or function (n_features) -> int, optional
        A component's free parameters, for `bic` and `aic`. By default `n_statistics`.
    """

    log_density: Callable[..., float]
    statistics: Callable[..., None]
    n_statistics: int | Callable[[int], int]
    m_step: Callable[[Array, Array, Any], Any]
    start: Callable[[Array, Array], Any] | None = None
    draw: Callable[[int, Any, int, np.random.Generator], Array] | None = None
    n_parameters: int | Callable[[int], int] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Workers get new copies of a script's functions with each task. Compile them once."""
        vars(self).update(state)
        for name in ("log_density", "statistics"):
            function = state[name]
            if inspect.isfunction(function):
                vars(self)[name] = _first_copy(
                    function.__code__, dumps(function), _Ignored(function)
                )


@dataclass(frozen=True)
class _Ignored:
    value: Any = field(compare=False)


@functools.lru_cache(maxsize=64)
def _first_copy(code: Any, pickled: bytes, function: _Ignored) -> Any:
    return function.value


def compiled(family: Family, X: Array) -> FamilyPass:
    size = count(family.n_statistics, X.shape[1])
    return family_pass(family.log_density, family.statistics, X.shape[1], size)


def count(stated: int | Callable[[int], int], n_features: int) -> int:
    return int(stated(n_features) if callable(stated) else stated)


def readable(X: Array) -> Array:
    """X itself if Numba can read its dtype, and otherwise a float64 copy."""
    return X if X.dtype.isnative and X.dtype.char not in "eg" else X.astype(np.float64)


class FamilyParams(NamedTuple):
    weights: Array
    components: Any


@dataclass(frozen=True)
class FamilyModel(Model[FamilyParams]):
    family: Family
    split: Split

    def initialize(self, data: Table, rng: np.random.RandomState) -> FamilyParams:
        data.X = readable(data.X)
        kernel, n_components = compiled(self.family, data.X), self.split.n_components
        labels, row = self._labels(data, rng), data.X[data.weights.argmax()]
        if self.family.start is not None:
            used = slice(None) if data.weights.all() else data.weights > 0
            counts = np.bincount(labels, data.weights, n_components)
            params = FamilyParams(_shares(counts), self.family.start(data.X[used], labels[used]))
        elif kernel.needs_params:
            raise ValueError("A Family whose statistics take params needs a start.")
        else:
            kernel.check(row, n_components, None)
            params = self.m_step(
                FamilyParams(np.empty(0), None),
                self._sums(data, None, np.zeros(n_components), labels),
            )
        if params.components is None:
            raise TypeError("start returned None. It must return the params.")
        kernel.check(row, n_components, params.components)
        return params

    def _labels(self, data: Table, rng: np.random.RandomState) -> Array:
        if not isinstance(self.split.method, str):
            return self.split.method[data.indices]
        rows = Rows(data.X, data.weights).in_safe_precision()
        if (sample := rows.distinct(self.split.n_components)) is rows:
            return self.split.labels(rows, SHAPES["diag"], rng)[0].astype(np.intp)
        cells = replace(self.split, means=self.split.moments(sample, SHAPES["diag"], rng).means)
        return cells.labels(rows, SHAPES["diag"], rng)[0]

    def e_step(self, params: FamilyParams, block: Table) -> Statistics:
        sums = self._sums(block, params.components, np.log(params.weights), np.empty(0, np.intp))
        if np.isnan(sums.objective) and not has_nan(params):
            raise NaNError("log_density gave NaN or +inf for some row of X.")
        if sums.objective == -np.inf:
            raise ValueError("log_density gives some row of X no density under any component.")
        return sums

    def m_step(self, params: FamilyParams, statistics: Statistics) -> FamilyParams:
        counts, sums = statistics.counts, statistics.sums
        # An empty component is given the averages of all rows, so that its update is defined.
        averages = np.tile(sums.sum(axis=0) / counts.sum(), (len(counts), 1))
        np.divide(sums, counts[:, None], out=averages, where=counts[:, None] > 0)
        shares = _shares(counts)
        components = self.family.m_step(shares * counts.sum(), averages, params.components)
        if components is None:
            raise TypeError("m_step returned None. It must return the new params.")
        if params.components is not None and _shapes(components) != _shapes(params.components):
            raise ValueError("m_step must return params of the same shapes as it was given.")
        return FamilyParams(shares, components)

    def _sums(self, block: Table, components: Any, log_weights: Array, labels: Array) -> Statistics:
        kernel = compiled(self.family, block.X)
        found = kernel.sums(readable(block.X), block.weights, components, log_weights, labels)
        if np.isnan(found[2]).any() and not np.isnan(found[0]):
            raise NaNError("statistics gave NaN or infinity for some row of X.")
        return Statistics(objective=found[0], counts=found[1], sums=found[2])


def _shares(counts: Array) -> Array:
    return np.maximum(counts / counts.sum(), LEAST_COUNT**2)


def _shapes(params: Any) -> Any:
    return [_shapes(each) for each in params] if isinstance(params, tuple) else np.shape(params)
