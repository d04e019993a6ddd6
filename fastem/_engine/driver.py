"""The course of every fit: precision, starts, sorting, the loop, callbacks and Ctrl-C."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np
from sklearn.base import BaseEstimator

from fastem._data.dataset import Dataset
from fastem._data.thinning import without_repeats
from fastem._engine.ladder import Ladder
from fastem._engine.loop import Loop
from fastem._engine.nested import has_nan
from fastem._engine.protocol import Fittable, Initial, Outcome, Result, Start, Step, StopReason
from fastem._errors import NaNError, NeedsFloat64
from fastem._kernels.runtime.threads import fitting
from fastem._typing import FLOAT32, FLOAT64, DType, Params, T

# A smaller gain for each row is lost in float32's rounding, so stopping would be left to luck.
_LEAST_FLOAT32_TOL = 1e-6


@dataclass(frozen=True)
class Fit(Generic[Params]):
    """One run of EM, finished or not, with all that an estimator needs to describe it."""

    model: Any
    data: Dataset
    result: Result[Params]
    dtype: DType = FLOAT64  # the precision in which to report the parameters
    statistics: Any = None  # those from which the last M-step found the parameters
    score: float = -math.inf  # this and the next are from `Fittable.conclude`
    conclusion: Any = None
    is_final: bool = True  # if not, describing it must not read a source again


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. `result` ends at the last whole iteration, and `finished` are earlier starts.

    If an estimator was being fitted, it is left as it was, and `estimator` is a copy of it that has
    the best parameters so far.
    """

    def __init__(
        self,
        result: Result[Any],
        finished: Sequence[Result[Any]] = (),
        estimator: BaseEstimator | None = None,
    ) -> None:
        super().__init__(f"EM was interrupted after {len(result.bounds)} whole iterations.")
        self.result, self.finished, self.estimator = result, list(finished), estimator

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result, self.finished, self.estimator)


@dataclass(frozen=True)
class Plan(Generic[Params]):
    """A fit whose arguments have been checked."""

    build_model: Callable[[Dataset], Fittable[Params]]  # floors and priors follow the data
    starts: Sequence[Start]  # EM runs from each, and the best run is kept
    loop: Loop
    bound: float = -math.inf  # for a warm start, that of the last iteration before it
    present: Callable[[Fit[Params]], Any] = lambda fit: None  # makes a fitted estimator
    callback: Callable[[Any], Any] | None = None  # gets one after each iteration; True stops
    may_merge: bool = True  # repeated rows into weights, which a user's model might not expect
    # Given a converged fit, the rows, the loop and randomness: better parameters to go on from.
    revise: Callable[..., Params | None] | None = None


def fit(plan: Plan[Params], data: Dataset, rng: np.random.RandomState) -> Fit[Params]:
    """The best run from the plan's starts."""

    def attempt(data: Dataset) -> Fit[Params]:
        needs_more = data.dtype == FLOAT32 and _is_too_fine(plan.loop, data)
        best = _best_run(plan, data.widened() if needs_more else data, rng)
        return replace(best, dtype=data.dtype)

    return in_enough_precision(attempt, data, rng)


def _is_too_fine(loop: Loop, data: Dataset) -> bool:
    """Whether the last steps of the fit would be lost in float32's rounding."""
    if not loop.is_auto:
        return 0 < float(loop.tol) < _LEAST_FLOAT32_TOL
    return not loop.is_accelerated or data.statistics.are_remote()


def in_enough_precision(
    attempt: Callable[[Dataset], T], data: Dataset, rng: np.random.RandomState | None
) -> T:
    """Try in the rows' own precision. If the model outgrows float32, do it all again in float64."""
    with fitting():
        data = data.in_safe_precision()
        if data.dtype == FLOAT32:
            state = rng and rng.get_state(legacy=False)
            try:
                return attempt(data)
            except NeedsFloat64:
                # The second attempt waits until the handler has ended, because the traceback holds
                # the packed float32 rows.
                if rng and state:
                    rng.set_state(state)
        return attempt(data.widened())


def run(model: Fittable[Params], data: Dataset, initial: Initial, loop: Loop) -> Result[Params]:
    """One run, such as a start makes on the way to its own result."""
    return finish(model, data, initial, loop).result


def finish(model: Fittable[Params], data: Dataset, initial: Initial, loop: Loop) -> Outcome:
    """The same, with the means to conclude it."""
    return _run(model, data, data, initial, loop)


def _run(
    model: Fittable[Params],
    data: Dataset,
    rows: Dataset,
    initial: Initial,
    loop: Loop,
    bound: float = -math.inf,
    progress: "_Progress[Params] | None" = None,
) -> Outcome:
    """`rows` are the data, perhaps with repeats merged."""
    params, sorted_data, is_begun = initial
    params = params if is_begun else model.begin(params)
    # Weights that are not counts get the strictness of as many rows as they could stand for.
    n_copies = data.total_weight / min(1, data.totals.lightest)
    if len(loop.temperatures) == 0 and loop.max_iter > 0 and bound == -math.inf:
        stop = loop.stop(model, params, n_copies)
        if found := model.run_compiled(rows, params, loop, stop):
            return _shown(found, model, rows, loop, progress)
    ladder = Ladder.of(model, rows, params) if loop.is_accelerated and loop.max_iter > 2 else None
    if rows is data and sorted_data is not None:
        rows = sorted_data
    blocks = model.arrange(rows, params, ladder is not None and ladder.spares_passes)
    watched = replace(loop, callback=progress) if progress else loop
    result = watched.run(model, blocks, params, bound, n_copies, ladder)
    if progress and has_nan(result.params):
        raise NaNError(f"m_step gave NaN in iteration {len(result.bounds)}, the last.")
    conclude = functools.partial(model.conclude, blocks, result)
    return Outcome(result, progress and progress.statistics, conclude)


def _shown(
    found: Outcome,
    model: Fittable[Params],
    rows: Dataset,
    loop: Loop,
    progress: "_Progress[Params] | None",
) -> Outcome:
    """A compiled run, once any callback and bar have seen it. A callback may cut it short."""
    if not (loop.callback or loop.progress_interval or (progress and progress.plan.callback)):
        return progress.adopt(found) if progress else found
    assert found.replay is not None
    watched = replace(loop, callback=progress) if progress else loop
    if (last := watched.watch(found.replay())) is None:
        return found
    result = Result(last.after, found.result.bounds[: last.iteration], "callback")
    conclude = functools.partial(model.conclude, model.arrange(rows, last.after), result)
    return Outcome(result, last.statistics, conclude)


class _Progress(Generic[Params]):
    """Follows one run, so that its last whole iteration can be shown or kept at any time."""

    def __init__(self, plan: Plan[Params], model: Any, data: Dataset, params: Params) -> None:
        self.plan, self.model, self.data = plan, model, data
        self.params, self.statistics = params, None
        self.bounds: list[float] = []

    def __call__(self, step: Step[Params]) -> bool:
        self.params, self.statistics = step.after, step.statistics
        self.bounds.append(step.bound)
        plan = self.plan
        if plan.loop.callback and plan.loop.callback(step):
            return True
        return bool(plan.callback and plan.callback(plan.present(self.so_far("callback"))))

    def adopt(self, outcome: Outcome) -> Outcome:
        """For a run whose steps it did not see."""
        self.params, self.statistics = outcome.result.params, outcome.statistics
        self.bounds += outcome.result.bounds
        return outcome

    def so_far(self, stop_reason: StopReason) -> Fit[Params]:
        """It reports float64 parameters, so that a fit that resumes from them loses nothing."""
        result = Result(self.params, self.bounds.copy(), stop_reason)
        return Fit(
            self.model, self.data, result, FLOAT64, self.statistics, result.bound, is_final=False
        )


def _best_run(plan: Plan[Params], data: Dataset, rng: np.random.RandomState) -> Fit[Params]:
    loop = plan.loop
    rows = without_repeats(data) if loop.is_accelerated and plan.may_merge else data
    model = plan.build_model(rows)
    finished: list[Result[Params]] = []
    best = progress = None
    try:
        for start in plan.starts:
            initial = start(model, data, rng)
            progress = _Progress(plan, model, data, initial.params)
            result, statistics, conclude, _ = _run(
                model, data, rows, initial, loop, plan.bound, progress
            )
            while plan.revise and result.converged and len(result.bounds) < loop.max_iter:
                if (params := plan.revise(progress.so_far("converged"), rows, loop, rng)) is None:
                    break
                rest = replace(loop, max_iter=loop.max_iter - len(result.bounds))
                result, statistics, conclude, _ = _run(
                    model, data, rows, Initial(params), rest, progress=progress
                )
                result = replace(result, bounds=progress.bounds.copy())
            # A run that was stopped while hot has a bound that cannot be compared with the others.
            has_cooled = len(result.bounds) >= len(loop.temperatures) + min(1, loop.max_iter)
            if has_cooled or best is None:
                best = _better(best, Fit(model, data, result, FLOAT64, statistics, *conclude()))
                finished.append(result)
            del conclude, initial  # so that only one packed copy of the rows exists at a time
            if result.stop_reason == "callback":
                return replace(best, result=replace(best.result, stop_reason="callback"))
    except KeyboardInterrupt as interrupt:
        if progress is None:
            raise
        latest = progress.so_far("interrupted")
        kept = plan.present(replace(_better(best, latest), is_final=False))
        raise Interrupted(latest.result, finished, kept) from interrupt
    assert best is not None
    return best


def _better(earlier: Fit[Params] | None, later: Fit[Params]) -> Fit[Params]:
    return later if earlier is None or later.score > earlier.score else earlier
