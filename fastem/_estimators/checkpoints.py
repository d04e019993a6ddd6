"""Showing a fit to the user's callback while it runs."""

import copy
from collections.abc import Callable
from typing import Any

from fastem._engine.loop import Result, Step

Callback = Callable[[Any], Any] | None


def watcher(
    estimator: Any, callback: Callback, keep: Callable[[Any, Result[Any]], None]
) -> Callable[[Step[Any]], Any] | None:
    """A callback for the loop. `keep(twin, result)` makes a copy of the estimator a fitted one."""
    if callback is None:
        return None
    if not callable(callback):
        raise TypeError(f"callback must be a function of one fitted model, not {callback!r}.")
    bounds: list[float] = []

    def watch(step: Step[Any]) -> Any:
        bounds[step.iteration - 1 :] = [step.bound]  # each start has its own
        twin = copy.copy(estimator)
        keep(twin, Result(step.after, bounds.copy(), "callback"))
        return callback(twin)

    return watch
