"""Mean field for independent sources, at O(q² + qK) a row and sweep.

The labels are independent under q, each coupled to its source, but the sources are not. If they
were, the bound would lose about ½ log(Π Jᵢᵢ / det J) however small the noise, and EM would turn the
mixing matrix's columns towards right angles. So q borrows the correlations of the Gaussian
posterior χ = (J + diag τ)⁻¹ = TᵀT, where τ is each source's mean precision:

    s = s̄ + Σⱼ δⱼ(kⱼ) χ[j] / χ[j, j] + Σⱼ εⱼ T[j] / T[j, j],    εⱼ ~ N(0, Pⱼ(kⱼ))

Source j sees the row and the other sources as one Gaussian, its cavity, of mean tⱼ and precision
cⱼ = 1 / χ[j, j] − τⱼ. The bound holds for any t. It is exact if J is diagonal or the sources are
Gaussian, and as the noise vanishes. This q is fastem's own; the factorised one is in Attias (1999).

J = AᵀΨ⁻¹A and h = AᵀΨ⁻¹(x − mean) may differ from lane to lane.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.batched_cholesky import at, either, factor, invert, solve
from fastem._kernels.micro.softmax import normalise, softmax
from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.elementary import log
from fastem._kernels.runtime.scratch import Room, vectors
from fastem._kernels.runtime.simd import any_lane, fill, fma, load, maximum, store, total, where
from fastem._typing import Array, Buffer, Vector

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


class Scratch(NamedTuple):
    """Three matrices, `vectors` (10, q, lanes) and `tables` (5, q × K, lanes)."""

    rough: Buffer  # the factor of J + diag(1 / variance)
    root: Buffer  # T
    spread: Buffer  # χ
    vectors: Buffer
    tables: Buffer
    live: Buffer


def rooms(n_sources: int, n_states: int) -> Scratch:
    matrix, tables = vectors(at(n_sources, 0)), vectors(5, n_sources * n_states)
    return Scratch(
        matrix, matrix, matrix, vectors(10, n_sources), tables, Room((n_states,), np.uintp)
    )


# The rows of `vectors`, each with an entry for every source. They share one array because each
# further array makes every call of a micro-kernel dearer.
_CAVITY_PRECISION = 0  # c
_BASE = 1  # χ h, the posterior mean before any site is added
_CAVITY_MEAN = 2  # t
_SITE = 3  # what the source's own mixture adds to h
_PRIOR_PRECISION = 4  # E 1 / variance, over the source's states
_CORRECTION = 5  # from the mean at which the sweeps stopped to χ (h + sites)
_DELTA, _EPSILON = 6, 7  # the variances of δ / χ[j, j] and of ε / T[j, j]
_DELTA_SUM, _EPSILON_SUM = 8, 9  # their weighted sums over the rows since `prepare`
# Two rows are free once the sweeps have ended, and are used again.
_WHITENED = _BASE  # T (h + sites)
_BORROWED = _SITE  # the variance that the other sources' δ and ε add

# The rows of `tables`, each with an entry for every state of every source.
_CONSTANT = 0  # the log weight and normaliser of the state's density of t
_STATE_PRECISION = 1  # the precision of that density
_WITHIN = 2  # P, the variance of ε
_LOG_RATIO = 3  # half the log of P over the variance that t alone would leave
RESPONSIBILITIES = 4


@micro_kernel
def prepare(curvature: Array, sources: SourceMixtures, scratch: Scratch) -> None:
    """Find all that depends on J alone."""
    (n_sources, n_states), tables = sources.means.shape, scratch.tables
    for entry in range(at(n_sources, 0)):
        store(scratch.rough, entry, load(curvature, entry))
        store(scratch.root, entry, load(curvature, entry))
    for i in range(n_sources):
        store(scratch.rough, at(i, i), load(curvature, at(i, i)) + 1 / sources.variance[i])
        store(scratch.root, at(i, i), load(curvature, at(i, i)) + sources.precision[i])
        store(scratch.vectors[_DELTA_SUM], i, fill(curvature, 0))
        store(scratch.vectors[_EPSILON_SUM], i, fill(curvature, 0))
    factor(scratch.rough, n_sources)
    factor(scratch.root, n_sources)
    invert(scratch.root, n_sources, scratch.spread)
    for i in range(n_sources):
        tau, pivot = sources.precision[i], load(scratch.root, at(i, i))
        precision = maximum(1 / load(scratch.spread, at(i, i)) - tau, 1e-15 * tau)
        epsilon_precision = maximum(1 / (pivot * pivot) - tau, precision)
        store(scratch.vectors[_CAVITY_PRECISION], i, precision)
        for k in range(n_states):
            variance, entry = sources.variances[i, k], i * n_states + k
            widening = fma(precision, variance, 1)
            narrowing = 1 / fma(epsilon_precision, variance, 1)
            store(tables[_CONSTANT], entry, sources.log_weights[i, k] - 0.5 * log(widening))
            store(tables[_STATE_PRECISION], entry, precision / widening)
            store(tables[_WITHIN], entry, narrowing * variance)
            store(tables[_LOG_RATIO], entry, 0.5 * log(widening * narrowing))


@inlined
def _shift(scratch: Scratch, sources: SourceMixtures, i: int, k: int) -> Vector:
    """The mean of source i in state k, less the state's own."""
    precision = load(scratch.tables[_STATE_PRECISION], i * sources.means.shape[1] + k)
    error = load(scratch.vectors[_CAVITY_MEAN], i) - sources.means[i, k]
    return error * precision * sources.variances[i, k]


@micro_kernel
def _update_source(scratch: Scratch, sources: SourceMixtures, i: int, means: Array) -> Vector:
    """Update source i's responsibilities and mean, and return its cavity's log evidence."""
    n_states = sources.means.shape[1]
    cavity_mean = load(scratch.vectors[_CAVITY_MEAN], i)
    responsibilities = scratch.tables[RESPONSIBILITIES, i * n_states :]
    for k in range(n_states):
        error, entry = cavity_mean - sources.means[i, k], i * n_states + k
        cost = error * error * load(scratch.tables[_STATE_PRECISION], entry)
        store(responsibilities, k, fma(cost, -0.5, load(scratch.tables[_CONSTANT], entry)))
    n_live, scale, evidence = softmax(responsibilities, sources.cutoffs, scratch.live, None)
    normalise(responsibilities, n_states, scratch.live[:n_live], scale)
    mean = fill(means, 0)
    for k in range(n_states):
        mean = fma(
            load(responsibilities, k), _shift(scratch, sources, i, k) + sources.means[i, k], mean
        )
    store(means, i, mean)
    return evidence


@micro_kernel
def _settle(pull: Array, sources: SourceMixtures, scratch: Scratch, means: Array) -> Vector:
    """Sweep until each cavity agrees with the other sources. Return their total log evidence.

    The sweeps start from the posterior mean for Gaussian sources, so a row needs no memory.
    """
    n_sources, vectors = len(sources.mean), scratch.vectors
    cavity_means, sites = vectors[_CAVITY_MEAN], vectors[_SITE]
    for i in range(n_sources):
        store(means, i, load(pull, i) + sources.mean[i] / sources.variance[i])
        store(cavity_means, i, fill(pull, np.inf))
    solve(scratch.rough, n_sources, means)
    for i in range(n_sources):
        guess = load(means, i)
        store(
            sites, i, guess * sources.precision[i] - (guess - sources.mean[i]) / sources.variance[i]
        )
        base = fill(pull, 0)
        for j in range(n_sources):
            base = fma(either(scratch.spread, i, j), load(pull, j), base)
        store(vectors[_BASE], i, base)
    largest_change = evidence = fill(pull, 1)
    for _ in range(_MOST_SWEEPS):
        is_moving = largest_change > _SETTLED
        largest_change = fill(pull, 0)
        evidence = fill(pull, 0)
        for i in range(n_sources):
            store(sites, i, fill(pull, 0))
            others = load(vectors[_BASE], i)
            for j in range(n_sources):
                others = fma(either(scratch.spread, i, j), load(sites, j), others)
            precision, own = load(vectors[_CAVITY_PRECISION], i), 1 / load(scratch.spread, at(i, i))
            cavity_mean = where(is_moving, others * own / precision, load(cavity_means, i))
            change = (cavity_mean - load(cavity_means, i)) * precision
            largest_change = maximum(change * change / sources.precision[i], largest_change)
            store(cavity_means, i, cavity_mean)
            evidence += _update_source(scratch, sources, i, means)
            store(sites, i, load(means, i) * own - cavity_mean * precision)
        if not any_lane(largest_change > _SETTLED):
            break
    return evidence


@micro_kernel
def _find_corrections(pull: Array, scratch: Scratch, n_sources: int, means: Array) -> None:
    """From the sweeps' means to χ (h + sites), where they would end.

    The sweeps leave each source a little out of step, which tiny noise would magnify. χ is applied
    as Tᵀ T, whose rounding errors are small in the directions that the row pins down.
    """
    whitened = scratch.vectors[_WHITENED]
    for i in range(n_sources):
        found = fill(pull, 0)
        for j in range(i + 1):
            force = load(pull, j) + load(scratch.vectors[_SITE], j)
            found = fma(load(scratch.root, at(i, j)), force, found)
        store(whitened, i, found)
    for j in range(n_sources):
        found = fill(pull, 0)
        for i in range(j, n_sources):
            found = fma(load(scratch.root, at(i, j)), load(whitened, i), found)
        store(scratch.vectors[_CORRECTION], j, found - load(means, j))


@inlined
def _borrowed_variance(scratch: Scratch, n_sources: int, i: int) -> Vector:
    """What the other sources' δ and ε add to the variance of source i."""
    found = fill(scratch.root, 0)
    for j in range(n_sources):
        if j != i:
            link = either(scratch.spread, i, j)
            found = fma(link * link, load(scratch.vectors[_DELTA], j), found)
        if j > i:
            link = load(scratch.root, at(j, i))
            found = fma(link * link, load(scratch.vectors[_EPSILON], j), found)
    return found


@micro_kernel
def infer(pull: Array, sources: SourceMixtures, scratch: Scratch, means: Array) -> Vector:
    """Write s̄ for h = `pull`, and return the bound, less log p(x | s̄)."""
    (n_sources, n_states), vectors, tables = sources.means.shape, scratch.vectors, scratch.tables
    bound = _settle(pull, sources, scratch, means)
    _find_corrections(pull, scratch, n_sources, means)
    for i in range(n_sources):
        correction = load(vectors[_CORRECTION], i)
        delta = epsilon = prior_precision = fill(pull, 0)
        for k in range(n_states):
            entry = i * n_states + k
            responsibility = load(tables[RESPONSIBILITIES], entry)
            shift = _shift(scratch, sources, i, k)
            step = shift + sources.means[i, k] - load(means, i)
            bound -= (
                responsibility
                * correction
                * fma(correction, 0.5, shift)
                * (1 / sources.variances[i, k])
            )
            delta = fma(responsibility * step, step, delta)
            epsilon = fma(responsibility, load(tables[_WITHIN], entry), epsilon)
            prior_precision = fma(responsibility, 1 / sources.variances[i, k], prior_precision)
            bound = fma(responsibility, load(tables[_LOG_RATIO], entry), bound)
        residual = load(vectors[_CAVITY_MEAN], i) - load(means, i)
        bound = fma(residual * residual, 0.5 * load(vectors[_CAVITY_PRECISION], i), bound)
        spread, root = load(scratch.spread, at(i, i)), load(scratch.root, at(i, i))
        store(vectors[_DELTA], i, delta / (spread * spread))
        store(vectors[_EPSILON], i, epsilon / (root * root))
        store(vectors[_PRIOR_PRECISION], i, prior_precision)
        store(means, i, load(means, i) + correction)
    for i in range(n_sources):
        borrowed = _borrowed_variance(scratch, n_sources, i)
        bound = fma(
            sources.precision[i] - load(vectors[_PRIOR_PRECISION], i), 0.5 * borrowed, bound
        )
        store(vectors[_BORROWED], i, borrowed)  # for `add_state_moments`
    return bound


@micro_kernel
def add_state_moments(
    weight: Vector, sources: SourceMixtures, scratch: Scratch, sums: Array
) -> None:
    """After `infer`, add each state's count and moments about its mean to sums (q × K, 3)."""
    (n_sources, n_states), vectors = sources.means.shape, scratch.vectors
    for i in range(n_sources):
        for k in range(n_states):
            entry = i * n_states + k
            shift = _shift(scratch, sources, i, k) + load(vectors[_CORRECTION], i)
            responsibility = load(scratch.tables[RESPONSIBILITIES], entry) * weight
            variance = load(scratch.tables[_WITHIN], entry) + load(vectors[_BORROWED], i)
            sums[entry, 0] += total(responsibility)
            sums[entry, 1] += total(responsibility * shift)
            sums[entry, 2] += total(responsibility * fma(shift, shift, variance))
        for part, whole in ((_DELTA, _DELTA_SUM), (_EPSILON, _EPSILON_SUM)):
            store(vectors[whole], i, fma(weight, load(vectors[part], i), load(vectors[whole], i)))


@micro_kernel
def add_covariance(scratch: Scratch, n_sources: int, products: Array) -> None:
    """Add Σ w Cov(s) over the rows added since `prepare`. At O(q³), it is done only once."""
    deltas, epsilons = scratch.vectors[_DELTA_SUM], scratch.vectors[_EPSILON_SUM]
    for i in range(n_sources):
        for j in range(i + 1):
            found = load(products, at(i, j))
            for k in range(n_sources):
                link = either(scratch.spread, k, i) * either(scratch.spread, k, j)
                found = fma(link, load(deltas, k), found)
            for k in range(i, n_sources):
                link = load(scratch.root, at(k, i)) * load(scratch.root, at(k, j))
                found = fma(link, load(epsilons, k), found)
            store(products, at(i, j), found)
