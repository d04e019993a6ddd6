"""Memory for kernels, which allocate nothing: each pass declares what it needs, as `Room`s."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from fastem._kernels.runtime.processor import strip_rows
from fastem._kernels.runtime.simd import Typed
from fastem._typing import T


class Room(NamedTuple):
    """An array that is yet to be allocated. Rooms may be nested in tuples, named or not."""

    shape: tuple[int, ...]
    dtype: DTypeLike = np.float64
    is_zeroed: bool = False


def vectors(*shape: int, dtype: DTypeLike = np.float64) -> Room:
    """Room for an array of vectors, each of which has a lane for every row of a strip."""
    return Room((*shape, strip_rows(dtype)), dtype)


def each(function: Callable[[Any], Any], nested: Any) -> Any:
    """The results for every room or array, in tuples that are nested as those were."""
    if type(nested) in (Room, np.ndarray):
        return function(nested)
    return getattr(nested, "_make", tuple)([each(function, part) for part in nested])


@functools.lru_cache(maxsize=64)
def bytes_in(rooms: Any) -> int:
    if isinstance(rooms, Room):
        return math.prod(rooms.shape) * np.dtype(rooms.dtype).itemsize
    return sum(map(bytes_in, rooms))


def add_slabs(sums: Any) -> Any:
    """The totals of `Schedule.accumulators`. The slabs' order is fixed, so the rounding is too."""
    return each(lambda array: array.sum(axis=0) if len(array) > 1 else array[0], sums)


def only_wanted(kind: type[T], rows: tuple[Room, ...], n_rows: int, *wanted: str) -> T:
    """A named tuple of outputs, given room for one row of each. Those not wanted get no rows."""
    fields = zip(kind._fields, rows, strict=True)  # type: ignore[attr-defined]
    return kind(
        *(np.empty((n_rows * (name in wanted), *row.shape), row.dtype) for name, row in fields)
    )


@intrinsic
def part_of(_: Any, arrays: Any, index: Any) -> Typed:
    """One thread's or one slab's part of each array, in tuples that are nested as those were."""

    def part_type(kind: Any) -> Any:
        if isinstance(kind, types.Array):
            return kind.copy(ndim=kind.ndim - 1)
        parts = [part_type(each) for each in kind]
        return types.BaseTuple.from_types(parts, getattr(kind, "instance_class", None))

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def part(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                getitem = context.get_function(operator.getitem, part_type(kind)(kind, types.uintp))
                return getitem(builder, (value, values[1]))
            parts = map(part, kind, cgutils.unpack_tuple(builder, value))
            return context.make_tuple(builder, part_type(kind), list(parts))

        return part(arrays, values[0])

    return part_type(arrays)(arrays, types.uintp), emit
