"""Micro-kernels that add a tile's weighted moments to float64 sums.

A tile is a few strips. Each component lists the registers of those strips in which it has any
responsibility, and reads only them. Products are summed lane by lane down that list, which is
short enough for float32, and only then across lanes and into float64.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastem._kernels.compiler import Compiled, inlined, micro_kernel
from fastem._kernels.processor import BLOCK, HAS_32_REGISTERS, PARTS, REGISTER_BYTES
from fastem._kernels.simd import (
    add_totals,
    fill,
    fill_part,
    fma,
    fold,
    load,
    load_part,
    store,
    total,
)
from fastem._kernels.threads import Schedule
from fastem._typing import Array, DType, Vector

# Which second moments are summed.
DISTANCES = 0  # none from the rows: only what `add_distances` takes from isotropic scoring
SQUARES = 1  # each feature with itself
PRODUCTS = 2  # every pair of features
POOLED_PRODUCTS = 3  # the same, with all components adding to the first one's sums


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

    @classmethod
    def room(cls, schedule: Schedule, n_components: int, n_strips: int, dtype: DType) -> "Claims":
        """Scratch for tiles of `n_strips`."""
        return cls(
            schedule.scratch((n_components,), np.uintp),
            schedule.scratch((n_components, _list_length(n_strips)), np.intp),
            panel_room(schedule, (n_components,), 1, n_strips, dtype),
        )


def panel_room(
    schedule: Schedule, shape: tuple[int, ...], width: int, n_strips: int, dtype: DType
) -> Array:
    """Scratch for panels, each of which has `width` registers for every one in a tile."""
    return schedule.scratch(
        (*shape, _list_length(n_strips) * width * REGISTER_BYTES // dtype.itemsize), dtype
    )


def _list_length(n_strips: int) -> int:
    return n_strips * PARTS + 1  # the spare one puts different lists in different cache sets


class _Share(NamedTuple):
    """One component's part of the claims, origins and sums."""

    places: Array
    weights: Array
    origin: Array
    first: Array
    second: Array


@inlined
def claim(shares: Array, live: Array, scale: Vector, place: int, claims: Claims) -> None:
    """Append one strip's shares (K, lanes), times `scale`, to the lists of the live components."""
    for index in range(len(live)):
        k = live[index]
        length, places, weights = claims.lengths[k], claims.places[k], claims.weights[k]
        store(weights, length // np.uintp(PARTS), load(shares, k) * scale)
        for part in range(PARTS):
            places[length + np.uintp(part)] = place + part
        claims.lengths[k] = length + np.uintp(PARTS)


@micro_kernel
def add_distances(
    shares: Array, live: Array, scale: Vector, distances: Array, second: Array
) -> None:
    """Add one strip's weighted squared distances (K, lanes) to second[:, 0]."""
    for index in range(len(live)):
        k = live[index]
        second[k, 0] += total(load(shares, k) * scale * load(distances, k))


@inlined
def _centred(strips: Array, place: int, j: int, origin: float) -> Vector:
    return load_part(strips, place + j * PARTS) - origin


@inlined
def _block_of(origin: Array, j: int, width: int) -> tuple[float, float, float, float]:
    last = j + width - 1
    return origin[j], origin[min(j + 1, last)], origin[min(j + 2, last)], origin[last]


@inlined
def _add_first(strips: Array, share: _Share, j: int, width: int) -> None:
    """Add only the first moments, a strip at a time so that enough sums are in flight."""
    m0, m1, m2, m3 = _block_of(share.origin, j, width)
    f0 = f1 = f2 = f3 = fill(strips, 0)
    for index in range(len(share.places) // PARTS):
        place, weight = share.places[index * PARTS] // PARTS + j, load(share.weights, index)
        f0 = fma(weight, load(strips, place) - m0, f0)
        if width > 1:
            f1 = fma(weight, load(strips, place + 1) - m1, f1)
        if width > 2:
            f2 = fma(weight, load(strips, place + 2) - m2, f2)
        if width > 3:
            f3 = fma(weight, load(strips, place + 3) - m3, f3)
    add_totals(share.first, j, (fold(f0), fold(f1), fold(f2), fold(f3)))


@inlined
def _add_squares(strips: Array, share: _Share, j: int, width: int) -> None:
    """Add the first moments and the squares of `width` features from j."""
    m0, m1, m2, m3 = _block_of(share.origin, j, width)
    f0 = f1 = f2 = f3 = s0 = s1 = s2 = s3 = fill_part(strips, 0)
    for index in range(len(share.places)):
        place, weight = share.places[index], load_part(share.weights, index)
        e = _centred(strips, place, j, m0)
        f0, s0 = f0 + weight * e, fma(weight * e, e, s0)
        if width > 1:
            e = _centred(strips, place, j + 1, m1)
            f1, s1 = f1 + weight * e, fma(weight * e, e, s1)
        if width > 2:
            e = _centred(strips, place, j + 2, m2)
            f2, s2 = f2 + weight * e, fma(weight * e, e, s2)
        if width > 3:
            e = _centred(strips, place, j + 3, m3)
            f3, s3 = f3 + weight * e, fma(weight * e, e, s3)
    add_totals(share.first, j, (f0, f1, f2, f3))
    add_totals(share.second, j, (s0, s1, s2, s3))


@inlined
def _keep(panel: Array, index: int, width: int, vectors: tuple[Vector, ...]) -> None:
    for i in range(width):
        store(panel, index * BLOCK + i, vectors[i])


@inlined
def _add_triangle(strips: Array, share: _Share, j: int, width: int, panels: Array) -> None:
    """Add the first moments of `width` features from j, and their products with one another.

    For `_add_rectangles`, their weighted values are left in panel 0 if blocks came before, and
    their centred values in the block's own panel if blocks come after.
    """
    m0, m1, m2, m3 = _block_of(share.origin, j, width)
    zero = f0 = f1 = f2 = f3 = e1 = e2 = e3 = w1 = w2 = w3 = fill_part(strips, 0)
    s00 = s10 = s11 = s20 = s21 = s22 = s30 = s31 = s32 = s33 = zero
    weighted, centred = panels[0], panels[1 + j // BLOCK]
    for index in range(len(share.places)):
        place, weight = share.places[index], load_part(share.weights, index)
        e0 = _centred(strips, place, j, m0)
        w0 = weight * e0
        f0, s00 = f0 + w0, fma(w0, e0, s00)
        if width > 1:
            e1 = _centred(strips, place, j + 1, m1)
            w1 = weight * e1
            f1, s10, s11 = f1 + w1, fma(w1, e0, s10), fma(w1, e1, s11)
        if width > 2:
            e2 = _centred(strips, place, j + 2, m2)
            w2 = weight * e2
            f2, s20, s21, s22 = f2 + w2, fma(w2, e0, s20), fma(w2, e1, s21), fma(w2, e2, s22)
        if width > 3:
            e3 = _centred(strips, place, j + 3, m3)
            w3 = weight * e3
            f3, s30, s31 = f3 + w3, fma(w3, e0, s30), fma(w3, e1, s31)
            s32, s33 = fma(w3, e2, s32), fma(w3, e3, s33)
            if j + BLOCK < len(share.origin):
                _keep(centred, index, width, (e0, e1, e2, e3))
        if j > 0 or width < BLOCK:  # in so short a loop, a branch costs more than the stores
            _keep(weighted, index, width, (w0, w1, w2, w3))
    start = _block_start(j, j)
    add_totals(share.first, j, (f0, f1, f2, f3))
    add_totals(share.second, start, (s00, s10, s20, s30, zero, s11, s21, s31))
    if width > 2:
        add_totals(share.second, start + 2 * BLOCK, (zero, zero, s22, s32, zero, zero, zero, s33))


@inlined
def _stage(error: Vector, weight: Vector, panels: Array, j: int, place: int) -> Vector:
    store(panels[1 + j // BLOCK], place, error)
    store(panels[0], place, weight * error)
    return weight * error


@inlined
def _add_corner(strips: Array, share: _Share, j: int, panels: Array) -> None:
    """What 16 registers can hold of a whole block's `_add_triangle`: its last two rows."""
    m0, m1, m2, m3 = _block_of(share.origin, j, BLOCK)
    zero = f0 = f1 = f2 = f3 = s22 = s32 = s33 = fill_part(strips, 0)
    for index in range(len(share.places)):
        place, weight, at = share.places[index], load_part(share.weights, index), index * BLOCK
        f0 += _stage(_centred(strips, place, j, m0), weight, panels, j, at)
        f1 += _stage(_centred(strips, place, j + 1, m1), weight, panels, j, at + 1)
        e2 = _centred(strips, place, j + 2, m2)
        w2 = _stage(e2, weight, panels, j, at + 2)
        f2, s22 = f2 + w2, fma(w2, e2, s22)
        e3 = _centred(strips, place, j + 3, m3)
        w3 = _stage(e3, weight, panels, j, at + 3)
        f3, s32, s33 = f3 + w3, fma(w3, e2, s32), fma(w3, e3, s33)
    add_totals(share.first, j, (f0, f1, f2, f3))
    corner = zero, zero, s22, s32, zero, zero, zero, s33
    add_totals(share.second, _block_start(j, j) + 2 * BLOCK, corner)


@inlined
def _add_rectangles(share: _Share, j: int, width: int, stop: int, panels: Array) -> None:
    """Add the products of the features in panel 0 with all those before `stop`."""
    weighted = panels[0]
    for earlier in range(0, stop, PARTS):
        centred, offset = panels[1 + earlier // BLOCK], earlier % BLOCK // PARTS
        s0 = s1 = s2 = s3 = fill(centred, 0)
        for index in range(len(share.places)):
            errors = load(centred, index * (BLOCK // PARTS) + offset)  # PARTS features at once
            s0 = fma(errors, load_part(weighted, index * BLOCK), s0)
            if width > 1:
                s1 = fma(errors, load_part(weighted, index * BLOCK + 1), s1)
            if width > 2:
                s2 = fma(errors, load_part(weighted, index * BLOCK + 2), s2)
            if width > 3:
                s3 = fma(errors, load_part(weighted, index * BLOCK + 3), s3)
        add_totals(share.second, _block_start(earlier, j), (s0, s1, s2, s3))


def _block_adder(width: int) -> Compiled:
    """Each width is compiled apart: with it a constant, the branches vanish."""
    is_split = width == BLOCK and not HAS_32_REGISTERS

    @inlined
    def add_block(strips: Array, share: _Share, j: int, panels: Array) -> None:
        if is_split:
            _add_corner(strips, share, j, panels)
        else:
            _add_triangle(strips, share, j, width, panels)
        _add_rectangles(share, j, width, j + PARTS * is_split, panels)

    return add_block


_add_one, _add_two, _add_three, _add_four = map(_block_adder, range(1, BLOCK + 1))


@inlined
def _add_products(strips: Array, share: _Share, panels: Array) -> None:
    whole, width = len(share.origin) // BLOCK * BLOCK, len(share.origin) % BLOCK
    for j in range(0, whole, BLOCK):
        _add_four(strips, share, j, panels)
    if width == 1:
        _add_one(strips, share, whole, panels)
    elif width == 2:
        _add_two(strips, share, whole, panels)
    elif width == 3:
        _add_three(strips, share, whole, panels)


@inlined
def _share(claims: Claims, origins: Array, sums: Sums, slab: int, k: int, kind: int) -> _Share:
    places = claims.places[k, : claims.lengths[k]]
    second = sums.second[slab, 0 if kind == POOLED_PRODUCTS else k]
    return _Share(places, claims.weights[k], origins[k], sums.first[slab, k], second)


@micro_kernel
def add_moments(
    strips: Array, claims: Claims, origins: Array, kind: int, panels: Array, sums: Sums, slab: int
) -> None:
    """Add what `claims` lists to one slab's sums, and empty the lists.

    Products need the scratch `panels`: (1 + blocks, registers × BLOCK × lanes).
    """
    n_components, n_features = origins.shape
    # Features are the outer loop without products, so that a block of them stays in the L1 cache.
    for j in range(0, n_features if kind < PRODUCTS else 0, BLOCK):
        for k in range(n_components):
            if claims.lengths[k] == 0:
                continue
            share = _share(claims, origins, sums, slab, k, kind)
            if kind == DISTANCES:
                _add_first(strips, share, j, min(BLOCK, n_features - j))
            elif j + BLOCK <= n_features:
                _add_squares(strips, share, j, BLOCK)
            else:
                _add_squares(strips, share, j, n_features & (BLOCK - 1))
    for k in range(n_components):
        if claims.lengths[k] == 0:
            continue
        share = _share(claims, origins, sums, slab, k, kind)
        if kind >= PRODUCTS:
            _add_products(strips, share, panels)
        count = fill(strips, 0)
        for index in range(len(share.places) // PARTS):
            count += load(share.weights, index)
        sums.counts[slab, k] += total(count)
        claims.lengths[k] = 0
