"""`fit(X, labels=...)`."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import softmax
from sklearn.datasets import load_iris

import fastem
from fastem import GaussianMixture
from tests import reference
from tests.conftest import unconverged
from tests.estimators import TABLE, make
from tests.reference import assert_close, blobs, with_missing

X, TRUTH = blobs(600, 4, 3, separation=7)
KNOWN = np.where(np.arange(len(X)) % 10 == 0, TRUTH, -1)
MIXTURES = [name for name in TABLE if getattr(make(name), "_n_labels", int)() and name != "family"]


def test_iris_matches_mclusts_semi_supervised_fit():
    iris, species = load_iris(return_X_y=True)
    model = GaussianMixture(3, random_state=0)
    found = model.fit_predict(iris, labels=np.where(np.arange(150) % 5, -1, species))
    assert 150 * model.lower_bound_ == pytest.approx(-182.206260, abs=1e-4)
    assert np.sum(found != species) == 3


@unconverged
def test_a_step_holds_even_labels_that_are_far_from_likely(shape):
    known, weights = np.where(KNOWN == 0, 1, KNOWN), 1 + np.arange(len(X)) % 3
    start = reference.explicit_start(X, 3, shape) | {"tol": 0, "reg_covar": 0}
    before, after = (
        GaussianMixture(**start | {"max_iter": n}).fit(X, None, weights, labels=known)
        for n in (2, 3)
    )
    joint = reference.log_joint(X, *reference.parameters(before), shape)
    joint[(known[:, None] >= 0) & (known[:, None] != range(3))] = -np.inf
    expected = np.average(np.logaddexp.reduce(joint, axis=1), weights=weights)
    assert after.lower_bound_ == pytest.approx(expected, rel=1e-12)
    table = softmax(joint, axis=1) * weights[:, None]
    assert_close(reference.parameters(after), reference.m_step(X, table, shape), 1e-11)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("rows", [X, with_missing(X, 0.05)], ids=["whole", "gaps"])
def test_labels_name_the_components_of_every_mixture(name, rows):
    for names in np.array([[0, 1, 2, -1], [2, 0, 1, -1]]):
        model = make(name).fit(rows, labels=names[KNOWN])
        assert np.mean(model.predict(rows) == names[TRUTH]) > 0.95


@pytest.mark.parametrize("name", ["full", "subspaces", "shared sources", "family"])
@pytest.mark.parametrize("gaps", [0, 0.1])
def test_with_all_labels_known_the_weights_are_their_shares(name, gaps):
    rows = X if name == "family" else with_missing(X, gaps)
    rows[0] = np.nan if np.isnan(rows).any() else rows[0]  # an empty row still has its label
    labels = np.arange(len(X)) % 6 % 4 % 3  # which has nothing to do with the clusters
    model = make(name).fit(rows, labels=labels)
    assert_close(model.weights_, np.bincount(labels) / len(X), 1e-9)


def test_a_users_family_starts_from_values_that_the_labelled_rows_lack():
    rng = np.random.default_rng(0)
    flips = (rng.random((600, 30)) < rng.beta(0.5, 0.5, (3, 30))[TRUTH]) * 1.0
    known = np.where(np.arange(600) < 6, TRUTH, -1)
    assert np.mean(make("family").fit(flips, labels=known).predict(flips) == TRUTH) > 0.98


def test_a_class_with_no_labels_is_found_and_one_row_is_enough():
    known = np.full(len(X), -1)
    known[np.argmax(TRUTH == 0)], known[np.argmax(TRUTH == 1)] = 2, 0
    found = GaussianMixture(3, random_state=0).fit(X, labels=known).predict(X)
    assert np.mean(found == np.array([2, 0, 1])[TRUTH]) > 0.98


def test_every_source_and_form_of_labels():
    def fit(rows, labels):
        return GaussianMixture(3, random_state=0, tol=1e-10).fit(rows, labels=labels).means_

    nulls = np.where(KNOWN < 0, np.nan, KNOWN)
    frame = dd.from_pandas(pd.DataFrame(X, columns=[*"abcd"]).assign(known=nulls), npartitions=3)
    for rows, labels in [
        (X, KNOWN.tolist()),
        (X, nulls),
        (X, pd.Series(nulls).astype("Int64")),
        (X, pl.Series(nulls, nan_to_null=True)),
        (X, np.ma.masked_less(KNOWN, 0)),
        (np.split(X, [1, 250]), KNOWN),
        (da.from_array(X, (170, 4)), da.from_array(KNOWN, 99)),
        (frame[[*"abcd"]], frame["known"]),
    ]:
        assert_close(fit(rows, labels), fit(X, KNOWN), 1e-5)


@pytest.mark.parametrize("n_parts", [1, 5])
def test_a_few_labels_among_many_rows(n_parts):
    rows, truth = blobs(300_000, 3, 3, separation=7)
    known = np.where(np.arange(len(rows)) < 12, truth, -1)
    source = rows if n_parts == 1 else np.split(rows, n_parts)
    model = GaussianMixture(3, random_state=0).fit(source, labels=known)
    oracle = GaussianMixture(3, init_params=truth).fit(rows)
    assert np.mean(model.predict(rows) == truth) > np.mean(oracle.predict(rows) == truth) - 1e-3
    assert model.lower_bound_ == pytest.approx(model.score(rows), abs=1e-4)


def test_partial_fit():
    model = GaussianMixture(3, random_state=0)
    for rows, labels in zip(np.split(X, 4), np.split(KNOWN, 4), strict=True):
        model.partial_fit(rows, labels=labels)
    assert np.mean(model.predict(X) == TRUTH) > 0.98


def test_the_selector_tries_only_sizes_that_hold_the_labels():
    selector = fastem.MixtureSelector(range(1, 5), "full", random_state=0).fit(X, labels=KNOWN)
    assert selector.results_["n_components"].tolist() == [3, 4]
    expected = len(X) * selector.best_estimator_.lower_bound_
    assert selector.results_["log_likelihood"][0] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("rows", [X, np.split(X, 2)], ids=["array", "batches"])
@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (TRUTH + 1, "from 0 to 2.* 3"),
        (TRUTH - 2, "from 0 to 2.* -2"),
        (TRUTH / 2, "integers"),
        (np.where(TRUTH, 0, np.inf), "integers"),
        (TRUTH.astype(str), "factorize"),
        (TRUTH[1:], "shape"),
        (1, "each row"),
    ],
)
def test_bad_labels(rows, labels, cause):
    with pytest.raises(ValueError, match=cause):
        GaussianMixture(3).fit(rows, labels=labels)


@pytest.mark.parametrize("name", ["PPCA", "independent sources"])
def test_models_without_one_label_a_row_refuse_them(name):
    with pytest.raises(ValueError, match="no one component"):
        make(name).fit(X, labels=KNOWN)


def test_a_class_that_the_first_batch_lacked_is_learnt_when_it_comes():
    model, is_late = GaussianMixture(3, random_state=0), TRUTH == 2
    model.partial_fit(X[~is_late], labels=TRUTH[~is_late]).partial_fit(
        X[is_late], labels=TRUTH[is_late]
    )
    assert_close(model.weights_, np.bincount(TRUTH) / len(X), 0.5)
    assert np.mean(model.predict(X) == TRUTH) > 0.95


@pytest.mark.filterwarnings("ignore:The best n_components")
def test_a_selector_reads_a_generator_of_sizes_only_once():
    selector = fastem.MixtureSelector(iter([2, 3]), "diag", random_state=0).fit(X, labels=KNOWN)
    assert selector.results_["n_components"].tolist() == [3]
