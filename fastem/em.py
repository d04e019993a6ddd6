"""EM for any model: coordinate ascent on a lower bound of the log-likelihood."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state, check_scalar

from fastem._data.chunked import Stream, as_chunks, survey
from fastem._data.sources import Chunk
from fastem._data.validation import check_sample_weight
from fastem._engine.loop import Loop, Model, NaNError, Params, Result, Step, gain_below, has_nan
from fastem._typing import Array, Seed

__all__ = [
    "FallingBoundWarning",
    "Interrupted",
    "Model",
    "NaNError",
    "Result",
    "Statistics",
    "Step",
    "Table",
    "fit",
]


class Table:
    """What a model is given as `data` and as a `block`: read-only rows `X`, and their `weights`."""

    indices: slice | Array = slice(None)  # in `data`: which of the rows these are, if a sample

    def __init__(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> None:
        self.X: Array = np.asarray(X).view()
        if self.X.ndim == 0 or len(self.X) == 0:
            raise ValueError(
                f"X must be an array with at least one row, not of shape {self.X.shape}."
            )
        weights = check_sample_weight(sample_weight, len(self.X))
        self.weights: Array = np.ones(len(self.X)) if weights is None else weights.view()
        self.X.flags.writeable = self.weights.flags.writeable = False
        self.total_weight = float(self.weights.sum())

    def blocks(self) -> Iterator[Self]:
        yield self


@dataclass(frozen=True)
class _Tables:
    """Rows that are read a chunk at a time."""

    stream: Stream

    @property
    def total_weight(self) -> float:
        return self.stream.tally.total_weight

    def add_up(self, function: Callable[[Table], Any]) -> Any:
        return self.stream.sum(functools.partial(_on_table, function))


def _on_table(function: Callable[[Table], Any], chunk: Chunk) -> Any:
    return function(Table(chunk.X, chunk.weights))


def _as_data(X: Any, sample_weight: ArrayLike | None) -> Table | _Tables:
    if isinstance(X, Stream):
        return _Tables(X)
    if (chunks := as_chunks(X, sample_weight, is_table=False)) is None:
        return Table(X, sample_weight)
    reader = chunks.reader(is_table=False)
    return _Tables(Stream(chunks, reader, survey(chunks, reader, lambda chunk: None)[0]))


def _starting_table(data: Table | _Tables, rng: np.random.RandomState) -> Table:
    if isinstance(data, Table):
        return data
    X, weights, indices = data.stream.sample(1024, rng)
    table = Table(X, weights)
    table.indices = indices
    return table


class Statistics(SimpleNamespace):
    """Named sums over rows, which add field by field. One must be named `objective`."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: sums + vars(other)[name] for name, sums in vars(self).items()})


class FallingBoundWarning(RuntimeWarning):
    """An iteration lowered the bound, which a right E-step and M-step never do."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. `result` ends at the last whole iteration, and `finished` are earlier starts."""

    def __init__(self, result: Result[Any], finished: Sequence[Result[Any]] = ()) -> None:
        super().__init__(f"EM was interrupted after {len(result.bounds)} whole iterations.")
        self.result, self.finished = result, list(finished)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result, self.finished)


@dataclass
class _Watch:
    """Follows one start from step to step."""

    params: Any
    fall_tol: float
    callback: Callable[[Step[Any]], Any] | None
    bounds: list[float] = field(default_factory=list)
    has_warned: bool = False

    def __call__(self, step: Step[Any]) -> Any:
        self.params = step.after
        self.bounds.append(step.bound)
        if step.gain < -self.fall_tol * (1 + abs(step.bound - step.gain)) and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"The bound fell by {-step.gain:.3g} after the m_step of iteration "
                f"{step.iteration - 1}. Either that step made it worse, or e_step's objective is "
                "not the one that m_step improves.",
                FallingBoundWarning,
                stacklevel=4,
            )
        return self.callback and self.callback(step)


def fit(
    model: Model[Params],
    X: Any,
    sample_weight: ArrayLike | None = None,
    *,
    start: Params | None = None,
    n_init: int = 1,
    max_iter: int = 100,
    tol: float = 1e-3,
    temperatures: Sequence[float] = (),
    callback: Callable[[Step[Params]], Any] | None = None,
    fall_tol: float | None = None,
    verbose: bool = False,
    random_state: Seed = None,
) -> Result[Params]:
    """Fit any `Model` to the rows of X.

    Parameters
    ----------
    model : Model
    X : array, or data that is read a block at a time
        Rows along the first axis, of any shape and dtype. The model sees them as a `Table`. If
        they are read in blocks, `initialize` is given a weighted sample.
    sample_weight : array of shape (n_rows,), optional
    start : optional
        Parameters to start from, once, in place of `model.initialize`.
    n_init : int, default=1
        The number of starts. The one with the highest bound is returned.
    max_iter : int, default=100
        Not counting those of `temperatures`.
    tol : float, default=1e-3
        Stop when the bound, per unit of weight, changes by less than this.
    temperatures : sequence of float, optional
        Anneal: first take one iteration at each of these, passing it to `e_step` as the keyword
        `temperature`.
    callback : callable, optional
        Called with each `Step`. A true result stops the fit, with no more starts.
    fall_tol : float, optional
        Warn if the bound falls by more than this, relative to 1 + its size. The default is 1e-5 for
        float32 rows and otherwise 1e-9. Use infinity for steps that are noisy by design.
    verbose : bool, default=False
        Show a progress bar.
    random_state : int or RandomState, optional

    Returns
    -------
    Result
        `params`, `bounds` for every iteration at every temperature, and `stop_reason`.

    Raises
    ------
    NaNError
        If the bound turns NaN. The message names the step.
    Interrupted
        On Ctrl-C. Its `result` has the parameters of the last whole iteration.
    """
    _check_arguments(model, n_init, max_iter, tol, temperatures)
    data, rng = _as_data(X, sample_weight), check_random_state(random_state)
    if fall_tol is None:
        head = data.X if isinstance(data, Table) else np.asarray(data.stream.chunks.head)
        fall_tol = 1e-5 if head.dtype == np.float32 else 1e-9
    results: list[Result[Params]] = []
    watch = None
    try:
        for _ in range(n_init if start is None else 1):
            watch = _Watch(
                model.initialize(_starting_table(data, rng), rng) if start is None else start,
                fall_tol,
                callback,
            )
            loop = Loop(max_iter, gain_below(tol), int(verbose), watch, temperatures)
            result = loop.climb(model, data, watch.params)
            if has_nan(result.params):
                raise NaNError(f"m_step gave NaN in iteration {len(result.bounds)}, the last.")
            # A bound from a hot iteration cannot be compared with those of earlier starts.
            has_cooled = len(result.bounds) >= len(temperatures) + min(1, max_iter)
            if has_cooled or not results:
                results.append(result)
            if result.stop_reason == "callback":
                break
    except KeyboardInterrupt as interrupt:
        if watch is None:
            raise
        raise Interrupted(Result(watch.params, watch.bounds, "interrupted"), results) from interrupt
    best = max(results, key=lambda result: result.bound)
    return replace(best, stop_reason="callback") if result.stop_reason == "callback" else best


def _check_arguments(
    model: Any, n_init: int, max_iter: int, tol: float, temperatures: Sequence[float]
) -> None:
    for name in ("initialize", "e_step", "m_step", "penalty"):
        is_stub = name != "penalty" and getattr(type(model), name, None) is getattr(Model, name)
        if is_stub or not callable(getattr(model, name, None)):
            raise TypeError(f"{type(model).__name__} is not a Model: it has no {name} method.")
    check_scalar(n_init, "n_init", Integral, min_val=1)
    check_scalar(max_iter, "max_iter", Integral, min_val=0)
    check_scalar(tol, "tol", Real, min_val=0)
    if not all(0 < temperature < math.inf for temperature in temperatures):
        raise ValueError("temperatures must be positive and finite.")
    if len(temperatures):
        try:
            inspect.signature(model.e_step).bind(None, None, temperature=1)
        except TypeError:
            raise TypeError("To anneal, e_step must take the keyword `temperature`.") from None


# Pickles name a class by its module.
Result.__module__ = Step.__module__ = NaNError.__module__ = __name__
