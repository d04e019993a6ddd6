"""Threads that fit side by side take turns at Python.

Left alone they would trade the GIL at every short call into NumPy, and be slower than one thread.
So a thread keeps its turn until it has compiled work that is long enough for another to use.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fastem._typing import T

_MOST_SECONDS = 0.05  # whoever has the turn may be waiting for a lock that this thread holds


class _Own(threading.local):
    turn: Any = None  # the lock, while this thread holds it


_own = _Own()


@contextlib.contextmanager
def taking(turn: Any) -> Iterator[None]:
    turn.acquire()
    _own.turn = turn
    try:
        yield
    finally:
        give_up_turn()


def give_up_turn() -> None:
    """For the rest of the job, since a thread that holds other locks must not wait for it."""
    if _own.turn:
        _own.turn.release()
        _own.turn = None


def out_of_turn(function: Callable[..., T], *arguments: Any) -> T:
    """Let another thread have the turn during this call."""
    turn = _own.turn
    give_up_turn()
    found = function(*arguments)
    if turn and turn.acquire(timeout=_MOST_SECONDS):
        _own.turn = turn
    return found
