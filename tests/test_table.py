"""Every estimator × every method × every kind of input, from the table in `estimators.py`."""

import copy
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastem
from tests.conftest import unconverged
from tests.estimators import (
    METHODS,
    ROW_METHODS,
    TABLE,
    TOTALS,
    fitted_state,
    having,
    make,
    method,
    outputs,
)
from tests.reference import assert_close, blobs, with_missing
from tests.saved.coins import COINS

pytestmark = [unconverged, pytest.mark.quick, pytest.mark.filterwarnings("ignore:The best n_")]
every = pytest.mark.parametrize("name", TABLE)

X = blobs(240, 4, 3, separation=7)[0].astype(np.float32).astype(float)
COLUMNS = list("abcd")
# Its result is a copy of X, which would not fit in memory either.
IN_MEMORY_ONLY = {"impute"}


def assert_same(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert_close(np.asarray(found[key], float), np.asarray(value, float), tolerance)


def test_every_public_estimator_is_in_the_table():
    public = {getattr(fastem, name) for name in fastem.__all__}
    estimators = {each for each in public if isinstance(each, type) and hasattr(each, "fit")}
    # The classifier needs y, and has tests of its own.
    assert estimators - {fastem.MixtureClassifier} == {type(make(name)) for name in TABLE}


@every
def test_the_holes_are_those_that_are_marked(name):
    model = make(name).fit(X)
    missing = {each for each in METHODS if method(model, each) is None}
    try:
        model.fit(with_missing(X, 0.1))
    except ValueError as error:
        missing |= {"NaN"} if "NaN" in str(error) else {str(error)}
    assert missing == TABLE[name].holes.keys() - {"float32"}


@every
def test_weights_are_copies(name):
    counts = np.arange(len(X)) % 3 + 1
    copies = np.repeat(X, counts, axis=0)
    weighted, repeated = make(name).fit(X, sample_weight=counts), make(name).fit(copies)
    assert_same(outputs(weighted, X, ROW_METHODS), outputs(repeated, X, ROW_METHODS), 1e-6)
    found = outputs(weighted, X, TOTALS, sample_weight=counts)
    assert_same(found, outputs(weighted, copies, TOTALS), 1e-12)


# A background's density holds outside its box, so it has no such integral.
@pytest.mark.parametrize("name", [name for name in having("NaN") if name != "background"])
def test_a_missing_value_is_integrated_out(name):
    """A row's density without a value is the integral of its densities with each value."""
    model, row = make(name).fit(with_missing(X, 0.1)), X[:1] * [1, np.nan, 1, 1]
    steps = np.linspace(-8, 8, 4001)  # sinh reaches far into the tails
    filled = np.where(np.isnan(row), np.sinh(steps)[:, None], row)
    widths = np.cosh(steps) * (steps[1] - steps[0])
    found, each = outputs(model, row), outputs(model, filled, ROW_METHODS)
    assert all(np.isfinite(value).all() for value in found.values())
    tolerance = 0.02 if name == "mean field" else 1e-7  # its scores are bounds
    for density in found.keys() & {"score_samples", "predictive"}:
        integral = np.log(np.exp(each[density]) @ widths)
        assert found[density][0] == pytest.approx(integral, abs=tolerance)
    chances = np.exp(each["score_samples"] - found["score_samples"]) * widths
    # Variational responsibilities are not those of the density that is scored.
    averaged = {"impute", "transform"} | (set() if "variational" in name else {"predict_proba"})
    # A mixture of subspaces gives the sources in the likeliest one, which is no average either.
    for key in found.keys() & averaged - ({"transform"} if name == "subspaces" else set()):
        assert_close(found[key][0], np.tensordot(chances, each[key], 1), 10 * tolerance)


@every
@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(X, columns=COLUMNS),
        pl.DataFrame(X, schema=COLUMNS),
        pa.table(list(X.T.copy()), COLUMNS),
    ],
    ids=["pandas", "Polars", "Arrow"],
)
def test_frames(name, frame):
    model = make(name).fit(frame)
    assert model.feature_names_in_.tolist() == COLUMNS
    found = outputs(model, frame)
    assert type(found.get("impute", frame)) is type(frame)
    assert_same(found, outputs(make(name).fit(X), X), 1e-12)


@every
def test_float32(name):
    narrow = X.astype(np.float32)
    found, expected = outputs(make(name).fit(narrow), narrow), outputs(make(name).fit(X), X)
    assert_same(found, expected, 2e-3)
    floats = found.keys() & {"predict_proba", "score_samples", "transform"}
    dtype = np.dtype("float32" if name in having("float32") else "float64")
    assert {found[key].dtype for key in floats} == {dtype}


@every
@pytest.mark.parametrize(
    "chunks", [np.split(X, [1, 100]), da.from_array(X, (70, 4))], ids=["batches", "Dask"]
)
def test_chunks(name, chunks):
    model, names = make(name).fit(chunks), {*ROW_METHODS, *TOTALS} - IN_MEMORY_ONLY
    assert_same(outputs(model, chunks, names), outputs(make(name).fit(X), X, names), 1e-8)


@every
@pytest.mark.parametrize("by", ["save", "pickle"])
def test_saved_and_loaded(name, by, tmp_path):
    def copied(model):
        if by == "pickle":
            return pickle.loads(pickle.dumps(model))
        fastem.save(model, tmp_path / "model")
        return fastem.load(tmp_path / "model", family=COINS)

    model = make(name).fit(X[:150])
    np.testing.assert_equal(outputs(copied(model), X), outputs(model, X))
    if name in having("partial_fit"):
        found = copied(copied(model).partial_fit(X[150:200])).partial_fit(X[200:])
        model.partial_fit(X[150:200]).partial_fit(X[200:])
        np.testing.assert_equal(fitted_state(found), fitted_state(model))


@every
def test_a_fit_sets_only_the_attributes_that_are_declared(name):
    model = make(name).fit(pd.DataFrame(X, columns=COLUMNS))
    assert {key for key in vars(model) if key.endswith("_")} <= set(model._attribute_names())


def slow(name):
    """An estimator that takes several iterations on `ROUGH`, or for the selector, candidates."""
    sizes = {"n_components": (1, 2, 3)} if name == "selector" else {}
    return make(name, refine=False, tol=1e-9, max_iter=5, **sizes)


ROUGH = blobs(240, 4, 3, separation=1)[0]


def rough_rows(name):
    """Without missing values, PPCA has no iterations."""
    return with_missing(ROUGH, 0.1) if isinstance(make(name), fastem.PPCA) else ROUGH


@every
def test_a_callback_gets_fitted_copies_and_can_stop(name):
    rows, seen, model = rough_rows(name), [], slow(name)
    model.fit(rows, callback=lambda twin: seen.append(twin) or len(seen) == 2)
    assert [type(twin) for twin in seen] == [type(model)] * 2
    assert seen[1].score(rows) == pytest.approx(model.score(rows), rel=1e-12)
    if name != "selector":
        assert [twin.n_iter_ for twin in seen] == [1, 2]
        assert seen[0].score(rows) != seen[1].score(rows)
    watched = slow(name).fit(rows, callback=lambda twin: None)
    np.testing.assert_equal(fitted_state(watched), fitted_state(slow(name).fit(rows)))


@every
def test_ctrl_c_changes_nothing_and_hands_over_the_work(name):
    rows, seen, model = rough_rows(name), [], slow(name).fit(X[:, :3])
    before = fitted_state(model)

    def press(twin):
        seen.append(twin)
        if len(seen) == 2:
            raise KeyboardInterrupt

    with pytest.raises(fastem.em.Interrupted) as caught:
        model.fit(rows, callback=press)
    np.testing.assert_equal(fitted_state(model), before)
    for interrupt in (caught.value, copy.deepcopy(caught.value)):
        np.testing.assert_equal(fitted_state(interrupt.estimator), fitted_state(seen[1]))
