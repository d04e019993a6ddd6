"""Micro-kernels that add a tile's weighted moments to float64 sums.

A tile is a few strips. Each component lists the registers of those strips in which it has any
responsibility, and reads only them. Products are summed lane by lane down that list, which is
short enough for float32, and only then across lanes and into float64.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastem._kernels.runtime.compiler import Compiled, inlined, micro_kernel
from fastem._kernels.runtime.processor import HAS_32_REGISTERS, PARTS, QUAD, REGISTER_BYTES
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.simd import (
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
from fastem._typing import Array, Buffer, DType, Vector

# The kinds of moments: which second ones are summed, beside the counts and the first ones.
FIRST = 0  # none
DISTANCES = 1  # the sum of the squares over all features, which isotropic scoring leaves behind
SQUARES = 2  # each feature with itself
PRODUCTS = 3  # every pair of features
POOLED_PRODUCTS = 4  # the same, in one sum for all components

_MOST_GROUPED = 256


class Sums(NamedTuple):
    """Σ w r, Σ w r e and Σ w r e eᵀ for each component, where e = x − origin."""

    counts: Buffer  # (K,)
    first: Buffer  # (K, D rounded up to whole quads)
    second: Buffer  # (K or 1, as `first` for a diagonal, or as `quad_layout` says)


@inlined
def _quad_start(row: Any, column: Any) -> Any:
    """The upper triangle is stored in QUAD × QUAD squares, one column of them after another."""
    return column * (column + QUAD) // 2 + row * QUAD


@functools.lru_cache(maxsize=4)
def quad_layout(n_features: int) -> Array:
    """Where each entry of a symmetric matrix lies in `Sums.second`."""
    index = np.arange(n_features)
    row, column = np.minimum.outer(index, index), np.maximum.outer(index, index)
    down, across = row % QUAD, column % QUAD
    return _quad_start(row - down, column - across) + down * QUAD + across


class ActiveLists(NamedTuple):
    """For each component, the registers of the current tile in which it has any responsibility."""

    lengths: Buffer  # (K,)
    places: Buffer  # (K, registers): where the register's first feature is among the strips
    weights: Buffer  # (K, registers × lanes): responsibility times the row's weight


def list_rooms(n_components: int, tile: int, dtype: DType) -> ActiveLists:
    """Scratch for empty lists, for tiles of this many strips."""
    return ActiveLists(
        Room((n_components,), np.uintp, is_zeroed=True),
        Room((n_components, _list_length(tile)), np.intp),
        panel_room((n_components,), 1, tile, dtype),
    )


def panel_room(shape: tuple[int, ...], width: int, tile: int, dtype: DType) -> Room:
    """Scratch for panels, each of which has `width` registers for every one in a tile."""
    return Room((*shape, _list_length(tile) * width * REGISTER_BYTES // dtype.itemsize), dtype)


def _list_length(n_strips: int) -> int:
    return n_strips * PARTS + 1  # the spare one puts different lists in different cache sets


Scratch = tuple[ActiveLists, Array]


class _Component(NamedTuple):
    """One component's part of the lists, origins and sums."""

    places: Array
    weights: Array
    origin: Array
    first: Array
    second: Array


@inlined
def enlist(odds: Array, live: Array, scale: Vector, place: int, active: ActiveLists) -> None:
    """Append one strip's `odds` (K, lanes), times `scale`, to the lists of the live components."""
    for index in range(len(live)):
        k = live[index]
        length, places, weights = active.lengths[k], active.places[k], active.weights[k]
        store(weights, length // np.uintp(PARTS), load(odds, k) * scale)
        for part in range(PARTS):
            places[length + np.uintp(part)] = place + part
        active.lengths[k] = length + np.uintp(PARTS)


@inlined
def _centred(strips: Array, place: int, j: int, origin: float) -> Vector:
    return load_part(strips, place + j * PARTS) - origin


@inlined
def _quad_of(origin: Array, j: int, width: int) -> tuple[float, float, float, float]:
    last = j + width - 1
    return origin[j], origin[min(j + 1, last)], origin[min(j + 2, last)], origin[last]


@inlined
def _add_first(strips: Array, component: _Component, j: int, width: int) -> None:
    """Add only the first moments, a strip at a time so that enough sums are in flight."""
    m0, m1, m2, m3 = _quad_of(component.origin, j, width)
    f0 = f1 = f2 = f3 = fill(strips, 0)
    for index in range(len(component.places) // PARTS):
        place, weight = component.places[index * PARTS] // PARTS + j, load(component.weights, index)
        f0 = fma(weight, load(strips, place) - m0, f0)
        if width > 1:
            f1 = fma(weight, load(strips, place + 1) - m1, f1)
        if width > 2:
            f2 = fma(weight, load(strips, place + 2) - m2, f2)
        if width > 3:
            f3 = fma(weight, load(strips, place + 3) - m3, f3)
    add_totals(component.first, j, (fold(f0), fold(f1), fold(f2), fold(f3)))


@inlined
def _add_squares(strips: Array, component: _Component, j: int, width: int) -> None:
    """Add the first moments and the squares of `width` features from j."""
    m0, m1, m2, m3 = _quad_of(component.origin, j, width)
    f0 = f1 = f2 = f3 = s0 = s1 = s2 = s3 = fill_part(strips, 0)
    for index in range(len(component.places)):
        place, weight = component.places[index], load_part(component.weights, index)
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
    add_totals(component.first, j, (f0, f1, f2, f3))
    add_totals(component.second, j, (s0, s1, s2, s3))


@inlined
def _keep(panel: Array, index: int, width: int, vectors: tuple[Vector, ...]) -> None:
    for i in range(width):
        store(panel, index * QUAD + i, vectors[i])


@inlined
def _add_triangle(strips: Array, component: _Component, j: int, width: int, panels: Array) -> None:
    """Add the first moments of `width` features from j, and their products with one another.

    For `_add_rectangles`, their weighted values are left in panel 0 if quads came before, and
    their centred values in the quad's own panel if quads come after.
    """
    m0, m1, m2, m3 = _quad_of(component.origin, j, width)
    zero = f0 = f1 = f2 = f3 = e1 = e2 = e3 = w1 = w2 = w3 = fill_part(strips, 0)
    s00 = s10 = s11 = s20 = s21 = s22 = s30 = s31 = s32 = s33 = zero
    weighted, centred = panels[0], panels[1 + j // QUAD]
    for index in range(len(component.places)):
        place, weight = component.places[index], load_part(component.weights, index)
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
            if j + QUAD < len(component.origin):
                _keep(centred, index, width, (e0, e1, e2, e3))
        if j > 0 or width < QUAD:  # in so short a loop, a branch costs more than the stores
            _keep(weighted, index, width, (w0, w1, w2, w3))
    start = _quad_start(j, j)
    add_totals(component.first, j, (f0, f1, f2, f3))
    add_totals(component.second, start, (s00, s10, s20, s30, zero, s11, s21, s31))
    if width > 2:
        add_totals(
            component.second, start + 2 * QUAD, (zero, zero, s22, s32, zero, zero, zero, s33)
        )


@inlined
def _stage(error: Vector, weight: Vector, panels: Array, j: int, place: int) -> Vector:
    store(panels[1 + j // QUAD], place, error)
    store(panels[0], place, weight * error)
    return weight * error


@inlined
def _add_corner(strips: Array, component: _Component, j: int, panels: Array) -> None:
    """What 16 registers can hold of a whole quad's `_add_triangle`: its last two rows."""
    m0, m1, m2, m3 = _quad_of(component.origin, j, QUAD)
    zero = f0 = f1 = f2 = f3 = s22 = s32 = s33 = fill_part(strips, 0)
    for index in range(len(component.places)):
        place = component.places[index]
        weight = load_part(component.weights, index)
        at = index * QUAD
        f0 += _stage(_centred(strips, place, j, m0), weight, panels, j, at)
        f1 += _stage(_centred(strips, place, j + 1, m1), weight, panels, j, at + 1)
        e2 = _centred(strips, place, j + 2, m2)
        w2 = _stage(e2, weight, panels, j, at + 2)
        f2, s22 = f2 + w2, fma(w2, e2, s22)
        e3 = _centred(strips, place, j + 3, m3)
        w3 = _stage(e3, weight, panels, j, at + 3)
        f3, s32, s33 = f3 + w3, fma(w3, e2, s32), fma(w3, e3, s33)
    add_totals(component.first, j, (f0, f1, f2, f3))
    corner = zero, zero, s22, s32, zero, zero, zero, s33
    add_totals(component.second, _quad_start(j, j) + 2 * QUAD, corner)


@inlined
def _add_rectangles(component: _Component, j: int, width: int, stop: int, panels: Array) -> None:
    """Add the products of the features in panel 0 with all those before `stop`."""
    weighted = panels[0]
    for earlier in range(0, stop, PARTS):
        centred, offset = panels[1 + earlier // QUAD], earlier % QUAD // PARTS
        s0 = s1 = s2 = s3 = fill(centred, 0)
        for index in range(len(component.places)):
            errors = load(centred, index * (QUAD // PARTS) + offset)  # PARTS features at once
            s0 = fma(errors, load_part(weighted, index * QUAD), s0)
            if width > 1:
                s1 = fma(errors, load_part(weighted, index * QUAD + 1), s1)
            if width > 2:
                s2 = fma(errors, load_part(weighted, index * QUAD + 2), s2)
            if width > 3:
                s3 = fma(errors, load_part(weighted, index * QUAD + 3), s3)
        add_totals(component.second, _quad_start(earlier, j), (s0, s1, s2, s3))


def _quad_adder(width: int) -> Compiled:
    """Each width is compiled apart: with it a constant, the branches vanish."""
    is_split = width == QUAD and not HAS_32_REGISTERS

    @inlined
    def add_quad(strips: Array, component: _Component, j: int, panels: Array) -> None:
        if is_split:
            _add_corner(strips, component, j, panels)
        else:
            _add_triangle(strips, component, j, width, panels)
        _add_rectangles(component, j, width, j + PARTS * is_split, panels)

    return add_quad


_add_one, _add_two, _add_three, _add_four = map(_quad_adder, range(1, QUAD + 1))


@inlined
def _add_products(strips: Array, component: _Component, panels: Array) -> None:
    whole, width = len(component.origin) // QUAD * QUAD, len(component.origin) % QUAD
    for j in range(0, whole, QUAD):
        _add_four(strips, component, j, panels)
    if width == 1:
        _add_one(strips, component, whole, panels)
    elif width == 2:
        _add_two(strips, component, whole, panels)
    elif width == 3:
        _add_three(strips, component, whole, panels)


@inlined
def _component(active: ActiveLists, origins: Array, sums: Sums, k: int) -> _Component:
    places = active.places[k, : active.lengths[k]]
    second = sums.second[min(k, len(sums.second) - 1)]
    return _Component(places, active.weights[k], origins[k], sums.first[k], second)


@inlined
def _add_count(active: ActiveLists, sums: Sums, k: int) -> None:
    """This is the last use of component k's list, so it also empties the list."""
    count = fill(active.weights, 0)
    for index in range(np.intp(active.lengths[k]) // PARTS):
        count += load(active.weights[k], index)
    sums.counts[k] += total(count)
    active.lengths[k] = 0


# These three add what the lists hold to the sums. Their scratch is the lists, and the panels that
# products need: (1 + quads, registers × QUAD × lanes). Without products the features are the outer
# loop, so that a quad of them stays in the L1 cache while every component of a group reads it.


@inlined
def _group_size(n_components: int) -> int:
    """With many components each has few rows, so its own sums and list should stay cached."""
    return max(1, n_components) if n_components <= _MOST_GROUPED else 1


@micro_kernel
def add_first_moments(strips: Array, origins: Array, scratch: Scratch, sums: Sums) -> None:
    active, (n_components, n_features) = scratch[0], origins.shape
    size = _group_size(n_components)
    for first in range(0, n_components, size):
        for j in range(0, n_features if size > 1 or active.lengths[first] else 0, QUAD):
            for k in range(first, first + size):
                if active.lengths[k]:
                    component = _component(active, origins, sums, k)
                    _add_first(strips, component, j, min(QUAD, n_features - j))
    for k in range(n_components):
        if active.lengths[k]:
            _add_count(active, sums, k)


@micro_kernel
def add_squares(strips: Array, origins: Array, scratch: Scratch, sums: Sums) -> None:
    active, (n_components, n_features) = scratch[0], origins.shape
    size = _group_size(n_components)
    for first in range(0, n_components, size):
        for j in range(0, n_features if size > 1 or active.lengths[first] else 0, QUAD):
            for k in range(first, first + size):
                if active.lengths[k] == 0:
                    continue
                component = _component(active, origins, sums, k)
                if j + QUAD <= n_features:
                    _add_squares(strips, component, j, QUAD)
                else:
                    _add_squares(strips, component, j, n_features & (QUAD - 1))
    for k in range(n_components):
        if active.lengths[k]:
            _add_count(active, sums, k)


@micro_kernel
def add_products(strips: Array, origins: Array, scratch: Scratch, sums: Sums) -> None:
    active, panels = scratch
    for k in range(len(origins)):
        if active.lengths[k]:
            _add_products(strips, _component(active, origins, sums, k), panels)
            _add_count(active, sums, k)
