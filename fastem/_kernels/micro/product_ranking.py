"""Each row's nearest centre by the product form, with a proof that rounding did not choose it.

About a common origin, ‖x − c‖² = ‖x‖² + ‖c‖² − 2 x · c, which takes half the operations of
subtracting first. Its rounding error is at most s (‖x‖ + ‖c‖)², where s is `rounding_slack`. Since
‖c‖ ≤ ‖x‖ + ‖x − c‖, that is at most s (8 ‖x‖² + 2 ‖x − c‖²), whatever the other centres are.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.products import in_quads, product, whole_quads
from fastem._kernels.micro.ranking import enter_rank, middle_of, rounding_slack
from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.processor import QUAD
from fastem._kernels.runtime.simd import any_lane, fill, fma, load, store, where
from fastem._typing import Array, Vector

# A square within this factor of 1 is far from float32's overflow and underflow.
_RANGE = 1e30


class ProductTables(NamedTuple):
    origin: Array  # (D,)
    quads: Array  # −2 (centres − origin)ᵀ, `in_quads`
    squares: Array  # ‖centres − origin‖², and then ∞ to fill the last quad

    @classmethod
    def of(cls, centres: Array) -> "ProductTables":
        origin = middle_of(centres)
        squares = np.full(whole_quads(len(centres)), np.inf, centres.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            centred = (centres - origin).astype(np.float64)
            squares[: len(centres)] = np.vecdot(centred, centred)
            return cls(origin, in_quads(-2 * centred.T).astype(centres.dtype), squares)

    @classmethod
    def blank(cls, centres: Array) -> "ProductTables":
        """With no quads, for a pass that measures every centre."""
        origin = np.empty(0, centres.dtype)
        return cls(origin, origin.reshape(0, 0, QUAD), origin)


@inlined
def rank_by_products(
    strip: Array, centres: Array, tables: ProductTables, centred: Array, labels: Array
) -> bool:
    """Write each row's label, and say whether all are sure to be right. `centred` is scratch."""
    square = fill(strip, 0)
    for j in range(len(tables.origin)):
        error = load(strip, j) - tables.origin[j]
        store(centred, j, error)
        square = fma(error, error, square)
    ranks = fill(strip, 0), fill(strip, np.inf), fill(strip, np.inf)
    for b in range(len(tables.quads)):
        found = product(centred, tables.quads[b], None, None, None)
        for i in range(QUAD):
            k = b * QUAD + i
            ranks = enter_rank(ranks, k, found[i] + tables.squares[np.uintp(k)])
    label, best, second = ranks
    store(labels, 0, label)
    doubt = (20 * square + 4 * second) * rounding_slack(centres) + 1 / _RANGE
    return not any_lane(where(second - best > doubt, square, np.inf) > _RANGE)


@inlined
def measure_own(strip: Array, centres: Array, labels: Array, own: Array) -> Vector:
    """Each row's squared distance from the centre that it is labelled with. `own` is scratch."""
    for lane in range(len(labels)):
        centre = centres[np.uintp(labels[lane])]
        for j in range(len(centre)):
            own[j, lane] = centre[j]
    found = fill(strip, 0)
    for j in range(centres.shape[1]):
        error = load(strip, j) - load(own, j)
        found = fma(error, error, found)
    return found
