"""The one softmax."""

import math

import numpy as np

from fastem._kernels.micro.shortlists import count_listed, listed_at
from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.elementary import exp2, log, vanishing_power
from fastem._kernels.runtime.simd import any_lane, fill, load, maximum, store, where
from fastem._typing import Array, Vector

_LOG2_E = 1 / math.log(2)


@micro_kernel
def exponentiate(
    scores: Array, cutoffs: Array, live: Array, listed: Array | None
) -> tuple[int, Vector, Vector]:
    """Turn one strip's scores (K, lanes) into odds against the best component, in place.

    The odds are exp(score − the row's best), or 0 if that exponent is not above `cutoffs[k]`, which
    must lie from `exp_limit` to below 0. Components with odds in some row are listed in `live`;
    the scores of the others are lost. Only those that are `listed` take part.

    Returns how many are live, each row's best score, and its mass: the total of its odds.
    """
    best, n_listed = fill(scores, -np.inf), count_listed(listed, len(cutoffs))
    for index in range(n_listed):
        best = maximum(load(scores, listed_at(listed, index)), best)
    # Cutting off and exponentiating are two loops. A step of one loop would be so long that the
    # processor could not begin the next while it waited for the polynomial.
    n_live = 0
    for index in range(n_listed):
        k = np.uintp(listed_at(listed, index))
        exponent = load(scores, k) - best
        is_kept = exponent > cutoffs[k]
        store(scores, k, where(is_kept, exponent * _LOG2_E, vanishing_power(scores)))
        live[np.uintp(n_live)] = k
        n_live += any_lane(is_kept)
    mass = fill(scores, 0)
    if n_live == 1:  # it is every row's best
        mass = where(best > -np.inf, fill(scores, 1), 0)
        store(scores, live[0], mass)
        return n_live, best, mass
    for index in range(n_live):
        odds = exp2(load(scores, live[index]))
        store(scores, live[index], odds)
        mass += odds
    return n_live, best, mass


@inlined
def normaliser(mass: Vector) -> Vector:
    return where(mass > 0, 1 / mass, 0)


@inlined
def log_sum_exp(best: Vector, mass: Vector) -> Vector:
    return best + log(maximum(mass, 1))


@micro_kernel
def softmax(
    scores: Array, cutoffs: Array, live: Array, listed: Array | None
) -> tuple[int, Vector, Vector]:
    """`exponentiate`, and return the factor from odds to responsibilities, and the log-sum-exp.

    A row with no finite score gets the factor 0 and the log-sum-exp −∞.
    """
    n_live, best, mass = exponentiate(scores, cutoffs, live, listed)
    if n_live == 1:
        return n_live, mass, best
    return n_live, normaliser(mass), log_sum_exp(best, mass)


@micro_kernel
def normalise(odds: Array, n_components: int, live: Array, scale: Vector) -> None:
    """Finish what `softmax` began: every component's responsibilities, with zeros for the dead."""
    n_left = len(live)
    for k in range(n_components - 1, -1, -1):
        is_live = n_left > 0 and live[n_left - 1] == k
        store(odds, k, load(odds, k) * scale if is_live else fill(odds, 0))
        n_left -= is_live
