"""EM for any model: coordinate ascent on a lower bound of the log-likelihood."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state, check_scalar

from fastem._data.block import WEIGHTS
from fastem._data.chunked import Chunked
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.opening import open_source
from fastem._data.validation import check_sample_weight
from fastem._engine import driver
from fastem._engine.charts import StatisticsChart
from fastem._engine.driver import Interrupted
from fastem._engine.loop import FallingBoundWarning, Loop, usual_fall_tol
from fastem._engine.nested import unflattened
from fastem._engine.protocol import Fittable, Initial, OneBlock, Result, Step, given
from fastem._errors import NaNError
from fastem._typing import FLOAT64, Array, Params, Seed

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


class Model(Protocol[Params]):
    """Four functions of parameters, which they must not change in place.

    The bound is `statistics.objective − penalty(params)`. The parameters may be anything, and
    include those of q if the E-step is variational.

    A fifth is optional. `natural(params)` gives `Statistics` with the E-step's fields, other than
    `objective`. Each holds that sum's coefficients in the expected complete log-likelihood.
    """

    def initialize(self, data: Any, rng: np.random.RandomState) -> Params:
        """Starting parameters."""

    def e_step(self, params: Params, block: Any) -> Any:
        """Statistics that support `+`, and whose `objective` is the block's part of the bound."""

    def m_step(self, params: Params, statistics: Any) -> Params:
        """Parameters that are no worse, though not necessarily the best."""

    def penalty(self, params: Params) -> float:
        """0 for maximum likelihood, −log prior for MAP, KL(q(θ) ‖ prior) for variational Bayes."""
        return 0.0


class Table(OneBlock):
    """What a model is given as `data` and as a `block`: read-only rows `X`, and their `weights`."""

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


class Statistics(SimpleNamespace):
    """Named sums over rows, which add field by field. One must be named `objective`."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: sums + vars(other)[name] for name, sums in vars(self).items()})


def _as_table(rows: InMemory) -> Table:
    return Table(rows.X, rows.extras.get(WEIGHTS))


@dataclass(frozen=True)
class Adapted(Fittable[Params]):
    """A user's model, as the engine sees it."""

    model: Model[Params]

    def start(self, data: Dataset, rng: np.random.RandomState) -> Initial:
        return Initial(self.model.initialize(_as_table(data.sample(1, rng)), rng))

    def arrange(self, data: Dataset, params: Params, is_once: bool = False) -> Any:
        return data.seen_as(_as_table)

    def e_step(self, params: Params, block: Table, **heat: float) -> Any:
        return self.model.e_step(params, block, **heat)

    def m_step(self, params: Params, statistics: Any) -> Params:
        return self.model.m_step(params, statistics)

    def penalty(self, params: Params) -> float:
        return self.model.penalty(params)

    def chart(self, params: Params, total_weight: float) -> "_NaturalChart | None":
        return (
            _NaturalChart(self.model, params, total_weight)
            if hasattr(self.model, "natural")
            else None
        )


class _NaturalChart(StatisticsChart[Any]):
    """The fields that a model's `natural` names, as a vector."""

    def __init__(self, model: Any, params: Any, total_weight: float) -> None:
        self.model, self.total_weight = model, total_weight
        self.like = {
            name: np.array(each, float) for name, each in vars(model.natural(params)).items()
        }

    def flatten(self, statistics: Any) -> Array:
        shapes = {
            name: np.shape(each) for name, each in vars(statistics).items() if name != "objective"
        }
        if shapes != {name: each.shape for name, each in self.like.items()}:
            raise TypeError(f"natural must give fields like those of e_step, which are {shapes}.")
        return self._vector(statistics) / self.total_weight

    def natural(self, params: Any) -> Array:
        return self._vector(self.model.natural(params))

    def params_at(self, position: Array, near: Any) -> Any:
        sums = unflattened(self.like, position * self.total_weight)
        return self.model.m_step(near, Statistics(objective=0.0, **sums))

    def _vector(self, fields: Any) -> Array:
        return np.concatenate([getattr(fields, name) for name in self.like], axis=None)


def fit(
    model: Model[Params],
    X: Any,
    sample_weight: ArrayLike | None = None,
    *,
    start: Params | None = None,
    n_init: int = 1,
    max_iter: int = 2000,
    tol: float | str = "auto",
    accelerate: str | bool = "auto",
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
        An object with `initialize`, `e_step`, `m_step` and `penalty`.
    X : array, or data that is read a chunk at a time
        Rows along the first axis, of any shape and dtype. The model sees them as a `Table`. If
        they are read in chunks, `initialize` is given a weighted sample.
    sample_weight : array of shape (n_rows,), optional
        A row of weight w counts as w copies of the row.
    start : object, optional
        Parameters to start from, once, in place of `model.initialize`.
    n_init : int, default=1
        The number of starts. The one with the highest bound is returned.
    max_iter : int, default=2000
        The most iterations, not counting those of `temperatures`.
    tol : float or "auto", default="auto"
        "auto" goes on until next to nothing is left to gain. A number stops the fit when the
        bound, per unit of weight, changes by less than that.
    accelerate : "auto" or bool, default="auto"
        Extrapolate the steps: by a quasi-Newton method if the model has `natural`, and otherwise
        by SQUAREM. "auto" does so if `tol` is "auto".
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
        The seed of the generator that `initialize` is given.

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
    _check_arguments(model, n_init, max_iter, tol, accelerate, temperatures)
    data: Dataset
    if (source := open_source(X, sample_weight, is_table=False)) is None:
        table = Table(X, sample_weight)
        data, head = InMemory.of(table.X, table.weights, FLOAT64), table.X
    else:
        data, head = Chunked.of(source, source.reader(is_table=False)), np.asarray(source.head)
    loop = Loop(
        max_iter,
        tol,
        accelerate=accelerate,
        progress_interval=int(verbose),
        callback=callback,
        temperatures=temperatures,
        fall_tol=usual_fall_tol(head.dtype) if fall_tol is None else fall_tol,
    )
    starts = [Adapted.start] * int(n_init) if start is None else [given(start)]
    plan = driver.Plan(lambda data: Adapted(model), starts, loop, may_merge=False)
    return driver.fit(plan, data, check_random_state(random_state)).result


def _check_arguments(
    model: Any, n_init: int, max_iter: int, tol: Any, accelerate: Any, temperatures: Sequence[float]
) -> None:
    for name in ("initialize", "e_step", "m_step", "penalty"):
        is_stub = name != "penalty" and getattr(type(model), name, None) is getattr(Model, name)
        if is_stub or not callable(getattr(model, name, None)):
            raise TypeError(f"{type(model).__name__} is not a Model: it has no {name} method.")
    check_scalar(n_init, "n_init", Integral, min_val=1)
    check_scalar(max_iter, "max_iter", Integral, min_val=0)
    if not (isinstance(tol, str) and tol == "auto"):
        check_scalar(tol, "tol", Real, min_val=0)
    if accelerate not in ("auto", True, False):
        raise ValueError(f'accelerate must be "auto", True or False, not {accelerate!r}.')
    if not all(0 < temperature < math.inf for temperature in temperatures):
        raise ValueError("temperatures must be positive and finite.")
    if len(temperatures):
        try:
            inspect.signature(model.e_step).bind(None, None, temperature=1)
        except TypeError:
            raise TypeError("To anneal, e_step must take the keyword `temperature`.") from None
