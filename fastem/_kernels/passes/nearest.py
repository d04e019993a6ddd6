"""Hard assignment: the softmax at temperature zero."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.product_ranking import ProductTables, measure_own, rank_by_products
from fastem._kernels.micro.ranking import measure, rank
from fastem._kernels.micro.strips import (
    MOVE_WORK,
    View,
    count_strips,
    read_strip,
    write_column,
    write_table,
)
from fastem._kernels.runtime.compiler import kernel
from fastem._kernels.runtime.processor import strip_rows
from fastem._kernels.runtime.scratch import Room, only_wanted, part_of, vectors
from fastem._kernels.runtime.simd import load, sqrt, store
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, DType

# The product form pays from so many rows and centres, and one more centre for so many features.
_LEAST_PRODUCT_ROWS, _LEAST_PRODUCT_CENTRES, _FEATURES_PER_CENTRE = 2048, 7, 16
# A slab gives up the product form once about a third of its strips have been left in doubt.
_FIRST_CREDIT = 16


class Neighbours(NamedTuple):
    """What `nearest_pass` writes. Those with no rows are skipped."""

    labels: Array  # (N,)
    errors: Array  # (N,): squared distance to the nearest centre
    runner_up: Array  # (N,): squared distance to the next nearest
    distances: Array  # (N, K), not squared

    @classmethod
    def allocate(cls, n_rows: int, n_centres: int, dtype: DType, *wanted: str) -> "Neighbours":
        rows = Room((), np.int32), Room((), dtype), Room((), dtype), Room((n_centres,), dtype)
        return only_wanted(cls, rows, n_rows, *wanted)


@kernel
def _nearest_pass(
    slab: Slab,
    view: View,
    centres: Array,
    everyone: Array,
    products: ProductTables,
    scratch: tuple[Array, Array, Array, Array],
    out: Neighbours,
) -> None:
    strip, spare, table, ranks = part_of(scratch, slab.thread)
    lanes, credit = strip.shape[1], _FIRST_CREDIT * (len(products.quads) > 0)
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(view, start, strip)
        if credit > 0 and rank_by_products(strip, centres, products, spare, ranks):
            credit += 1
            if len(out.errors):
                store(ranks, 1, measure_own(strip, centres, ranks[0], spare))
        else:
            credit -= 2
            measure(strip, centres, everyone, table, 0)
            rank(strip, centres, everyone, table, ranks)
        write_column(load(ranks, 0), strip, out.labels[start:stop])
        write_column(load(ranks, 1), strip, out.errors[start:stop])
        write_column(load(ranks, 2), strip, out.runner_up[start:stop])
        if len(out.distances):
            for k in range(len(centres)):
                store(table, k, sqrt(load(table, k)))
            write_table(table, out.distances[start:stop])


def _takes_products(centres: Array, out: Neighbours) -> bool:
    """They give only labels. An exact error then costs about as much as a centre for each lane."""
    least = _LEAST_PRODUCT_CENTRES + centres.shape[1] // _FEATURES_PER_CENTRE
    least += strip_rows(centres.dtype) * (len(out.errors) > 0)
    is_enough = len(centres) >= least and max(map(len, out)) >= _LEAST_PRODUCT_ROWS
    return is_enough and not (len(out.runner_up) or len(out.distances))


def nearest_pass(views: Iterable[tuple[slice, View]], centres: Array, out: Neighbours) -> None:
    """Measure rows, where they lie, against every centre. Each view has its part of `out`."""
    (n_centres, n_features), dtype = centres.shape, centres.dtype
    row_work = n_centres * (n_features + 4) + (n_features + out.distances[:1].size) * MOVE_WORK
    rooms = tuple(vectors(n, dtype=dtype) for n in (n_features, n_features, n_centres, 3))
    is_by_products = _takes_products(centres, out)
    products = ProductTables.of(centres) if is_by_products else ProductTables.blank(centres)
    everyone = np.arange(n_centres, dtype=np.uintp)
    for part, view in views:
        schedule = Schedule(count_strips(view, dtype), view.n_rows * row_work)
        scratch = schedule.lasting_scratch(_nearest_pass, rooms)
        own = Neighbours(*(array[part] for array in out))
        schedule.run(_nearest_pass, view, centres, everyone, products, scratch, own)


@functools.partial(kernel, fastmath={"reassoc", "contract"})  # so that the sum is vectorised
def _lone_distances(rows: Array, centres: Array, out: Array) -> None:
    for k in range(len(centres)):
        for i in range(len(rows)):
            total = 0.0
            for j in range(centres.shape[1]):
                error = rows[i, j] - centres[k, j]
                total += error * error
            out[i, k] = total


def lone_distances(rows: Array, centres: Array) -> Array:
    """Squared distances (N, K) for a few float64 rows. Here a vector's lanes are features."""
    out = np.empty((len(rows), len(centres)))
    _lone_distances(rows, centres, out)
    return out
