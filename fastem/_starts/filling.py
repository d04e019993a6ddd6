"""Starts need complete rows, so they work on a copy whose missing values have been filled."""

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._engine.driver import run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.layout import LAYOUTS
from fastem._policy import POLICY
from fastem._starts.samples import mean_filled, sample_size
from fastem._starts.seeds import draw_rows
from fastem._starts.split import Split


def filled(rows: InMemory, n_clusters: int, rng: np.random.RandomState) -> InMemory:
    """The rows, or a copy that is filled well enough to find `n_clusters` in.

    Column means would put false clusters between the true ones. So the values come from a short fit
    of a diagonal mixture with components to spare. This is fastem's own.
    """
    if not rows.has_missing:
        return rows
    n_components = min(
        POLICY.filling_components_per_cluster * n_clusters,
        rows.n_weighted // POLICY.filling_rows_per_component,
    )
    if n_clusters == 1 or n_components < 2:
        return mean_filled(rows)
    size = sample_size(rows.n_weighted, n_components, POLICY.sample_rows_per_cluster)
    layout = LAYOUTS["diag"]
    sample = rows if size == rows.n_weighted else rows.subset(draw_rows(rows, size, rng), None)
    sample = sample.widened()
    floor = (
        POLICY.filling_floor * rows.statistics.scale.variance + 1e-30
    )  # a column may be constant
    model = maximum_likelihood(sample, layout, floor)
    moments = Split(n_components, "k-means++").cells(mean_filled(sample), layout, rng).moments
    loop = Loop(POLICY.filling_steps, POLICY.filling_tol)
    params = run(model, sample, Initial(model.m_step(None, moments)), loop).params
    X = rows.X.astype(rows.dtype)
    if rows.relative_weights is not None:
        X[rows.relative_weights == 0] = (
            rows.statistics.scale.centre
        )  # they might be too far to condition on
    params.impute(X, None, None)
    return rows.filled_as(X)
