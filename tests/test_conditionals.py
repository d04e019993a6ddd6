"""`conditional` for many rows, `cdf` and `ppf`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from fastem import GaussianMixture
from tests.estimators import make
from tests.reference import assert_close, blobs

X = blobs(400, 4, 3, separation=4)[0]
FRAME = pd.DataFrame(X, columns=[*"abcd"])
LINE = GaussianMixture.from_parameters([0.3, 0.7], [[-2.0], [5]], [0.25, 9], "spherical")


@pytest.mark.parametrize(
    "name", ["full", "tied", "diag", "spherical", "VVE", "background", "variational", "subspaces"]
)
def test_many_rows_agree_with_impute_and_with_one_row(name):
    model = make(name).fit(X)
    found = model.conditional([3, 1], X[:, [3, 1]])
    mean, deviation = model.impute(X * [np.nan, 1, np.nan, 1], return_std=True)
    assert_close((found.mean(), found.std()), (mean[:, ::2], deviation[:, ::2]), 1e-10)
    ratio = model.score_samples(X) - model.marginal([3, 1]).score_samples(X[:, [3, 1]])
    assert_close(found.score_samples(X[:, ::2]), ratio, 1e-10)
    assert len(list(found)) == len(X)
    assert_close(found[7].means_, model.conditional([3, 1], X[7, [3, 1]]).means_, 1e-12)
    assert found[-1].score(X[-1:, ::2]) == pytest.approx(ratio[-1])
    again = model.conditional([3, 1], np.tile(X[0, [3, 1]], (100_000, 1))).sample(0)[0]
    assert_close((again.mean(axis=0), again.std(axis=0)), (found.mean()[0], found.std()[0]), 0.03)


def test_one_component_is_least_squares():
    found = GaussianMixture(reg_covar=0).fit(X).conditional([0, 1, 2], X[:, :3])
    design = np.column_stack([np.ones(len(X)), X[:, :3]])
    fitted = design @ np.linalg.lstsq(design, X[:, 3])[0]
    assert_close(found.mean()[:, 0], fitted, 1e-12)
    assert_close(found.ppf(0.9), stats.norm.ppf(0.9, fitted, np.std(X[:, 3] - fitted)), 1e-12)
    assert_close(found.cdf(fitted), np.full(len(X), 0.5), 1e-12)


def test_frames_are_matched_by_name():
    model = GaussianMixture(3, random_state=0).fit(FRAME)
    expected = model.conditional([2, 0], X[:, [2, 0]])
    for frame in FRAME, FRAME[["a", "c"]], pl.DataFrame(X, schema=[*"abcd"]):
        np.testing.assert_array_equal(model.conditional(["c", "a"], frame).means_, expected.means_)
    assert_close(expected.score_samples(FRAME), expected.score_samples(X[:, [1, 3]]), 1e-14)
    assert [len(model.conditional("a", FRAME["a"][:n])) for n in (1, 9)] == [1, 9]
    assert model.conditional("a", FRAME.iloc[0]).feature_names_in_.tolist() == [*"bcd"]
    for values, cause in (FRAME[["b"]], "no column 'a'"), (X, "1 columns"), ([1, np.nan], "impute"):
        with pytest.raises(ValueError, match=cause):
            model.conditional("a", values)


def test_cdf_and_ppf():
    x = np.linspace(-8, 20, 57)
    expected = 0.3 * stats.norm.cdf(x, -2, 0.5) + 0.7 * stats.norm.cdf(x, 5, 3)
    assert_close(LINE.cdf(x), expected, 1e-15)
    assert_close(LINE.cdf(x[:, None]), expected, 1e-15)
    assert_close(LINE.ppf(expected), x, 1e-9)
    assert isinstance(LINE.ppf(0.5), float)
    assert GaussianMixture().fit(np.full((5, 1), 1e15)).ppf(0.1) == pytest.approx(1e15, abs=1)
    assert LINE.ppf(1e-300) == pytest.approx(stats.norm.ppf(1e-300 / 0.7, 5, 3), rel=1e-12)
    assert LINE.ppf(1 - 2.0**-50) == pytest.approx(stats.norm.isf(2.0**-50 / 0.7, 5, 3), rel=1e-12)
    np.testing.assert_equal(LINE.ppf([0, 1, np.nan]), [-np.inf, np.inf, np.nan])
    np.testing.assert_equal(LINE.cdf([-np.inf, np.inf, np.nan]), [0, 1, np.nan])


@pytest.mark.parametrize("name", ["tied", "background", "variational", "subspaces", "selector"])
def test_every_gaussian_density_of_one_feature_has_them(name):
    model, levels = make(name).fit(X[:, :1] * 1e-9 + 1e-7), np.linspace(0.01, 0.99, 9)
    assert_close(model.cdf(model.ppf(levels)), levels, 1e-10)


def test_what_cdf_and_ppf_refuse():
    with pytest.raises(ValueError, match="marginal"):
        GaussianMixture().fit(X).cdf(0)
    with pytest.raises(ValueError, match="from 0 to 1"):
        LINE.ppf(95)
