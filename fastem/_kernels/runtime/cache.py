"""Compiled kernels on disk, in the user's cache folder.

Numba's own cache lies beside the package, and numbers its entries in an index that two processes
can corrupt. Here each entry is one file, named by a digest of all that its code depends on, and
with a checksum. So a file is either the right code or a miss.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import secrets
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import sigutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

from fastem._errors import unsupported_numba
from fastem._kernels.runtime.processor import PARTS, PORTABLE_TARGET, REGISTER_BYTES
from fastem._kernels.runtime.waiting import compiling

_CHECKSUM_BYTES = 32
_HOOKS = {"_reduce", "_rebuild", "load_overload", "save_overload"}


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@functools.cache
def digest_of_sources(folder: Path) -> str:
    return digest([path.read_bytes() for path in sorted(folder.rglob("*.py"))])


# An edit to any kernel may change any other's code, since they inline one another.
EDITION = digest(
    digest_of_sources(Path(__file__).parents[1]),
    (sys.version, numba.__version__, llvmlite.__version__, np.__version__),
    (numba.config.BOUNDSCHECK, repr(numba.config.OPT), PARTS, REGISTER_BYTES),
)
FOLDER = Path(numba.config.CACHE_DIR or user_cache_dir("fastem", False), f"fastem-{EDITION}")


class Cache(NullCache):
    """For one kernel, whose name must be its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def cache_path(self) -> str:
        return str(FOLDER)

    def attach(self, dispatcher: Any) -> None:
        has_hooks = {*dir(CompileResult), *dir(NullCache)} >= _HOOKS
        if type(getattr(dispatcher, "_cache", None)) is not NullCache or not has_hooks:
            raise unsupported_numba("caches compiled code")
        dispatcher._cache = self
        dispatcher.compile = functools.partial(self._compile, dispatcher, dispatcher.compile)

    def _compile(self, dispatcher: Any, load_or_compile: Any, signature: Any) -> Any:
        types = tuple(sigutils.normalize_signature(signature)[0])
        paths = self._paths(types, dispatcher.targetctx.codegen())
        if types in dispatcher.overloads or any(map(os.path.exists, paths)):
            return load_or_compile(signature)
        with global_compiler_lock, compiling(paths[0]):
            return load_or_compile(signature)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        types = tuple(sigutils.normalize_signature(signature)[0])
        for path in self._paths(types, context.codegen()):
            with contextlib.suppress(OSError):
                contents = path.read_bytes()
                checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
                if hashlib.sha256(payload).digest() == checksum:
                    saved_types, parts = pickle.loads(payload)
                    if saved_types == types:
                        return CompileResult._rebuild(context, *parts)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # it holds addresses in this process
            return
        types = tuple(sigutils.normalize_signature(signature)[0])
        payload, draft = dumps((types, compiled._reduce())), FOLDER / secrets.token_hex(8)
        with contextlib.suppress(OSError):
            FOLDER.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                draft.replace(self._paths(types, compiled.codegen)[0])
            finally:
                draft.unlink(missing_ok=True)

    def _paths(self, types: tuple[Any, ...], codegen: Any) -> list[Path]:
        """That of code for this very processor, and that of code from `precompile`."""
        system, *processor = codegen.magic_tuple()
        kinds = list(map(str, types))
        targets = processor, PORTABLE_TARGET
        return [FOLDER / f"{digest(self._name, kinds, system, *each)}.nbc" for each in targets]
