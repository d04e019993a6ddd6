"""The fused pass and the scoring pass against dense algebra, at sizes around every block edge."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from fastem._data.in_memory import InMemory
from fastem._kernels.micro.stages import flush_nothing
from fastem._kernels.passes.mixture import _kernel
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.gaussian.moments import take_moments
from tests import reference
from tests.kernels.gaussians import e_step, from_factors
from tests.reference import assert_close

SIZES = [(n, d, k) for n, k in [(5, 2), (700, 3)] for d in (1, 2, 3, 4, 5, 6, 7, 8, 11, 16)]
SIZES += [(64, 3, 1), (257, 33, 5), (3000, 2, 70), (40_000, 9, 6)]


def problem(size, shape, dtype, separation):
    X, labels = reference.blobs(*size, separation)
    X = X.astype(dtype)
    rng = np.random.default_rng(1)
    weights, means, _ = reference.m_step(X, np.eye(size[2])[labels], shape)
    means = (means + 0.1 * rng.normal(size=means.shape)).astype(dtype).astype(float)
    precisions = reference.explicit_start(X, size[2], shape)["precisions_init"]
    factors = LAYOUTS[shape].factor_precisions(precisions)
    covariances = np.linalg.inv(precisions) if shape in ("full", "tied") else 1 / precisions
    joint = reference.log_joint(X, weights, means, covariances, shape)
    return X, labels, from_factors(shape, weights, means, factors), joint


def assert_moments(moments, X, responsibilities, tolerance):
    covariances = moments.scatter / moments.layout.support(moments.counts)
    actual = moments.counts / responsibilities.sum(), moments.means, covariances
    assert_close(actual, reference.m_step(X, responsibilities, moments.layout.name), tolerance)


@pytest.mark.parametrize("separation", [2, 30])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_moments(size, separation, shape, dtype, tolerance):
    X, labels, params, joint = problem(size, shape, dtype, separation)
    weights = np.random.default_rng(2).uniform(0.1, 5, len(X))
    moments = e_step(params, InMemory.of(X, weights).pack(labels))
    assert_moments(moments, X, softmax(joint, axis=1) * weights[:, None], tolerance)
    assert_close(moments.objective, weights @ logsumexp(joint, axis=1), tolerance)


@pytest.mark.parametrize("separation", [2, 30])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_scoring(size, separation, shape, dtype, tolerance):
    X, _, params, joint = problem(size, shape, dtype, separation)
    assert_close(params.infer(X, "evidence", dtype), logsumexp(joint, axis=1), tolerance)
    assert_close(params.infer(X, "responsibilities", dtype), softmax(joint, axis=1), tolerance)
    assert_close(params.infer(X, "scores", dtype), joint, tolerance)
    chosen = joint[np.arange(len(X)), params.infer(X, "labels", dtype)]
    assert_close(chosen, joint.max(axis=1), tolerance)


def test_moments_of_labels_survive_a_guess_that_is_far_off(shape, dtype, tolerance):
    X, labels = reference.blobs(900, 6, 4)
    block = InMemory.of(X.astype(dtype)).with_extra("label", labels).pack()
    moments = take_moments(block, LAYOUTS[shape], block.extras["label"], np.full((4, 6), 1e4))
    assert_moments(moments, X.astype(dtype), np.eye(4)[labels], tolerance)


def test_a_component_with_only_tiny_responsibilities_is_not_skipped(shape, dtype):
    X = np.random.default_rng(0).normal(size=(500, 5)).astype(dtype)
    means = np.array([[0.0] * 5, [3.5 if dtype == np.float32 else 4.2] * 5])
    covariances = reference.in_shape(np.array([np.eye(5)] * 2), [0.5, 0.5], shape)
    params = from_factors(shape, np.full(2, 0.5), means, covariances)
    joint = reference.log_joint(X, [0.5, 0.5], means, covariances, shape)
    counts = e_step(params, InMemory.of(X).pack()).counts
    np.testing.assert_allclose(
        counts, softmax(joint, axis=1).sum(axis=0), rtol=1e3 * np.finfo(dtype).eps
    )


def test_split_blocks_add_up_to_the_whole(shape, dtype, tolerance):
    X, labels, params, joint = problem((1000, 5, 3), shape, dtype, separation=60)
    first, second = (InMemory.of(X[part]).pack() for part in (labels == 0, labels != 0))
    moments = e_step(params, first) + e_step(params, second)
    assert_moments(moments, X, softmax(joint, axis=1), tolerance)
    assert_close(moments.objective, logsumexp(joint, axis=1).sum(), tolerance)


def test_a_row_scores_the_same_whatever_its_neighbours(shape, dtype):
    X, _, params, _ = problem((500, 9, 6), shape, dtype, separation=12)
    alone = [params.infer(row[None], "evidence", dtype)[0] for row in X[::25]]
    np.testing.assert_array_equal(params.infer(X, "evidence", dtype)[::25], alone)


@pytest.mark.parametrize("run", [1, 40, 700, 5000])
def test_the_objective_of_runs_of_equal_weight_whose_masses_would_overflow(run, dtype, tolerance):
    X, _, params, joint = problem((5000, 2, 400), "diag", dtype, separation=0.1)
    weights = 1.0 + np.arange(len(X)) // run % 3
    moments = e_step(params, InMemory.of(X, weights).pack())
    assert_close(moments.objective, weights @ logsumexp(joint, axis=1), tolerance)


def test_passes_that_differ_only_in_their_tile_are_cached_apart():
    first, second = (_kernel(*[flush_nothing] * 4, tile)._cache._name for tile in (8, 16))
    assert first != second
