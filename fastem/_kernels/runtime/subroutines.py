"""Functions that compiled code calls, translated once and optimised only inside their kernel.

Numba's `register_jitable` optimises each function and makes machine code of it, and does both again
in every caller up to the kernel. A first call would spend most of its wait on that.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin

Compiled = Callable[..., Any]

TEMPLATES: dict[Any, Any] = {}


class UnoptimisedFunctions(JITCodeLibrary):
    """It skips the optimisation of each function as that is added."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _Unfinished(UnoptimisedFunctions):
    """LLVM's form of one function, which is only ever linked into a kernel's."""

    attributes: tuple[str, ...] = ()  # LLVM's, for the function

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                function.attributes.update(self.attributes)
        super().add_ir_module(module)

    def finalize(self) -> None:
        self._finalized = True

    @functools.cached_property
    def with_callees(self) -> list[Any]:
        """Each comes after all of its callers, since the linker drops what nothing has called."""
        found = [self]
        for each in dict.fromkeys(self._linking_libraries):
            found += getattr(each, "with_callees", [each])
        return _last_of_each(found)


def _last_of_each(libraries: list[Any]) -> list[Any]:
    return list(dict.fromkeys(libraries[::-1]))[::-1]


def define(name: Compiled, source: Compiled, *attributes: str, **options: Any) -> None:
    """In compiled code, let a call of `name` run `source`. It takes arguments only by position."""

    @functools.cache
    def translate(kinds: tuple[Any, ...]) -> Any:
        context, flags = cpu_target.target_context, compiler.Flags()
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        library = _Unfinished(context.codegen(), source.__qualname__)
        library.attributes = attributes
        return compiler.compile_extra(
            cpu_target.typing_context, context, source, kinds, None, flags, {}, library
        )

    class Template(templates.AbstractTemplate):
        key = staticmethod(name)

        def generic(self, kinds: tuple[Any, ...], keywords: Any) -> Any:
            owner, kinds = getattr(self, "this", None), tuple(map(types.unliteral, kinds))
            found = translate(kinds if owner is None else (owner, *kinds))
            return templates.signature(found.signature.return_type, *kinds, recvr=owner)

    @lower_builtin(name, types.VarArg(types.Any))
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        found = translate(tuple(signature.args))
        context.add_linking_libs(found.library.with_callees)
        # An earlier call may be optimised away, so what the two share must come after this one.
        linked = context.active_code_library._linking_libraries
        linked[:] = _last_of_each(linked)
        return context.call_internal(builder, found.fndesc, signature, values)

    templates.infer_global(name, types.Function(Template))
    TEMPLATES[name] = Template
