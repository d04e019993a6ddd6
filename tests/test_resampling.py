"""`bootstrap` and `bootstrap_test`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastem
from fastem import GaussianMixture, bootstrap, bootstrap_test
from fastem._selection.resamples import match_components
from fastem._selection.small_resamples import SmallResamples
from tests.estimators import make
from tests.reference import assert_close, blobs, with_missing

X, LABELS = blobs(600, 2, 2, separation=15)
MODEL = GaussianMixture(2, init_params=LABELS).fit(X)


def test_clusters_far_apart_have_the_textbook_errors():
    found, counts = bootstrap(MODEL, X, 4000, random_state=0).standard_errors, np.bincount(LABELS)
    variances = np.einsum("kii->ki", MODEL.covariances_)
    np.testing.assert_allclose(found["means"], np.sqrt(variances / counts[:, None]), 0.05)
    np.testing.assert_allclose(found["weights"], np.sqrt(counts.prod() / 600**3), 0.05)
    of_variances = np.einsum("kii->ki", found["covariances"])
    np.testing.assert_allclose(of_variances, variances * np.sqrt(2 / counts[:, None]), 0.2)


@pytest.mark.parametrize("code", ["full", "tied", "spherical", "VEV"])
def test_compiled_resamples_are_those_of_the_general_loop(code, monkeypatch):
    rows = blobs(300, 3, 2, separation=5)[0]
    model = GaussianMixture(2, covariance_type=code, random_state=0).fit(rows)
    fast = bootstrap(model, rows, 20).resamples
    monkeypatch.setattr(SmallResamples, "of", lambda *_: None)
    for name, values in bootstrap(model, rows, 20).resamples.items():
        assert_close(fast[name], values, 2e-3)


def test_intervals_cover_as_often_as_they_say():
    truth = GaussianMixture.from_parameters([0.4, 0.6], [[0.0], [4]], [1.0, 2], "spherical")
    covered = []
    for seed in range(200):
        rows = truth.sample(400, seed)[0]
        model = GaussianMixture(2, covariance_type="spherical", means_init=truth.means_).fit(rows)
        ends = bootstrap(model, rows, 199, random_state=seed).intervals()
        for name in "weights", "means", "covariances":
            value = getattr(truth, f"{name}_")
            covered.append(np.mean((ends[name][0] < value) & (value < ends[name][1])))
    assert np.reshape(covered, (-1, 3)).mean(axis=0) == pytest.approx([0.95] * 3, abs=0.04)


def test_swapped_components_are_put_back():
    rng = np.random.default_rng(0)
    own = {"weights": np.array([0.3, 0.3, 0.4]), "spreads": np.array([[1e-9], [9e-9], [5e-8]])}
    right = {name: each * rng.normal(1, 0.05, (50, *each.shape)) for name, each in own.items()}
    mixed = {name: each.copy() for name, each in right.items()}
    for each in mixed.values():
        each[:10], each[10:15] = each[:10, [1, 0, 2]], each[10:15, [2, 0, 1]]
    match_components(mixed, own)
    np.testing.assert_equal(mixed, right)


def test_weights_are_copies_if_they_are_counts():
    def errors(weights):
        return bootstrap(MODEL, X, sample_weight=weights, random_state=0).standard_errors["means"]

    np.testing.assert_allclose(errors(np.full(600, 4)), errors(None) / 2, 0.12)
    np.testing.assert_allclose(errors(np.full(600, 0.3)), errors(None), 1e-3)


@pytest.mark.parametrize(
    "name", ["MAP", "variational", "background", "subspaces", "shared sources", "selector"]
)
def test_every_mixture_with_gaps_and_labels(name):
    rows, labels = with_missing(blobs(600, 3, 2, separation=15)[0], 0.02), None
    if name in ("MAP", "subspaces"):
        labels = np.where(np.arange(600) % 9, -1, blobs(600, 3, 2, separation=15)[1])
    model = make(name, 2).fit(rows, labels=labels)
    found = bootstrap(model, rows, 40, labels=labels)
    assert found.standard_errors["weights"] == pytest.approx([0.02] * 2, rel=0.4)
    assert 0.02 < found.standard_errors["means"].min() < found.standard_errors["means"].max() < 0.2
    np.testing.assert_equal(found.resamples, bootstrap(model, rows, 40, labels=labels).resamples)


def test_it_prints_under_the_columns_names():
    frame = pd.DataFrame(X, columns=["height", "<b>"])
    found = bootstrap(GaussianMixture(2, random_state=0).fit(frame), frame, 50)
    assert "mean height" in str(found)
    assert f"{found.standard_errors['means'][0, 0]:#.4g}" in str(found)
    assert "mean &lt;b&gt;" in found._repr_html_()


def test_the_test_finds_a_missing_component():
    found = bootstrap_test(GaussianMixture(1, random_state=0), X, 99)
    assert found.pvalue == 0.01
    gain = MODEL.score(X) - GaussianMixture(1).fit(X).score(X)
    assert found.statistic == pytest.approx(2 * len(X) * gain, abs=0.01)
    assert bootstrap_test(GaussianMixture(2, random_state=0), X, 99).pvalue > 0.05


def test_p_values_are_uniform_when_the_smaller_model_is_true():
    tables = np.random.default_rng(0).normal(size=(150, 100, 2))
    found = [
        bootstrap_test(GaussianMixture(), each, 49, random_state=1 + n)
        for n, each in enumerate(tables)
    ]
    assert stats.kstest([each.pvalue - 0.01 for each in found], "uniform").pvalue > 0.01


@pytest.mark.parametrize("name", ["MAP", "subspaces"])
def test_the_test_of_other_mixtures_with_gaps_and_counts(name):
    rows = with_missing(X[:150], 0.05)
    found = bootstrap_test(make(name, 1), rows, 9, sample_weight=np.arange(150) % 3)
    assert found.pvalue == 0.1
    assert found.null_distribution.max() < 60 < found.statistic


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bootstrap(GaussianMixture(2), X), "not fitted"),
        (lambda: bootstrap(fastem.KMeans(2).fit(X), X), "mixtures"),
        (lambda: bootstrap(MODEL, X[:, :1]), "features"),
        (lambda: bootstrap(MODEL, np.split(X, 2)), "in memory"),
        (lambda: bootstrap(MODEL, X, 1), "n_resamples"),
        (lambda: bootstrap(MODEL, X, 10**9), "n_resamples"),
        (lambda: bootstrap(MODEL, X, 9).intervals(95), "level"),
        (lambda: bootstrap_test(make("variational"), X), "no likelihood"),
        (lambda: bootstrap_test(GaussianMixture(), X, sample_weight=0.5), "whole numbers"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_forgotten_labels_are_warned_of_and_given_starts_are_refused():
    model = GaussianMixture(2, random_state=0).fit(X, labels=np.arange(600) % 2)
    with pytest.warns(UserWarning, match="nats from an optimum"):
        bootstrap(model, X, 2)
    for model in MODEL, GaussianMixture(1, weights_init=[1]):
        with pytest.raises(ValueError, match="given start"):
            bootstrap_test(model, X)
