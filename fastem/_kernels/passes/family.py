"""The fused pass for a family of components that the user has written."""

import functools
import inspect
from numbers import Real
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from fastem._kernels.micro.softmax import softmax
from fastem._kernels.micro.strips import write_table
from fastem._kernels.runtime.compiler import Compiled, inlined, uncached_kernel, user_function
from fastem._kernels.runtime.elementary import exp_limit
from fastem._kernels.runtime.processor import aligned, strip_rows
from fastem._kernels.runtime.simd import Typed, fill, fma, load, store, total, where
from fastem._kernels.runtime.threads import Schedule, Slab, part_of
from fastem._typing import Array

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
        view.data = cgutils.alloca_once(builder, view.data.type.pointee, size=_LANES)
        return view._getvalue()

    return like(like), emit


@inlined
def _clear(row: Array, n_vectors: int) -> None:
    for v in range(n_vectors):
        store(row, v, fill(row, 0))


@inlined
def _add_weighted(table: Array, shares: Array, k0: int, k1: int, sums: Array) -> None:
    """sums[k] += shares[k] @ table for two components, which may be the same one."""
    first, second = shares[k0], shares[k1]
    for v in range(sums.shape[1] // _LANES):
        s0, s1 = load(sums[k0], v), load(sums[k1], v)
        for lane in range(_LANES):
            values = load(table[lane], v)
            s0, s1 = fma(values, first[lane], s0), fma(values, second[lane], s1)
        store(sums[k0], v, s0)
        store(sums[k1], v, s1)


class FamilyPass:
    """The pass compiled around one `log_density` and one `statistics`.

    The sizes are compiled in too, which lets LLVM unroll the user's loops over features.
    """

    def __init__(
        self, log_density: Compiled, statistics: Compiled, n_features: int, n_statistics: int
    ) -> None:
        if n_statistics < 1:
            raise ValueError(f"n_statistics must be at least 1, not {n_statistics}.")
        self.n_statistics = n_statistics
        given = {"log_density": log_density, "statistics": statistics}
        self._trials = {
            role: user_function(function, boundscheck=True) for role, function in given.items()
        }
        n_arguments = len(inspect.signature(self._trials["statistics"].py_func).parameters)
        if n_arguments not in (2, 4):
            raise TypeError("statistics must take (x, out) or (x, k, params, out).")
        self.needs_params = n_arguments == 4
        self._worker = _make_worker(
            self.needs_params,
            n_features,
            n_statistics,
            user_function(log_density),
            user_function(statistics),
        )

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

    def sums(
        self, X: Array, weights: Array, params: Any, log_weights: Array, labels: Array
    ) -> tuple[float, Array, Array]:
        """The log-likelihood, counts and statistics. Without params, rows follow `labels`."""
        return self._run(X, weights, params, log_weights, labels, np.empty((0, 0)))

    def log_joint(self, X: Array, params: Any, log_weights: Array) -> Array:
        table = np.empty((len(X), len(log_weights)))
        self._run(X, np.empty(0), params, log_weights, np.empty(0, np.intp), table)
        return table

    def _run(
        self,
        X: Array,
        weights: Array,
        params: Any,
        log_weights: Array,
        labels: Array,
        out: Array,
    ) -> tuple[float, Array, Array]:
        n_components, width = len(log_weights), -(-self.n_statistics // _LANES) * _LANES
        work = 4 * len(X) * n_components * (X.shape[1] + width + 30)
        schedule = Schedule(-(-len(X) // _LANES), work, 8 * n_components * width, X.nbytes)
        scratch = (
            schedule.scratch((_LANES, X.shape[1]), np.float64),
            schedule.scratch((n_components + 1, _LANES), np.float64),
            schedule.scratch((n_components,), np.uintp),
            schedule.scratch((_LANES, width), np.float64),
        )
        # Nothing is known of these statistics' size, so only what nearly underflows is skipped.
        terms = np.array([log_weights, np.full(n_components, exp_limit(np.float64) / 2)])
        tallies = schedule.accumulators(n_components + 1)
        sums = schedule.accumulators(n_components, width)
        stand_in = int(weights.argmax()) if len(weights) and weights[0] == 0 else 0
        inputs = X, weights, _realigned(params), terms, labels, stand_in
        schedule.run(self._worker, *inputs, scratch, tallies, sums, out)
        tally = tallies.sum(axis=0)
        return float(tally[-1]), tally[:-1], sums.sum(axis=0)[:, : self.n_statistics]


family_pass = functools.lru_cache(maxsize=32)(FamilyPass)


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


def _make_worker(
    needs_params: bool,
    n_features: int,
    n_statistics: int,
    log_density: Compiled,
    statistics: Compiled,
) -> Any:
    n_vectors = -(-n_statistics // _LANES)
    if needs_params:
        own_statistics, shared_statistics = statistics, numba.njit(lambda x, out: None)
    else:
        own_statistics, shared_statistics = numba.njit(lambda x, k, params, out: None), statistics

    @uncached_kernel
    def family_worker(
        slab: Slab,
        X: Array,
        weights: Array,
        params: Any,
        terms: Array,
        labels: Array,
        stand_in: int,
        scratch: tuple[Array, ...],
        tallies: Array,
        sums: Array,
        out: Array,
    ) -> None:
        rows, scores, live, table = part_of(scratch, slab.thread)
        log_weights, n_components, tally = terms[0], terms.shape[1], tallies[slab.number]
        weight, column = scores[n_components], _on_stack(scores[0])
        for start in range(slab.start * _LANES, slab.stop * _LANES, _LANES):
            n_rows = min(_LANES, len(X) - start)
            for lane in range(_LANES):
                weight[lane] = 0 if lane >= n_rows else weights[start + lane] if len(weights) else 1
                # A weightless row may hold anything, so one that counts stands in for it.
                source, x = X[start + lane if weight[lane] > 0 else stand_in], rows[lane]
                for j in range(n_features):
                    x[j] = source[j]
            for k in range(n_components):
                for lane in range(_LANES):
                    if params is None:
                        column[lane] = 0 if labels[min(start + lane, len(X) - 1)] == k else -np.inf
                    else:
                        x = _head(rows[lane], n_features)
                        column[lane] = log_density(x, k, params)
                store(scores, k, load(column, 0) + log_weights[k])
            if len(out):
                write_table(scores, out[start : start + n_rows])
                continue
            faults = fill(scores, 0)  # the softmax would take NaN for −∞
            for k in range(n_components):
                faults = where(load(scores, k) < np.inf, faults, np.nan)
            n_live, scale, evidence = softmax(scores, terms[1], live)
            tally[n_components] += total(load(weight, 0) * evidence + faults)
            for lane in range(0 if needs_params else _LANES):
                _clear(table[lane], n_vectors)
                x = _head(rows[lane], n_features)
                shared_statistics(x, _head(table[lane], n_statistics))
            for index in range(n_live):
                k = int(np.intp(live[index]))
                store(scores, k, load(scores, k) * scale * load(weight, 0))
                tally[k] += total(load(scores, k))
                if needs_params:
                    for lane in range(_LANES):
                        _clear(table[lane], n_vectors)
                        if scores[k, lane] > 0:
                            x = _head(rows[lane], n_features)
                            own_statistics(x, k, params, _head(table[lane], n_statistics))
                    _add_weighted(table, scores, k, k, sums[slab.number])
            for index in range(0, 0 if needs_params else n_live, 2):
                pair = live[index], live[min(index + 1, n_live - 1)]
                _add_weighted(table, scores, pair[0], pair[1], sums[slab.number])

    return family_worker
