"""mclust's 14 covariance families."""

import numpy as np
import pytest
from scipy import optimize
from scipy.linalg import expm
from scipy.special import logsumexp
from sklearn.datasets import load_iris, load_wine

import fastem
from fastem import BayesianGaussianMixture, GaussianMixture
from fastem._models.gaussian.constraints import CONSTRAINTS, likeliest_under
from fastem._models.gaussian.covariance_types import FAMILIES
from tests import reference
from tests.conftest import unconverged
from tests.reference import assert_close, blobs, with_missing

# mclust 6.1.1's log-likelihood and parameters, from the true classes of iris and of wine
MCLUST = {
    "EII": ((-401.8021758, 15), (-11496.2837098, 42)),
    "VII": ((-384.3140951, 17), (-11183.5173991, 44)),
    "EEI": ((-361.4255220, 18), (-3422.7900933, 54)),
    "VEI": ((-339.4687273, 20), (-3387.2480209, 56)),
    "EVI": ((-340.0855807, 24), (-3309.9787453, 78)),
    "VVI": ((-306.8604605, 26), (-3294.2618762, 80)),
    "EEE": ((-256.3540431, 24), (-3171.2292779, 132)),
    "VEE": ((-237.5601628, 26), (-3134.0525512, 134)),
    "EVE": ((-234.1402351, 30), (-3040.5646685, 156)),
    "VVE": ((-215.2408703, 32), (-3014.8143850, 158)),
    "EEV": ((-214.8503789, 36), (-2920.3463138, 288)),
    "VEV": ((-186.0732834, 38), (-2865.2264777, 290)),
    "EVV": ((-205.5358808, 42), (-2843.2252947, 312)),
    "VVV": ((-180.1854771, 44), (-2781.2441282, 314)),
}
ITERATIVE = "VEI", "VEE", "EVE", "VVE", "VEV"
X, LABELS = blobs(600, 4, 3, separation=5)
each_constraint = pytest.mark.parametrize("code", CONSTRAINTS)


def matrices(model):
    return reference.as_matrices(model.covariances_, model._layout.name, *model.means_.shape)


def assert_in_family(found, code, tolerance=1e-7):
    values = np.linalg.eigvalsh(found) if code[2] == "V" else None
    volumes = np.exp(np.linalg.slogdet(found)[1] / found.shape[1])
    scaled = found / volumes[:, None, None]
    if code[0] == "E":
        np.testing.assert_allclose(volumes, volumes[0], tolerance)
    if code[1] != "V":
        shapes = scaled if values is None else values / volumes[:, None]
        assert_close(shapes, np.broadcast_to(shapes[0], shapes.shape), tolerance)
    if code[2] == "E":  # matrices have the same axes if they commute
        assert_close(scaled @ scaled[0], scaled[0] @ scaled, tolerance)


@pytest.mark.parametrize("code", MCLUST)
@pytest.mark.parametrize("which", [0, 1], ids=["iris", "wine"])
def test_mclusts_likelihood_and_count(code, which):
    rows, classes = (load_iris, load_wine)[which](return_X_y=True)
    expected, n_parameters = MCLUST[code][which]
    options = {"covariance_type": code, "init_params": classes}
    exact = GaussianMixture(3, reg_covar=0, tol=1e-13, **options).fit(rows)
    joint = reference.log_joint(rows, exact.weights_, exact.means_, matrices(exact), "full")
    found = logsumexp(joint, axis=1).sum()
    assert found > expected - 1e-6
    assert code in ITERATIVE or found < expected + 1e-6
    assert exact.bic(rows) == pytest.approx(n_parameters * np.log(len(rows)) - 2 * found)
    assert_in_family(matrices(exact), code)
    assert GaussianMixture(3, **options).fit(rows).score(rows) * len(rows) > found - 0.01


@each_constraint
def test_no_optimiser_beats_the_m_step(code):
    """The family is written out as volumes, shapes and rotations, which BFGS is free to move."""
    own = np.array([np.cov(X[k == LABELS, :3].T) for k in range(3)])
    own, counts = own * (np.eye(3) if code[2] == "I" else 1), np.array([1.0, 2, 4])

    def loss(found):
        traces = np.einsum("kii->k", np.linalg.solve(found, own))
        return counts @ (np.linalg.slogdet(found)[1] + traces)

    def build(vector):
        parts = [vector[:3, None], vector[3:9].reshape(3, 2), vector[9:].reshape(3, 3)]
        volumes, shapes, angles = (
            {"I": 0 * part, "E": part[[0, 0, 0]], "V": part}[letter]
            for part, letter in zip(parts, code, strict=True)
        )
        variances = np.exp(volumes + np.column_stack([shapes, -shapes.sum(axis=1)]))
        turns = expm(np.cross(np.eye(3), angles[:, None]))
        return turns * variances[:, None] @ turns.mT

    starts = np.random.default_rng(0).normal(0, 0.5, (3, 18))
    best = min(optimize.minimize(lambda v: loss(build(v)), each).fun for each in starts)
    layout = FAMILIES[code]
    stack = layout.blocks(reference.in_shape(own, counts, layout.name))
    found = likeliest_under(CONSTRAINTS[code], stack, counts, stack[:0])
    found = found.reshape(layout.dimensions(3, 3))
    assert loss(reference.as_matrices(found, layout.name, 3, 3)) == pytest.approx(best, abs=1e-6)


def test_each_has_the_narrowest_layout_and_four_are_the_old_types():
    for code in MCLUST:
        model = GaussianMixture(3, covariance_type=code, init_params=LABELS).fit(X)
        diagonal = (3,) if code[1] == "I" else (3, 4)
        shape = diagonal if code[2] == "I" else (4, 4) if code == "EEE" else (3, 4, 4)
        assert model.covariances_.shape == shape
        assert_close(fastem.to_sklearn(model).score_samples(X), model.score_samples(X), 1e-12)
    for names in ("VVV", "full"), ("EEE", "tied"), ("VVI", "diag"), ("VII", "spherical"):
        for kind in GaussianMixture, BayesianGaussianMixture:
            first, second = (
                kind(n_components=3, covariance_type=name, random_state=0).fit(X) for name in names
            )
            np.testing.assert_array_equal(first.predict_proba(X), second.predict_proba(X))


HARD = {
    "gaps": with_missing(X, 0.2),
    "rounded": X.round(),
    "a binary column": np.column_stack([X, LABELS == 0]),
    "a constant column": np.column_stack([X, np.ones(len(X))]),
    "few rows": X[:16],
    "repeats": np.r_[X, np.full((3, 4), 50.0)],
}


@each_constraint
@pytest.mark.parametrize("rows", HARD.values(), ids=HARD)
def test_floors_and_loans_keep_the_constraint(code, rows):
    model = GaussianMixture(4, covariance_type=code, random_state=0).fit(rows)
    assert model.converged_
    assert np.diff(model.lower_bounds_).min(initial=0) > -1e-6
    assert_in_family(matrices(model), code, 1e-5)


@each_constraint
def test_a_number_is_added_before_the_constraint(code):
    model = GaussianMixture(3, covariance_type=code, reg_covar=5.0, random_state=0).fit(X)
    assert_in_family(matrices(model), code)
    assert np.linalg.slogdet(matrices(model))[1].min() > 4 * np.log(5)


@pytest.mark.parametrize("code", ["VEE", "EVV", "VVE", "VEV"])
def test_a_raised_floor_keeps_it_too(code):
    rows = 1e8 * np.column_stack([X, X[:, 0]])
    with pytest.warns(RuntimeWarning, match="raised"):
        model = GaussianMixture(3, covariance_type=code, init_params=LABELS).fit(rows)
    assert_in_family(matrices(model), code, 0.05)  # all but one digit of a determinant is lost
    with pytest.raises(ValueError, match="ill-defined"):
        model.set_params(reg_covar=0).fit(np.column_stack([X, 0 * LABELS]))


@pytest.mark.parametrize("code", ["EEV", "VEV", "EVE", "VVE"])
@pytest.mark.parametrize("n_features", [3, 9])
def test_axes_keep_their_digits_in_any_units(code, n_features):
    """Units this far apart decide the axes, so that pulling them further apart changes nothing."""
    rows, labels = blobs(600, n_features, 3, separation=5)
    order = np.random.default_rng(0).permutation(n_features) - n_features // 2
    scores = [
        GaussianMixture(3, covariance_type=code, init_params=labels, reg_covar=0, tol=1e-10)
        .fit(rows * base**order)
        .score(rows * base**order)
        for base in (1e4, 1e8)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


@each_constraint
def test_streams_and_samples_reach_the_same_optimum(code):
    rows, labels = blobs(40_000, 3, 3, separation=4)
    options = {"covariance_type": code, "random_state": 0}
    best = GaussianMixture(3, init_params=labels, tol=1e-10, **options).fit(rows).score(rows)
    stream = GaussianMixture(3, **options)
    for batch in np.split(rows, 40):
        stream.partial_fit(batch)
    assert stream.score(rows) > best - 3e-3
    assert_in_family(matrices(stream), code)
    for source in rows, np.split(rows, 4):
        assert GaussianMixture(3, **options).fit(source).score(rows) > best - 2e-5


@unconverged
def test_a_start_outside_the_family_is_brought_into_it():
    start = reference.explicit_start(X[:30], 3, "full") | {"covariance_type": "VEE"}
    start["precisions_init"] = np.linalg.inv([np.cov(X[k == LABELS].T) for k in range(3)])
    model = GaussianMixture(**start | {"reg_covar": "auto", "max_iter": 1}).fit(X[:30])
    assert_in_family(matrices(model), "VEE")


def test_what_has_no_form_says_what_has():
    for model in (
        GaussianMixture(covariance_type="VEV", prior="auto"),
        BayesianGaussianMixture(covariance_type="VEV"),
    ):
        with pytest.raises(ValueError, match=r"VEV.*VVV.*EEE.*VVI.*VII"):
            model.fit(X)
    parts = [0.5, 0.5], [[0, 0], [1, 1]]
    model = GaussianMixture.from_parameters(*parts, [[1, 2], [2, 4]], "VEI")
    assert model._n_parameters() == 8
    with pytest.raises(ValueError, match="not EVI"):
        GaussianMixture.from_parameters(*parts, [[1, 2], [2, 4]], "EVI")
