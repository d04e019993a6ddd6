"""Mean field for independent sources, at O(q² + qK) a row and sweep.

The labels are independent under q, each coupled to its source, but the sources are not. If they
were, the bound would lose about ½ log(Π Jᵢᵢ / det J) however small the noise, and EM would turn the
mixing matrix's columns towards right angles. So q borrows the correlations of the Gaussian
posterior χ = (J + diag τ)⁻¹ = TᵀT, where τ is each source's mean precision:

    s = s̄ + Σⱼ δⱼ(kⱼ) χ[j] / χ[j, j] + Σⱼ εⱼ T[j] / T[j, j],    εⱼ ~ N(0, Pⱼ(kⱼ))

Source j sees the others through a reading tⱼ of precision cⱼ = 1 / χ[j, j] − τⱼ. The bound holds
for any readings. It is exact if J is diagonal or the sources Gaussian, and as the noise vanishes.

J = AᵀΨ⁻¹A and h = AᵀΨ⁻¹(x − mean) may differ from lane to lane.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, micro_kernel
from fastem._kernels.elementary import log
from fastem._kernels.lanewise import at, either, factor, invert, solve
from fastem._kernels.processor import strip_rows
from fastem._kernels.simd import any_lane, fill, fma, load, maximum, store, total, where
from fastem._kernels.softmax import normalise, softmax
from fastem._kernels.threads import Schedule
from fastem._typing import Array, Vector

_MOST_SWEEPS = 30
_SETTLED = 1e-6  # the squared change in a source's pull, c t, over its mean precision


class SourceMixtures(NamedTuple):
    log_weights: Array  # (q, K)
    means: Array  # (q, K)
    variances: Array  # (q, K)
    mean: Array  # (q,): of each whole source
    variance: Array  # (q,)
    precision: Array  # (q,): τ
    cutoffs: Array  # (K,)


class Field(NamedTuple):
    """Scratch: three matrices, `vectors` (10, q, lanes) and `tables` (5, q × K, lanes)."""

    rough: Array  # the factor of J + diag(1 / variance)
    root: Array  # T
    spread: Array  # χ
    vectors: Array
    tables: Array
    live: Array

    @classmethod
    def room(cls, schedule: Schedule, n_sources: int, n_states: int) -> "Field":
        def vectors(*shape: int) -> Array:
            return schedule.scratch((*shape, strip_rows(np.float64)), np.float64)

        matrices = (vectors(at(n_sources, 0)) for _ in range(3))
        tables = vectors(10, n_sources), vectors(5, n_sources * n_states)
        return cls._make((*matrices, *tables, schedule.scratch((n_states,), np.uintp)))


# Rows of `vectors`. The last four are variances of δ and ε, over χ[j, j]² and T[j, j]².
_PRECISION, _BASE, _READING, _SITE, _STIFFNESS, _NUDGE = range(6)
_JUMP, _WOBBLE, _ALL_JUMPS, _ALL_WOBBLES = range(6, 10)
_WHITENED, _BORROWED = _BASE, _SITE  # rows that are free once the sweeps have ended
# Rows of `tables`.
_CONSTANT, _SHARPNESS, _WITHIN, _BONUS, SHARES = range(5)


@micro_kernel
def prepare(curvature: Array, sources: SourceMixtures, field: Field) -> None:
    """Find all that depends on J alone."""
    (n_sources, n_states), tables = sources.means.shape, field.tables
    for entry in range(at(n_sources, 0)):
        store(field.rough, entry, load(curvature, entry))
        store(field.root, entry, load(curvature, entry))
    for i in range(n_sources):
        store(field.rough, at(i, i), load(curvature, at(i, i)) + 1 / sources.variance[i])
        store(field.root, at(i, i), load(curvature, at(i, i)) + sources.precision[i])
        store(field.vectors[_ALL_JUMPS], i, fill(curvature, 0))
        store(field.vectors[_ALL_WOBBLES], i, fill(curvature, 0))
    factor(field.rough, n_sources)
    factor(field.root, n_sources)
    invert(field.root, n_sources, field.spread)
    for i in range(n_sources):
        tau, pivot = sources.precision[i], load(field.root, at(i, i))
        precision = maximum(1 / load(field.spread, at(i, i)) - tau, 1e-15 * tau)
        wobble_precision = maximum(1 / (pivot * pivot) - tau, precision)
        store(field.vectors[_PRECISION], i, precision)
        for k in range(n_states):
            variance, entry = sources.variances[i, k], i * n_states + k
            widening = fma(precision, variance, 1)
            narrowing = 1 / fma(wobble_precision, variance, 1)
            store(tables[_CONSTANT], entry, sources.log_weights[i, k] - 0.5 * log(widening))
            store(tables[_SHARPNESS], entry, precision / widening)
            store(tables[_WITHIN], entry, narrowing * variance)
            store(tables[_BONUS], entry, 0.5 * log(widening * narrowing))


@inlined
def _shift(field: Field, sources: SourceMixtures, i: int, k: int) -> Vector:
    """The mean of source i in state k, less the state's own."""
    sharpness = load(field.tables[_SHARPNESS], i * sources.means.shape[1] + k)
    surprise = load(field.vectors[_READING], i) - sources.means[i, k]
    return surprise * sharpness * sources.variances[i, k]


@micro_kernel
def _take_reading(field: Field, sources: SourceMixtures, i: int, means: Array) -> Vector:
    """Update source i's shares and mean, and return the log evidence for its reading."""
    n_states = sources.means.shape[1]
    reading, shares = load(field.vectors[_READING], i), field.tables[SHARES, i * n_states :]
    for k in range(n_states):
        surprise, entry = reading - sources.means[i, k], i * n_states + k
        cost = surprise * surprise * load(field.tables[_SHARPNESS], entry)
        store(shares, k, fma(cost, -0.5, load(field.tables[_CONSTANT], entry)))
    n_live, scale, evidence = softmax(shares, sources.cutoffs, field.live)
    normalise(shares, n_states, field.live[:n_live], scale)
    mean = fill(means, 0)
    for k in range(n_states):
        mean = fma(load(shares, k), _shift(field, sources, i, k) + sources.means[i, k], mean)
    store(means, i, mean)
    return evidence


@micro_kernel
def _settle(pull: Array, sources: SourceMixtures, field: Field, means: Array) -> Vector:
    """Sweep until each reading agrees with the other sources. Return their total log evidence.

    The sweeps start from the posterior mean for Gaussian sources, so a row needs no memory.
    """
    n_sources, vectors = len(sources.mean), field.vectors
    readings, sites = vectors[_READING], vectors[_SITE]
    for i in range(n_sources):
        store(means, i, load(pull, i) + sources.mean[i] / sources.variance[i])
        store(readings, i, fill(pull, np.inf))
    solve(field.rough, n_sources, means)
    for i in range(n_sources):
        guess = load(means, i)
        store(
            sites, i, guess * sources.precision[i] - (guess - sources.mean[i]) / sources.variance[i]
        )
        base = fill(pull, 0)
        for j in range(n_sources):
            base = fma(either(field.spread, i, j), load(pull, j), base)
        store(vectors[_BASE], i, base)
    unrest = evidence = fill(pull, 1)
    for _ in range(_MOST_SWEEPS):
        is_moving, unrest, evidence = unrest > _SETTLED, fill(pull, 0), fill(pull, 0)
        for i in range(n_sources):
            store(sites, i, fill(pull, 0))
            others = load(vectors[_BASE], i)
            for j in range(n_sources):
                others = fma(either(field.spread, i, j), load(sites, j), others)
            precision, own = load(vectors[_PRECISION], i), 1 / load(field.spread, at(i, i))
            reading = where(is_moving, others * own / precision, load(readings, i))
            change = (reading - load(readings, i)) * precision
            unrest = maximum(change * change / sources.precision[i], unrest)
            store(readings, i, reading)
            evidence += _take_reading(field, sources, i, means)
            store(sites, i, load(means, i) * own - reading * precision)
        if not any_lane(unrest > _SETTLED):
            break
    return evidence


@micro_kernel
def _find_nudges(pull: Array, field: Field, n_sources: int, means: Array) -> None:
    """From the sweeps' means to χ (h + sites), where they would end.

    The sweeps leave each source a little out of step, which tiny noise would magnify. χ is applied
    as Tᵀ T, whose rounding errors are small in the directions that the row pins down.
    """
    whitened = field.vectors[_WHITENED]
    for i in range(n_sources):
        found = fill(pull, 0)
        for j in range(i + 1):
            force = load(pull, j) + load(field.vectors[_SITE], j)
            found = fma(load(field.root, at(i, j)), force, found)
        store(whitened, i, found)
    for j in range(n_sources):
        found = fill(pull, 0)
        for i in range(j, n_sources):
            found = fma(load(field.root, at(i, j)), load(whitened, i), found)
        store(field.vectors[_NUDGE], j, found - load(means, j))


@inlined
def _borrowed_variance(field: Field, n_sources: int, i: int) -> Vector:
    """What the other sources' δ and ε add to the variance of source i."""
    found = fill(field.root, 0)
    for j in range(n_sources):
        if j != i:
            link = either(field.spread, i, j)
            found = fma(link * link, load(field.vectors[_JUMP], j), found)
        if j > i:
            link = load(field.root, at(j, i))
            found = fma(link * link, load(field.vectors[_WOBBLE], j), found)
    return found


@micro_kernel
def infer(pull: Array, sources: SourceMixtures, field: Field, means: Array) -> Vector:
    """Write s̄ for h = `pull`, and return the bound, less log p(x | s̄)."""
    (n_sources, n_states), vectors, tables = sources.means.shape, field.vectors, field.tables
    bound = _settle(pull, sources, field, means)
    _find_nudges(pull, field, n_sources, means)
    for i in range(n_sources):
        nudge = load(vectors[_NUDGE], i)
        jump = wobble = stiffness = fill(pull, 0)
        for k in range(n_states):
            entry = i * n_states + k
            share = load(tables[SHARES], entry)
            shift = _shift(field, sources, i, k)
            step = shift + sources.means[i, k] - load(means, i)
            bound -= share * nudge * fma(nudge, 0.5, shift) * (1 / sources.variances[i, k])
            jump = fma(share * step, step, jump)
            wobble = fma(share, load(tables[_WITHIN], entry), wobble)
            stiffness = fma(share, 1 / sources.variances[i, k], stiffness)
            bound = fma(share, load(tables[_BONUS], entry), bound)
        gap = load(vectors[_READING], i) - load(means, i)
        bound = fma(gap * gap, 0.5 * load(vectors[_PRECISION], i), bound)
        spread, root = load(field.spread, at(i, i)), load(field.root, at(i, i))
        store(vectors[_JUMP], i, jump / (spread * spread))
        store(vectors[_WOBBLE], i, wobble / (root * root))
        store(vectors[_STIFFNESS], i, stiffness)
        store(means, i, load(means, i) + nudge)
    for i in range(n_sources):
        borrowed = _borrowed_variance(field, n_sources, i)
        bound = fma(sources.precision[i] - load(vectors[_STIFFNESS], i), 0.5 * borrowed, bound)
        store(vectors[_BORROWED], i, borrowed)  # for `tally`
    return bound


@micro_kernel
def tally(weight: Vector, sources: SourceMixtures, field: Field, sums: Array) -> None:
    """After `infer`, add each state's count and moments about its mean to sums (q × K, 3)."""
    (n_sources, n_states), vectors = sources.means.shape, field.vectors
    for i in range(n_sources):
        for k in range(n_states):
            entry = i * n_states + k
            shift = _shift(field, sources, i, k) + load(vectors[_NUDGE], i)
            share = load(field.tables[SHARES], entry) * weight
            variance = load(field.tables[_WITHIN], entry) + load(vectors[_BORROWED], i)
            sums[entry, 0] += total(share)
            sums[entry, 1] += total(share * shift)
            sums[entry, 2] += total(share * fma(shift, shift, variance))
        for part, whole in ((_JUMP, _ALL_JUMPS), (_WOBBLE, _ALL_WOBBLES)):
            store(vectors[whole], i, fma(weight, load(vectors[part], i), load(vectors[whole], i)))


@micro_kernel
def add_covariance(field: Field, n_sources: int, products: Array) -> None:
    """Add Σ w Cov(s) over the rows tallied since `prepare`. At O(q³), it is done only once."""
    jumps, wobbles = field.vectors[_ALL_JUMPS], field.vectors[_ALL_WOBBLES]
    for i in range(n_sources):
        for j in range(i + 1):
            found = load(products, at(i, j))
            for k in range(n_sources):
                link = either(field.spread, k, i) * either(field.spread, k, j)
                found = fma(link, load(jumps, k), found)
            for k in range(i, n_sources):
                link = load(field.root, at(k, i)) * load(field.root, at(k, j))
                found = fma(link, load(wobbles, k), found)
            store(products, at(i, j), found)
