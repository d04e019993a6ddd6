import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import fastem
from tests.conftest import unconverged
from tests.estimators import TABLE, having, make
from tests.reference import blobs

X = pd.DataFrame(blobs(300, 3, 3, separation=7)[0], columns=["age", "<i>$x$", "two\nlines"])


@pytest.mark.parametrize("name", TABLE)
def test_every_model_has_one_and_it_is_saved(name, tmp_path):
    with pytest.raises(NotFittedError):
        make(name).summary()
    model = make(name).fit(X)
    summary = model.summary()
    assert (summary.facts["rows"], summary.facts["features"]) == (300, 3)
    assert name == "family" or "mean two\\nlines" in str(summary)
    assert "<i>" not in summary._repr_html_()
    if name in having("bic"):
        assert summary.facts["BIC"] == pytest.approx(model.bic(X), abs=0.1)
        assert model.summary(X[:99]).facts["AIC"] == model.aic(X[:99])
    fastem.save(model, tmp_path / "model")
    assert str(fastem.load(tmp_path / "model", family=make("family").family).summary()) == str(
        summary
    )


def test_the_text():
    model = fastem.GaussianMixture.from_parameters([0.25, 0.75], [[1.5], [12345.6]], [1, 1], "VII")
    assert str(model.summary()).splitlines()[-3:] == [
        "                     0       1",
        "weight          0.2500  0.7500",
        "mean feature 0   1.500   12346",
    ]


def test_the_likelihood_leaves_out_what_the_floor_is_charged():
    rows, weights = X.assign(constant=1.0), np.arange(300) % 3
    model = fastem.GaussianMixture(3, random_state=0).fit(rows, sample_weight=weights)
    assert model.summary().facts["BIC"] == pytest.approx(model.bic(rows, weights), abs=0.1)


@unconverged
def test_a_fit_that_has_not_converged_claims_no_likelihood():
    stopped = fastem.GaussianMixture(5, max_iter=1, random_state=0).fit(X)
    for model in stopped, make("full").fit(X).partial_fit(X):
        assert "BIC" not in model.summary().facts
        assert model.summary(X).facts["ICL"] == model.icl(X)


def test_a_large_model_is_cut_short():
    means = np.arange(5000.0).reshape(50, 100)
    model = fastem.GaussianMixture.from_parameters([0.02] * 50, means, [1] * 50, "spherical")
    lines = str(model.summary()).splitlines()
    assert len(lines) < 55
    assert max(map(len, lines)) < 130
    assert lines[-1].startswith("and 61 more")


def test_known_labels_are_named_and_assigned_parameters_have_no_likelihood():
    model = fastem.GaussianMixture(2).fit(X, labels=np.arange(300) % 2)
    assert model.summary().facts["BIC, with labels"] > model.bic(X) + 100
    model.means_[0] += 1
    assert model.summary().facts["log-likelihood"] == "pass X to summary for it"
