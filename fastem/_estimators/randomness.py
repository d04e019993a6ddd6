"""A fit's source of random numbers."""

import contextlib
import contextvars
from collections.abc import Iterator

import numpy as np
from sklearn.utils import check_random_state

from fastem._typing import Seed

# Making a generator takes a fifth of a small fit, and ten times as long as seeding an old one.
_idle: list[np.random.RandomState] = []
# A seed for fits that have none, and would otherwise draw from NumPy's global generator.
in_place_of_global = contextvars.ContextVar[int | None]("in_place_of_global", default=None)


@contextlib.contextmanager
def seeded(seed: Seed) -> Iterator[np.random.RandomState]:
    """As `check_random_state`, but a generator that is made here must not outlast the block."""
    seed = in_place_of_global.get() if seed is None else seed
    if type(seed) is not int:
        yield check_random_state(seed)
        return
    try:
        rng = _idle.pop()
    except IndexError:
        rng = np.random.RandomState()
    rng.seed(seed)
    yield rng
    _idle.append(rng)


def generator(seed: Seed) -> np.random.Generator:
    """NumPy's newer kind, for drawing rows."""
    with seeded(seed) as rng:
        return np.random.default_rng(rng.randint(2**32, size=4, dtype=np.uint32))
