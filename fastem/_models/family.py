"""What a kind of component must provide for `Mixture` to fit it.

A family is two small classes. Its `Components` are values: the parameters of all K components,
which can score rows and draw them. Its `ComponentFamily` says how those values are fitted. Neither
knows of data sources, starts, threads or scikit-learn.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._engine.charts import Chart, StatisticsChart
from fastem._engine.protocol import Outcome, Stop
from fastem._engine.stepwise import Arrays
from fastem._errors import TOO_FAR
from fastem._kernels.micro.stages import Accumulator, RawSums, Scorer, no_scorer
from fastem._kernels.passes.mixture import mixture_pass
from fastem._typing import Array


class Components(ABC):
    """The parameters of K components, which never change."""

    why_no_density = TOO_FAR  # the message for a row that no component can have produced

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    @abstractmethod
    def n_parameters(self) -> int:
        """The free parameters of all the components, without the mixing weights."""

    @abstractmethod
    def scorer(self, log_weights: Array, cutoffs: Array) -> Scorer:
        """For scores log_weights[k] + log p(x | k), in the precision of `cutoffs`."""

    def draw(self, weights: Array, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Rows in random order, and their components."""
        counts = rng.multinomial(n_rows, weights / weights.sum())
        drawn = [self.draw_from(k, int(count), rng) for k, count in enumerate(counts) if count]
        order = rng.permutation(n_rows)
        return np.concatenate(drawn)[order], np.repeat(np.arange(len(counts)), counts)[order]

    def draw_from(self, k: int, n_rows: int, rng: np.random.Generator) -> Array:
        """Rows from component k. A family may write `draw` instead."""
        raise NotImplementedError

    @property
    def log_bias(self) -> Array | float:
        """What each adds to its log weight. In variational Bayes, uncertain parameters cost."""
        return 0.0

    def row_terms(self, X: Array) -> Array | None:
        """The part of log p(x | k) that no parameter changes, if the scorer leaves one out."""
        return None

    # Only for families that take missing values.

    def infer_incomplete(
        self, mixture: Any, X: Array, wanted: str, cutoff: float, out: Array
    ) -> bool:
        """Write `MixtureParams.infer`'s answer for rows with NaN. Say if any got no density.

        A scorer that takes NaN as it comes has already given all that there is to give.
        """
        return True

    def impute(
        self, mixture: Any, X: Array, deviations: Array | None, rng: np.random.Generator | None
    ) -> None:
        """As `MixtureParams.impute`."""
        raise NotImplementedError


C = TypeVar("C", bound=Components)


class ComponentFamily(ABC, Generic[C]):
    """How components are fitted. Every method is pure.

    Statistics may be of any type that has an `objective`, `counts` and `+`. For `partial_fit` they
    also need what `Stepwise` asks. `WeightedSums` has all of that.
    """

    by_row = False  # whether its stages read one row at a time, so that packing would not help
    takes_nan = False  # whether its stages take NaN as it comes, so that rows need not be parted
    implies_statistics = False  # whether it has `implied_statistics`
    has_prior = False  # which those would then include

    @abstractmethod
    def e_step(self, components: C, log_weights: Array, cutoffs: Array, block: Block) -> Any:
        """The block's statistics. Responsibilities below exp(cutoffs) may be left out."""

    @abstractmethod
    def update(self, components: C | None, statistics: Any) -> C:
        """The M-step. At the start of a fit there are no `components` yet."""

    def begin(self, components: C) -> C:
        """As for `Fittable`."""
        return components

    def penalty(self, components: C) -> float:
        """The components' part of `Fittable.penalty`."""
        return 0.0

    def implied_statistics(self, components: C, weights: Array) -> Any:
        """As for `Stepwise`."""
        raise NotImplementedError

    def chart(self, model: Any, params: Any, total_weight: float) -> Chart[Any] | None:
        """As for `Fittable`, where `model` is the `Mixture` of this family."""
        return None

    def run_compiled(
        self, model: Any, data: Dataset, params: Any, loop: Any, stop: Stop
    ) -> Outcome | None:
        """Likewise."""
        return None

    def suits_float32(self, components: C) -> bool:
        """As for `Fittable`."""
        return False

    def n_spanned(self, components: C) -> int:
        """The dimensions that a component's rows must span for its parameters to be defined."""
        return 1

    @abstractmethod
    def restore(self, components: C, n_components: int, arrays: Arrays) -> Any:
        """As for `Stepwise`."""


@dataclass(frozen=True)
class WeightedSums:
    """For each component, Σ w r and Σ w r t, where t is the sufficient statistics of a row."""

    objective: float
    counts: Array  # (K,)
    sums: Array  # (K, the length of t)

    @classmethod
    def of(cls, raw: RawSums, block: Block) -> Self:
        sums = np.hstack([each.reshape(len(each), -1) for each in raw.values])
        return cls(raw.objective + block.row_terms, raw.counts, sums).scaled(block.weight_unit)

    def __add__(self, other: Self) -> Self:
        objective = self.objective + other.objective
        return type(self)(objective, self.counts + other.counts, self.sums + other.sums)

    def scaled(self, factor: float) -> Self:
        return type(self)(self.objective * factor, self.counts * factor, self.sums * factor)

    @property
    def weight(self) -> float:
        return float(self.counts.sum())

    @property
    def averages(self) -> Array:
        """The mean of t. An empty component gets that of all rows, which defines its update."""
        found = np.tile(self.sums.sum(axis=0) / self.weight, (len(self.counts), 1))
        return np.divide(self.sums, self.counts[:, None], out=found, where=self.counts[:, None] > 0)

    def arrays(self) -> Arrays:
        return {"counts": self.counts, "sums": self.sums}


@dataclass(frozen=True)
class SumsChart(StatisticsChart[Any]):
    """`WeightedSums` as a vector, with a row for each component: its count, and then its sums."""

    model: Any
    n_components: int
    total_weight: float

    def flatten(self, statistics: WeightedSums) -> Array:
        return np.column_stack([statistics.counts, statistics.sums]).ravel() / self.total_weight

    def natural(self, params: Any) -> Array:
        constants, coefficients = self.model.family.natural(params.components)
        return np.column_stack([params.log_weights + constants, coefficients]).ravel()

    def params_at(self, position: Array, near: Any) -> Any:
        rows = position.reshape(self.n_components, -1) * self.total_weight
        return self.model.m_step(near, WeightedSums(0.0, rows[:, 0], rows[:, 1:]))


class SummedFamily(ComponentFamily[C]):
    """The usual family, whose statistics are the `WeightedSums` from one run of the pass."""

    @abstractmethod
    def accumulator(self, components: C | None, n_components: int, block: Block) -> Accumulator:
        """What to sum. Its `values` are joined, side by side, into `WeightedSums.sums`."""

    def e_step(
        self, components: C, log_weights: Array, cutoffs: Array, block: Block
    ) -> WeightedSums:
        scorer = components.scorer(log_weights, cutoffs)
        accumulator = self.accumulator(components, len(cutoffs), block)
        raw = mixture_pass(block.rows, block.weights, scorer, accumulator, None, block.shortlists)
        return WeightedSums.of(raw, block)

    def sum_by_label(self, name: str, n_components: int, block: Block) -> WeightedSums:
        """The statistics if each row belonged to the component that its extra `name` gives."""
        scorer = no_scorer(n_components, block.dtype, self.by_row)
        accumulator = self.accumulator(None, n_components, block)
        raw = mixture_pass(block.rows, block.weights, scorer, accumulator, block.extras[name])
        return WeightedSums.of(raw, block)

    def natural(self, components: C) -> tuple[Array, Array] | None:
        """c (K,) and η (like `sums`), where log p(x | k) = c[k] + η[k] · t + a term without k.

        With them a fit takes the quasi-Newton method, and samples first.
        """
        return None

    def chart(self, model: Any, params: Any, total_weight: float) -> Chart[Any] | None:
        has_natural = self.natural(params.components) is not None
        return SumsChart(model, len(params.weights), total_weight) if has_natural else None

    def guess(self, X: Array, labels: Array, n_components: int) -> C | None:
        """Components for labelled rows, if `update` cannot find the first ones from sums."""
        return None

    def check(self, components: C, n_components: int, row: Array) -> None:
        """Raise an error if these first components could not safely score such a row."""

    def restore(self, components: C, n_components: int, arrays: Arrays) -> WeightedSums:
        counts = check_parameter(arrays["counts"], "running_statistics_", (n_components,))
        shape = n_components, np.shape(arrays["sums"])[-1]
        return WeightedSums(
            0.0, counts, check_parameter(arrays["sums"], "running_statistics_", shape)
        )
