"""The one loop of EM: how it steps, when it stops, and what a falling bound means."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from fastem._data.dataset import Dataset
from fastem._engine.charts import StatisticsChart
from fastem._engine.evaluation import Evaluator, Finished, Point
from fastem._engine.ladder import Ladder
from fastem._engine.plain import plain_steps, squarem_steps
from fastem._engine.protocol import Blocks, Fittable, Result, Step, Stop
from fastem._engine.quasi_newton import Located, Surface, no_curvature, quasi_newton_steps
from fastem._errors import warn
from fastem._kernels.runtime.threads import fitting
from fastem._policy import POLICY
from fastem._typing import DType, Params


class FallingBoundWarning(RuntimeWarning):
    """An iteration lowered the bound, which a right E-step and M-step never do."""


def usual_fall_tol(dtype: DType) -> float:
    """The most that rounding could lower the bound of rows in this dtype, as `Loop.fall_tol`."""
    return 1e-5 if dtype == np.float32 else 1e-9


@dataclass(frozen=True)
class Loop:
    """When to stop iterating, and what to do meanwhile."""

    max_iter: int
    # Stop when the bound, per unit of weight, changes by less than this; or if it is "auto", when
    # next to nothing seems to remain.
    tol: float | str = 0.0
    _: KW_ONLY
    accelerate: bool | str = "auto"  # which is when `tol` is
    slack: float = 1.0  # how many times more than usual may remain
    has_converged: Callable[[Step[Any]], bool] | None = None  # a rule in place of `tol`
    # A run is ended once it could not reach this bound at its present pace, even in `patience`
    # more steps, or in all that are left.
    goal: float = -math.inf
    patience: float = math.inf
    progress_interval: int = 0  # iterations between updates of the progress bar; 0 for no bar
    callback: Callable[[Step[Any]], Any] | None = None  # returns True to stop
    temperatures: Sequence[float] = ()  # an iteration at each, before `max_iter` at 1
    # A fall of more than this, relative to 1 + the bound's size, gets a warning. That is for steps
    # that users wrote. Our own may fall a little by design, since they add a floor to variances.
    fall_tol: float = math.inf

    @property
    def is_auto(self) -> bool:
        return isinstance(self.tol, str)

    @property
    def is_accelerated(self) -> bool:
        return self.is_auto if isinstance(self.accelerate, str) else bool(self.accelerate)

    def run(
        self,
        model: Fittable[Params],
        blocks: Blocks,
        params: Params,
        bound: float = -math.inf,
        n_copies: float | None = None,
        ladder: Ladder | None = None,
    ) -> Result[Params]:
        """Iterate from `params`. An iteration is a step that was kept, on all the rows.

        A warm start gives the `bound` that the last fit ended with. `n_copies` is the number of
        rows that the blocks stand for, if it is not their weight.
        """
        stop = self.stop(model, params, n_copies or blocks.total_weight)
        tol = stop.tol
        evaluate, has_warned = Evaluator(model, blocks), False
        bounds: list[float] = []
        points = self._points(evaluate, params, tol, ladder)
        schedule = itertools.chain(self.temperatures, itertools.repeat(1.0, int(self.max_iter)))
        with fitting(), self._progress_bar() as bar:
            for iteration, temperature in enumerate(schedule, 1):
                last = evaluate.last
                try:
                    point = next(points)
                except Finished as ending:
                    return Result(last.before if last else params, bounds, ending.stop_reason)
                if last is None and bound > -math.inf:
                    point, bound = self._resumed(evaluate, point, bound, tol)
                if temperature != (last.temperature if last else 1):
                    bound = -math.inf  # bounds at two temperatures cannot be compared
                gain = point.bound - bound
                if gain < -self.fall_tol * (1 + abs(bound)) and not has_warned:
                    has_warned = True
                    _warn_of_fall(-gain, iteration - 1)
                _, statistics, bound, params, remaining = point
                step = Step(point.params, statistics, params, bound, gain, iteration, temperature)
                evaluate.last = step
                bounds.append(bound)
                if self._show(step, bar):
                    return Result(params, bounds, "callback")
                if iteration > len(self.temperatures) and (
                    self.has_converged(step)
                    if self.has_converged
                    else stop.is_met(iteration - len(self.temperatures), bound, gain, remaining)
                ):
                    return Result(params, bounds, "converged")
        return Result(params, bounds, "max_iter")

    def watch(self, steps: Iterator[Step[Any]]) -> Step[Any] | None:
        """Show steps that have been taken. If the callback stops at one, return that."""
        with self._progress_bar() as bar:
            return next((step for step in steps if self._show(step, bar)), None)

    def _show(self, step: Step[Any], bar: Any) -> bool:
        if bar is not None:
            bar.set_postfix(bound=f"{step.bound:.6g}", refresh=False)
            bar.update()
        return bool(self.callback and self.callback(step))

    def stop(self, model: Fittable[Params], params: Params, n_copies: float) -> Stop:
        tol = float(self._tolerance(model, params, n_copies))
        return Stop(int(self.max_iter), tol, self.is_auto, float(self.goal), float(self.patience))

    def _resumed(
        self, evaluate: Evaluator, first: Point, bound: float, tol: float
    ) -> tuple[Point, float]:
        """A warm start's first point, and the last fit's `bound` if it may be compared with that.

        That fit may have had other rows, or another model. So if the two are close, the M-step must
        confirm that little is left.
        """
        gain = abs(first.bound - bound)
        if not self.is_auto:
            return first, bound if gain >= tol or _sure_gain(evaluate, first) < tol else -math.inf
        if self.max_iter > 2:  # there is room to find out more surely
            return first, -math.inf
        remaining = POLICY.plain_horizon * max(gain, 2 * _sure_gain(evaluate, first))
        return first._replace(remaining=remaining), bound

    def _tolerance(self, model: Fittable[Params], params: Params, n_copies: float) -> float:
        """A gain, per unit of weight, that is not worth having."""
        if not self.is_auto:
            return float(self.tol)
        nats = max(
            POLICY.negligible_nats, POLICY.nats_per_parameter * model.count_parameters(params)
        )
        negligible = max(nats / n_copies, POLICY.nats_per_row) * model.nat(params)
        return self.slack * negligible / POLICY.convergence_margin

    def _points(
        self, evaluate: Evaluator, params: Any, tol: float, ladder: Ladder | None
    ) -> Iterator[Point]:
        """The points that the fit visits. The first at each temperature follows a plain step."""
        for temperature in (*self.temperatures, 1):
            point = evaluate(params, temperature)
            params = point.after
            yield point
        model = evaluate.model
        if not self.is_accelerated:
            yield from plain_steps(evaluate, point, tol)
        elif (chart := model.chart(params, evaluate.blocks.total_weight)) is None:
            if ladder:
                point = yield from ladder.chartless_steps(evaluate, point, tol)
            yield from squarem_steps(evaluate, point, tol)
        else:
            steps = _charted_steps(Surface(evaluate, chart), point, tol, ladder)
            yield from (each.point for each in steps)

    def _progress_bar(self) -> contextlib.AbstractContextManager[Any]:
        if not self.progress_interval:  # even a disabled bar starts a thread
            return contextlib.nullcontext()
        total = None if self.is_auto else len(self.temperatures) + self.max_iter
        return tqdm(total=total, desc="EM", miniters=self.progress_interval)


def _charted_steps(
    whole: Surface, point: Point, tol: float, ladder: Ladder | None
) -> Iterator[Located]:
    # A start need not be the M-step of any statistics, so it has no position.
    first = whole.locate(point, np.empty(0))
    curvature = no_curvature(len(first.target))
    if ladder is None:
        here = whole.em_step(first, tol)
    else:
        here = yield from ladder.steps(whole, first, curvature, tol)
        blocks = whole.evaluate.blocks
        assert isinstance(blocks, Dataset)
        whole.evaluate.blocks = whole.evaluate.model.arrange(blocks, here.point.after)
    yield from quasi_newton_steps(whole, here, curvature, tol)


def _sure_gain(evaluate: Evaluator, point: Point) -> float:
    """What the M-step gained, which is about half of the next rise; or infinity if unknown."""
    model, weight = evaluate.model, evaluate.blocks.total_weight
    chart = model.chart(point.params, weight)
    if not isinstance(chart, StatisticsChart):
        return math.inf
    statistics, change = chart.read(point.params, point.statistics, point.after)
    return change @ statistics - (model.penalty(point.after) - model.penalty(point.params)) / weight


def _warn_of_fall(fall: float, iteration: int) -> None:
    warn(
        f"The bound fell by {fall:.3g} after the m_step of iteration {iteration}. Either that step "
        "made it worse, or e_step's objective is not the one that m_step improves.",
        FallingBoundWarning,
    )
