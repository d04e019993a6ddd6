"""Priors as users state them, and their completion from the data."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._engine.loop import Loop, gain_below
from fastem._models.gaussian.conjugate import NormalInverseWishart, dof_beyond_mode
from fastem._models.gaussian.family import plain_model
from fastem._models.gaussian.floor import Regulariser
from fastem._models.gaussian.layout import SHAPES, Layout
from fastem._models.gaussian.moments import pooled_moments
from fastem._models.weights import Dirichlet
from fastem._starts.filling import OnAnyRows
from fastem._starts.split import Split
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
        shape, means = SHAPES[model.covariance_type], np.array(model.means_, float)
        n_components, n_features = means.shape
        least_dof = shape.wishart_terms(n_features)[0]
        beyond = dof_beyond_mode(shape, n_components, n_features)
        dof = max(least_dof, float((relevance * shape.pool(np.ones(n_components)) - beyond)[0]))
        scale = np.asarray(model.covariances_, float) * (dof + beyond[0])
        concentration = 1 + relevance * n_components * np.asarray(model.weights_, float)
        return cls(means, relevance, dof, scale, concentration, shape.name)


_FIELD_NAMES = tuple(f"prior.{field.name}" for field in fields(ConjugatePrior))


@dataclass(frozen=True)
class PartialPrior:
    """A checked prior. Its mean and scale may be left to follow the data."""

    shape: Layout
    weights: Dirichlet
    mean_precision: Array
    dof: Array
    means: Array | None
    scale: Array | None
    scale_share: float  # of the data's covariance, if there is no `scale`

    def complete(
        self, rows: Dataset, regulariser: Regulariser
    ) -> tuple[NormalInverseWishart, Regulariser]:
        """The prior for these rows, and the regulariser to use with it.

        A prior keeps covariances from collapsing, so the automatic floor is dropped, unless the
        data's own covariance was needed and is singular.
        """
        size = len(self.mean_precision), rows.n_features
        means = np.broadcast_to(rows.summary.mean if self.means is None else self.means, size)
        scale, is_singular = self.scale, False
        if scale is None:
            scale = self.scale_share * _covariance(rows, self.shape)
            automatic = Regulariser.for_rows(rows, self.shape, "auto")
            if is_singular := automatic.factor(scale) is None:
                automatic.apply(scale, means[:1])
        if regulariser.may_raise_floor and not is_singular:
            regulariser = replace(regulariser, floor=0.0)
        scale = np.broadcast_to(scale, self.shape.dimensions(*size))
        belief = NormalInverseWishart(
            self.shape, self.weights, self.mean_precision, means, self.dof, scale
        )
        return belief, regulariser


def _covariance(rows: Dataset, shape: Layout) -> Array:
    """The unbiased covariance of all rows, as one component's. With gaps, that takes EM."""
    unbiased = rows.total_weight / max(rows.total_weight - 1, rows.total_weight / 2)
    if not rows.has_missing:
        return pooled_moments(rows, shape).scatter * (unbiased / rows.total_weight)
    model = plain_model(rows, shape, OnAnyRows(Split(1, "kmeans")))
    params = Loop(50, gain_below(1e-5)).fit(model, rows, 1, np.random.RandomState(0)).params
    return params.covariances * unbiased


def check_prior(
    prior: ConjugatePrior,
    shape: Layout,
    size: tuple[int, int],
    scale_share: float,
    names: tuple[str, ...] = _FIELD_NAMES,
) -> PartialPrior:
    """Check a prior in which only the mean and scale may be unset. Errors use `names`."""
    if prior.covariance_type not in (None, shape.name):
        raise ValueError(f"prior.covariance_type is {prior.covariance_type!r}, not {shape.name!r}.")
    n_components, n_features = size
    n_covariances = len(shape.pool(np.ones(n_components)))
    least_dof = shape.wishart_terms(n_features)[0] - 1
    means = None if prior.mean is None else _one_of(prior.mean, names[0], [size[1:], size])
    mean_precision = _above(0, prior.mean_precision, names[1], n_components)
    dof = _above(least_dof, prior.degrees_of_freedom, names[2], n_covariances)
    scale = None if prior.scale is None else _check_scale(prior.scale, names[3], shape, size)
    weights = Dirichlet(_above(0, prior.weight_concentration, names[4], n_components))
    return PartialPrior(shape, weights, mean_precision, dof, means, scale, scale_share)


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


def _check_scale(value: Any, name: str, shape: Layout, size: tuple[int, int]) -> Array:
    dimensions = shape.dimensions(*size)
    given = _one_of(value, name, [shape.one_component(size[1]), dimensions, ()])
    scale = np.zeros(dimensions)
    if given.ndim:
        scale[...] = given
    else:
        shape.diagonal(scale)[...] = given
    shape.check(scale, name)
    return scale
