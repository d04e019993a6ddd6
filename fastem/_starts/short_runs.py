"""A refined start for a mixture: several splits each get a short fit, and the likeliest wins.

The best k-means split is often not the best start, since it depends on how the features are
scaled. So the rivals scale them in different ways, all relative to their own spread.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fastem._data.arrays import weighted_sum
from fastem._data.in_memory import Rows
from fastem._engine.loop import Loop, Step, gain_below
from fastem._models.gaussian.components import LEAST_COUNT
from fastem._models.gaussian.family import Mixture, MixtureModel
from fastem._models.gaussian.floor import NeedsFloat64, Regulariser
from fastem._models.gaussian.layout import SHAPES, Layout
from fastem._models.gaussian.moments import Moments
from fastem._starts.centres import representatives, sample_size
from fastem._starts.split import Split, natural_units
from fastem._typing import Array

_MOST_RIVALS = 8
_MOST_STEPS = 20
_MOST_LLOYD_STEPS = 10  # EM will move the cells anyway
_TIE = 1e-4  # nats a row. The earlier rival wins, so that rounding does not reorder components.
_ENOUGH_AGREEING = 4
_SPIKE_ROWS = 200  # a collapsed component with more rows than this is a real point mass
_CHEAP_PASS = 4e7  # multiply-adds: about a millisecond


@dataclass(frozen=True)
class Audition:
    n_components: int
    method: str

    def moments(self, rows: Rows, shape: Layout, rng: np.random.RandomState) -> Moments:
        component_size = shape.n_parameters(1, rows.n_features) + rows.n_features
        rows_each = max(256, 2 * component_size)
        n_rivals = self._count_rivals(rows.n_weighted, rows_each, component_size)
        if n_rivals < 2:
            return Split(self.n_components, self.method, search=True).moments(rows, shape, rng)
        standardised = rows.rescaled(natural_units(shape, rows.summary.variance))
        chosen = representatives(standardised, self.n_components, rows_each, rng)
        del standardised  # with its packed copy
        sample = rows if chosen is None else rows.subset(*chosen)

        regulariser = Regulariser.for_rows(rows, shape, "auto")
        rivals: list[Mixture] = []
        merits, to_beat = [], -np.inf
        for split in self._splits(sample, shape, n_rivals, rng):
            model = MixtureModel(shape, regulariser, LEAST_COUNT * sample.weight_unit, split)
            try:
                result = Loop(_MOST_STEPS, _settled_or_beaten(to_beat)).fit(model, sample, 1, rng)
            except NeedsFloat64:  # only the plain split may decide the whole fit's precision
                if not rivals:
                    raise
                continue
            rivals.append(result.params)
            merits.append(_merit(rows, result.params, regulariser.floor))
            to_beat = result.bound if merits[-1] == max(merits) else to_beat
            leaders = np.flatnonzero(np.array(merits) >= max(merits) - _TIE * rows.n_weighted)
            if len(leaders) == _ENOUGH_AGREEING:
                break

        order = [leaders[0], *(index for index in np.argsort(merits)[::-1] if index != leaders[0])]
        for index in order:
            regulariser.restart()
            rival = rivals[index]
            polished = Loop(_MOST_STEPS, gain_below(1e-5)).climb(model, sample, rival).params
            before, now = (_spike_cost(rows, each, regulariser.floor) for each in (rival, polished))
            if now <= 1.1 * before:  # otherwise its lead came from a collapse under way
                break
        winner = polished.gaussians()
        winner.sort(rows)
        return winner.moments(next(rows.blocks()), regulariser.floor)

    def _count_rivals(self, n_rows: int, rows_each: int, component_size: int) -> int:
        """As many as cost about one and a half fits, or next to nothing."""
        if self.n_components == 1:
            return 1
        n_sampled = sample_size(n_rows, self.n_components, rows_each)
        cheap_rows = 4 * _CHEAP_PASS / (self.n_components * (component_size + 20))
        affordable = int((1.5 * n_rows + cheap_rows) / n_sampled)
        # A tiny problem has few optima, and its fit would be dwarfed by the rivals' overhead.
        useful = 2 * self.n_components - 3 + n_rows // 500
        return min(_MOST_RIVALS, affordable, useful)

    def _splits(
        self, sample: Rows, shape: Layout, n_rivals: int, rng: np.random.RandomState
    ) -> Iterator[Split]:
        """In units of the whole spread, of the spread within clusters, and at random."""
        split = functools.partial(Split, self.n_components, most_steps=_MOST_LLOYD_STEPS)
        variance = sample.summary.variance
        yield split(self.method, search=True)
        if len(variance) > 1 and shape.name != "spherical":  # or units would make no difference
            within = variance
            for _ in range(2):
                cells = split("kmeans", units=natural_units(shape, within))
                scatter = cells.moments(sample, SHAPES["diag"], rng).scatter.sum(axis=0)
                within = np.maximum(scatter / sample.total_weight, 1e-6 * variance)
            yield split(self.method, search=True, units=natural_units(shape, within))
        for _ in range(n_rivals - 2):
            stretched = variance * rng.lognormal(0, 2, len(variance))
            yield split(self.method, units=natural_units(shape, stretched))


def _settled_or_beaten(to_beat: float) -> Callable[[Step[Mixture]], bool]:
    """A rival is given up when it could not catch the leader even if its gains never shrank."""

    def is_over(step: Step[Mixture]) -> bool:
        hope = step.bound + step.gain * (_MOST_STEPS - step.iteration)
        return abs(step.gain) < 1e-3 or hope < to_beat

    return is_over


def _merit(rows: Rows, params: Mixture, floor: Array | float) -> float:
    """The log-likelihood, less about what new rows would lose to overfitted covariances."""
    densities = params.gaussians().log_density(rows.X, rows.dtype)
    n_parameters = params.shape.n_parameters(1, rows.n_features)
    support = params.shape.pool(params.weights * rows.n_weighted)
    spare = np.maximum(support - 2 * n_parameters / rows.n_features - 1, 1)
    optimism = np.sum(n_parameters * support / spare)
    log_likelihood = weighted_sum(densities, rows.relative_weights)
    return log_likelihood - optimism - _spike_cost(rows, params, floor)


def _spike_cost(rows: Rows, params: Mixture, floor: Array | float) -> float:
    """More than small components gain by collapsing onto too few rows, or onto rounded values."""
    shape = params.shape
    at_floor = shape.precision_diagonal(params.factors) * floor > 0.1
    n_flat = rows.n_features * np.atleast_2d(at_floor).mean(axis=1)
    support = shape.pool(params.weights * rows.n_weighted)
    # What is flat in every component is flat in the data.
    return float(15 * np.sum((n_flat - n_flat.min()) * support, where=support < _SPIKE_ROWS))
