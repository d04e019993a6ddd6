"""Offsets, units, precision and degenerate data must not spoil a mixture."""

import numpy as np
import pytest

from fastem import GaussianMixture
from tests.conftest import unconverged
from tests.reference import (
    as_matrices,
    assert_close,
    blobs,
    explicit_start,
    m_step,
    parameters,
    same_partition,
)


def fit(X, n_components, shape="full", **options):
    return GaussianMixture(n_components, covariance_type=shape, random_state=0, **options).fit(X)


@pytest.mark.parametrize(("offset", "dtype"), [(2**30, "float64"), (2**15, "float32")])
def test_an_offset_only_shifts_the_means(offset, dtype, shape):
    X = np.round(blobs(900, 3, 3)[0] * 64) / 64  # so that adding the offset is exact
    near, far = (fit(each, 3, shape, tol=1e-3) for each in (X, (X + offset).astype(dtype)))
    tolerance = 1e-6 if dtype == "float64" else 5e-3
    assert_close((far.weights_, far.means_ - offset, far.covariances_), parameters(near), tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1e-25, 1e-5, 1e5, 1e25])
def test_a_change_of_unit_only_rescales_the_fit(scale, dtype, shape):
    X, _ = blobs(900, 3, 3)
    rescaled = (X * scale).astype(dtype)
    plain, scaled = fit(X, 3, shape), fit(rescaled, 3, shape)
    assert scaled.score(rescaled) + 3 * np.log(scale) == pytest.approx(plain.score(X), abs=1e-5)
    # The optimum is flat, so rounding decides where on it a default fit stops.
    for model, data in [(plain, X), (scaled, rescaled)]:
        model.set_params(tol=1e-13, accelerate=True, warm_start=True).fit(data)
    restored = scaled.weights_, scaled.means_ / scale, scaled.covariances_ / scale / scale
    assert_close(restored, parameters(plain), 1e-4)


@pytest.mark.parametrize("method", ["kmeans", "k-means++", "random", "random_from_data"])
@pytest.mark.parametrize("shape", ["full", "tied", "diag"])
def test_each_column_may_have_its_own_unit(shape, method):
    X, _ = blobs(900, 3, 3)
    units = np.array([1e-9, 1, 1e9])
    plain, mixed = (fit(data, 3, shape, init_params=method) for data in (X, X * units))
    assert mixed.score(X * units) == pytest.approx(plain.score(X), abs=1e-6)
    # The optimum is flat, so rounding decides where on it a default fit stops.
    for model, data in [(plain, X), (mixed, X * units)]:
        model.set_params(tol=1e-13, accelerate=True, warm_start=True).fit(data)
    assert_close(mixed.means_ / units, plain.means_, 1e-4)


@pytest.mark.parametrize(("gap", "dtype"), [(1e3, "f8"), (1e9, "f8"), (30, "f4"), (1e4, "f4")])
def test_groups_far_apart_keep_their_digits(gap, dtype, shape):
    X, y = blobs(600, 3, 2)
    X = (X + gap * y[:, None]).astype(dtype)
    model = fit(X, 2, shape, init_params=y, reg_covar=0)
    expected = m_step(X, np.eye(2)[y], shape)[2]
    assert_close(model.covariances_, expected, 1e-10 if dtype == "f8" else 1e-5)


@unconverged
def test_a_start_far_from_the_data_loses_nothing(shape):
    X, _ = blobs(500, 3, 1)
    options = explicit_start(X, 1, shape) | {"means_init": [[1e7] * 3], "reg_covar": 0}
    model = GaussianMixture(max_iter=1, **options).fit(X)
    assert_close(parameters(model), m_step(X, np.ones((500, 1)), shape), 1e-10)


def test_float32_stays_float32_and_agrees_with_float64(shape):
    X = blobs(50_000, 5, 4)[0].astype(np.float32)
    options = explicit_start(X, 4, shape) | {"tol": 1e-3}
    single, double = (GaussianMixture(**options).fit(data) for data in (X, X.astype(float)))
    outputs = *parameters(single), single.predict_proba(X), single.score_samples(X)
    assert {array.dtype.name for array in outputs} == {"float32"}
    assert_close(parameters(single), parameters(double), 1e-5)


def test_a_model_that_float32_cannot_hold_is_the_float64_one():
    X, _ = blobs(2000, 2, 2, separation=10)
    X = np.round(100 * np.c_[X, X[:, 0] + 1e-3 * X[:, 1]])
    single, double = fit(X.astype(np.float32), 2), fit(X, 2)
    assert_close(parameters(single), parameters(double), 1e-12)
    assert single.score(X.astype(np.float32)) == double.score(X)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_point_masses_have_exactly_the_floor(dtype, shape):
    X = np.repeat([[0.1, 3], [7001.3, -5]], 40, axis=0).astype(dtype)
    variances = as_matrices(fit(X, 2, shape, reg_covar=0.05).covariances_, shape, 2, 2)
    assert_close(variances, 0.05 * np.array([np.eye(2)] * 2), 1e-6)
    with pytest.raises(ValueError, match="ill-defined empirical covariance"):
        fit(X, 2, shape, reg_covar=0)


@pytest.mark.parametrize("n_distinct", [1, 3])
def test_more_components_than_distinct_rows(n_distinct, shape):
    X = np.repeat(blobs(n_distinct, 2, 1)[0], 30, axis=0)
    model = fit(X, 5, shape)
    assert np.isfinite(model.score_samples(X)).all()
    assert len(set(model.predict(X))) == n_distinct


@pytest.mark.parametrize("unit", [1e-6, 1])
def test_a_constant_column_changes_no_label(unit, shape):
    X, y = blobs(600, 2, 3, separation=25)
    model = fit(np.c_[X * unit, np.full(600, 1e9 + 0.1)], 3, shape)
    assert same_partition(model.predict(np.c_[X * unit, np.full(600, 1e9 + 0.1)]), y)
    assert (model.means_[:, 2] == 1e9 + 0.1).all()


@pytest.mark.parametrize("shape", ["full", "tied"])
def test_the_floor_is_raised_for_redundant_columns_in_large_units(shape):
    X, y = blobs(600, 2, 2, separation=25)
    X = 1e7 * np.c_[X, X.sum(axis=1), X[:, 0]]
    with pytest.warns(RuntimeWarning, match="raised by up to 1e-12"):
        model = fit(X, 2, shape)
    assert model.converged_
    assert same_partition(model.predict(X), y)
    assert_close(fit(X[:, :2], 2, shape).means_.sum(axis=0), model.means_[:, :2].sum(axis=0), 1e-6)


def test_fewer_rows_than_columns(shape):
    X, y = blobs(16, 40, 2, separation=60)
    assert same_partition(fit((100 * X).astype(np.float32), 2, shape).predict(100 * X), y)


def test_rows_too_remote_for_float32_are_scored_in_float64(shape):
    model = fit(blobs(300, 2, 2)[0].astype(np.float32), 2, shape)
    remote = np.array([[1e25, -1e25], [0, 0]], np.float32)
    np.testing.assert_allclose(
        model.score_samples(remote), model.score_samples(remote.astype(float))
    )
    np.testing.assert_allclose(model.predict_proba(remote).sum(axis=1), 1)
    assert model.score_samples([[1e200, 0]]) == -np.inf
    with pytest.raises(ValueError, match="overflows"):
        model.predict([[1e200, 0]])


@pytest.mark.parametrize("size", [(100, 40), (1000, 17)], ids=str)
def test_a_raised_floor_holds_still_so_that_em_converges(size):
    rng = np.random.RandomState(0)
    X = rng.randn(size[0], 2) @ rng.randn(2, size[1]) * 1e6
    for seed in range(4):
        with pytest.warns(RuntimeWarning, match="raised"):
            model = GaussianMixture(5, random_state=seed).fit(X)
        assert model.converged_
        assert np.diff(model.lower_bounds_).min() > -0.01


def test_far_float32_rows_get_the_labels_of_float64(shape):
    model = fit(blobs(900, 3, 3, separation=6)[0].astype(np.float32), 3, shape)
    far = 1e8 * np.random.default_rng(0).standard_normal((300, 3), np.float32)
    np.testing.assert_array_equal(model.predict(far), model.predict(far.astype(float)))
    assert model.predict_proba(far).dtype == np.float32
