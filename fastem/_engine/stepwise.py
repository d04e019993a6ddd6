"""Stepwise EM: the M-step is given a running average of the batches' statistics."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastem._data.arrays import per_count
from fastem._data.dataset import Summary
from fastem._data.in_memory import Rows
from fastem._data.sources import add
from fastem._models.gaussian.family import Mixture
from fastem._models.gaussian.layout import Layout, square_root
from fastem._models.gaussian.moments import Moments
from fastem._starts.split import Start, vague_rows
from fastem._typing import Array

_LEAST_MEMORY = 500  # rows
_ROWS_TO_SURVIVE = 10  # in the smallest component's memory, for each dimension that it must span


@dataclass(frozen=True)
class Pace:
    """How much a batch counts. The default goes by rows, however they are cut into batches."""

    n_rows: float  # the batch's weight, in rows of the mean weight so far
    n_seen: float  # with the batch
    chosen: float | None

    def step(self, memory: float, is_averaged: bool = False) -> float:
        """The batch's share in statistics whose memory starts at this many rows, and grows.

        It grows fast enough for noise to die away, unless averaging will see to that.
        """
        memory = max(memory, _LEAST_MEMORY)
        memory *= max(1, self.n_seen / memory) ** (0.3 if is_averaged else 0.6)
        return self.chosen or min(1, self.n_rows / memory)

    @property
    def averaging_step(self) -> float:
        """Its share in their average over about the last fifth of the rows, as Polyak's method."""
        return 1 if self.chosen else 1 - max(0, 1 - self.n_rows / self.n_seen) ** 5


def surviving_memory(shares: Array, n_dimensions: int = 1) -> float:
    """Rows enough that the smallest component, unless it is all but dead, does not collapse."""
    return _ROWS_TO_SURVIVE * n_dimensions / max(shares.min() / shares.sum(), 0.003 / len(shares))


@dataclass(frozen=True)
class Broadened:
    """A start for a first batch, which may have too few rows to show each component's spread."""

    start: Start

    @property
    def n_components(self) -> int:
        return self.start.n_components

    def moments(self, rows: Rows, shape: Layout, rng: np.random.RandomState) -> Moments:
        found = self.start.moments(rows, shape, rng)
        wanted = _ROWS_TO_SURVIVE * _n_spanned(shape, rows.n_features) / 2
        return found + vague_rows((wanted - found.counts / rows.weight_unit).clip(0), found, rows)


def _n_spanned(shape: Layout, n_features: int) -> int:
    return n_features if shape.name == "full" else 1


def batch_statistics(model: Any, params: Any, rows: Rows) -> Any:
    """The E-step for rows that are seen once. None if they are all gaps."""
    return add(*(model.e_step(params, block) for block in rows.passing_blocks()))


def advance(
    model: Any, params: Any, running: list[Moments], rows: Rows, pace: Pace, total_weight: float
) -> tuple[Any, list[Moments], float] | None:
    """One step for a Gaussian mixture: new parameters, running statistics, and the batch's bound.

    The E-step follows statistics with a short memory, which leave a poor start quickly. The
    parameters come from their average, which is steady. Both are `running`, after the first step.
    """
    if running:
        params = model.m_step(params, running[0].scaled(total_weight / running[0].counts.sum()))
    else:
        mixture = params if isinstance(params, Mixture) else params.plug_in()
        running = 2 * [implied_moments(mixture, model.regulariser.floor)]
    new = batch_statistics(model, params, rows)
    if new is None:
        return None
    bound = new.objective / rows.total_weight - model.penalty(params) / total_weight
    shape, (quick, steady) = new.shape, running
    n_parameters = shape.n_parameters(*new.means.shape) + new.means.size
    spanned = _n_spanned(shape, rows.n_features)
    memory = max(n_parameters / 2, surviving_memory(steady.counts, spanned))
    quick = _blend(quick, new, pace.step(memory, is_averaged=True), total_weight)
    steady = _blend(steady, quick, pace.averaging_step, total_weight)
    return model.m_step(params, steady), [quick, steady], bound


def _blend(old: Moments, new: Moments, step: float, total_weight: float) -> Moments:
    """The running average, as if it came from `total_weight` of rows."""
    old = old.scaled((1 - step) * total_weight / old.counts.sum())
    return old + new.scaled(step * total_weight / new.counts.sum())


def implied_moments(params: Mixture, floor: Array | float = 0) -> Moments:
    """Those whose M-step, which adds `floor`, would give these parameters; if there are any."""
    covariances = params.covariances.copy()
    params.shape.diagonal(covariances)[...] -= floor * (1 - 1e-9)
    try:
        params.shape.factor(covariances)
    except np.linalg.LinAlgError:
        covariances = params.covariances
    scatter = covariances * params.shape.support(params.weights)
    return Moments(params.shape, params.weights, params.means, scatter)


def stand_in(moments: Moments, summary: Summary, total_weight: float) -> Rows:
    """A few rows with this summary and the moments' correlations, for priors to follow."""
    steps = np.sqrt(summary.variance)[None]
    if not moments.shape.is_diagonal:
        whole = moments.about(np.broadcast_to(summary.mean, moments.means.shape)).scatter
        root = square_root(whole.reshape(-1, *whole.shape[-2:]).sum(axis=0))
        steps = per_count(root, np.sqrt((root**2).mean(axis=0))) * steps
    X = summary.mean + np.concatenate([steps, -steps])
    rows = Rows(X, np.full(len(X), total_weight / len(X)))
    rows.summary = summary
    return rows


def move_centres(
    centres: Array, shares: Array, means: Array, counts: Array, step: float
) -> tuple[Array, Array]:
    """The same for k-means, whose statistics are each cluster's share and mean."""
    gained = step * counts / counts.sum()
    shares = (1 - step) * shares + gained
    return centres + per_count(gained, shares)[:, None] * (means - centres), shares
