"""Types shared by every layer."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Seed: TypeAlias = int | np.random.RandomState | None
T = TypeVar("T")
Params = TypeVar("Params")  # a model's parameters

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# A value of `simd.VectorType`. It exists only inside compiled code.
Vector: TypeAlias = Any

# An array that a pass is lent. Until it has been allocated, the same field holds a `scratch.Room`.
Buffer: TypeAlias = Any
