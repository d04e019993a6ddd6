"""Kernels that inspect the user's rows for bad cells, missing values, and each feature's spread."""

import numpy as np

from fastem._kernels.micro.strips import MOVE_WORK, View, count_strips, read_strip
from fastem._kernels.runtime.compiler import kernel
from fastem._kernels.runtime.processor import strip_height
from fastem._kernels.runtime.scratch import Room, part_of, vectors
from fastem._kernels.runtime.simd import (
    fill,
    fma,
    lanes_in,
    largest,
    load,
    maximum,
    store,
    total,
    where,
)
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array

FINITE, MISSING, INFINITE = range(3)  # what `worst_cell` finds


@kernel
def _probe(slab: Slab, view: View, flags: Array) -> None:
    """Multiplying by zero finds NaN and infinities, and the largest size tells which."""
    is_by_row = view.feature_step == 1
    n_runs = 1 if is_by_row else view.n_features
    length = (slab.stop - slab.start) * (view.n_features if is_by_row else 1)
    lanes = lanes_in(view.values)
    probe = size = fill(view.values, 0)
    for j in range(n_runs):
        run = view.values[slab.start * view.row_step + j * view.feature_step :]
        for s in range(length // lanes + length % lanes):
            is_whole = s < length // lanes
            x = load(run, s) if is_whole else fill(run, run[length - 1 + length // lanes - s])
            probe, size = fma(x, 0, probe), maximum(maximum(x, 0 - x), size)
    flags[slab.number] = INFINITE if largest(size) == np.inf else total(probe) != 0


def worst_cell(view: View) -> int:
    schedule = Schedule(view.n_rows, view.n_rows * view.n_features * MOVE_WORK / 2)
    flags = np.empty(schedule.n_slabs, np.intp)
    schedule.run(_probe, view, flags)
    return int(flags.max())


PATTERN_BITS = 36  # of a key, below the number of missing values


@kernel
def _find_patterns(slab: Slab, view: View, keys: Array) -> None:
    for row in range(slab.start, slab.stop):
        count = pattern = 0
        for j in range(view.n_features):
            value = view.values[np.uintp(row * view.row_step + j * view.feature_step)]
            count += value != value
            pattern = 3 * pattern + (value != value)
        keys[row] = (count << PATTERN_BITS) + (pattern & ((1 << PATTERN_BITS) - 1))


def find_patterns(view: View, keys: Array) -> None:
    """Write how many values each row lacks, above a hash of which. A clash only costs time."""
    Schedule(view.n_rows, view.n_rows * view.n_features * MOVE_WORK).run(_find_patterns, view, keys)


_TILE = 8  # strips, down which each feature's sums stay in registers


@kernel
def _summarise(
    slab: Slab, view: View, weights: Array, origin: Array, scratch: tuple[Array, ...], sums: Array
) -> None:
    strips, tile_weights, running = part_of(scratch, slab.thread)
    running[: view.n_features].fill(0)
    lanes = lanes_in(strips)
    for first in range(slab.start, slab.stop, _TILE):
        n_strips = min(_TILE, slab.stop - first)
        for s in range(n_strips):
            start = (first + s) * lanes
            n_rows = read_strip(view, start, strips[s])
            store(tile_weights, s, fill(strips, 1))
            for lane in range(lanes if len(weights) or n_rows < lanes else 0):
                is_row = lane < n_rows
                tile_weights[s, lane] = weights[start + lane] if is_row and len(weights) else is_row
        for j in range(view.n_features):
            own = running[j]
            linear, square, reach, count = load(own, 0), load(own, 1), load(own, 2), load(own, 3)
            for s in range(n_strips):
                error = load(strips[s], j) - origin[j]
                seen = where(error == error, load(tile_weights, s), 0)
                error = where(seen > 0, error, 0)
                linear, square = fma(seen, error, linear), fma(seen * error, error, square)
                reach, count = maximum(maximum(error, 0 - error), reach), count + seen
            for kind, found in enumerate((linear, square, reach, count)):
                store(own, kind, found)
    for j in range(view.n_features):
        for kind in range(4):
            found = load(running[j], kind)
            sums[slab.number, kind, j] = largest(found) if kind == 2 else total(found)


def summarise(view: View, weights: Array, origin: Array) -> tuple[Array, ...]:
    """Per feature, in float64, Σ w e, Σ w e², the largest |e| and Σ w, where e = x − origin.

    Empty `weights` count as ones. NaN, and rows of weight zero, are left out.
    """
    schedule = Schedule(count_strips(view, np.float64), view.n_rows * view.n_features * MOVE_WORK)
    rooms = (
        vectors(_TILE, strip_height(view.n_features)),
        vectors(_TILE),
        vectors(view.n_features, 4),
    )
    scratch = schedule.lasting_scratch(_summarise, rooms)
    sums = schedule.accumulators(Room((4, view.n_features)))
    schedule.run(_summarise, view, weights, origin, scratch, sums)
    linear, square, _, counts = sums.sum(axis=0)
    return linear, square, sums[:, 2].max(axis=0), counts
