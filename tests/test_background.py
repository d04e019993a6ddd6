"""A uniform component beside the Gaussians."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

import fastem
from fastem import GaussianMixture
from tests import reference
from tests.conftest import unconverged
from tests.reference import assert_close, blobs, with_missing


def cluttered(n_rows, n_features, size, fraction, seed=0):
    rng = np.random.default_rng(seed)
    centres, labels = rng.uniform(-15, 15, (size, n_features)), rng.integers(size, size=n_rows)
    rows = rng.normal(centres[labels])
    labels[rng.random(n_rows) < fraction] = -1
    rows[labels < 0] = rng.uniform(-20, 20, (np.sum(labels < 0), n_features))
    return rows, labels, centres


X, LABELS, CENTRES = cluttered(900, 3, 3, 0.2)


def log_joint(model, rows):
    own = reference.log_joint(rows, *reference.parameters(model), model.covariance_type)
    density = -np.log(np.diff(model.background_box_, axis=0)).sum()
    return np.column_stack([own, np.full(len(rows), np.log(model.background_weight_) + density)])


@unconverged
def test_a_step_is_plain_em_with_one_more_column(shape):
    options = {"covariance_type": shape, "tol": 0, "reg_covar": 0, "means_init": CENTRES}
    before, after = (
        GaussianMixture(3, background=True, max_iter=n, **options).fit(X) for n in (2, 3)
    )
    np.testing.assert_array_equal(before.background_box_, [X.min(axis=0), X.max(axis=0)])
    joint = log_joint(before, X)
    table = softmax(joint, axis=1)
    assert_close(before.predict_proba(X), table, 1e-12)
    assert_close(before.score_samples(X), logsumexp(joint, axis=1), 1e-12)
    np.testing.assert_array_equal(before.predict(X), np.array([0, 1, 2, -1])[joint.argmax(axis=1)])
    assert after.lower_bound_ == pytest.approx(before.score(X), rel=1e-12)
    assert_close(np.append(after.weights_, after.background_weight_), table.mean(axis=0), 1e-12)
    assert_close(
        reference.parameters(after)[1:], reference.m_step(X, table[:, :3], shape)[1:], 1e-11
    )


WILD = {
    "spread": lambda rng, iris: rng.uniform(-10, 20, (8, 4)),
    "heavy": lambda rng, iris: 50 * rng.standard_cauchy((8, 4)),
    "together": lambda rng, iris: rng.normal(30, 3, (8, 4)),
    "in millimetres": lambda rng, iris: 10 * iris[rng.choice(150, 8)],
    "one digit out": lambda rng, iris: iris[:8] * 10 ** np.eye(4)[rng.integers(4, size=8)],
}


@pytest.mark.parametrize("wild", WILD.values(), ids=WILD)
@pytest.mark.parametrize("seed", range(3))
def test_iris_with_wild_rows_keeps_its_species(wild, seed):
    iris, species = load_iris(return_X_y=True)
    rows = np.r_[iris, wild(np.random.default_rng(seed), iris)]
    found = GaussianMixture(3, background=True, random_state=seed).fit_predict(rows)
    assert adjusted_rand_score(species, found[:150]) > 0.9
    assert (found[150:] == -1).all()


@pytest.mark.parametrize(
    "case", [(2000, 2, 5, 0.5), (3000, 10, 4, 0.2), (60_000, 4, 6, 0.03), (500, 4, 1, 0.3)], ids=str
)
def test_the_start_finds_the_clutter(case):
    rows, labels, centres = cluttered(*case)
    model, size = GaussianMixture(len(centres), background=True, random_state=0), len(centres)
    truth = {"means_init": centres, "precisions_init": np.tile(np.eye(case[1]), (size, 1, 1))}
    best = GaussianMixture(size, background=True, **truth).fit(rows).score(rows)
    assert model.fit(rows).score(rows) > best - 1e-4
    assert model.background_weight_ == pytest.approx(np.mean(labels < 0), abs=0.02)


def test_real_clusters_are_not_taken_for_clutter():
    rng = np.random.default_rng(0)
    parts = rng.normal(0, 0.1, (500, 2)), rng.normal(9, 3, (200, 2)), rng.normal(-9, 0.1, (8, 2))
    model = GaussianMixture(3, background=True, random_state=0).fit(np.vstack(parts))
    assert_close(np.sort(model.weights_) * 708, [8, 200, 500], 0.01)


def test_a_given_density_and_the_count_of_parameters():
    own, given = (GaussianMixture(3, background=b, random_state=0).fit(X) for b in (True, 1e-5))
    assert np.diff(given.background_box_, axis=0).prod() == pytest.approx(1e5)
    assert given.score_samples([[1e6, 0, 0]]) == pytest.approx(
        np.log(given.background_weight_ * 1e-5)
    )
    plain = GaussianMixture(3).fit(X)._n_parameters()
    assert (own._n_parameters(), given._n_parameters()) == (plain + 2, plain + 1)


@pytest.mark.parametrize("options", [{}, {"prior": "auto"}, {"covariance_type": "VEV"}], ids=str)
@pytest.mark.parametrize("form", ["gaps", "constant", "units", "float32", "partial_fit"])
def test_rows_as_they_come(form, options):
    rows = {
        "gaps": with_missing(X, 0.05),
        "constant": np.column_stack([X, np.full(len(X), 7.0)]),
        "units": X * [1e-6, 1, 1e6] + 1e3,
        "float32": X.astype(np.float32),
    }.get(form, X)
    model = GaussianMixture(3, background=True, random_state=0, **options)
    if form == "partial_fit":
        for batch in np.split(rows, 3) * 3:
            model.partial_fit(batch)
        np.testing.assert_array_equal(model.background_box_, [X.min(axis=0), X.max(axis=0)])
    else:
        model.fit(rows)
    assert adjusted_rand_score(LABELS, model.predict(rows)) > 0.93


def test_samples_and_marginals_have_it_too():
    model = GaussianMixture(3, background=True, random_state=0).fit(X)
    rows, labels = model.sample(200_000)
    assert np.mean(labels < 0) == pytest.approx(model.background_weight_, abs=0.005)
    assert_close(np.ptp(rows[labels < 0], axis=0), np.ptp(X, axis=0), 1e-3)
    first, points = model.marginal([0]), np.linspace(-19, 19, 9)
    assert_close(first.cdf(points), (rows[:, :1] <= points).mean(axis=0), 0.005)
    gaps = np.tile([[X[0, 0], np.nan, np.nan]], (100_000, 1))
    assert_close(first.score_samples(gaps[:1, :1]), model.score_samples(gaps[:1]), 1e-12)
    drawn, (mean, deviation) = (
        model.impute(gaps, draw=True),
        model.impute(gaps[:1], return_std=True),
    )
    assert_close((drawn.mean(axis=0), drawn.std(axis=0)), (mean[0], deviation[0]), 0.03)


def test_what_is_refused():
    model = GaussianMixture(3, background=True, random_state=0).fit(X)
    with pytest.raises(TypeError, match="background"):
        fastem.to_sklearn(model)
    with pytest.raises(ValueError, match="add or remove"):
        model.set_params(background=False, warm_start=True).fit(X)
    for value in 0.0, -1, "yes", np.nan, np.inf, 1e300:
        with pytest.raises(ValueError, match="background"):
            GaussianMixture(background=value).fit(blobs(50, 1, 1)[0] + 100)
