"""k-means of wide rows and many centres, under the cosine, and from files."""

import copy

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.preprocessing import normalize

import fastem
from fastem import KMeans
from fastem._policy import POLICY
from fastem._starts.centres import CentreStart
from tests.conftest import peak_bytes
from tests.reference import assert_close, same_partition


def clusters(n_rows, n_features, n_clusters, spread, skew=0.0):
    """Round clusters, whose sizes differ by factors of about exp(skew); and their centres."""
    rng = np.random.default_rng(0)
    centres, sizes = (
        spread * rng.normal(size=(n_clusters, n_features)),
        rng.lognormal(0, skew, n_clusters),
    )
    labels = np.r_[
        np.arange(n_clusters).repeat(8), rng.choice(n_clusters, n_rows, p=sizes / sizes.sum())
    ]
    return rng.permutation(
        centres[labels[:n_rows]] + rng.normal(size=(n_rows, n_features))
    ), centres


def spherical_lloyd(X, centres, n_steps, weights=None):
    X, centres = normalize(X.astype(float)), normalize(centres.astype(float))
    weights = np.ones(len(X)) if weights is None else weights
    for _ in range(n_steps):
        members = np.eye(len(centres))[(X @ centres.T).argmax(axis=1)]
        centres = normalize((members.T * weights) @ X)
    return centres


def assert_is_a_fixed_point(model, X, weights=None):
    rows = normalize(X.astype(float)) if model.metric == "cosine" else X.astype(float)
    weights = np.ones(len(X)) if weights is None else weights
    squares = cdist(rows, model.cluster_centers_, "sqeuclidean")
    np.testing.assert_array_equal(model.labels_, squares.argmin(axis=1))
    assert model.inertia_ == pytest.approx(weights @ squares.min(axis=1), rel=1e-6)
    members = np.eye(model.n_clusters)[model.labels_].T * weights
    means = members @ rows / members.sum(axis=1, keepdims=True)
    assert_close(
        model.cluster_centers_, normalize(means) if model.metric == "cosine" else means, 1e-6
    )


class Counted:
    """Batches that count how often they are read."""

    def __init__(self, X, n_batches=7):
        self.batches, self.n_readings = np.array_split(X, n_batches), 0

    def __iter__(self):
        self.n_readings += 1
        return iter(self.batches)


WIDE = clusters(4000, 130, 40, 0.25)[0]


@pytest.mark.parametrize(
    "form", [np.asarray, np.asfortranarray, lambda X: X + 1e4 * (X[:, :1] > 0)]
)
def test_wide_rows_take_scikit_learns_steps(form):
    X, weights = form(WIDE), np.random.default_rng(0).uniform(0.1, 3, len(WIDE))
    options = {"n_clusters": 40, "init": X[:40], "tol": 0}
    ours = KMeans(**options).fit(X, sample_weight=weights)
    theirs = cluster.KMeans(**options).fit(X, sample_weight=weights)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    assert ours.n_iter_ == theirs.n_iter_ > 5
    assert_is_a_fixed_point(ours, X, weights)


def test_wide_rows_refill_empty_clusters_and_weightless_ones_have_no_say():
    X, weights = WIDE.copy(), np.arange(len(WIDE)) % 3
    X[::3] *= 1e9
    start = np.r_[X[1:115:3], np.full((2, 130), 50)]
    model = KMeans(40, init=start, tol=0).fit(X, sample_weight=weights)
    used = weights > 0
    theirs = cluster.KMeans(40, init=start, tol=0).fit(X[used], sample_weight=weights[used])
    assert same_partition(model.labels_[used], theirs.labels_)
    assert model.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", ["f4", "f2", "i1"])
def test_a_fit_of_wide_rows_makes_no_copy_of_them(metric, dtype):
    X = (9 * clusters(60_000, 384, 128, 0.3)[0]).astype(dtype)
    assert peak_bytes(KMeans(128, metric=metric, random_state=0).fit, X) < 0.25 * 4 * X.size


@pytest.mark.parametrize(
    ("n_features", "n_clusters", "spread", "skew"),
    [
        *[(2, 400, 3000, 0), (2, 500, 300, 0), (8, 256, 5, 0), (16, 300, 4, 1.5), (200, 100, 1, 1)],
        *[(64, 1000, 0.75, 0), (100, 600, 0.55, 0)],  # a missed cluster's rows would be scattered
    ],
)
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_codebook_is_as_good_as_the_true_clusters(n_features, n_clusters, spread, skew, init):
    X, truth = clusters(40_000, n_features, n_clusters, spread, skew)
    model = KMeans(n_clusters, init=init, random_state=0).fit(X)
    # Where sizes differ, splitting a large cluster can be worth more than a tiny one.
    assert model.inertia_ <= (1 + 1e-9) * cluster.KMeans(n_clusters, init=truth).fit(X).inertia_


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_codebook_of_diffuse_rows_is_an_optimum_and_beats_plain_steps(metric):
    X = clusters(20_000, 130, 2000, 0.4)[0].astype("f4")
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    model = KMeans(100, metric=metric, tol=0, random_state=0).fit(X, sample_weight=weights)
    assert_is_a_fixed_point(model, X, weights)
    plain = KMeans(100, metric=metric, refine=False, random_state=0).fit(X, sample_weight=weights)
    assert model.inertia_ < 0.999 * plain.inertia_
    assert model.n_iter_ < plain.n_iter_


@pytest.mark.parametrize("seed", range(6))
def test_an_outlier_does_not_take_a_true_clusters_centre(seed):
    rng, labels = np.random.default_rng(0), np.arange(32).repeat(100)
    X = rng.normal(size=(32, 512))[labels] + 0.1 * rng.normal(size=(3200, 512))
    X[0] = 6 * rng.normal(size=512)
    assert same_partition(KMeans(32, random_state=seed).fit(X).labels_[1:], labels[1:])


def test_a_codebook_of_few_distinct_rows_has_no_error():
    X = np.random.default_rng(0).normal(size=(300, 12))[np.r_[:300, np.zeros(40_000, int)]]
    assert KMeans(300, random_state=0).fit(X).inertia_ < 1e-20


@pytest.mark.parametrize(
    ("options", "n_starts"), [({}, 1), ({"refine": False}, 10), ({"n_init": 3}, 3)]
)
def test_random_seeds_are_refined_only_once(options, n_starts, monkeypatch):
    calls, centres = [], CentreStart.centres
    monkeypatch.setattr(CentreStart, "centres", lambda *each: calls.append(0) or centres(*each))
    KMeans(3, init="random", **options).fit(WIDE[:200, :2])
    assert len(calls) == n_starts


@pytest.mark.parametrize("n_clusters", [20, 200])
def test_verbose_shows_the_starts_rounds(n_clusters, capsys):
    KMeans(n_clusters, verbose=1, random_state=0).fit(WIDE)
    start, steps = capsys.readouterr().out.split("Initialization complete")
    assert start.startswith("Start: searching 4000 rows.\nStart: round 1, ")
    assert "Iteration 0, inertia" in steps


# The cosine


@pytest.mark.parametrize("size", [(300, 3, 4), (4000, 130, 40)], ids=str)
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, Counted])
def test_the_cosine_takes_the_steps_of_spherical_kmeans(size, form):
    rng = np.random.default_rng(0)
    X, weights = clusters(*size, 0.3)[0], rng.uniform(0.1, 3, size[0])
    scaled = X * 10.0 ** rng.uniform(-200, 200, (len(X), 1))
    model = KMeans(size[2], init=5 * X[: size[2]], metric="cosine", max_iter=3, tol=0)
    model.fit(form(scaled), sample_weight=weights)
    centres = spherical_lloyd(X, X[: size[2]], 3, weights)
    distances = cdist(X, centres, "cosine")
    assert_close(model.cluster_centers_, centres, 1e-12)
    assert_close(model.transform(form(scaled)), distances, 1e-12)
    np.testing.assert_array_equal(model.labels_, distances.argmin(axis=1))
    np.testing.assert_array_equal(model.predict(form(scaled)), model.labels_)
    assert model.inertia_ == pytest.approx(2 * weights @ distances.min(axis=1))
    assert model.score(form(scaled), None, weights) == pytest.approx(-model.inertia_)


def test_the_cosine_finds_directions_by_default_and_by_partial_fit():
    X, truth = clusters(3000, 8, 6, 8)
    X *= np.random.default_rng(0).lognormal(0, 2, (len(X), 1))
    stepwise = KMeans(6, metric="cosine", random_state=0)
    for batch in np.split(X, 10):
        stepwise.partial_fit(batch)
    for model in stepwise, KMeans(6, metric="cosine", random_state=0).fit(X):
        assert_close(np.linalg.norm(model.cluster_centers_, axis=1), np.ones(6), 1e-12)
        assert cdist(truth, model.cluster_centers_, "cosine").min(axis=1).max() < 1e-3


def test_rows_that_cancel_keep_their_centre():
    model = KMeans(1, metric="cosine", init=[[0, 3.0]]).fit([[1.0, 0], [-2, 0]])
    assert (model.cluster_centers_.tolist(), model.inertia_) == ([[0, 1]], pytest.approx(4))


def test_assigned_centres_count_by_their_directions():
    model = KMeans(2, metric="cosine", random_state=0).fit(np.eye(2))
    model.cluster_centers_ = np.array([[100.0, 0], [0.1, 0.1]])
    assert model.predict([[1, 0.1], [1, 0.9]]).tolist() == [0, 1]


def test_zeros_have_no_direction():
    X = WIDE.copy()
    model = KMeans(40, metric="cosine", random_state=0).fit(X)
    before, X[3000] = copy.deepcopy(model), 0
    for call in model.fit, model.partial_fit, model.predict, model.transform, model.score:
        with pytest.raises(ValueError, match="Row 3000 of X is all zeros"):
            call(X)
    with pytest.raises(ValueError, match="Row 3000 of X is all zeros"):
        model.fit(Counted(X))
    for init in X[2999:3001], lambda *_, random_state: X[2999:3001]:
        with pytest.raises(ValueError, match="Row 1 of init is all zeros"):
            KMeans(2, metric="cosine", init=init).fit(WIDE)
    with pytest.raises(ValueError, match="Row 3000 of X is all zeros"):
        model.predict(Counted(X))
    np.testing.assert_array_equal(model.cluster_centers_, before.cluster_centers_)


def test_the_cosine_takes_sparse_rows_except_to_fit():
    X = np.where(WIDE > 1, WIDE, 0)[:500]
    model, dense = (KMeans(5, metric="cosine", random_state=0) for _ in range(2))
    with pytest.raises(TypeError, match="needs dense rows"):
        model.fit(sparse.csr_array(X))
    model.partial_fit(sparse.csr_array(X))
    assert model.inertia_ == pytest.approx(dense.partial_fit(X).inertia_)
    assert_close(model.transform(sparse.csr_array(X)), dense.transform(X), 1e-12)


def test_the_cosine_has_no_twin_in_scikit_learn():
    with pytest.raises(TypeError, match="cosine"):
        fastem.to_sklearn(KMeans(3, metric="cosine").fit(WIDE[:9]))


# nearest


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n_rows", "n"), [(1, 3), (7, 1), (700, 150)])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, Counted, sparse.csr_array])
def test_nearest_is_the_start_of_a_sorted_transform(metric, n_rows, n, form):
    model = KMeans(150, init=WIDE[-150:], metric=metric, max_iter=1).fit(WIDE)
    table = cdist(WIDE[:n_rows], model.cluster_centers_, metric)
    indices, distances = model.nearest(form(WIDE[:n_rows]), n)
    np.testing.assert_array_equal(indices, table.argsort(axis=1)[:, :n])
    assert_close(distances, np.sort(table)[:, :n], 1e-12)


def test_nearest_of_dask_rows_is_lazy():
    rows = pytest.importorskip("dask.array").from_array(WIDE, (1500, -1))
    model = KMeans(9, init=WIDE[:9]).fit(WIDE)
    for lazy, expected in zip(model.nearest(rows, 2), model.nearest(WIDE, 2), strict=True):
        np.testing.assert_array_equal(lazy.compute(), expected)


def test_nearest_holds_no_table_of_all_distances():
    X = np.random.default_rng(0).normal(size=(50_000, 8)).astype("f4")
    model = KMeans(4000, init=X[:4000], max_iter=1).fit(X)
    assert peak_bytes(model.nearest, X, 4) < 20e6  # the table would take 800 MB


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (4, ValueError), (1.5, TypeError)])
def test_nearest_refuses_a_bad_count(n, error):
    with pytest.raises(error, match=r"^n "):
        KMeans(3).fit(WIDE[:9]).nearest(WIDE, n)


# float16 and bytes


@pytest.mark.parametrize("dtype", ["f2", "u1", "i1"])
@pytest.mark.parametrize("n_features", [8, 130])
@pytest.mark.parametrize("form", [np.asarray, Counted])
def test_short_numbers_are_fitted_as_float32_and_reported_in_float64(dtype, n_features, form):
    X = (8 * clusters(40_000, n_features, 40, 0.5)[0] + 60).clip(0, 127).astype(dtype)
    short, single = (KMeans(40, init=X[:40], max_iter=9).fit(form(A)) for A in (X, X.astype("f4")))
    assert short.cluster_centers_.dtype == short.transform(X[:9]).dtype == np.float64
    np.testing.assert_array_equal(short.cluster_centers_, single.cluster_centers_)
    np.testing.assert_array_equal(short.labels_, single.labels_)
    np.testing.assert_array_equal(short.predict(X), short.labels_)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_bad_cells_are_found_in_float16(value, message):
    X = WIDE.astype("f2")
    X[-1, -1] = value
    with pytest.raises(ValueError, match=message):
        KMeans(3).fit(X)


# Chunks


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setitem(vars(POLICY), "frontier_bytes", 2**20)
    monkeypatch.setitem(vars(POLICY), "chunked_sample_rows", 2**13)


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("has_empty", [False, True])
def test_chunks_take_the_same_steps_in_few_readings(is_sorted, has_empty, capsys):
    X, weights = clusters(300_000, 4, 6, 1.5)[0], np.arange(300_000) % 3
    start = X[:6] + 99 * has_empty * np.eye(6, 1)
    X = X[X[:, 0].argsort()] if is_sorted else X
    source, found = Counted(X), []
    for rows in X, source:
        model = KMeans(6, init=start, tol=1e-7, verbose=1).fit(rows, sample_weight=weights)
        lines = capsys.readouterr().out.splitlines()[1:-1]
        found.append((model, np.array([float(line.split()[-1][:-1]) for line in lines])))
    (whole, inertias), (chunked, chunked_inertias) = found
    assert_close(chunked_inertias, inertias, 1e-12)
    assert_close(chunked.cluster_centers_, whole.cluster_centers_, 1e-11)
    np.testing.assert_array_equal(chunked.labels_, whole.labels_)
    assert source.n_readings < 0.7 * chunked.n_iter_


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("size", [(300_000, 4, 6, 1.5), (20_000, 130, 40, 0.35)], ids=str)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_default_fit_of_chunks_is_as_good_in_few_readings(size, metric):
    X = clusters(*size)[0]
    source, model = Counted(X), KMeans(size[2], metric=metric, random_state=0)
    assert copy.copy(model).fit(source).inertia_ < 1.002 * model.fit(X).inertia_
    assert source.n_readings <= 12


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_inertia_of_chunks_is_exact_after_a_far_start(dtype):
    X = (np.random.default_rng(0).normal(size=(300_000, 2)) + 1e4).astype(dtype)
    model = KMeans(1, init=np.zeros((1, 2))).fit(Counted(X))
    expected = cdist(X, model.cluster_centers_, "sqeuclidean").sum()
    assert model.inertia_ == pytest.approx(expected, rel=1e3 * float(np.finfo(dtype).eps))


def test_large_batches_may_reuse_their_buffers():
    X, weights = clusters(20_000, 64, 8, 4)[0], np.arange(20_000) // 5001 * 1.0

    def batches():
        buffer = fastem.Weighted(np.empty((10_000, 64)), np.empty(10_000))
        for part in slice(10_000), slice(10_000, None):
            buffer.rows[:], buffer.weights[:] = X[part], weights[part]
            yield buffer

    found = KMeans(9, random_state=0).fit(batches)
    expected = KMeans(9, random_state=0).fit(np.split(X, 2), sample_weight=weights)
    np.testing.assert_array_equal(found.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize("light", [1e-320, 1e-200])
@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("form", [np.asarray, Counted])
def test_wide_rows_take_weights_of_any_range(light, refine, form):
    X = clusters(6000, 130, 80, 1)[0]
    weights = np.where(X[:, 0] > 0, 1e30, light)
    model = KMeans(80, init=X[:80], refine=refine, random_state=0).fit(form(X), None, weights)
    squares = cdist(X, model.cluster_centers_, "sqeuclidean")
    np.testing.assert_array_equal(model.labels_, squares.argmin(axis=1))
    assert model.inertia_ == pytest.approx(weights @ squares.min(axis=1))
    assert model.n_iter_ < 50


def test_the_metric_is_saved(tmp_path):
    model = KMeans(3, metric="cosine", random_state=0).fit(WIDE[:99])
    fastem.save(model, tmp_path / "model")
    np.testing.assert_array_equal(
        fastem.load(tmp_path / "model").transform(WIDE), model.transform(WIDE)
    )
