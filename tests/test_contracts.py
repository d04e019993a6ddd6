"""One table of contracts, run over every model."""

import copy

import numpy as np
import pytest

from examples import linear_vae, regressions
from fastem import em
from fastem._data.coding import Coding, Column
from fastem._data.in_memory import InMemory
from fastem._engine.nested import numbers_in
from fastem.contracts import check_model
from tests import hand_written, users_model
from tests.estimators import TABLE, having, make
from tests.reference import blobs, mixed, with_missing

pytestmark = pytest.mark.quick

X = blobs(400, 3, 3, separation=4)[0]
MIXED = mixed(500, 5, 3, noise=0.3)[0]


def dataset(rows, weights):
    coding = Coding(tuple(Column(j, "gaussian") for j in range(rows.shape[1])))
    return InMemory.of(rows, weights, has_missing=bool(np.isnan(rows).any())).with_coding(coding)


class Exposed:
    """An estimator's own model and start, as `check_model` takes them.

    Floors and priors stay those of the rows that it is made for, so that all trials share them.
    """

    def __init__(self, estimator, rows):
        self.estimator, data = estimator, dataset(rows, None)
        self.model = estimator._model(data)
        self.e_step, self.penalty = self.model.e_step, self.model.penalty
        self.params = self.initialize(data, np.random.RandomState(0))

    def initialize(self, blocks, rng):
        data = getattr(blocks, "data", blocks)
        return self.estimator._starts(data, rng)[0](self.estimator._model(data), data, rng).params

    def make_data(self, rows, weights):
        return self.model.arrange(dataset(rows, weights), self.params)

    def m_step(self, params, statistics):
        """This also checks that the step is a pure function."""
        before = copy.deepcopy([*numbers_in(statistics), *numbers_in(self.model)])
        first, second = (self.model.m_step(params, statistics) for _ in range(2))
        np.testing.assert_equal([*numbers_in(first)], [*numbers_in(second)])
        np.testing.assert_equal([*numbers_in(statistics), *numbers_in(self.model)], before)
        return first


def check(estimator, rows, **options):
    model = Exposed(estimator, rows)
    check_model(model, rows, make_data=model.make_data, **options)


@pytest.mark.parametrize("name", ["full", "MAP", "variational"])
@pytest.mark.parametrize("fraction", [0, 0.2])
def test_gaussian_mixtures(name, shape, fraction):
    estimator = make(name, covariance_type=shape, reg_covar=0, refine=False)
    check(estimator, with_missing(X, fraction), follows_units=name == "full", tol=1e-12)


@pytest.mark.parametrize("name", ["Student", "Student tied", "Student VEI", "latent classes"])
@pytest.mark.parametrize("fraction", [0, 0.2])
def test_other_families(name, fraction):
    estimator = make(name, reg_covar=0, refine=False)
    check(estimator, with_missing(X, fraction), follows_units=name == "Student", tol=1e-10)


LINEAR = [name for name in TABLE if "noise" in make(name).get_params()]


@pytest.mark.parametrize("noise", ["isotropic", "diagonal"])
@pytest.mark.parametrize("fraction", [0, 0.2])
@pytest.mark.parametrize(
    ("name", "n_sources"), [*((name, 3) for name in LINEAR), ("shared sources", 5)]
)
def test_linear_models(name, n_sources, noise, fraction):
    estimator = make(name, n_sources=n_sources, noise=noise, refine=False)
    check(estimator, with_missing(MIXED, fraction), follows_units=True, tol=1e-10)


@pytest.mark.parametrize("name", sorted(TABLE.keys() - having("NaN")))
def test_the_other_models(name):
    check(make(name, init=X[:3], beta=0.5), X, tol=1e-12)


@pytest.mark.parametrize("name", sorted(TABLE.keys() - {"selector"}))
def test_a_start_and_a_step_leave_the_dataset_as_it_was(name):
    model, rng = Exposed(make(name), X), np.random.RandomState(0)
    data = dataset(X.copy(), np.arange(len(X)) % 3.0)
    before = copy.deepcopy(vars(data))
    params = model.initialize(data, rng)
    model.model.arrange(data, params).reduce(lambda block: model.e_step(params, block))
    np.testing.assert_equal({key: vars(data)[key] for key in before}, before)


def test_models_that_users_write():
    check(make("family", family=regressions.regression), X)
    check(make("family", family=hand_written.bernoulli), X > 0)
    check_model(hand_written.Students(3), X, follows_units=True)
    check_model(linear_vae.LinearVAE(2), X - X.mean(axis=0))


def in_place(self, params, sums):
    params[:] = sums.x / sums.n
    return params


def unweighted(self, params, block):
    return users_model.Means().e_step(params, em.Table(block.X))


def averaged(self, params, block):
    sums = users_model.Means().e_step(params, block)
    return em.Statistics(**vars(sums) | {"objective": sums.objective / block.total_weight})


@pytest.mark.parametrize(
    ("methods", "contract"),
    [
        ({"m_step": lambda self, params, sums: params + 3}, "never falls"),
        ({"m_step": in_place}, "leave their parameters alone"),
        ({"e_step": averaged}, "split blocks"),
        ({"e_step": unweighted}, "integer weights"),
        ({}, "change of units"),  # its variance is fixed at 1
    ],
)
def test_a_broken_model_is_caught(methods, contract):
    with pytest.raises(AssertionError, match=contract):
        check_model(users_model.altered(**methods), users_model.X, follows_units=True)


def test_changes_to_a_plain_object_are_seen():
    class Box:
        value = None

    class Counting(em.Model):
        def initialize(self, data, rng):
            box = Box()
            box.value, box.itself = 0.0, box
            return box

        def e_step(self, params, block):
            return em.Statistics(objective=params.value)

        def m_step(self, params, statistics):
            params.value += 1
            return params

    with pytest.raises(AssertionError, match="leave their parameters alone"):
        check_model(Counting(), X, splits=False)
