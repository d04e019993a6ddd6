"""A second bound for independent sources, where mean field's is poor.

If a row has fewer values than there are sources, its labels depend strongly on one another, and
mean field may settle on wrong narrow states. A beam search labels one source at a time, with those
still to come taken as Gaussian. The joint states that it keeps give a lower bound too, as in Lücke
(2016), "Truncated variational expectation maximization".
"""

import numpy as np
from scipy.special import logsumexp

from fastem._kernels.micro.regression import RowOutputs
from fastem._models.linear.sources import IndependentSources
from fastem._policy import POLICY
from fastem._typing import Array


def search_states(
    sources: IndependentSources, evidence: Array, means: Array, covariances: Array
) -> RowOutputs:
    """Given each row's log density, and its sources' posterior, were all the sources Gaussian."""
    (n_sources, n_states), rows = sources.weights.shape, np.arange(len(evidence))[:, None]
    # The second axis goes over the joint states that are kept.
    logs, means, covariances = evidence[:, None], means[:, None], covariances[:, None]
    labels = np.zeros(means.shape, np.intp)
    for i, (centre, spread) in enumerate(zip(*sources.overall(), strict=True)):
        # What the row and the other sources say of this one, as a precision and a pull.
        own = np.maximum(covariances[..., i, 0], 1e-300)
        precision = np.maximum(1 / own - 1 / spread, 0)[..., None]
        pull = (means[..., i] / own - centre / spread)[..., None]
        of_states = _log_overlap(precision, pull, sources.means[i], sources.variances[i])
        with np.errstate(divide="ignore"):
            of_states += np.log(sources.weights[i]) - _log_overlap(precision, pull, centre, spread)
        logs = (logs[..., None] + of_states).reshape(len(rows), -1)
        kept = np.argsort(-logs, axis=1)[:, : POLICY.beam_width]
        parents, states = np.divmod(kept, n_states)
        logs, means, labels = logs[rows, kept], means[rows, parents], labels[rows, parents]
        labels[..., i] = states

        variance, own = sources.variances[i, states], own[rows, parents]
        narrowing = 1 / (1 + precision[rows, parents, 0] * variance)
        mean = (sources.means[i, states] + pull[rows, parents, 0] * variance) * narrowing
        gains = covariances[rows, parents, :, 0] / own[..., None]
        means += gains * (mean - means[..., i])[..., None]
        # Only the columns of the sources still to come are needed again.
        later = gains[..., None, i + 1 :] * (variance * narrowing - own)[..., None, None]
        covariances = covariances[rows, parents, :, 1:] + gains[..., None] * later
    evidence = logsumexp(logs, axis=1)
    chances = np.exp(logs - evidence[:, None])
    table = np.einsum("nb,nbik->nik", chances, labels[..., None] == np.arange(n_states))
    return RowOutputs(
        evidence=evidence,
        sources=np.einsum("nb,nbi->ni", chances, means),
        responsibilities=table.reshape(len(rows), n_sources * n_states),
        labels=table.argmax(axis=2),
    )


def _log_overlap(precision: Array, pull: Array, mean: Array, variance: Array) -> Array:
    """log ∫ N(s; mean, variance) exp(pull s − precision s² / 2) ds."""
    widening = 1 + precision * variance
    exponent = (2 * pull * mean + pull**2 * variance - precision * mean**2) / widening
    return (exponent - np.log(widening)) / 2
