import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.path import Path
from scipy import stats
from sklearn import mixture

import fastem
from fastem import plot
from tests.estimators import having, make
from tests.reference import blobs

X = blobs(600, 4, 3, separation=6)[0]

DRAWN = sorted({*having("marginal"), "k-means", "soft k-means"} - {"mean field", "selector"})
MODELS = [
    *(make(name, tol=1e-3) for name in DRAWN),
    mixture.GaussianMixture(3),
]


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_every_model_is_drawn(model, ax):
    model.set_params(random_state=0).fit(X)
    assert plot.components(model, X, features=(3, 1), ax=ax) is ax
    assert plot.density(model, X, features=(3, 1), masses=[0.9], ax=ax) is ax
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), X[:, [3, 1]])
    outlines = ax.collections[-1].get_paths()[0].to_polygons()
    inside = sum(Path(outline).contains_points(X[:, [3, 1]]) for outline in outlines) % 2
    assert 0.75 < inside.mean() < 0.99
    curve = plot.density(model, X, features=2, ax=Figure().add_subplot()).lines[0]
    assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == pytest.approx(1, abs=1e-3)


def test_contours_and_ellipses_lie_where_they_should(ax):
    covariance = np.array([[4, 1, 0], [1, 1, 0.5], [0, 0.5, 9]])
    model = fastem.GaussianMixture.from_parameters([1], [[1, 2, 3]], [covariance])
    plot.components(model, ax=plot.density(model, masses=[0.5], ax=ax))
    for points, expected in (
        (ax.lines[0].get_xydata(), 4),
        (ax.collections[0].get_paths()[0].vertices, stats.chi2(2).median()),
    ):
        errors = points - [1, 2]
        np.testing.assert_allclose(
            (errors @ np.linalg.inv(covariance[:2, :2]) * errors).sum(axis=1), expected, rtol=0.02
        )


def test_a_marginal_with_no_closed_form_comes_from_samples(ax):
    model = fastem.IndependentFactorAnalysis(3, tol=1e-3, random_state=0).fit(X)
    exact = plot.density(model, features=1, ax=ax).lines[0].get_data()
    sampled = (
        plot.density(model.set_params(inference="mean_field"), features=1, ax=ax)
        .lines[1]
        .get_data()
    )
    np.testing.assert_allclose(np.interp(exact[0], *sampled), exact[1], atol=0.01)
    with pytest.raises(ValueError, match="Gaussian components"):
        plot.components(model, ax=ax)


def test_a_familys_contours_are_those_of_its_density(ax):
    def log_density(x, k, means):
        return -((x[0] - means[k, 0]) ** 2 + (x[1] - means[k, 1]) ** 2) / 2

    def statistics(x, out):
        out[0], out[1] = x[0], x[1]

    family = fastem.Family(log_density, statistics, 2, lambda counts, means, old: means)
    model = fastem.FamilyMixture(family).fit(X[:, :2])
    paths = plot.density(model, X[:, :2], ax=ax).collections[-1].get_paths()
    radii = [np.hypot(*(path.vertices - X[:, :2].mean(axis=0)).T) for path in paths]
    circles = [each for each in radii if len(each)]
    assert len(circles) > 2
    assert all(np.ptp(each) < 0.02 for each in circles)


def test_a_million_rows_are_thinned_and_names_stay_text(ax):
    frame = pd.DataFrame(np.tile(X, (1667, 1)), columns=["a", r"$\oops$ or $5", "c", r"$\b$"])
    model = fastem.GaussianMixture(3, random_state=0).fit(frame[:600])
    plot.components(model, frame, features=[r"$\b$", 1], ax=ax)
    assert len(ax.collections[0].get_offsets()) == 20_000
    assert ax.get_xlabel() == r"$\b$"
    ax.figure.draw_without_rendering()
    with pytest.raises(ValueError, match="no feature 'z'"):
        plot.density(model, features=["a", "z"], ax=ax)


def test_bound_and_sources(ax):
    model = fastem.IndependentFactorAnalysis(2, tol=1e-3, random_state=0).fit(X)
    assert list(plot.bound(model, ax=ax).lines[0].get_ydata()) == model.lower_bounds_
    for fitted in (model, fastem.MixtureSourcePPCA(2, tol=1e-3).fit(X), fastem.PPCA(2).fit(X)):
        lines = plot.sources(fitted, ax=Figure().add_subplot()).lines
        assert len(lines) == 2
        for values, heights in (line.get_data() for line in lines):
            moments = [np.trapezoid(values**power * heights, values) for power in range(3)]
            assert moments == pytest.approx([1, 0, 1], abs=0.01)


def test_a_narrow_component_is_not_stepped_over(ax):
    model = fastem.GaussianMixture.from_parameters([0.5, 0.5], [[0], [3000]], [1, 1], "spherical")
    heights = plot.density(model, ax=ax).lines[0].get_ydata()
    assert heights.max() == pytest.approx(0.5 * stats.norm.pdf(0), rel=1e-3)


def test_circles_ignore_the_scale_of_the_weights_and_take_short_names_for_styles(ax):
    for weight in (1, 100):
        model = fastem.KMeans(1).fit(X, sample_weight=np.full(len(X), weight))
        plot.components(model, ax=ax, c="k")
    np.testing.assert_allclose(*(line.get_xydata() for line in ax.lines))


@pytest.mark.parametrize(("name", "size"), [("full", 2), ("variational", 5)])
def test_every_component_that_owns_rows_has_an_ellipse(name, size):
    rows = np.random.default_rng(0).normal(size=(20_012, 2))
    rows[:12] += 30
    ax = plot.components(make(name, size).fit(rows), ax=Figure().add_subplot())
    assert len(ax.lines) == 2


def legend_of(owner):
    legend = owner.legends[0] if isinstance(owner, Figure) else owner.get_legend()
    return [text.get_text() for text in legend.get_texts()]


@pytest.mark.parametrize("size", [3, 12, 30])
def test_components_have_a_legend_and_colours_of_their_own(size, ax):
    plot.components(make("spherical", size).fit(X), X, ax=ax)
    assert legend_of(ax) == [*map(str, range(size))]
    assert len({tuple(line.get_color()) for line in ax.lines}) == size


@pytest.mark.parametrize("name", ["VVE", "background", "subspaces", "k-means"])
def test_curves_add_up_over_a_histogram(name, ax):
    model = make(name).fit(X)
    *curves, whole = (
        line.get_ydata() for line in plot.components(model, X, features=1, ax=ax).lines
    )
    assert len(curves) == 3
    assert np.ptp(whole - np.sum(curves, axis=0)) < 1e-12  # but for a constant background
    assert sum(bar.get_height() * bar.get_width() for bar in ax.patches) == pytest.approx(1)


def test_pairs():
    frame = pd.DataFrame(np.r_[X, [[40, 40, -40, 40]]], columns=["a", r"$\oops$", "c", "d"])
    model, figure = make("background").fit(frame), Figure()
    axes = plot.pairs(model, frame, features=["d", "a", 1], figure=figure)
    figure.draw_without_rendering()
    assert [ax.get_xlabel() for ax in axes[-1]] == ["d", "a", r"$\oops$"]
    is_own = model.predict(frame) >= 0
    np.testing.assert_array_equal(
        axes[1, 0].collections[0].get_offsets(), frame[["d", "a"]][is_own]
    )
    assert legend_of(figure) == ["0", "1", "2", "background"]


def test_doubtful_rows_are_larger_or_higher(ax):
    model = make("full").fit(X)
    doubts = 1 - model.predict_proba(X).max(axis=1)
    points = plot.uncertainty(model, X, ax=ax).collections[0]
    np.testing.assert_array_equal(
        points.get_offsets()[points.get_sizes().argmax()], X[doubts.argmax(), :2]
    )
    points = plot.uncertainty(model, X, features=2, ax=ax, color="k").collections[1]
    np.testing.assert_allclose(points.get_offsets()[:, 1], np.sort(doubts))
    with pytest.raises(ValueError, match="responsibilities"):
        plot.uncertainty(make("k-means").fit(X), X, ax=ax)


def test_fourteen_curves_can_be_told_apart(ax):
    rows = X * [1, 10, 100, 1000]
    selector = fastem.MixtureSelector(range(1, 6), random_state=0, verbose=False).fit(rows)
    curves = plot.selection(selector, ax=ax).lines[:-1]
    assert len({(line.get_color(), line.get_linestyle()) for line in curves}) == 14
    assert legend_of(ax)[:3] == ["EII (off scale)", "VII (off scale)", "EEI"]


@pytest.mark.parametrize("criterion", ["bic", "heldout"])
@pytest.mark.parametrize("types", ["all", ("EII", "VVI", "VVV")])
def test_the_legend_leaves_the_chosen_point_clear(criterion, types):
    selector = fastem.MixtureSelector(range(1, 6), types, criterion, random_state=0, verbose=False)
    ax = plot.selection(selector.fit(X), ax=Figure(figsize=(5, 2.5)).add_subplot())
    ax.figure.draw_without_rendering()
    assert not ax.get_legend().get_window_extent().overlaps(ax.lines[-1].get_window_extent())


def test_profiles_show_each_classs_parameters_under_the_users_names():
    frame = pd.DataFrame({"$a$": np.where(X[:, 0] > 0, "$\\yes", "no"), "b": X[:, 1]})
    model, figure = fastem.LatentClassMixture(2, random_state=0).fit(frame), Figure()
    first, second = plot.profiles(model, figure=figure)
    figure.draw_without_rendering()  # which would fail if a name were read as mathematics
    assert [each.get_text() for each in first.get_yticklabels()] == ["$\\yes", "no"]
    chances = [*model.probabilities_["$a$"].values()]
    np.testing.assert_allclose([line.get_xdata() for line in first.lines], np.transpose(chances))
    np.testing.assert_allclose([line.get_xdata()[1] for line in second.lines], model.means_["b"])
    with pytest.raises(TypeError, match="no latent classes"):
        plot.profiles(make("full").fit(X))
