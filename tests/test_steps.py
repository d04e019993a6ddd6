"""The drop-in functions against scipy and two-pass NumPy."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import entropy

from fastem import decompose_bound, responsibilities, steps, weighted_moments
from tests.reference import assert_close, blobs, m_step


def scores(n_rows, n_components):
    return np.random.default_rng(0).normal(size=(n_rows, n_components)) * 20 - 500


class TestResponsibilities:
    @pytest.mark.parametrize("temperature", [1, 0.3, 7])
    @pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-13), ("f4", 1e-5), ("i2", 1e-13)])
    @pytest.mark.parametrize("size", [(1, 1), (70, 5), (30_001, 33), (3, 5000)], ids=str)
    def test_equals_scipy(self, size, dtype, tolerance, temperature):
        joint = scores(*size).astype(dtype)
        resp, evidence = responsibilities(joint, temperature)
        assert resp.dtype == evidence.dtype == ("f4" if dtype == "f4" else "f8")
        gaps = (joint - joint.max(axis=1, keepdims=True)).astype(float) / temperature
        assert_close(resp, softmax(gaps, axis=1), tolerance)
        assert_close(
            evidence, temperature * logsumexp(joint / np.float64(temperature), axis=1), tolerance
        )

    @pytest.mark.parametrize("temperature", [0, 1e-300, 1, 1e30])
    def test_minus_infinity(self, temperature):
        resp, evidence = responsibilities([[-np.inf, 3, 3], [-np.inf] * 3], temperature)
        assert resp.tolist() == [[0, 0.5, 0.5], [0, 0, 0]]
        assert evidence.tolist() == [pytest.approx(3 + temperature * np.log(2)), -np.inf]

    def test_zero_temperature_is_hard_assignment(self):
        joint = scores(100, 4)
        resp, evidence = responsibilities(joint, 0)
        np.testing.assert_array_equal(resp, np.eye(4)[joint.argmax(axis=1)])
        np.testing.assert_array_equal(evidence, joint.max(axis=1))

    @pytest.mark.parametrize("order", "CF")
    @pytest.mark.parametrize("choose", [np.empty_like, lambda a: a, np.transpose, np.flipud])
    def test_out_may_overlap_the_input(self, order, choose):
        joint = np.array(scores(200, 200), order=order)
        expected, out = softmax(joint, axis=1), choose(joint)
        assert responsibilities(joint, out=out)[0] is out
        assert_close(out, expected, 1e-13)

    @pytest.mark.parametrize("part", [np.s_[:200, :5], np.s_[399:199:-1, :5], np.s_[::3, ::-2]])
    @pytest.mark.parametrize("order", "CF")
    def test_out_may_have_any_strides(self, order, part):
        joint, around = scores(200, 5), np.zeros((600, 10), order=order)
        expected = np.zeros_like(around)
        expected[part] = softmax(joint, axis=1)
        responsibilities(joint, out=around[part])
        assert_close(around, expected, 1e-13)

    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            (([[0, np.nan]],), "NaN"),
            (([[0, np.inf]],), "inf"),
            (([0, 1],), "2D"),
            (([[0, 1]], -1), "temperature"),
            (([[0, 1]], 1, np.empty((1, 3))), "out must"),
            (([[0, 1]], 1, np.empty((1, 2), "f4")), "float64"),
            (([[0, 1]], 1, np.broadcast_to(0.0, (1, 2))), "read-only"),
        ],
    )
    def test_bad_input(self, arguments, cause):
        with pytest.raises(ValueError, match=cause):
            responsibilities(*arguments)


class TestWeightedMoments:
    @pytest.mark.parametrize("arrange", [np.array, np.asfortranarray, np.float32])
    @pytest.mark.parametrize("size", [(3, 1, 1), (100, 7, 3), (9001, 16, 9)], ids=str)
    def test_equals_two_passes(self, size, arrange, shape, monkeypatch):
        monkeypatch.setattr(steps, "_PART_SIZE", 1)
        X = arrange(blobs(*size)[0])
        resp = arrange(np.random.default_rng(0).uniform(size=(size[0], size[2])) ** 8)
        counts, *rest = weighted_moments(X, resp, shape)
        assert_close(counts, resp.sum(axis=0, dtype=float), 1e-13)
        assert_close(rest, m_step(X, resp.astype(float), shape)[1:], 1e-12)

    def test_groups_far_apart_and_one_that_the_guess_misses(self, shape):
        X, y = blobs(200_000, 3, 2)
        y[1:4] = 2
        X = np.round(X * 1024) / 1024
        covariances = weighted_moments(X + 2**30 * y[:, None], np.eye(3)[y], shape)[2]
        assert_close(covariances, m_step(X, np.eye(3)[y], shape)[2], 1e-10)

    def test_an_empty_component_is_finite(self):
        counts, means, covariances = weighted_moments([[1], [3]], [[1, 0], [1, 0]], "diag")
        assert (counts.tolist(), means.tolist(), covariances.tolist()) == (
            [2, 0],
            [[2], [2]],
            [[1], [0]],
        )

    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            (([[1], [2]], [[1]]), "1 rows"),
            (([[1]], [[-1]]), "negative"),
            (([[1]], [[np.nan]]), "finite"),
            (([[np.inf]], [[1]]), "infinity"),
            (([[1]], [[1]], "round"), "covariance_type"),
        ],
    )
    def test_bad_input(self, arguments, cause):
        with pytest.raises(ValueError, match=cause):
            weighted_moments(*arguments)


class TestBound:
    def test_is_the_log_likelihood_less_the_divergence(self):
        rng, joint = np.random.default_rng(0), scores(50, 4) / 10
        q, weights = rng.dirichlet(np.ones(4), 50), rng.uniform(size=50)
        bound, log_likelihood, gap = decompose_bound(joint, q, weights)
        assert log_likelihood == pytest.approx(weights @ logsumexp(joint, axis=1), rel=1e-13)
        assert gap == pytest.approx(weights @ entropy(q, softmax(joint, axis=1), axis=1), rel=1e-12)
        assert bound == pytest.approx(log_likelihood - gap, rel=1e-13)

    def test_is_tight_after_an_exact_e_step(self):
        joint = scores(50, 4) * 30
        joint[::3, 1] = -np.inf
        bound, log_likelihood, gap = decompose_bound(joint, responsibilities(joint)[0])
        assert (bound, gap) == (
            pytest.approx(log_likelihood, rel=1e-14),
            pytest.approx(0, abs=1e-10),
        )

    def test_a_q_that_believes_the_impossible_or_is_no_distribution(self):
        assert decompose_bound([[0, -np.inf]], [[0.5, 0.5]]) == (-np.inf, 0, np.inf)
        with pytest.raises(ValueError, match="add up to 1"):
            decompose_bound([[0, 0]], [[0.5, 0.6]])
