"""A screen in few bits: proven lower bounds on a row's squared distance from every centre.

About a common origin, write the row as x = a q + e and the centre as c = b p + f, where q and p are
their codes and e and f what rounding left out. By the Cauchy–Schwarz inequality,

    ‖x − c‖² ≥ ‖x‖² + ‖c‖² − 2 (a b q · p + ‖e‖ ‖c‖ + (‖x‖ + ‖e‖) ‖f‖).

Only centres that this cannot rule out are then measured. Filtering by a quantised copy goes back to
Weber, Schek and Blott (1998), "A quantitative analysis and performance study for similarity-search
methods in high-dimensional spaces".
"""

import math
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastem._kernels.micro.ranking import precise_square, rounding_slack
from fastem._kernels.micro.rows import count_registers, squared_distance
from fastem._kernels.runtime.codes import (
    CENTRE_ZERO,
    add_word_products,
    are_bytes,
    as_floats,
    store_codes,
)
from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.processor import QUAD, strip_rows
from fastem._kernels.runtime.simd import (
    fill,
    fill_part,
    fma,
    lane_bits,
    largest,
    load,
    load_part,
    maximum,
    minimum,
    prefetch,
    smallest,
    store,
    total,
)
from fastem._typing import Array, Vector

PANEL = strip_rows(np.float32)  # the centres that are screened at once
_RANGE = 1e15  # of a point's length, in the screen's units, either side of 1


class Screen(NamedTuple):
    centres: Array  # (K, D), `padded`
    origin: Array  # (D,), likewise
    scale: float  # from the rows' units to the screen's, in which no centre's feature is over 1
    words: Array  # (panels, words, PANEL): the centres' codes
    terms: Array  # (panels, 4, PANEL): the first four of each centre's `Coding`


class Coding(NamedTuple):
    """In the screen's units."""

    square: float  # a little under ‖x‖², for all the rounding in float32. −∞ if x is out of range.
    step: float  # a
    length: float  # ‖x‖
    residual: float  # ‖e‖
    code_sum: float


@inlined
def encode(point: Array, screen: Screen, most: int, codes: Array) -> Coding:
    """Write the point's `codes`. If they are bytes, none is further from zero than `most`."""
    squares = peaks = residuals = sums = fill_part(point, 0)
    origin, scale, n_registers = screen.origin, screen.scale, count_registers(point)
    for v in range(n_registers):
        x = (load_part(point, v) - load_part(origin, v)) * scale
        squares, peaks = fma(x, x, squares), maximum(maximum(x, 0 - x), peaks)
    square = total(squares)
    if not square < _RANGE**2:
        codes.fill(0)
        return Coding(-math.inf, 0.0, 0.0, 0.0, 0.0)
    step = max(largest(peaks), 1 / _RANGE) / most if are_bytes(codes) else 1.0
    for v in range(n_registers):
        x = (load_part(point, v) - load_part(origin, v)) * scale * (1 / step)
        code = store_codes(codes, v, x)
        residuals, sums = fma(x - code, x - code, residuals), sums + code
    # Byte products are summed exactly, but with `CENTRE_ZERO` they are larger when rounded.
    slack = (len(point) + 32) * 2.0**-22
    least = square * (1 - slack) - _RANGE**-2
    if not are_bytes(codes):
        return Coding(least, step, 0.0, 0.0, 0.0)
    return Coding(least, step, math.sqrt(square), step * math.sqrt(total(residuals)), total(sums))


@inlined
def note_row(coding: Coding, factors: Array) -> None:
    """What `bound_distances` multiplies each centre's terms by."""
    factors[0], factors[1] = CENTRE_ZERO * coding.code_sum, -2 * coding.step
    factors[2], factors[3] = -2 * coding.residual, -2 * (coding.length + coding.residual)


@inlined
def _store_bounds(
    sums: Vector, codes: Array, terms: Array, factors: Array, p: int, bounds: Array, least: Array
) -> None:
    if are_bytes(codes):
        found = fma(load(terms, 3), factors[3], fma(load(terms, 2), factors[2], load(terms, 0)))
        found = fma((as_floats(sums, codes) - factors[0]) * load(terms, 1), factors[1], found)
    else:
        found = fma(sums, -2, load(terms, 0))
    store(bounds, p, found)
    store(least, 0, minimum(found, load(least, 0)))


@micro_kernel
def bound_distances(
    codes: Array,
    factors: Array,
    words: Array,
    terms: Array,
    bounds: Array,
    least: Array,
    coming: Array,
) -> None:
    """For whole quads of rows and some panels, write the bounds less each row's own `square`.

    They go to `bounds` (rows, panels, PANEL), and the least in each lane to `least` (rows, PANEL).
    Meanwhile the bytes that are `coming` next are fetched.
    """
    n_words = words.shape[1]
    ahead, stride = 0, len(coming) // (len(words) * len(codes) // QUAD * n_words) + 1
    for r in range(len(codes)):
        store(least[r], 0, fill(least, np.inf))
    for p in range(len(words)):
        panel, own = words[p], terms[p]
        for quad in range(len(codes) // QUAD):
            r = quad * QUAD  # unsigned indices need no test for a negative one
            r0, r1, r2, r3 = np.uintp(r), np.uintp(r + 1), np.uintp(r + 2), np.uintp(r + 3)
            c0, c1, c2, c3 = codes[r0], codes[r1], codes[r2], codes[r3]
            s0 = s1 = s2 = s3 = fill(panel, 0)
            for j in range(n_words):
                prefetch(coming, ahead)
                word, ahead = load(panel, j), ahead + stride
                s0, s1 = add_word_products(s0, word, c0, j), add_word_products(s1, word, c1, j)
                s2, s3 = add_word_products(s2, word, c2, j), add_word_products(s3, word, c3, j)
            _store_bounds(s0, codes, own, factors[r0], p, bounds[r0], least[r0])
            _store_bounds(s1, codes, own, factors[r1], p, bounds[r1], least[r1])
            _store_bounds(s2, codes, own, factors[r2], p, bounds[r2], least[r2])
            _store_bounds(s3, codes, own, factors[r3], p, bounds[r3], least[r3])


@inlined
def _is_nearer(row: Array, centres: Array, k: int, square: float, other: int, old: float) -> bool:
    """As in `rank`, float64 decides what is within rounding, and the lowest number wins a tie."""
    if other < 0 or abs(square - old) > rounding_slack(centres) * old + 1e-35:
        return other < 0 or square < old
    square, old = precise_square(row, centres[k]), precise_square(row, centres[other])
    return square < old or (square == old and k < other)


@inlined
def _insert(row: Array, centres: Array, k: int, labels: Array, errors: Array) -> float:
    """Measure centre k, and put it in its place. Return the square of the one that drops out."""
    square, place = squared_distance(row, centres[k]), np.uintp(len(labels) - 1)
    dropped, one = np.float64(errors[place]), np.uintp(1)
    if not _is_nearer(row, centres, k, square, labels[place], dropped):
        return square
    while place and _is_nearer(row, centres, k, square, labels[place - one], errors[place - one]):
        labels[place], errors[place] = labels[place - one], errors[place - one]
        place -= one
    labels[place], errors[place] = k, square
    return dropped


@inlined
def measure_survivors(
    row: Array,
    square: float,
    screen: Screen,
    first: int,
    bounds: Array,
    least: Array,
    known: int,
    labels: Array,
    errors: Array,
) -> tuple[float, int]:
    """Measure centres in the order of their `bounds` (panels, PANEL), while they could be listed.

    The panels start at centre `first`. The row's nearest so far are in `labels` and `errors`, which
    may have a `known` one already. Return a lower bound on the squared distance of those that are
    left out, and how many were measured.
    """
    centres, rival, n_measured = screen.centres, math.inf, 0
    factor = screen.scale**2 * (1 + rounding_slack(centres))
    while True:
        bound = smallest(load(least, 0))
        if bound == np.inf or bound + square > (errors[-1] + 1e-35 * (row.itemsize == 4)) * factor:
            return min(rival, (bound + square) / factor if bound < np.inf else math.inf), n_measured
        lane = np.uintp(trailing_zeros(lane_bits(load(least, 0) == bound)))
        panel, rest = 0, np.float32(np.inf)
        for p in range(len(bounds)):
            panel = p if bounds[p, lane] == bound else panel
        bounds[np.uintp(panel), lane] = np.inf
        for p in range(len(bounds)):
            rest = bounds[p, lane] if bounds[p, lane] < rest else rest
        least[lane], k = rest, first + panel * PANEL + np.intp(lane)
        if k != known:
            rival, n_measured = min(rival, _insert(row, centres, k, labels, errors)), n_measured + 1
