"""One affine map of every row, read where it lies."""

import numpy as np

from fastem._kernels.micro.products import add_quad, in_quads, product
from fastem._kernels.micro.strips import MOVE_WORK, View, count_strips, read_strip, write_table
from fastem._kernels.runtime.compiler import kernel
from fastem._kernels.runtime.processor import QUAD
from fastem._kernels.runtime.scratch import Room, part_of, vectors
from fastem._kernels.runtime.simd import fill, fma, load, store, total
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array


@kernel
def _affine_pass(
    slab: Slab,
    view: View,
    origin: Array,
    quads: Array,
    offset: Array,
    scratch: tuple[Array, Array],
    out: Array,
    norms: Array,
) -> None:
    strip, table = part_of(scratch, slab.thread)
    lanes, norm = strip.shape[1], fill(strip, 0)
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(view, start, strip)
        for j in range(len(origin)):
            store(strip, j, load(strip, j) - origin[j])
        for j in range(len(offset)):
            store(table, j, fill(table, offset[j]))
        for b in range(len(quads)):
            add_quad(table, b, product(strip, quads[b], None, None, None))
        for j in range(len(offset)):
            norm = fma(load(table, j), load(table, j), norm)
        write_table(table, out[start:stop])
    norms[slab.number] = total(norm)


def affine_pass(view: View, origin: Array, matrix: Array, offset: Array, out: Array) -> bool:
    """out = (x − origin) matrix + offset, in float64. Say whether its squares have a finite sum."""
    quads = in_quads(matrix)
    row_work = matrix.size + sum(matrix.shape) * MOVE_WORK
    schedule = Schedule(count_strips(view, np.float64), view.n_rows * row_work)
    scratch = schedule.scratch((vectors(len(matrix)), vectors(len(quads) * QUAD)))
    norms = schedule.accumulators(Room(()))
    schedule.run(_affine_pass, view, origin, quads, offset, scratch, out, norms)
    return bool(np.isfinite(norms).all())
