"""MAP-EM and variational Bayes against mclust, scikit-learn, scipy and closed forms."""

import itertools

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn import datasets, mixture

from fastem import BayesianGaussianMixture, ConjugatePrior, GaussianMixture
from tests.conftest import unconverged
from tests.reference import as_matrices, assert_close, blobs, in_shape, parameters, same_partition

MEAN, MEAN_PRECISION, DOF = np.array([0.5, -1.0]), 0.7, 3.5
MATRIX = np.array([[1.5, 0.4], [0.4, 0.8]])


def one_scale(shape):
    return MATRIX if shape == "tied" else in_shape(MATRIX[None], [1], shape)[0]


def variational(shape, n_components, kind="dirichlet_distribution", strength=1, **options):
    return BayesianGaussianMixture(
        n_components=n_components,
        covariance_type=shape,
        weight_concentration_prior_type=kind,
        weight_concentration_prior=1.5 * strength,
        mean_prior=MEAN,
        mean_precision_prior=MEAN_PRECISION * strength,
        degrees_of_freedom_prior=DOF * strength,
        covariance_prior=one_scale(shape) * strength,
        **options,
    )


def most_probable(shape, n_components, strength=1, **options):
    values = (strength * value for value in (MEAN_PRECISION, DOF, one_scale(shape), 1.5))
    prior = ConjugatePrior(MEAN, *values)
    return GaussianMixture(n_components, covariance_type=shape, prior=prior, **options)


@pytest.fixture(params=["dirichlet_distribution", "dirichlet_process"])
def kind(request):
    return request.param


def log_evidence(groups, shape):
    """log p(rows) when each group has its own mean, by the chain rule over Student-t densities."""
    total, dof, scale = 0.0, DOF, MATRIX
    for rows in groups:
        mean, precision = MEAN, MEAN_PRECISION
        if shape != "tied":
            dof, scale = DOF, MATRIX
        for x in rows:
            spread = scale * (precision + 1) / precision
            if shape == "diag":
                total += stats.t(dof, mean, np.sqrt(np.diag(spread) / dof)).logpdf(x).sum()
            elif shape == "spherical":
                total += stats.multivariate_t(mean, np.diag(spread).mean() / dof, 2 * dof).logpdf(x)
            else:
                total += stats.multivariate_t(mean, spread / (dof - 1), dof - 1).logpdf(x)
            scale = scale + np.outer(x - mean, x - mean) * precision / (precision + 1)
            mean, precision, dof = (precision * mean + x) / (precision + 1), precision + 1, dof + 1
    return total


def log_labelling(counts, kind):
    if kind == "dirichlet_distribution":
        return (
            special.gammaln(1.5 + counts).sum()
            - special.gammaln((1.5 + counts).sum())
            - special.betaln(1.5, 1.5)
        )
    return (
        special.betaln(1 + counts, 1.5 + np.array([counts[1], 0])) - special.betaln(1, 1.5)
    ).sum()


def log_prior(weights, means, covariances, shape):
    matrices = as_matrices(covariances, shape, *means.shape)
    total = stats.dirichlet([1.5] * len(weights)).logpdf(weights)
    for mean, matrix in zip(means, matrices, strict=True):
        total += stats.multivariate_normal(MEAN, matrix / MEAN_PRECISION).logpdf(mean)
    if shape in ("full", "tied"):
        return total + sum(map(stats.invwishart(DOF, MATRIX).logpdf, covariances.reshape(-1, 2, 2)))
    repeats = 2 if shape == "spherical" else 1
    variances = stats.invgamma(repeats * DOF / 2, scale=repeats * one_scale(shape) / 2)
    return total + variances.logpdf(covariances).sum()


class TestMap:
    # Log-likelihoods that mclust 6.0.0 reaches from the known classes with its default prior.
    @pytest.mark.parametrize(
        ("load", "expected"),
        [(datasets.load_iris, -192.695283864805), (datasets.load_wine, -2870.41264097)],
    )
    def test_reproduces_mclust(self, load, expected):
        X, y = load(return_X_y=True)
        model = GaussianMixture(3, prior="auto", init_params=y, tol=1e-15, max_iter=2000).fit(X)
        assert model.score(X) * len(X) == pytest.approx(expected, abs=1e-6)

    def test_climbs_to_a_maximum_of_the_log_posterior(self, shape):
        X, y = blobs(40, 2, 2, separation=5)
        model = most_probable(shape, 2, init_params=y, tol=1e-14, max_iter=2000).fit(X)
        assert np.diff(model.lower_bounds_).min() > -1e-13

        def log_posterior(change):
            weights = model.weights_ + change[0] * np.array([1, -1])
            values = weights, model.means_ + change[1:3], model.covariances_ * (1 + change[3])
            likelihood = GaussianMixture.from_parameters(*values, shape).score(X)
            return likelihood + log_prior(*values, shape) / len(X)

        assert model.lower_bound_ == pytest.approx(log_posterior(np.zeros(4)), abs=1e-11)
        assert np.abs(optimize.approx_fprime(np.zeros(4), log_posterior)).max() < 1e-5

    @unconverged
    def test_a_vanishing_prior_gives_maximum_likelihood(self, shape):
        X, y = blobs(300, 2, 3)
        options = {"init_params": y, "max_iter": 10, "tol": 0, "covariance_type": shape}
        # Rows that weigh more leave the prior less say.
        faint = GaussianMixture(3, prior="auto", **options).fit(X, sample_weight=1e11)
        assert_close(
            parameters(faint), parameters(GaussianMixture(3, reg_covar=0, **options).fit(X)), 1e-9
        )

    def test_no_component_can_collapse(self, shape):
        X = np.repeat(blobs(4, 2, 2)[0], 10, axis=0)
        model = GaussianMixture(6, covariance_type=shape, prior="auto", reg_covar=0, random_state=0)
        matrices = as_matrices(model.fit(X).covariances_, shape, 6, 2)
        assert np.linalg.eigvalsh(matrices).min() > 1e-3 * np.linalg.eigvalsh(np.cov(X.T)).min()

    def test_a_prior_centred_on_a_model_adapts_it(self, shape):
        X, y = blobs(3000, 2, 4, separation=60)
        general = GaussianMixture(4, covariance_type=shape, init_params=y).fit(X)
        prior, few = ConjugatePrior.centred_on(general, relevance=9), X[y == 2][:3] + 0.5
        adapted = GaussianMixture(4, covariance_type=shape, prior=prior)
        assert_close(parameters(adapted.set_params(max_iter=0).fit(few)), parameters(general), 1e-9)
        expected = general.means_.copy()
        expected[2] = (9 * expected[2] + few.sum(axis=0)) / 12
        assert_close(adapted.set_params(max_iter=100).fit(few).means_, expected, 1e-9)

    @pytest.mark.parametrize(
        "field",
        [
            {"mean": [0, 0, 0]},
            {"mean": [0, np.nan]},
            {"mean": "middle"},
            {"mean_precision": 0},
            {"mean_precision": [1, 1, 1]},
            {"degrees_of_freedom": 1},
            {"degrees_of_freedom": np.inf},
            {"scale": [[1, 2], [2, 1]]},
            {"scale": [[1, 2], [2]]},
            {"scale": -1},
            {"scale": [1, 1]},
            {"weight_concentration": 0.5},
        ],
        ids=str,
    )
    def test_a_bad_prior_is_named(self, field):
        with pytest.raises(ValueError, match=rf"prior\.{next(iter(field))}\b"):
            GaussianMixture(2, prior=ConjugatePrior(**field)).fit(blobs(20, 2, 2)[0])


class TestVariational:
    @unconverged
    @pytest.mark.parametrize("n_features", [1, 5])
    def test_steps_equal_scikit_learns_for_full_covariances(self, kind, n_features):
        X, _ = blobs(600, n_features, 3)
        options = {"n_components": 4, "weight_concentration_prior_type": kind, "reg_covar": 1e-3}
        options |= {"max_iter": 1, "warm_start": True, "random_state": 0}
        theirs = mixture.BayesianGaussianMixture(**options).fit(X)
        ours = BayesianGaussianMixture(**options)
        ours._set_parameters(theirs._get_parameters())
        for _ in range(3):
            ours.fit(X), theirs.fit(X)
            for name in vars(theirs):
                if name.endswith("_") and not name.startswith(("lower_bound", "converged")):
                    assert_close(getattr(ours, name), getattr(theirs, name), 1e-9)
        assert_close(ours.predict_proba(X), theirs.predict_proba(X), 1e-9)

    @unconverged
    def test_the_bound_never_falls(self, shape, kind):
        options = {"covariance_type": shape, "weight_concentration_prior_type": kind, "tol": 0}
        model = BayesianGaussianMixture(n_components=6, random_state=0, **options)
        X, weights = blobs(200, 3, 3)[0], np.random.default_rng(0).uniform(size=200)
        assert np.diff(model.fit(X, sample_weight=weights).lower_bounds_).min() > -1e-10

    def test_one_component_has_the_exact_evidence_and_predictive(self, shape, kind):
        X, _ = blobs(12, 2, 1)
        model, evidence = variational(shape, 1, kind).fit(X), log_evidence([X], shape)
        assert model.lower_bound_ == pytest.approx(evidence, abs=1e-10)
        new = np.array([[0.3, 1], [-400, 90]])
        expected = [log_evidence([[*X, x]], shape) - evidence for x in new]
        assert_close(model.score_samples(new, predictive=True), np.array(expected), 1e-11)

    @pytest.mark.parametrize("gap", [1, 300])
    def test_the_bound_is_below_the_evidence_summed_over_labellings(self, shape, kind, gap):
        X, y = blobs(6, 2, 2, separation=0)
        X[y == 1] += gap
        terms = {
            labels: log_labelling(np.bincount(labels, minlength=2), kind)
            + log_evidence([X[np.equal(labels, k)] for k in (0, 1)], shape)
            for labels in itertools.product((0, 1), repeat=6)
        }
        model = variational(shape, 2, kind, init_params=y, tol=1e-10, max_iter=1000).fit(X)
        # The first M-step's bound is exactly that one labelling's term, and E-steps only add.
        assert terms[tuple(y)] - 1e-9 < model.lower_bound_ < special.logsumexp(list(terms.values()))

    def test_surplus_components_switch_off(self, shape, kind):
        rng = np.random.default_rng(0)
        X = np.repeat([[0.0, 0], [9, 0], [0, 9]], 150, axis=0) + rng.normal(size=(450, 2))
        model = BayesianGaussianMixture(n_components=8, covariance_type=shape, random_state=0)
        model.set_params(weight_concentration_prior_type=kind, weight_concentration_prior=0.01)
        assert (model.set_params(max_iter=3000).fit(X).weights_ > 0.02).sum() == 3

    @unconverged
    @pytest.mark.parametrize("predictive", [False, True])
    def test_scores_are_a_density(self, shape, predictive):
        model = variational(shape, 3, random_state=0).fit(blobs(30, 2, 2)[0])
        steps = np.linspace(-9, 9, 601)  # sinh reaches far into the tails
        grid = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
        density = np.exp(model.score_samples(np.sinh(grid), predictive=predictive))
        assert density @ np.cosh(grid).prod(axis=1) * 0.03**2 == pytest.approx(1, abs=1e-6)

    @unconverged
    def test_integer_weights_equal_repeated_rows(self, shape):
        X, y = blobs(200, 3, 3)
        weights = np.random.default_rng(0).integers(4, size=len(X))
        options = {"n_components": 3, "covariance_type": shape, "max_iter": 9, "tol": 0}
        a = BayesianGaussianMixture(init_params=y, **options).fit(X, sample_weight=weights)
        b = BayesianGaussianMixture(init_params=np.repeat(y, weights), **options)
        b.fit(np.repeat(X, weights, axis=0))
        assert_close((*parameters(a), a.lower_bounds_), (*parameters(b), b.lower_bounds_), 1e-10)

    @pytest.mark.parametrize(
        "field",
        [
            {"mean_prior": [0]},
            {"mean_precision_prior": -1},
            {"degrees_of_freedom_prior": 0.5},
            {"covariance_prior": [[1, 2], [2, 1]]},
            {"covariance_prior": np.eye(3)},
            {"weight_concentration_prior": 0},
        ],
        ids=str,
    )
    def test_a_bad_prior_is_named(self, field):
        with pytest.raises(ValueError, match=rf"{next(iter(field))}\b"):
            BayesianGaussianMixture(**field).fit(blobs(20, 2, 2)[0])


@unconverged
def test_as_q_narrows_both_variational_steps_become_those_of_map(shape):
    X, y = blobs(60, 2, 3)
    gaps = []
    for strength in (1e2, 1e4, 1e6):  # scaling prior and data alike narrows q around one point
        vb, delta = (
            make(shape, 3, strength=strength, init_params=y, max_iter=0).fit(X, None, strength)
            for make in (variational, most_probable)
        )
        e_step = np.abs(vb.predict_proba(X) - delta.predict_proba(X)).max()
        pairs = zip(parameters(vb), parameters(delta), strict=True)
        gaps.append([e_step, max(np.abs(a - b).max() for a, b in pairs)])
    np.testing.assert_allclose(np.divide(gaps[:-1], gaps[1:]), 100, rtol=0.02)
    assert max(gaps[-1]) < 1e-6


@pytest.fixture(params=["map", "variational"])
def fit(request):
    def fit(X, shape):
        options = {"n_components": 2, "covariance_type": shape, "random_state": 0, "tol": 1e-3}
        if request.param == "map":
            return GaussianMixture(prior="auto", **options).fit(X)
        return BayesianGaussianMixture(**options).fit(X)

    return fit


@pytest.mark.parametrize(("scale", "offset"), [(1e-7, 0), (1e7, 0), (1, 1e7)])
def test_default_priors_follow_the_datas_location_and_scale(fit, shape, scale, offset):
    X, _ = blobs(200, 3, 2, separation=8)
    plain, moved = fit(X, shape), fit(X * scale + offset, shape)
    restored = moved.weights_, (moved.means_ - offset) / scale, moved.covariances_ / scale**2
    assert_close(restored, parameters(plain), 1e-7)


@pytest.mark.filterwarnings("ignore:A covariance was singular")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1, 1e6])
def test_constant_and_redundant_columns(fit, shape, scale, dtype):
    X, y = blobs(200, 2, 2, separation=30)
    X = (scale * np.c_[X, X.sum(axis=1), X[:, 0], np.ones(200)]).astype(dtype)
    model = fit(X, shape)
    assert same_partition(model.predict(X), y)
    assert np.isfinite([model.score(X), model.lower_bound_]).all()


def test_float32_stops_where_float64_does_however_great_the_weight():
    X = datasets.load_iris().data.astype(np.float32)
    single, double = (
        BayesianGaussianMixture(n_components=3, tol=1e-3, random_state=0).fit(data, None, 1e4)
        for data in (X, X.astype(float))
    )
    assert (single.lower_bounds_, single.means_.dtype) == (double.lower_bounds_, np.float32)


def test_a_centred_prior_suits_one_row_but_no_other_shape():
    X = datasets.load_iris().data
    prior = ConjugatePrior.centred_on(GaussianMixture(4, covariance_type="tied").fit(X))
    assert GaussianMixture(4, covariance_type="tied", prior=prior).fit(X[:1]).converged_
    with pytest.raises(ValueError, match="covariance_type"):
        GaussianMixture(4, covariance_type="diag", prior=prior).fit(X)
