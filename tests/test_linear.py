import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from sklearn.decomposition import PCA, FactorAnalysis, FastICA
from sklearn.metrics import adjusted_rand_score

from fastem import PPCA, IndependentFactorAnalysis, MixtureOfPPCA, MixtureSourcePPCA
from tests.conftest import peak_bytes, unconverged
from tests.reference import (
    amari_index,
    assert_close,
    condition,
    dense_mixture,
    linear_step,
    mixed,
    with_missing,
)

A = np.array([[1.0, -1], [1, 1]])
SHARED = MixtureSourcePPCA.from_parameters(A, 0.01, [0.5, 0.5], [[0, 0], [3, 0]], [np.eye(2)] * 2)
INDEPENDENT = IndependentFactorAnalysis.from_parameters(
    A, 0.01, np.full((2, 2), 0.5), np.zeros((2, 2)), [[1, 0.09]] * 2
)
STATES = {
    SHARED: [([0, 0], [1, 1]), ([3, 0], [1, 1])],
    INDEPENDENT: [([0, 0], [a, b]) for a in (1, 0.09) for b in (1, 0.09)],
}

MODELS = {
    "PPCA": PPCA(2),
    "subspaces": MixtureOfPPCA(2, 2),
    "shared": MixtureSourcePPCA(2, 3, tol=1e-4),
    "independent": IndependentFactorAnalysis(3, 2, tol=1e-4),
    "mean field": IndependentFactorAnalysis(3, 2, inference="mean_field", tol=1e-4),
}
X = mixed(2000, 7, 3, noise=0.3)[0]


@pytest.fixture(params=MODELS)
def model(request):
    return clone(MODELS[request.param]).set_params(random_state=0)


@pytest.mark.parametrize("truth", STATES)
def test_two_source_densities_are_the_explicit_mixtures(truth):
    ticks = np.arange(-12, 15, 0.1)
    grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    parts = [
        multivariate_normal(A @ mean, A * variances @ A.T + 0.01 * np.eye(2)).pdf(grid)
        for mean, variances in STATES[truth]
    ]
    expected = np.log(np.mean(parts, axis=0))
    for scores in (truth.score_samples(grid), truth.to_mixture().score_samples(grid)):
        np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-10)
    assert np.exp(scores).sum() * 0.1**2 == pytest.approx(1, abs=1e-9)
    assert truth.inverse_transform([[1, 0], [0, 1]]).tolist() == [[1, 1], [-1, 1]]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("truth", STATES)
def test_defaults_recover_the_two_source_models(truth, seed):
    rows = truth.sample(20_000, random_state=seed)[0]
    fit = type(truth)(2, 2, random_state=seed).fit(rows)
    assert fit.score(rows) > truth.score(rows) - 0.001
    assert truth is SHARED or amari_index(fit.mixing_, A) < 0.015


@pytest.mark.parametrize("offset", [0, 1e8])
@pytest.mark.parametrize("size", [(500, 9, 3), (40, 300, 3), (900, 150, 4), (60, 5, 4)], ids=str)
def test_ppca_is_pca(size, offset):
    rows = mixed(*size, noise=0.2)[0] + offset
    (n_rows, n_features, n_sources), fit = size, PPCA(size[2]).fit(rows)
    pca, shrink = PCA(n_sources, svd_solver="full").fit(rows - offset), 1 - 1 / n_rows
    # scikit-learn averages the leftover variance over min(N, D) − q directions, not D − q.
    noise = pca.noise_variance_ * (min(size[:2]) - n_sources) / (n_features - n_sources)
    assert fit.noise_variance_ == pytest.approx(noise * shrink, rel=1e-9)
    assert_close(
        fit.mixing_, pca.components_.T * np.sqrt((pca.explained_variance_ - noise) * shrink), 1e-9
    )
    assert fit.lower_bound_ == pytest.approx(fit.score(rows), rel=1e-9)


def test_ppca_resolves_columns_in_very_different_units():
    rows = X * [1e9, 1, 1, 1e4, 1, 1, 1]
    pca = PCA(3, svd_solver="full").fit(rows)
    assert PPCA(3).fit(rows).noise_variance_ == pytest.approx(
        pca.noise_variance_ * 0.9995, rel=1e-6
    )
    bounds = MixtureSourcePPCA(3, 1).fit(rows).lower_bounds_
    assert bounds == sorted(bounds)
    assert bounds[-1] == pytest.approx(PPCA(3).fit(rows).score(rows), abs=1e-6)


def test_as_many_sources_as_features_give_any_gaussian():
    expected = multivariate_normal(X.mean(axis=0), np.cov(X.T, bias=True)).logpdf(X)
    assert_close(PPCA().fit(X).score_samples(X), expected, 1e-9)
    assert PPCA().fit(X)._n_parameters() == 7 + 28


@unconverged
@pytest.mark.parametrize("n_sources", [1, 2, 3, 4])
@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer, load_digits])
def test_factor_analysis_is_at_least_as_likely_as_scikit_learns(load, n_sources):
    rows = load().data
    fit = PPCA(n_sources, "diagonal").fit(rows)
    assert fit.score(rows) > FactorAnalysis(n_sources).fit(rows).score(rows) - 1e-6
    assert fit.converged_
    assert fit.lower_bound_ == pytest.approx(fit.score(rows), abs=1e-6)


def one_iteration(name):
    """The model after a third iteration, and what plain EM would have made of that one."""
    fit = clone(MODELS[name]).set_params(max_iter=2, warm_start=True, random_state=0).fit(X)
    score, regression, states = linear_step(X, fit)
    fit.set_params(max_iter=1).fit(X)
    assert fit.lower_bound_ == pytest.approx(score, rel=1e-10)
    assert fit.noise_variance_ == pytest.approx(regression[2], rel=1e-10)
    return fit, regression, states


@unconverged
def test_an_iteration_with_shared_sources_gives_the_density_of_plain_em():
    fit, (mean, A, noise), (weights, means, covariances) = one_iteration("shared")
    expected = weights, mean + means @ A.T, A @ covariances @ A.T + noise * np.eye(len(A))
    assert_close(dense_mixture(fit), expected, 1e-10)


@unconverged
def test_an_iteration_with_independent_sources_only_turns_those_of_plain_em():
    fit, (mean, A, _), (weights, means, _) = one_iteration("independent")
    assert_close(fit.mixing_ @ np.linalg.pinv(fit.mixing_), A @ np.linalg.pinv(A), 1e-10)
    assert_close(fit.mean_, mean + A @ (weights @ means), 1e-9)
    joint = weights.reshape(2, 2, 2)
    assert_close(
        fit.weights_, [joint.sum(axis=others) for others in [(1, 2), (0, 2), (0, 1)]], 1e-10
    )


@unconverged
@pytest.mark.parametrize("inference", ["exact", "mean_field"])
def test_expansion_turns_the_sources_when_noise_is_small(inference):
    truth = IndependentFactorAnalysis.from_parameters(
        A, 1e-6, np.full((2, 2), 0.5), [[-1, 1]] * 2, np.full((2, 2), 0.16)
    )
    rows = truth.sample(5000, random_state=0)[0]
    truth.mixing_ = A @ [[np.cos(0.4), -np.sin(0.4)], [np.sin(0.4), np.cos(0.4)]]
    truth.set_params(warm_start=True, max_iter=50, inference=inference).fit(rows)
    assert amari_index(truth.mixing_, A) < 0.02
    assert np.diff(truth.lower_bounds_).min() >= 0


@pytest.mark.parametrize("noise", [0.1, 1])
def test_sixteen_sources_are_unmixed_as_well_as_by_fastica(noise):
    rows, mixing = mixed(20_000, 32, 16, noise)
    fit = IndependentFactorAnalysis(16, random_state=0).fit(rows)
    assert not fit.exact_
    assert amari_index(fit.mixing_, mixing) < amari_index(
        FastICA(16, random_state=0).fit(rows).mixing_, mixing
    )
    assert fit.noise_variance_ == pytest.approx(noise**2, rel=0.02)
    assert np.diff(fit.lower_bounds_).min() >= 0


def test_too_many_exact_states_are_refused_with_the_way_out():
    rows = np.random.default_rng(0).normal(size=(100, 40))
    with pytest.raises(ValueError, match=r'3\*\*40 .* inference="mean_field"'):
        IndependentFactorAnalysis(inference="exact").fit(rows)
    with pytest.raises(ValueError, match="joint states"):
        IndependentFactorAnalysis(tol=1).fit(rows).to_mixture()


def test_subspaces_are_found():
    rng = np.random.default_rng(0)
    truth = MixtureOfPPCA.from_parameters(
        rng.normal(size=(4, 80, 3)), 0.1, [0.25] * 4, 2 * rng.normal(size=(4, 80))
    )
    rows, labels = truth.sample(5000, random_state=0)
    fit = MixtureOfPPCA(4, 3, random_state=0).fit(rows)
    assert adjusted_rand_score(labels, fit.predict(rows)) == 1
    assert fit.score(rows) > truth.score(rows)
    narrow = fit.transform(rows.astype(np.float32))
    assert fit.inverse_transform(narrow, fit.predict(rows)).dtype == np.float32
    rebuilt = fit.inverse_transform(fit.transform(rows), fit.predict(rows))
    assert np.mean((rebuilt - rows) ** 2) < 0.1


@pytest.mark.parametrize("noise", ["isotropic", "diagonal"])
def test_scores_samples_and_parameters_agree(model, noise):
    model.set_params(noise=noise).fit(X)
    mixture, is_exact = model.to_mixture(), getattr(model, "exact_", True)
    gaps = mixture.score_samples(X) - model.score_samples(X)
    assert -1e-10 < gaps.min() <= gaps.mean() < (1e-10 if is_exact else 0.05)

    drawn = model.sample(100_000)
    rows = drawn if isinstance(model, PPCA) else drawn[0]
    assert mixture.score(rows) == pytest.approx(
        mixture.score(mixture.sample(100_000, 0)[0]), abs=0.05
    )
    if not isinstance(model, PPCA):
        probabilities = model.predict_proba(rows)
        np.testing.assert_array_equal(model.predict(rows), probabilities.argmax(axis=-1))
        given = np.take_along_axis(probabilities, drawn[1][..., None], -1).mean()
        assert given == pytest.approx((probabilities**2).sum(axis=-1).mean(), abs=0.02)

    names = "mixing noise_variance mean weights source_means source_covariances source_variances"
    values = {
        name: getattr(model, f"{name}_") for name in names.split() if hasattr(model, f"{name}_")
    }
    twin = type(model).from_parameters(**values)
    assert twin.noise == noise
    assert twin.bic(X) == pytest.approx(model.bic(X), rel=1e-12 if is_exact else 0.01)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("PPCA", 7 + 13 + 1),
        ("subspaces", 2 * 21 + 1),
        ("shared", 22 - 6 + 3 * 5 + 2),
        ("independent", 29 - 6 + 3 * 5),
    ],
)
def test_free_parameters(name, count):
    fit = clone(MODELS[name]).fit(X)
    assert fit.aic(X) == pytest.approx(2 * count - 2 * len(X) * fit.score(X))


def test_offset_and_scale_do_not_matter(model):
    moved = X * 1e-6 + 100
    expected = clone(model).fit(X).score(X)
    assert model.fit(moved).score(moved) + 7 * np.log(1e-6) == pytest.approx(expected, abs=1e-3)


def test_diagonal_noise_does_not_depend_on_each_columns_unit(model):
    units = 10.0 ** np.array([-9, 0, 3, 9, -3, 0, 0])
    expected = clone(model).set_params(noise="diagonal").fit(X).score(X)
    assert model.set_params(noise="diagonal").fit(X * units).score(X * units) == pytest.approx(
        expected, abs=2e-3
    )


def test_float32_rows_are_fitted_in_float64(model):
    rows = mixed(2000, 7, 2, noise=1e-4)[0].astype(np.float32)
    model.set_params(tol=1e-2)
    assert_close(clone(model).fit(rows).mixing_, model.fit(rows.astype(float)).mixing_, 1e-12)
    assert model.transform(rows).dtype == np.float32


@unconverged
@pytest.mark.parametrize("noise", ["isotropic", "diagonal"])
@pytest.mark.parametrize(
    "rows",
    [np.ones((50, 4)), X[:, :1] * [1, 2, 3, 0], X[:3], np.repeat(X[:3], 20, axis=0), X.round() > 0],
    ids=["constant", "rank one", "three rows", "repeats", "binary"],
)
def test_degenerate_rows_give_a_finite_model(model, rows, noise):
    model.set_params(noise=noise, max_iter=30).fit(rows)
    assert np.isfinite(model.score_samples(rows)).all()
    assert np.isfinite(model.transform(rows)).all()


def test_remote_rows(model):
    model.fit(X)
    assert model.score_samples(np.full((1, 7), 1e200)) == [-np.inf]
    with pytest.raises(ValueError, match="overflows"):
        model.transform(np.full((1, 7), 1e200))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: PPCA(8).fit(X), "8 sources are too many"),
        (lambda: PPCA.from_parameters(np.ones((2, 3)), 1), "no more sources than features"),
        (lambda: PPCA.from_parameters(A, 0), "noise_variance must be positive"),
        (lambda: PPCA.from_parameters(A, [1, 1, 1]), "noise_variance"),
        (lambda: PPCA.from_parameters(A, 1).inverse_transform(X), "2 sources"),
        (lambda: MixtureSourcePPCA.from_parameters(A, 1, [1], [[0, 0]], [-A]), "positive-definite"),
        (lambda: IndependentFactorAnalysis.from_parameters(A, 1, A**2, A, A**2), "normalized"),
        (lambda: MixtureOfPPCA(2, warm_start=True).fit(X).set_params(n_sources=2).fit(X), "warm"),
    ],
)
def test_bad_arguments(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@unconverged
@pytest.mark.parametrize(
    "model",
    [
        IndependentFactorAnalysis(7, 2),
        IndependentFactorAnalysis(7, 20),
        MixtureOfPPCA(128, 1, refine=False),
    ],
    ids=repr,
)
def test_memory_does_not_grow_with_the_states(model):
    rows = mixed(200_000, 8, 2, noise=1)[0]
    assert peak_bytes(model.set_params(max_iter=1).fit, rows) < 8 * len(rows) * (8 + 20)
    assert peak_bytes(model.predict, rows) < 8 * len(rows) * 12


def test_gaps_where_there_is_no_noise():
    """With a source for every feature, PPCA is the data's own Gaussian."""
    rows = load_breast_cancer().data
    model, holed, units = PPCA().fit(rows), with_missing(rows[:40], 0.1), rows.std(axis=0)
    mean, correlations = rows.mean(axis=0) / units, np.corrcoef(rows.T)
    scores, filled, _ = zip(*(condition(x / units, mean, correlations) for x in holed), strict=True)
    assert_close(model.score_samples(holed), scores - ~np.isnan(holed) @ np.log(units), 1e-6)
    assert_close(model.impute(holed) / units, np.array(filled), 1e-6)
    assert_close(model.transform(holed), model.transform(filled * units), 1e-4)
    assert np.isfinite(model.partial_fit(holed).score(holed))


def test_mean_field_in_mixed_units_beats_gaussian_sources():
    rows = load_breast_cancer().data
    model = IndependentFactorAnalysis(tol=1e-2, random_state=0).fit(rows)
    assert model.score(rows) > PPCA().fit(rows).score(rows) + 5


def test_equal_principal_axes_are_all_found():
    counts = np.r_[[30] * 9, np.random.default_rng(0).integers(1, 30, 150)]
    X = np.eye(159).repeat(counts, axis=0)
    model = PPCA(8).fit(X)
    found = np.sort((model.mixing_**2).sum(axis=0)) + model.noise_variance_
    assert_close(found, np.linalg.eigvalsh(np.cov(X.T, bias=True))[-8:], 1e-9)


def test_a_mixture_of_subspaces_gives_the_sources_of_the_likeliest():
    X = np.random.default_rng(0).normal(size=(400, 5))
    model = MixtureOfPPCA(3, 2, random_state=0, tol=1e-2).fit(X)
    labels = model.predict(X)
    A, noise = model.mixing_[labels], model.noise_variance_[labels, None, None]
    expected = np.linalg.solve(
        A.mT @ A + noise * np.eye(2), A.mT @ (X - model.mean_[labels])[..., None]
    )
    assert_close(model.transform(X), expected[..., 0], 1e-9)


@pytest.mark.parametrize("n_values", [1, 3, 5, 6])
def test_mean_field_stays_close_on_short_rows_with_narrow_states(n_values):
    mixing, each = np.random.default_rng(0).normal(size=(9, 6)), np.ones((6, 1))
    sources = each * [0.6, 0.2, 0.2], each * [0, -1, 1], each * [1e-6, 1, 1]
    exact, rough = (
        IndependentFactorAnalysis.from_parameters(mixing, 0.01, *sources, inference=name)
        for name in ("exact", "mean_field")
    )
    X = exact.sample(200, random_state=0)[0]
    X[:, n_values:] = np.nan
    gaps = exact.score_samples(X) - rough.score_samples(X)
    assert -1e-9 < gaps.min() <= gaps.max() < 1.5
    assert np.abs(exact.transform(X) - rough.transform(X)).mean() < 0.06
