"""Named tuples that compiled code holds by reference, and whose `jitable` methods it can call.

Numba passes a tuple by value, and counts a reference to each of its arrays whenever it does. For
nested ones, that counting is slow both to run and to compile.
"""

import functools
import zlib
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, impl_ret_new_ref
from numba.core.typing import templates
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from fastem._kernels.runtime.simd import address
from fastem._kernels.runtime.subroutines import TEMPLATES

Class = TypeVar("Class", bound=type)


def by_reference(kind: Class) -> Class:
    """Compiled code reads its fields by name: it cannot unpack one, nor leave any field out."""
    names = {name: getattr(kind, name) for name in ("__module__", "__doc__", "__qualname__")}
    found: Any = _Marked(kind.__name__, (kind,), {"__slots__": (), **names})

    @typeof_impl.register(found)
    def _(value: Any, context: Any) -> Any:
        return Reference(found, tuple(typeof_impl(each, context) for each in value))

    @lower_builtin(found, types.VarArg(types.Any))
    def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        own = signature.return_type
        contents = context.make_tuple(builder, own.contents, values)
        context.nrt.incref(builder, own.contents, contents)
        return impl_ret_new_ref(context, builder, own, _allocate(context, builder, own, contents))

    return found


class _Marked(type):
    """A class of its own for these classes, so that Numba does not take them for plain tuples."""


class Reference(types.Type):
    def __init__(self, kind: Any, fields: tuple[Any, ...]) -> None:
        self.kind, self.contents = kind, types.BaseTuple.from_types(fields, kind)
        # The name is part of every function's that takes one, so it is kept short.
        super().__init__(f"{kind.__name__}_{zlib.crc32(str(self.contents).encode()):x}")

    @property
    def key(self) -> Any:
        return self.contents


@register_model(Reference)
class _Model(models.StructModel):
    def __init__(self, manager: Any, own: Reference) -> None:
        super().__init__(
            manager, own, [("meminfo", types.MemInfoPointer(types.byte)), ("data", types.voidptr)]
        )


@typeof_impl.register(_Marked)
def _(kind: Any, _: Any) -> Any:
    return _constructor(kind)


@functools.cache
def _constructor(kind: Any) -> Any:
    class Template(templates.AbstractTemplate):
        key = kind

        def generic(self, given: tuple[Any, ...], keywords: Any) -> Any:
            fields = tuple(map(types.unliteral, given))
            return Reference(kind, fields)(*fields) if len(fields) == len(kind._fields) else None

    return types.Function(Template)


def _allocate(context: Any, builder: Any, own: Reference, contents: Any) -> Any:
    """It takes over the references that the contents hold, and gives them up when it is freed."""
    prototype = ir.FunctionType(
        ir.VoidType(), [cgutils.voidptr_t, cgutils.intp_t, cgutils.voidptr_t]
    )
    release = cgutils.get_or_insert_function(builder.module, prototype, f"release_{own.name}")
    if release.is_declaration:
        release.linkage, inner = "linkonce_odr", ir.IRBuilder(release.append_basic_block())
        held = inner.load(_start(inner, release.args[0]), typ=contents.type)
        context.nrt.decref(inner, own.contents, held)
        inner.ret_void()
    size = cgutils.intp_t(context.get_abi_sizeof(contents.type))
    found = context.make_helper(builder, own)
    found.meminfo = context.nrt.meminfo_alloc_dtor_unchecked(builder, size, release)
    found.data = context.nrt.meminfo_data(builder, found.meminfo)
    builder.store(contents, _start(builder, found.data))
    return found._getvalue()


def _start(builder: Any, pointer: Any) -> Any:
    return address(builder, pointer, cgutils.intp_t(0), cgutils.int8_t)


def read_fields(context: Any, builder: Any, own: Reference, value: Any) -> Any:
    """LLVM loads only the fields that are used."""
    data = _start(builder, builder.extract_value(value, 1))
    return builder.load(data, typ=context.get_value_type(own.contents))


@infer_getattr
class _Members(templates.AttributeTemplate):
    key = Reference

    def generic_resolve(self, own: Reference, name: str) -> Any:
        if name in own.kind._fields:
            return own.contents[own.kind._fields.index(name)]
        template = TEMPLATES.get(getattr(own.kind, name, None))
        return template and types.BoundFunction(template, own)


@lower_getattr_generic(Reference)
def _(context: Any, builder: Any, own: Reference, value: Any, name: str) -> Any:
    index = own.kind._fields.index(name)
    field = builder.extract_value(read_fields(context, builder, own, value), index)
    return impl_ret_borrowed(context, builder, own.contents[index], field)


@unbox(Reference)
def _(own: Reference, value: Any, c: Any) -> Any:
    contents = c.unbox(own.contents, value)
    return NativeValue(_allocate(c.context, c.builder, own, contents.value), contents.is_error)
