"""The numbers inside parameters or statistics of any type: containers, records or plain objects."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastem._typing import Array, T

_NUMBERS = int, float, np.number, np.ndarray
_DEPTH = 6  # which ends cycles


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if callable(value):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def numbers_in(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Each number and array."""
    if isinstance(value, _NUMBERS):
        yield value
    elif depth:
        for part in _parts(value).values():
            yield from numbers_in(part, depth - 1)


def has_nan(value: Any) -> bool:
    return any(np.any(numbers != numbers) for numbers in numbers_in(value))


def _are_floats(numbers: Any) -> bool:
    return np.asarray(numbers).dtype.kind == "f"


def flattened(value: Any) -> Array:
    """The floats, as one vector."""
    arrays = map(np.asarray, filter(_are_floats, numbers_in(value)))
    return np.concatenate([[], *arrays], axis=None)


def unflattened(like: T, vector: Array) -> T:
    """A copy of `like` whose floats come from the vector."""
    start = 0

    def rebuild(value: Any, depth: int) -> Any:
        nonlocal start
        if isinstance(value, _NUMBERS):
            if not _are_floats(value):
                return value
            found = np.array(value, subok=True)
            start += found.size
            np.asarray(found)[...] = vector[start - found.size : start].reshape(found.shape)
            return found if isinstance(value, np.ndarray) else type(value)(found)
        before = start
        parts = {key: rebuild(part, depth - 1) for key, part in _parts(value).items() if depth}
        return value if start == before else _with_parts(value, parts)

    return rebuild(like, _DEPTH)


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **parts)
    twin = copy.copy(value)
    (twin if isinstance(twin, dict) else vars(twin)).update(parts)
    return twin
