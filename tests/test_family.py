"""FamilyMixture against dense NumPy and GaussianMixture."""

import math
import pickle
from dataclasses import replace
from typing import NamedTuple

import numba
import numpy as np
import pytest
from scipy import special, stats
from scipy.special import logsumexp, softmax
from sklearn.base import clone

from fastem import Family, FamilyMixture, GaussianMixture, LatentClassMixture, em
from tests.conftest import unconverged
from tests.hand_written import bernoulli
from tests.reference import assert_close, blobs, m_step, same_partition

X, LABELS = blobs(30_001, 37, 5, separation=6)
BITS = X > 0


class Normal(NamedTuple):
    means: np.ndarray
    variances: np.ndarray


@numba.njit
def normal_density(x, k, params):
    variances = params.variances[k]
    return -np.sum((x - params.means[k]) ** 2 / variances + np.log(2 * np.pi * variances)) / 2


def centred_moments(x, k, params, out):
    out[: len(x)] = x - params.means[k]
    out[len(x) :] = out[: len(x)] ** 2


def normal_step(counts, averages, params):
    shift, squares = np.split(averages, 2, axis=1)
    return Normal(params.means + shift, squares - shift**2)


def normal_start(rows, labels):
    return Normal(*m_step(rows, np.eye(labels.max() + 1)[labels], "diag")[1:])


def twice(n_features):
    return 2 * n_features


def normal_draw(k, params, n_rows, rng):
    return rng.normal(params.means[k], params.variances[k] ** 0.5, (n_rows, params.means.shape[1]))


NORMAL = Family(normal_density, centred_moments, twice, normal_step, normal_start, normal_draw)


@unconverged
@pytest.mark.parametrize("dtype", ["bool", "float16"])
def test_bernoulli_steps_equal_numpys(dtype):
    weights = np.random.default_rng(0).integers(3, size=len(X))
    model = FamilyMixture(bernoulli, 5, init_params=LABELS, max_iter=4, tol=0)
    model.fit(BITS.astype(dtype), sample_weight=weights)
    resp, bounds = np.eye(5)[LABELS], []
    for _ in range(5):
        resp = resp * weights[:, None]
        chances, shares = resp.T @ BITS / resp.sum(axis=0)[:, None], resp.sum(axis=0) / resp.sum()
        joint = BITS @ np.log(chances).T + ~BITS @ np.log1p(-chances).T + np.log(shares)
        resp = softmax(joint, axis=1)
        bounds.append(np.average(logsumexp(joint, axis=1), weights=weights))
    assert_close((model.weights_, model.lower_bounds_), (shares, bounds[:-1]), 1e-12)
    assert_close(model.predict_proba(BITS), resp, 1e-11)
    assert_close(model.score_samples(BITS), logsumexp(joint, axis=1), 1e-12)
    np.testing.assert_array_equal(model.predict(BITS), joint.argmax(axis=1))


def test_statistics_that_use_params_give_the_diagonal_gaussian_mixture():
    rows, options = X[:20_000, :6], {"init_params": LABELS[:20_000], "tol": 1e-4}
    ours = FamilyMixture(NORMAL, 5, **options).fit(rows)
    built_in = GaussianMixture(5, covariance_type="diag", reg_covar=0, **options).fit(rows)
    assert_close(tuple(ours.params_), (built_in.means_, built_in.covariances_), 1e-10)
    assert (ours.n_iter_, ours.bic(rows)) == (built_in.n_iter_, pytest.approx(built_in.bic(rows)))
    drawn, labels = ours.sample(100_000, random_state=0)
    assert_close(
        m_step(drawn[:50_000], np.eye(5)[labels[:50_000]], "diag"),
        (ours.weights_, *ours.params_),
        0.05,
    )
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(clone(ours).fit(rows))).predict(rows), ours.predict(rows)
    )


@unconverged
def test_default_start_restarts_and_warm_start():
    rows, truth = blobs(900, 60, 4, separation=25)
    model = FamilyMixture(bernoulli, 4, n_init=3, random_state=0)
    assert same_partition(model.fit_predict(rows > 0), truth)
    options = {"init_params": "random", "random_state": 0, "tol": 0}
    stepped = (
        FamilyMixture(bernoulli, 5, max_iter=2, warm_start=True, **options).fit(BITS).fit(BITS)
    )
    straight = FamilyMixture(bernoulli, 5, max_iter=4, **options).fit(BITS)
    assert_close(stepped.params_, straight.params_, 1e-12)
    with pytest.raises(ValueError, match="expecting 37 features"):
        stepped.predict(BITS[:, :5])


def uses_python(x, k, params):
    return float(repr(object()))


def returns_a_row(x, k, params):
    return x


def shifts_its_row(x, k, params):
    x -= 1
    return 0.0


def overruns(x, out):
    out[len(x)] = 1


def gives_nan(x, k, params):
    return math.nan if x[3] > 0 else 0.0


def rules_rows_out(x, k, params):
    return -math.inf if x[3] > 0 else 0.0


def raises_rarely(x, k, params):
    if x[:9].sum() == 9:
        raise ZeroDivisionError("a row of ones")
    return 0.0


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (
            {"log_density": uses_python},
            TypeError,
            r"(?s)compile log_density \(uses_python\).*object",
        ),
        ({"log_density": returns_a_row}, TypeError, r"returns_a_row\) must return a number"),
        ({"log_density": gives_nan}, em.NaNError, "log_density gave NaN"),
        ({"log_density": rules_rows_out}, ValueError, "no density"),
        ({"log_density": raises_rarely}, ZeroDivisionError, "a row of ones"),
        ({"statistics": overruns}, ValueError, r"statistics \(overruns\) fails"),
        ({"statistics": lambda x: None}, TypeError, "statistics must take"),
        ({"statistics": centred_moments}, ValueError, "needs a start"),
        ({"m_step": lambda *_: None}, TypeError, "m_step returned None"),
        ({"m_step": lambda *_: {"a": 1}}, TypeError, "not dict"),
        ({"m_step": lambda counts, averages, _: [averages]}, TypeError, "not list"),
        ({"statistics": lambda x, out: x}, TypeError, "must write into out"),
        ({"log_density": shifts_its_row}, ValueError, "changes x"),
    ],
)
def test_a_faulty_family_is_explained(change, error, cause):
    with pytest.raises(error, match=cause):
        FamilyMixture(replace(bernoulli, **change), 5, init_params=LABELS).fit(BITS)


def test_a_logarithm_of_zero_is_no_fault():
    def poisson(x, k, rates):
        log_rate = math.log(rates[k])
        return (x[0] * log_rate if x[0] else 0) - rates[k] - math.lgamma(x[0] + 1)

    family = Family(poisson, bernoulli.statistics, 1, lambda counts, averages, _: averages[:, 0])
    model = FamilyMixture(family, 2, init_params=[0, 0, 1, 1]).fit([[0], [0], [40], [60]])
    assert model.params_ == pytest.approx([0, 50])


def test_a_wrong_m_step_is_caught():
    def wrong(counts, averages, params):
        return bernoulli.m_step(counts, averages if params is None else 1 - averages, params)

    with pytest.warns(em.FallingBoundWarning):
        FamilyMixture(replace(bernoulli, m_step=wrong), 5, init_params=LABELS, tol=100).fit(BITS)


def count_density(x, k, rates):
    total = 0.0
    for j in range(len(x)):
        if not np.isnan(x[j]):
            total += x[j] * rates[1][k, j] - rates[0][k, j]
    return total


def count_statistics(x, out):
    for j in range(len(x)):
        if not np.isnan(x[j]):
            out[j], out[len(x) + j] = x[j], 1


def count_m_step(counts, averages, params):
    rates = np.divide(*np.split(averages, 2, axis=1))
    return rates, np.log(rates)


@pytest.mark.parametrize("form", [np.asarray, lambda X: np.array_split(X, 3)])
def test_a_term_of_the_row_alone_is_not_found_in_each_iteration_and_nan_passes_through(form):
    rng, calls = np.random.default_rng(0), []
    rows = rng.poisson(np.repeat([[1, 5, 9], [4, 2, 12]], 1500, axis=0)).astype(float)
    rows[rng.random(rows.shape) < 0.2] = np.nan

    def log_base_measure(X):
        calls.append(len(X))
        return -np.nansum(special.gammaln(X + 1), axis=1)

    options = {"log_base_measure": log_base_measure, "takes_missing": True}
    family = Family(count_density, count_statistics, 6, count_m_step, **options)
    steps = {"tol": 1e-13, "init_params": np.arange(3000) // 1500}
    model = FamilyMixture(family, 2, **steps).fit(form(rows))
    assert model.n_iter_ > 10
    assert calls == [3000] or form is not np.asarray
    joint = np.nansum(stats.poisson.logpmf(rows[:, None], model.params_[0]), axis=2)
    expected = logsumexp(joint, 1, model.weights_)
    np.testing.assert_allclose(model.score_samples(form(rows)), expected, 1e-12, 1e-12)
    assert model.lower_bound_ == pytest.approx(expected.mean(), rel=1e-10)
    assert FamilyMixture(family, 2).fit(rows).score(rows) > expected.mean() - 1e-4
    built_in = LatentClassMixture(2, "poisson", **steps).fit(rows)
    assert built_in.score(rows) == pytest.approx(expected.mean(), rel=1e-10)
    assert not hasattr(model, "impute")
