"""Data in any form gives one result, and bad data is refused before any kernel runs."""

import copy
import functools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone

from fastem import (
    PPCA,
    BayesianGaussianMixture,
    GaussianMixture,
    IndependentFactorAnalysis,
    KMeans,
    MixtureSelector,
)
from fastem._kernels.passes import inspection
from fastem._kernels.runtime.threads import Schedule
from tests.conftest import peak_bytes, unconverged
from tests.estimators import CLASSES, fitted_state, make
from tests.reference import blobs

X = np.round(blobs(700, 3, 3, separation=8)[0] * 8 + 120)
OPTIONS = {"tol": 1e-2, "columns": "gaussian"}  # or latent classes would take text as categories

pytestmark = pytest.mark.quick


@pytest.fixture(params=[*CLASSES, "MAP"])
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return make(name, **OPTIONS)


@functools.cache
def fitted_once(name, n_features):
    return make(name, **OPTIONS).fit(X[:, :n_features])


def apply(model, data):
    return model.transform(data) if isinstance(model, PPCA) else model.predict(data)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "C": X.copy(),
    "Fortran": np.asfortranarray(X),
    "strided": np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "read-only": read_only(X),
    "misaligned": misaligned(X),
    "big-endian": X.astype(">f8"),
    "list": X.tolist(),
    "unmasked": np.ma.array(X),
    **{dtype: X.astype(dtype) for dtype in ("uint8", "int64", "float16", "longdouble", "object")},
    "pandas": pd.DataFrame(X, columns=list("abc")).astype({"a": "int32", "b": "Int64"}),
    "narrow pandas": pd.DataFrame(X).astype({0: "int16", 1: "UInt8", 2: "int16"}),
    "ordered": pd.DataFrame(X).astype(pd.CategoricalDtype(np.unique(X), ordered=True)),
    "polars": pl.DataFrame(X, schema=list("abc")),
}


def by_position(state):
    """Latent classes give their results under the columns' names."""
    if "kinds_" in state:
        del state["frame_library_"]
        state |= {key: [*state[key].values()] for key in ("kinds_", "means_", "variances_")}
    return state


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits_and_is_left_alone(name, model, form):
    data, expected = FORMS[form], fitted_once(name, 3)
    np.testing.assert_equal(
        *(by_position(fitted_state(each)) for each in (model.fit(data), expected))
    )
    np.testing.assert_array_equal(apply(model, data), apply(expected, X))
    assert model.score(data) == expected.score(X)
    np.testing.assert_array_equal(np.asarray(data), X)


def test_arguments_are_left_alone_and_writeable():
    arrays = [X.copy(), np.arange(700.0), np.full(3, 1 / 3), X[:3].copy(), np.full((3, 3), 0.01)]
    before = copy.deepcopy(arrays)
    given = dict(zip(["weights_init", "means_init", "precisions_init"], arrays[2:], strict=True))
    model = GaussianMixture(3, covariance_type="diag", **given).fit(arrays[0], None, arrays[1])
    np.testing.assert_equal(arrays, before)
    assert all(array.flags.writeable for array in arrays)
    assert model.means_init is arrays[3]


def with_cell(value):
    changed = X.copy()
    changed[5, 1] = value
    return changed


BAD_FITS = {
    "infinity": (with_cell(np.inf), None),
    "NaN|no observed": (X * [1, np.nan, 1], None),
    "masked|no observed": (np.ma.masked_greater(X, 0), None),
    "2D array": (X[:, 0], None),
    "dim 3": (X[:, :, None], None),
    "0 sample": (X[:0], None),
    "0 feature": (X[:, :0], None),
    "n_samples": (X[:2], None),
    "Complex": (X + 0j, None),
    "strings": (X.astype(str), None),
    "datetime64": (X.astype(int).astype("datetime64[s]"), None),
    "'when'": (pd.DataFrame({"a": X[:, 0], "when": pd.date_range("2020", periods=700)}), None),
    "'who'": (pl.DataFrame({"a": X[:, 0], "who": ["x"] * 700}), None),
    "'day'": (pd.DataFrame({"a": X[:, 0], "day": pd.date_range("2020", periods=700).date}), None),
    "'note'": (pd.DataFrame({"a": X[:, 0], "note": pd.Categorical(["x"] * 700)}), None),
    "masked values": (X, np.ma.masked_less(np.arange(700), 5)),
    "Rescale the weights": (X, np.full(700, 1e-320)),
    "negative in row 4": (X, np.r_[np.ones(4), -1, np.ones(695)]),
    "sample_weight.shape": (X, np.ones(7)),
    "sample_weight contains NaN": (X, np.full(700, np.nan)),
    "zero in every row": (X, np.zeros(700)),
    "weight zero": (X, np.r_[1, 1, np.zeros(698)]),
}


@pytest.fixture
def forbid_kernels(monkeypatch):
    """But for the one that does the checking."""
    run = Schedule.run

    def guarded(schedule, worker, *arguments):
        assert worker is inspection._probe, "a kernel ran"
        run(schedule, worker, *arguments)

    return lambda: monkeypatch.setattr(Schedule, "run", guarded)


@pytest.mark.parametrize("cause", BAD_FITS)
def test_a_bad_fit_names_its_cause_and_changes_nothing(name, cause, forbid_kernels):
    model = copy.deepcopy(fitted_once(name, 2))
    before = fitted_state(model)
    forbid_kernels()
    data, weights = BAD_FITS[cause]
    if isinstance(model, PPCA) and cause in ("n_samples", "weight zero"):  # two rows will do for it
        data, weights, cause = X[:1], None, "1 sample"
    with pytest.raises(ValueError, match=cause):
        model.fit(data, sample_weight=weights)
    np.testing.assert_equal(fitted_state(model), before)


@pytest.mark.parametrize(
    ("data", "cause"), [(X[:, :2], "2 features"), (with_cell(np.inf), "infinity"), (X[0], "2D")]
)
def test_bad_rows_are_not_scored(name, data, cause, forbid_kernels):
    model = fitted_once(name, 3)
    forbid_kernels()
    for method in (lambda rows: apply(model, rows), model.score):
        with pytest.raises(ValueError, match=cause):
            method(data)


@unconverged
@pytest.mark.parametrize("integer", [np.int8, np.uint8, np.int64, np.uint64])
def test_numpy_integer_arguments(model, integer):
    data, values = np.tile(X, (13, 1)), model.get_params()
    changed = {
        name: integer(min(value, 100)) for name, value in values.items() if type(value) is int
    }
    plain = clone(model).set_params(**{name: int(value) for name, value in changed.items()})
    np.testing.assert_equal(
        fitted_state(model.set_params(**changed).fit(data)), fitted_state(plain.fit(data))
    )
    if hasattr(model, "sample") and not hasattr(model, "family"):  # this one has no draw
        np.testing.assert_equal(model.sample(integer(100)), model.sample(100))


@pytest.mark.parametrize(("light", "dtype"), [(1e-60, "float32"), (1e-320, "float64")])
@pytest.mark.parametrize("name", sorted({*CLASSES, "MAP"} - {"selector"}))  # it sees a collapse
def test_weights_too_light_for_the_dtype_still_count(model, light, dtype):
    weights = np.r_[1e20, 1e20, np.full(698, light)]
    assert np.isfinite(model.fit(X.astype(dtype), sample_weight=weights).score(X[:2]))
    assert len(set(getattr(model, "labels_", range(3)))) == 3


def test_unit_weights_equal_no_weights(model):
    weighted = clone(model).fit(X, sample_weight=np.ones(len(X)))
    np.testing.assert_equal(fitted_state(weighted), fitted_state(model.fit(X)))


def test_a_warm_start_needs_the_same_columns():
    model = GaussianMixture(warm_start=True).fit(FORMS["pandas"])
    with pytest.raises(ValueError, match="same order"):
        model.fit(FORMS["pandas"][list("cba")])


def test_a_failed_sparse_fit_changes_nothing():
    model = KMeans(3).fit(X)
    before = fitted_state(model)
    with pytest.raises(ValueError, match="n_samples"):
        model.fit(sparse.eye_array(2, 7).tocsr())
    np.testing.assert_equal(fitted_state(model), before)
    with pytest.raises(ValueError, match="negative"):
        model.score(sparse.eye_array(700, 3).tocsr(), sample_weight=-X[:, 0])


def test_columns_must_keep_their_names_and_order(model):
    frame = FORMS["pandas"]
    assert model.fit(frame).feature_names_in_.tolist() == list("abc")
    with pytest.raises(ValueError, match="same order"):
        apply(model, frame[list("cba")])
    with pytest.warns(UserWarning, match="feature names"):
        apply(model, X)
    assert not hasattr(model.fit(X), "feature_names_in_")


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_a_column_that_cannot_be_squared_is_named(model, scale):
    with pytest.raises(ValueError, match=r"Column 2 .* Rescale"):
        model.fit(X * [1, 1, scale])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reg_covar": "large"}, "reg_covar"),
        ({"init_params": np.zeros(5, int)}, "700 labels"),
        ({"init_params": np.arange(700)}, "from 0 to 2"),
        ({"init_params": np.arange(700) % 2}, "component 2 no rows"),
        ({"means_init": np.zeros((3, 2))}, "'means' should have the shape"),
        ({"weights_init": [2, -1, 0]}, "range"),
        ({"precisions_init": np.ones((3, 3, 3))}, "positive-definite"),
    ],
)
def test_bad_mixture_arguments(options, cause, forbid_kernels):
    forbid_kernels()
    with pytest.raises(ValueError, match=cause):
        GaussianMixture(3, **options).fit(X)


def test_mixtures_refuse_sparse_data(forbid_kernels):
    forbid_kernels()
    with pytest.raises(TypeError, match="dense data is required"):
        GaussianMixture().fit(sparse.csr_array(X))


@unconverged
@pytest.mark.parametrize("dtype", ["float64", "int16"])
def test_a_fit_holds_one_copy_and_scoring_only_its_output(dtype):
    n_rows, n_features = 200_000, 20
    data = (100 * blobs(n_rows, n_features, 40, separation=30)[0]).astype(dtype)
    model = GaussianMixture(40, covariance_type="diag", max_iter=2, random_state=0)
    assert peak_bytes(model.fit, data) < 8 * n_rows * (n_features + 14)
    for method in (model.predict, model.score_samples):
        assert peak_bytes(method, data) < 8 * n_rows + 5e6


@pytest.mark.parametrize(
    ("model", "way_out"),
    [
        (GaussianMixture(), '"diag" or "spherical"'),
        (GaussianMixture(2, covariance_type="tied", prior="auto"), '"diag" or "spherical"'),
        (BayesianGaussianMixture(), '"diag" or "spherical"'),
        (MixtureSelector(), '"diag" or "spherical"'),
        (PPCA(), "fewer sources"),
        (IndependentFactorAnalysis(), "fewer sources"),
    ],
    ids=repr,
)
def test_a_model_too_large_for_memory_is_refused(model, way_out, forbid_kernels):
    forbid_kernels()
    with pytest.raises(ValueError, match=way_out):
        model.fit(np.eye(4, 100_000))
