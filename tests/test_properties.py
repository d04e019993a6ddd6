"""Every estimator on tables that Hypothesis draws: any shape, dtype, layout, weights and scale."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

from tests.estimators import CLASSES, having, outputs, small
from tests.reference import (
    assert_close,
    blobs,
    condition,
    dense_mixture,
    squared_distances,
    student_joint,
)

pytestmark = [
    pytest.mark.parametrize("name", CLASSES),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:The best n_components", "ignore:A covariance was singular"),
]
quickly = settings(
    max_examples=30, deadline=None, derandomize=True, database=None, phases=[Phase.generate]
)

SCORING = "predict", "predict_proba", "score_samples", "predictive", "transform", "score"

LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "backwards": lambda X: X[::-1].copy()[::-1],
    "swapped": lambda X: X.astype(X.dtype.newbyteorder()),
}


class Case(NamedTuple):
    X: np.ndarray
    weights: np.ndarray | None


@st.composite
def cases(draw, name):
    n_rows = draw(st.integers(24, 130) | st.integers(490, 700))
    n_features, seed = draw(st.integers(1, 18)), draw(st.integers(0, 99))
    X, rng = blobs(n_rows, n_features, 2, 6, seed)[0], np.random.default_rng(seed)
    dtype = np.dtype(draw(st.sampled_from(["f8", "f8", "f4", "f2", "i8", "u1"])))
    if dtype.kind == "f":
        most = {2: 2, 4: 25, 8: 100}[dtype.itemsize]
        offset = draw(st.sampled_from([0, 10 ** (dtype.itemsize // 2 - 1)]))
        X = (X + offset) * 10.0 ** draw(st.integers(-most, most))
        if name in having("NaN"):
            X[8:][rng.random(X[8:].shape) < draw(st.sampled_from([0, 0.02, 0.3]))] = np.nan
    else:
        X = (8 * X + 128).clip(0, 255)
    weights = None
    if draw(st.booleans()):
        least = 0 if name == "selector" else -30  # it refuses weights that are not rows
        weights = rng.integers(np.arange(n_rows) < 20, 4) * 10.0 ** draw(st.integers(least, 30))
    return Case(LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](X.astype(dtype)), weights)


def expected_scores(model, X):
    """By dense algebra, from the public attributes. For k-means, the distances."""
    if hasattr(model, "cluster_centers_"):
        return np.sqrt(squared_distances(X, model.cluster_centers_))
    if hasattr(model, "params_"):
        heads = model.params_.heads[:, None]
        return logsumexp(np.log(np.where(X > 0, heads, 1 - heads)).sum(2).T, 1, model.weights_)
    if hasattr(model, "kinds_"):
        means, variances = (np.array([*each.values()]) for each in (model.means_, model.variances_))
        logs = stats.norm.logpdf(X[..., None], means, np.sqrt(variances))
        return logsumexp(np.nansum(logs, axis=1), 1, model.weights_)
    if hasattr(model, "df_"):
        assume(np.linalg.cond(model.scales_).max() < 1e9)
        return logsumexp(student_joint(model, X), 1)
    weights, means, matrices = dense_mixture(getattr(model, "best_estimator_", model))
    assume(np.linalg.cond(matrices).max() < 1e9)  # or scipy takes them for singular
    components = list(zip(means, matrices, strict=True))
    joint = [[condition(x, *component)[0] for component in components] for x in X]
    return logsumexp(joint, 1, weights)


@quickly
@given(data=st.data())
def test_a_fit_scores_as_dense_algebra_does_and_changes_nothing(name, data):
    X, weights = data.draw(cases(name))
    before, model = X.copy(), small(name).fit(X, sample_weight=weights)
    found = outputs(model, X, SCORING)
    np.testing.assert_array_equal(X, before)
    assert all(np.isfinite(each).all() for each in found.values())
    scores = found.get("score_samples", found.get("transform"))[:20]
    tolerance = 1e-3 if X.dtype.itemsize == 4 else 1e-7
    assert_close(scores, expected_scores(model, X[:20].astype(float)), tolerance)
    if "predict_proba" in found:
        np.testing.assert_allclose(found["predict_proba"].sum(axis=-1), 1, atol=1e-5)


@quickly
@given(data=st.data())
def test_the_form_of_a_table_does_not_matter(name, data):
    X, weights = data.draw(cases(name))
    clean = np.array(X, "f4" if X.dtype.itemsize == 4 else "f8", order="C")
    found, expected = (small(name).fit(each, sample_weight=weights) for each in (X, clean))
    assert_close(
        *(tuple(outputs(each, clean, SCORING).values()) for each in (found, expected)), 1e-6
    )
