"""The passes that read rows where they lie, against dense algebra in float64."""

import numpy as np
import pytest

from fastem._kernels.micro.rows import STORED_TYPES, as_rows, padded
from fastem._kernels.passes.clusters import ClusterMeans, halve_clusters, joining_cost
from fastem._kernels.passes.packing import copy_rows
from fastem._kernels.passes.screening import Nearest, ScreeningPass, nearest_few
from tests.reference import assert_close, blobs, squared_distances


def assert_nearest(X, centres, n, dtype):
    X, centres = X.astype(dtype), centres.astype(dtype)
    squares = squared_distances(X, centres)
    order = squares.argsort(axis=1, kind="stable")[:, :n]
    found = nearest_few(as_rows(X), centres, n, dtype)
    np.testing.assert_array_equal(found.labels, order)
    expected = np.take_along_axis(squares, order, 1)
    np.testing.assert_allclose(found.errors, expected, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("n_features", [1, 3, 16, 23, 24, 33, 130])
@pytest.mark.parametrize(("n_centres", "n"), [(1, 1), (17, 17), (64, 2), (65, 1), (1100, 5)])
def test_the_nearest_few_are_those_of_a_full_sort(n_features, n_centres, n, dtype):
    rng = np.random.default_rng(0)
    X, centres = (rng.normal(size=(size, n_features)) for size in (71, n_centres))
    assert_nearest(X, centres / 2, n, dtype)


HARD = {
    "offset": lambda A: A + 1e4,
    "tiny": lambda A: A * 1e-15,
    "huge": lambda A: A * 1e15,
    "one large feature": lambda A: A * np.r_[1e4, np.ones(A.shape[1] - 1)],
    "two far groups": lambda A: A + 1e4 * (np.arange(len(A)) % 2)[:, None],
    "a far one": lambda A: np.r_[A[:1] + 1e12, A[1:]],
    "ties": lambda A: np.sign(A),
    "all the same": lambda A: 0 * A + 3,
}


@pytest.mark.parametrize("change", HARD.values(), ids=HARD)
def test_no_data_fools_the_screen(change, dtype):
    rng = np.random.default_rng(1)
    X, centres = (change(rng.normal(size=(size, 40))) for size in (600, 90))
    if dtype == np.float64:  # far from all centres, even float64 cannot order them
        X[0] = X[1]
    assert_nearest(X[1:] if change is HARD["a far one"] else X, centres, 3, dtype)


def test_squares_beyond_float32_still_give_the_nearest():
    rng = np.random.default_rng(2)
    for scale in 1e-30, 1e25:
        X, centres = ((scale * rng.normal(size=(size, 40))).astype("f4") for size in (50, 70))
        found = nearest_few(as_rows(X), centres, 1, X.dtype).labels[:, 0]
        np.testing.assert_array_equal(found, squared_distances(X, centres).argmin(axis=1))


def test_few_centres_are_measured_unless_the_screen_says_that_it_is_blunt(dtype):
    rng = np.random.default_rng(3)
    X, centres = (rng.normal(size=(size, 200)).astype(dtype) for size in (600, 300))
    search = ScreeningPass(centres, dtype, as_rows(X), 1)
    assert not search.is_blunt
    assert search(as_rows(X), Nearest.allocate(600, 1, dtype)) < 4 * 600
    X[::2] += 1e5
    centres[::2] += 1e5
    assert ScreeningPass(centres, dtype, as_rows(X), 1).is_blunt


@pytest.mark.parametrize("n_centres", [5, 1100])
def test_rivals_are_never_overstated_as_centres_drift(n_centres, dtype):
    rng = np.random.default_rng(4)
    X, centres = (rng.normal(size=(size, 30)).astype(dtype) for size in (200, n_centres))
    found, before = Nearest.allocate(len(X), 1, dtype, has_rivals=True), None
    for step in 0.3, 0.01, 0, 0.001, 0.1:
        ScreeningPass(centres, dtype, as_rows(X), 1)(as_rows(X), found, before)
        squares = squared_distances(X, centres)
        np.testing.assert_array_equal(found.labels[:, 0], squares.argmin(axis=1))
        assert (found.rivals**2 <= np.sort(squares)[:, 1]).all()
        assert np.median(found.rivals**2 / np.sort(squares)[:, 1]) > 0.9
        assert_close(found.errors[:, 0], squares.min(axis=1), 1e-6)
        steps = step * rng.normal(size=centres.shape) * rng.integers(2, size=(n_centres, 1))
        before, centres = centres, centres + steps.astype(dtype)


@pytest.mark.parametrize("stored", STORED_TYPES, ids=str)
@pytest.mark.parametrize("n_features", [1, 16, 37])
def test_every_stored_number_is_read_exactly(stored, n_features, dtype):
    if stored.itemsize <= 2:
        values = np.arange(256**stored.itemsize).astype(f"u{stored.itemsize}").view(stored)
    else:
        values = np.random.default_rng(5).normal(size=999).astype(stored)
    X = np.resize(values, (-(-len(values) // n_features), n_features))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(copy_rows(as_rows(X), dtype), X.astype(dtype))


def test_directions_are_found_at_any_length(dtype):
    unit = np.random.default_rng(6).normal(size=(5, 21))
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    limits = np.finfo(dtype)
    X = unit * [[1], [7], [limits.max / 2], [1e4 * limits.tiny], [0]]
    found = copy_rows(as_rows(X.astype(dtype), is_unit=True), dtype)
    assert_close(found, unit * [[1], [1], [1], [1], [0]], 10 * limits.eps)


def test_means_follow_the_rows_that_move():
    rng = np.random.default_rng(7)
    X, weights = rng.normal(size=(5000, 19)) + 1e3, rng.integers(0, 3, 5000).astype(float)
    old, new = rng.integers(0, 6, (2, 5000), np.int32)
    sums = ClusterMeans(as_rows(X), weights, old, X[:7])
    moved = np.flatnonzero(old != new)
    sums.move(moved, old[moved], new[moved])
    expected = [np.average(X[new == k], 0, weights[new == k]) for k in range(6)]
    assert_close(sums.means, np.r_[expected, X[6:7]], 1e-14)
    np.testing.assert_array_equal(sums.counts, np.bincount(new, weights, 7))


def inertia(X, is_spherical):
    centre = X.mean(axis=0)
    return ((X - centre / (np.linalg.norm(centre) if is_spherical else 1)) ** 2).sum()


@pytest.mark.parametrize("is_spherical", [False, True])
def test_joining_and_halving_change_the_inertia_as_they_say(is_spherical, dtype, tolerance):
    rng = np.random.default_rng(8)
    X = rng.normal(size=(60, 11)) + 9 * np.eye(11)[np.repeat([0, 1], [45, 15])]
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    first, second = X[:45].mean(axis=0), X[45:].mean(axis=0)
    lengths = np.linalg.norm([first, second], axis=1) if is_spherical else [np.nan] * 2
    change = inertia(X, is_spherical) - sum(inertia(A, is_spherical) for A in (X[:45], X[45:]))
    cost = joining_cost(45, lengths[0], 15, lengths[1], ((first - second) ** 2).sum())
    assert cost == pytest.approx(change, rel=1e-12)
    clusters = np.ones(60), np.zeros(60, np.int32), padded(X.mean(axis=0)[None], dtype)
    gains, are_parted = halve_clusters(as_rows(X), *clusters, rng.random(60), 0.1, is_spherical)
    assert gains[0] == pytest.approx(change, rel=float(tolerance))
    assert len(set(zip(are_parted, np.arange(60) < 45, strict=True))) == 2


def test_rows_go_to_the_few_centres_that_jump_while_the_others_creep(dtype):
    rng = np.random.default_rng(0)
    X = blobs(6000, 40, 50, separation=12)[0].astype(dtype)
    found, before, centres = Nearest.allocate(len(X), 1, dtype, has_rivals=True), None, X[:80]
    for _ in range(8):
        ScreeningPass(centres, dtype, as_rows(X), 1)(as_rows(X), found, before)
        squares = squared_distances(X, centres)
        np.testing.assert_array_equal(found.labels[:, 0], squares.argmin(axis=1))
        assert (found.rivals <= np.sqrt(np.sort(squares, axis=1)[:, 1])).all()
        steps = rng.normal(0, 0.01, centres.shape) * rng.integers(2, size=(80, 1))
        before, centres = centres, (centres + steps).astype(dtype)
        centres[rng.integers(80, size=6)] = X[rng.integers(len(X), size=6)]
