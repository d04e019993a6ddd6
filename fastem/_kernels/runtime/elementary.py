"""exp2 and log on vectors. Their errors are no more than rounding the argument would cause."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import DTypeLike

from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.simd import Typed, emit_fma
from fastem._typing import Array


def exp_limit(dtype: DTypeLike) -> float:
    """The least exponent that a softmax keeps. Its odds are just above the subnormals."""
    return math.log(np.finfo(dtype).tiny) + 1


class _Emitter:
    """Constants, bit patterns and polynomials for one vector type."""

    def __init__(self, builder: Any, vector: Any) -> None:
        self.builder, self.floats = builder, vector
        self.info = np.finfo(np.float32 if vector.element == ir.FloatType() else np.float64)
        self.integers = ir.VectorType(ir.IntType(self.info.bits), vector.count)
        self.mantissa_bits = self.integers([self.info.nmant] * vector.count)
        # Adding this leaves a number's nearest integer in the low bits of the sum.
        self.rounder = self.constant(1.5 * 2.0**self.info.nmant)

    def constant(self, value: float) -> Any:
        return self.floats([float(value)] * self.floats.count)

    def to_bits(self, value: Any) -> Any:
        return self.builder.bitcast(value, self.integers)

    def from_bits(self, bits: Any) -> Any:
        return self.builder.bitcast(bits, self.floats)

    def polynomial(self, coefficients: Any, x: Any) -> Any:
        """Even and odd terms are summed apart, which halves the chain of dependent steps."""
        square, halves = self.builder.fmul(x, x), []
        for terms in (coefficients[1::2], coefficients[::2]):
            result = self.constant(terms[-1])
            for term in terms[-2::-1]:
                result = emit_fma(self.builder, result, square, self.constant(term))
            halves.append(result)
        return emit_fma(self.builder, x, *halves)


def _economised(taylor: list[float], low: float, high: float, terms: int) -> list[float]:
    """A series cut to `terms` terms, with the error spread evenly over [low, high]."""
    tail = Polynomial([0.0] * terms + taylor[terms:]).convert(domain=[low, high], kind=Chebyshev)
    return list((Polynomial(taylor[:terms]) + tail.truncate(terms).convert(kind=Polynomial)).coef)


@inlined
def vanishing_power(like: Array) -> float:
    """The one argument for which `exp2` gives zero, in this array's precision."""
    return -127.0 if like.itemsize == 4 else -1023.0


@intrinsic
def exp2(_: Any, x: Any) -> Typed:
    """2^x, where x log 2 is from `exp_limit` to 0. Other lanes get rubbish."""
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(1, 17)]  # of (2^r − 1) / r
    series = [1.0, *_economised(taylor, -0.5, 0.5, 6 if x.dtype.bitwidth == 32 else 10)]

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # x = octaves + r, with r between −½ and ½
        make = _Emitter(builder, values[0].type)
        rounder = make.constant(1.5 * 2.0**make.info.nmant + make.info.maxexp - 1)  # with the bias
        rounded = builder.fadd(values[0], rounder)
        r = builder.fsub(values[0], builder.fsub(rounded, rounder))
        power = make.from_bits(builder.shl(make.to_bits(rounded), make.mantissa_bits))
        return builder.fmul(make.polynomial(series, r), power)

    return x(x), emit


@intrinsic
def log(_: Any, x: Any) -> Typed:
    """log(x) for positive, normal x. Other lanes get rubbish, which the caller masks."""
    taylor = [2 / (2 * n + 1) for n in range(14)]  # of log((1 + s) / (1 − s)) / s, in s²
    series = _economised(taylor, 0, 0.0295, 4 if x.dtype.bitwidth == 32 else 8)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # x = 2^octaves · mantissa, with the mantissa between √½ and √2
        make = _Emitter(builder, values[0].type)
        bits, one = make.to_bits(values[0]), make.constant(1)
        excess = builder.sub(bits, make.to_bits(make.constant(math.sqrt(0.5))))
        exponent = builder.ashr(excess, make.mantissa_bits)
        mantissa = make.from_bits(builder.sub(bits, builder.shl(exponent, make.mantissa_bits)))
        rounded = make.from_bits(builder.add(exponent, make.to_bits(make.rounder)))
        s = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
        fraction = builder.fmul(s, make.polynomial(series, builder.fmul(s, s)))
        octaves = builder.fsub(rounded, make.rounder)
        return emit_fma(builder, octaves, make.constant(math.log(2)), fraction)

    return x(x), emit
