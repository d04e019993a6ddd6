import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import load_iris, load_wine

from fastem import GaussianMixture, MixtureSelector, plot
from fastem._models.gaussian.constraints import is_nested
from tests.estimators import make
from tests.reference import SHAPES, assert_close, blobs, with_missing

X = blobs(900, 3, 4, separation=9)[0]


def test_iris_gets_mclusts_choice_among_these_shapes():
    iris = load_iris(as_frame=True).data
    selector = MixtureSelector(range(1, 6), SHAPES, random_state=0).fit(iris)
    assert selector.best_params_ == {"n_components": 2, "covariance_type": "full"}
    assert selector.bic(iris) == pytest.approx(574.018, abs=0.01)
    table = pd.DataFrame(selector.results_)
    assert len(table) == 20
    best = table.iloc[selector.best_index_]
    assert (best.bic, best.icl, best.aic) == pytest.approx(
        (selector.bic(iris), selector.icl(iris), selector.aic(iris))
    )
    np.testing.assert_array_equal(selector.predict(iris), selector.best_estimator_.predict(iris))
    assert selector.marginal("petal width (cm)").n_features_in_ == 1
    ax = plot.selection(selector, ax=Figure().add_subplot())
    assert ax.lines[-1].get_xydata().tolist() == [[2, best.bic]]
    assert plot.components(selector, iris, ax=ax) is ax


@pytest.mark.parametrize(
    "rows", [X, with_missing(X, 0.1), X * [1e-8, 1, 1e8] + 1e2], ids=["plain", "gaps", "units"]
)
@pytest.mark.parametrize("criterion", ["bic", "icl", "heldout"])
def test_the_true_size_is_found(criterion, rows):
    selector = MixtureSelector([2, 3, 4, 8], "full", criterion, random_state=0).fit(rows)
    assert selector.best_params_["n_components"] == 4
    model = selector.best_estimator_
    before = model.bic(rows)
    assert before - model.set_params(warm_start=True, tol=1e-10).fit(rows).bic(rows) < 0.1


def test_weights_count_as_rows():
    counts = np.arange(len(X)) % 3
    selector = MixtureSelector(4, ["tied", "diag"], random_state=0)
    expected = selector.fit(np.repeat(X, counts, axis=0)).results_["bic"]
    assert_close(selector.fit(X, sample_weight=counts).results_["bic"], expected, 1e-5)


@pytest.mark.filterwarnings("ignore:The best n_components")
@pytest.mark.parametrize("reg_covar", ["auto", 1e-6])
@pytest.mark.parametrize("extra", [[], [np.ones(306)]], ids=["plain", "a constant column"])
def test_a_few_repeated_rows_never_get_a_spike(extra, reg_covar):
    rows = np.r_[np.random.default_rng(0).normal(size=(300, 2)), np.full((6, 2), 4.0)]
    selector = MixtureSelector(range(1, 4), ["full", "diag"], reg_covar=reg_covar, random_state=0)
    selector.fit(np.column_stack([rows, *extra]))
    assert selector.best_params_["n_components"] == 2
    assert selector.marginal([0]).covariances_.min() > 0.1
    with pytest.raises(ValueError, match="Every candidate collapsed"):
        MixtureSelector(2, "full", reg_covar=0).fit(np.repeat(rows[:3], 5, axis=0))


@pytest.mark.parametrize("sizes", [[1, 2, 3], [4, 5]])
def test_a_best_size_at_the_edge_is_warned_of(sizes):
    with pytest.warns(UserWarning, match="edge"):
        MixtureSelector(sizes, "full", random_state=0).fit(X)


def test_progress(capsys):
    MixtureSelector(4, verbose=True).fit(X)
    assert "14/14" in capsys.readouterr().err
    MixtureSelector(4, verbose=False).fit(X)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_components": [0, 1]}, "positive integers"),
        ({"n_components": range(1, 10**12)}, "10,000"),
        ({"n_components": 1000}, "n_samples=900"),
        ({"covariance_type": "round"}, "covariance_type"),
        ({"criterion": "heldout", "validation_fraction": 0.9999}, "validation_fraction"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        MixtureSelector(**options).fit(X)


def test_icl_adds_the_surprise_of_the_labels():
    model = GaussianMixture(6, random_state=0).fit(X)
    assert_close(
        model.icl(X), model.bic(X) - 2 * np.log(model.predict_proba(X).max(axis=1)).sum(), 1e-12
    )


def test_counts_are_held_out_as_copies():
    values = np.random.default_rng(0).normal(np.tile([0, 5], 2000)).round(1)
    distinct, counts = np.unique(values, return_counts=True)
    selector = MixtureSelector((1, 2), "diag", "heldout", random_state=0)
    with pytest.warns(UserWarning, match="edge"):
        found = selector.fit(distinct[:, None], sample_weight=counts).results_["heldout"]
    assert found[1] == pytest.approx(selector.score(values[:, None]), abs=0.05)


def test_weights_that_add_up_to_one_are_refused():
    with pytest.raises(ValueError, match="number of rows"):
        MixtureSelector().fit(X, sample_weight=np.full(len(X), 1 / len(X)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("load", "family", "mclusts"), [(load_iris, "VEV", 561.7285), (load_wine, "VVE", 6849.39)]
)
def test_all_families_do_as_well_as_mclust(load, family, mclusts, seed):
    rows = load().data
    selector = MixtureSelector(random_state=seed, verbose=False).fit(rows)
    assert selector.best_params_["covariance_type"] == family
    assert selector.bic(rows) < mclusts + 1e-3
    table = pd.DataFrame(selector.results_)
    assert table.converged.all()
    table = table.pivot(index="n_components", columns="covariance_type", values="log_likelihood")
    assert table.shape == (9, 14)
    assert table.diff().min(axis=None) > -0.01
    for inner in table:
        outer = [each for each in table if is_nested(inner, each)]
        assert table[outer].sub(table[inner], axis=0).min(axis=None) > -0.01


@pytest.mark.parametrize("n_parts", [1, 3])
def test_a_large_table_keeps_its_rare_cluster(n_parts):
    rows = np.r_[blobs(60_000, 2, 2, separation=9)[0], blobs(30, 2, 1)[0] + 40]
    selector = MixtureSelector(range(1, 5), ["EEI", "VEV", "VVV"], random_state=0, verbose=False)
    selector.fit(rows if n_parts == 1 else np.split(rows, n_parts))
    assert selector.best_params_["n_components"] == 3
    assert selector.best_estimator_.weights_.min() * len(rows) == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize(
    ("name", "n_types"), [("MAP", 4), ("background", 14), ("variational", 4), ("subspaces", 1)]
)
@pytest.mark.parametrize("criterion", ["bic", "heldout"])
@pytest.mark.filterwarnings("ignore:The best n_components")
def test_any_mixture_is_copied(name, n_types, criterion):
    rows = blobs(400, 3, 2, separation=12)[0]
    selector = MixtureSelector((1, 2), criterion=criterion, estimator=make(name)).fit(rows)
    assert len(selector.results_["bic"]) == 2 * n_types
    best = selector.best_estimator_
    assert best.get_params() == make(name).set_params(**selector.best_params_).get_params()
    assert (best.n_components, best.n_samples_seen_) == (2, 400)
    assert hasattr(selector, "bic") == (name != "variational")
    if criterion == "bic" and name != "variational":
        assert selector.results_["bic"].min() == pytest.approx(best.bic(rows))


def test_what_is_no_mixture_is_refused():
    for name in "k-means", "PPCA", "independent sources":
        with pytest.raises(TypeError, match="mixtures"):
            MixtureSelector(estimator=make(name)).fit(X)
    with pytest.raises(ValueError, match="no covariance_type"):
        MixtureSelector(2, "full", estimator=make("subspaces")).fit(X)
