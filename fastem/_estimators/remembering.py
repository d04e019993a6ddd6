"""Parameters that have been checked and factored, kept for as long as the attributes are the same.

Users may assign attributes, or change them in place, so each call compares them with a copy. That
is far cheaper than preparing them. Nothing is kept on the estimator, which scoring must not change.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastem._typing import T

_MOST_BYTES = 2**28  # for one attribute. What is kept takes a few times as much memory.


class _Copy(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    contents: bytearray  # which can be compared with an array without copying that


def _is_same(value: Any, copy: Any) -> bool:
    if not isinstance(copy, _Copy):
        return type(value) is type(copy) and value == copy
    is_alike = type(value) is np.ndarray and (value.dtype, value.shape) == copy[:2]
    return is_alike and copy.contents == np.ascontiguousarray(value).data


def _copy(value: Any) -> Any:
    """Only text, numbers and plain arrays can be compared quickly and surely."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.nbytes <= _MOST_BYTES:
        return _Copy(value.dtype, value.shape, bytearray(np.ascontiguousarray(value).data))
    if value is None or isinstance(value, str | int | float | np.number):
        return value
    raise LookupError


def remembered(*others: str) -> Callable[[Callable[[Any], T]], Callable[[Any], T]]:
    """For a method that reads only `_parameter_attributes` and these other attributes."""

    def decorate(method: Callable[[Any], T]) -> Callable[[Any], T]:
        kept: dict[int, tuple[list[Any], T, Any]] = {}

        @functools.wraps(method)
        def recall(self: Any) -> T:
            values, key = list[Any](), id(self)
            for name in (*self._parameter_attributes, *others):
                value = getattr(self, name, None)
                values += value if type(value) is tuple else [value]
            entry = kept.get(key)
            if entry and len(values) == len(entry[0]) and all(map(_is_same, values, entry[0])):
                return entry[1]
            kept.pop(key, None)
            try:
                copies = [*map(_copy, values)]
            except LookupError:
                return method(self)
            found = method(self)
            kept[key] = copies, found, weakref.ref(self, lambda _: kept.pop(key, None))
            return found

        return recall

    return decorate
