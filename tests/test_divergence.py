import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import mixture
from sklearn.neighbors import KernelDensity

from fastem import BayesianGaussianMixture, GaussianMixture, NormalWishart, kl_divergence
from tests.reference import blobs

A, B = np.array([[2, 0.6], [0.6, 1]]), np.array([[0.7, -0.2], [-0.2, 1.5]])
UNIVARIATE = [
    (stats.norm(1, 2), stats.norm(scale=0.7)),
    (stats.beta(2, 5), stats.beta(b=1.5, a=3)),
    (stats.beta(2, 5, 1, 3), stats.beta(4, 3, loc=1, scale=3)),
    (stats.gamma(3, scale=2), stats.gamma(1.2, 0, 0.5)),
]
MULTIVARIATE = [
    (stats.multivariate_normal([0, 1], A), stats.multivariate_normal([1, -1], B)),
    (stats.dirichlet([2, 3, 4]), stats.dirichlet([1, 5, 0.7])),
    (stats.wishart(5, A), stats.wishart(3.5, B)),
]
DISCRETE = [
    ([0.5, 0.5], [0.9, 0.1]),
    (stats.bernoulli(0.5), stats.bernoulli(p=0.1)),
    (stats.multinomial(1, [0.5, 0.5]), np.array([0.9, 0.1])),
]
NORMAL_WISHARTS = NormalWishart([0, 1], 2, 5, A), NormalWishart([1, 0.5], 0.5, 3.5, B)


def assert_within_sampling_error(value, log_ratios):
    assert abs(value - np.mean(log_ratios)) < 4 * stats.sem(log_ratios) < 0.1 * value


@pytest.mark.parametrize(("q", "p"), UNIVARIATE)
def test_against_quadrature(q, p):
    assert kl_divergence(q, p) == pytest.approx(
        q.expect(lambda x: q.logpdf(x) - p.logpdf(x)), rel=1e-8
    )


@pytest.mark.parametrize(("q", "p"), MULTIVARIATE)
def test_against_sampling(q, p):
    draws = q.rvs(10_000, random_state=0)
    draws = draws if hasattr(q, "cov_object") else np.moveaxis(draws, 0, -1)
    assert_within_sampling_error(kl_divergence(q, p), q.logpdf(draws) - p.logpdf(draws))


def test_normal_wishart_against_sampling():
    q, p = NORMAL_WISHARTS
    precisions = stats.wishart(5, A).rvs(10_000, random_state=0)
    noise = np.random.default_rng(0).normal(size=(10_000, 2, 1))
    means = q.mean + (np.linalg.cholesky(np.linalg.inv(2 * precisions)) @ noise)[..., 0]

    def log_density(d):
        scaled, errors = d.mean_precision * precisions, means - d.mean
        normal = np.linalg.slogdet(scaled)[1] - np.einsum("ni,nij,nj->n", errors, scaled, errors)
        return normal / 2 + stats.wishart(d.degrees_of_freedom, d.scale).logpdf(precisions.T)

    assert_within_sampling_error(kl_divergence(q, p), log_density(q) - log_density(p))


@pytest.mark.parametrize(("q", "p"), DISCRETE)
def test_categorical(q, p):
    assert kl_divergence(q, p) == pytest.approx(0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1))


def test_impossible_outcomes_and_several_draws():
    assert kl_divergence([1, 0], [0.5, 0.5]) == pytest.approx(np.log(2))
    assert kl_divergence([0.5, 0.5], [1, 0]) == np.inf
    q, p = (stats.binom(7, chance).pmf(range(8)) for chance in (0.2, 0.6))
    several = kl_divergence(stats.multinomial(7, [0.2, 0.8]), stats.multinomial(7, [0.6, 0.4]))
    assert several == pytest.approx(stats.entropy(q, p))


@pytest.mark.parametrize(("q", "p"), [*UNIVARIATE, *MULTIVARIATE, *DISCRETE, NORMAL_WISHARTS])
def test_zero_between_equals_and_asymmetric(q, p):
    assert kl_divergence(q, q) == pytest.approx(0, abs=1e-14)
    assert kl_divergence(q, p) != pytest.approx(kl_divergence(p, q), rel=0.01)


def test_the_estimate_for_models_is_seeded_and_has_an_honest_error():
    q, p = (GaussianMixture.from_parameters([1], [d.mean], [d.cov]) for d in MULTIVARIATE[0])
    estimates = np.array([kl_divergence(q, p, n_samples=2000, random_state=s) for s in range(200)])
    errors = (estimates[:, 0] - kl_divergence(*MULTIVARIATE[0])) / estimates[:, 1]
    assert (errors.mean(), errors.std()) == (pytest.approx(0, abs=0.25), pytest.approx(1, abs=0.2))
    assert kl_divergence(q, p) == kl_divergence(q, p)
    assert kl_divergence(q, q) == (0, 0)
    assert q.random_state is None


def test_scikit_learns_density_models():
    rows, p = np.zeros((2, 1)), GaussianMixture.from_parameters([1], [[1]], [[[1]]])
    for q in (KernelDensity().fit(rows), mixture.GaussianMixture(reg_covar=1).fit(rows)):
        assert kl_divergence(q, p) == kl_divergence(q, p)
        assert kl_divergence(q, p).value == pytest.approx(0.5, abs=0.02)


def test_models_fitted_to_frames_must_share_their_columns():
    frame = pd.DataFrame(blobs(200, 2, 1)[0], columns=["a", "b"])
    q, p = GaussianMixture().fit(frame), BayesianGaussianMixture().fit(frame)
    assert kl_divergence(q, GaussianMixture().fit(frame + 1)).value > 0
    assert kl_divergence(q, p).value == pytest.approx(0, abs=0.01)
    assert q.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="columns"):
        kl_divergence(q, GaussianMixture().fit(frame[["b", "a"]]))


@pytest.mark.parametrize(
    ("q", "p", "error", "message"),
    [
        (stats.norm(), stats.gamma(2), TypeError, "one family"),
        (stats.cauchy(), stats.cauchy(), TypeError, "cauchy"),
        ("a", "b", TypeError, "str"),
        ([1, 2], [0.5, 0.5], ValueError, "add up to 1"),
        ([1.0], [0.5, 0.5], ValueError, "dimension"),
        (stats.norm(np.nan), stats.norm(), ValueError, "finite"),
        (stats.norm(0, -1), stats.norm(), ValueError, "scale"),
        (stats.gamma(2, loc=1), stats.gamma(2), ValueError, "loc"),
        (stats.beta(1e-320, 1), stats.beta(1, 1), ValueError, "extreme"),
        (stats.beta(-1, 2), stats.beta(1, 2), ValueError, "positive"),
        (NormalWishart([0, 0], 1, 3, -A), NORMAL_WISHARTS[0], ValueError, "positive definite"),
        (NormalWishart([0, 0], 1, 1, A), NORMAL_WISHARTS[0], ValueError, "degrees_of_freedom"),
    ],
)
def test_bad_pairs(q, p, error, message):
    with pytest.raises(error, match=message):
        kl_divergence(q, p)
