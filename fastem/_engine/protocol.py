"""What the engine asks of a model, of its data and of a start; and what it gives back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.charts import Chart
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable
from fastem._typing import Array, DType, Params, T

StopReason = Literal["converged", "max_iter", "stalled", "callback", "interrupted"]


class Blocks(Protocol):
    """Weighted rows, which a model sees one block at a time. A `Dataset` is the usual kind."""

    @property
    def total_weight(self) -> float: ...

    def reduce(self, function: Callable[[Any], Any]) -> Any:
        """The sum of `function` over the blocks."""


class OneBlock:
    """Rows that an E-step takes all at once, so that they are their own only block."""

    def reduce(self, function: Callable[[Self], T]) -> T:
        return function(self)


@dataclass(frozen=True)
class Step(Generic[Params]):
    """One finished iteration, as a callback of `fit` gets it.

    Attributes
    ----------
    before : object
        The parameters that the E-step had.
    statistics : object
        The E-step's result.
    after : object
        The M-step's result. An accelerated fit goes on from somewhere beyond it.
    bound : float
        That of `before`, per unit of weight.
    gain : float
        Its rise over the iteration before. It is infinite for the first at each temperature.
    iteration : int
        Counted from 1.
    temperature : float
        1, unless the fit is being annealed.
    """

    before: Params
    statistics: Any
    after: Params
    bound: float
    gain: float
    iteration: int
    temperature: float


@dataclass(frozen=True)
class Result(Generic[Params]):
    """A finished fit.

    Attributes
    ----------
    params : object
    bounds : list of float
        The bound per unit of weight, at the start of each iteration.
    stop_reason : {"converged", "max_iter", "stalled", "callback", "interrupted"}
        A fit has stalled if no step, however short, raises its bound, and is interrupted by Ctrl-C.
    bound : float
        The last of `bounds`.
    converged : bool
    """

    params: Params
    bounds: list[float]
    stop_reason: StopReason

    @property
    def bound(self) -> float:
        return self.bounds[-1] if self.bounds else -math.inf

    @property
    def converged(self) -> bool:
        return self.stop_reason == "converged"


def replayed(
    params: Params, bounds: list[float], steps: Callable[[int, Params], tuple[Any, Params]]
) -> Iterator[Step[Params]]:
    """`steps(index, before)` gives one iteration's statistics and result."""
    for index, (bound, earlier) in enumerate(zip(bounds, [-math.inf, *bounds], strict=False)):
        statistics, after = steps(index, params)
        yield Step(params, statistics, after, bound, bound - earlier, index + 1, 1.0)
        params = after


@by_reference
class Stop(NamedTuple):
    """When a run ends, as `Loop` describes it."""

    max_iter: int
    tol: float
    is_auto: bool
    goal: float
    patience: float

    @jitable
    def is_met(self, iteration: int, bound: float, gain: float, remaining: float) -> bool:
        n_steps = min(self.patience, self.max_iter - iteration + 1.0)
        is_hopeless = bound + gain * n_steps < self.goal
        return is_hopeless or (remaining if self.is_auto else abs(gain)) < self.tol


class Outcome(NamedTuple):
    """A finished run."""

    result: Result[Any]
    statistics: Any  # those from which the last M-step found the parameters
    conclude: Callable[[], tuple[float, Any]]  # as `Fittable.conclude`
    # For a compiled run, which nobody could watch: this makes it again, and gives each iteration.
    replay: Callable[[], Iterator[Step[Any]]] | None = None


class Fittable(ABC, Generic[Params]):
    """A model, as the engine sees it. Its methods are pure: they change none of their arguments.

    EM is coordinate ascent on the bound `statistics.objective − penalty(params)`. See Neal and
    Hinton (1998), "A view of the EM algorithm that justifies incremental, sparse, and other
    variants".
    """

    @abstractmethod
    def arrange(self, data: Dataset, params: Params, is_once: bool = False) -> Blocks:
        """The blocks that `e_step` takes, sorted to suit `params` unless read only once."""

    @abstractmethod
    def e_step(self, params: Params, block: Any) -> Any:
        """Statistics that support `+`, and whose `objective` is the block's part of the bound."""

    @abstractmethod
    def m_step(self, params: Params, statistics: Any) -> Params:
        """Parameters that are no worse, though not necessarily the best."""

    def penalty(self, params: Params) -> float:
        """0 for maximum likelihood, −log prior for MAP, KL(q(θ) ‖ prior) for variational Bayes."""
        return 0.0

    def begin(self, params: Params) -> Params:
        """Parameters from anywhere, made ready for the first E-step of a run."""
        return params

    def conclude(self, blocks: Any, result: Result[Params]) -> tuple[float, Any]:
        """The score by which a run is compared with others, and anything found along with it."""
        return result.bound, None

    def is_exact(self, params: Params) -> bool:
        """If not, a step that lowers the bound is shortened, for which `chart` must give one."""
        return True

    def run_compiled(self, data: Dataset, params: Params, loop: Any, stop: Stop) -> Outcome | None:
        """The whole `Loop` in compiled code, if the rows are few and the model can do that."""
        return None

    # For `tol="auto"` and for acceleration

    takes_samples = False  # whether it has `rarity`, and no parameters for single rows

    def count_parameters(self, params: Params) -> int:
        """The free ones. The more there are, the less closely a fit need converge."""
        return 0

    def nat(self, params: Params) -> float:
        """One nat of log-likelihood, in the bound's units."""
        return 1.0

    def chart(self, params: Params, total_weight: float) -> Chart[Params] | None:
        """Coordinates around `params`, for the quasi-Newton method. With none, SQUAREM is used."""
        return None

    def suits_float32(self, params: Params) -> bool:
        """Whether passes in float32 would lead close to the optimum of float64 rows."""
        return False

    def count_components(self, params: Params) -> int:
        """Those among which it can shortlist."""
        return 1

    def shortlisted(self, data: InMemory, params: Params) -> InMemory:
        """As `arrange`, by way of `InMemory.shortlisted`."""
        raise NotImplementedError

    def rarity(self, params: Params, X: Array, dtype: DType) -> Array:
        """For each row, how many times likelier than usual a sample should be to take it."""
        raise NotImplementedError


class Initial(NamedTuple):
    """What a start gives."""

    params: Any
    sorted_data: Dataset | None = None  # if the start had to sort the rows, that is not done again
    is_begun: bool = False  # whether they come from the M-step, so that they need no `begin`


Start = Callable[[Any, Dataset, np.random.RandomState], Initial]  # the first argument is the model


def given(params: Any) -> Start:
    """The start at these parameters."""
    return lambda model, data, rng: Initial(params)
