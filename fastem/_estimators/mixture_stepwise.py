"""A Gaussian mixture's `partial_fit`, and the running statistics that it keeps between calls."""

import copy
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from fastem._data.validation import check_parameter
from fastem._engine.stepwise import Broadened, advance, implied_moments, stand_in
from fastem._estimators.stepwise import Instalment
from fastem._kernels.runtime.threads import fitting
from fastem._models.gaussian.floor import Regulariser
from fastem._models.gaussian.moments import Moments

_RUNNING = "counts", "means", "scatter"


def take_step(estimator: Any, batch: Instalment, total_weight: float | None) -> None:
    """Update the estimator, or leave it as it was if that fails."""
    rows, shape = batch.rows.widened(), estimator._shape
    if total_weight is not None and not 1e-100 < total_weight < 1e100:
        raise ValueError(f"total_weight must be a positive number, not {total_weight}.")
    total, twin = float(total_weight or batch.seen_weight), copy.copy(estimator)
    earlier, running = rows, []
    if not batch.is_first:
        twin.warm_start, running = True, _running_moments(estimator)
        whole = running[1] if running else implied_moments(estimator._as_mixture())
        earlier = stand_in(whole, rows.summary, total)
    plan = twin._checked_plan(earlier)
    with fitting():
        model = plan.build_model(earlier, Regulariser.for_rows(earlier, shape, estimator.reg_covar))
        if batch.is_first:
            model = replace(model, start=Broadened(model.start))
        params = model.initialize(earlier, check_random_state(estimator.random_state))
        found = advance(model, params, running, rows, batch.pace, total)
    if found is None:  # the batch is all gaps
        return
    params, running, bound = found
    model.regulariser.warn_if_raised(stacklevel=3)
    is_narrow = batch.is_first or np.asarray(estimator.means_).dtype == np.float32
    batch.remember(estimator)
    estimator._keep_fit(model, params, batch.rows.dtype if is_narrow else rows.dtype)
    arrays = (np.array([getattr(each, name) for each in running]) for name in _RUNNING)
    estimator.running_statistics_ = (*arrays, _checksum(estimator))
    estimator._record_step(bound * (total if plan.bound_unit != 1 else 1), batch.is_first)


def _running_moments(estimator: Any) -> list[Moments]:
    """The running statistics and their average, if `partial_fit` left the current model."""
    *kept, checksum = getattr(estimator, "running_statistics_", [None])
    if checksum != _checksum(estimator):
        return []
    shape, size = estimator._shape, np.shape(estimator.means_)
    arrays = (
        check_parameter(each, "running_statistics_", (2, *dimensions))
        for each, dimensions in zip(kept, (size[:1], size, shape.dimensions(*size)), strict=True)
    )
    return [Moments(shape, *each) for each in zip(*arrays, strict=True)]


def _checksum(estimator: Any) -> int:
    arrays = estimator._attributes("precisions_cholesky_")
    return zlib.crc32(np.concatenate(arrays, axis=None).astype("<f8").tobytes())
