import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from fastem import KMeans, SoftKMeans
from tests.conftest import unconverged
from tests.reference import assert_close, blobs, log_joint, missed_clusters, squared_distances


@unconverged
@pytest.mark.parametrize("beta", [0.05, 0.5, 20])
def test_is_a_spherical_mixture_with_fixed_weights_and_variance(beta):
    X, _ = blobs(800, 3, 4, separation=8)
    weights = np.random.default_rng(0).uniform(0, 2, len(X))
    model = SoftKMeans(4, beta, init=X[:4], max_iter=12, tol=0).fit(X, sample_weight=weights)

    def responsibilities(centres):
        return softmax(log_joint(X, [0.25] * 4, centres, [1 / (2 * beta)] * 4, "spherical"), axis=1)

    def free_energy(centres):
        return -weights @ logsumexp(-beta * squared_distances(X, centres), axis=1) / beta

    centres, energies = X[:4], []
    for _ in range(model.n_iter_):
        energies.append(free_energy(centres))
        shares = responsibilities(centres) * weights[:, None]
        centres = shares.T @ X / shares.sum(axis=0)[:, None]
    assert_close(model.cluster_centers_, centres, 1e-11)
    assert_close(model.free_energies_, energies, 1e-11)
    assert_close(model.predict_proba(X), responsibilities(centres), 1e-10)
    assert_close(model.score(X, sample_weight=weights), -free_energy(centres), 1e-11)
    assert_close(model.transform(X) ** 2, squared_distances(X, centres), 1e-11)


@pytest.mark.parametrize(("beta", "dtype"), [(1e9, "float64"), (1e9, "float32"), (1e60, "float32")])
def test_a_large_beta_gives_kmeans(beta, dtype):
    X = blobs(2000, 3, 6)[0].astype(dtype)
    soft, hard = SoftKMeans(6, beta, init=X[:6]).fit(X), KMeans(6, init=X[:6], tol=0).fit(X)
    np.testing.assert_array_equal(soft.labels_, hard.labels_)
    assert_close(soft.cluster_centers_, hard.cluster_centers_, 1e-6)
    assert -soft.score(X) == pytest.approx(hard.inertia_, rel=1e-5)


def test_a_small_beta_merges_the_centres():
    X, _ = blobs(500, 2, 3)
    assert_close(SoftKMeans(3, 1e-6).fit(X).cluster_centers_, np.tile(X.mean(axis=0), (3, 1)), 1e-4)


@unconverged
def test_the_free_energy_never_rises():
    model = SoftKMeans(8, tol=0, refine=False, random_state=0).fit(blobs(3000, 4, 5)[0])
    assert np.diff(model.free_energies_).max() < 1e-13 * abs(model.free_energies_[0])


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_default_beta_follows_the_scale(scale):
    X, _ = blobs(3000, 2, 3, separation=30)
    plain, scaled = (SoftKMeans(3, random_state=0).fit(data) for data in (X, X * scale))
    assert scaled.beta_ * scale**2 == pytest.approx(plain.beta_)
    assert plain.beta_ == pytest.approx(3000 * 2 / (2 * plain.inertia_), rel=1e-3)
    assert_close(scaled.predict_proba(X * scale), plain.predict_proba(X), 1e-9)


def test_rows_that_all_sit_on_centres():
    X = np.repeat([[0.0, 1], [3, 3]], 5, axis=0)
    assert set(SoftKMeans(2).fit(X).predict_proba(X).ravel()) == {0, 1}


def test_annealing_undoes_a_poor_start():
    truth = np.array([[0.0, 0], [10, 0], [40, 0], [50, 0]])
    X = np.repeat(truth, 200, axis=0) + np.random.default_rng(0).normal(size=(800, 2))
    model = SoftKMeans(4, 0.5, init=[[0, 1], [0, -1], [10, 0], [45, 0]], random_state=0)
    assert missed_clusters(model.fit(X).cluster_centers_, truth) == 1
    assert missed_clusters(model.set_params(anneal=10).fit(X).cluster_centers_, truth) == 0


@pytest.mark.parametrize("beta", [0, -1, np.inf, "hard", 1e305])
def test_a_bad_beta_is_refused(beta):
    with pytest.raises(ValueError, match="beta"):
        SoftKMeans(2, beta).fit(blobs(50, 2, 2)[0])


def test_annealing_never_spoils_a_good_start():
    X, _ = blobs(2000, 2, 30, separation=80)
    direct, annealed = (SoftKMeans(30, 0.5, anneal=n, random_state=0).fit(X) for n in (0, 10))
    assert annealed.score(X) >= direct.score(X) - 1e-6 * abs(direct.score(X))
