"""Whole fits on threads, where their passes are too short to share out."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any

import sklearn

from fastem._kernels.runtime.threads import fitting, serial_kernels, usable_threads
from fastem._kernels.runtime.turns import taking
from fastem._typing import T


def side_by_side(function: Callable[..., T], jobs: Sequence[tuple[Any, ...]]) -> list[T]:
    """`function(*job)` for each job, or the error of the first that fails.

    With fewer jobs than cores, they run one after another, and their passes share out the cores.
    """
    with fitting():
        if not 1 < (n_threads := usable_threads()) <= len(jobs):
            return [function(*job) for job in jobs]
        with serial_kernels():
            context, settings = contextvars.copy_context(), sklearn.get_config()
        waiting, turn = enumerate(jobs), threading.Lock()
        results: dict[int, T] = {}
        errors: dict[int, BaseException] = {}

        # An executor's futures would wake this thread for every job, which takes as long as one.
        def work() -> None:
            sklearn.set_config(**settings)
            for place, job in waiting:
                if min([*errors], default=place) < place:
                    return
                try:
                    with taking(turn):
                        results[place] = context.copy().run(function, *job)
                except BaseException as error:
                    errors[place] = error

        threads = [threading.Thread(target=work, name="fastem") for _ in range(n_threads)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as interrupt:  # jobs that have begun are left to end by themselves
            errors[-1] = interrupt
            raise
    if errors:
        raise errors[min(errors)]
    return [results[place] for place in range(len(jobs))]
