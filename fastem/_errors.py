"""Errors and warnings that several layers raise."""

import contextlib
import contextvars
import inspect
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

_PACKAGE = str(Path(__file__).parent / "_")[:-1]  # with its last separator

TOO_FAR = "A row of X is so far from the model that its density overflows float64."


class NaNError(FloatingPointError, ValueError):
    """The bound, or the final parameters, turned NaN."""


class NeedsFloat64(Exception):
    """float32 cannot hold this model. The driver catches this, and runs the fit in float64."""


class BadIndexError(IndexError, ValueError):
    """A user's compiled function indexed an array out of its bounds."""


def unsupported_numba(what: str) -> RuntimeError:
    return RuntimeError(
        f"Numba {metadata.version('numba')} has changed how it {what}, and this fastem cannot "
        "follow. Upgrade fastem, or install an older Numba."
    )


_collected = contextvars.ContextVar[list[tuple[str, type[Warning]]] | None](
    "warnings", default=None
)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[tuple[str, type[Warning]]]]:
    """This thread's calls of `warn` only add to the list."""
    found: list[tuple[str, type[Warning]]] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn on behalf of the user's own line, however deep in the package this is called."""
    if (collected := _collected.get()) is not None:
        collected.append((message, category))
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
