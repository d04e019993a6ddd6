"""The open engine, on a small model written as a user would."""

import pickle
import signal

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA

from examples import linear_vae
from fastem import em
from tests import hand_written
from tests.users_model import TRUTH, Means, X, altered


def test_converges_and_says_why():
    result = em.fit(Means(), X, start=TRUTH + 1, tol=1e-12)
    np.testing.assert_allclose(result.params, X.reshape(4, -1).mean(axis=1), atol=0.05)
    expected = np.log(stats.norm.pdf(X[:, None], result.params).sum(axis=1)).mean()
    assert (result.stop_reason, result.bound) == ("converged", pytest.approx(expected))
    assert em.fit(Means(), X, start=TRUTH + 1, max_iter=1).stop_reason == "max_iter"


def test_restarts_keep_the_best():
    rng = np.random.RandomState(0)
    singles = [em.fit(Means(), X, random_state=rng).bound for _ in range(12)]
    assert em.fit(Means(), X, n_init=12, random_state=0).bound == max(singles) > min(singles) + 1


def test_a_generalised_m_step_gets_to_the_same_place():
    timid = altered(m_step=lambda self, params, sums: 0.7 * params + 0.3 * sums.x / sums.n)
    slow, fast = (em.fit(model, X, start=TRUTH + 1, tol=1e-14) for model in (timid, Means()))
    assert len(slow.bounds) > 3 * len(fast.bounds)
    np.testing.assert_allclose(slow.params, fast.params, atol=1e-5)


def test_annealing_escapes_a_poor_start_without_a_warning():
    options, steps = {"start": np.array([-1.0, 1, 6, 33]), "tol": 1e-8}, []
    schedule = np.geomspace(300, 1.5, 12).repeat(2)
    annealed = em.fit(Means(), X, temperatures=schedule, callback=steps.append, **options)
    assert annealed.bound > em.fit(Means(), X, **options).bound + 1
    assert [step.temperature for step in steps[:25]] == [*schedule, 1]
    assert annealed.bounds == [step.bound for step in steps]


def test_a_callback_stops_every_start():
    steps = []
    result = em.fit(
        Means(), X, n_init=5, tol=0, callback=lambda s: steps.append(s) or s.iteration == 3
    )
    assert (result.stop_reason, len(steps), result.params is steps[-1].after) == (
        "callback",
        3,
        True,
    )


def test_a_wrong_m_step_is_caught_once():
    wrong = altered(m_step=lambda self, params, sums: params + 1)
    with pytest.warns(em.FallingBoundWarning, match="m_step of iteration 1") as caught:
        em.fit(wrong, X, start=TRUTH, max_iter=5)
    assert [warning.filename for warning in caught] == [__file__]
    assert len(em.fit(wrong, X, start=TRUTH, max_iter=5, fall_tol=np.inf).bounds) == 5


def naive_e_step(self, params, block):
    return em.Statistics(objective=-np.sum(params**2))


@pytest.mark.parametrize(
    ("methods", "max_iter", "culprit"),
    [
        ({"m_step": lambda *_: np.full(4, np.nan)}, 9, "m_step in iteration 1"),
        ({"m_step": lambda *_: np.full(4, np.nan)}, 1, "m_step gave NaN in iteration 1"),
        ({"initialize": lambda *_: np.full(4, np.nan)}, 9, "the start"),
        (
            {"e_step": lambda *_: em.Statistics(objective=np.nan)},
            9,
            "e_step gave NaN in iteration 1",
        ),
        ({"penalty": lambda *_: np.nan}, 9, "penalty gave NaN"),
    ],
)
def test_nan_names_its_step(methods, max_iter, culprit):
    with pytest.raises(em.NaNError, match=culprit):
        em.fit(altered(**{"e_step": naive_e_step} | methods), X, max_iter=max_iter)


def test_nan_parameters_are_named_even_if_the_e_step_refuses_them():
    with pytest.raises(em.NaNError, match="m_step in iteration 1"):
        em.fit(altered(m_step=lambda *_: np.full(4, np.nan)), X)


def test_a_nan_statistic_is_blamed_on_the_e_step():
    def e_step(self, params, block):
        return em.Statistics(objective=params.sum(), x=np.full(4, np.nan), n=1)

    with pytest.raises(em.NaNError, match="e_step gave NaN in iteration 1"):
        em.fit(altered(e_step=e_step), X)


def test_ctrl_c_leaves_the_last_whole_iteration():
    calls = []

    def m_step(self, params, sums):
        calls.append(params)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return sums.x / sums.n

    with pytest.raises(KeyboardInterrupt) as caught:
        em.fit(altered(m_step=m_step), X, start=TRUTH + 2, tol=0)
    result, expected = (
        pickle.loads(pickle.dumps(caught.value)).result,
        em.fit(Means(), X, start=TRUTH + 2, tol=0, max_iter=2),
    )
    np.testing.assert_array_equal(result.params, expected.params)
    assert (result.bounds, result.stop_reason) == (expected.bounds, "interrupted")


def test_a_model_cannot_change_the_callers_rows():
    with pytest.raises(ValueError, match="read-only"):
        em.fit(altered(initialize=lambda self, data, rng: data.X.sort()), X)
    assert X.flags.writeable


def test_progress(capsys):
    em.fit(Means(), X, verbose=True)
    assert "bound=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "options", "error", "cause"),
    [
        (altered(m_step=em.Model.m_step), {}, TypeError, "no m_step"),
        (object(), {}, TypeError, "no initialize"),
        (altered(e_step=naive_e_step), {"temperatures": [2]}, TypeError, "keyword `temperature`"),
        (Means(), {"temperatures": [0]}, ValueError, "temperatures"),
        (Means(), {"n_init": 0}, ValueError, "n_init"),
        (Means(), {"sample_weight": -X}, ValueError, "negative"),
    ],
)
def test_bad_arguments(model, options, error, cause):
    with pytest.raises(error, match=cause):
        em.fit(model, X, **options)


def test_the_student_example_finds_its_degrees_of_freedom():
    data = hand_written.make_data(4000)
    result = em.fit(hand_written.Students(2), data, tol=1e-7, max_iter=999, random_state=0)
    np.testing.assert_allclose(np.sort(result.params.dofs), [2, 6], rtol=0.15)


def test_the_auto_encoders_bound_rises_to_the_likelihood_of_ppca():
    data = stats.zscore(load_wine().data)
    result = em.fit(linear_vae.LinearVAE(3), data, tol=1e-11, max_iter=5000, random_state=0)
    covariance = PCA(3).fit(data).get_covariance() * (len(data) - 1) / len(data)
    expected = stats.multivariate_normal(cov=covariance).logpdf(data).mean()
    assert expected - 1e-8 < result.bound < expected + 1e-12
