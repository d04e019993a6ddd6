"""Fits that are compiled whole agree with the general loop, and scoring remembers nothing stale."""

import os

import numpy as np
import pytest
from scipy import special

import fastem
from fastem._engine.loop import Loop
from fastem._models.distributions import _digamma
from fastem._policy import POLICY
from tests.conftest import peak_bytes, unconverged
from tests.estimators import CLASSES, fitted_state, make, outputs, small
from tests.reference import assert_close, blobs, parameters, squared_distances

X, LABELS = blobs(700, 5, 3, 4)
WEIGHTS = np.arange(len(X)) % 4
KINDS = [fastem.GaussianMixture, fastem.BayesianGaussianMixture]


def by_both_routes(monkeypatch, fit):
    with monkeypatch.context() as patch:
        patch.delattr(Loop, "run")
        compiled = fit()
    monkeypatch.setitem(vars(POLICY), "small_pass_work", 0)
    return compiled, fit()


@unconverged
@pytest.mark.parametrize("rows", [X, np.round(X), X[:, :1] + 1e6], ids=["plain", "grid", "offset"])
@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_step_is_the_general_loops(kind, accelerate, rows, shape, monkeypatch):
    options = {"init_params": LABELS, "tol": 0, "max_iter": 6, "accelerate": accelerate}
    compiled, general = by_both_routes(
        monkeypatch,
        lambda: kind(n_components=3, covariance_type=shape, **options).fit(rows, None, WEIGHTS),
    )
    assert_close(parameters(compiled), parameters(general), 1e-6)
    assert_close(compiled.lower_bounds_, general.lower_bounds_, 1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_default_fit_reaches_the_general_loops_optimum(kind, shape, monkeypatch):
    compiled, general = by_both_routes(
        monkeypatch, lambda: kind(n_components=3, covariance_type=shape, random_state=0).fit(X)
    )
    assert compiled.score(X) == pytest.approx(general.score(X), abs=2e-4)


@pytest.mark.parametrize("tol", [0, 1e-3])
def test_k_means_takes_the_general_loops_steps(tol, monkeypatch):
    compiled, general = by_both_routes(
        monkeypatch, lambda: fastem.KMeans(7, init=X[:7], tol=tol).fit(X, None, WEIGHTS)
    )
    assert compiled.n_iter_ == general.n_iter_
    np.testing.assert_array_equal(compiled.labels_, general.labels_)
    assert_close(compiled.cluster_centers_, general.cluster_centers_, 1e-12)
    assert compiled.inertia_ == pytest.approx(general.inertia_, rel=1e-12)


@pytest.mark.parametrize("name", ["full", "variational", "k-means"])
def test_watching_changes_nothing(name):
    seen = []
    watched = make(name).fit(X, callback=seen.append)
    np.testing.assert_equal(fitted_state(watched), fitted_state(make(name).fit(X)))
    assert len(seen) == watched.n_iter_


def test_a_callback_can_stop_a_run_of_any_length():
    model = fastem.GaussianMixture(2, tol=0, max_iter=10**9, random_state=0)
    assert peak_bytes(lambda: model.fit(X[:20, :1], callback=lambda m: m.n_iter_ == 5)) < 1e7
    assert model.n_iter_ == 5


@pytest.mark.skipif(os.name != "posix", reason="it needs a timer's signal")
def test_ctrl_c_at_any_moment_is_only_an_interrupt(run_python):
    code = """
    import signal
    import numpy as np
    import fastem
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    X, count = np.random.default_rng(0).normal(size=(500, 3)), 0
    holed = np.where(X > 2, np.nan, X)
    mixture, variational = fastem.GaussianMixture(3), fastem.BayesianGaussianMixture(n_components=3)
    for model, rows in (mixture, X), (mixture, holed), (variational, X), (fastem.KMeans(3), X):
        for _ in range(30):
            model.fit(rows)
        for delay in np.linspace(1e-4, 2e-2, 100):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay, 1)
                while True:
                    model.fit(rows)
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
                count += 1
    print(count)
    """
    assert run_python(code) == "400\n"


def test_a_seed_is_the_same_as_its_generator():
    seeds = 5, np.random.RandomState(5), 6, 5
    found = [fastem.KMeans(9, refine=False, random_state=seed).fit(X).inertia_ for seed in seeds]
    assert found[0] == found[1] == found[3] != found[2]


def test_compiled_fits_free_what_they_allocate(run_python):
    code = """
    import numpy as np
    from numba.core.runtime import rtsys
    import fastem
    X = np.round(np.random.default_rng(0).standard_t(2, (150, 3)), 1)
    for kind in fastem.GaussianMixture, fastem.BayesianGaussianMixture:
        kind(n_components=5, random_state=0).fit(X)
    fastem.KMeans(5).fit(X)
    counts = rtsys.get_allocation_stats()
    print(counts.alloc > 1000, counts.alloc - counts.free, counts.mi_alloc - counts.mi_free)
    """
    assert run_python(code, NUMBA_NRT_STATS="1") == "True 0 0\n"


def test_digamma_is_scipys():
    values = np.geomspace(1e-12, 1e12, 500)
    np.testing.assert_allclose([*map(_digamma, values)], special.digamma(values), 1e-13, 1e-14)


@pytest.mark.parametrize("name", [name for name in CLASSES if name not in ("selector", "family")])
def test_a_change_to_any_attribute_takes_effect_at_once(name):
    model = small(name).fit(X)
    for attribute in model._parameter_attributes:
        if np.ndim(getattr(model, attribute)) < 2 or "weight" in attribute:
            continue
        before = outputs(model, X[:1])
        getattr(model, attribute)[...] *= 1.25
        after = outputs(model, X[:1])
        with pytest.raises(AssertionError):
            np.testing.assert_equal(after, before)
        fresh = object.__new__(type(model))
        vars(fresh).update(vars(model))
        np.testing.assert_equal(after, outputs(fresh, X[:1]))
        getattr(model, attribute).flat[0] = np.nan
        with pytest.raises(ValueError, match="NaN"):
            outputs(model, X[:1])
        model.fit(X)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n_rows", [1, 6, 7])
def test_a_few_rows_against_many_centres(n_rows, dtype):
    rows = np.random.default_rng(0).normal(size=(700, 67)).astype(dtype)
    model = fastem.KMeans(2).fit(rows)
    model.cluster_centers_ = np.concatenate([rows[100:], rows[100:]])  # so the first must win ties
    expected = squared_distances(rows[:n_rows], model.cluster_centers_)
    np.testing.assert_array_equal(model.predict(rows[:n_rows]), expected.argmin(axis=1))
    assert_close(model.transform(rows[:n_rows]), np.sqrt(expected), 1e-6)
    assert model.score(rows[:n_rows]) == pytest.approx(-expected.min(axis=1).sum(), rel=1e-6)
