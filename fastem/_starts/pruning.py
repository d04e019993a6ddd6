"""Switching off a variational mixture's components, where that raises the bound.

Coordinate ascent keeps any component that has a cell of its own, however much the bound pays for
it. Compare the delete move of Hughes, Kim and Sudderth (2015), "Reliable and scalable variational
inference for the hierarchical Dirichlet process".
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._engine.driver import Fit, run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._models.gaussian.moments import Moments
from fastem._policy import POLICY
from fastem._starts.moves import costs_of_loss
from fastem._starts.samples import sample_size
from fastem._starts.seeds import draw_rows
from fastem._typing import Array


def pruned(fit: Fit[Any], rows: Dataset, loop: Loop, rng: np.random.RandomState) -> Any:
    """Parameters with one component fewer in use and a higher bound; or None."""
    model, params, bound = fit.model, fit.result.params, fit.result.bound
    hasty = replace(loop, slack=POLICY.convergence_margin, progress_interval=0)
    hasty = replace(hasty, goal=bound, patience=POLICY.pruning_hope)
    for k in _least_needed(params, fit.statistics.counts, rows, rng)[: POLICY.pruning_tries]:
        initial = Initial(model.m_step(params, _without(fit.statistics, k)))
        trial = run(model, rows, initial, hasty)
        if (trial.bound - bound) * rows.total_weight > POLICY.negligible_nats:
            return trial.params
    return None


def _least_needed(params: Any, counts: Array, data: Dataset, rng: np.random.RandomState) -> Array:
    """The components in use, from the cheapest to lose; but none that is plainly a cluster."""
    is_used = counts > POLICY.spare_rows * data.row_weight
    if is_used.sum() < 2:
        return np.empty(0)
    rows = data.sample(len(counts), rng)
    size = sample_size(rows.n_weighted, len(counts), POLICY.sample_rows_per_cluster)
    rows = rows if size == rows.n_weighted else rows.subset(draw_rows(rows, size, rng), None)
    used = rows.weights > 0
    table = params.infer(rows.X[used], "responsibilities")
    costs = costs_of_loss(table, rows.weights[used].astype(np.float64)) * data.total_weight
    saving = params.n_parameters / len(counts) * math.log(1 + data.total_weight)
    is_doubtful = is_used & (costs < POLICY.doubtful_cost * counts + saving)
    order = np.argsort(costs)
    return order[is_doubtful[order]]


def _without(moments: Moments, k: int) -> Moments:
    """The largest component comes first, which suits a Dirichlet process best."""
    counts, scatter = moments.counts.copy(), moments.scatter.copy()
    counts[k] = 0
    order = np.argsort(-counts, kind="stable")
    if len(moments.layout.pool(counts)) > 1:
        scatter[k] = 0
        scatter = scatter[order]
    return Moments(moments.layout, counts[order], moments.means[order], scatter)
