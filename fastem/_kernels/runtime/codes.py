"""Vector operations on numbers that are stored in fewer bits than they are worked on in.

Here a vector's lanes are features, or centres. A *word* is 32 bits of codes: four bytes, whose
products one instruction sums, or a single float32 where there is no such instruction.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastem._kernels.runtime.processor import BYTE_PRODUCTS, REGISTER_BYTES
from fastem._kernels.runtime.simd import (
    Typed,
    address,
    broadcast,
    call_llvm,
    call_named,
    emit_fma,
    registers,
    shuffle,
    split,
)

_BYTE, _SHORT, _INT = (ir.IntType(bits) for bits in (8, 16, 32))

# A centre's bytes are unsigned: this is added to codes that lie between it and its negative.
# Without VNNI, two products are summed in 16 bits, which leaves a centre seven. With it they are
# the same, so that code from `precompile` can work beside a processor's own.
CENTRE_ZERO = 64
MOST_BYTE_FEATURES = 2**16  # more products than this could overflow their 32-bit sum


def _start(context: Any, builder: Any, kind: Any, array: Any, first: Any, n_bytes: Any) -> Any:
    """The address of some bytes of a contiguous array, counted from its `first`."""
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        last = builder.sub(builder.add(first, n_bytes), cgutils.intp_t(1))
        cgutils.do_boundscheck(context, builder, last, builder.mul(array.nitems, array.itemsize))
    return address(builder, array.data, first, _BYTE)


def _from_half(builder: Any, bits: Any) -> Any:
    """float16 as float32. Not every processor has an instruction for that."""
    count = bits.type.count
    integers, floats = ir.VectorType(_INT, count), ir.VectorType(ir.FloatType(), count)

    def masked(value: Any, mask: int) -> Any:
        return builder.and_(value, integers([mask] * count))

    moved = masked(builder.shl(builder.sext(bits, integers), integers([13] * count)), 0x8FFFE000)
    is_finite = builder.icmp_signed("<", masked(moved, 0x0F800000), integers([0x0F800000] * count))
    moved = builder.select(is_finite, moved, builder.or_(moved, integers([0x70000000] * count)))
    return builder.fmul(builder.bitcast(moved, floats), floats([2.0**112] * count))


@intrinsic
def load_stored(_: Any, data: Any, stored: Any, first: Any, count: Any, like: Any) -> Typed:
    """A register of the numbers from the `first`, in the precision of `like`.

    The bytes `data` hold numbers of the same type as `stored`, where uint16 stands for float16.
    Unless `count` is None, only that many are read, and the other lanes are zero.
    """
    vector, size = registers(like.dtype, 1), stored.bitwidth // 8

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind, lanes = ir.VectorType(context.get_data_type(stored), vector.lanes), vector.lanes
        n_read = cgutils.intp_t(lanes) if count == types.none else values[3]
        span = (builder.mul(each, cgutils.intp_t(size)) for each in (values[2], n_read))
        start = _start(context, builder, data, values[0], *span)
        if count == types.none:
            found = builder.load(start, align=1, typ=kind)
        else:
            limit = broadcast(context, builder, n_read, count, type(vector)(types.int32, lanes))
            mask = builder.icmp_signed("<", limit.type(list(range(lanes))), limit)
            name = f"llvm.masked.load.v{lanes}{kind.element.intrinsic_name}.p0"
            found = call_named(builder, name, kind, start, _INT(1), mask, kind(None))
        found = _from_half(builder, found) if stored == types.uint16 else found
        wanted = context.get_value_type(vector)
        if isinstance(found.type.element, ir.IntType):
            return (builder.sitofp if stored.signed else builder.uitofp)(found, wanted)
        convert = builder.fpext if like.dtype == types.float64 else builder.fptrunc
        return found if found.type == wanted else convert(found, wanted)

    return vector(data, stored, types.intp, count, like), emit


@intrinsic
def store_codes(_: Any, codes: Any, slot: Any, vector: Any) -> Typed:
    """Round a register to int8 or float32 `codes`, and return what those stand for."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        found, kind = values[2], ir.VectorType(context.get_data_type(codes.dtype), vector.lanes)
        if codes.dtype == types.int8:
            found = call_llvm("rint", builder, found)
            stored = builder.trunc(builder.fptosi(found, ir.VectorType(_INT, vector.lanes)), kind)
        else:
            stored = found if found.type == kind else builder.fptrunc(found, kind)
        size = cgutils.intp_t(vector.lanes * codes.dtype.bitwidth // 8)
        start = _start(context, builder, codes, values[0], builder.mul(values[1], size), size)
        builder.store(stored, start, align=1)
        return found

    return vector(codes, types.intp, vector), emit


def _add_byte_products(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """For registers of 32-bit integers."""
    bits = 8 * REGISTER_BYTES
    if BYTE_PRODUCTS == "vnni":
        name = f"llvm.x86.avx512.vpdpbusd.{bits}"
        return call_named(builder, name, sums.type, sums, unsigned, signed)
    pairs, quads = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    if bits == 512:
        pairs, quads = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
    shorts, in_bytes = ir.VectorType(_SHORT, bits // 16), ir.VectorType(_BYTE, bits // 8)
    operands = (builder.bitcast(each, in_bytes) for each in (unsigned, signed))
    found = call_named(builder, f"llvm.x86.{pairs}", shorts, *operands)
    found = call_named(builder, f"llvm.x86.{quads}", sums.type, found, shorts([1] * shorts.count))
    return builder.add(sums, found)


@intrinsic
def add_word_products(_: Any, sums: Any, words: Any, codes: Any, index: Any) -> Typed:
    """To each lane, add the product of its word with word `index` of `codes`.

    The `sums` of bytes are integers in the bits of a float32 vector, for `as_floats` to read.
    """

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        size = cgutils.intp_t(4)
        start = _start(context, builder, codes, values[2], builder.mul(values[3], size), size)
        word = builder.load(start, align=4, typ=ir.FloatType())
        operands = values[0], values[1], broadcast(context, builder, word, types.float32, sums)
        if codes.dtype == types.float32:
            return emit_fma(builder, *operands[1:], operands[0])
        integers = ir.VectorType(_INT, sums.lanes)
        parts = (
            split(builder, builder.bitcast(each, integers), REGISTER_BYTES // 4)
            for each in operands
        )
        found = [_add_byte_products(builder, *each) for each in zip(*parts, strict=True)]
        while len(found) > 1:
            pairs = zip(found[::2], found[1::2], strict=True)
            found = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        return builder.bitcast(found[0], values[0].type)

    return sums(sums, words, codes, types.intp), emit


@intrinsic
def as_floats(_: Any, sums: Any, codes: Any) -> Typed:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if codes.dtype == types.float32:
            return values[0]
        integers = builder.bitcast(values[0], ir.VectorType(_INT, sums.lanes))
        return builder.sitofp(integers, values[0].type)

    return sums(sums, codes), emit


@intrinsic
def are_bytes(_: Any, codes: Any) -> Typed:
    """A constant, so that the compiler drops the other kind's code."""
    return types.boolean(codes), lambda *_: cgutils.bool_t(codes.dtype == types.int8)
