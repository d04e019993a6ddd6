"""KMeans against scikit-learn and brute force."""

import inspect

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning

from fastem import KMeans
from tests.reference import assert_close, blobs, squared_distances


def assert_consistent(model, X, weights=1):
    distances = squared_distances(X, model.cluster_centers_)
    np.testing.assert_array_equal(model.labels_, distances.argmin(axis=1))
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    assert model.inertia_ == pytest.approx((weights * distances.min(axis=1)).sum(), rel=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"tol": 0}, {"max_iter": 3}, {"algorithm": "elkan"}], ids=str
)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", [(9, 1, 2), (777, 3, 5), (20_011, 2, 60), (6000, 33, 20)], ids=str)
def test_takes_the_same_steps_as_scikit_learn(size, weighted, options):
    X, _ = blobs(*size)
    weights = np.random.default_rng(0).uniform(0.1, 2, len(X)) if weighted else None
    ours, theirs = (
        kind(size[2], init=X[: size[2]], **options).fit(X, sample_weight=weights)
        for kind in (KMeans, cluster.KMeans)
    )
    assert (ours.n_iter_, ours.labels_.dtype) == (theirs.n_iter_, theirs.labels_.dtype)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    assert_close(ours.cluster_centers_, theirs.cluster_centers_, 1e-11)
    assert_close(ours.inertia_, theirs.inertia_, 1e-11)
    assert_close(ours.transform(X), theirs.transform(X), 1e-7)
    assert_close(ours.score(X, None, weights), theirs.score(X, None, weights), 1e-11)


def test_empty_clusters_are_refilled_as_scikit_learn_does():
    X, _ = blobs(3000, 3, 6, separation=10)
    init = np.r_[X[:3], 1e3 + X[:3]]
    ours, theirs = KMeans(6, init=init).fit(X), cluster.KMeans(6, init=init).fit(X)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    assert (ours.n_iter_, len(set(ours.labels_))) == (theirs.n_iter_, 6)


def test_no_cluster_is_left_empty_by_the_last_step():
    X = np.array([[0.0], [1], [1.1], [4.9], [5], [6]])
    model = KMeans(3, init=[[-1.5], [3], [7.5]], max_iter=1).fit(X)
    assert len(set(model.labels_)) == 3
    assert_consistent(model, X)


@pytest.mark.parametrize("n_rows", [20, 30_000])
def test_fewer_distinct_rows_than_clusters(n_rows):
    X = np.resize([[0.1, 0.7], [5.3, 1], [2, 2]], (n_rows, 2))
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = KMeans(5, random_state=0).fit(X)
    assert model.inertia_ == 0
    assert_consistent(model, X)


@pytest.mark.parametrize("n_clusters", [1, 7])
def test_one_cluster_or_one_for_each_row(n_clusters):
    X, _ = blobs(7, 2, 2)
    expected = X.var(axis=0).sum() * 7 if n_clusters == 1 else 0
    assert KMeans(n_clusters).fit(X).inertia_ == pytest.approx(expected)


@pytest.mark.parametrize("init", ["k-means++", "random", lambda X, k, random_state: X[:k]])
@pytest.mark.parametrize("n_rows", [300, 20_000])
def test_weightless_rows_have_no_say_but_get_labels(n_rows, init):
    X, _ = blobs(n_rows, 2, 4, separation=10)
    strays, weights = 1e3 * blobs(40, 2, 4)[0], np.r_[np.zeros(40), np.ones(n_rows)]
    padded = KMeans(4, init=init, random_state=0).fit(np.r_[strays, X], sample_weight=weights)
    assert padded.inertia_ == pytest.approx(
        KMeans(4, init=init, random_state=0).fit(X).inertia_, rel=1e-3
    )
    assert_consistent(padded, np.r_[strays, X], weights)


def test_integer_weights_equal_repeated_rows():
    X, _ = blobs(900, 3, 5)
    weights = np.random.default_rng(0).integers(4, size=len(X))
    a = KMeans(5, init=X[:5]).fit(X, sample_weight=weights)
    b = KMeans(5, init=X[:5]).fit(np.repeat(X, weights, axis=0))
    assert_close((a.cluster_centers_, a.inertia_), (b.cluster_centers_, b.inertia_), 1e-12)


def test_light_rows_keep_their_mean_when_a_heavy_row_leaves():
    X, weights = np.array([[0.1], [0.2], [6], [6.5]]), np.array([1e-9, 1e-9, 1e9, 1e9])
    model = KMeans(2, init=[[5.9], [6.6]], tol=0).fit(X, sample_weight=weights)
    for k, centre in enumerate(model.cluster_centers_):
        members = model.labels_ == k
        assert centre == pytest.approx(
            np.average(X[members, 0], weights=weights[members]), rel=1e-12
        )


class TestFloat32:
    def test_map_coordinates(self):
        X = (1e-3 * blobs(20_000, 2, 9, separation=10)[0] + [48.85, 122.35]).astype(np.float32)
        model = KMeans(9, random_state=0).fit(X)
        assert model.cluster_centers_.dtype == model.transform(X).dtype == np.float32
        assert_consistent(model, X)

    def test_near_ties_and_remote_rows_get_the_truly_nearest_centre(self):
        rng = np.random.default_rng(0)
        model = KMeans(6, random_state=0).fit(rng.normal(size=(99, 20)).astype(np.float32))
        a, b = model.cluster_centers_[:2]
        midway = (a + b) / 2 + 1e-7 * rng.normal(size=(500, 20))
        X = np.r_[midway, 1e7 * rng.normal(size=(500, 20))].astype(np.float32)
        expected = squared_distances(X, model.cluster_centers_).argmin(axis=1)
        for dtype in ("float32", "float64"):
            np.testing.assert_array_equal(model.predict(X.astype(dtype)), expected)

    def test_sums_over_many_rows(self):
        X = (2000.6 + 0.1 * blobs(500_000, 1, 1)[0]).astype(np.float32)
        assert KMeans(1).fit(X).cluster_centers_[0, 0] == np.float32(X.mean(dtype=float))

    @pytest.mark.parametrize("scale", [1e-25, 1e25])
    def test_extreme_scales(self, scale):
        X = (scale * blobs(500, 2, 3, separation=10)[0]).astype(np.float32)
        assert_consistent(KMeans(3, random_state=0).fit(X), X)

    def test_distances_whose_squares_overflow(self):
        model = KMeans(1).fit(np.zeros((2, 2), np.float32))
        remote = np.array([[3e25, 4e25]], np.float32)
        assert model.transform(remote) == pytest.approx(5e25)
        assert model.score(remote) == pytest.approx(-25e50)


def test_very_sparse_data_goes_to_the_parent_and_is_never_made_dense(monkeypatch):
    X = np.maximum(blobs(300, 5, 3, separation=10)[0] - 2, 0)
    assert np.count_nonzero(X) < X.size / 4
    for kind in (sparse.csr_array, sparse.csr_matrix):
        monkeypatch.setattr(kind, "toarray", None)
    start = X[X.any(axis=1)][:3]
    dense, thin = (KMeans(3, init=start).fit(data) for data in (X, sparse.csr_array(X)))
    assert_close(thin.cluster_centers_, dense.cluster_centers_, 1e-12)
    rows = sparse.csr_matrix(X, dtype=np.float32)
    np.testing.assert_array_equal(dense.predict(rows), thin.predict(X))
    assert_close(dense.transform(rows), thin.transform(X), 1e-5)
    assert_close(dense.score(rows), thin.score(X), 1e-5)


def test_takes_every_argument_of_its_parent():
    theirs, ours = (inspect.signature(kind).parameters for kind in (cluster.KMeans, KMeans))
    assert all(ours[name].default == theirs[name].default for name in theirs)


def test_transforms_to_a_named_frame():
    frame = pd.DataFrame(blobs(50, 2, 2)[0], index=range(50, 100), columns=["a", "b"])
    out = KMeans(2).set_output(transform="pandas").fit_transform(frame)
    assert (out.columns.tolist(), out.index[0]) == (["kmeans0", "kmeans1"], 50)


def test_restarts_keep_the_lowest_inertia():
    X, rng = np.random.default_rng(0).uniform(size=(300, 2)), np.random.RandomState(0)
    singles = [KMeans(9, refine=False, random_state=rng).fit(X).inertia_ for _ in range(4)]
    assert KMeans(9, refine=False, n_init=4, random_state=0).fit(X).inertia_ == min(singles)


def test_bad_starting_centres():
    X, _ = blobs(50, 2, 2)
    for init, cause in [(X[:3], "number of clusters"), (X[:2, :1], "number of features")]:
        with pytest.raises(ValueError, match=cause):
            KMeans(2, init=init).fit(X)
    with pytest.raises(ValueError, match="too far"):
        KMeans(2, init=1e200 * X[:2]).fit(X)
    with pytest.warns(RuntimeWarning, match="only one init"):
        KMeans(2, init=X[:2], n_init=3).fit(X)
