import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.utils import get_tags

import fastem
from tests.conftest import unconverged
from tests.estimators import fitted_state, having, make
from tests.reference import (
    assert_close,
    blobs,
    explicit_start,
    m_step,
    parameters,
    with_missing,
)

X = blobs(12_000, 5, 4, separation=6)[0]
# On X, which has no independent sources, batch EM itself needs hundreds of iterations to find some.
UNMIXABLE = fastem.IndependentFactorAnalysis.from_parameters(
    X[:5, :2], 0.3, [[0.3, 0.7], [0.5, 0.5]], [[-2, 1], [0, 0]], [[0.2, 0.3], [0.1, 2]]
).sample(len(X), random_state=0)[0]


@pytest.fixture(params=having("partial_fit"))
def model(request):
    return make(request.param, 4, beta=0.5)


def feed(model, rows, n_batches, n_passes=1):
    for _ in range(n_passes):
        for batch in np.array_split(rows, n_batches):
            model.partial_fit(batch)
    return model


def mean_score(model, rows):
    return model.score(rows) / (len(rows) if hasattr(model, "cluster_centers_") else 1)


@unconverged
@pytest.mark.parametrize("fraction", [0, 0.15])
def test_three_passes_come_near_the_batch_fit(model, fraction):
    rows = UNMIXABLE if isinstance(model, fastem.IndependentFactorAnalysis) else X
    rows = rows if not get_tags(model).input_tags.allow_nan else with_missing(rows, fraction)
    expected = mean_score(clone(model).set_params(tol=1e-5).fit(rows), rows)
    assert mean_score(feed(model, rows, 24, 3), rows) > expected - 0.02
    assert model.n_samples_seen_ == 3 * len(X)


@unconverged
def test_whole_steps_on_all_rows_are_plain_em(model):
    model.set_params(tol=1e-2).fit(X[:500])
    if isinstance(model, fastem.PPCA):  # its M-step is a whole fit
        twin = clone(model)
    elif hasattr(model, "warm_start"):
        twin = copy.deepcopy(model).set_params(warm_start=True, max_iter=2, tol=0)
    else:
        twin = clone(model).set_params(init=model.cluster_centers_, max_iter=2, tol=0)
    rows = X[:500]
    for _ in range(2):
        model.partial_fit(rows, step_size=1, total_weight=500)
    assert mean_score(model, X) == pytest.approx(mean_score(twin.fit(rows), X), rel=1e-6)


@unconverged
def test_a_given_step_size_is_the_batchs_share_of_the_statistics(shape):
    model = fastem.GaussianMixture(**explicit_start(X, 4, shape), reg_covar=0)
    first, second = X[:3000], X[3000:3100]
    old = clone(model).set_params(max_iter=0).fit(first).predict_proba(first) / 3000
    new = model.partial_fit(first, step_size=1).predict_proba(second) / 100
    expected = m_step(X[:3100], np.r_[0.7 * old, 0.3 * new], shape)
    assert_close(parameters(model.partial_fit(second, step_size=0.3)), expected, 1e-10)


@pytest.mark.parametrize(("name", "most"), [("diag", 2), ("k-means", 2.5)])
def test_default_steps_forget_the_start_and_average_the_noise_however_rows_are_cut(name, most):
    """The true mean is 0. The mean of all the rows would miss it by one standard error."""
    rows = np.random.default_rng(0).normal(size=(30_000, 200))
    errors = []
    for n_batches in (60, 600):
        model = feed(make(name, 1).partial_fit(rows[:100] + 50), rows, n_batches)
        found = model.means_ if name == "diag" else model.cluster_centers_
        errors.append(np.sqrt(np.mean(found**2) * len(rows)))
    assert errors[0] == pytest.approx(errors[1], rel=0.1)
    assert max(errors) < most


def test_a_familys_statistics_are_kept_and_not_guessed():
    """After a fit, a step gives the weighted mean of the fit's statistics and the batch's."""
    model = make("family", 1).fit(X[:1000])
    model.partial_fit(X[1000:1100], step_size=0.25)
    expected = 0.75 * (X[:1000] > 0).mean(axis=0) + 0.25 * (X[1000:1100] > 0).mean(axis=0)
    assert_close(model.params_.heads[0], expected, 1e-12)
    model.params_ = model.params_._replace(heads=np.full((1, 5), 0.5))
    with pytest.raises(ValueError, match="no running statistics"):
        model.partial_fit(X[:10])
    blank = make("family", 1)
    blank.weights_, blank.params_ = model.weights_, model.params_
    with pytest.raises(ValueError, match="no running statistics"):
        blank.partial_fit(X[:10])


@pytest.mark.parametrize("kind", [fastem.GaussianMixture, fastem.KMeans])
def test_a_subclass_may_give_its_own_state(kind):
    own = type("Own", (kind,), {"__getstate__": lambda self: dict(vars(self))})
    model = own(3, random_state=0).partial_fit(X[:500])
    np.testing.assert_equal(fitted_state(copy.deepcopy(model)), fitted_state(model))


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_a_rare_component_survives_small_batches_on_any_scale_of_weights(unit):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.r_[rng.normal(size=(9950, 2)), rng.normal(9, 0.3, (50, 2))])
    model = fastem.GaussianMixture(2, means_init=[[0, 0], [9, 9]])
    for batch in [rows[:2000], *np.split(rows[2000:], 400)]:
        model.partial_fit(batch, sample_weight=np.full(len(batch), unit))
    assert model.weights_[1] == pytest.approx(0.005, rel=0.4)
    assert np.diagonal(model.covariances_[1]) == pytest.approx([0.09, 0.09], rel=0.6)


def test_a_prior_is_weighed_against_the_stated_total():
    model = fastem.BayesianGaussianMixture(n_components=4, random_state=0)
    feed(model, X, 6, 2)
    assert model.mean_precision_.sum() == pytest.approx(4 + 2 * len(X))
    model.partial_fit(X[:100], total_weight=len(X))
    assert model.mean_precision_.sum() == pytest.approx(4 + len(X))


@unconverged
@pytest.mark.filterwarnings("ignore:A covariance was singular")
def test_single_rows_in_small_units_with_a_constant_column(model):
    rows = np.c_[X[:700] * 1e-7, np.full(700, 0.1)]
    before = mean_score(model.partial_fit(rows[:500]), rows)
    after = mean_score(feed(model, rows[500:], 200), rows)
    best = mean_score(clone(model).fit(rows), rows)
    assert before - 0.02 * abs(before) < after < best + 0.02 * abs(best)


@unconverged
def test_a_fit_starts_afresh_and_a_bad_batch_changes_nothing(model):
    frame = pd.DataFrame(X[:400].astype(np.float32), columns=list("abcde"))
    fresh = fitted_state(clone(model).fit(frame))
    before = fitted_state(model.partial_fit(frame).partial_fit(frame[:50]))
    for batch, options, cause in (
        (frame[list("edcba")], {}, "same order"),
        (frame * np.inf, {}, "infinity"),
        (frame, {"step_size": 1.5}, "step_size"),
    ):
        with pytest.raises(ValueError, match=cause):
            model.partial_fit(batch, **options)
    np.testing.assert_equal(fitted_state(model), before)
    np.testing.assert_equal(fitted_state(model.fit(frame)), fresh)


def test_a_model_made_by_hand_can_go_on():
    model = fastem.GaussianMixture.from_parameters([0.5, 0.5], [[-1.0], [1]], [1, 1], "spherical")
    rows = np.random.default_rng(0).normal(np.tile([-3, 3], 4000))[:, None]
    assert_close(feed(model, rows, 80).means_, [[-3], [3]], 0.03)


CORNERS = np.random.default_rng(0).normal(8 * np.eye(3)[np.arange(3000) % 3])


def by_hand(unit=1, offset=0):
    means, variances = 8 * unit * np.eye(3) + offset, np.full((3, 3), unit**2)
    return fastem.GaussianMixture.from_parameters(np.full(3, 1 / 3), means, variances, "diag")


@pytest.mark.parametrize("seed", range(3))
def test_no_component_dies_of_a_small_first_batch(seed):
    rows = np.random.default_rng(seed).permutation(CORNERS)
    model = feed(fastem.GaussianMixture(3, random_state=0), rows, 300, 3)
    assert model.score(rows) > by_hand().score(rows) - 0.02


def test_a_tiny_step_after_a_fit_changes_nothing(shape):
    model = fastem.GaussianMixture(3, covariance_type=shape, reg_covar=1.0).fit(CORNERS)
    before = parameters(model)
    assert_close(parameters(model.partial_fit(CORNERS[:5], step_size=1e-9)), before, 1e-6)


def test_a_model_made_by_hand_tells_the_scale_that_a_batch_cannot():
    tiny = by_hand(unit=1e-5).partial_fit(1e-5 * CORNERS[:1])
    assert_close(tiny.covariances_, np.full((3, 3), 1e-10), 0.05)
    holed = by_hand(offset=1000).partial_fit((CORNERS[:50] + 1000) * [1, np.nan, 1])
    assert_close(holed.feature_variances_, CORNERS.var(axis=0), 0.1)


def test_attributes_assigned_between_steps_are_followed():
    model = by_hand().partial_fit(CORNERS[:600])
    model.means_ = model.means_[::-1] + 100
    assert_close(model.partial_fit(CORNERS[:600] + 100).means_, 8 * np.eye(3)[::-1] + 100, 0.003)


def test_float32_centres_follow_steps_below_their_rounding():
    rows = np.full((4, 1), 300, np.float32)
    model = fastem.KMeans(1).fit(rows)
    for _ in range(300):
        model.partial_fit(rows + 0.125, step_size=1e-4)
    assert model.cluster_centers_[0, 0] - 300 == pytest.approx(0.125 * (1 - 0.9999**300), abs=3e-5)


@pytest.mark.parametrize("name", ["full", "variational", "k-means", "soft k-means", "subspaces"])
@pytest.mark.parametrize("size", [5, 100])
@pytest.mark.parametrize("idle", ["one row", "two rows", "jitter"])
def test_an_idle_beginning_does_not_spoil_a_stream(idle, size, name):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=3000)
    rows = 8.0 * np.c_[y % 2, y // 2] + rng.normal(size=(3000, 2))
    beginning = {
        "one row": np.zeros((100, 2)),
        "two rows": np.eye(2).repeat(50, axis=0),
        "jitter": 1e-4 * rng.normal(size=(100, 2)),
    }[idle]
    model = make(name, 4).partial_fit(beginning).partial_fit(beginning)
    for batch in np.split(rows, len(rows) // size):
        model.partial_fit(batch)
    assert adjusted_rand_score(y, model.predict(rows)) > 0.9
    assert model.n_samples_seen_ == 3200
    assert not len(model.running_statistics_["opening"]["rows"])


def test_a_new_start_remembers_how_often_each_row_came():
    rng = np.random.default_rng(0)
    ratings = rng.normal(rng.choice([2, 6], (10_000, 1)), 0.6).round().clip(1, 7)
    model = fastem.GaussianMixture(2, random_state=0)
    for batch in [*np.split(ratings, 100), [[0.0]]]:
        model.partial_fit(batch)
    assert np.sort(model.means_.ravel()) == pytest.approx([2, 6], abs=0.05)
    assert model.covariances_.ravel() == pytest.approx(ratings[ratings < 4].var(), rel=0.2)
    means = fastem.KMeans(2, random_state=0).partial_fit([[0], [1], [8], [9]], None, [1e4] * 4)
    means.partial_fit([[3], [4], [5], [30]])
    assert np.sort(means.cluster_centers_.ravel()) == pytest.approx([0.5, 8.5], abs=0.01)


@pytest.mark.parametrize("name", ["full", "variational", "k-means", "soft k-means", "subspaces"])
@pytest.mark.parametrize("odd", ["far row", "wrong units"])
def test_one_odd_batch_does_not_start_a_long_stream_again(odd, name):
    rows, y = blobs(3000, 3, 3, separation=12)
    model = make(name, 3)
    for batch in np.split(rows, 30):
        model.partial_fit(batch)
    before = model.predict(rows)
    model.partial_fit(np.r_[rows[:3], np.full((1, 3), 150)] if odd == "far row" else 15 * rows[:20])
    assert adjusted_rand_score(y, before) > 0.95
    assert np.mean(model.predict(rows) == before) > 0.95


@pytest.mark.parametrize("noise", ["isotropic", "diagonal"])
@pytest.mark.parametrize("size", [2, 150])
def test_ppca_does_not_depend_on_the_order_of_its_batches(size, noise):
    rows, y = blobs(300, 6, 4, separation=12)
    rows = rows[np.argsort(y)]
    model, whole = fastem.PPCA(3, noise), fastem.PPCA(3, noise).fit(rows)
    for batch in np.split(rows, len(rows) // size)[: None if noise == "isotropic" else 10]:
        model.partial_fit(batch)
    if model.n_samples_seen_ < len(rows):
        model.partial_fit(rows[model.n_samples_seen_ :])
    assert_close(model.score_samples(rows), whole.score_samples(rows), 1e-6)


def test_batches_of_fewer_rows_than_sources_reach_every_source():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2000, 8)) @ rng.normal(size=(8, 12)) + 0.3 * rng.normal(size=(2000, 12))
    rows[::3, 0] = np.nan
    model = fastem.PPCA(8)
    for batch in np.split(rows, 400):
        model.partial_fit(batch)
    assert model.score(rows) > fastem.PPCA(8).fit(rows).score(rows) - 0.3


@pytest.mark.parametrize("name", ["MAP", "variational"])
def test_a_prior_counts_once_after_a_fit(name):
    rows = blobs(40, 3, 2, separation=9)[0]
    model = make(name, 2).fit(rows)
    before = model.covariances_
    assert_close(
        model.partial_fit(rows, step_size=1e-9, total_weight=40).covariances_, before, 2e-2
    )
