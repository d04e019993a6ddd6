"""One affine map of every row, read where it lies."""

import numpy as np

from fastem._kernels.compiler import kernel
from fastem._kernels.packing import MOVE_WORK, Batch, read_strip, write_table
from fastem._kernels.processor import BLOCK, strip_rows
from fastem._kernels.products import add_block, in_blocks, product
from fastem._kernels.simd import fill, fma, load, store, total
from fastem._kernels.threads import Schedule, Slab, thread_part
from fastem._typing import Array


@kernel
def _affine_pass(
    slab: Slab,
    batch: Batch,
    origin: Array,
    blocks: Array,
    offset: Array,
    scratch: tuple[Array, Array],
    out: Array,
    norms: Array,
) -> None:
    strip, table = thread_part(scratch, slab.thread)
    lanes, norm = strip.shape[1], fill(strip, 0)
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(batch, start, strip)
        for j in range(len(origin)):
            store(strip, j, load(strip, j) - origin[j])
        for j in range(len(offset)):
            store(table, j, fill(table, offset[j]))
        for b in range(len(blocks)):
            add_block(table, b, product(strip, blocks[b], None, None, None))
        for j in range(len(offset)):
            norm = fma(load(table, j), load(table, j), norm)
        write_table(table, out[start:stop])
    norms[slab.number] = total(norm)


def affine_pass(batch: Batch, origin: Array, matrix: Array, offset: Array, out: Array) -> bool:
    """out = (x − origin) matrix + offset, in float64. Say whether its squares have a finite sum."""
    blocks, lanes = in_blocks(matrix), strip_rows(np.float64)
    row_work = matrix.size + sum(matrix.shape) * MOVE_WORK
    schedule = Schedule(-(-batch.n_rows // lanes), batch.n_rows * row_work)
    heights = len(matrix), len(blocks) * BLOCK
    scratch = tuple(schedule.scratch((height, lanes), np.float64) for height in heights)
    norms = schedule.accumulators()
    schedule.run(_affine_pass, batch, origin, blocks, offset, scratch, out, norms)
    return bool(np.isfinite(norms).all())
