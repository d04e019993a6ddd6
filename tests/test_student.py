"""`StudentMixture` against scipy, dense algebra and a general optimiser."""

import copy

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.metrics import adjusted_rand_score

import fastem
from fastem import StudentMixture
from fastem._models.distributions import trigamma
from fastem._models.gaussian.covariance_types import FAMILIES
from tests.conftest import unconverged
from tests.reference import assert_close, blobs, student_joint, with_missing


def heavy(n_rows, n_features, size, df, seed=0, distance=8):
    """Rows, their components, and the true parameters' log-likelihood."""
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(size, n_features, 3 * n_features)) / np.sqrt(3 * n_features)
    means = rng.normal(size=(size, n_features)) * distance / np.sqrt(n_features)
    parts = [*map(stats.multivariate_t, means, roots @ roots.mT, np.resize(df, size))]
    X = np.vstack([each.rvs(n_rows // size, rng).reshape(-1, n_features) for each in parts])
    truth = special.logsumexp([each.logpdf(X) for each in parts], 0, 1 / size).sum()
    return X, np.arange(size).repeat(n_rows // size), truth


X, TRUTH, _ = heavy(1500, 3, 3, [2, 4, 9])


@pytest.mark.parametrize("gaps", [0, 0.3])
@pytest.mark.parametrize("df", ["estimate", 0.7, [3, 500, 1e5]])
def test_the_density_is_scipys(shape, gaps, df):
    model = StudentMixture(3, shape, df, random_state=0).fit(X)
    rows = with_missing(np.r_[X, 1e6 * X[:9]], gaps)
    joint = student_joint(model, rows)
    np.testing.assert_allclose(model.score_samples(rows), special.logsumexp(joint, 1), 0, 1e-9)
    np.testing.assert_allclose(model.predict_proba(rows), special.softmax(joint, 1), 0, 1e-9)


def test_a_huge_df_is_a_gaussian():
    rows = blobs(900, 3, 3, separation=7)[0]
    found = StudentMixture(3, df=1e12, random_state=0).fit(rows)
    expected = fastem.GaussianMixture.from_parameters(found.weights_, found.means_, found.scales_)
    np.testing.assert_allclose(found.score_samples(rows), expected.score_samples(rows), 0, 1e-8)


def test_trigamma():
    values = np.geomspace(1e-3, 1e9, 200)
    np.testing.assert_allclose([*map(trigamma, values)], special.polygamma(1, values), 1e-14)


@unconverged
@pytest.mark.parametrize("gaps", [0, 0.25])
@pytest.mark.parametrize("n_copies", [1, 40], ids=["compiled", "general"])
def test_a_step_is_the_textbooks(gaps, n_copies):
    rows, weights = with_missing(X, gaps), 1 + np.arange(len(X)) % 3
    rows[np.isnan(rows).all(axis=1)] = 0
    before = StudentMixture(3, df=[2, 5, 9], reg_covar=0, tol=0, max_iter=2, random_state=0).fit(X)
    after = copy.deepcopy(before).set_params(warm_start=True, max_iter=1)
    after.fit(np.tile(rows, (n_copies, 1)), sample_weight=np.tile(weights, n_copies))
    shares = special.softmax(student_joint(before, rows), 1).T * weights
    for k, (mean, scale, df) in enumerate(
        zip(before.means_, before.scales_, [2, 5, 9], strict=True)
    ):
        fills, pulls, unseen = rows.copy(), shares[k].copy(), np.zeros((3, 3))
        for i, seen in enumerate(~np.isnan(rows)):
            inverse, errors = np.linalg.inv(scale[np.ix_(seen, seen)]), (rows[i] - mean)[seen]
            fills[i] = mean + scale[:, seen] @ inverse @ errors
            pulls[i] *= (df + seen.sum()) / (df + errors @ inverse @ errors)
            unseen += shares[k, i] * (scale - scale[:, seen] @ inverse @ scale[seen])
        errors = fills - (centre := np.average(fills, 0, pulls))
        assert_close(after.means_[k], centre, 1e-10)
        assert_close(
            after.scales_[k], (pulls * errors.T @ errors + unseen) / shares[k].sum(), 1e-10
        )


@pytest.mark.parametrize("df", ["estimate", "shared"])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_an_optimiser_finds_no_better_df(df, gaps):
    rows = with_missing(X, gaps)
    model = StudentMixture(3, df=df, tol=1e-12, accelerate=True, random_state=0).fit(rows)
    found, n_free = model.df_.copy(), 1 if df == "shared" else 3

    def loss(logs):
        model.df_ = np.resize(np.exp(logs), 3)
        return -special.logsumexp(student_joint(model, rows), 1).sum()

    best = optimize.minimize(loss, np.full(n_free, 1.5))
    np.testing.assert_allclose(found, np.resize(np.exp(best.x), 3), 1e-3)
    assert model.summary().facts["parameters"] == 2 + 9 + 18 + n_free


@pytest.mark.parametrize("df", [1, 2, 4, 10, 30])
@pytest.mark.parametrize("size", [(2400, 1, 2), (1800, 2, 3), (4000, 6, 5), (60_000, 3, 4)])
def test_default_fits_beat_the_true_parameters(size, df):
    for seed in range(3):
        rows, _, truth = heavy(*size, df, seed)
        model = StudentMixture(size[2], random_state=seed).fit(rows)
        assert model.score(rows) * len(rows) > truth


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("n_rows", [600, 100_000])
def test_df_runs_to_its_cap_on_light_tails_and_does_not_crawl(n_rows, dtype):
    rng = np.random.default_rng(0)
    centres = 9 * np.eye(3)[np.arange(n_rows) % 3]
    model = StudentMixture(3, random_state=0)
    assert (
        model.fit((centres + rng.uniform(-2, 2, (n_rows, 3))).astype(dtype)).df_ == 10_000
    ).all()
    rows = (centres + rng.normal(size=(n_rows, 3))).astype(dtype)
    assert model.fit(rows).n_iter_ < 25
    gaussian = fastem.GaussianMixture(3, random_state=0).fit(rows)
    assert (model.score(rows) - gaussian.score(rows)) * n_rows > -1


@unconverged
@pytest.mark.parametrize("far", [1e2, 1e5, 1e12])
def test_one_far_row_does_not_make_df_swing(far):
    rows = np.random.default_rng(0).normal(size=(5000, 2))
    rows[0] = far
    model = StudentMixture(tol=0, max_iter=60).fit(rows)
    assert np.diff(model.lower_bounds_).min() > -1e-10
    assert np.abs(model.means_).max() < 0.05


@pytest.mark.parametrize("code", FAMILIES)
def test_every_covariance_family(code):
    model = StudentMixture(3, code, random_state=0).fit(X)
    plain = fastem.GaussianMixture.from_parameters(
        model.weights_, model.means_, model.scales_, code
    )
    assert model._n_parameters() == plain._n_parameters() + 3  # and the constraint was checked
    further = copy.deepcopy(model).set_params(warm_start=True, tol=1e-10).fit(X)
    assert (further.score(X) - model.score(X)) * len(X) < 0.5
    assert np.diff(further.lower_bounds_).min(initial=0) > -1e-9


def test_the_selector_finds_three_where_gaussians_need_more():
    rows, truth, _ = heavy(1500, 2, 3, 2, seed=3)
    options = {"n_components": range(1, 8), "covariance_type": "full", "random_state": 0}
    found = fastem.MixtureSelector(**options, estimator=StudentMixture()).fit(rows)
    assert found.best_params_["n_components"] == 3
    assert adjusted_rand_score(truth, found.predict(rows)) > 0.8
    assert fastem.GaussianMixture(5).fit(rows).bic(rows) < fastem.GaussianMixture(3).fit(rows).bic(
        rows
    )


def test_samples_follow_scipys_marginals():
    model = StudentMixture(3, random_state=0).fit(X + 1e6)
    rows, labels = model.sample(30_000)
    for k, (mean, scale, df) in enumerate(zip(model.means_, model.scales_, model.df_, strict=True)):
        errors = rows[labels == k] - mean
        distances = np.einsum("ni,ij,nj->n", errors, np.linalg.inv(scale), errors)
        assert stats.kstest(distances / 3, stats.f(3, df).cdf).pvalue > 1e-3


def test_imputed_deviations_and_draws_are_those_of_the_density(shape):
    model, row = StudentMixture(3, shape, df=5, random_state=0).fit(X), X[:1] * [1, np.nan, 1] + 2
    steps = np.linspace(-12, 12, 20_001)
    values = np.sinh(steps)
    chances = np.exp(model.score_samples(np.where(np.isnan(row), values[:, None], row)))
    chances *= np.cosh(steps) / (chances @ np.cosh(steps))
    filled, deviations = model.impute(row, return_std=True)
    mean = chances @ values
    assert filled[0, 1] == pytest.approx(mean)
    assert_close(deviations[0], np.array([0, np.sqrt(chances @ (values - mean) ** 2), 0]), 1e-7)
    drawn = model.impute(row.repeat(20_000, axis=0), draw=True)[:, 1]
    assert stats.kstest(drawn, lambda x: np.interp(x, values, chances.cumsum())).pvalue > 1e-3


def test_a_variance_that_does_not_exist_is_infinite():
    model = StudentMixture(df=0.8).fit(X)
    deviations = model.impute([[1, np.nan, np.nan], [1, 2, np.nan]], return_std=True)[1]
    assert np.isinf(deviations).tolist() == [[False, True, True], [False] * 3]


def test_the_bootstrap_gives_the_standard_error_of_theory():
    rows = stats.t(4).rvs((1500, 1), random_state=0)
    model = StudentMixture(random_state=0).fit(rows)
    found, (df,) = fastem.bootstrap(model, rows, 300).standard_errors, model.df_
    expected = np.sqrt(model.scales_.item() * (df + 3) / (df + 1) / 1500)
    assert found["means"].item() == pytest.approx(expected, rel=0.15)
    assert found.keys() == {"weights", "df", "means", "scales"}


@pytest.mark.parametrize("df", [0, -1, np.inf, np.nan, [1, 2], "auto"])
def test_a_bad_df_is_refused(df):
    with pytest.raises(ValueError, match="df"):
        StudentMixture(3, df=df).fit(X)


@pytest.mark.parametrize("seed", range(6))
def test_small_batches_come_near_the_whole_fit(seed):
    rng = np.random.default_rng(seed)
    rows = stats.multivariate_t([0, 0], df=3).rvs(12_000, rng) + 9 * rng.integers(
        2, size=(12_000, 1)
    )
    model = StudentMixture(2, random_state=seed)
    for batch in np.split(rows, 600):
        model.partial_fit(batch)
    assert model.score(rows) > StudentMixture(2).fit(rows).score(rows) - 0.01


@pytest.mark.parametrize("far", [15, 1e4])
def test_a_small_remote_cluster_is_found_and_is_kept_from_its_labels(far):
    rng, means = np.random.default_rng(0), np.array([[0, 0], [7, 0], [far, far]])
    truth = rng.choice(3, 4000, p=[0.59, 0.4, 0.01])
    rows = means[truth] + stats.multivariate_t([0, 0], df=4).rvs(4000, rng)
    for start in "kmeans", truth:
        model = StudentMixture(3, init_params=start, random_state=0).fit(rows)
        assert np.abs(model.means_[model.weights_.argmin()] - far).max() < 1
