"""Other people's programs on fastem. Install the `clients` extra, and run `pytest -m clients`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastem
from tests.reference import assert_close, blobs

pytestmark = [pytest.mark.clients, pytest.mark.filterwarnings("ignore")]

X, LABELS = blobs(3000, 4, 3, separation=12)


@pytest.fixture
def patched():
    with fastem.patch_sklearn():
        yield


def test_rdt(patched):
    from rdt.transformers import ClusterBasedNormalizer

    frame = pd.DataFrame({"x": X[:, 0] / X[:, 0].std() + 30 * LABELS})
    normaliser = ClusterBasedNormalizer()
    encoded = normaliser.fit_transform(frame, "x")
    assert type(normaliser._bgm_transformer) is fastem.BayesianGaussianMixture
    assert encoded.groupby("x.component").apply(lambda rows: np.ptp(LABELS[rows.index])).max() == 0
    assert np.median(np.abs(normaliser.reverse_transform(encoded) - frame)) < 1e-9


def test_scikit_image():
    from skimage.feature import fisher_vector, learn_gmm

    with fastem.patch_sklearn():
        model = learn_gmm(np.split(X, 10), n_modes=3)
        found = fisher_vector(X[:100], model, improved=True)
    assert type(model) is fastem.GaussianMixture
    assert_close(found, fisher_vector(X[:100], fastem.to_sklearn(model), improved=True), 1e-6)


def test_pyod(patched):
    from pyod.models.gmm import GMM

    outliers = np.random.default_rng(0).uniform(-20, 20, (30, 4))
    detector = GMM(3, random_state=0).fit(X)
    assert type(detector.detector_) is fastem.GaussianMixture
    scores = detector.decision_function(np.r_[X, outliers])
    assert roc_auc_score(np.arange(len(scores)) >= len(X), scores) > 0.999


def test_imbalanced_learn():
    from imblearn.over_sampling import KMeansSMOTE

    is_rare = (LABELS == 0).astype(int)
    sampler = KMeansSMOTE(kmeans_estimator=fastem.KMeans(6, random_state=0), random_state=0)
    rows, classes = sampler.fit_resample(X, is_rare)
    assert classes.mean() == pytest.approx(0.5, abs=0.01)
    assert rows[len(X) :].mean(axis=0) == pytest.approx(X[LABELS == 0].mean(axis=0), abs=0.3)


def test_hmmlearn(patched, monkeypatch):
    from hmmlearn.hmm import GaussianHMM

    fits, fit = [], fastem.KMeans.fit
    monkeypatch.setattr(fastem.KMeans, "fit", lambda *given: fits.append(1) or fit(*given))
    order = np.argsort(np.arange(len(X)) // 300 * 3 + LABELS)
    chain = GaussianHMM(3, "full", init_params="mc", random_state=0)
    chain.startprob_, chain.transmat_ = np.full(3, 1 / 3), np.full((3, 3), 1 / 3)
    states = chain.fit(X[order]).predict(X[order])
    assert fits
    assert adjusted_rand_score(states, LABELS[order]) > 0.99


@pytest.mark.parametrize(
    "model",
    [
        fastem.GaussianMixture(3),
        fastem.GaussianMixture(3, covariance_type="diag"),
        fastem.BayesianGaussianMixture(n_components=3),
        make_pipeline(StandardScaler(), fastem.KMeans(3)),
    ],
    ids=["full", "diag", "variational", "k-means"],
)
def test_onnx(model):
    from onnxruntime import InferenceSession
    from skl2onnx import to_onnx

    rows = X.astype(np.float32)
    exported = to_onnx(fastem.to_sklearn(model.fit(X)), rows[:1], target_opset=18)
    labels, scores = InferenceSession(exported.SerializeToString()).run(None, {"X": rows})
    np.testing.assert_array_equal(labels.ravel(), model.predict(rows))
    method = model.transform if hasattr(model, "transform") else model.predict_proba
    assert_close(scores, method(rows), 1e-4)
