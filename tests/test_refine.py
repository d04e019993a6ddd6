"""Default starts find every cluster."""

import numpy as np
import pytest
from sklearn import datasets, mixture

from fastem import GaussianMixture, KMeans, SoftKMeans
from fastem._data.in_memory import InMemory
from fastem._starts.samples import representatives
from tests.reference import blobs, grid_clusters, missed_clusters, same_partition, squared_distances


def locations(model):
    return model.means_ if isinstance(model, GaussianMixture) else model.cluster_centers_


@pytest.mark.parametrize("kind", [KMeans, SoftKMeans, GaussianMixture])
@pytest.mark.parametrize("rows_each", [60, 700])
def test_a_grid_on_which_plain_starts_miss_clusters(kind, rows_each):
    X, truth = grid_clusters(8, rows_each)

    def misses(**options):
        models = (kind(64, random_state=seed, **options).fit(X) for seed in range(4))
        return sum(missed_clusters(locations(model), truth) for model in models)

    assert misses() == 0
    assert misses(refine=False) > 0


@pytest.mark.parametrize("kind", [KMeans, GaussianMixture])
def test_tiny_remote_clusters_in_large_data(kind):
    rng = np.random.default_rng(0)
    truth = np.array([[0.0, 0], [9, 0], [900, 900], [1200, 900], [900, 1200]])
    X = np.repeat(truth, [100_000, 100_000, 15, 15, 15], axis=0)
    X += rng.normal(size=X.shape)
    for seed in range(3):
        assert missed_clusters(locations(kind(5, random_state=seed).fit(X)), truth) == 0


def test_many_clusters_in_many_dimensions():
    X, y = blobs(4000, 50, 40, separation=14)
    assert same_partition(KMeans(40, random_state=0).fit_predict(X), y)


def test_a_mixture_finds_a_line_of_round_clusters_in_any_units():
    rng = np.random.default_rng(0)
    truth = np.c_[8.0 * np.arange(40), 12 * np.sin(np.arange(40) / 3)]
    X = np.repeat(truth, 150, axis=0) + rng.normal(size=(6000, 2))
    model = GaussianMixture(40, random_state=0).fit(X * [1e-4, 1e4])
    assert missed_clusters(model.means_ / [1e-4, 1e4], truth) == 0


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine])
def test_a_mixture_is_at_least_as_likely_as_scikit_learns_and_has_no_spike(load):
    X = load().data
    ours, theirs = (
        [kind(3, random_state=seed).fit(X) for seed in range(5)]
        for kind in (GaussianMixture, mixture.GaussianMixture)
    )
    assert np.median([m.score(X) for m in ours]) >= np.median([m.score(X) for m in theirs])
    assert min(model.weights_.min() for model in ours) * len(X) > X.shape[1] + 2


def test_a_supplied_start_is_refined_only_on_request():
    X, truth = grid_clusters(4, 50)
    poor = truth[0] + 0.1 * truth
    assert missed_clusters(KMeans(16, init=poor, max_iter=2).fit(X).cluster_centers_, truth) > 0
    assert missed_clusters(KMeans(16, init=poor, refine=True).fit(X).cluster_centers_, truth) == 0
    np.testing.assert_array_equal(
        GaussianMixture(16, means_init=poor, max_iter=0).fit(X).means_, poor
    )


def test_the_sample_estimates_the_weighted_inertia_of_any_centres():
    rng = np.random.default_rng(0)
    X, weights = rng.standard_t(2, size=(100_000, 3)), rng.integers(3, size=100_000).astype(float)
    rows = InMemory.of(X, weights)
    indices, sample_weights = representatives(rows, 10, 128, np.random.RandomState(0))
    assert len(indices) < 5000
    for _ in range(3):
        errors = squared_distances(X, 3 * rng.normal(size=(10, 3))).min(axis=1)
        estimate = sample_weights @ errors[indices] * rows.weight_unit
        assert estimate == pytest.approx(weights @ errors, rel=0.1)


@pytest.mark.parametrize("n_components", [4, 5, 6])
def test_rounded_values_do_not_lure_a_mixture_into_collapse(n_components):
    X = datasets.load_iris().data
    models = [GaussianMixture(n_components, random_state=seed).fit(X) for seed in range(15)]
    assert min(np.linalg.eigvalsh(model.covariances_).min() for model in models) > 1e-5
