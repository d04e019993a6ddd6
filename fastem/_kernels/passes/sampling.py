"""Rows drawn from a mixture of Gaussians.

Each random number is a hash of the seed and of its place in the output, so threads and strips
may draw them in any order.
"""

import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.draws import uniform_at
from fastem._kernels.micro.products import add_quad, in_quads, product, whole_quads
from fastem._kernels.micro.strips import MOVE_WORK
from fastem._kernels.runtime.compiler import inlined, kernel, micro_kernel
from fastem._kernels.runtime.elementary import log
from fastem._kernels.runtime.processor import strip_rows
from fastem._kernels.runtime.scratch import Room, part_of, vectors
from fastem._kernels.runtime.simd import fill, fma, load, sqrt, store
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, Vector

# Taylor's series in x², highest power first, to the last bit for |x| ≤ π/4.
_SINE, _COSINE = (
    tuple((-1) ** n / math.factorial(2 * n + odd) for n in range(8, -1, -1)) for odd in (1, 0)
)


class SamplerTables(NamedTuple):
    """x = means[k] + deviations[k] ∘ z + loadings[k]ᵀ s, for standard normal z and s."""

    thresholds: Array  # (K,): the running sum of the weights, which ends at exactly 1
    means: Array  # (K, D)
    deviations: Array  # (K, D or 0)
    loadings: Array  # (K or 1, q or 0, D) `in_quads`
    depths: Array  # for each quad, the row from which it is zero, as in a triangle it soon is

    @classmethod
    def of(
        cls, weights: Array, means: Array, deviations: Array, loadings: Array
    ) -> "SamplerTables":
        thresholds, quads = np.cumsum(weights), in_quads(loadings)
        depths = (quads.any(axis=(0, 3)) * np.arange(1, quads.shape[2] + 1)).max(axis=1, initial=0)
        arrays = thresholds / thresholds[-1], means, deviations, quads, depths
        return cls(*map(np.ascontiguousarray, arrays))


@inlined
def _series(terms: tuple[float, ...], square: Vector) -> Vector:
    found = fill(square, terms[0])
    for index in range(1, len(terms)):
        found = fma(found, square, terms[index])
    return found


@inlined
def _normal_pair(first: Vector, second: Vector) -> tuple[Vector, Vector]:
    """Box and Muller's (1958) transform of two uniforms. The angle is found by doubling twice."""
    radius, angle = sqrt(-2 * log(first)), (second - 0.5) * (math.pi / 2)
    sine, cosine = angle * _series(_SINE, angle * angle), _series(_COSINE, angle * angle)
    for _ in range(2):
        sine, cosine = 2 * sine * cosine, (cosine - sine) * (cosine + sine)
    return radius * sine, radius * cosine


@micro_kernel
def _draw_strip(
    seed: np.uint64,
    tables: SamplerTables,
    k: int,
    rows: Array,
    noise: Array,
    table: Array,
    out: Array,
) -> None:
    """Draw these `rows` of `out` from component k."""
    n_sources, n_scaled = tables.loadings.shape[2], tables.deviations.shape[1]
    n_pairs = (n_sources + n_scaled + 1) // 2
    for lane in range(len(rows)):
        for i in range(2 * n_pairs):
            noise[i, lane] = uniform_at(seed, rows[lane] * (2 * n_pairs + 1) + 1 + i)
    for i in range(0, 2 * n_pairs, 2):
        first, second = _normal_pair(load(noise, i), load(noise, i + 1))
        store(noise, i, first)
        store(noise, i + 1, second)
    for j in range(out.shape[1]):
        store(table, j, fill(table, tables.means[k, j]))
    for j in range(n_scaled):
        store(table, j, fma(load(noise, n_sources + j), tables.deviations[k, j], load(table, j)))
    loadings = tables.loadings[k if len(tables.loadings) > 1 else 0]
    for b in range(len(loadings) if n_sources else 0):
        add_quad(table, b, product(noise, loadings[b, : tables.depths[b]], None, None, None))
    for lane in range(len(rows)):
        row = out[np.uintp(rows[lane])]
        for j in range(len(row)):
            row[j] = table[j, lane]


@kernel
def _draw(
    slab: Slab,
    seed: int,
    tables: SamplerTables,
    scratch: tuple[Array, ...],
    out: Array,
    labels: Array,
) -> None:
    """Rows wait until their component has a whole strip of them."""
    noise, table, waiting, lengths = part_of(scratch, slab.thread)
    key, thresholds = np.uint64(seed), tables.thresholds
    row_step = (tables.loadings.shape[2] + tables.deviations.shape[1] + 1) // 2 * 2 + 1
    for row in range(slab.start, slab.stop):
        uniform, k, span = uniform_at(key, row * row_step), 0, len(thresholds)
        while span > 1:
            # The floor is −1 or 0. A comparison would compile to a branch that no one can predict.
            k += span // 2 * (1 + math.floor(uniform - thresholds[np.uintp(k + span // 2 - 1)]))
            span -= span // 2
        labels[np.uintp(row)] = k
    lengths.fill(0)
    for row in range(slab.start, slab.stop):
        own = np.uintp(labels[np.uintp(row)])
        waiting[own, np.uintp(lengths[own])] = row
        lengths[own] += 1
        if lengths[own] == waiting.shape[1]:
            _draw_strip(key, tables, int(np.intp(own)), waiting[own], noise, table, out)
            lengths[own] = 0
    for k in range(len(thresholds)):
        if lengths[k]:
            _draw_strip(key, tables, k, waiting[k, : lengths[k]], noise, table, out)


def sampling_pass(tables: SamplerTables, n_rows: int, seed: int) -> tuple[Array, Array]:
    """Rows, and the component of each."""
    (n_components, n_features), lanes = tables.means.shape, strip_rows(np.float64)
    n_normals = tables.loadings.shape[2] + tables.deviations.shape[1] + 1
    n_values = n_normals + n_features + 3  # a row's label costs as much as three values
    work = n_rows * (tables.loadings[0].size + n_values * 2 * MOVE_WORK)
    schedule = Schedule(n_rows, work, 8 * n_components * lanes, 8 * n_rows)
    waiting = Room((n_components, lanes), np.intp), Room((n_components,), np.intp)
    scratch = schedule.scratch((vectors(n_normals), vectors(whole_quads(n_features)), *waiting))
    out, labels = np.empty((n_rows, n_features)), np.empty(n_rows, np.intp)
    schedule.run(_draw, seed, tables, scratch, out, labels)
    return out, labels
