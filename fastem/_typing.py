"""Type aliases shared by every layer."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Seed: TypeAlias = int | np.random.RandomState | None
T = TypeVar("T")

# A value of `simd.VectorType`. It exists only inside compiled code.
Vector: TypeAlias = Any
