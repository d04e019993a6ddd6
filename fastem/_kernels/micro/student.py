"""Student-t scores, as a transform of the squared distances that Gaussian scoring finds."""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.scores import (
    ISOTROPIC,
    WHITENED,
    GaussianTables,
    score_isotropic,
    score_matrices,
    score_whitened,
)
from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.elementary import log
from fastem._kernels.runtime.simd import fill, load, store, where
from fastem._typing import Array, Vector


class StudentTables(NamedTuple):
    """score[k] = constants[k] − exponents[k] log(1 + scales[k] d²), for a Gaussian score −d²."""

    distances: GaussianTables  # whose constants are zero, and whose cutoffs are −∞
    constants: Array
    exponents: Array
    scales: Array


@inlined
def _log1p(x: Vector) -> Vector:
    rounded = 1 + x
    return where(x < np.inf, log(rounded) + (x - (rounded - 1)) / rounded, np.inf)


@inlined
def score_student(
    strip: Array,
    tables: StudentTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: None,
) -> int:
    """For components in which all the features share one scale, and so one heavy tail."""
    if tables.distances.form == ISOTROPIC:
        score_isotropic(strip, tables.distances, 0, spare, scores, ahead, None)
    elif tables.distances.form == WHITENED:
        score_whitened(strip, tables.distances, 0, spare, scores, ahead, None)
    else:
        score_matrices(strip, tables.distances, 0, spare, scores, ahead, None)
    for k in range(len(tables.constants)):
        logs = _log1p(load(scores, k) * -tables.scales[k])
        store(scores, k, tables.constants[k] - logs * tables.exponents[k])
    return 0


@inlined
def score_student_product(
    strip: Array,
    tables: StudentTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: None,
) -> int:
    """For diagonal components, whose density is a product of one Student-t for each feature."""
    means, factors = tables.distances.means, tables.distances.factors
    for k in range(len(means)):
        logs = fill(strip, 0)
        for j in range(means.shape[1]):
            y = (load(strip, j) - means[k, j]) * factors[k, 0, j]
            logs += _log1p(y * y * tables.scales[k])
        store(scores, k, tables.constants[k] - logs * tables.exponents[k])
    return 0
