"""The two hot loops of EM as plain functions, and the bound taken apart."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr
from sklearn.utils import check_array

from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._data.validation import check_sample_weight, check_table
from fastem._data.views import float_type, views
from fastem._formulas import per_count
from fastem._kernels.passes.tempered import tempered_pass
from fastem._models.gaussian.covariance_types import unconstrained
from fastem._models.gaussian.moments import take_moments
from fastem._typing import FLOAT64, Array

_PART_SIZE = 2**21  # numbers of X or of the responsibilities, whichever is wider


def responsibilities(
    log_joint: ArrayLike, temperature: float = 1.0, out: Array | None = None
) -> tuple[Array, Array]:
    """The E-step: each row's posterior over the components, and its log evidence.

    Parameters
    ----------
    log_joint : array of shape (N, K)
        log p(x, k). −∞ gets no responsibility; a row of nothing else gets zeros and −∞.
    temperature : float, default=1
        The results are softmax(log_joint / T) and T logsumexp(log_joint / T). At 0, a row's best
        components share it equally.
    out : array of shape (N, K), optional
        Where to write the responsibilities. It may be `log_joint` itself.

    Returns
    -------
    responsibilities : array of shape (N, K)
        Each component's posterior probability for each row.
    log_evidence : array of shape (N,)
        Each row's log p(x). Both are float32 for float32 input, and otherwise float64.
    """
    table = _check_log_joint(log_joint)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be zero or positive, and finite; got {temperature}.")
    dtype = float_type(table)
    if out is None:
        out = np.empty(table.shape, dtype)
    elif not (isinstance(out, np.ndarray) and (out.shape, out.dtype) == (table.shape, dtype)):
        raise ValueError(f"out must be a {dtype} array of shape {table.shape}.")
    elif not out.flags.writeable:
        raise ValueError("out is read-only.")
    elif np.may_share_memory(out, table) and _memory_of(out) != _memory_of(table):
        table = table.copy()
    evidence = np.empty(len(table), dtype)
    for rows, view in views(table, dtype):
        tempered_pass(view, abs(float(temperature)), np.asarray(out)[rows], evidence[rows])
    return out, evidence


def weighted_moments(
    X: ArrayLike, resp: ArrayLike, covariance_type: str = "full"
) -> tuple[Array, Array, Array]:
    """The M-step of a Gaussian mixture: each component's weight, mean and covariance, in float64.

    Parameters
    ----------
    X : array of shape (N, D)
        The rows.
    resp : array of shape (N, K)
        Each row's weight in each component. Rows need not add up to 1.
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
        The form of the covariances, as for `GaussianMixture`.

    Returns
    -------
    counts : array of shape (K,)
        Each component's total weight.
    means : array of shape (K, D)
        Each component's weighted mean.
    covariances : array
        Shaped as in `GaussianMixture`, divided by the counts, with nothing added. A component
        with no weight gets a zero covariance, and a mean in the midst of the data.
    """
    layout = unconstrained(covariance_type, "weighted_moments")
    table = check_table(X)
    given = _check_responsibilities(resp, "resp")
    if len(given) != len(table):
        raise ValueError(f"resp has {len(given)} rows, but X has {len(table)}.")
    layout.check_size(given.shape[1], table.shape[1])
    dtype, moments = FLOAT64, None
    # Sums are taken about a guess at the means: first from a few rows, then from all so far.
    some = slice(None, None, 1 + len(table) // 1024)
    nudged = given[some].astype(dtype) + 1e-100
    guess = (nudged / nudged.sum(axis=0)).T @ table[some].astype(dtype)
    step = max(1024, _PART_SIZE // max(table.shape[1], given.shape[1]))
    for start in range(0, len(table), step):
        for rows, view in views(given[start : start + step], dtype):
            block = InMemory.of(table[start : start + step][rows], dtype=dtype).pack()
            part = take_moments(block, layout, view, guess)
            moments = part if moments is None else moments + part
            guess = moments.means
    assert moments is not None
    return moments.counts, moments.means, per_count(moments.scatter, layout.support(moments.counts))


class Decomposition(NamedTuple):
    bound: float
    log_likelihood: float
    gap: float


def decompose_bound(
    log_joint: ArrayLike, q: ArrayLike, sample_weight: ArrayLike | None = None
) -> Decomposition:
    """For any q over the labels: bound = log_likelihood − gap, each summed over the rows.

    The bound is E_q[log p(x, k) − log q(k)], and the gap is KL(q ‖ p(k | x)), which is 0 after an
    exact E-step. Both `log_joint` and `q` are (N, K), and each row of `q` adds up to 1.
    """
    joint = _check_log_joint(log_joint).astype(np.float64, copy=False)
    given = _check_responsibilities(q, "q").astype(np.float64, copy=False)
    if given.shape != joint.shape or np.abs(given.sum(axis=1) - 1).max() > 1e-5:
        raise ValueError(f"q must have the shape {joint.shape}, and rows that add up to 1.")
    weights, evidence = check_sample_weight(sample_weight, len(joint)), responsibilities(joint)[1]
    if np.isneginf(evidence if weights is None else evidence[weights > 0]).any():
        raise ValueError("A row of log_joint is all -inf, so it has no posterior.")
    entropies = entr(given).sum(axis=1)
    log_posterior = joint - np.where(np.isfinite(evidence), evidence, 0)[:, None]
    bounds, agreements = (
        np.einsum("nk,nk->n", given, np.where(given > 0, logs, 0)) + entropies
        for logs in (joint, log_posterior)
    )
    return Decomposition(*(weighted_sum(each, weights) for each in (bounds, evidence, -agreements)))


def _memory_of(array: Array) -> tuple[object, ...]:
    return array.ctypes.data, array.strides, array.dtype


def _check_log_joint(log_joint: ArrayLike) -> Array:
    table = check_array(log_joint, ensure_all_finite=False, input_name="log_joint")
    if not table.max() < np.inf:
        raise ValueError("log_joint contains NaN or +inf.")
    return table


def _check_responsibilities(given: ArrayLike, name: str) -> Array:
    table = check_array(given, ensure_all_finite=False, input_name=name)
    if not (table.min() >= 0 and table.max() < np.inf):
        raise ValueError(f"{name} must be finite and not negative.")
    return table
