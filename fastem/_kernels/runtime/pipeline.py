"""How LLVM finishes a routine: as one module, optimised once, with cheap reference counts."""

from typing import Any

import llvmlite.binding as llvm
from numba.core.compiler import Compiler

from fastem._kernels.runtime.subroutines import UnoptimisedFunctions

# Numba counts references atomically, which is slow. No other thread can see a routine's arrays,
# since even its arguments get counts of their own. A count is the first word of its record.
_PLAIN_COUNTS = """
declare void @NRT_MemInfo_call_dtor(ptr)

define void @NRT_incref(ptr %record) noinline {
    %is_null = icmp eq ptr %record, null
    br i1 %is_null, label %done, label %count
count:
    %before = load i64, ptr %record
    %after = add i64 %before, 1
    store i64 %after, ptr %record
    br label %done
done:
    ret void
}

define void @NRT_decref(ptr %record) noinline {
    %is_null = icmp eq ptr %record, null
    br i1 %is_null, label %done, label %count
count:
    %before = load i64, ptr %record
    %after = sub i64 %before, 1
    store i64 %after, ptr %record
    %is_last = icmp eq i64 %after, 0
    br i1 %is_last, label %free, label %done
free:
    call void @NRT_MemInfo_call_dtor(ptr %record)
    br label %done
done:
    ret void
}
"""


class _Library(UnoptimisedFunctions):
    def _optimize_final_module(self) -> None:
        module, counts = self._final_module, llvm.parse_assembly(_PLAIN_COUNTS)
        counts.triple, counts.data_layout = module.triple, module.data_layout
        module.link_in(counts)
        for function in module.functions:  # so that no other module's code stands in for them
            is_private = function.name in ("NRT_incref", "NRT_decref")
            if is_private or function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = llvm.Linkage.internal
        manager, builder = self._codegen._module_pass_manager(opt=2)
        manager.run(module, builder)


class RoutinePipeline(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)
