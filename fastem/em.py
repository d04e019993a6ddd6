"""Expectation-maximisation: what a model must provide, and the one loop that fits them all."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from tqdm.auto import tqdm

from fastem._kernels.threads import serial_blas

Params = TypeVar("Params")


class Data(Protocol):
    """Weighted rows, which a model sees one block at a time."""

    @property
    def total_weight(self) -> float: ...

    def blocks(self) -> Iterable[Any]: ...


class Model(Protocol[Params]):
    """Four functions of immutable parameters. The bound is `objective − penalty`."""

    def initialize(self, data: Any, rng: np.random.RandomState) -> Params: ...

    def e_step(self, params: Params, block: Any) -> Any:
        """Statistics that support `+`, and whose `objective` is the block's share of the bound."""

    def m_step(self, params: Params, statistics: Any) -> Params:
        """Parameters that are better, though not necessarily the best."""

    def penalty(self, params: Params) -> float:
        """0 for maximum likelihood, −log prior for MAP, KL(q(θ) ‖ prior) for variational Bayes."""


@dataclass(frozen=True)
class Step(Generic[Params]):
    """One finished iteration. The bound is that of `before`, per unit of weight."""

    before: Params
    statistics: Any
    after: Params
    bound: float
    gain: float


@dataclass(frozen=True)
class Result(Generic[Params]):
    params: Params
    bounds: list[float]  # one for each iteration
    converged: bool

    @property
    def bound(self) -> float:
        return self.bounds[-1] if self.bounds else -math.inf


@dataclass(frozen=True)
class Loop:
    """When to stop iterating, and what to show meanwhile."""

    max_iter: int
    has_converged: Callable[[Step[Any]], bool]
    progress_interval: int = 0  # iterations between updates of the progress bar; 0 for no bar

    def climb(
        self, model: Model[Params], data: Data, params: Params, bound: float = -math.inf
    ) -> Result[Params]:
        """Iterate from `params`. Give the `bound` of the iteration before to resume a fit."""
        bounds: list[float] = []
        with serial_blas(), self._progress_bar() as bar:
            for _ in range(self.max_iter):
                shares = (model.e_step(params, block) for block in data.blocks())
                statistics = functools.reduce(operator.add, shares)
                bounds.append((statistics.objective - model.penalty(params)) / data.total_weight)
                after = model.m_step(params, statistics)
                step = Step(params, statistics, after, bounds[-1], bounds[-1] - bound)
                params, bound = after, step.bound
                if bar is not None:
                    bar.set_postfix(bound=f"{bound:.6g}", refresh=False)
                    bar.update()
                if self.has_converged(step):
                    return Result(params, bounds, converged=True)
        return Result(params, bounds, converged=False)

    def restarts(
        self, model: Model[Params], data: Data, n_init: int, rng: np.random.RandomState
    ) -> Iterator[Result[Params]]:
        for _ in range(n_init):
            with serial_blas():
                result = self.climb(model, data, model.initialize(data, rng))
            yield result

    def fit(
        self, model: Model[Params], data: Data, n_init: int, rng: np.random.RandomState
    ) -> Result[Params]:
        """The best of `n_init` restarts."""
        return max(self.restarts(model, data, n_init, rng), key=lambda result: result.bound)

    def _progress_bar(self) -> contextlib.AbstractContextManager[Any]:
        if not self.progress_interval:  # even a disabled bar starts a thread
            return contextlib.nullcontext()
        return tqdm(total=self.max_iter, desc="EM", miniters=self.progress_interval)


def gain_below(tol: float) -> Callable[[Step[Any]], bool]:
    """Stop when an iteration changes the bound by less than `tol`."""
    return lambda step: abs(step.gain) < tol
