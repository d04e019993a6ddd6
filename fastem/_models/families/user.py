"""A family that a user has written, as functions of one row."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastem._data.block import Block
from fastem._data.views import pieces
from fastem._errors import NaNError
from fastem._kernels.micro.row_functions import RowFunctions, compile_rows, takes_params
from fastem._kernels.micro.stages import Accumulator, Scorer
from fastem._kernels.runtime.compiler import fingerprint
from fastem._models.family import Components, SummedFamily, WeightedSums
from fastem._models.weights import LEAST_COUNT
from fastem._typing import Array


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
    natural : function (params) -> (constants, coefficients), optional
        Arrays (K,) and (K, n_statistics), for which `log_density` is constants[k] plus
        coefficients[k] @ out, apart from terms without k. Fits then converge in fewer passes.
    check_bounds : bool, default=True
        Make a bad index in the compiled functions an error. Without that they may be faster, but
        such an index reads stray memory, and can crash Python.
    log_base_measure : function (X) -> array, optional
        In NumPy, for many rows: the part of each one's log density that no parameter changes, such
        as −log x!. Leave it out of `log_density`, which would find it again for every component in
        every iteration.
    takes_missing : bool, default=False
        Pass NaN in X on to these functions, which must then allow for it.
    """

    log_density: Callable[..., float]
    statistics: Callable[..., None]
    n_statistics: int | Callable[[int], int]
    m_step: Callable[[Array, Array, Any], Any]
    start: Callable[[Array, Array], Any] | None = None
    draw: Callable[[int, Any, int, np.random.Generator], Array] | None = None
    n_parameters: int | Callable[[int], int] | None = None
    natural: Callable[[Any], tuple[Array, Array]] | None = None
    check_bounds: bool = True
    log_base_measure: Callable[[Array], Array] | None = None
    takes_missing: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Workers get new copies of a script's functions with each task. Compile them once."""
        vars(self).update(state)
        for name in ("log_density", "statistics"):
            function = state[name]
            if inspect.isfunction(function):
                vars(self)[name] = _first_copy(
                    function.__code__, fingerprint(function), _Ignored(function)
                )


@dataclass(frozen=True)
class _Ignored:
    """An argument that is passed through a cache without being part of its key."""

    value: Any = field(compare=False)


@functools.lru_cache(maxsize=64)
def _first_copy(code: Any, pickled: bytes, function: _Ignored) -> Any:
    return function.value


def _count(stated: int | Callable[[int], int], n_features: int) -> int:
    return int(stated(n_features) if callable(stated) else stated)


def _compiled(family: Family, n_features: int) -> RowFunctions:
    n_statistics = _count(family.n_statistics, n_features)
    functions = family.log_density, family.statistics
    return compile_rows(*functions, n_features, n_statistics, bool(family.check_bounds))


def has_lasting_statistics(family: Family) -> bool:
    """Statistics that read `params` may be relative to them, and so cannot be kept for later."""
    return not takes_params(family.statistics)


@dataclass(frozen=True)
class UserComponents(Components):
    family: Family
    params: Any
    shape: tuple[int, int]  # the numbers of components and of features

    why_no_density = "log_density gives some row of X no density under any component."

    @property
    def n_features(self) -> int:
        return self.shape[1]

    @property
    def n_parameters(self) -> int:
        stated = self.family.n_parameters
        each = _count(self.family.n_statistics if stated is None else stated, self.n_features)
        return self.shape[0] * each

    def scorer(self, log_weights: Array, cutoffs: Array) -> Scorer:
        return _compiled(self.family, self.n_features).scorer(self.params, log_weights)

    def row_terms(self, X: Array) -> Array | None:
        if (function := self.family.log_base_measure) is None:
            return None
        found = np.empty(len(X))
        for part in pieces(X):
            own = function(X[part].astype(np.float64))
            if np.shape(own) != found[part].shape:
                raise ValueError("log_base_measure must return one number for each row.")
            found[part] = own
        if not (found < np.inf).all():
            raise NaNError("log_base_measure gave NaN or +inf for some row of X.")
        return found

    def draw_from(self, k: int, n_rows: int, rng: np.random.Generator) -> Array:
        if self.family.draw is None:
            raise ValueError("To sample, give the Family a draw function.")
        return self.family.draw(k, self.params, n_rows, rng)


@dataclass(frozen=True)
class UserFamily(SummedFamily[UserComponents]):
    family: Family
    n_features: int

    by_row = takes_nan = True

    @property
    def _functions(self) -> RowFunctions:
        return _compiled(self.family, self.n_features)

    def accumulator(
        self, components: UserComponents | None, n_components: int, block: Block
    ) -> Accumulator:
        return self._functions.accumulator(components and components.params, n_components)

    def update(self, components: UserComponents | None, statistics: WeightedSums) -> UserComponents:
        if np.isnan(statistics.sums).any():
            raise NaNError("statistics gave NaN or infinity for some row of X.")
        # The user's function may divide by a count, so none is quite zero.
        counts = np.maximum(statistics.counts, LEAST_COUNT**2 * statistics.weight)
        current = components and components.params
        params = self.family.m_step(counts, statistics.averages, current)
        if params is None:
            raise TypeError("m_step returned None. It must return the new params.")
        if current is not None and _shapes(params) != _shapes(current):
            raise ValueError("m_step must return params of the same shapes as it was given.")
        return UserComponents(self.family, params, (len(counts), self.n_features))

    def natural(self, components: UserComponents) -> tuple[Array, Array] | None:
        if self.family.natural is None:
            return None
        if self._functions.needs_params:
            raise ValueError("A Family whose statistics take params cannot have natural.")
        shape = components.shape[0], self._functions.n_statistics
        constants, coefficients = self.family.natural(components.params)
        if (np.shape(constants), np.shape(coefficients)) != (shape[:1], shape):
            raise ValueError(f"natural must return arrays of shapes {shape[:1]} and {shape}.")
        return constants, coefficients

    def guess(self, X: Array, labels: Array, n_components: int) -> UserComponents | None:
        if self.family.start is None:
            if self._functions.needs_params:
                raise ValueError("A Family whose statistics take params needs a start.")
            self._functions.check(X[0], n_components, None)  # before the pass relies on them
            return None
        params = self.family.start(X, labels)
        if params is None:
            raise TypeError("start returned None. It must return the params.")
        return UserComponents(self.family, params, (n_components, self.n_features))

    def check(self, components: UserComponents, n_components: int, row: Array) -> None:
        self._functions.check(row, n_components, components.params)


def _shapes(params: Any) -> Any:
    return [_shapes(each) for each in params] if isinstance(params, tuple) else np.shape(params)
