"""Mixtures of many components, whose passes mostly keep to each strip's shortlist."""

import dataclasses

import numpy as np
import pytest
from scipy.special import logit, logsumexp, softmax

from fastem import (
    BayesianGaussianMixture,
    FamilyMixture,
    GaussianMixture,
    MixtureOfPPCA,
    SoftKMeans,
)
from fastem._data.in_memory import InMemory
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.layout import LAYOUTS
from fastem._policy import POLICY
from tests import reference
from tests.conftest import peak_bytes, unconverged
from tests.reference import SHAPES, assert_close
from tests.saved.coins import COINS

SIZE = 80
X = reference.blobs(20_000, 5, SIZE, 14)[0]


@pytest.fixture
def made(monkeypatch):
    """The lists' lengths, each time that any are made."""
    found, shortlisted = [], InMemory.shortlisted

    def spy(*arguments):
        rows = shortlisted(*arguments)
        found.append(rows.packed_blocks[0].shortlists.lengths)
        return rows

    monkeypatch.setattr(InMemory, "shortlisted", spy)
    return found


def test_a_listed_pass_is_em_with_q_restricted_to_the_lists(shape):
    start = reference.explicit_start(X, SIZE, shape)
    before, after = (
        GaussianMixture(**start, tol=1e-9 if n else 99, max_iter=n + 2) for n in (0, 3)
    )
    with pytest.warns(Warning, match="converge"):
        before, after = before.fit(X), after.fit(X)
    model = maximum_likelihood(InMemory.of(X), LAYOUTS[shape], 1e-6)
    block = model.shortlisted(InMemory.of(X), before._params()).packed_blocks[0]
    joint = reference.log_joint(X, *reference.parameters(before), shape)
    assert model.e_step(before._params(), block).objective == pytest.approx(
        logsumexp(joint, 1).sum()
    )

    lists, lengths = block.shortlists[:2]
    allowed = np.array(
        [np.isin(range(SIZE), own[:n]) for own, n in zip(lists, lengths, strict=True)]
    )
    allowed = allowed[block.places // block.weights.shape[1]]
    assert softmax(joint, axis=1)[~allowed].max() <= POLICY.least_listed
    assert allowed.mean() < 0.6
    joint = np.where(allowed, reference.log_joint(X, *reference.parameters(after), shape), -np.inf)
    moments = model.e_step(after._params(), block)
    assert moments.objective == pytest.approx(logsumexp(joint, axis=1).sum(), rel=1e-12)
    found = (
        moments.counts / len(X),
        moments.means,
        moments.scatter / moments.layout.support(moments.counts),
    )
    assert_close(found, reference.m_step(X, softmax(joint, axis=1), shape), 1e-11)


@unconverged
@pytest.mark.parametrize("form", ["f8", "f4", "gaps", "weights"])
def test_the_fit_converges_and_reports_exact_figures(shape, form, made):
    rows = X.astype("f4") if form == "f4" else X.copy()
    rows[::9, 0] = np.nan if form == "gaps" else rows[::9, 0]
    weights = np.arange(len(X)) % 7 if form == "weights" else None
    model = GaussianMixture(
        SIZE, covariance_type=shape, reg_covar=1e-6, refine=False, random_state=0
    )
    model.fit(rows, None, weights)
    assert model.converged_
    assert made
    assert np.diff(model.lower_bounds_).min() > -1e-6
    score, rows = model.score(rows.astype(float), None, weights), rows.astype(float)
    n_copies = len(X) if weights is None else weights.sum()
    margin = model._n_parameters() / 100 / n_copies
    assert model.lower_bound_ - 1e-5 <= score < model.lower_bound_ + margin / 100
    model.set_params(warm_start=True, tol=0, max_iter=300).fit(rows, None, weights)
    assert model.score(rows, None, weights) - score < margin


ROWS = np.random.default_rng(0).random((len(X), 40))
FLIPS = (np.random.default_rng(1).beta(0.3, 0.3, (SIZE, 40))[np.arange(len(X)) % SIZE] > ROWS) * 1.0
NATURAL = dataclasses.replace(
    COINS, natural=lambda p: (np.log1p(-p.heads).sum(axis=1), logit(p.heads))
)
OTHERS = {
    **{
        f"vb {each}": (BayesianGaussianMixture(n_components=SIZE, covariance_type=each), X)
        for each in SHAPES[::2]
    },
    "map": (GaussianMixture(SIZE, prior="auto"), X),
    "soft": (SoftKMeans(SIZE), X),
    "subspaces": (MixtureOfPPCA(SIZE, 2), X),
    "family": (FamilyMixture(COINS, SIZE), FLIPS),
    "natural family": (FamilyMixture(NATURAL, SIZE), FLIPS),
}


@pytest.mark.parametrize(("model", "rows"), OTHERS.values(), ids=OTHERS)
def test_every_mixture_is_as_good_with_them(model, rows, made, monkeypatch):
    model.set_params(refine=False, random_state=0)
    score = model.fit(rows).score(rows)
    assert 0 < np.median(made[-1]) < SIZE / 2
    n_made = len(made)
    monkeypatch.setitem(vars(POLICY), "least_shortlisted_components", 999)
    assert score == pytest.approx(model.fit(rows).score(rows), rel=2e-3)
    assert len(made) == n_made


@unconverged
def test_plain_steps_keep_to_no_lists(made):
    GaussianMixture(SIZE, tol=1e-3, refine=False, random_state=0).fit(X)
    GaussianMixture(SIZE, accelerate=False, max_iter=9, refine=False, random_state=0).fit(X)
    assert not made


@unconverged
def test_a_list_that_would_be_too_long_stands_for_every_component(made):
    rows = np.random.default_rng(0).normal(size=(17_000, 1))
    start = reference.explicit_start(rows, 600, "spherical")
    model = GaussianMixture(**start, max_iter=3).fit(rows)
    assert (made[0] == -1).any()
    assert model.lower_bound_ == pytest.approx(model.score(rows), abs=1e-4)


def test_memory_does_not_follow_rows_times_components():
    rows = reference.blobs(200_000, 4, 1000, 200)[0].astype("f4")
    model = GaussianMixture(1000, covariance_type="diag", random_state=0)
    assert peak_bytes(model.fit, rows) < 60e6  # the responsibilities would take 800 MB
