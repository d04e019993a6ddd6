"""GaussianMixture against scikit-learn, mclust and scipy."""

import inspect
import pickle

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from sklearn import datasets, mixture
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from fastem import GaussianMixture
from tests.conftest import unconverged
from tests.reference import (
    as_matrices,
    assert_close,
    blobs,
    explicit_start,
    log_joint,
    m_step,
    parameters,
    same_partition,
)

METHODS = ["kmeans", "k-means++", "random", "random_from_data"]


@unconverged
@pytest.mark.parametrize(
    "size",
    [
        (500, 1, 3),
        (999, 3, 4),
        (1200, 17, 3),
        (1500, 200, 2),
        (25, 2, 2),
        (300, 5, 1),
        (9000, 6, 5),
    ],
    ids=str,
)
def test_twenty_iterations_equal_scikit_learns(size, shape):
    X, _ = blobs(*size)
    options = explicit_start(X, size[2], shape) | {"max_iter": 20, "tol": 0, "reg_covar": 1e-6}
    ours, theirs = GaussianMixture(**options).fit(X), mixture.GaussianMixture(**options).fit(X)
    assert {name for name in vars(theirs) if name.endswith("_")} <= vars(ours).keys()
    for name in ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"):
        assert_close(getattr(ours, name), getattr(theirs, name), 1e-9)
    assert_close(ours.lower_bounds_, theirs.lower_bounds_, 1e-9)
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        assert_close(getattr(ours, method)(X), getattr(theirs, method)(X), 1e-9)


@unconverged
def test_one_row_for_each_component_equals_scikit_learn(shape):
    X, _ = blobs(6, 3, 6, separation=20)
    options = explicit_start(X, 6, shape) | {"max_iter": 20, "tol": 0, "reg_covar": 1e-2}
    options["means_init"] = X + 0.1
    ours, theirs = GaussianMixture(**options).fit(X), mixture.GaussianMixture(**options).fit(X)
    assert_close(parameters(ours), parameters(theirs), 1e-9)
    assert len(set(GaussianMixture(6, covariance_type=shape).fit_predict(X))) == 6


def test_stops_on_the_same_iteration_as_scikit_learn(shape):
    X, _ = blobs(2000, 3, 4)
    options = explicit_start(X, 4, shape) | {"reg_covar": 1e-6, "tol": 1e-3}
    ours, theirs = GaussianMixture(**options).fit(X), mixture.GaussianMixture(**options).fit(X)
    assert (ours.n_iter_, ours.converged_) == (theirs.n_iter_, True)
    assert ours.lower_bound_ == pytest.approx(theirs.lower_bound_, abs=1e-10)


# Log-likelihoods that mclust 6.0.0 reaches from the known classes.
@pytest.mark.parametrize(
    ("load", "shape", "expected"),
    [
        (datasets.load_iris, "full", -180.185477131303),
        (datasets.load_iris, "tied", -256.354043125583),
        (datasets.load_iris, "diag", -306.860460506213),
        (datasets.load_iris, "spherical", -384.31409506082),
        (datasets.load_wine, "full", -2781.24412816791),
        (datasets.load_wine, "tied", -3171.22927794719),
        (datasets.load_wine, "diag", -3294.26187620692),
        (datasets.load_wine, "spherical", -11183.5173990898),
    ],
)
def test_reproduces_mclust(load, shape, expected):
    X, y = load(return_X_y=True)
    model = GaussianMixture(
        3, covariance_type=shape, init_params=y, reg_covar=0, tol=1e-13, max_iter=1000
    )
    assert model.fit(X).score(X) * len(X) == pytest.approx(expected, abs=1e-6)


@unconverged
def test_the_bound_never_falls(shape):
    X, _ = blobs(3000, 4, 5)
    model = GaussianMixture(5, covariance_type=shape, reg_covar=0, tol=0, random_state=0).fit(X)
    assert np.diff(model.lower_bounds_).min() > -1e-13


def test_takes_every_argument_of_its_parent():
    theirs = inspect.signature(mixture.GaussianMixture).parameters
    ours = inspect.signature(GaussianMixture).parameters
    assert [name for name in theirs if ours[name].default != theirs[name].default] == [
        "tol",
        "reg_covar",
        "max_iter",
    ]
    assert isinstance(GaussianMixture(), mixture.GaussianMixture)


class TestStarts:
    @pytest.mark.parametrize("method", METHODS)
    def test_every_method_finds_clear_clusters(self, method, shape):
        X, y = blobs(900, 3, 3, separation=25)
        model = GaussianMixture(3, covariance_type=shape, init_params=method, n_init=10)
        assert same_partition(model.set_params(random_state=0).fit_predict(X), y)

    @pytest.mark.parametrize("method", METHODS)
    def test_no_iterations_leave_a_valid_model(self, method):
        X, _ = blobs(200, 2, 3)
        model = GaussianMixture(3, init_params=method, max_iter=0, random_state=0).fit(X)
        assert (model.weights_.sum(), model.n_iter_) == (pytest.approx(1), 0)
        assert np.isin(model.means_, X).all() == (method in ("k-means++", "random_from_data"))

    def test_labels_start_with_an_m_step(self, shape):
        X, y = blobs(300, 3, 3)
        model = GaussianMixture(3, covariance_type=shape, init_params=y, max_iter=0, reg_covar=0)
        assert_close(parameters(clone(model).fit(X)), m_step(X, np.eye(3)[y], shape), 1e-12)

    def test_given_means_get_the_weights_and_covariances_of_their_own_rows(self):
        X, y = blobs(900, 2, 3, separation=60)
        X, y = X[y + np.arange(900) % 3 > 1], y[y + np.arange(900) % 3 > 1]
        expected = m_step(X, np.eye(3)[y], "full")
        model = GaussianMixture(3, means_init=expected[1], max_iter=0, reg_covar=0).fit(X)
        assert_close(parameters(model), expected, 1e-12)

    def test_a_given_mean_with_no_rows_starts_wide(self, shape):
        X, _ = blobs(300, 2, 1)
        model = GaussianMixture(2, covariance_type=shape, means_init=[[0, 0], [50, 50]], max_iter=0)
        assert model.fit(X).weights_[1] == pytest.approx(1 / 301)
        assert as_matrices(model.covariances_, shape, 2, 2)[1, 0, 0] > 0.3

    def test_a_given_mean_with_one_row_does_not_start_collapsed(self, shape):
        X = np.r_[blobs(300, 2, 1)[0], [[9, 9]]]
        options = {"means_init": [[0, 0], [9, 9]], "max_iter": 0, "reg_covar": 0}
        model = GaussianMixture(2, covariance_type=shape, **options).fit(X)
        assert as_matrices(model.covariances_, shape, 2, 2)[1, 0, 0] > 0.3

    def test_restarts_keep_the_best(self):
        X = np.random.default_rng(0).uniform(size=(200, 2))
        rng = np.random.RandomState(0)
        singles = [GaussianMixture(6, random_state=rng).fit(X).lower_bound_ for _ in range(5)]
        assert len(set(singles)) > 1
        assert GaussianMixture(6, n_init=5, random_state=0).fit(X).lower_bound_ == max(singles)

    @unconverged
    def test_warm_start_goes_on_where_it_stopped(self, shape):
        X, _ = blobs(500, 3, 3)
        options = {"covariance_type": shape, "random_state": 0, "tol": 0}
        stepped = GaussianMixture(3, max_iter=2, warm_start=True, **options).fit(X).fit(X).fit(X)
        straight = GaussianMixture(3, max_iter=6, **options).fit(X)
        assert_close(parameters(stepped), parameters(straight), 1e-10)
        with pytest.raises(ValueError, match="warm_start or partial_fit needs"):
            stepped.fit(X[:, :2])


class TestWeights:
    def test_integers_equal_repeated_rows(self, shape):
        X, _ = blobs(600, 3, 3)
        weights = np.random.default_rng(0).integers(4, size=len(X))
        repeated = np.repeat(X, weights, axis=0)
        model = GaussianMixture(**explicit_start(X, 3, shape))
        a, b = clone(model).fit(X, sample_weight=weights), clone(model).fit(repeated)
        assert a.n_iter_ == b.n_iter_
        assert_close(parameters(a), parameters(b), 1e-10)
        for method in ("score", "bic", "aic"):
            weighted = getattr(a, method)(X, sample_weight=weights)
            assert weighted == pytest.approx(getattr(b, method)(repeated), rel=1e-10)

    @pytest.mark.parametrize("method", METHODS)
    def test_weightless_rows_have_no_say_even_in_the_start(self, method):
        X, _ = blobs(400, 2, 3, separation=8)
        weights = np.r_[np.zeros(50), np.random.default_rng(0).uniform(1, 2, len(X))]
        model = GaussianMixture(3, init_params=method, random_state=0)
        padded = clone(model).fit(np.r_[np.full((50, 2), 1e200), X], sample_weight=weights)
        assert_close(parameters(padded), parameters(model.fit(X, None, weights[50:])), 1e-10)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
    def test_their_scale_does_not_matter(self, scale, dtype):
        X = blobs(400, 2, 3)[0].astype(dtype)
        weights = np.random.default_rng(0).uniform(size=len(X))
        a, b = (GaussianMixture(3, random_state=0).fit(X, None, weights * s) for s in (scale, 1))
        assert_close(parameters(a), parameters(b), 1e-10)


class TestGivenParameters:
    @pytest.fixture
    def truth(self, shape):
        X, y = blobs(600, 3, 3, separation=6)
        return m_step(X[:400], np.eye(3)[y[:400]], shape)

    def test_scores_equal_scipys_far_into_the_tails(self, truth, shape):
        model = GaussianMixture.from_parameters(*truth, shape)
        X = blobs(100, 3, 3)[0] * np.geomspace(1, 1e5, 100)[:, None]
        joint = log_joint(X, *truth, shape)
        np.testing.assert_allclose(model.score_samples(X), logsumexp(joint, axis=1), rtol=1e-11)
        expected = softmax(joint, axis=1)
        np.testing.assert_allclose(model.predict_proba(X), expected, rtol=1e-6, atol=1e-300)

    def test_samples_have_the_models_moments_in_any_leading_slice(self, truth, shape):
        X, y = GaussianMixture.from_parameters(*truth, shape).sample(200_000, random_state=0)
        assert_close(m_step(X[:60_000], np.eye(3)[y[:60_000]], shape), truth, 0.04)

    def test_samples_follow_the_seed(self, truth, shape):
        model = GaussianMixture.from_parameters(*truth, shape).set_params(random_state=1)
        np.testing.assert_array_equal(model.sample(9)[0], model.sample(9, random_state=1)[0])
        assert (model.sample(9)[0] != model.sample(9, random_state=2)[0]).all()

    def test_assigned_attributes_may_hold_any_root_of_the_precisions(self):
        X, y = blobs(300, 5, 2)
        weights, means, covariances = m_step(X, np.eye(2)[y], "full")
        model = GaussianMixture()
        model.weights_, model.means_ = weights, np.asfortranarray(means)
        model.precisions_cholesky_ = np.linalg.cholesky(np.linalg.inv(covariances))
        expected = logsumexp(log_joint(X, weights, means, covariances, "full"), axis=1)
        assert_close(model.score_samples(X), expected, 1e-12)

    def test_a_component_of_weight_zero_is_never_chosen(self):
        model = GaussianMixture.from_parameters([0, 1], [[0], [9]], [1, 1], "spherical")
        assert model.predict_proba([[0]]).tolist() == [[0, 1]]

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (([0.5, 0.6], [[0], [1]], [[[1]], [[1]]]), "normalized"),
            (([1], [0, 1], [[[1]]]), "means must be"),
            (([1], [[0, 1]], [[[1, 2], [2, 1]]]), "positive-definite"),
            (([1], [[0, 1]], [[[1, 0], [0.5, 1]]]), "symmetric"),
            (([1], [[0, 1]], [[1, 0], [0, 1]]), "shape"),
            (([1], [[0, np.nan]], [[1, 1]], "diag"), "NaN"),
            (([1], [[0, 1]], [[1, 0]], "diag"), "positive"),
            (([1], [[0, 1]], [[1, 1]], "round"), "covariance_type"),
        ],
    )
    def test_bad_ones_are_refused(self, arguments, message):
        with pytest.raises(ValueError, match=message):
            GaussianMixture.from_parameters(*arguments)


def test_warns_when_it_does_not_converge():
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not GaussianMixture(3, max_iter=1).fit(blobs(200, 2, 3)[0]).converged_


@pytest.mark.parametrize("verbose", [0, 1])
def test_verbose_shows_a_progress_bar(verbose, capsys):
    model = GaussianMixture(2, verbose=verbose).fit(blobs(200, 2, 2)[0])
    assert (f"EM: {model.n_iter_}it" in capsys.readouterr().err) == bool(verbose)


def test_pickles_hold_the_model_and_not_the_data():
    X, _ = blobs(5000, 3, 2)
    model = GaussianMixture(2).fit(X)
    blob = pickle.dumps(model)
    assert len(blob) < 3000
    assert b"fastem._" not in blob
    np.testing.assert_array_equal(pickle.loads(blob).score_samples(X), model.score_samples(X))


@pytest.mark.parametrize("size", [3, 4, 7, 16, 37])
def test_samples_follow_the_weights_and_skip_components_of_none(size):
    weights = np.arange(size) % 3 * (np.arange(size) < size - 1)
    weights = weights / weights.sum()
    parts = weights, np.zeros((size, 1)), np.ones((size, 1, 1))
    labels = GaussianMixture.from_parameters(*parts).sample(200_000, random_state=0)[1]
    shares = np.bincount(labels, minlength=size) / len(labels)
    np.testing.assert_allclose(shares, weights, rtol=0.05)


def test_cannot_score_or_sample_before_a_fit():
    with pytest.raises(NotFittedError):
        GaussianMixture().predict([[0.0]])
    with pytest.raises(NotFittedError):
        GaussianMixture().sample()


@unconverged
@pytest.mark.parametrize("prior", [None, "auto"])
@pytest.mark.parametrize("fixed", ["weights", "means", "covariances", ("weights", "covariances")])
def test_fixed_parameters_stay_and_the_rest_are_optimal(shape, fixed, prior):
    X, labels = blobs(400, 3, 2, separation=6)
    options = explicit_start(X, 2, shape) | {"reg_covar": 0, "tol": 0, "prior": prior}
    options["means_init"] = [X[labels == k].mean(axis=0) + 0.3 for k in range(2)]
    start = GaussianMixture(**options, max_iter=0).fit(X)
    model = GaussianMixture(**options, fixed=fixed, max_iter=400).fit(X)
    assert np.diff(model.lower_bounds_).min() > -1e-12
    rng = np.random.default_rng(0)
    for name in ("weights", "means", "covariances"):
        value = getattr(model, f"{name}_")
        if name in fixed:
            np.testing.assert_array_equal(value, getattr(start, f"{name}_"))
            continue
        nudge = {"weights": np.array([1, -1]), "means": rng.normal(size=value.shape)}.get(
            name, value
        )
        for step in (-1e-3, 1e-3):
            moved = {
                "weights": model.weights_,
                "means": model.means_,
                "covariances": model.covariances_,
            }
            moved = GaussianMixture.from_parameters(
                **moved | {name: value + step * nudge}, covariance_type=shape
            )
            moved.set_params(prior=prior, warm_start=True, max_iter=1).fit(X)
            assert moved.lower_bound_ < model.lower_bound_


def test_fixed_parameters_are_not_counted_and_are_checked():
    X = blobs(100, 3, 2)[0]
    model = GaussianMixture(2, fixed=["means", "weights"], random_state=0).fit(X)
    assert model.aic(X) == pytest.approx(2 * 12 - 200 * model.score(X))
    with pytest.raises(ValueError, match="'mean'"):
        GaussianMixture(fixed="mean").fit(X)
