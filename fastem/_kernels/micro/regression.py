"""Micro-kernels that the linear models share: residuals, regression sums and reports."""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.moments import ActiveLists
from fastem._kernels.micro.products import product
from fastem._kernels.micro.scores import prefetch_offset
from fastem._kernels.micro.strips import write_column, write_table
from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.processor import PARTS, QUAD, REGISTER_BYTES
from fastem._kernels.runtime.scratch import Room, only_wanted
from fastem._kernels.runtime.simd import (
    add_totals,
    fill,
    fma,
    load,
    load_part,
    maximum,
    prefetch,
    store,
    where,
)
from fastem._typing import Array, Vector

TILE_STRIPS = 32 // PARTS

# What `add_cross` makes of a feature x, and of NaN.
CENTRED = 0  # x − mean, for complete rows
FILLED = 1  # x − mean, or 0
SQUARED = 2  # (x − mean)², or 0
SEEN = 3  # 1, or 0


class Subspaces(NamedTuple):
    """Each pass says what it takes `gains` and `loadings` to be."""

    means: Array  # (C, D)
    precisions: Array  # (C, D): of the noise
    gains: Array  # (C, D, q) `in_quads`: from x − mean to q numbers
    loadings: Array  # (C, q, D) `in_quads`: from q numbers back to x − mean


class RowOutputs(NamedTuple):
    """What a pass writes for each row. Those with no rows are skipped."""

    evidence: Array  # (N,)
    sources: Array  # (N, q): the posterior mean
    responsibilities: Array  # (N, G × K), for G labels of K values each
    labels: Array  # (N, G)

    @classmethod
    def allocate(
        cls, n_rows: int, n_sources: int, label_shape: tuple[int, int], wanted: str
    ) -> "RowOutputs":
        """Room for one output, and for the evidence, which shows the rows that have no score."""
        n_labels, n_values = label_shape
        rows = (
            Room(()),
            Room((n_sources,)),
            Room((n_labels * n_values,)),
            Room((n_labels,), np.intp),
        )
        return only_wanted(cls, rows, n_rows, "evidence", wanted)


@inlined
def _add_miss(
    strip: Array, mean: Array, precisions: Array, j: int, fit: Vector, sum_: Vector
) -> Vector:
    if j >= len(mean):
        return sum_
    x = load(strip, j)
    miss = where(x == x, (x - mean[j]) - fit, 0)
    return fma(miss * precisions[j], miss, sum_)


@micro_kernel
def misfit(strip: Array, subspaces: Subspaces, c: int, coordinates: Array) -> Vector:
    """Σ precisions (x − mean − loadings · coordinates)², over the features that are not NaN."""
    mean, precisions, loadings = subspaces.means[c], subspaces.precisions[c], subspaces.loadings[c]
    found = fill(strip, 0)
    for b in range(len(loadings)):
        x0, x1, x2, x3, _ = product(coordinates, loadings[b], None, None, None)
        found = _add_miss(strip, mean, precisions, b * QUAD, x0, found)
        found = _add_miss(strip, mean, precisions, b * QUAD + 1, x1, found)
        found = _add_miss(strip, mean, precisions, b * QUAD + 2, x2, found)
        found = _add_miss(strip, mean, precisions, b * QUAD + 3, x3, found)
    return found


@micro_kernel
def lay_columns(columns: Array, n_columns: int, active: ActiveLists, c: int, panels: Array) -> None:
    """Put one strip's columns beside the entry that is about to be added to subspace c's list.

    `panels` is (C, n_columns / PARTS, registers × PARTS × lanes): PARTS columns lie side by side.
    """
    length = np.intp(active.lengths[c])
    for i in range(n_columns):
        panel = panels[c, i // PARTS]
        for part in range(PARTS):
            store(panel, (length + part) * PARTS + i % PARTS, load_part(columns, i * PARTS + part))


@inlined
def _feature(strips: Array, place: int, j: int, mean: float, form: int) -> Vector:
    error = load_part(strips, place + j * PARTS) - mean
    if form == CENTRED:
        return error
    if form == SEEN:
        return where(error == error, error * 0 + 1, 0)
    return where(error == error, error if form == FILLED else error * error, 0)


@inlined
def add_cross(
    strips: Array, places: Array, mean: Array, form: int, panels: Array, sums: Array, ahead: int
) -> None:
    """Add each feature times each column of the panels to sums (quads, columns, QUAD).

    Meanwhile it fetches the last registers of the strips `ahead`, as scoring does the first.
    """
    last = len(mean) - 1
    for b in range(len(sums)):
        j0 = b * QUAD
        j1, j2, j3 = min(j0 + 1, last), min(j0 + 2, last), min(j0 + 3, last)
        m0, m1, m2, m3 = mean[j0], mean[j1], mean[j2], mean[j3]
        for group in range(sums.shape[1] // PARTS):
            panel = panels[group]
            later = prefetch_offset(ahead, ~group) + j0 * PARTS * REGISTER_BYTES
            s0 = s1 = s2 = s3 = fill(strips, 0)
            for index in range(len(places)):
                place, columns = places[index], load(panel, index)
                prefetch(strips, later + (place + (PARTS - 1) * (index % PARTS)) * REGISTER_BYTES)
                s0 = fma(columns, _feature(strips, place, j0, m0, form), s0)
                s1 = fma(columns, _feature(strips, place, j1, m1, form), s1)
                s2 = fma(columns, _feature(strips, place, j2, m2, form), s2)
                s3 = fma(columns, _feature(strips, place, j3, m3, form), s3)
            add_totals(sums[b], group * PARTS * QUAD, (s0, s1, s2, s3))


def by_feature(sums: Array, n_features: int, n_columns: int) -> Array:
    """The sums from `add_cross`, as (C, features, columns)."""
    found = sums.mT
    return found.reshape(len(found), -1, found.shape[-1])[:, :n_features, :n_columns]


@inlined
def report(
    evidence: Vector, sources: Array, responsibilities: Array, spare: Array, s: int, out: RowOutputs
) -> None:
    """Write the outputs for strip `s`."""
    start, stop = s * spare.shape[1], (s + 1) * spare.shape[1]
    write_column(evidence, spare, out.evidence[start:stop])
    write_table(sources, out.sources[start:stop])
    write_table(responsibilities, out.responsibilities[start:stop])
    labels = out.labels[start:stop]
    n_values = out.responsibilities.shape[1] // labels.shape[1]
    for group in range(labels.shape[1] if len(labels) else 0):
        best = label = fill(spare, 0)
        for k in range(n_values):
            responsibility = load(responsibilities, group * n_values + k)
            label, best = where(responsibility > best, k, label), maximum(responsibility, best)
        write_column(label, spare, labels[:, group])
