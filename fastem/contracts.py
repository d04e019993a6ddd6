"""What every right `Model` does. fastem's own models are tested by the same function."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.statistics import add
from fastem._engine.loop import Loop
from fastem._engine.nested import numbers_in
from fastem._engine.protocol import Blocks
from fastem._typing import Array
from fastem.em import Adapted, Model, Table

__all__ = ["check_model"]


@dataclass(frozen=True)
class _Chain:
    parts: list[Any]

    @property
    def total_weight(self) -> float:
        return sum(part.total_weight for part in self.parts)

    def reduce(self, function: Callable[[Any], Any]) -> Any:
        return add(*(part.reduce(function) for part in self.parts))


def check_model(
    model: Model[Any],
    X: ArrayLike,
    *,
    n_iter: int = 10,
    tol: float = 1e-9,
    follows_units: bool = False,
    splits: bool = True,
    make_data: Callable[[Array, Array], Blocks] = Table,
    random_state: int = 0,
) -> None:
    """Raise an AssertionError that names the first contract that `model` breaks on X.

    The contracts are that steps leave their parameters alone, the bound never falls, rows split
    into blocks give the same fit, and integer weights equal repeated rows.

    Parameters
    ----------
    model : Model
        The model to test.
    X : array
        A small data set that suits the model.
    n_iter : int, default=10
        Iterations in each trial fit.
    tol : float, default=1e-9
        The rounding error allowed in a bound, relative to 1 + its size.
    follows_units : bool, default=False
        Also check that shifting and rescaling X adds only a constant to every bound.
    splits : bool, default=True
        Turn this off to skip blocks and repeats, if the parameters include some for each row.
    make_data : callable (X, weights), default=Table
        Makes what the model takes as `data`.
    random_state : int, default=0
        The seed of the start, and of the repeated rows.
    """
    X = np.asarray(X)
    ones, loop = np.ones(len(X)), Loop(n_iter)

    def initialize(rows: Array) -> Any:
        return model.initialize(make_data(rows, ones), np.random.RandomState(random_state))

    def bounds(params: Any, *parts: tuple[Array, Array]) -> Array:
        data = _Chain([make_data(*part) for part in parts])
        return np.array(loop.run(Adapted(model), data, params).bounds)

    def require(errors: Array, contract: str) -> None:
        broken = ~(errors <= tol * (1 + np.abs(whole).max()))
        if broken.any():
            where = f"by {errors[broken][0]:.3g} in iteration {broken.argmax() + 1}"
            raise AssertionError(f"Broken contract: {contract}. It fails {where}.")

    start = initialize(X)
    snapshot = copy.deepcopy(start)
    whole = bounds(start, (X, ones))
    pairs = zip(numbers_in(start), numbers_in(snapshot), strict=True)
    if not all(np.array_equal(*pair) for pair in pairs):
        raise AssertionError("Broken contract: steps leave their parameters alone.")
    require(-np.diff(whole), "the bound never falls")
    if splits:
        cut = len(X) // 3
        split = bounds(start, (X[:cut], ones[:cut]), (X[cut:], ones[cut:]))
        require(np.abs(split - whole), "split blocks equal the whole")
        repeats = np.random.RandomState(random_state).randint(4, size=len(X))
        weighted = bounds(start, (X, repeats.astype(float)))
        repeated = bounds(start, (np.repeat(X, repeats, axis=0), np.ones(repeats.sum())))
        require(np.abs(weighted - repeated), "integer weights equal repeated rows")
    if follows_units:
        moved = X / 4 + 10
        change = bounds(initialize(moved), (moved, ones)) - whole
        require(np.abs(change - change[0]), "a change of units only shifts the bound")
