"""The one place for threads: how work is cut into slabs, and who runs them.

Slabs are fixed by the shapes alone, each has its own accumulators, and those are added in order.
So the bits of a result do not depend on the number of threads, nor on which thread took what.
"""

import contextlib
import contextvars
import functools
import math
import multiprocessing
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import joblib
import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from threadpoolctl import ThreadpoolController

from fastem._errors import BadIndexError
from fastem._kernels.runtime.closures import bind, call
from fastem._kernels.runtime.compiler import inlined, kernel
from fastem._kernels.runtime.processor import aligned
from fastem._kernels.runtime.scratch import Room, bytes_in, each
from fastem._kernels.runtime.simd import Typed
from fastem._kernels.runtime.turns import give_up_turn
from fastem._typing import Array

_MOST_SLABS = 256  # four each for 64 threads
SLAB_WORK = 2_000_000  # multiply-adds: enough to be worth waking a thread for
_MOST_ACCUMULATOR_BYTES = 2**30
# Outside a fit, the caller may use BLAS next, and our idle threads would spin in its way.
_LONE_WORK = 20_000_000
_SCRATCH_PADDING = 2**16  # bytes. A stride prefetcher runs many strides ahead, and crosses pages.
_MOST_LASTING_BYTES = 2**19
_WAVE_WORK = 4e9  # for one thread: a few tenths of a second. Ctrl-C acts between waves of slabs.


class Slab(NamedTuple):
    number: int  # selects its accumulators
    start: int
    stop: int
    thread: int  # selects its scratch


class Schedule:
    """A pass over `n_items` strips or rows, cut into slabs.

    `work` estimates the multiply-adds in the whole pass. Each slab needs `accumulator_bytes`,
    and together they should be small beside the `data_bytes` that the pass reads.
    """

    def __init__(
        self, n_items: int, work: float, accumulator_bytes: int = 1, data_bytes: int = 0
    ) -> None:
        affordable = max(8, max(data_bytes // 8, 2**20) // accumulator_bytes)
        affordable = min(affordable, _MOST_ACCUMULATOR_BYTES // accumulator_bytes)
        most = max(1, min(_MOST_SLABS, n_items, int(work // SLAB_WORK), affordable))
        self.n_items, self._work = n_items, work
        self.n_slabs = 1 << (most.bit_length() - 1)  # a power of two divides evenly among cores
        is_worthwhile = self.n_slabs > 1 and (work > _LONE_WORK or _fit_threads.get() > 0)
        self.n_threads = min(self.n_slabs, usable_threads()) if is_worthwhile else 1

    def scratch(self, rooms: Any) -> Any:
        """An array for each `Room`, with a part for each thread along a new first axis.

        The parts lie far enough apart that no prefetcher strays from one into another. That
        lengthens the room's own first axis, so a kernel must never read a size from it.
        """
        return _allocate(rooms, self.n_threads)

    def lasting_scratch(self, worker: Any, rooms: Any) -> Any:
        """Likewise, but small rooms are kept for this thread's next pass with the same `worker`.

        Allocating them would take much of a short pass. The worker must leave zeroed rooms zero.
        """
        if bytes_in(rooms) > _MOST_LASTING_BYTES:
            return self.scratch(rooms)
        return _kept(rooms, self.n_threads, worker, threading.get_ident())

    def accumulators(self, rooms: Any) -> Any:
        """Zeros for each `Room`, with a part for each slab along a new first axis."""
        return each(lambda room: np.zeros((self.n_slabs, *room.shape), room.dtype), rooms)

    def run(self, worker: Any, *arguments: Any) -> None:
        """Call the kernel `worker(slab, *arguments)` for each `Slab`."""
        # The workqueue layer aborts on concurrent calls, and the cores are taken in any case.
        if (self.n_threads > 1 or always_pooled.get()) and _state.pool.acquire(blocking=False):
            try:
                closure = bind(worker, (Slab(0, 0, 0, 0),), arguments)
                per_thread = max(1, int(_WAVE_WORK * self.n_slabs / max(1, self._work)))
                wave, has_failed = per_thread * self.n_threads, False
                for first in range(0, self.n_slabs, wave):
                    tickets = np.zeros((self.n_threads, 16), np.intp)  # a cache line or two each
                    count = min(wave, self.n_slabs - first)
                    _run_slabs(closure, first, count, self.n_slabs, self.n_items, tickets)
                    has_failed = has_failed or bool(tickets[:, 1].any())
            finally:
                _state.pool.release()
            if not has_failed:
                return
            self._run_serially(worker, arguments)  # to raise what vanished inside `prange`
            raise RuntimeError(f"The kernel {worker.__name__} raised an exception.")
        self._run_serially(worker, arguments)

    def _run_serially(self, worker: Any, arguments: tuple[Any, ...]) -> None:
        if self.n_slabs > 1:
            give_up_turn()
        try:
            for number in range(self.n_slabs):
                worker(_slab(number, self.n_slabs, self.n_items, 0), *arguments)
        except IndexError as error:  # only users' functions check their indices
            raise BadIndexError(
                "An index in log_density or statistics is out of bounds. X may hold a value that "
                "the family does not allow for, or params may have too few components."
            ) from error


def _allocate(rooms: Any, n_threads: int) -> Any:
    def allocate(room: Room) -> Array:
        length, *others = room.shape
        row_bytes = math.prod(others, start=np.dtype(room.dtype).itemsize)
        padding = -(-_SCRATCH_PADDING // row_bytes) if n_threads > 1 else 0
        array = aligned((n_threads, length + padding, *others), room.dtype)
        if room.is_zeroed:
            array[:, :length] = 0
        return array

    return each(allocate, rooms)


@functools.lru_cache(maxsize=16)
def _kept(rooms: Any, n_threads: int, *owners: Any) -> Any:
    return _allocate(rooms, n_threads)


@inlined
def _slab(number: int, n_slabs: int, n_items: int, thread: int) -> Slab:
    return Slab(number, number * n_items // n_slabs, (number + 1) * n_items // n_slabs, thread)


@functools.partial(kernel, parallel=True, _nrt=True)
def _run_slabs(
    closure: Array, first: int, count: int, n_slabs: int, n_items: int, tickets: Array
) -> None:
    """Each thread works through its own run of the `count` slabs, then helps with the others.

    Pruning makes slabs unequal, so helping is needed; a run of its own keeps a thread's rows in
    its cache from pass to pass. A row of `tickets` counts a run's slabs, and its exceptions.
    """
    n_threads = len(tickets)
    for thread in numba.prange(n_threads):
        for turn in range(n_threads):
            owner = (np.intp(thread) + turn) % n_threads
            run = _slab(owner, n_threads, count, 0)
            number = run.start + _take_ticket(tickets[owner])
            while number < run.stop:
                if call(closure, (_slab(first + number, n_slabs, n_items, np.intp(thread)),)):
                    tickets[owner, 1] = 1
                number = run.start + _take_ticket(tickets[owner])


@intrinsic
def _take_ticket(_: Any, tickets: Any) -> Typed:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        counter = context.make_array(tickets)(context, builder, values[0]).data
        return builder.atomic_rmw("add", counter, cgutils.intp_t(1), "monotonic")

    return types.intp(tickets), emit


class _ProcessState:
    """Locks and counts, which a forked child must not inherit."""

    def __init__(self, may_be_forked: bool) -> None:
        self.may_be_forked = may_be_forked
        self.pool = threading.Lock()
        self.blas = threading.Lock()


def _after_fork() -> None:
    global _state
    _state = _ProcessState(may_be_forked=True)


def _layer() -> str | None:
    try:
        return numba.threading_layer()
    except ValueError:  # no threads have started
        return None


# A child that finds Numba's threads already started may have been forked before this import.
_state = _ProcessState(multiprocessing.parent_process() is not None and _layer() is not None)
_is_serial = contextvars.ContextVar("is_serial", default=False)
# Whether even short passes take the way of long ones, so that `precompile` meets all of its code.
always_pooled = contextvars.ContextVar("always_pooled", default=False)
# Within a fit, what `_allowed_threads` was before the fit limited anything; and otherwise 0.
_fit_threads = contextvars.ContextVar("fit_threads", default=0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

_controller = functools.cache(ThreadpoolController)
_pools = functools.cache(lambda kind: _controller().select(user_api=kind))
_count_cores = functools.cache(joblib.cpu_count)  # which allows for a container's quota


def _allowed_threads() -> int:
    """As in scikit-learn: OpenMP's limit, which `threadpool_limits` and Dask's workers set."""
    if "NUMBA_NUM_THREADS" in os.environ:
        return _MOST_SLABS
    return min([_count_cores(), *(pool.num_threads for pool in _pools("openmp").lib_controllers)])


def usable_threads() -> int:
    if _is_serial.get():
        return 1
    n_threads = min(numba.get_num_threads(), _fit_threads.get() or _allowed_threads())
    # GNU OpenMP kills or hangs a child if any library used it before the fork.
    return 1 if _state.may_be_forked and _layer() == "omp" else n_threads


@contextlib.contextmanager
def serial_kernels() -> Iterator[None]:
    """Keep this thread's passes to itself, because someone else divides up the cores."""
    token = _is_serial.set(True)
    try:
        yield
    finally:
        _is_serial.reset(token)


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Give the cores to our passes, for the length of a fit.

    BLAS is held to one thread, since its idle threads spin and would slow the next pass. With
    nothing to compete with, even short passes then use the pool. The limit on BLAS may be the whole
    process's, and only the thread that set it can lift it. So it belongs to one fit at a time.
    """
    if _fit_threads.get():
        yield
        return
    with contextlib.ExitStack() as undo:
        undo.callback(_fit_threads.reset, _fit_threads.set(_allowed_threads()))
        if _state.blas.acquire(blocking=False):
            undo.callback(_state.blas.release)
            for pool in _pools("blas").lib_controllers:  # `limit` would take five times as long
                undo.callback(pool.set_num_threads, pool.num_threads)
                pool.set_num_threads(1)
        yield
