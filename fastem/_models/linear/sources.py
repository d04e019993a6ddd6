"""What the sources of a linear model are drawn from, and how EM updates that.

An update also changes the sources' coordinates, to mean 0 and variance 1, and hands that change
to the mixing matrix. This *parameter expansion* is what keeps EM moving when the noise is small.
See Liu, Rubin and Wu (1998), "Parameter expansion to accelerate EM". Its use to turn independent
sources is fastem's own.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from fastem._formulas import mixture_moments
from fastem._models.gaussian.components import draw_gaussians
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.gaussian.moments import Moments
from fastem._policy import POLICY
from fastem._typing import Array

_MOST_STATES, _MOST_ENTRIES = 2**16, 2**24


class Coordinates(NamedTuple):
    """For each subspace, old sources = origin + axes · new sources."""

    origin: Array  # (C, q)
    axes: Array  # (C, q, q)


@dataclass(frozen=True)
class SharedSources:
    """K Gaussian states in each of C subspaces. PPCA has one of each.

    For K > 1 see Baek, McLachlan and Flack (2010), "Mixtures of factor analyzers with common factor
    loadings"; for C > 1, Tipping and Bishop (1999), "Mixtures of probabilistic principal component
    analyzers".
    """

    weights: Array  # (C, K), adding up to 1 over all
    means: Array  # (C, K, q)
    covariances: Array  # (C, K, q, q)

    is_exact = True
    are_logs = True, False, False, True  # for each part of `free`

    @classmethod
    def standard(cls, weights: Array, n_sources: int) -> Self:
        """N(0, I) in each subspace."""
        means = np.zeros((len(weights), 1, n_sources))
        return cls(weights[:, None], means, means[..., None] + np.eye(n_sources))

    @property
    def states(self) -> Self:
        return self

    @property
    def label_shape(self) -> tuple[int, int]:
        """How many labels a row has, and how many values each may take."""
        return 1, self.weights.size

    @property
    def joint_labels(self) -> Array:
        """Each state's labels."""
        return np.arange(self.weights.size)[:, None]

    def grams(self) -> Array:
        """Each subspace's E s̃ s̃ᵀ times its weight, where s̃ = [1, s]."""
        return grams_of(self.as_moments(0, 1), len(self.weights))

    def as_moments(self, each: float, shared: float = 0) -> Moments:
        """The moments of rows that weigh `each` in every state, plus `shared` among them all."""
        counts, n_sources = each + shared * self.weights.ravel(), self.means.shape[2]
        scatter = counts[:, None, None] * self.covariances.reshape(-1, n_sources, n_sources)
        return Moments(LAYOUTS["full"], counts, self.means.reshape(-1, n_sources), scatter)

    def updated(self, moments: Moments) -> tuple[Self, Coordinates]:
        counts, means = moments.counts.reshape(self.weights.shape), moments.means
        covariances = (moments.scatter / moments.counts[:, None, None]).reshape(
            self.covariances.shape
        )
        found = type(self)(counts / counts.sum(), means.reshape(self.means.shape), covariances)
        return found.standardised()

    def standardised(self) -> tuple[Self, Coordinates]:
        fractions = self.weights / self.weights.sum(axis=1, keepdims=True)
        origin = np.einsum("ck,cki->ci", fractions, self.means)
        means = self.means - origin[:, None]
        second = self.covariances + means[..., None] * means[..., None, :]
        axes = np.linalg.cholesky(np.einsum("ck,ckij->cij", fractions, second))
        inverse = np.linalg.inv(axes)
        covariances = inverse[:, None] @ self.covariances @ inverse[:, None].mT
        values, vectors = np.linalg.eigh(covariances)
        covariances += (
            vectors * np.maximum(POLICY.source_variance_floor - values, 0)[..., None, :]
        ) @ vectors.mT
        found = type(self)(self.weights, means @ inverse.mT, (covariances + covariances.mT) / 2)
        return found, Coordinates(origin, axes)

    def free(self) -> tuple[Array, ...]:
        """The parameters on scales where any value is valid. Covariances go by their roots."""
        roots = np.linalg.cholesky(self.covariances)
        diagonals = np.einsum("ckii->cki", roots)
        log_weights = np.log(np.maximum(self.weights, 1e-300))
        return log_weights, self.means, np.tril(roots, -1), np.log(diagonals)

    def from_free(self, log_weights: Array, means: Array, lower: Array, logs: Array) -> Self:
        roots = lower + np.exp(logs)[..., None] * np.eye(logs.shape[-1])
        return type(self)(softmax(log_weights), means, roots @ roots.mT)

    def gradient(self, moments: Moments) -> tuple[Array, ...]:
        """In `free`, of the expected log density of sources that have these moments."""
        counts, means = moments.counts, self.means.reshape(moments.means.shape)
        covariances = self.covariances.reshape(moments.scatter.shape)
        precisions = np.linalg.inv(covariances)
        excess = moments.about(means).scatter - counts[:, None, None] * covariances
        roots = np.linalg.cholesky(covariances)
        of_roots = precisions @ excess @ precisions @ roots
        return (
            counts - counts.sum() * self.weights.ravel(),
            precisions @ (counts[:, None] * (moments.means - means))[..., None],
            np.tril(of_roots, -1),
            np.einsum("kii->ki", of_roots * roots),
        )


@dataclass(frozen=True)
class IndependentSources:
    """Each of q sources has its own mixture of K Gaussians. All arrays are (q, K).

    Attias (1999), "Independent factor analysis".
    """

    weights: Array
    means: Array
    variances: Array
    is_exact: bool  # whether the Kᵠ joint states are enumerated, or else mean field is used

    are_logs = True, False, True

    @property
    def label_shape(self) -> tuple[int, int]:
        return self.weights.shape[0], self.weights.shape[1]

    @property
    def misleads_mean_field(self) -> bool:
        """Whether it is used, and some state is so narrow that it may be far out on short rows."""
        if self.is_exact:
            return False
        return bool((self.variances.min(axis=1) < POLICY.narrow_state * self.overall()[1]).any())

    @property
    def has_few_states(self) -> bool:
        """Whether rows are drawn sooner by joint state than source by source."""
        return self.weights.shape[1] ** len(self.weights) <= 32

    @functools.cached_property
    def joint_labels(self) -> Array:
        n_sources, n_components = self.label_shape
        check_state_count(n_sources, n_components)
        places = n_components ** np.arange(n_sources)[::-1]
        return np.arange(n_components**n_sources)[:, None] // places % n_components

    @functools.cached_property
    def states(self) -> SharedSources:
        own = np.arange(len(self.weights)), self.joint_labels
        covariances = self.variances[own][..., None] * np.eye(len(self.weights))
        return SharedSources(
            self.weights[own].prod(axis=1)[None], self.means[own][None], covariances[None]
        )

    def grams(self) -> Array:
        mean, variance = self.overall()
        return grams_of(
            Moments(LAYOUTS["full"], np.ones(1), mean[None], np.diag(variance)[None]), 1
        )

    def as_moments(self, each: float, shared: float = 0) -> Moments:
        if self.is_exact:
            return self.states.as_moments(each, shared)
        counts, means = each + shared * self.weights.ravel(), self.means.reshape(-1, 1)
        return Moments(LAYOUTS["diag"], counts, means, (counts * self.variances.ravel())[:, None])

    def updated(self, moments: Moments) -> tuple[Self, Coordinates]:
        """From the moments of the joint states, or under mean field of each source's own."""
        if not self.is_exact:
            return self._own(moments).standardised()
        unmixing = self._unmixing(moments)
        variances = np.einsum("kia,ia->ki", unmixing @ moments.scatter, unmixing)
        pooled = self._pooled(moments.counts, moments.means @ unmixing.T, variances)
        sources, (origin, axes) = pooled.standardised()
        mixing = np.linalg.inv(unmixing)
        return sources, Coordinates(origin @ mixing.T, mixing @ axes)

    def _own(self, moments: Moments) -> Self:
        """Each source's mixture that matches these moments, in the same coordinates."""
        if self.is_exact:
            variances = np.einsum("sii->si", moments.scatter)
            return self._pooled(moments.counts, moments.means, variances)
        size = self.weights.shape
        counts, means = moments.counts.reshape(size), moments.means.reshape(size)
        return self._with(counts, means, moments.scatter.reshape(size) / counts)

    def _with(self, counts: Array, means: Array, variances: Array) -> Self:
        weights = counts / counts.sum(axis=1, keepdims=True)
        return type(self)(
            weights, means, np.maximum(variances, POLICY.source_variance_floor), self.is_exact
        )

    def _pooled(self, counts: Array, means: Array, scatter: Array) -> Self:
        """Merge the joint states that share each source's label. `scatter` is (states, q)."""
        members = self.joint_labels[..., None] == np.arange(self.weights.shape[1])
        totals = np.einsum("s,sik->ik", counts, members)
        pooled = np.einsum("si,sik->ik", counts[:, None] * means, members) / totals
        deviations = means - pooled[np.arange(len(pooled)), self.joint_labels]
        scatter = np.einsum("si,sik->ik", scatter + counts[:, None] * deviations**2, members)
        return self._with(totals, pooled, scatter / totals)

    def _unmixing(self, moments: Moments) -> Array:
        """A matrix D that makes D s likelier than s, found one exactly optimal row at a time."""
        counts, scatter = moments.counts, moments.scatter
        pooled = self._own(moments)
        unmixing = np.eye(len(self.weights))
        for i, labels in enumerate(self.joint_labels.T):
            fractions = (labels == np.arange(self.weights.shape[1])[:, None]) * counts
            deviations = (
                moments.means - (fractions @ moments.means / fractions.sum(axis=1)[:, None])[labels]
            )
            precisions = 1 / pooled.variances[i, labels] / counts.sum()
            cost = scatter.T @ precisions + (deviations.T * (precisions * counts)) @ deviations
            cofactors = np.linalg.inv(unmixing)[:, i]
            row = np.linalg.solve(cost, cofactors)
            unmixing[i] = row / np.sqrt(row @ cofactors)
        return unmixing

    def turn(self, slope: Array, curvature: Array) -> Array:
        """What `_unmixing` does for mean field, which keeps no joint moments: a Newton step.

        Returns E for A ← A (I + E), given the bound's `slope` in E and each source's Jᵢᵢ. Pairs of
        sources decouple. The curvature is on the high side, so the step tends to be too short.
        """
        blurred = self.variances + 1 / (curvature[:, None] + 1e-9)
        information = np.maximum((self.weights / blurred).sum(axis=1), 1) + 0.05
        step = (information * slope - slope.T) / (np.outer(information, information) - 1)
        np.fill_diagonal(step, 0)
        return step / max(1, 4 * np.linalg.norm(step, 2))

    def overall(self) -> tuple[Array, Array]:
        """Each source's mean and variance."""
        return mixture_moments(self.weights.T, self.means.T, self.variances.T)

    def standardised(self) -> tuple[Self, Coordinates]:
        mean, variance = self.overall()
        means = (self.means - mean[:, None]) / np.sqrt(variance)[:, None]
        found = type(self)(self.weights, means, self.variances / variance[:, None], self.is_exact)
        return found, Coordinates(mean[None], np.diag(np.sqrt(variance))[None])

    def free(self) -> tuple[Array, ...]:
        """As for `SharedSources`, and so are the next two."""
        return np.log(np.maximum(self.weights, 1e-300)), self.means, np.log(self.variances)

    def from_free(self, log_weights: Array, means: Array, log_variances: Array) -> Self:
        return self._with(softmax(log_weights, axis=1), means, np.exp(log_variances))

    def gradient(self, moments: Moments) -> tuple[Array, ...]:
        total = moments.counts.sum() / (1 if self.is_exact else len(self.weights))
        own = self._own(moments + self.as_moments(1e-300))
        counts, shifts = total * own.weights, own.means - self.means
        return (
            counts - total * self.weights,
            counts * shifts / self.variances,
            counts * ((own.variances + shifts**2) / self.variances - 1) / 2,
        )

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """n sources, and each one's label."""
        deviations, no_loadings = np.sqrt(self.variances)[..., None], np.empty((1, 0, 1))
        mixtures = zip(self.weights, self.means[..., None], deviations, strict=True)
        sources, labels = zip(
            *(draw_gaussians(*each, no_loadings, n, rng) for each in mixtures), strict=True
        )
        return np.concatenate([each.T for each in sources]).T, np.transpose(labels)


Sources = SharedSources | IndependentSources


def grams_of(states: Moments, n_subspaces: int) -> Array:
    """Σ w s̃ s̃ᵀ over each subspace's states."""
    grams = states.layout.outer(
        states.counts, np.column_stack([np.ones(len(states.means)), states.means])
    )
    grams[:, 1:, 1:] += states.scatter
    return grams.reshape(n_subspaces, -1, *grams.shape[1:]).sum(axis=1)


def is_enumerated(inference: str, n_sources: int, n_components: int) -> bool:
    """Whether this choice of "auto", "exact" or "mean_field" sums over the joint states."""
    if inference == "exact":
        check_state_count(n_sources, n_components)
    is_few = int(n_components) ** int(n_sources) <= POLICY.most_exact_states
    return is_few if inference == "auto" else inference == "exact"


def check_state_count(n_sources: int, n_components: int) -> None:
    n_states = int(n_components) ** int(n_sources)
    if n_states > max(1, min(_MOST_STATES, _MOST_ENTRIES // n_sources**2)):
        raise ValueError(
            f"{n_components}**{n_sources} joint states are too many to enumerate: the limit is "
            '2**16, or 2**24 / n_sources**2 if that is less. Use inference="mean_field", which '
            "needs none, or fewer sources or components."
        )
