"""The Kullback-Leibler divergence, KL(q ‖ p) = E_q[log q − log p], in nats."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special, stats

from fastem._data.validation import check_parameter
from fastem._estimators.scoring import without
from fastem._models.distributions import kl_dirichlet, kl_gaussian, kl_wishart
from fastem._typing import Array, Seed


@dataclass(frozen=True, eq=False)
class NormalWishart:
    """Λ ~ Wishart(degrees_of_freedom, scale) as in scipy, and μ ~ N(mean, (mean_precision Λ)⁻¹)."""

    mean: ArrayLike
    mean_precision: float
    degrees_of_freedom: float
    scale: ArrayLike


class Estimate(NamedTuple):
    value: float
    standard_error: float


def kl_divergence(q: Any, p: Any, *, n_samples: int = 100_000, random_state: Seed = 0) -> Any:
    """KL(q ‖ p) for two distributions of one family, or two fitted density models.

    Parameters
    ----------
    q, p : array, distribution or estimator
        Arrays of probabilities; frozen `scipy.stats` distributions (`bernoulli`, `multinomial`,
        `norm`, `multivariate_normal`, `beta`, `dirichlet`, `gamma` or `wishart`); `NormalWishart`;
        or estimators with `sample` and `score_samples`.
    n_samples : int, default=100_000
        For estimators only: the number of rows to draw from q.
    random_state : int or RandomState, default=0
        For estimators only: the seed of those rows.

    Returns
    -------
    float, or Estimate
        The closed form, or for estimators a Monte Carlo `(value, standard_error)`.
    """
    if hasattr(q, "score_samples") and hasattr(p, "score_samples"):
        return _sampled(q, p, n_samples, random_state)
    (formula, of_q), (p_formula, of_p) = _parse(q), _parse(p)
    if formula is not p_formula:
        names = formula.__name__[1:], p_formula.__name__[1:]
        raise TypeError("q and p must be of one family, not {} and {}.".format(*names))
    if [np.shape(each) for each in of_q] != [np.shape(each) for each in of_p]:
        raise ValueError("q and p must have the same dimension.")
    if not all(np.isfinite(each).all() for each in (*of_q, *of_p)):
        raise ValueError("The parameters of q and p must be finite.")
    with np.errstate(invalid="ignore"):
        divergence = float(formula(of_q, of_p))
    _require(not math.isnan(divergence), "The parameters of q or p are too extreme for float64.")
    return max(0.0, divergence)


def _sampled(q: Any, p: Any, n_samples: int, random_state: Seed) -> Estimate:
    if n_samples < 2:
        raise ValueError("n_samples must be at least 2.")
    # Samples have no column names, so compare the models' own and then set them aside.
    q_names, p_names = (getattr(model, "feature_names_in_", None) for model in (q, p))
    q, p = (without(getattr(each, "best_estimator_", each), "feature_names_in_") for each in (q, p))
    if q_names is not None and p_names is not None and list(q_names) != list(p_names):
        raise ValueError("q and p were fitted to different columns, or in another order.")
    q_coding, p_coding = (getattr(model, "_coding", lambda: None)() for model in (q, p))
    if q_coding and p_coding and q_coding.unlisted_in(p_coding):
        return Estimate(math.inf, 0.0)  # p would score such a category as missing
    q = without(q, "frame_library_")
    if "random_state" in inspect.signature(q.sample).parameters:
        drawn = q.sample(n_samples, random_state=random_state)
    else:  # scikit-learn's mixtures use their own
        q.random_state = random_state
        drawn = q.sample(n_samples)
    X = drawn[0] if isinstance(drawn, tuple) else drawn
    log_ratios = q.score_samples(X) - p.score_samples(X)
    return Estimate(float(log_ratios.mean()), float(log_ratios.std(ddof=1)) / math.sqrt(n_samples))


_Parameters = tuple[Any, ...]


def _categorical(q: _Parameters, p: _Parameters) -> float:
    """(probabilities, number of draws)."""
    for probabilities, _ in (q, p):
        if probabilities.min() < 0 or abs(probabilities.sum() - 1) > 1e-6:
            raise ValueError("Probabilities must be at least 0 and add up to 1.")
    return q[1] * special.rel_entr(q[0], p[0]).sum() if q[1] == p[1] else math.inf


def _dirichlet(q: _Parameters, p: _Parameters) -> float:
    """(concentrations, lower limit, width)."""
    _require(q[1:] == p[1:], "Beta distributions must have the same loc and scale.")
    _require(min(q[0].min(), p[0].min(), q[2]) > 0, "Concentrations and scale must be positive.")
    return kl_dirichlet(q[0], p[0])


def _gaussian(q: _Parameters, p: _Parameters) -> float:
    """(mean, covariance)."""
    distance = np.sum(linalg.solve_triangular(_root(p[1]), q[0] - p[0], lower=True) ** 2)
    return kl_gaussian(len(q[0]), *_ratio(q[1], p[1]), distance)


def _wishart(q: _Parameters, p: _Parameters) -> float:
    """(degrees of freedom, scale, lower limit). A Gamma is a Wishart of size one."""
    size = len(q[1])
    _require(q[2] == p[2], "Gamma distributions must have the same loc.")
    _require(min(q[0], p[0]) > size - 1, "The shape or degrees_of_freedom is too small.")
    return kl_wishart(size, q[0], p[0], *_ratio(q[1], p[1]))


def _normal_wishart(q: _Parameters, p: _Parameters) -> float:
    """(mean, mean precision, degrees of freedom, scale)."""
    _require(min(q[1], p[1]) > 0, "mean_precision must be positive.")
    size, ratio = len(q[0]), p[1] / q[1]
    distance = p[1] * q[2] * np.sum(((q[0] - p[0]) @ _root(q[3])) ** 2)
    of_means = kl_gaussian(size, size * ratio, size * math.log(ratio), distance)
    return of_means + _wishart((*q[2:], 0), (*p[2:], 0))


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _root(matrix: Array) -> Array:
    size = np.sqrt(np.abs(np.outer(matrix.diagonal(), matrix.diagonal())))
    _require((np.abs(matrix - matrix.T) <= 1e-5 * size).all(), "A scale matrix is not symmetric.")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ValueError("A covariance or scale is not positive definite.") from None


def _ratio(q: Array, p: Array) -> tuple[float, float]:
    """The trace and log-determinant of p⁻¹ q."""
    root = linalg.solve_triangular(_root(p), _root(q), lower=True)
    return np.sum(root**2), 2 * np.log(np.diagonal(root)).sum()


def _parse(given: Any) -> tuple[Callable[[_Parameters, _Parameters], Any], _Parameters]:
    """The formula for a distribution's family, and its parameters in that formula's terms."""
    if isinstance(given, NormalWishart):
        mean = check_parameter(np.atleast_1d(given.mean), "mean", (np.size(given.mean),))
        scale = check_parameter(np.atleast_2d(given.scale), "scale", (len(mean), len(mean)))
        return _normal_wishart, (mean, given.mean_precision, given.degrees_of_freedom, scale)
    match type(given).__name__:
        case "multivariate_normal_frozen":
            return _gaussian, (given.mean, given.cov)
        case "dirichlet_frozen":
            return _dirichlet, (given.alpha, 0, 1)
        case "wishart_frozen":
            return _wishart, (given.df, np.atleast_2d(given.scale), 0)
        case "multinomial_frozen" if given.p.ndim == 1:
            return _categorical, (given.p, given.n)
    if isinstance(given, stats.distributions.rv_frozen):
        return _parse_univariate(given)
    probabilities = np.asarray(given)
    if probabilities.ndim == 1 and probabilities.size and probabilities.dtype.kind in "biuf":
        return _categorical, (probabilities.astype(float), 1)
    raise TypeError(f"kl_divergence has no closed form for {type(given).__name__}.")


def _parse_univariate(given: Any) -> tuple[Callable[[_Parameters, _Parameters], Any], _Parameters]:
    names = [*(given.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    values = {"loc": 0, "scale": 1} | dict(zip(names, given.args, strict=False)) | given.kwds
    _require(not any(np.ndim(value) for value in values.values()), "Parameters must be scalars.")
    loc, scale = float(values["loc"]), float(values["scale"])
    _require(scale > 0, "scale must be positive.")
    match given.dist.name:
        case "norm":
            return _gaussian, (np.array([loc]), np.array([[scale**2]]))
        case "beta":
            return _dirichlet, (np.array([values["a"], values["b"]], float), loc, scale)
        case "gamma":
            return _wishart, (2 * values["a"], np.array([[scale / 2]]), loc)
        case "bernoulli" if loc == 0:
            return _categorical, (np.array([1 - values["p"], values["p"]], float), 1)
    raise TypeError(f"kl_divergence has no closed form for {given.dist.name}.")
