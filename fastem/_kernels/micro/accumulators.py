"""The `Accumulator` for moments, which serves any family whose statistics are x, x² or x xᵀ."""

import functools

from fastem._kernels.micro.moments import (
    DISTANCES,
    FIRST,
    POOLED_PRODUCTS,
    PRODUCTS,
    SQUARES,
    Scratch,
    Sums,
    add_first_moments,
    add_products,
    add_squares,
    enlist,
    list_rooms,
    panel_room,
    quad_layout,
)
from fastem._kernels.micro.products import whole_quads
from fastem._kernels.micro.stages import Accumulator, RawSums
from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.processor import HAS_32_REGISTERS, PARTS, QUAD
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.simd import load, total
from fastem._typing import Array, DType, Vector


@inlined
def enlist_strip(
    strips: Array,
    place: int,
    odds: Array,
    live: Array,
    scale: Vector,
    spare: Array,
    origins: Array,
    scratch: Scratch,
    sums: Sums,
) -> None:
    """Only note the strip. Its moments are added with the rest of the tile's."""
    enlist(odds, live, scale, place * strips.shape[1] * PARTS, scratch[0])


@inlined
def add_distances(
    strips: Array,
    place: int,
    odds: Array,
    live: Array,
    scale: Vector,
    spare: Array,
    origins: Array,
    scratch: Scratch,
    sums: Sums,
) -> None:
    """Note the strip, and add the squared distances that isotropic scoring left in `spare`."""
    enlist_strip(strips, place, odds, live, scale, spare, origins, scratch, sums)
    for index in range(len(live)):
        k = live[index]
        sums.second[k, 0] += total(load(odds, k) * scale * load(spare, k))


def moment_accumulator(origins: Array, kind: int) -> Accumulator:
    """Each component's moments of one `kind` about its row of `origins` (K, D).

    The `values` of the result are the first moments (K, D) and, unless the kind is `FIRST`, the
    second: (K, D, D) products, (1, D, D) pooled ones, (K, D) squares, or (K, D) with the distances
    in the first column.
    """
    return _blank_accumulator(*origins.shape, origins.dtype, kind)._replace(tables=origins)


@functools.lru_cache(maxsize=64)
def _blank_accumulator(n_components: int, n_features: int, dtype: DType, kind: int) -> Accumulator:
    # A long tile spreads the cost of summing across lanes, and a short one stays near the core.
    tile = (64 if kind < PRODUCTS or not HAS_32_REGISTERS else 32) // PARTS
    n_panels = 0 if kind < PRODUCTS else whole_quads(n_features) // QUAD + 1
    sums = moment_rooms(n_components, n_features, kind)
    add_diagonal = add_squares if kind == SQUARES else add_first_moments
    return Accumulator(
        add=add_distances if kind == DISTANCES else enlist_strip,
        flush=add_products if kind >= PRODUCTS else add_diagonal,
        tile=tile,
        tables=None,
        scratch=(list_rooms(n_components, tile, dtype), panel_room((n_panels,), QUAD, tile, dtype)),
        sums=sums,
        collect=functools.partial(collect_moments, n_features, kind),
        work=sums.second.shape[1],
    )


def moment_rooms(n_components: int, n_features: int, kind: int) -> Sums:
    width = whole_quads(n_features)
    n_seconds = min(1, n_components) if kind == POOLED_PRODUCTS else n_components
    second = n_seconds, width if kind < PRODUCTS else width * (width + QUAD) // 2
    return Sums(Room((n_components,)), Room((n_components, width)), Room(second))


def collect_moments(n_features: int, kind: int, objective: float, sums: Sums) -> RawSums:
    """The sums without their padding, and with products as whole matrices."""
    first, second = sums.first[:, :n_features], sums.second
    second = second[:, :n_features] if kind < PRODUCTS else second.take(quad_layout(n_features), 1)
    return RawSums(objective, sums.counts, (first,) if kind == FIRST else (first, second))
