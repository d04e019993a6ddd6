"""`fit_many` gives what separate fits give."""

import signal
import threading

import numba
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning

import fastem
from fastem._kernels.runtime.side_by_side import side_by_side
from tests.estimators import CLASSES, fitted_state, having, make, small
from tests.reference import blobs

TABLES = [blobs(60 + 17 * i, 3, 2, 8, seed=i)[0] for i in range(7)]
WEIGHTS = [None if i % 2 else 1 + np.arange(len(X)) % 3 for i, X in enumerate(TABLES)]


def assert_as_separate(name, tables, weights):
    found = fastem.fit_many(small(name), tables, weights)
    for model, X, own in zip(found, tables, weights, strict=True):
        alone = small(name).fit(X, sample_weight=own)
        np.testing.assert_equal(fitted_state(model), fitted_state(alone))
        assert repr(model) == repr(alone)


@pytest.mark.filterwarnings("ignore:.*at the edge")
@pytest.mark.parametrize("name", CLASSES)
def test_tables_of_any_length_and_weight(name):
    assert_as_separate(name, [X > 0 for X in TABLES] if name == "family" else TABLES, WEIGHTS)


@pytest.mark.filterwarnings("ignore:.*at the edge")
@pytest.mark.parametrize("name", sorted({*CLASSES} & {*having("NaN")}))
def test_tables_with_gaps(name):
    holed = [np.where(np.random.default_rng(0).random(X.shape) < 0.05, np.nan, X) for X in TABLES]
    assert_as_separate(name, holed[:3], WEIGHTS[:3])


@pytest.mark.parametrize("name", ["full", "k-means"])
def test_large_tables_and_sources_among_small_ones(name):
    large = blobs(150_000, 3, 2)[0]
    tables = [large, *TABLES, np.array_split(large, 3), large.astype("f4"), large[:, :1]]
    assert_as_separate(name, tables, [None] * len(tables))


def test_a_mapping_gives_a_dict_and_frames_keep_their_names():
    tables = {key: pd.DataFrame(X, columns=[*"abc"]) for key, X in zip("pqr", TABLES, strict=False)}
    found = fastem.fit_many(make("full", 2), tables, {"r": WEIGHTS[2], "q": None, "p": 2})
    assert [*found] == [*"pqr"]
    assert [model.weight_seen_ for model in found.values()] == [120, 77, WEIGHTS[2].sum()]
    assert [*found["q"].feature_names_in_] == [*"abc"]


def test_a_generator_a_stack_and_nothing():
    assert len(fastem.fit_many(make("k-means"), (X for X in TABLES))) == len(TABLES)
    columns = fastem.fit_many(make("full", 1), TABLES[0].T[:, :, None])
    np.testing.assert_allclose([model.means_.item() for model in columns], TABLES[0].mean(axis=0))
    assert fastem.fit_many(make("full"), []) == []


def test_the_estimator_is_not_changed_or_shared():
    template = make("full", 2, means_init=np.eye(2, 3), warm_start=True, tol=1).fit(TABLES[0])
    before = fitted_state(template)
    first, second = fastem.fit_many(template, TABLES[1:3])
    np.testing.assert_equal(fitted_state(template), before)
    assert not np.shares_memory(first.means_init, second.means_init)
    np.testing.assert_equal(fitted_state(second), fitted_state(template.fit(TABLES[2])))


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frames_groups_keep_their_keys(library):
    X, keys = TABLES[0], np.arange(60) % 3
    frame = library.DataFrame({"key": keys, "x": X[:, 0]})
    groups = frame.groupby(["key"]) if library is pd else frame.group_by("key")
    found = fastem.fit_many(make("full", 1), groups)
    for key in range(3):
        np.testing.assert_allclose(found[key,].means_[0], [key, X[keys == key, 0].mean()], 0, 1e-12)


def test_keyed_weights_are_never_matched_by_position():
    tables, weights = dict.fromkeys("ab", TABLES[0]), pd.Series({"b": 2, "a": 3})
    found = fastem.fit_many(make("full", 1), pd.Series(tables), weights)
    assert (found["a"].weight_seen_, found["b"].weight_seen_) == (180, 120)
    frame = pd.DataFrame({"key": [*"baba"], "x": [0.0, 1, 2, 3], "w": [1, 2, 3, 4]})
    tables, weights = frame.groupby("key")[["x"]], frame.groupby("key", sort=False)["w"]
    assert fastem.fit_many(make("full", 1), tables, weights)["a"].weight_seen_ == 6


def test_a_generator_may_refill_one_array():
    buffer = np.empty((60, 3))
    found = fastem.fit_many(make("full", 1), (np.add(TABLES[0], i, out=buffer) for i in range(3)))
    np.testing.assert_allclose(np.diff([model.means_[0, 0] for model in found]), 1)


def test_a_subclass_may_hold_a_lock_and_sees_the_callers_settings():
    lock = threading.Lock()

    class Locked(fastem.KMeans):
        def fit(self, X, y=None, sample_weight=None):
            with lock:
                self.memory = sklearn.get_config()["working_memory"]
                return super().fit(X, y, sample_weight)

    with sklearn.config_context(working_memory=77):
        assert {model.memory for model in fastem.fit_many(Locked(3), TABLES)} == {77}


@pytest.mark.parametrize("seed", [lambda: np.random.seed(3), lambda: np.random.RandomState(3)])  # noqa: NPY002
def test_any_seed_repeats_on_any_number_of_threads(seed):
    def means():
        found = fastem.fit_many(fastem.KMeans(6, refine=False, random_state=seed()), TABLES * 9)
        assert all(not isinstance(model.random_state, int) for model in found)
        return [model.cluster_centers_ for model in found]

    many = means()
    numba.set_num_threads(1)
    try:
        np.testing.assert_equal(means(), many)
    finally:
        numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.full((9, 3), np.inf), "infinity"),
        (np.ones((1, 3)), "minimum of 2"),
        (np.ones(9), "2D"),
        ([["a"] * 3] * 9, "strings|text"),
    ],
)
def test_the_first_bad_table_is_named(bad, message):
    with pytest.raises(ValueError, match=f"(?s)^Table 21: .*({message})"):
        fastem.fit_many(make("full", 2), [*TABLES * 3, bad, *TABLES * 9, bad])
    with pytest.raises(ValueError, match=r"^Table 'TP53': "):
        fastem.fit_many(make("full", 2), {"BRCA1": TABLES[0], "TP53": bad})


def test_one_warning_names_its_tables():
    with pytest.warns(ConvergenceWarning, match=r"^Tables 0, 1, 2, 3, 4 and 2 more: Best") as seen:
        fastem.fit_many(make("full", 4, max_iter=1), TABLES)
    assert [each.filename for each in seen] == [__file__]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((mixture.GaussianMixture(), TABLES), TypeError, "one of fastem's estimators"),
        ((fastem.KMeans(0), TABLES), ValueError, "^The 'n_clusters'"),
        ((fastem.KMeans(2), TABLES[0]), TypeError, "each column"),
        ((fastem.KMeans(2), pd.DataFrame(TABLES[0])), TypeError, "each column"),
        ((fastem.KMeans(2), TABLES, WEIGHTS[1:]), ValueError, "7 tables, but 6"),
        ((fastem.KMeans(2), TABLES, WEIGHTS[::-1]), ValueError, "^Table 0: sample_weight"),
        ((fastem.KMeans(2), [("a", TABLES[0])] * 2), ValueError, "the same key"),
        ((fastem.KMeans(2), {"a": TABLES[0]}, {"a": 1, "b": 1}), ValueError, "the key 'b'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fastem.fit_many(*arguments)


def test_ctrl_c_drops_the_jobs_that_have_not_begun():
    begun, has_returned = [], threading.Event()

    def job(number):
        begun.append(number)
        if number == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_returned.wait(10)

    with pytest.raises(KeyboardInterrupt):
        side_by_side(job, [(number,) for number in range(10_000)])
    has_returned.set()
    for thread in threading.enumerate():
        if thread.name.startswith("fastem"):
            thread.join()
    assert len(begun) <= numba.config.NUMBA_NUM_THREADS
