"""The stages of Student-t's and of independent columns, against dense algebra."""

import numpy as np
import pytest
from scipy import special, stats

from fastem._data.coding import Coding, Column
from fastem._data.in_memory import InMemory
from fastem._models.families.latent_classes import LatentClass, LatentClasses
from fastem._models.families.student import Student
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.layout import LAYOUTS
from tests.reference import assert_close, blobs, with_missing

WEIGHTS = 1.0 + np.arange(203) % 3


def e_step(family, components, rows, size):
    logs, cutoffs = np.full(size, -np.log(size)), np.full(size, -60, rows.dtype)
    return rows.reduce(lambda block: family.e_step(components, logs, cutoffs, block))


@pytest.mark.parametrize(("dtype", "gaps"), [("f8", 0), ("f4", 0), ("f8", 0.2)])
def test_students(dtype, gaps):
    X = with_missing(blobs(203, 5, 3)[0], gaps).astype(dtype)
    rows, df = InMemory.of(X, WEIGHTS, has_missing=gaps > 0), np.array([1.0, 4, 20])
    family = Student.of(maximum_likelihood(rows, LAYOUTS["diag"]).family, rows, "estimate")
    means = np.nan_to_num(X[:3]).astype(float)
    components = family.around(Gaussians.of(LAYOUTS["diag"], means, np.ones((3, 5))), df)
    found, sizes = e_step(family, components, rows, 3), (~np.isnan(X)).sum(axis=1, keepdims=True)
    distances = np.nansum((X[:, None] - means) ** 2, axis=2)

    def logs(inverse):
        half = 0.5 / inverse
        constants = special.gammaln(half + sizes / 2) - special.gammaln(half)
        constants -= sizes / 2 * np.log(np.pi / inverse)
        return constants - (half + sizes / 2) * np.log1p(distances * inverse)

    below, joint, above = (logs(1 / df + step) for step in (-1e-4, 0, 1e-4))
    shares, tolerance = (
        special.softmax(joint, 1) * WEIGHTS[:, None],
        1e-4 if dtype == "f4" else 1e-11,
    )
    assert found.objective == pytest.approx(WEIGHTS @ special.logsumexp(joint, 1, 1 / 3), tolerance)
    assert_close(found.counts, shares.sum(axis=0), tolerance)
    assert_close(found.moments.counts, (shares * (df + sizes) / (df + distances)).sum(0), tolerance)
    a, b = found.sums.T
    assert_close(b - a / df, (shares * (above - below)).sum(axis=0) / 2e-4, 1e-3)
    assert_close(a, (shares * (2 * joint - above - below)).sum(axis=0) / 1e-8, 1e-3)


@pytest.mark.parametrize("size", [1, 3, 11])
def test_columns(size):
    rng = np.random.default_rng(0)
    X = with_missing(np.c_[rng.integers(5, size=(203, 2)), rng.normal(size=203)], 0.2)
    columns = Column(0, "categorical", (*range(5),)), Column(1, "poisson"), Column(2, "gaussian")
    rows = InMemory.of(X, WEIGHTS, has_missing=True).with_coding(Coding(columns)).unparted()
    chances, rates, pairs = (
        rng.dirichlet(np.ones(5), size),
        *(1 + rng.random((size, n)) for n in (1, 2)),
    )
    components = LatentClasses.of(rows.coding, size, [chances, rates, pairs])
    found, one_hot = (
        e_step(LatentClass.for_data(rows), components, rows, size),
        X[:, :1] == range(5),
    )

    joint = one_hot @ np.log(chances).T + np.nan_to_num(X[:, 1:2] * np.log(rates.T) - rates.T)
    joint += np.nan_to_num(stats.norm.logpdf(X[:, 2:], pairs[:, 0], pairs[:, 1] ** 0.5))
    shares, seen, values = special.softmax(joint, 1).T * WEIGHTS, ~np.isnan(X), np.nan_to_num(X)
    assert found.objective == pytest.approx(WEIGHTS @ special.logsumexp(joint, 1, 1 / size), 1e-12)
    assert_close(found.sums, shares @ np.c_[one_hot, seen[:, 1], values[:, 1]], 1e-12)
    assert_close(found.moments.means[:, 0], shares @ values[:, 2] / (shares @ seen[:, 2]), 1e-12)
