import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

from fastem import (
    PPCA,
    BayesianGaussianMixture,
    GaussianMixture,
    IndependentFactorAnalysis,
    KMeans,
    MixtureOfPPCA,
    MixtureSourcePPCA,
)
from tests.conftest import unconverged
from tests.reference import (
    SHAPES,
    amari_index,
    as_matrices,
    assert_close,
    blobs,
    condition,
    explicit_start,
    mixed,
    parameters,
    with_missing,
)

WHOLE, LABELS = blobs(500, 5, 3, separation=8)
X = with_missing(WHOLE, 0.2)
X[3] = np.nan

MODELS = {
    **{f"ML {shape}": GaussianMixture(3, covariance_type=shape, reg_covar=0) for shape in SHAPES},
    **{f"MAP {shape}": GaussianMixture(3, covariance_type=shape, prior="auto") for shape in SHAPES},
    **{
        f"VB {shape}": BayesianGaussianMixture(n_components=3, covariance_type=shape)
        for shape in SHAPES
    },
    "PPCA": PPCA(2),
    "factor analysis": PPCA(2, "diagonal"),
    "subspaces": MixtureOfPPCA(3, 2),
    "shared sources": MixtureSourcePPCA(2, 3, noise="diagonal"),
    "independent sources": IndependentFactorAnalysis(2, 2),
}

pytestmark = unconverged


@pytest.fixture(params=MODELS)
def model(request):
    return clone(MODELS[request.param]).set_params(random_state=0, max_iter=25)


def dense(model, rows):
    """For each row and component: the log joint, and the row's conditional mean and covariance."""
    mixture = model.to_mixture() if hasattr(model, "to_mixture") else model
    matrices = as_matrices(mixture.covariances_, mixture.covariance_type, *mixture.means_.shape)
    found = [
        [condition(x, *each) for each in zip(mixture.means_, matrices, strict=True)] for x in rows
    ]
    scores, means, covariances = (
        np.array([[each[i] for each in row] for row in found]) for i in range(3)
    )
    return scores + np.log(mixture.weights_), means, covariances


def test_scores_are_marginal_densities_and_the_bound_never_falls(model):
    before = X.copy()
    bounds = model.set_params(tol=0).fit(X).lower_bounds_
    assert np.diff(bounds).min() > -1e-12 * abs(bounds[0])
    assert_close(model.score_samples(X[:60]), logsumexp(dense(model, X[:60])[0], axis=1), 1e-11)
    np.testing.assert_array_equal(X, before)


def test_a_row_with_nothing_gets_the_prior(model):
    nothing = model.fit(X).n_features_in_ * [np.nan]
    assert model.score_samples([nothing]) == pytest.approx([0], abs=1e-13)
    if hasattr(model, "weights_"):
        assert_close(model.predict_proba([nothing])[0], model.weights_, 1e-12)


def test_imputation_is_the_conditional_mean_and_deviation(model):
    scores, means, covariances = dense(model.fit(X), X[:60])
    shares = np.exp(scores - logsumexp(scores, axis=1, keepdims=True))
    filled, deviations = model.impute(X[:60], return_std=True)
    for found in (filled, model.impute(X[:60])):
        assert_close(found, np.einsum("nk,nkd->nd", shares, means), 1e-10)
        np.testing.assert_array_equal(found[~np.isnan(X[:60])], X[:60][~np.isnan(X[:60])])
    spreads = np.einsum("nkdd->nkd", covariances) + (means - filled[:, None]) ** 2
    assert_close(deviations**2, np.einsum("nk,nkd->nd", shares, spreads), 1e-10)


def test_marginals_conditionals_and_draws_agree(model):
    model.fit(X)
    row, given, rest = WHOLE[:1], [4, 1], [0, 2, 3]
    marginal, conditional = model.marginal(given), model.conditional(given, row[0, given])
    parts = marginal.score_samples(row[:, given]) + conditional.score_samples(row[:, rest])
    assert parts == pytest.approx(model.score_samples(row), rel=1e-10)

    rows = np.tile(np.where(np.isin(range(5), given), row, np.nan), (40_000, 1))
    draws = model.impute(rows, draw=True, random_state=1)
    np.testing.assert_array_equal(draws, model.impute(rows, draw=True, random_state=1))
    assert (draws[:, given] == row[:, given]).all()
    samples = conditional.sample(40_000, random_state=0)[0]
    assert_close(np.cov(draws[:, rest].T), np.cov(samples.T), 0.05)
    assert conditional.score(draws[:, rest]) == pytest.approx(conditional.score(samples), abs=0.04)


def test_one_gaussian_with_nested_gaps_has_a_closed_form():
    rows = WHOLE[:, :2].copy()
    seen = rows[:, 0] < np.median(rows[:, 0])  # at random, but not completely so
    rows[~seen, 1] = np.nan
    slope, intercept = np.polyfit(*rows[seen].T, 1)
    noise = np.var(rows[seen, 1] - slope * rows[seen, 0])
    mean, variance = rows[:, 0].mean(), rows[:, 0].var()
    fit = GaussianMixture(tol=1e-15, reg_covar=0, max_iter=5000).fit(rows)
    assert_close(fit.means_[0], [mean, intercept + slope * mean], 1e-5)
    assert_close(
        fit.covariances_[0], variance * np.outer([1, slope], [1, slope]) + np.diag([0, noise]), 1e-5
    )


def test_weights_offsets_and_float32(shape):
    options = explicit_start(WHOLE, 3, shape) | {"max_iter": 10, "tol": 0, "reg_covar": 0}
    counts = np.arange(len(X)) % 3
    expected = GaussianMixture(**options).fit(np.repeat(X, counts, axis=0))
    found = GaussianMixture(**options).fit(X, sample_weight=counts)
    assert_close(
        (*parameters(found), found.lower_bounds_),
        (*parameters(expected), expected.lower_bounds_),
        1e-11,
    )
    narrow = GaussianMixture(**options).fit(X.astype(np.float32), sample_weight=counts)
    assert narrow.means_.dtype == narrow.score_samples(X.astype(np.float32)).dtype == np.float32
    assert_close(parameters(narrow), parameters(expected), 1e-4)
    options["means_init"] = options["means_init"] + 1e8
    moved = GaussianMixture(**options).fit(X + 1e8, sample_weight=counts)
    assert_close(moved.covariances_, expected.covariances_, 1e-6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "model", [GaussianMixture(8), MixtureOfPPCA(8), MixtureSourcePPCA(6, 8, tol=1e-3)], ids=repr
)
def test_clusters_are_found_when_no_row_is_complete(model, seed):
    rows, labels = blobs(6000, 12, 8, separation=20, seed=seed)
    rows = with_missing(rows, 0.3)
    rows[np.arange(6000), np.arange(6000) % 12] = np.nan
    assert (
        adjusted_rand_score(labels, clone(model).set_params(random_state=seed).fit_predict(rows))
        > 0.98
    )


@pytest.mark.parametrize("inference", ["exact", "mean_field"])
def test_sources_are_unmixed_through_gaps(inference):
    rows, mixing = mixed(8000, 12, 4, noise=0.2)
    fit = IndependentFactorAnalysis(4, 2, inference=inference, random_state=0).fit(
        with_missing(rows, 0.2)
    )
    assert amari_index(fit.mixing_, mixing) < 0.02
    assert fit.noise_variance_ == pytest.approx(0.04, rel=0.05)
    assert np.sqrt(np.mean((fit.impute(with_missing(rows, 0.2)) - rows) ** 2) / 0.2) < 0.4


ROUNDED = X.round()
NAMES = list("abcde")
FORMS = {
    "masked": np.ma.masked_equal(np.nan_to_num(ROUNDED, nan=99).astype(int), 99),
    "Fortran": np.asfortranarray(ROUNDED),
    "None": np.where(np.isnan(X), None, ROUNDED).tolist(),
    "pandas": pd.DataFrame(ROUNDED, columns=NAMES).astype({"a": "Int64", "b": "Float32"}),
    "polars": pl.DataFrame(ROUNDED, schema=NAMES, nan_to_null=True).cast({"a": pl.Int8}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_gap_is_the_same(form):
    expected = GaussianMixture(3, random_state=0).fit(ROUNDED)
    found = GaussianMixture(3, random_state=0).fit(FORMS[form])
    np.testing.assert_equal(parameters(found), parameters(expected))
    assert_close(np.asarray(found.impute(FORMS[form]), float), expected.impute(ROUNDED), 1e-6)


def test_frames_come_back_as_they_were():
    big = 2**60 + 1 + 1024 * np.arange(len(X))  # float64 cannot hold these
    frame = FORMS["pandas"].assign(big=big).set_index(np.arange(len(X)) // 2 * -1)
    model = GaussianMixture(2, random_state=0).fit(frame)
    filled, deviations = model.impute(frame, return_std=True)
    assert filled.dtypes.astype(str).tolist() == ["float64", "Float32", *["float64"] * 3, "int64"]
    assert filled.index.equals(frame.index)
    assert (filled["big"].to_numpy() == big).all()
    assert ((deviations > 0) == frame.isna()).all(axis=None)
    assert frame["a"].isna().any()

    other = FORMS["polars"].with_columns(big=big)
    assert model.impute(other)["big"].to_list() == list(big)
    assert model.impute(other).null_count().sum_horizontal().item() == 0
    assert model.marginal(["c", "a"]).feature_names_in_.tolist() == ["c", "a"]
    assert model.conditional("big", 2**60).feature_names_in_.tolist() == NAMES


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="Column 'c' of X has no observed value"):
        GaussianMixture().fit(FORMS["pandas"].assign(c=np.nan))
    with pytest.raises(ValueError, match=r"Column 0 .* that has weight"):
        PPCA().fit(X, sample_weight=np.isnan(X[:, 0]))
    with pytest.raises(ValueError, match="infinity"):
        GaussianMixture().fit(np.tile(np.r_[X, [[np.inf] * 5]], (30, 1)))
    with pytest.raises(ValueError, match=r"NaN.*impute"):
        KMeans().fit(X)
    model = GaussianMixture(2, random_state=0).fit(X)
    for call, cause in (
        (lambda: model.marginal([0, 0]), "twice"),
        (lambda: model.marginal("a"), "no feature 'a'"),
        (lambda: model.conditional(range(5), range(5)), "leaves none"),
        (lambda: model.conditional([0], [np.nan]), "NaN"),
        (lambda: model.impute([[1e200, np.nan, 0, 0, 0]]), "overflows"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


def test_a_series_of_values_is_matched_by_name_and_na_is_a_gap():
    frame = pd.DataFrame(blobs(200, 3, 2)[0], columns=list("abc"))
    model = GaussianMixture(2).fit(frame)
    expected = model.conditional(["a", "c"], [1, -2])
    found = model.conditional(["a", "c"], pd.Series({"c": -2, "a": 1}))
    np.testing.assert_array_equal(found.means_, expected.means_)
    filled = model.impute(pd.DataFrame([{"a": 1, "b": pd.NA, "c": -2}]))
    assert filled["b"][0] == pytest.approx(expected.weights_ @ expected.means_[:, 0])


def test_impute_asks_for_one_table_in_place_of_batches():
    frame = pd.DataFrame({"a": [0.0, 1.0], "b": [np.nan, 2.0]})
    model = GaussianMixture.from_parameters([1], [[0, 0]], [np.eye(2)])
    with pytest.raises(ValueError, match="impute needs X in memory, as one array or data frame"):
        model.impute([frame, frame])
