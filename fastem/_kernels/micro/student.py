"""Student-t components, as a transform of the squared distances that Gaussian scoring finds.

With ν degrees of freedom, a row's *excess* is its squared distance over ν.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.accumulators import enlist_strip
from fastem._kernels.micro.moments import Scratch, Sums, add_products, add_squares
from fastem._kernels.micro.scores import (
    DIAGONAL,
    ISOTROPIC,
    WHITENED,
    GaussianTables,
    gaussian_scorer,
    score_diagonal,
    score_isotropic,
    score_matrices,
    score_whitened,
)
from fastem._kernels.micro.shortlists import count_listed, listed_at
from fastem._kernels.micro.stages import Accumulator, RawSums, Scorer
from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.elementary import log
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.simd import add_totals, fill, fma, fold, load, maximum, store, where
from fastem._typing import Array, Vector

N_TERMS = 3  # that scoring leaves behind for each component, as `_keep_terms` does
N_SUMS = 4  # for each component, as `_add_slopes` takes them; the last is padding


class StudentTables(NamedTuple):
    """score[k] = constants[k] − exponents[k] log(1 + scales[k] d²), for a Gaussian score −d²."""

    distances: GaussianTables  # whose constants are zero, and whose cutoffs are −∞
    constants: Array
    exponents: Array
    scales: Array


class Tails(NamedTuple):
    """c(ν) is what a Student-t's log normaliser has beyond the Gaussian's."""

    inverses: Array  # (K,): 1 / ν
    normalisers: Array  # (K, 1 + the most values that a row lacks, 3): c, c′ and ν c″


@inlined
def _log1p(x: Vector) -> Vector:
    rounded = 1 + x
    return log(rounded) + (x - (rounded - 1)) * (1 / rounded)


@inlined
def _keep_terms(excess: Vector, terms: Array, k: int) -> Vector:
    """Keep log(1 + x), x / (1 + x) and 1 / (1 + x). Return the first, or ∞ unless x is finite."""
    x = where(excess < np.inf, excess, 0)
    logs, inverse = _log1p(x), 1 / (1 + x)
    store(terms, N_TERMS * k, logs)
    store(terms, N_TERMS * k + 1, x * inverse)
    store(terms, N_TERMS * k + 2, inverse)
    return where(excess < np.inf, logs, np.inf)


@inlined
def _add_slopes(
    weight: Vector, terms: Array, k: int, row: tuple[Vector, Vector, Vector], sums: Array
) -> Vector:
    """Add the weight, and its products with ℓ′ and ν ℓ″, where ℓ(ν) is the log density.

    A `row` has its number of values over ν, c′ and ν c″. Return its expected precision.
    """
    (ratio, first, second), share = row, load(terms, N_TERMS * k + 1)
    pulled = share * (0.5 + 0.5 * ratio)
    slope = fma(load(terms, N_TERMS * k), -0.5, pulled) + first
    bend = fma(share, pulled - ratio, second)
    count = fold(weight)
    add_totals(sums, N_SUMS * k, (count, fold(weight * slope), fold(weight * bend), count))
    return load(terms, N_TERMS * k + 2) * (1 + ratio)


@inlined
def score_student(
    strip: Array,
    tables: StudentTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> int:
    """For components in which all the features share one scale, and so one heavy tail."""
    distances, size = tables.distances, len(tables.constants)
    rest = spare[N_TERMS * size :]
    if distances.form == ISOTROPIC:
        score_isotropic(strip, distances, 0, rest, scores, ahead, listed)
    elif distances.form == DIAGONAL:
        score_diagonal(strip, distances, 0, rest, scores, ahead, listed)
    elif distances.form == WHITENED:
        score_whitened(strip, distances, 0, rest, scores, ahead, listed)
    else:
        score_matrices(strip, distances, 0, rest, scores, ahead, listed)
    for index in range(count_listed(listed, size)):
        k = int(np.intp(listed_at(listed, index)))
        logs = _keep_terms(load(scores, k) * -tables.scales[k], spare, k)
        store(scores, k, tables.constants[k] - logs * tables.exponents[k])
    return 0


@inlined
def score_student_product(
    strip: Array,
    tables: StudentTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: None,
) -> int:
    """For diagonal components, whose density is a product of one Student-t for each feature."""
    means, factors = tables.distances.means, tables.distances.factors
    for k in range(len(means)):
        logs = fill(strip, 0)
        for j in range(means.shape[1]):
            y = (load(strip, j) - means[k, j]) * factors[k, 0, j]
            excess = y * y * tables.scales[k]
            logs += where(excess < np.inf, _log1p(excess), np.inf)
        store(scores, k, tables.constants[k] - logs * tables.exponents[k])
    return 0


def student_scorer(gaussians: GaussianTables, *terms: Array) -> Scorer:
    """The `terms` are as in `StudentTables`. The Gaussians' own constants are added to theirs."""
    zeros, (constants, *others) = np.zeros_like(gaussians.cutoffs), terms
    arrays = (each.astype(zeros.dtype) for each in (gaussians.constants + constants, *others))
    tables = StudentTables(gaussians._replace(constants=zeros, cutoffs=zeros - np.inf), *arrays)
    plain = gaussian_scorer(gaussians)
    n_spare = plain.n_spare + N_TERMS * len(zeros)
    return plain._replace(score=score_student, tables=tables, n_spare=n_spare, work=plain.work + 60)


@inlined
def add_students(
    strips: Array,
    place: int,
    odds: Array,
    live: Array,
    scale: Vector,
    spare: Array,
    tables: tuple[Array, Tails],
    scratch: Scratch,
    sums: tuple[Sums, Array],
) -> None:
    """A row's weight in the moments is its responsibility times its expected precision."""
    origins, (inverses, normalisers) = tables
    for index in range(len(live)):
        k = int(np.intp(live[index]))
        row = origins.shape[1] * inverses[k], normalisers[k, 0, 1], normalisers[k, 0, 2]
        precision = _add_slopes(load(odds, k) * scale, spare, k, row, sums[1])
        store(odds, k, load(odds, k) * precision)
    enlist_strip(strips, place, odds, live, scale, spare, origins, scratch, sums[0])


@inlined
def flush_squares(strips: Array, tables: tuple, scratch: Scratch, sums: tuple) -> None:
    add_squares(strips, tables[0], scratch, sums[0])


@inlined
def flush_products(strips: Array, tables: tuple, scratch: Scratch, sums: tuple) -> None:
    add_products(strips, tables[0], scratch, sums[0])


def student_accumulator(moments: Accumulator, tails: Tails) -> Accumulator:
    """From the Gaussians' own. The sums of `_add_slopes` come last among its `values`."""

    def collect(objective: float, sums: tuple[Sums, Array]) -> RawSums:
        found = moments.collect(objective, sums[0])
        return found._replace(values=(*found.values, sums[1]))

    return moments._replace(
        add=add_students,
        flush=flush_squares if moments.flush is add_squares else flush_products,
        tables=(moments.tables, tails),
        sums=(moments.sums, Room((len(tails.inverses), N_SUMS))),
        collect=collect,
    )


# For rows with missing values, each of whose lanes may lack a different number of them.


@inlined
def _normalisers(tails: Tails, k: int, n_missing: Array, which: int, buffer: Array) -> Vector:
    for lane in range(len(n_missing)):
        buffer[0, lane] = tails.normalisers[k, int(n_missing[lane]), which]
    return load(buffer, 0)


@micro_kernel
def score_incomplete(
    tails: Tails, k: int, gaussian: tuple[Vector, Vector], sizes: tuple[int, Array], terms: Array
) -> Vector:
    """From the Gaussian's score, and its peak. The `sizes` are D and how many each row lacks.

    `terms` has one spare row after those of all the components.
    """
    (score, peak), (n_features, n_missing), inverse = gaussian, sizes, tails.inverses[k]
    logs = _keep_terms(maximum(peak - score, 0) * (2 * inverse), terms, k)
    constant = _normalisers(tails, k, n_missing, 0, terms[N_TERMS * len(tails.inverses) :])
    return peak + constant - logs * (1 / inverse + n_features - load(n_missing, 0)) * 0.5


@micro_kernel
def add_incomplete(
    tails: Tails, k: int, weight: Vector, sizes: tuple[int, Array], terms: Array, sums: Array
) -> Vector:
    """As `_add_slopes`."""
    (n_features, n_missing), buffer = sizes, terms[N_TERMS * len(tails.inverses) :]
    first = _normalisers(tails, k, n_missing, 1, buffer)
    second = _normalisers(tails, k, n_missing, 2, buffer)
    ratio = (n_features - load(n_missing, 0)) * tails.inverses[k]
    return _add_slopes(weight, terms, k, (ratio, first, second), sums)
