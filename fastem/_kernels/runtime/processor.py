"""Strip and tile sizes for the processor that Numba compiles for, and memory that suits it."""

import ctypes
import math
import platform

import numpy as np
from numba import config
from numba.core.codegen import get_host_cpu_features
from numpy.typing import DTypeLike

from fastem._typing import Array

_ASKED = config.CPU_FEATURES
_FEATURES = (get_host_cpu_features() if _ASKED is None else _ASKED).split(",")
HAS_32_REGISTERS = "+avx512f" in _FEATURES or platform.machine().lower() in ("aarch64", "arm64")

REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16

# The instructions that multiply bytes and sum the products, if there are any that we use.
_HAS_VNNI = ("+avx512vnni" if REGISTER_BYTES == 64 else "+avxvnni") in _FEATURES
_HAS_PAIRS = ("+avx512bw" if REGISTER_BYTES == 64 else "+avx2") in _FEATURES
BYTE_PRODUCTS = "vnni" if _HAS_VNNI else "pairs" if _HAS_PAIRS else None

# The levels of x86-64, each with what it adds. Every processor of a level has all that is listed.
_LEVELS = (
    ("x86-64", "sse sse2"),
    ("x86-64-v2", "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"),
    ("x86-64-v2", "avx"),
    ("x86-64-v3", "avx2 bmi bmi2 f16c fma lzcnt movbe xsave"),
    ("x86-64-v4", "avx512bw avx512cd avx512dq avx512f avx512vl"),
)


def _portable_target() -> tuple[str, str]:
    """LLVM's name and features for any processor with these vector instructions."""
    name, features = "generic", list[str]()
    for level, added in _LEVELS:
        wanted = [f"+{each}" for each in added.split()]
        if not set(wanted) <= set(_FEATURES):
            break
        name, features = level, features + wanted
    return name, ",".join(features)


PORTABLE_TARGET = _portable_target()

# A strip is as many rows as fill PARTS registers. Micro-kernels keep QUAD strips of running
# sums, which is half of the registers: enough to hide the latency of a multiply-add, with the
# other half left for operands.
PARTS = 4 if HAS_32_REGISTERS else 2
QUAD = 4  # features that a micro-kernel takes at once
WAYS = 8 // PARTS  # centres measured at once: each needs registers for its errors too

LINE_BYTES = 64


def strip_rows(dtype: DTypeLike) -> int:
    return PARTS * REGISTER_BYTES // np.dtype(dtype).itemsize


def strip_height(n_features: int) -> int:
    """Features in a packed strip. One is spare where whole strips would share their cache sets."""
    return n_features + (n_features % 16 == 0)


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An uninitialised array that starts on a cache line, so that no load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + LINE_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))  # `.ctypes` is slow
    return np.ndarray(shape, dtype, buffer, -address % LINE_BYTES)
