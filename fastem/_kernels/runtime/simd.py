"""A vector type for Numba, so that one Python source serves AVX-512, AVX2, NEON and SSE2.

Lanes are rows of the data. A vector is either a whole strip, which LLVM spreads over `PARTS`
registers, or one part of a strip: a single register. Arithmetic and comparisons use Python's
operators, and a scalar operand is broadcast in the vector's own precision.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.processor import PARTS, REGISTER_BYTES
from fastem._typing import Vector

# What an intrinsic's typing function returns: its signature and its code generator.
Typed = tuple[Any, Callable[..., Any]]


class VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def registers(dtype: Any, count: int) -> VectorType:
    return VectorType(dtype, count * REGISTER_BYTES * 8 // dtype.bitwidth)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    order = ir.Constant(ir.VectorType(cgutils.int32_t, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, order)


def broadcast(context: Any, builder: Any, value: Any, kind: Any, vector: VectorType) -> Any:
    """`value`, a scalar or a shorter vector, repeated to fill `vector`."""
    if not isinstance(kind, VectorType):
        scalar = context.cast(builder, value, kind, vector.dtype)
        blank = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
        value = builder.insert_element(blank, scalar, cgutils.int32_t(0))
    return shuffle(builder, value, value, [i % value.type.count for i in range(vector.lanes)])


def _widest(*kinds: Any) -> Any:
    vectors = [kind for kind in kinds if isinstance(kind, VectorType)]
    return max(vectors, key=lambda vector: vector.lanes, default=None)


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    vector = _widest(*kinds)
    return [broadcast(context, builder, *pair, vector) for pair in zip(values, kinds, strict=True)]


def call_named(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Declare the function of this name, which returns the LLVM type `result`, and call it."""
    prototype = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)


def call_llvm(name: str, builder: Any, *operands: Any) -> Any:
    """Call one of LLVM's intrinsics whose operands and result are vectors of one type."""
    vector = operands[0].type
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return call_named(builder, name, vector, *operands)


# a·b + c, fused where the processor can
emit_fma = functools.partial(call_llvm, "fmuladd")


# Memory


def address(builder: Any, start: Any, index: Any, element: Any) -> Any:
    """That of the `index`-th element of this LLVM type, as a pointer with no type of its own."""
    found = builder.gep(start, [index], source_etype=element)
    found.type = ir.PointerType()
    return found


def _number(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return address(builder, array.data, index, context.get_data_type(kind.dtype))


def _pointer(context: Any, builder: Any, kind: Any, vector: Any, array: Any, slot: Any) -> Any:
    """The address of vector number `slot` in a contiguous array of any shape."""
    assert (kind.layout, kind.dtype) == ("C", vector.dtype), f"no {vector} in {kind}"
    array = context.make_array(kind)(context, builder, array)
    lanes = cgutils.intp_t(vector.lanes)
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, slot, builder.sdiv(array.nitems, lanes))
    return _number(context, builder, kind, array, builder.mul(slot, lanes))


def _loader(count: int) -> Any:
    @intrinsic
    def load(_: Any, array: Any, slot: Any) -> Typed:
        vector = registers(array.dtype, count)

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            pointer = _pointer(context, builder, array, vector, *values)
            return builder.load(pointer, align=4, typ=context.get_value_type(vector))

        return vector(array, types.intp), emit

    return load


def _filler(count: int) -> Any:
    @intrinsic
    def fill(_: Any, like: Any, value: Any) -> Typed:
        vector = registers(like.dtype, count)

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return broadcast(context, builder, values[1], value, vector)

        return vector(like, value), emit

    return fill


# load(array, i) is the array's i-th strip, and load_part(array, i) its i-th register.
load, load_part = _loader(PARTS), _loader(1)
# fill(like, value) has `value` in every lane, in the precision of an array or a vector.
fill, fill_part = _filler(PARTS), _filler(1)


@intrinsic
def lanes_in(_: Any, like: Any) -> Typed:
    """The lanes of a strip in this array's precision, as a constant that loops can unroll by."""
    return types.intp(like), lambda *_: cgutils.intp_t(registers(like.dtype, PARTS).lanes)


@intrinsic
def store(_: Any, array: Any, slot: Any, vector: Any) -> Typed:
    """The inverse of `load` or `load_part`, according to the vector's length."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, array, vector, *values[:2]), align=4)

    return types.void(array, types.intp, vector), emit


def _strided(context: Any, builder: Any, kind: Any, values: Any, lanes: int) -> list[Any]:
    """The addresses of `lanes` numbers, for the values array, start and step."""
    array, (start, step) = context.make_array(kind)(context, builder, values[0]), values[1:3]
    places = [builder.add(start, builder.mul(step, cgutils.intp_t(i))) for i in range(lanes)]
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, places[-1], array.nitems)
    return [_number(context, builder, kind, array, place) for place in places]


def _converted(context: Any, builder: Any, value: Any, old: Any, new: Any) -> Any:
    if old == new:
        return value
    convert = builder.fpext if new == types.float64 else builder.fptrunc
    convert = builder.fptosi if isinstance(new, types.Integer) else convert
    return convert(value, context.get_value_type(VectorType(new, value.type.count)))


@intrinsic
def gather(_: Any, array: Any, start: Any, step: Any, like: Any) -> Typed:
    """A strip in the precision of `like`, from every `step`-th number of a contiguous array."""
    vector = registers(like.dtype, PARTS)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        found = context.get_value_type(VectorType(array.dtype, vector.lanes))(ir.Undefined)
        for lane, place in enumerate(_strided(context, builder, array, values, vector.lanes)):
            number = builder.load(place, typ=found.type.element)
            found = builder.insert_element(found, number, cgutils.int32_t(lane))
        return _converted(context, builder, found, array.dtype, like.dtype)

    return vector(array, types.intp, types.intp, like), emit


@intrinsic
def scatter(_: Any, array: Any, start: Any, step: Any, vector: Any) -> Typed:
    """The inverse of `gather`. The array may also hold integers."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        found = _converted(context, builder, values[3], vector.dtype, array.dtype)
        for lane, place in enumerate(_strided(context, builder, array, values, vector.lanes)):
            builder.store(builder.extract_element(found, cgutils.int32_t(lane)), place)

    return types.void(array, types.intp, types.intp, vector), emit


@intrinsic
def transpose(_: Any, source: Any, start: Any, step: Any, target: Any, slot: Any) -> Typed:
    """Turn a square of numbers, as wide as a register, whose rows lie `step` apart in `source`.

    Its columns go to register `slot` of `target`, and to the same part of the strips after it.
    """
    register = registers(target.dtype, 1)
    width = register.lanes

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        array = context.make_array(source)(context, builder, values[0])
        row_type = context.get_value_type(VectorType(source.dtype, width))
        rows = []
        for row in range(width):
            first = builder.add(values[1], builder.mul(values[2], cgutils.intp_t(row)))
            if context.enable_boundscheck:
                last = builder.add(first, cgutils.intp_t(width - 1))
                cgutils.do_boundscheck(context, builder, last, array.nitems)
            pointer = _number(context, builder, source, array, first)
            found = builder.load(pointer, align=4, typ=row_type)
            rows.append(_converted(context, builder, found, source.dtype, target.dtype))
        for span in (1 << level for level in range(width.bit_length() - 1)):
            lower = [lane - span + width if lane & span else lane for lane in range(width)]
            rows = [
                shuffle(
                    builder, rows[i & ~span], rows[i | span], [lane + (i & span) for lane in lower]
                )
                for i in range(width)
            ]
        for column, vector in enumerate(rows):
            place = builder.add(values[4], cgutils.intp_t(column * PARTS))
            pointer = _pointer(context, builder, target, register, values[3], place)
            builder.store(vector, pointer, align=4)

    return types.void(source, types.intp, types.intp, target, types.intp), emit


@intrinsic
def prefetch(_: Any, array: Any, byte: Any) -> Typed:
    """Start to fetch the cache line at this offset, which may lie past the array's end."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        start = context.make_array(array)(context, builder, values[0]).data
        place = address(builder, start, values[1], cgutils.int8_t)
        options = [cgutils.int32_t(value) for value in (0, 3, 1)]  # read, keep, data
        call_named(builder, "llvm.prefetch.p0", ir.VoidType(), place, *options)

    return types.void(array, types.intp), emit


# Lane by lane


def _define_operator(function: Any, instruction: Callable[..., Any], compares: bool) -> None:
    @type_callable(function)
    def infer(_: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            vector = _widest(left, right)
            return VectorType(types.boolean, vector.lanes) if vector and compares else vector

        return result

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    @lower_builtin(function, types.Number, VectorType)
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return instruction(builder, *_operands(context, builder, signature.args, values))


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _function in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define_operator(_function, getattr(ir.IRBuilder, _instruction), compares=False)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _name), _comparison(_symbol), compares=True)


def _lanewise(instruction: Callable[..., Any], *kinds: Any) -> Typed:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return instruction(builder, *_operands(context, builder, kinds, values))

    return _widest(*kinds)(*kinds), emit


def _chooser(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Typed:
    return _lanewise(emit_fma, a, b, c)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Typed:
    """The larger in each lane; `b` where either is NaN."""
    return _lanewise(_chooser(">"), a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Typed:
    """The smaller in each lane; `b` where either is NaN."""
    return _lanewise(_chooser("<"), a, b)


@intrinsic
def sqrt(_: Any, x: Any) -> Typed:
    return _lanewise(functools.partial(call_llvm, "sqrt"), x)


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Typed:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.select(values[0], *_operands(context, builder, (a, b), values[1:]))

    return _widest(a, b)(mask, a, b), emit


# Across lanes


@inlined
def any_lane(mask: Vector) -> bool:
    return lane_bits(mask) != 0


def split(builder: Any, value: Any, lanes: int) -> list[Any]:
    starts = range(0, value.type.count, lanes)
    return [shuffle(builder, value, value, range(start, start + lanes)) for start in starts]


@intrinsic
def lane_bits(_: Any, mask: Any) -> Typed:
    """A mask as an integer, with lane i in bit i."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), emit


def _fold(builder: Any, value: Any, instruction: Callable[..., Any], lanes: int = 1) -> Any:
    while value.type.count > lanes:
        value = instruction(builder, *split(builder, value, value.type.count // 2))
    return builder.extract_element(value, cgutils.int32_t(0)) if lanes == 1 else value


@intrinsic
def fold(_: Any, vector: Any) -> Typed:
    """The sum of a strip's registers."""
    register = registers(vector.dtype, 1)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _fold(builder, values[0], ir.IRBuilder.fadd, register.lanes)

    return register(vector), emit


def _in_float64(builder: Any, value: Any) -> Any:
    return builder.fpext(value, ir.VectorType(ir.DoubleType(), value.type.count))


@intrinsic
def total(_: Any, vector: Any) -> Typed:
    """The sum of the lanes, taken in float64."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _fold(builder, _in_float64(builder, values[0]), ir.IRBuilder.fadd)

    return types.float64(vector), emit


def _extreme(symbol: str) -> Any:
    @intrinsic
    def extreme(_: Any, vector: Any) -> Typed:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return _fold(builder, values[0], _chooser(symbol))

        return vector.dtype(vector), emit

    return extreme


smallest, largest = _extreme("<"), _extreme(">")


@intrinsic
def add_totals(_: Any, sums: Any, start: Any, vectors: Any) -> Typed:
    """Add the total of each register in the tuple `vectors` to the float64 `sums[start:]`.

    Every vector's first register comes first, then every vector's second, and so on. Registers
    are folded in pairs, which takes a third of the work of folding each alone. `start` counts
    from the array's first element, and is a multiple of the number of registers.
    """
    lanes = registers(vectors.dtype.dtype, 1).lanes
    count = vectors.count * vectors.dtype.lanes // lanes

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        parts = [split(builder, each, lanes) for each in cgutils.unpack_tuple(builder, values[2])]
        folded = [register for group in zip(*parts, strict=True) for register in group]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(folded[::2], folded[1::2] or folded, strict=True)
            folded = [
                builder.fadd(*(shuffle(builder, a, b, range(i, 2 * lanes, 2)) for i in (0, 1)))
                for a, b in pairs
            ]
        width = min(count, lanes)
        for index, register in enumerate(folded):
            slot = builder.add(
                builder.udiv(values[1], values[1].type(width)), values[1].type(index)
            )
            target = _pointer(
                context, builder, sums, VectorType(sums.dtype, width), values[0], slot
            )
            totals = _in_float64(builder, shuffle(builder, register, register, range(width)))
            earlier = builder.load(target, align=8, typ=totals.type)
            builder.store(builder.fadd(earlier, totals), target, align=8)

    return types.void(sums, types.intp, vectors), emit
