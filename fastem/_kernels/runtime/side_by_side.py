"""Whole fits on threads, where their passes are too short to share out."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastem._kernels.runtime.threads import fitting, serial_kernels, usable_threads
from fastem._kernels.runtime.turns import taking
from fastem._typing import T

_BATCHES_PER_THREAD = 16  # enough to even out unequal jobs


def side_by_side(function: Callable[..., T], jobs: Sequence[tuple[Any, ...]]) -> list[T]:
    """`function(*job)` for each job, or the error of the first that fails.

    With fewer jobs than cores, they run one after another, and their passes share out the cores.
    """
    with fitting():
        if not 1 < (n_threads := usable_threads()) <= len(jobs):
            return [function(*job) for job in jobs]
        with serial_kernels():
            context = contextvars.copy_context()
        turn, has_ended = threading.Lock(), threading.Event()
        size = max(1, len(jobs) // (_BATCHES_PER_THREAD * n_threads))

        def run(job: tuple[Any, ...]) -> T:
            with taking(turn):
                return context.copy().run(function, *job)

        def run_batch(first: int) -> list[T]:
            return [run(job) for job in jobs[first : first + size] if not has_ended.is_set()]

        pool = ThreadPoolExecutor(n_threads, "fastem")
        try:
            batches = pool.map(run_batch, range(0, len(jobs), size))
            return [each for batch in batches for each in batch]
        finally:
            has_ended.set()
            pool.shutdown(wait=False)  # Ctrl-C does not wait for the jobs that have begun
