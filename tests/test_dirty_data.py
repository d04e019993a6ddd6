"""Far values, point masses, rounding and slant must not change the groups that a default finds."""

import functools

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn import cluster
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

import fastem
from fastem._data.in_memory import InMemory
from tests.estimators import make
from tests.reference import SHAPES, assert_close

MIXTURES = "full", "tied", "diag", "spherical", "MAP", "variational", "subspaces"
SEEDS = pytest.mark.parametrize("seed", range(3))


def groups(seed, n_rows=900, centres=((0, 0, 0), (9, 0, 2), (0, 9, -3))):
    rng = np.random.default_rng(seed)
    y = rng.integers(len(centres), size=n_rows)
    return np.array(centres)[y] + rng.normal(size=(n_rows, len(centres[0]))), y


def assert_found(model, X, y):
    assert adjusted_rand_score(y, model.predict(X)) > 0.97


def scale(*columns, weights=None):
    return InMemory.of(np.column_stack(columns), weights).statistics.scale


class TestScale:
    @pytest.mark.parametrize("n_rows", [50, 5000])
    def test_an_ordinary_column_has_its_own_variance(self, n_rows):
        rng = np.random.default_rng(0)
        mostly_whole = rng.normal(0, 2, n_rows).round() + 0.1 * (rng.random(n_rows) < 0.02)
        columns = rng.normal(size=n_rows), rng.random(n_rows) < 0.3, mostly_whole, np.ones(n_rows)
        assert_close(scale(*columns).variance, np.var(columns, axis=1), 1e-12)

    @pytest.mark.parametrize("far", [99, 1e9, -3e38])
    @pytest.mark.parametrize("chunks", [1, 7, 600])
    def test_no_far_value_and_no_distance_moves_it(self, far, chunks):
        rng = np.random.default_rng(0)
        near = np.c_[rng.normal(size=(600, 2)), rng.integers(5, size=600)]
        X = near.copy()
        X[100, [0, 2]] = far
        X[300:, 1] += np.clip(far, -1e9, 1e9)
        parts = [InMemory.of(part).statistics for part in np.array_split(X, chunks)]
        np.testing.assert_allclose(sum(parts[1:], parts[0]).scale.variance, near.var(0), rtol=0.25)

    def test_a_grid_is_found_despite_a_code_or_a_filled_value(self):
        rng = np.random.default_rng(0)
        rating, normal = rng.integers(1, 6, 500), rng.normal(size=500)
        columns = (
            normal,
            normal.round(1),
            np.r_[rating[1:], 99],
            np.r_[rating[1:], 2.87],
            rating > 4,
        )
        assert_close(scale(*columns).step, [0, 0.1, 1, 1, 1], 1e-9)

    def test_weights_are_copies(self):
        values, counts = np.r_[:40.0, 1e6], np.arange(41) % 3 + 1
        assert_close(scale(values, weights=1.0 * counts), scale(values.repeat(counts)), 1e-12)


@SEEDS
@pytest.mark.parametrize("name", [*MIXTURES, "k-means", "soft k-means"])
@pytest.mark.parametrize(
    "stray", [[[999, 0, 0]], [[2**31 - 1] * 3], [[-3.4e38] * 3] * 5], ids=["code", "max", "fill"]
)
def test_a_sentinel_takes_the_spare_component_and_is_unlikely(stray, name, seed):
    X, y = groups(seed)
    model = make(name, 4, random_state=seed).fit(np.r_[stray, 1e-3 * X])
    assert_found(model, 1e-3 * X, y)
    if hasattr(model, "score_samples") and name != "MAP":
        assert model.score_samples(stray[:1])[0] < np.median(model.score_samples(1e-3 * X))


@SEEDS
@pytest.mark.parametrize("name", [*MIXTURES, "shared sources"])
def test_a_point_mass_is_a_group(name, seed):
    X, y = groups(seed)
    X, y = np.r_[X, np.full((200, 3), -6.0)], np.r_[y, [3] * 200]
    assert_found(make(name, 4, random_state=seed).fit(X), X, y)


@SEEDS
@pytest.mark.parametrize("name", [*MIXTURES, "shared sources"])
@pytest.mark.parametrize("dirt", ["rounding", "a flag"])
def test_discrete_values_do_not_take_the_place_of_groups(dirt, name, seed):
    X, y = groups(seed)
    X = (X / 1.5).round() if dirt == "rounding" else np.c_[X, np.arange(len(X)) % 3 == 0]
    assert_found(make(name, random_state=seed).fit(X), X, y)


@SEEDS
@pytest.mark.parametrize("name", ["full", "tied", "MAP", "variational"])
@pytest.mark.parametrize("size", [2, 3])
def test_long_parallel_groups_at_any_slant(size, name, seed):
    X, y = groups(seed, centres=[(9 * k, 0, 0) for k in range(size)])
    X = X * [1, 40, 40] @ stats.ortho_group.rvs(3, random_state=seed)
    assert_found(make(name, size, random_state=seed).fit(X), X, y)


@pytest.mark.parametrize("name", ["full", "tied", "diag", "spherical", "MAP", "variational"])
@pytest.mark.parametrize("route", ["memory", "chunks", "partial_fit"])
def test_tight_clusters_far_apart_keep_their_width(route, name):
    X, _ = groups(0, 3000, 1e4 * np.array([[40.7, -74], [34, -118.2], [41.9, -87.6]]))
    model, parts = make(name), np.split(1e-4 * X, 6)
    if route == "partial_fit":
        functools.reduce(type(model).partial_fit, parts, model)
    else:
        model.fit(parts if route == "chunks" else 1e-4 * X)
    np.testing.assert_allclose(np.sqrt(model.marginal([0]).covariances_), 1e-4, rtol=0.1)


def test_a_far_row_does_not_stop_k_means_early_unless_the_start_is_given():
    X = np.r_[np.random.default_rng(0).normal(size=(5000, 5)), np.full((1, 5), 1e6)]
    model = fastem.KMeans(11, random_state=0).fit(X)
    means = [X[model.labels_ == k].mean(axis=0) for k in range(11)]
    assert np.abs(means - model.cluster_centers_).max() < 0.02
    ours, theirs = (kind(11, init=X[-11:]).fit(X) for kind in (fastem.KMeans, cluster.KMeans))
    assert ours.n_iter_ == theirs.n_iter_


def test_a_far_row_does_not_raise_the_noise_floor():
    X = np.r_[np.random.default_rng(0).normal(size=(2000, 4)), np.full((1, 4), 2e8)]
    assert fastem.PPCA(1).fit(X).noise_variance_ == pytest.approx(1, rel=0.1)
    with pytest.warns(UserWarning, match="Column 0 of X has values so far"):
        fastem.MixtureSourcePPCA(2, 2, random_state=0, tol=1).fit(X)


@pytest.mark.parametrize("n_features", [4, 30])
def test_a_mistyped_value_is_not_among_the_likeliest(n_features):
    X = load_iris().data if n_features == 4 else np.random.default_rng(0).normal(size=(400, 30))
    X[0, 0] = 51
    for seed in range(8):
        scores = fastem.GaussianMixture(3, random_state=seed).fit(X).score_samples(X)
        assert scores[0] < np.quantile(scores, 0.4)


class TestRounding:
    X = np.random.default_rng(0).normal(0, [0.4, 0.6], (500, 2)).round() @ [[1, 1], [0, 1]]

    def objective(self, covariance):
        """The log-likelihood, less the tapered charge for a step of 1."""
        ratios = np.maximum(8 / 12 / np.linalg.eigvalsh(covariance), 1)
        density = stats.multivariate_normal(self.X.mean(axis=0), covariance)
        return density.logpdf(self.X).mean() - np.sum(ratios - 1 - np.log(ratios)) / 14

    def test_the_fit_maximises_the_bound_that_it_reports(self):
        def loss(x):
            root = np.array([[x[0], 0], x[1:]])
            return -self.objective(root @ root.T)

        model = fastem.GaussianMixture().fit(self.X)
        best = optimize.minimize(loss, [1, 0, 1])
        assert model.lower_bound_ == pytest.approx(self.objective(model.covariances_[0]), abs=1e-9)
        assert model.lower_bound_ == pytest.approx(-best.fun, abs=1e-7)

    @pytest.mark.filterwarnings("ignore:Best performing")
    @pytest.mark.parametrize("name", [*MIXTURES[:-1], "variational diag"])
    def test_the_bound_never_falls(self, name):
        X = np.r_[self.X, [[9.0, 9], [9, 12]]]
        model = make(name, 5, tol=0, max_iter=60, refine=False).fit(X)
        assert np.diff(model.lower_bounds_).min() > -1e-7 * abs(model.lower_bound_)

    def test_a_component_of_ordinary_width_is_left_alone(self):
        X = np.random.default_rng(0).normal(0, 2, (500, 2)).round()
        model = fastem.GaussianMixture().fit(X)
        assert_close(model.covariances_[0], np.cov(X.T, bias=True) + 1e-6 * np.eye(2), 1e-12)
        assert model.lower_bound_ == pytest.approx(model.score(X), abs=1e-12)


@pytest.mark.filterwarnings("ignore:The best n_components")
class TestSelector:
    def check(self, X, y, sizes):
        selector = fastem.MixtureSelector(range(1, 8), random_state=0, verbose=False).fit(X)
        assert selector.best_params_["n_components"] in sizes
        assert adjusted_rand_score(y, selector.predict(X)[: len(y)]) > 0.9

    def test_zeros_and_a_bell(self):
        X = np.r_[np.zeros(150), np.random.default_rng(1).normal(7, 1, 90)][:, None]
        self.check(X, X[:, 0] > 0, [2])

    def test_a_stray_row(self):
        X, y = groups(1, 300, [(0, 0), (30, 30)])
        self.check(np.r_[np.where(y[:, None], 4 * X, X), [[-900, 700]]], y, [2, 3])

    def test_a_flag_that_agrees_with_the_groups(self):
        X, y = groups(1, 200, [(0, 0), (8, 0)])
        self.check(np.c_[X, y], y, [2])

    def test_fewer_rows_than_columns(self):
        X, y = groups(1, 36, 3 * np.random.default_rng(0).normal(size=(3, 40)))
        self.check(X, y, [3])

    @pytest.mark.parametrize("deviation", [0.6, 1, 2])
    def test_a_rounded_normal(self, deviation):
        X = np.random.default_rng(1).normal(0, deviation, (3000, 1)).round()
        self.check(X / 10, np.zeros(3000), [1])

    @pytest.mark.parametrize("n_features", [1, 3])
    def test_no_model_is_worse_than_one_nested_in_it(self, n_features):
        X = np.random.default_rng(0).standard_t(4, (200, n_features))
        selector = fastem.MixtureSelector(range(1, 6), SHAPES, random_state=0, verbose=False).fit(X)
        assert list(selector.results_["covariance_type"][::5]) == list(selector.covariance_type)
        full, tied, diag, spherical = table = selector.results_["log_likelihood"].reshape(4, 5)
        assert (
            min(np.min([full - tied, full - diag, diag - spherical]), np.diff(table).min()) > -1e-3
        )
        if n_features == 1:
            assert_close(full, spherical, 1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_a_weak_subspace_with_gaps_does_not_lower_the_bound(seed):
    X = np.random.default_rng(0).normal(size=(300, 6)) + 9 * np.eye(6)[np.arange(300) % 3]
    X[2:][np.random.default_rng(seed).random((298, 6)) < 0.1] = np.nan
    assert np.diff(fastem.MixtureOfPPCA(4, random_state=0).fit(X).lower_bounds_).min() > -1e-9


def test_ppca_names_a_column_that_a_fill_value_swamps():
    X = np.random.default_rng(0).normal(size=(300, 6))
    X[0, 2] = 1e20
    with pytest.warns(UserWarning, match="Column 2 of X has values so far"):
        fastem.PPCA(2).fit(X)
