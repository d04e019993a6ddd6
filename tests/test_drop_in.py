"""What scikit-learn, and programs written for it, expect of an estimator."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from scipy.special import logsumexp
from sklearn import cluster, mixture
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fastem
from tests.conftest import unconverged
from tests.estimators import CLASSES, COMMON, outputs, small
from tests.reference import assert_close, blobs, explicit_start, log_joint, parameters

pytestmark = [unconverged, pytest.mark.filterwarnings("ignore:The best n_components")]

X = blobs(600, 3, 2, separation=8)[0]
WEIGHTS = np.arange(600) % 3
COLUMNS = ["a", "b", "c"]


@pytest.mark.filterwarnings("ignore")  # as they are when scikit-learn runs these
@pytest.mark.parametrize(
    "model",
    [*map(small, CLASSES), fastem.KMeans(), fastem.PPCA()],
    ids=lambda model: type(model).__name__,
)
def test_scikit_learns_checks(model):
    results = check_estimator(model, on_fail=None)
    assert len(results) > 40
    assert [
        (each["check_name"], each["exception"]) for each in results if each["status"] == "failed"
    ] == []


@pytest.mark.parametrize("name", CLASSES)
class TestEveryEstimator:
    def test_a_parallel_search_routes_weights_through_a_pipeline(self, name):
        with sklearn.config_context(enable_metadata_routing=True):
            model = small(name).set_fit_request(sample_weight=True)
            model.set_score_request(sample_weight=True)
            scaler = StandardScaler().set_fit_request(sample_weight=False)
            grid = {f"{type(model).__name__.lower()}__tol": [model.tol]}
            pipeline = make_pipeline(scaler, model).set_score_request(sample_weight=True)
            search = GridSearchCV(pipeline, grid, n_jobs=2, cv=2)
            search.set_params(error_score="raise").fit(X, sample_weight=WEIGHTS)
        scaled = StandardScaler().fit_transform(X)
        assert search.score(X) == small(name).fit(scaled, sample_weight=WEIGHTS).score(scaled)

    @pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
    def test_frames(self, name, library):
        columns = dict(zip(COLUMNS, X.T, strict=True))
        frame = library.DataFrame(columns)
        model = small(name, columns="gaussian").fit(frame)
        assert model.feature_names_in_.tolist() == COLUMNS
        assert model.score(frame) == pytest.approx(small(name).fit(X).score(X), rel=1e-9)
        with pytest.raises(ValueError, match=r"same order.*\nColumn 1 is 'c', not 'b'"):
            model.score(frame[["a", "c", "b"]])
        for bad in (["x"] * len(X), np.arange(len(X)).astype("datetime64[ms]")):
            for method in (model.fit, model.score):
                with pytest.raises(ValueError, match="Column 'b'"):
                    method(library.DataFrame(columns | {"b": bad}))
        if hasattr(model, "transform"):
            model.set_output(transform=library.__name__)
            for found in (model.transform(frame), model.fit_transform(frame)):
                assert isinstance(found, library.DataFrame)
                assert list(found.columns) == model.get_feature_names_out().tolist()
                assert found.columns[0] == f"{type(model).__name__.lower()}0"

    def test_public_attributes_are_the_only_state(self, name):
        fitted, by_hand = small(name).fit(X), small(name).fit(X[::-1] * 3 + 1)
        outputs(by_hand, X)
        for blank in (by_hand, small(name)):
            for attribute, value in vars(fitted).items():
                if attribute.endswith("_") and attribute != "n_features_in_":
                    setattr(blank, attribute, value)
            np.testing.assert_equal(outputs(blank, X, COMMON), outputs(fitted, X, COMMON))

    def test_a_start_on_few_rows_ignores_their_order_and_repeats(self, name):
        weighted = small(name).fit(X[:90], sample_weight=WEIGHTS[:90])
        repeated = small(name).fit(X[:90].repeat(WEIGHTS[:90], axis=0)[::-1])
        assert_close(*(tuple(outputs(each, X).values()) for each in (weighted, repeated)), 1e-7)


def test_integer_parameters_assigned_to_an_unfitted_model():
    model = fastem.GaussianMixture()
    model.weights_, model.means_ = np.array([0.25, 0.75]), np.array([[0, 9, 4]]).T[::2]
    model.covariances_ = np.array([1, 4]).reshape(2, 1, 1)
    model.precisions_cholesky_, model.fit = model.covariances_**-0.5, None
    expected = log_joint(X[:, :1], *parameters(model), "full")
    assert_close(model.score_samples(X[:, :1]), logsumexp(expected, axis=1), 1e-13)
    assert set(model.sample(99)[1]) == {0, 1}


def test_the_private_methods_that_speech_code_calls(shape):
    fitted = fastem.GaussianMixture(2, covariance_type=shape).fit(X)
    model = fastem.GaussianMixture(covariance_type=shape)
    model._set_parameters(fitted._get_parameters())
    expected = log_joint(X, *parameters(fitted), shape)
    assert_close(model._estimate_weighted_log_prob(X.T.copy().T), expected, 1e-12)
    assert_close(model._estimate_log_prob(X) + model._estimate_log_weights(), expected, 1e-12)
    model._m_step(X, model._e_step(X)[1])
    stepped = fitted.set_params(warm_start=True, max_iter=1).fit(X)
    assert_close(parameters(model), parameters(stepped), 1e-6)


class HeldWeights:
    def _m_step(self, X, log_resp, **options):
        super()._m_step(X, log_resp, **options)
        self.weights_ = np.array([0.3, 0.7]) + 0 * self.reg_covar


class Tempered:
    def _e_step(self, X, **options):
        bound, log_resp = super()._e_step(X, **options)
        return bound, log_resp / 9 - logsumexp(log_resp / 9, axis=1, keepdims=True)


class Biased:
    def _estimate_log_prob(self, X, **options):
        return super()._estimate_log_prob(X, **options) + np.array([0, 30])


@pytest.mark.parametrize("steps", [HeldWeights, Tempered, Biased])
@pytest.mark.parametrize("name", ["GaussianMixture", "BayesianGaussianMixture"])
def test_a_subclass_with_its_own_steps_behaves_as_it_did(name, steps):
    ours, theirs = (
        type("Mine", (steps, getattr(home, name)), {})(n_components=2, tol=1e-3, random_state=0)
        for home in (fastem, mixture)
    )
    assert_close(
        *(tuple(outputs(each.fit(X), X, COMMON).values()) for each in (ours, theirs)), 1e-9
    )
    assert ours.reg_covar == ours.set_params(tol="auto").fit(X).tol == "auto"
    with pytest.raises(TypeError, match=r"Mine overrides _.* no sample_weight"):
        ours.fit(X, sample_weight=WEIGHTS)
    with pytest.raises(TypeError, match="no partial_fit"):
        ours.partial_fit(X)


def test_a_subclass_of_k_means_keeps_its_own_seeds():
    class Mine(fastem.KMeans):
        def _init_centroids(self, X, *_, **__):
            return X[:5].copy()

    expected = cluster.KMeans(5, init=X[:5], max_iter=1).fit(X).cluster_centers_
    assert_close(Mine(5, max_iter=1).fit(X).cluster_centers_, expected, 1e-12)


def test_a_subclass_with_no_steps_of_its_own_keeps_the_fused_pass():
    class Mine(fastem.GaussianMixture):
        def _helper(self):
            pass

    assert Mine().fit(X, sample_weight=WEIGHTS).weight_seen_ == WEIGHTS.sum()


def test_k_means_reports_as_scikit_learn_does(capsys):
    model = fastem.KMeans(5, tol=0, verbose=1, refine=False).fit(X)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Initialization complete"
    assert lines[-2:] == [
        f"Iteration {model.n_iter_ - 1}, inertia {model.inertia_}.",
        f"Converged at iteration {model.n_iter_ - 1}: strict convergence.",
    ]


@pytest.mark.parametrize("density", [0.05, 0.5])
def test_sparse_rows_give_the_dense_result(density):
    rows = sparse.random(300, 40, density, "csr", random_state=0)
    model = fastem.KMeans(3, init=rows[:3].toarray())
    found, expected = (outputs(model.fit(each), each) for each in (rows, rows.toarray()))
    assert_close(tuple(found.values()), tuple(expected.values()), 1e-7)


def test_the_patch_is_undone_even_by_an_error():
    before = mixture.GaussianMixture, mixture.BayesianGaussianMixture, cluster.KMeans
    ours = fastem.GaussianMixture, fastem.BayesianGaussianMixture, fastem.KMeans

    def patched_twice():
        with fastem.patch_sklearn():
            fastem.patch_sklearn().close()
            raise KeyError(mixture.GaussianMixture, mixture.BayesianGaussianMixture, cluster.KMeans)

    with pytest.raises(KeyError) as caught:
        patched_twice()
    assert caught.value.args == ours
    assert (mixture.GaussianMixture, mixture.BayesianGaussianMixture, cluster.KMeans) == before


@pytest.mark.parametrize(
    "model",
    [
        fastem.GaussianMixture(**explicit_start(X, 2, "diag"), init_params=np.arange(600) % 2),
        fastem.BayesianGaussianMixture(n_components=3),
        fastem.KMeans(3),
        fastem.PPCA(2),
        fastem.PPCA(1, "diagonal"),
        fastem.MixtureSelector((1, 2, 3), ["full", "tied", "diag", "spherical"]),
        make_pipeline(StandardScaler(), fastem.KMeans(3)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_to_sklearn_gives_the_same_outputs_and_can_refit(model):
    found = fastem.to_sklearn(model.fit(X))
    assert "fastem" not in str([type(each) for each in [found, *found.get_params().values()]])
    expected = outputs(model, X)
    for name, values in outputs(found, X).items():
        if not (name.startswith("score") and hasattr(model, "mean_prior")):  # not a density there
            assert_close(values, expected[name], 1e-9)
    assert np.isfinite(clone(found).fit(X).score(X))


def test_to_sklearn_says_what_to_do_without_a_counterpart():
    with pytest.raises(TypeError, match="to_mixture"):
        fastem.to_sklearn(small("subspaces").fit(X))


@pytest.mark.parametrize("kind", [fastem.StudentMixture, fastem.LatentClassMixture])
def test_to_sklearn_refuses_a_pipeline_whose_step_has_no_counterpart(kind):
    with pytest.raises(TypeError, match=f"no counterpart of {kind.__name__}"):
        fastem.to_sklearn(make_pipeline(kind(2)))
