"""Whole fits on threads, where their passes are too short to share out."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastem._kernels.runtime.threads import fitting, serial_kernels, usable_threads
from fastem._typing import T


@contextlib.contextmanager
def side_by_side(
    function: Callable[..., T], jobs: Sequence[tuple[Any, ...]], is_worthwhile: bool = True
) -> Iterator[Iterator[T]]:
    """The result of `function(*job)` for each job, in order. Threads work ahead of the reader.

    Jobs that have not begun when the block ends never do, so they must change nothing.
    """
    with fitting():
        n_threads = min(usable_threads(), len(jobs)) if is_worthwhile else 1
        if n_threads < 2:
            yield (function(*job) for job in jobs)
            return
        with serial_kernels():
            context = contextvars.copy_context()
        pool = ThreadPoolExecutor(n_threads, "fastem")
        try:
            yield pool.map(lambda job: context.copy().run(function, *job), jobs)
        finally:
            pool.shutdown(cancel_futures=True)
