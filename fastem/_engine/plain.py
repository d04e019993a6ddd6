"""Plain EM, and SQUAREM, which speeds it up knowing nothing of the model."""

import math
from collections.abc import Iterator

import numpy as np

from fastem._engine.charts import ParameterChart
from fastem._engine.evaluation import INVALID, Evaluator, Finished, Point
from fastem._engine.nested import flattened, has_nan, unflattened
from fastem._policy import POLICY

# Beside the bound, a gain this small is rounding.
ROUNDING = 1e-13


def em_step(evaluate: Evaluator, point: Point, tol: float) -> Point:
    """The next point. If the model's steps are inexact, one that lowers the bound is shortened."""
    found, model = evaluate(point.after), evaluate.model
    if found.bound >= point.bound or model.is_exact(point.params):
        return found
    chart = model.chart(point.params, evaluate.blocks.total_weight)
    assert isinstance(chart, ParameterChart)
    start = chart.locate(point.params)
    step = chart.locate(point.after) - start
    for _ in range(POLICY.most_shortenings):
        step = step * POLICY.retry_fraction
        found = evaluate(chart.params_at(start + step, point.params))
        if found.bound > point.bound:
            return found
    # No length of step gains anything. That is an optimum, unless even the shortest loses much.
    is_level = point.bound - found.bound < POLICY.convergence_margin * tol
    raise Finished("converged" if is_level else "stalled")


def plain_steps(evaluate: Evaluator, point: Point, tol: float) -> Iterator[Point]:
    gain = math.inf
    while True:
        found = em_step(evaluate, point, tol)
        earlier, gain, point = gain, abs(found.bound - point.bound), found
        yield found._replace(remaining=_remaining(gain, earlier, found.bound))


def _remaining(gain: float, earlier: float, bound: float) -> float:
    """Gains that still grow are those of a plateau's edge, and there is no telling their sum."""
    if gain <= ROUNDING * abs(bound):
        return 0.0
    return POLICY.plain_horizon * gain if gain <= earlier < math.inf else math.inf


def squarem_steps(evaluate: Evaluator, point: Point, tol: float) -> Iterator[Point]:
    """Two steps show a curve, which is followed for some way. An EM step from there is tried.

    So only parameters that the M-step gave are ever kept. This is scheme S3 of Varadhan and Roland
    (2008), "Simple and globally convergent methods for accelerating the convergence of any EM
    algorithm".
    """
    longest, leap_gain, gain = POLICY.squarem_growth, math.inf, math.inf
    while True:
        second = em_step(evaluate, point, tol)
        earlier, gain = max(gain, leap_gain), abs(second.bound - point.bound)
        remaining = _remaining(gain, earlier, second.bound)
        yield second._replace(remaining=max(remaining, leap_gain) if gain else 0)
        length, leap = _leap(evaluate, point, second, longest)
        if leap is None and length > 1:
            longest = max(2, length / POLICY.squarem_growth)
        elif length == longest:
            longest *= POLICY.squarem_growth
        point = leap or em_step(evaluate, second, tol)
        leap_gain = abs(point.bound - second.bound)
        yield point


def _leap(
    evaluate: Evaluator, first: Point, second: Point, longest: float
) -> tuple[float, Point | None]:
    """The length of the leap, in which 1 is no further than EM went; and where it ended."""
    path = [flattened(params) for params in (first.params, first.after, second.after)]
    if len(set(map(len, path))) > 1:
        return 1, None
    with np.errstate(all="ignore"):
        is_free = np.isfinite(path).all(axis=0)
        start, middle, end = np.where(is_free, path, 0)
        slope, bend = middle - start, end - 2 * middle + start
        length = min(float(np.linalg.norm(slope) / np.linalg.norm(bend)), longest)
        if not length > 1:
            return 1, None
        vector = start + 2 * length * slope + length**2 * bend
        # Any number that has kept its sign might be a weight or a variance.
        has_crossed = (start * end > 0) & (vector * end <= 0)
    vector = np.where(is_free, np.where(has_crossed, end / length, vector), path[2])
    try:
        params = unflattened(second.after, vector)
    except (AttributeError, TypeError, *INVALID):  # some types cannot be built from their parts
        return 1, None
    far = evaluate.attempt(lambda: params, -math.inf)
    leap = far and evaluate.attempt(lambda: far.after, second.bound)
    return length, None if leap is None or has_nan(leap.after) else leap
