import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.datasets import load_digits, load_iris
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastem
from fastem import GaussianMixture, MixtureClassifier, MixtureSelector
from tests.reference import assert_close, blobs, with_missing

IRIS, SPECIES = load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"], object)[SPECIES]
IS_KNOWN = np.arange(150) % 5 == 0


def simple():
    return MixtureClassifier(GaussianMixture(), random_state=0)


@parametrize_with_checks([simple(), MixtureClassifier(MixtureSelector((1, 2), ("EEI", "VEV")))])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_one_gaussian_a_class_is_quadratic_discriminant_analysis():
    rows, classes = IRIS[20:], SPECIES[20:]
    model = MixtureClassifier(GaussianMixture(reg_covar=0)).fit(rows, classes)
    parts = [rows[classes == c] for c in range(3)]
    joint = [
        stats.multivariate_normal(own.mean(axis=0), np.cov(own.T, bias=True)).logpdf(IRIS)
        + np.log(len(own))
        for own in parts
    ]
    assert_close(model.predict_proba(IRIS), softmax(joint, axis=0).T, 1e-10)
    assert model.predict_proba(IRIS).flags.c_contiguous
    model.class_prior_ = np.array([0.0, 1.0, 0.0])
    assert (model.predict(IRIS) == 1).all()


def test_the_default_finds_the_clusters_within_classes():
    rows, clusters = blobs(900, 2, 4, separation=14)
    model = MixtureClassifier(random_state=0).fit(rows, clusters == 0)
    assert [each.n_components for each in model.estimators_] == [3, 1]
    assert model.score(rows, clusters == 0) > 0.99


def test_unlabelled_rows_give_the_semi_supervised_fit():
    known = np.where(IS_KNOWN, SPECIES, -1)
    model, whole = (
        simple().fit(IRIS, known),
        GaussianMixture(3, random_state=0).fit(IRIS, labels=known),
    )
    assert_close(np.vstack([each.means_ for each in model.estimators_]), whole.means_, 2e-3)
    assert_close(model.class_prior_, whole.weights_, 0.01)
    alone = simple().fit(IRIS[IS_KNOWN], SPECIES[IS_KNOWN])
    assert model.score(IRIS, SPECIES) > 0.97 > alone.score(IRIS, SPECIES)


@pytest.mark.parametrize(
    "y",
    [
        np.where(IS_KNOWN, NAMES, -1),
        np.where(IS_KNOWN, NAMES, None).tolist(),
        np.where(IS_KNOWN, NAMES, np.nan).tolist(),
        np.where(IS_KNOWN, NAMES, "-1").astype(str),
        pd.Series(NAMES, dtype="string").where(IS_KNOWN),
        pd.Series(NAMES, dtype="category").where(IS_KNOWN),
        pl.Series(np.where(IS_KNOWN, NAMES, None).tolist()),
    ],
)
def test_text_labels_with_gaps_and_unlabelled_rows(y):
    rows = pd.DataFrame(with_missing(IRIS, 0.05), columns=[*"abcd"])
    model = simple().fit(rows, y)
    assert model.classes_.tolist() == sorted(set(NAMES))
    assert np.mean(model.predict(rows) == NAMES) > 0.93


def test_nullable_numbers_and_plus_or_minus_one():
    model = simple().fit(IRIS, pd.Series(SPECIES, dtype="Int64").where(IS_KNOWN))
    assert model.classes_.tolist() == [0, 1, 2]
    assert simple().fit(IRIS, np.where(SPECIES, 1, -1)).classes_.tolist() == [-1, 1]


@pytest.mark.parametrize(
    "estimator",
    [
        fastem.BayesianGaussianMixture(n_components=2),
        fastem.MixtureOfPPCA(1, 2),
        GaussianMixture(background=0.01),
        MixtureSelector(1, estimator=GaussianMixture(prior="auto")),
    ],
    ids=lambda each: type(each).__name__,
)
def test_any_mixture_and_saving(estimator, tmp_path):
    y = np.where(np.arange(150) % 3, NAMES, -1)
    model = MixtureClassifier(estimator, random_state=0).fit(IRIS, y)
    assert model.score(IRIS, NAMES) > 0.93
    fastem.save(model, tmp_path / "model")
    for twin in fastem.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(twin.predict_proba(IRIS), model.predict_proba(IRIS))
        np.testing.assert_array_equal(twin.predict(np.split(IRIS, 2)), model.predict(IRIS))


def test_a_feature_that_is_constant_in_a_class_does_not_rule_it_out():
    rows, digits = load_digits(return_X_y=True)
    assert simple().fit(rows[::2], digits[::2]).score(rows[1::2], digits[1::2]) > 0.95


@pytest.mark.parametrize(
    ("rows", "y", "cause"),
    [
        (IRIS, np.r_[["odd"], NAMES[1:]], "Class 'odd'.* 1 sample"),
        (IRIS, np.full(150, -1), "unlabelled"),
        (IRIS, np.r_[[3], NAMES[1:]], "text and numbers"),
        (IRIS, SPECIES[1:], "149 labels"),
        (
            np.where((SPECIES == 1)[:, None] & (np.arange(4) == 2), np.nan, IRIS),
            SPECIES,
            "Class 1: Column 2",
        ),
        (np.split(IRIS, 2), SPECIES, "in memory"),
    ],
)
def test_bad_input(rows, y, cause):
    with pytest.raises(ValueError, match=cause):
        simple().fit(rows, y)


def test_a_column_that_one_class_lacks_is_not_to_be_dropped():
    rows = IRIS.copy()
    rows[SPECIES == 1, 2] = np.nan
    with pytest.raises(ValueError, match=r"Class 1: Column 2 .* Label some rows of this class"):
        simple().fit(rows, SPECIES)


def test_only_mixtures_are_taken():
    with pytest.raises(TypeError, match="mixtures"):
        MixtureClassifier(fastem.KMeans()).fit(IRIS, SPECIES)
    with pytest.raises(ValueError, match="Give background a number"):
        MixtureClassifier(GaussianMixture(background=True)).fit(IRIS, SPECIES)


def test_masks_and_pandas_own_arrays_mark_unlabelled_rows():
    expected = simple().fit(IRIS, np.where(IS_KNOWN, SPECIES, -1)).class_prior_
    text = pd.Series(NAMES, dtype="string").where(IS_KNOWN).array
    for y in np.ma.masked_array(SPECIES * IS_KNOWN, ~IS_KNOWN), text:
        np.testing.assert_array_equal(simple().fit(IRIS, y).class_prior_, expected)


def test_a_seed_reaches_down_and_up_through_a_selector():
    selector = MixtureSelector(3, "VVI", estimator=GaussianMixture(random_state=0))
    first, second = (MixtureClassifier(selector).fit(IRIS, SPECIES) for _ in range(2))
    np.testing.assert_array_equal(first.predict_proba(IRIS), second.predict_proba(IRIS))
    selector.set_params(estimator__random_state=None, random_state=0).fit(IRIS)
    np.testing.assert_equal(selector.sample(3), selector.sample(3))
