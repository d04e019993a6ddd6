"""A fit's source of random numbers."""

import contextlib
from collections.abc import Iterator

import numpy as np
from sklearn.utils import check_random_state

from fastem._typing import Seed

# Making a generator takes a fifth of a small fit, and ten times as long as seeding an old one.
_idle: list[np.random.RandomState] = []


@contextlib.contextmanager
def seeded(seed: Seed) -> Iterator[np.random.RandomState]:
    """As `check_random_state`, but a generator that is made here must not outlast the block."""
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
