"""One table of contracts, run over every model."""

from dataclasses import replace

import numpy as np
import pytest

from examples import bernoulli_digits, linear_vae, student_mixture
from fastem import BayesianGaussianMixture, GaussianMixture, em
from fastem._data.in_memory import Rows
from fastem._data.missing import IncompleteRows
from fastem._models.families.user import FamilyModel
from fastem._models.gaussian.floor import Regulariser
from fastem._models.gaussian.layout import SHAPES
from fastem._models.kmeans import KMeansModel
from fastem._models.linear.model import LinearModel, Noise
from fastem._models.partition import Partition
from fastem._models.soft_kmeans import SoftKMeansModel
from fastem._starts.filling import OnAnyRows
from fastem._starts.linear import (
    GaussianStart,
    IndependentStart,
    SharedStart,
    SubspacesStart,
)
from fastem._starts.split import Split
from fastem.contracts import check_model
from tests import test_em
from tests.reference import blobs, mixed, with_gaps

X = blobs(400, 3, 3, separation=4)[0]


@pytest.mark.parametrize(
    "estimator",
    [GaussianMixture(3), GaussianMixture(3, prior="auto"), BayesianGaussianMixture(n_components=3)],
    ids=["ML", "MAP", "VB"],
)
@pytest.mark.parametrize("kind", [Rows, IncompleteRows])
def test_gaussian_mixtures(estimator, shape, kind):
    rows = kind(with_gaps(X, 0.2 * kind.has_missing))
    regulariser = Regulariser.for_rows(rows, SHAPES[shape], 0)
    model = estimator.set_params(covariance_type=shape)._plan(rows).build_model(rows, regulariser)
    model = replace(model, start=OnAnyRows(Split(3, "kmeans")))
    check_model(model, rows.X, make_data=kind, follows_units=not hasattr(model, "prior"), tol=1e-12)


@pytest.mark.parametrize("is_diagonal", [False, True])
@pytest.mark.parametrize(
    "start",
    [
        GaussianStart(2),
        SubspacesStart(2, Split(3, "kmeans")),
        SharedStart(2, Split(3, "kmeans")),
        SharedStart(5, Split(2, "kmeans")),
        IndependentStart(3, 2, is_exact=True),
        IndependentStart(3, 2, is_exact=False),
    ],
    ids=repr,
)
@pytest.mark.parametrize("kind", [Rows, IncompleteRows])
def test_linear_models(start, is_diagonal, kind):
    rows = with_gaps(mixed(500, 5, 3, noise=0.3)[0], 0.2 * kind.has_missing)
    model = LinearModel(Noise(is_diagonal, np.nanvar(rows, axis=0)), 1e-15, start)
    check_model(model, rows, make_data=kind, follows_units=True, tol=1e-10)


def test_hard_and_soft_kmeans():
    check_model(
        KMeansModel(X[:4]), X, make_data=lambda *table: Partition(Rows(*table), 4), tol=1e-12
    )
    check_model(SoftKMeansModel(X[:4], 0.5), X, make_data=Rows, tol=1e-12)


def test_the_examples():
    check_model(FamilyModel(bernoulli_digits.bernoulli, Split(3, "kmeans")), X > 0)
    check_model(student_mixture.StudentMixture(3), X, follows_units=True)
    check_model(linear_vae.LinearVAE(2), X - X.mean(axis=0))


def in_place(self, params, sums):
    params[:] = sums.x / sums.n
    return params


def unweighted(self, params, block):
    return test_em.Means().e_step(params, em.Table(block.X))


def averaged(self, params, block):
    sums = test_em.Means().e_step(params, block)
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
        check_model(test_em.altered(**methods), test_em.X, follows_units=True)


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
