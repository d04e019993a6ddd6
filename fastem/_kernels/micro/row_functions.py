"""The stages of the mixture passes, built around a user's functions of one row."""

import functools
import inspect
from numbers import Real
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from fastem._errors import NaNError
from fastem._kernels.micro.shortlists import count_listed, listed_at
from fastem._kernels.micro.stages import Accumulator, RawSums, Scorer, flush_nothing
from fastem._kernels.runtime.compiler import Compiled, closure_stage, inlined, user_function
from fastem._kernels.runtime.elementary import exp_limit
from fastem._kernels.runtime.processor import aligned, strip_rows
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.simd import Typed, any_lane, fill, fma, load, store, total, where
from fastem._typing import Array, Vector

_LANES = strip_rows(np.float64)


@intrinsic
def _head(_: Any, row: Any, length: Any) -> Typed:
    """row[:length], without the clamping that would hide a constant length from LLVM."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        view = context.make_array(row)(context, builder, values[0])
        view.nitems, view.shape = values[1], cgutils.pack_array(builder, [values[1]])
        return view._getvalue()

    return row(row, numba.intp), emit


@intrinsic
def _on_stack(_: Any, like: Any) -> Typed:
    """A strip's room that nothing can alias, so that LLVM may keep a component in registers."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        view = context.make_array(like)(context, builder, values[0])
        view.data = cgutils.alloca_once(builder, context.get_data_type(like.dtype), size=_LANES)
        return view._getvalue()

    return like(like), emit


@inlined
def _clear(row: Array, n_vectors: int) -> None:
    for v in range(n_vectors):
        store(row, v, fill(row, 0))


@inlined
def _add_weighted(table: Array, weights: Array, k0: int, k1: int, sums: Array) -> None:
    """sums[k] += weights[k] @ table for two components, which may be the same one."""
    first, second = weights[k0], weights[k1]
    for v in range(sums.shape[1] // _LANES):
        s0, s1 = load(sums[k0], v), load(sums[k1], v)
        for lane in range(_LANES):
            values = load(table[lane], v)
            s0, s1 = fma(values, first[lane], s0), fma(values, second[lane], s1)
        store(sums[k0], v, s0)
        store(sums[k1], v, s1)


class RowFunctions:
    """One `log_density` and one `statistics`, compiled.

    The sizes are compiled in too, which lets LLVM unroll the user's loops over features.
    """

    def __init__(
        self,
        log_density: Compiled,
        statistics: Compiled,
        n_features: int,
        n_statistics: int,
        check_bounds: bool = True,
    ) -> None:
        if n_statistics < 1:
            raise ValueError(f"n_statistics must be at least 1, not {n_statistics}.")
        self.n_features, self.n_statistics = n_features, n_statistics
        self.needs_params = takes_params(statistics)
        given = {"log_density": log_density, "statistics": statistics}
        self._trials = {
            role: user_function(function, boundscheck=True) for role, function in given.items()
        }
        used = self._trials
        if not check_bounds:
            used = {role: user_function(each, boundscheck=False) for role, each in given.items()}
        self._score = _scoring_stage(used["log_density"], n_features)
        make = _own_statistics_stage if self.needs_params else _shared_statistics_stage
        self._add = make(used["statistics"], n_features, n_statistics)

    def check(self, x: Array, n_components: int, params: Any) -> None:
        """Try the user's functions on one row, with indices checked."""
        x, params = x.astype(np.float64), _realigned(params)
        calls: list[tuple[str, Any]] = []
        if not self.needs_params:
            calls.append(("statistics", (x, np.zeros(self.n_statistics))))
        for k in {0, n_components - 1} if params is not None else ():
            calls.append(("log_density", (x, k, params)))
            if self.needs_params:
                calls.append(("statistics", (x, k, params, np.zeros(self.n_statistics))))
        for role, arguments in calls:
            _try(role, self._trials[role], arguments)

    def scorer(self, params: Any, log_weights: Array) -> Scorer:
        # Nothing is known of these statistics' size, so only what nearly underflows is skipped.
        cutoffs = np.full(len(log_weights), exp_limit(np.float64) / 2)
        tables = _realigned(params), log_weights
        return Scorer(self._score, tables, cutoffs, work=4 * self.n_features + 60, by_row=True)

    def accumulator(self, params: Any, n_components: int) -> Accumulator:
        width = -(-self.n_statistics // _LANES) * _LANES
        return Accumulator(
            add=self._add,
            flush=flush_nothing,
            tile=1,
            tables=_realigned(params) if self.needs_params else None,
            scratch=Room((_LANES, width)),
            sums=(Room((n_components,)), Room((n_components, width))),
            collect=self._collect,
            work=4 * width,
        )

    def _collect(self, objective: float, sums: tuple[Array, Array]) -> RawSums:
        return RawSums(objective, sums[0], (sums[1][:, : self.n_statistics],))


compile_rows = functools.lru_cache(maxsize=32)(RowFunctions)


def takes_params(statistics: Compiled) -> bool:
    """Whether the statistics depend on the component."""
    n_arguments = len(inspect.signature(statistics).parameters)
    if n_arguments not in (2, 4):
        raise TypeError("statistics must take (x, out) or (x, k, params, out).")
    return n_arguments == 4


def _try(role: str, function: Any, arguments: tuple[Any, ...]) -> None:
    name, is_density = f"{role} ({function.py_func.__name__})", role == "log_density"
    try:
        function.compile(tuple(map(numba.typeof, arguments)))
    except (NumbaError, TypeError, ValueError) as error:
        raise TypeError(f"Numba cannot compile {name}: {error}") from None
    inputs = arguments if is_density else arguments[:-1]
    before = _contents(inputs)
    try:
        value = function(*arguments)
    except (IndexError, ValueError) as error:
        raise ValueError(f"{name} fails on a row of X: {error}") from error
    if is_density and not isinstance(value, Real):
        raise TypeError(f"{name} must return a number, not {value!r}.")
    if not is_density and value is not None:
        raise TypeError(f"{name} must write into out, and return nothing.")
    if _contents(inputs) != before:
        raise ValueError(f"{name} changes x or params, which all components share.")


def _contents(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_contents(each) for each in value]
    return np.asarray(value).tobytes()


def _realigned(params: Any) -> Any:
    """Copies in C order that start on a cache line: loads that straddle two take twice as long."""
    if isinstance(params, tuple):
        return getattr(params, "_make", tuple)(map(_realigned, params))
    if params is None or isinstance(params, Real | np.generic):
        return params
    if not isinstance(params, np.ndarray) or params.dtype.kind not in "biufc":
        found = type(params).__name__
        raise TypeError(
            f"params must be arrays of numbers, or numbers, or tuples of them: not {found}."
        )
    copy = aligned(params.shape, params.dtype)
    copy[...] = params
    return copy


def _scoring_stage(log_density: Compiled, n_features: int) -> Compiled:
    @closure_stage
    def score(
        rows: Array,
        tables: Any,
        favourite: int,
        spare: Array,
        scores: Array,
        ahead: int,
        listed: Array | None,
    ) -> int:
        params, log_weights = tables
        column, faults = _on_stack(scores[0]), fill(scores, 0)
        for index in range(count_listed(listed, len(log_weights))):
            k = listed_at(listed, index)
            for lane in range(_LANES):
                column[lane] = log_density(_head(rows[lane], n_features), k, params)
            store(scores, k, load(column, 0) + log_weights[k])
            faults = where(load(column, 0) < np.inf, faults, 1)
        if any_lane(faults > 0):  # the softmax would take NaN for −∞
            raise NaNError("log_density gave NaN or +inf for some row of X.")
        return 0

    return score


@inlined
def _add_counts(odds: Array, live: Array, scale: Vector, counts: Array) -> None:
    """Turn the odds into weighted responsibilities, in place, and add those up."""
    for index in range(len(live)):
        k = live[index]
        store(odds, k, load(odds, k) * scale)
        counts[k] += total(load(odds, k))


def _shared_statistics_stage(statistics: Compiled, n_features: int, n_statistics: int) -> Compiled:
    """Each row's statistics are found once, and serve every component."""
    n_vectors = -(-n_statistics // _LANES)

    @closure_stage
    def add(
        strips: Array,
        place: int,
        odds: Array,
        live: Array,
        scale: Vector,
        spare: Array,
        params: Any,
        table: Array,
        sums: tuple[Array, Array],
    ) -> None:
        rows = strips[place]
        _add_counts(odds, live, scale, sums[0])
        for lane in range(_LANES):
            _clear(table[lane], n_vectors)
            statistics(_head(rows[lane], n_features), _head(table[lane], n_statistics))
        for index in range(0, len(live), 2):
            _add_weighted(table, odds, live[index], live[min(index + 1, len(live) - 1)], sums[1])

    return add


def _own_statistics_stage(statistics: Compiled, n_features: int, n_statistics: int) -> Compiled:
    """A row's statistics are found for each component that has some responsibility for it."""
    n_vectors = -(-n_statistics // _LANES)

    @closure_stage
    def add(
        strips: Array,
        place: int,
        odds: Array,
        live: Array,
        scale: Vector,
        spare: Array,
        params: Any,
        table: Array,
        sums: tuple[Array, Array],
    ) -> None:
        rows = strips[place]
        _add_counts(odds, live, scale, sums[0])
        for index in range(len(live)):
            k = int(np.intp(live[index]))
            for lane in range(_LANES):
                _clear(table[lane], n_vectors)
                if odds[k, lane] > 0:
                    x = _head(rows[lane], n_features)
                    statistics(x, k, params, _head(table[lane], n_statistics))
            _add_weighted(table, odds, k, k, sums[1])

    return add
