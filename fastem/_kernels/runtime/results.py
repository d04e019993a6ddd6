"""How a routine's result is handed to Python, without running any Python.

Numba calls Python functions to make arrays and named tuples. A Ctrl-C that came during the routine
would be raised inside one of those, which Numba does not expect, and the process would crash.
"""

import copy
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import box, intrinsic, models, register_model

from fastem._kernels.runtime.references import Reference, read_fields
from fastem._kernels.runtime.simd import Typed


class _Result(types.Type):
    def __init__(self, kind: Any) -> None:
        self.kind = kind
        super().__init__(f"Result({kind})")


@register_model(_Result)
class _Model(models.StructModel):
    def __init__(self, manager: Any, own: _Result) -> None:
        super().__init__(manager, own, [("value", own.kind)])


@intrinsic
def as_result(_: Any, value: Any) -> Typed:
    own = _Result(value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        found = context.make_helper(builder, own)
        found.value = values[0]
        return impl_ret_borrowed(context, builder, own, found._getvalue())

    return own(value), emit


@box(_Result)
def _(own: _Result, value: Any, c: Any) -> Any:
    api = copy.copy(c.pyapi)

    def constant(thing: Any) -> Any:
        """A new reference to an object that is kept with the compiled function."""
        found = c.env_manager.read_const(c.env_manager.add_const(thing))
        api.incref(found)
        return found

    def boxed(kind: Any, part: Any) -> Any:
        if isinstance(kind, Reference):
            kind, part = kind.contents, read_fields(c.context, c.builder, kind, part)
        if not isinstance(kind, types.BaseTuple):
            c.context.nrt.incref(c.builder, kind, part)  # which boxing uses up
            return api.from_native_value(kind, part, c.env_manager)
        items = [*map(boxed, kind, cgutils.unpack_tuple(c.builder, part))]
        arguments = constant(getattr(kind, "instance_class", tuple)), api.tuple_pack(items)
        found = api.call_function_objargs(make := constant(tuple.__new__), arguments)
        for each in (make, *arguments, *items):
            api.decref(each)
        return found

    api.serialize_object, api.unserialize = lambda thing: thing, constant
    result = boxed(own.kind, c.builder.extract_value(value, 0))
    c.context.nrt.decref(c.builder, own, value)
    return result
