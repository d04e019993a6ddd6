"""Default starts find every cluster."""

import dataclasses

import numpy as np
import pytest
from sklearn import datasets, mixture

from fastem import BayesianGaussianMixture, FamilyMixture, GaussianMixture, KMeans, SoftKMeans
from fastem._data.in_memory import InMemory
from fastem._policy import POLICY
from fastem._starts.samples import representatives
from tests.reference import (
    assert_close,
    blobs,
    grid_clusters,
    missed_clusters,
    same_partition,
    squared_distances,
)
from tests.saved.coins import COINS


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


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_group_beside_a_large_one_gets_a_component(seed):
    centres = np.r_[8 * np.eye(5)[:3], [8 * np.eye(5)[0] + 6.5 * np.eye(5)[4]]]
    y = np.repeat(range(4), [30_000, 20_000, 9880, 120])
    X = centres[y] + np.random.default_rng(seed).normal(size=(len(y), 5))
    model = GaussianMixture(4, random_state=seed).fit(X)
    assert np.linalg.norm(model.means_ - centres[3], axis=1).min() < 0.6


def test_moves_undo_a_split_that_em_cannot(monkeypatch):
    """k-means cuts the wide group in two, and leaves the two narrow ones together."""
    rng = np.random.default_rng(0)
    X = np.r_[rng.normal(0, 10, 3000), rng.normal(60, 0.2, 300), rng.normal(63, 0.2, 300)][:, None]
    assert_close(
        np.sort(GaussianMixture(3, random_state=0).fit(X).means_.ravel())[1:], [60, 63], 1e-3
    )
    monkeypatch.setitem(vars(POLICY), "small_pass_work", 0)  # compiled code would not see a change
    monkeypatch.setitem(vars(POLICY), "moves_each_round", 0)
    assert np.sum(GaussianMixture(3, random_state=0).fit(X).means_ > 50) == 1


def test_no_cluster_is_traded_for_the_tails_of_others(monkeypatch):
    rng = np.random.default_rng(0)
    truth = 5.0 * np.indices((3, 3)).reshape(2, -1).T
    X = truth.repeat(500, axis=0) + rng.normal(size=(4500, 2)) * rng.choice([0.8, 2.2], (4500, 1))

    def misses():
        models = (GaussianMixture(9, random_state=seed).fit(X) for seed in range(3))
        return sum(missed_clusters(model.means_, truth) for model in models)

    assert misses() == 0
    monkeypatch.setitem(vars(POLICY), "small_pass_work", 0)
    assert misses() == 0
    monkeypatch.setitem(vars(POLICY), "clear_gain", 0)
    assert misses() > 0


@pytest.mark.parametrize("kind", [KMeans, GaussianMixture])
def test_chunks_keep_tiny_remote_groups(kind, monkeypatch):
    monkeypatch.setitem(vars(POLICY), "chunked_sample_rows", 4096)
    truth = np.array([[0.0, 0], [10, 0], [3000, 0], [0, 3000], [-3000, 3000]])
    X = np.repeat(truth, [200_000, 200_000, 6, 6, 6], axis=0)
    X += np.random.default_rng(0).normal(size=X.shape)
    model = kind(5, random_state=0).fit(np.array_split(X, 9))
    assert missed_clusters(locations(model), truth) == 0


@pytest.mark.parametrize("shape", ["full", "diag"])
def test_variational_bayes_uses_one_component_for_one_gaussian(shape):
    X = np.random.default_rng(1).normal(size=(400, 12))
    model = BayesianGaussianMixture(n_components=7, covariance_type=shape, random_state=0).fit(X)
    assert np.sum(model.weights_ > 0.01) == 1
    assert np.diff(model.lower_bounds_).min() > -1e-6
    assert model.n_iter_ == len(model.lower_bounds_)


def test_a_latent_class_model_reaches_the_optimum_of_its_true_classes():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 2000, p=[0.6, 0.3, 0.1])
    X = rng.random((2000, 12)) < rng.uniform(0.1, 0.9, (3, 12))[y]
    best = FamilyMixture(COINS, 3, init_params=y).fit(X).score(X)
    for seed in range(3):
        assert (best - FamilyMixture(COINS, 3, random_state=seed).fit(X).score(X)) * len(X) < 1


def test_a_familys_own_start_has_no_probability_of_zero():
    X, seen = np.eye(3).repeat(50, axis=0), []
    family = dataclasses.replace(COINS, m_step=lambda *a: seen.append(a[1]) or COINS.m_step(*a))
    FamilyMixture(family, 3, max_iter=0, random_state=0).fit(X)
    assert 0 < seen[0].min() < 0.01
