"""What goes on while a kernel compiles: a notice, and a lock that other processes wait at."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from pathlib import Path

_MOST_SECONDS = 300  # to wait for another process, which may have been suspended


@contextlib.contextmanager
def compiling(entry: Path) -> Iterator[None]:
    """For a kernel that should end up in this file. Whoever waited will then find it there."""
    import filelock  # which most processes never need, and is slow to import

    with contextlib.ExitStack() as undo:
        is_kept = False
        with contextlib.suppress(OSError):  # the folder may be read-only
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(entry.with_suffix(".lock"), timeout=0)
            with contextlib.suppress(filelock.Timeout):
                undo.enter_context(lock.acquire())
            is_kept = True
        _announce(is_kept)
        if is_kept and not lock.is_locked:
            with contextlib.suppress(OSError):
                undo.enter_context(lock.acquire(_MOST_SECONDS))
        if gc.isenabled():  # the compiler makes millions of objects, which all stay in use
            gc.disable()
            undo.callback(gc.enable)
        yield


@functools.cache
def _announce(is_kept: bool) -> None:
    if sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        when = "once" if is_kept else "in every process, since its cache folder cannot be written"
        print(
            f"fastem is compiling for some seconds. This happens {when}.",
            file=sys.stderr,
            flush=True,
        )
