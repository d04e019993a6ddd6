"""Default fits reach the optimum, by steps that never lower the bound."""

import copy
import dataclasses
import types
from typing import NamedTuple

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp
from sklearn import datasets, mixture
from sklearn.exceptions import ConvergenceWarning

import fastem
from examples.convergence import NOTICES, NaturalPoissons, Poissons
from fastem._data.in_memory import InMemory
from fastem._data.thinning import thinned, without_repeats
from fastem._engine.nested import flattened, unflattened
from fastem._models.linear.model import LinearModel
from fastem._policy import POLICY
from tests.conftest import unconverged
from tests.estimators import TABLE, fitted_state, having, make
from tests.reference import assert_close, blobs, explicit_start, mixed, parameters, with_missing
from tests.users_model import Means

BY_EM = sorted(TABLE.keys() - {"k-means", "selector"})
OVERLAPPING = blobs(3000, 4, 3, separation=2.5)[0]


def tail_group(n_rows, weight, mean):
    rng, n_tail = np.random.default_rng(0), int(n_rows * weight)
    return np.r_[rng.normal(size=n_rows - n_tail), rng.normal(mean, size=n_tail)][:, None]


def history(model):
    """The bound in nats, for all the rows."""
    if hasattr(model, "free_energies_"):
        return -model.beta_ * np.array(model.free_energies_)
    is_total = isinstance(model, fastem.BayesianGaussianMixture)
    return np.array(model.lower_bounds_) * (1 if is_total else model.weight_seen_)


def left_to_gain(model, X):
    """By a thousand plain steps."""
    resume = {"warm_start": True}
    if isinstance(model, fastem.SoftKMeans):
        resume = {"init": model.cluster_centers_, "beta": model.beta_}
    bounds = history(copy.deepcopy(model).set_params(tol=0, max_iter=1000, **resume).fit(X))
    return bounds[-1] - bounds[0]


@pytest.mark.parametrize(("weight", "mean"), [(0.01, 4), (0.1, 2.5)])
@pytest.mark.parametrize("start", [{}, {"means_init": [[-1], [1]]}], ids=["own", "given"])
def test_a_small_group_in_a_tail_is_where_a_general_optimiser_puts_it(weight, mean, start):
    X = tail_group(60_000, weight, mean)

    def loss(x):
        logs = stats.norm.logpdf(X, x[:2], np.exp(x[2:4])) - np.logaddexp(0, [x[4], -x[4]])
        return -logsumexp(logs, axis=1).sum()

    best = optimize.minimize(loss, [0, mean, 0, 0, np.log(weight)], method="L-BFGS-B")
    model = fastem.GaussianMixture(2, random_state=0, **start).fit(X)
    assert model.converged_
    assert model.score(X) * len(X) > -best.fun - 0.6
    assert model.weights_.min() == pytest.approx(weight, rel=0.2)


@pytest.mark.parametrize("n_rows", [10_000, 30_000])
def test_no_seed_stops_on_a_plateau(n_rows):
    X = tail_group(n_rows, 0.05, 3)
    scores = [fastem.GaussianMixture(2, random_state=seed).fit(X).score(X) for seed in range(12)]
    assert np.ptp(scores) * n_rows < 0.5


@pytest.mark.parametrize("kind", [fastem.GaussianMixture, fastem.PPCA])
def test_a_column_that_is_mostly_missing_is_imputed_by_least_squares(kind):
    X = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 20_000)
    is_seen = X[:, 0] < np.quantile(X[:, 0], 0.1)
    expected = np.polyval(np.polyfit(*X[is_seen].T, 1), X[~is_seen, 0])
    X[~is_seen, 1] = np.nan
    assert_close(kind().fit(X).impute(X)[~is_seen, 1], expected, 0.02)  # a standard error is 0.03


@pytest.mark.filterwarnings("ignore:Best performing", "ignore:The centres", "ignore:Mean field")
@pytest.mark.parametrize("accelerate", ["auto", False])
@pytest.mark.parametrize("name", BY_EM)
def test_every_model_converges_and_its_bound_never_falls(name, accelerate):
    X = (
        OVERLAPPING[:1500]
        if "source" not in name and name != "mean field"
        else mixed(1500, 4, 2, 0.5)[0]
    )
    X = with_missing(X, 0.1) if name in having("NaN") and name != "full" else X
    model = make(name, tol="auto", accelerate=accelerate, max_iter=20_000).fit(X)
    assert model.converged_
    assert len(history(model)) == model.n_iter_
    assert np.diff(history(model)).min() > -1e-6
    assert left_to_gain(model, X) < 0.5


@unconverged
@pytest.mark.parametrize("fixed", ["weights", "means", "covariances"])
def test_fixed_parameters_stay_so(fixed, shape):
    options = explicit_start(OVERLAPPING, 3, shape) | {"fixed": fixed}
    start = fastem.GaussianMixture(**options, max_iter=0).fit(OVERLAPPING)
    model = fastem.GaussianMixture(**options).fit(OVERLAPPING)
    assert_close(getattr(model, f"{fixed}_"), getattr(start, f"{fixed}_"), 1e-14)
    assert left_to_gain(model, OVERLAPPING) < 0.5


@unconverged
@pytest.mark.parametrize("n_rows", [3000, 60_000])
def test_the_first_iteration_is_a_plain_step_and_the_last_bound_is_exact(n_rows, shape):
    X = blobs(n_rows, 3, 3)[0]
    options = explicit_start(X, 3, shape) | {"reg_covar": 1e-6}
    seen = []
    model = fastem.GaussianMixture(**options).fit(X, callback=seen.append)
    plain = mixture.GaussianMixture(**options, max_iter=1).fit(X)
    assert_close(parameters(seen[0]), parameters(plain), 1e-10)
    assert [each.n_iter_ for each in seen] == [*range(1, model.n_iter_ + 1)]
    assert all(each.lower_bound_ <= each.score(X) + 1e-9 for each in seen)
    assert model.lower_bound_ == pytest.approx(model.score(X), abs=1e-4)
    resumed = seen[1].set_params(warm_start=True).fit(X)
    assert resumed.score(X) == pytest.approx(model.score(X), abs=1 / n_rows)


def test_acceleration_saves_most_of_the_iterations_whatever_tol_is():
    X, options = tail_group(10_000, 0.1, 2.5), {"means_init": [[-1], [1]], "tol": 1e-9}
    plain, fast = (
        fastem.GaussianMixture(2, accelerate=on, **options).fit(X) for on in ("auto", True)
    )
    assert fast.n_iter_ < plain.n_iter_ / 10
    assert fast.score(X) > plain.score(X) - 1e-8


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("f4", 2**15), ("f8", 2**30)])
def test_precision_and_offset_do_not_end_a_fit_early(dtype, offset):
    X = np.round(tail_group(100_000, 0.1, 2.5) * 64) / 64
    moved = (X + offset).astype(dtype)
    expected, found = (fastem.GaussianMixture(2, random_state=0).fit(each) for each in (X, moved))
    assert found.score(moved) == pytest.approx(expected.score(X), abs=1e-5)


@pytest.mark.parametrize("name", ["full", "diag", "soft k-means", "subspaces"])
def test_samples_do_not_lose_rare_groups(name):
    rng = np.random.default_rng(0)
    truth = np.array([[0.0, 0, 0], [3, 0, 0], [40, 0, 9], [0, 60, 9]])
    labels = np.repeat(range(4), [150_000, 150_000, 25, 25])
    X = truth[labels] + rng.normal(size=(len(labels), 3))
    model = make(name, 4, init_params=labels, init=truth, beta=0.5).fit(X)
    np.testing.assert_array_equal(model.predict(X[-50:]), labels[-50:])
    assert np.count_nonzero(model.predict(X) > 1) == 50


@unconverged
@pytest.mark.parametrize(("offset", "is_narrowed"), [(0, True), (1e5, False)])
def test_steps_in_float32_end_at_an_exact_optimum(offset, is_narrowed, monkeypatch):
    X, dtypes, pack = blobs(20_000, 12, 4, separation=2)[0] + offset, set(), InMemory.pack
    monkeypatch.setattr(InMemory, "pack", lambda *a: dtypes.add(a[0].dtype.name) or pack(*a))
    model = fastem.GaussianMixture(4, means_init=X[:4]).fit(X)
    assert ("float32" in dtypes) == is_narrowed
    assert model.means_.dtype == np.float64
    assert np.diff(model.lower_bounds_).min() >= 0
    assert 0 <= model.score(X) - model.lower_bound_ < 1e-6
    assert left_to_gain(model, X) < 0.5


def test_a_sample_is_unbiased_and_takes_all_the_rarest_rows():
    rng = np.random.default_rng(0)
    X, weights = rng.standard_t(3, size=(200_000, 1)), rng.integers(3, size=200_000).astype(float)
    sample = thinned(InMemory.of(X, weights), 5000, lambda rows: 1 + rows[:, 0] ** 2)
    assert sample.n_rows < 25_000
    assert sample.weights @ sample.X**2 == pytest.approx(weights @ X**2, rel=0.02)
    assert np.isin(X[(np.abs(X[:, 0]) > 10) & (weights > 0)], sample.X).all()


def test_a_source_is_read_only_a_few_times():
    X, readings = blobs(1_000_000, 3, 4, separation=5)[0], []
    for seed in range(7):  # one seed's count may be three more or fewer
        model = fastem.GaussianMixture(4, random_state=seed)
        model.fit(lambda seed=seed: readings.append(seed) or np.split(X, 8))
        assert model.converged_
        expected = copy.deepcopy(model).set_params(warm_start=True).fit(X)
        assert model.score(X) == pytest.approx(expected.score(X), abs=1e-5)
    assert np.mean(np.bincount(readings)) <= 10


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
@pytest.mark.parametrize("order", "CF")
def test_repeated_rows_become_weights(dtype, order):
    rng = np.random.default_rng(0)
    X, weights = rng.integers(9, size=(20_000, 3)).astype(dtype, order=order), rng.random(20_000)
    rows = without_repeats(InMemory.of(X, weights))
    distinct, members = np.unique(X, axis=0, return_inverse=True)
    order = np.lexsort(rows.X.T[::-1])
    np.testing.assert_array_equal(rows.X[order], distinct)
    assert_close(rows.weights[order], np.bincount(members.ravel(), weights), 1e-14)
    unmerged = InMemory.of(X + rng.random(X.shape))
    assert without_repeats(unmerged) is unmerged


def test_a_fit_to_merged_rows_has_the_likelihood_of_all():
    X = with_missing(np.round(blobs(30_000, 2, 3, separation=6)[0] * 2), 0.1)
    model = fastem.GaussianMixture(3, random_state=0).fit(X)
    assert model.lower_bound_ == pytest.approx(model.score(X), abs=1e-5)
    assert model.n_samples_seen_ == len(X)


@unconverged
@pytest.mark.parametrize("max_iter", [1, 2])
@pytest.mark.parametrize("name", ["full", "MAP", "variational"])
def test_a_loop_of_short_warm_starts_ends_at_the_optimum(name, max_iter):
    X = datasets.load_iris().data
    model = make(name, warm_start=True, max_iter=max_iter, refine=False)
    assert any(model.fit(X).converged_ for _ in range(500))
    assert left_to_gain(model, X) < 0.5


def test_no_move_may_undo_the_floor(shape):
    """A point mass has no scatter, so its variance is the floor. Less would be likelier."""
    estimator = fastem.GaussianMixture(covariance_type=shape).fit(np.zeros((9, 2)))
    params, model = estimator._params(), estimator._model(InMemory.of(np.zeros((9, 2))))
    chart = model.chart(params, 9)
    target = chart.flatten(InMemory.of(np.zeros((9, 2))).reduce(lambda b: model.e_step(params, b)))
    thinner = np.r_[target[:3], -0.1 * estimator.covariances_.ravel()]
    assert not chart.is_too_far(target, target, params).any()
    assert chart.is_too_far(thinner, target, params).any()


@unconverged
def test_a_model_too_large_to_remember_many_moves_still_converges(monkeypatch):
    monkeypatch.setitem(vars(POLICY), "remembered_numbers", 1)
    assert left_to_gain(make("full").fit(OVERLAPPING), OVERLAPPING) < 0.5


def test_surplus_components_are_emptied():
    X = np.repeat([[0, 0], [8, 0], [0, 8]], 3000, 0) + np.random.default_rng(0).normal(
        size=(9000, 2)
    )
    model = fastem.BayesianGaussianMixture(n_components=10, random_state=0).fit(X)
    assert np.count_nonzero(model.weights_ > 0.01) == 3


def test_the_selector_compares_converged_fits():
    selector = fastem.MixtureSelector(range(1, 5), "diag", random_state=0)
    assert selector.fit(tail_group(30_000, 0.05, 3)).best_params_["n_components"] == 2


def test_a_warm_start_does_not_trust_a_bound_from_other_rows_or_another_model():
    X = datasets.load_iris().data
    model = fastem.GaussianMixture(3, tol=1e-3, fixed="covariances", refine=False, random_state=0)
    assert model.fit(X).set_params(warm_start=True).fit(X).n_iter_ == 1
    model.set_params(fixed=(), reg_covar=1e-3).lower_bound_ = model.score(X * 1.1)
    assert model.fit(X * 1.1).n_iter_ > 1


@pytest.mark.parametrize("factor", [6, -1])
def test_a_mean_field_step_that_falls_is_shortened_and_is_never_convergence(factor, monkeypatch):
    X, m_step = mixed(500, 4, 2, 0.5)[0], LinearModel.m_step
    model = make("mean field", tol=1e-8, max_iter=2000)
    best = model.fit(X).score(X)

    def distorted(self, params, statistics):
        found = m_step(self, params, statistics)
        return dataclasses.replace(
            found, means=params.means + factor * (found.means - params.means)
        )

    monkeypatch.setattr(LinearModel, "m_step", distorted)
    model.set_params(warm_start=True).mean_ += 0.5
    if factor > 0:
        assert model.fit(X).score(X) == pytest.approx(best, abs=0.01)
    else:
        with pytest.warns(ConvergenceWarning, match="however they are shortened"):
            assert not model.fit(X).converged_
    assert np.diff(model.lower_bounds_).min(initial=0) >= 0


def test_scikit_learn_gets_a_number():
    X = datasets.load_iris().data
    for name in ("full", "variational", "soft k-means", "PPCA"):
        assert fastem.to_sklearn(make(name).fit(X)).fit(X).tol > 0


# Users' own models


@pytest.mark.parametrize(("kind", "most_passes"), [(Poissons, 100), (NaturalPoissons, 30)])
def test_a_users_model_finds_the_published_rates(kind, most_passes):
    model = kind()
    result = fastem.em.fit(model, NOTICES, tol=1e-11, accelerate=True)
    assert result.params[1] == pytest.approx([1.256, 2.663], abs=0.01)
    assert model.n_passes < most_passes
    assert np.diff(result.bounds).min() > -1e-14
    default = fastem.em.fit(kind(), NOTICES)
    assert default.converged
    assert (result.bound - default.bound) * len(NOTICES) < 0.1


def poisson_log_density(x, k, rates):
    return x[0] * np.log(rates[k, 0]) - rates[k, 0]


def poisson_statistics(x, out):
    out[0] = x[0]


@pytest.mark.parametrize("natural", [None, lambda rates: (-rates[:, 0], np.log(rates))])
def test_a_family_finds_them_too(natural):
    steps = poisson_log_density, poisson_statistics, 1, lambda counts, means, old: means + 1e-12
    model = fastem.FamilyMixture(fastem.Family(*steps, natural=natural), 2, random_state=0)
    assert np.sort(model.fit(NOTICES[:, None]).params_[:, 0]) == pytest.approx(
        [1.256, 2.663], abs=0.1
    )


def test_a_leap_that_a_model_refuses_leaves_no_trace():
    class Strict(Means):
        known = set()

        def e_step(self, params, block):
            assert params.tobytes() in self.known or not self.known
            return super().e_step(params, block)

        def m_step(self, params, sums):
            self.known.add((found := super().m_step(params, sums)).tobytes())
            return found

    X, options = np.random.default_rng(0).normal(size=300), {"tol": 0, "max_iter": 30}
    found = fastem.em.fit(Strict(), X, accelerate=True, random_state=0, **options)
    assert found.bounds == fastem.em.fit(Means(), X, random_state=0, **options).bounds


class Couple(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (
            lambda pair: types.MappingProxyType(dict(enumerate(pair))),
            lambda found: [*found.values()],
        ),
        (lambda pair: Couple(*pair), tuple),
        (np.ma.array, lambda found: found.filled(0)),
    ],
)
def test_parameters_of_an_odd_type_still_converge(wrap, unwrap):
    class Wrapped(Poissons):
        def e_step(self, params, block):
            return super().e_step(unwrap(params), block)

        def m_step(self, params, sums):
            return wrap(super().m_step(params, sums))

    result = fastem.em.fit(Wrapped(), NOTICES, start=wrap(Poissons().initialize(None, None)))
    assert unwrap(result.params)[1] == pytest.approx([1.256, 2.663], abs=0.1)


def test_parameters_of_any_type_can_be_extrapolated():
    class Pair(NamedTuple):
        rate: float
        count: int

    @dataclasses.dataclass(frozen=True)
    class Record:
        table: dict
        name: str

    box = type("Box", (), {})()
    box.record, box.means = Record({"pair": [Pair(0.5, 3)]}, "a"), np.ones((2, 2), np.float32)
    found = unflattened(box, 2 * flattened(box))
    assert found.record == Record({"pair": [Pair(1.0, 3)]}, "a")
    np.testing.assert_array_equal(found.means, 2 * box.means, strict=True)
    assert box.record.table["pair"][0].rate == 0.5


@pytest.mark.parametrize("name", ["full", "subspaces"])
def test_a_given_start_needs_no_seed_to_be_repeatable(name):
    X, labels = blobs(40_000, 3, 3)
    first, second = (make(name, init_params=labels, random_state=None).fit(X) for _ in range(2))
    np.testing.assert_equal(fitted_state(first), fitted_state(second))
