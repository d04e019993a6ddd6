"""The stages for components whose columns are independent: categories, counts or Gaussians.

NaN adds nothing to a score or a sum. A category is a row of a table that has the components in its
lanes, so its cost does not depend on how many categories there are.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.processor import PARTS, strip_rows
from fastem._kernels.runtime.simd import (
    fill,
    fill_part,
    fma,
    fold,
    gather,
    load,
    load_part,
    scatter,
    store,
    total,
    where,
)
from fastem._typing import Array, Buffer, Vector

LANES = strip_rows(np.float64)
WIDTH = LANES // PARTS  # the components in one register


class ColumnTables(NamedTuple):
    """A number x scores c + e (a + b e), where e = x − its origin."""

    log_weights: Array  # (K,)
    categorical: Array  # (columns, 3): each one's place in X, first row in `logs`, and rows there
    logs: Array  # (categories + 1, K in whole registers). The last row is zero, for missing values.
    numeric: Array  # (columns,): each one's place in X
    terms: Array  # (K, columns, 4): the origin, c, a and b


class ColumnSums(NamedTuple):
    counts: Buffer  # (K,)
    frequencies: Buffer  # like `logs`
    powers: Buffer  # (K, columns, 3, WIDTH): of e⁰, e¹ and e², each spread over a register


@inlined
def _find_rows(strip: Array, tables: ColumnTables, rows: Array) -> None:
    """For each category in the strip, the register at which its row of the table starts."""
    categorical, (n_rows, width) = tables.categorical, tables.logs.shape
    for i in range(len(categorical)):
        code = load(strip, categorical[i, 0])
        code = where(code < categorical[i, 2], code, -1)
        row = where(code > -0.5, code + categorical[i, 1], n_rows - 1)
        store(rows, i, row * (width // WIDTH))


@inlined
def _place(rows: Array, i: int, lane: int, register: int) -> int:
    return int(np.intp(rows[i, lane])) + register


@micro_kernel
def _add_logs(rows: Array, n_columns: int, logs: Array, register: int, out: Array) -> None:
    """Four rows at a time, so that no sum waits for the one before."""
    for lane in range(0, LANES, 4):
        s0 = s1 = s2 = s3 = fill_part(logs, 0)
        for i in range(n_columns):
            s0 += load_part(logs, _place(rows, i, lane, register))
            s1 += load_part(logs, _place(rows, i, lane + 1, register))
            s2 += load_part(logs, _place(rows, i, lane + 2, register))
            s3 += load_part(logs, _place(rows, i, lane + 3, register))
        store(out, lane, s0)
        store(out, lane + 1, s1)
        store(out, lane + 2, s2)
        store(out, lane + 3, s3)


@inlined
def score_columns(
    strip: Array,
    tables: ColumnTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> int:
    """`spare` has a row for each categorical column, and `WIDTH` more."""
    n_columns, terms = len(tables.categorical), tables.terms
    by_row = spare[n_columns:]
    _find_rows(strip, tables, spare)
    for k in range(len(terms)):
        if k % WIDTH == 0:
            _add_logs(spare, n_columns, tables.logs, k // WIDTH, by_row)
        score = gather(by_row, k % WIDTH, WIDTH, strip) + tables.log_weights[k]
        for j in range(len(tables.numeric)):
            e = load(strip, tables.numeric[j]) - terms[k, j, 0]
            own = fma(e, fma(e, terms[k, j, 3], terms[k, j, 2]), terms[k, j, 1])
            score += where(e == e, own, 0)
        store(scores, k, score)
    return 0


@inlined
def _add_to(sums: Array, slot: int, values: Vector) -> None:
    store(sums, slot, load_part(sums, slot) + values)


@micro_kernel
def _add_frequencies(rows: Array, n_columns: int, by_row: Array, register: int, out: Array) -> None:
    for lane in range(0, LANES, 2):
        first, second = load_part(by_row, lane), load_part(by_row, lane + 1)
        for i in range(n_columns):
            _add_to(out, _place(rows, i, lane, register), first)
            _add_to(out, _place(rows, i, lane + 1, register), second)


@inlined
def add_columns(
    strips: Array,
    place: int,
    odds: Array,
    live: Array,
    scale: Vector,
    spare: Array,
    adding: tuple[ColumnTables, Array],
    scratch: Array,
    sums: ColumnSums,
) -> None:
    """Numbers are summed about origins (K, columns), which come with the tables."""
    (tables, origins), strip = adding, strips[place]
    n_columns, is_new = len(tables.categorical), True
    by_row = spare[n_columns:]
    _find_rows(strip, tables, spare)
    for index in range(len(live)):
        k = int(np.intp(live[index]))
        weight = load(odds, k) * scale
        sums.counts[k] += total(weight)
        for row in range(WIDTH * is_new):
            store(by_row, row, fill(strip, 0))
        scatter(by_row, k % WIDTH, WIDTH, weight)
        is_new = index + 1 == len(live) or np.intp(live[index + 1]) // WIDTH != k // WIDTH
        if is_new:
            _add_frequencies(spare, n_columns, by_row, k // WIDTH, sums.frequencies)
        powers = sums.powers[k]
        for j in range(len(tables.numeric)):
            e = load(strip, tables.numeric[j]) - origins[k, j]
            own, e = where(e == e, weight, 0), where(e == e, e, 0)
            _add_to(powers, 3 * j, fold(own))
            _add_to(powers, 3 * j + 1, fold(own * e))
            _add_to(powers, 3 * j + 2, fold(own * e * e))
