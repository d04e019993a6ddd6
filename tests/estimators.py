"""One small instance of every public estimator."""

from sklearn.base import clone

import fastem
from tests.saved.coins import COINS

ESTIMATORS = {
    type(model).__name__: model
    for model in (
        fastem.GaussianMixture(2),
        fastem.BayesianGaussianMixture(n_components=2),
        fastem.KMeans(2),
        fastem.SoftKMeans(2),
        fastem.PPCA(1),
        fastem.MixtureOfPPCA(2, 1),
        fastem.MixtureSourcePPCA(1, 2),
        fastem.IndependentFactorAnalysis(1, 2),
        fastem.MixtureSelector((1, 2), "diag"),
        fastem.FamilyMixture(COINS, 2),
    )
}


def fresh(name):
    return clone(ESTIMATORS[name]).set_params(random_state=0)


def outputs(model, X):
    names = "predict", "predict_proba", "score_samples", "transform", "score"
    return {name: getattr(model, name)(X) for name in names if hasattr(model, name)}
