"""Priors as users state them, and their completion from the data."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.dataset import Dataset
from fastem._data.statistics import ColumnStatistics
from fastem._data.validation import check_parameter
from fastem._engine.stepwise import State
from fastem._formulas import per_count
from fastem._models.gaussian.components import GaussianParams
from fastem._models.gaussian.conjugate import NormalInverseWishart, dof_beyond_mode
from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES
from fastem._models.gaussian.family import restore_moments
from fastem._models.gaussian.floor import Floor
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.gaussian.moments import Moments
from fastem._models.weights import Dirichlet, StickBreaking
from fastem._typing import Array


@dataclass(frozen=True, eq=False)
class ConjugatePrior:
    """A prior for `GaussianMixture`. Each field is one value for all components, or one for each.

    Parameters
    ----------
    mean : array of shape (D,) or (K, D), optional
        The centre of the prior on the means. By default the data's mean. With one for each
        component, the fit starts from the prior's mode unless it is given another start.
    mean_precision : float or array of shape (K,), optional
        How many rows that centre is worth. By default 0.01.
    degrees_of_freedom : float or array of shape (K,), optional
        Of the inverse Wishart prior on the covariances: over D − 1 for matrices, and over 0 for
        variances. By default D + 2.
    scale : float or array, optional
        Its scale: a multiple of the identity, one covariance of the mixture's shape, or K of them.
        By default the data's covariance divided by K^(2/D).
    weight_concentration : float or array of shape (K,), optional
        Of the Dirichlet prior on the weights: at least 1, the default, which is flat.
    covariance_type : str, optional
        If given, the prior is refused by a mixture of any other shape.
    """

    mean: ArrayLike | None = None
    mean_precision: ArrayLike | None = None
    degrees_of_freedom: ArrayLike | None = None
    scale: ArrayLike | None = None
    weight_concentration: ArrayLike | None = None
    covariance_type: str | None = None

    @classmethod
    def centred_on(cls, model: Any, relevance: float = 16) -> Self:
        """A prior whose mode is a fitted mixture, worth `relevance` rows for each component."""
        if not 0 < relevance < np.inf:
            raise ValueError(f"relevance must be a positive number, not {relevance}.")
        layout = LAYOUTS[COVARIANCE_TYPES[model.covariance_type].name]
        means = np.array(model.means_, float)
        n_components, n_features = means.shape
        least_dof = layout.wishart_terms(n_features)[0]
        beyond = dof_beyond_mode(layout, n_components, n_features)
        dof = max(least_dof, float((relevance * layout.pool(np.ones(n_components)) - beyond)[0]))
        scale = np.asarray(model.covariances_, float) * (dof + beyond[0])
        concentration = 1 + relevance * n_components * np.asarray(model.weights_, float)
        return cls(means, relevance, dof, scale, concentration, layout.name)


_FIELD_NAMES = tuple(f"prior.{field.name}" for field in fields(ConjugatePrior))


@dataclass(frozen=True)
class PartialPrior:
    """A checked prior. Its mean and scale may be left to follow the data."""

    layout: Layout
    weights: Dirichlet
    mean_precision: Array
    dof: Array
    means: Array | None
    scale: Array | None
    scale_fraction: float  # of the data's covariance, if there is no `scale`
    is_mean_automatic: bool = False  # whether both `means` and `mean_precision` were left unset

    @property
    def has_own_means(self) -> bool:
        """Whether each component has a prior mean of its own."""
        return self.means is not None and self.means.ndim == 2

    def complete(
        self, data: Dataset, covariance: Callable[[], Array], reg_covar: float | str
    ) -> tuple[NormalInverseWishart, Floor]:
        """The components' prior, and the floor to use with it.

        `covariance` gives that of all the rows, as one component's, and is called only if needed.
        A prior keeps covariances from collapsing, so the automatic floor is dropped, unless that
        covariance was needed and is singular.
        """
        size, columns = (len(self.mean_precision), data.n_features), data.statistics
        floor = Floor.for_data(data, self.layout, reg_covar)
        means = np.broadcast_to(columns.mean if self.means is None else self.means, size)
        mean_precision = self.mean_precision
        if self.is_mean_automatic and columns.is_split.any():
            # Means may lie as far apart as the rows do. A prior that did not allow for that would
            # stretch every covariance towards the data's mean.
            furthest = columns.variance * np.maximum(columns.counts, 1)  # no row's square is more
            ratios = per_count(columns.scale.variance, furthest)
            mean_precision = mean_precision * ratios[columns.is_split].min()
        scale, is_singular = self.scale, False
        if scale is None:
            scale = _within_clusters(self.scale_fraction * covariance(), self.layout, columns)
            automatic = Floor.for_data(data, self.layout, "auto")
            if is_singular := automatic.factor(scale) is None:
                scale = automatic.apply(means[:1], scale, None).covariances
        if floor.may_rise and not is_singular:
            floor = replace(floor, value=0.0)
        scale = np.broadcast_to(scale, self.layout.dimensions(*size))
        return NormalInverseWishart(self.layout, mean_precision, means, self.dof, scale), floor

    def breaking_sticks(self) -> Self:
        """With a Dirichlet process of the same concentration as the prior on the weights."""
        concentration = self.weights.concentration
        sticks = np.stack([np.ones_like(concentration), concentration], axis=1)
        return replace(self, weights=StickBreaking(sticks))


def _within_clusters(covariance: Array, layout: Layout, columns: ColumnStatistics) -> Array:
    """Where far values or groups set a feature's variance, they set its correlations too."""
    is_split, variance = columns.is_split, columns.scale.variance
    if not is_split.any():
        return covariance
    if layout.is_diagonal:
        return layout.from_second_moments(variance[None])
    return np.where(is_split | is_split[:, None], np.diag(variance), covariance)


def unbiased(covariance: Array, total_weight: float) -> Array:
    """With N − 1 in place of N, or N / 2 if the weights are too small for that."""
    return covariance * (total_weight / max(total_weight - 1, total_weight / 2))


def running_covariance(params: GaussianParams, state: State, total_weight: float) -> Array:
    """The unbiased covariance of all the batches so far, as one component's.

    Only their variances are known. The correlations are those of the running statistics, or of the
    parameters if there are none.
    """
    gaussians, columns = params.components, state.columns
    layout = gaussians.layout
    assert columns is not None
    second = columns.variance
    if not layout.is_diagonal:
        scatter = gaussians.covariances * layout.support(params.weights)
        moments = Moments(layout, params.weights, gaussians.means, scatter)
        if "average" in state.running:
            moments = restore_moments(layout, gaussians.means.shape, state.running["average"])
        whole = moments.about(np.broadcast_to(columns.mean, moments.means.shape)).scatter
        whole = whole.reshape(-1, *whole.shape[-2:]).sum(axis=0)
        units = np.sqrt(per_count(columns.variance, np.diagonal(whole)))
        second = whole * np.outer(units, units)
    return unbiased(layout.from_second_moments(second[None]), total_weight)


def check_map_prior(prior: ConjugatePrior, layout: Layout, size: tuple[int, int]) -> PartialPrior:
    """Unset fields get the defaults of Fraley and Raftery (2007), which are mclust's."""
    n_components, n_features = size
    usual: dict[str, Any] = {
        "mean_precision": 0.01,
        "degrees_of_freedom": n_features + 2,
        "weight_concentration": 1,
    }
    checked = check_prior(prior, usual, layout, size, n_components ** (-2 / n_features))
    if checked.weights.concentration.min() < 1:
        raise ValueError("prior.weight_concentration must be at least 1, or there is no mode.")
    return checked


def check_prior(
    prior: ConjugatePrior,
    usual: dict[str, Any],
    layout: Layout,
    size: tuple[int, int],
    scale_fraction: float,
    names: tuple[str, ...] = _FIELD_NAMES,
) -> PartialPrior:
    """Unset fields, but for the mean and scale, get their `usual` values. Errors use `names`."""
    is_mean_automatic = prior.mean is None and prior.mean_precision is None
    prior = replace(prior, **{name: usual[name] for name in usual if getattr(prior, name) is None})
    if prior.covariance_type not in (None, layout.name, layout.code):
        raise ValueError(
            f"prior.covariance_type is {prior.covariance_type!r}, not {layout.name!r}."
        )
    n_components, n_features = size
    n_covariances = len(layout.pool(np.ones(n_components)))
    least_dof = layout.wishart_terms(n_features)[0] - 1
    means = None if prior.mean is None else _one_of(prior.mean, names[0], [size[1:], size])
    mean_precision = _above(0, prior.mean_precision, names[1], n_components)
    dof = _above(least_dof, prior.degrees_of_freedom, names[2], n_covariances)
    scale = None if prior.scale is None else _check_scale(prior.scale, names[3], layout, size)
    weights = Dirichlet(_above(0, prior.weight_concentration, names[4], n_components))
    fields = weights, mean_precision, dof, means, scale, scale_fraction, is_mean_automatic
    return PartialPrior(layout, *fields)


def _one_of(value: Any, name: str, shapes: list[tuple[int, ...]]) -> Array:
    """`value` as a finite array of any of these shapes. An error names the first."""
    found = np.asarray(value, dtype=object).shape
    return check_parameter(value, name, found if found in shapes else shapes[0])


def _above(limit: int, value: Any, name: str, count: int) -> Array:
    values = _one_of(value, name, [(count,), ()])
    if values.min() <= limit:
        raise ValueError(
            f"The parameter '{name}' should be greater than {limit}, but got {values.min():.3f}."
        )
    return values * np.ones(count)


def _check_scale(value: Any, name: str, layout: Layout, size: tuple[int, int]) -> Array:
    dimensions = layout.dimensions(*size)
    given = _one_of(value, name, [layout.one_component(size[1]), dimensions, ()])
    scale = np.zeros(dimensions)
    if given.ndim:
        scale[...] = given
    else:
        layout.diagonal(scale)[...] = given
    layout.check(scale, name)
    return scale
