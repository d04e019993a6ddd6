"""Micro-kernels that add a tile's weighted moments to float64 sums.

A tile is a few strips. Each component keeps a list of the tile's registers in which it has any
responsibility, and reads only those. Products are summed lane by lane down that list, which is
short enough for float32, and only then across lanes and into float64.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, micro_kernel
from fastem._kernels.processor import BLOCK, PARTS
from fastem._kernels.simd import (
    add_totals,
    any_lane,
    fill,
    fill_part,
    fma,
    load,
    load_part,
    split,
    store,
    total,
)
from fastem._typing import Array, Vector

# Which second moments are summed.
SQUARES = 0  # each feature with itself
PRODUCTS = 1  # every pair of features
POOLED_PRODUCTS = 2  # the same, with all components adding to the first one's sums


class Sums(NamedTuple):
    """Σ w r, Σ w r e and Σ w r e eᵀ, where e = x − origin, for each slab and component."""

    counts: Array  # (slabs, K)
    first: Array  # (slabs, K, D rounded up to whole blocks)
    second: Array  # (slabs, K, as `first` for a diagonal, or as `block_layout` says)


@inlined
def _block_start(row: Any, column: Any) -> Any:
    """The upper triangle is stored in square blocks, one column of blocks after another."""
    return column * (column + BLOCK) // 2 + row * BLOCK


@functools.lru_cache(maxsize=4)
def block_layout(n_features: int) -> Array:
    """Where each entry of a symmetric matrix lies in `Sums.second`."""
    index = np.arange(n_features)
    row, column = np.minimum.outer(index, index), np.maximum.outer(index, index)
    down, across = row % BLOCK, column % BLOCK
    return _block_start(row - down, column - across) + down * BLOCK + across


class Claims(NamedTuple):
    """For each component, the registers of the current tile in which it has a share."""

    lengths: Array  # (K,)
    places: Array  # (K, registers): where the register's first feature is among the strips
    weights: Array  # (K, registers × lanes): responsibility times the row's weight


@micro_kernel
def claim(shares: Array, live: Array, scale: Vector, place: int, claims: Claims) -> None:
    """Append one strip's shares (K, lanes), times `scale`, to the lists of the live components."""
    for index in range(len(live)):
        k = live[index]
        length, places, weights = claims.lengths[k], claims.places[k], claims.weights[k]
        parts = split(load(shares, k) * scale)
        for part in range(PARTS):
            store(weights, length, parts[part])
            places[length] = place + part
            length += np.uintp(any_lane(parts[part] > 0))
        claims.lengths[k] = length


@inlined
def _centred(strips: Array, place: int, j: int, origin: float) -> Vector:
    return load_part(strips, place + j * PARTS) - origin


@inlined
def _block_of(origin: Array, j: int) -> tuple[float, float, float, float]:
    last = len(origin) - 1
    return origin[j], origin[min(j + 1, last)], origin[min(j + 2, last)], origin[min(j + 3, last)]


@micro_kernel
def _add_squares(
    strips: Array, places: Array, weights: Array, origin: Array, j: int, first: Array, second: Array
) -> None:
    """Add the first moments and the squares of features j to j + 3."""
    m0, m1, m2, m3 = _block_of(origin, j)
    width = len(origin) - j
    f0 = f1 = f2 = f3 = s0 = s1 = s2 = s3 = fill_part(strips, 0)
    for index in range(len(places)):
        place, weight = places[index], load_part(weights, index)
        e = _centred(strips, place, j, m0)
        f0, s0 = f0 + weight * e, fma(weight * e, e, s0)
        if width == 1:
            continue
        e = _centred(strips, place, j + 1, m1)
        f1, s1 = f1 + weight * e, fma(weight * e, e, s1)
        if width == 2:
            continue
        e = _centred(strips, place, j + 2, m2)
        f2, s2 = f2 + weight * e, fma(weight * e, e, s2)
        if width == 3:
            continue
        e = _centred(strips, place, j + 3, m3)
        f3, s3 = f3 + weight * e, fma(weight * e, e, s3)
    add_totals(first, j, (f0, f1, f2, f3))
    add_totals(second, j, (s0, s1, s2, s3))


@inlined
def _keep(panels: Array, j: int, slot: int, error: Vector, weighted: Vector) -> None:
    if len(panels):
        store(panels[0], slot, weighted)
        store(panels[1 + j // BLOCK], slot, error)


@micro_kernel
def _add_triangle(
    strips: Array,
    places: Array,
    weights: Array,
    origin: Array,
    j: int,
    panels: Array,
    first: Array,
    second: Array,
) -> None:
    """Add the first moments of features j to j + 3, and their products with one another.

    Their centred values are left in the block's own panel, and weighted ones in panel 0.
    """
    m0, m1, m2, m3 = _block_of(origin, j)
    width = len(origin) - j
    zero = f0 = f1 = f2 = f3 = fill_part(strips, 0)
    s00 = s10 = s11 = s20 = s21 = s22 = s30 = s31 = s32 = s33 = zero
    for index in range(len(places)):
        place, weight = places[index], load_part(weights, index)
        e0 = _centred(strips, place, j, m0)
        w = weight * e0
        _keep(panels, j, index * BLOCK, e0, w)
        f0, s00 = f0 + w, fma(w, e0, s00)
        if width == 1:
            continue
        e1 = _centred(strips, place, j + 1, m1)
        w = weight * e1
        _keep(panels, j, index * BLOCK + 1, e1, w)
        f1, s10, s11 = f1 + w, fma(w, e0, s10), fma(w, e1, s11)
        if width == 2:
            continue
        e2 = _centred(strips, place, j + 2, m2)
        w = weight * e2
        _keep(panels, j, index * BLOCK + 2, e2, w)
        f2, s20, s21, s22 = f2 + w, fma(w, e0, s20), fma(w, e1, s21), fma(w, e2, s22)
        if width == 3:
            continue
        e3 = _centred(strips, place, j + 3, m3)
        w = weight * e3
        _keep(panels, j, index * BLOCK + 3, e3, w)
        f3, s30, s31 = f3 + w, fma(w, e0, s30), fma(w, e1, s31)
        s32, s33 = fma(w, e2, s32), fma(w, e3, s33)
    add_totals(first, j, (f0, f1, f2, f3))
    add_totals(second, 0, (s00, s10, s20, s30, zero, s11, s21, s31))
    if width > 2:
        add_totals(second, 2 * BLOCK, (zero, zero, s22, s32, zero, zero, zero, s33))


@micro_kernel
def _add_rectangles(panels: Array, length: int, j: int, width: int, second: Array) -> None:
    """Add the products of `width` features from j, just through `_add_triangle`, with all before."""
    weighted = panels[0]
    for earlier in range(0, j, PARTS):
        centred, offset = panels[1 + earlier // BLOCK], earlier % BLOCK // PARTS
        s0 = s1 = s2 = s3 = fill(centred, 0)
        for index in range(length):
            errors = load(centred, index * (BLOCK // PARTS) + offset)  # PARTS features at once
            s0 = fma(errors, load_part(weighted, index * BLOCK), s0)
            if width > 1:
                s1 = fma(errors, load_part(weighted, index * BLOCK + 1), s1)
            if width > 2:
                s2 = fma(errors, load_part(weighted, index * BLOCK + 2), s2)
            if width > 3:
                s3 = fma(errors, load_part(weighted, index * BLOCK + 3), s3)
        add_totals(second, _block_start(earlier, j), (s0, s1, s2, s3))


@micro_kernel
def add_moments(
    strips: Array, claims: Claims, origins: Array, kind: int, panels: Array, sums: Sums, slab: int
) -> None:
    """Add what `claims` lists to one slab's sums, and empty the lists.

    Products of more than one block of features need the scratch `panels`, which is
    (1 + blocks, registers × BLOCK × lanes). Otherwise it should be empty.
    """
    n_components, n_features = origins.shape
    first, second = sums.first[slab], sums.second[slab]
    if kind != SQUARES:
        for k in range(n_components):
            places, weights = claims.places[k, : claims.lengths[k]], claims.weights[k]
            products = second[k if kind == PRODUCTS else 0]
            for j in range(0, n_features if len(places) else 0, BLOCK):
                diagonal = products[_block_start(j, j) :]
                _add_triangle(strips, places, weights, origins[k], j, panels, first[k], diagonal)
                _add_rectangles(panels, len(places), j, n_features - j, products)
    else:
        for j in range(0, n_features, BLOCK):  # outermost, so that the block stays in the L1 cache
            for k in range(n_components):
                places, weights = claims.places[k, : claims.lengths[k]], claims.weights[k]
                if len(places):
                    _add_squares(strips, places, weights, origins[k], j, first[k], second[k])
    for k in range(n_components):
        count = fill_part(strips, 0)
        for index in range(claims.lengths[k]):
            count += load_part(claims.weights[k], index)
        sums.counts[slab, k] += total(count)
        claims.lengths[k] = 0
