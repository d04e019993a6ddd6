"""Calls so short that fixed costs matter: small fits, many of them, and single rows."""

import os
import subprocess
import sys
import tempfile

import numpy as np

import fastem

from .common import _Fit
from .data import clusters
from .workloads import MANY_FIT_SIZES, SMALL_SIZES

ESTIMATORS = {
    "GaussianMixture": lambda size: fastem.GaussianMixture(size),
    "BayesianGaussianMixture": lambda size: fastem.BayesianGaussianMixture(n_components=size),
    "KMeans": lambda size: fastem.KMeans(size),
    "SoftKMeans": lambda size: fastem.SoftKMeans(size),
    "PPCA": lambda size: fastem.PPCA(1),
    "factor analysis": lambda size: fastem.PPCA(1, "diagonal"),
    "MixtureOfPPCA": lambda size: fastem.MixtureOfPPCA(size),
    "IndependentFactorAnalysis": lambda size: fastem.IndependentFactorAnalysis(1),
    "MixtureSelector": lambda size: fastem.MixtureSelector(verbose=False),
}


class SmallFits(_Fit):
    params = (list(ESTIMATORS), SMALL_SIZES)
    param_names = ["estimator", "rows, features, components"]
    number, repeat = 0, (5, 20, 2.0)

    def prepare(self, name, size):
        return ESTIMATORS[name](size[2]).set_params(random_state=0), clusters(*size, separation=5)


class ManyFits:
    params = (MANY_FIT_SIZES,)
    param_names = ["rows, features, components"]
    timeout, rounds = 300, 1

    def setup(self, size):
        X = clusters(500 * size[0], *size[1:], separation=5)
        self.model, self.tables = fastem.GaussianMixture(size[2], random_state=0), np.split(X, 500)
        fastem.fit_many(self.model, self.tables[:9])

    def time_500_tables(self, size):
        fastem.fit_many(self.model, self.tables)


class OneRow:
    params, param_names = ["4096 centres", "100 Gaussians", "512 factor analysers"], ["model"]
    timeout, rounds = 300, 1

    def setup(self, name):
        normal = np.random.default_rng(0).standard_normal
        if name == "4096 centres":
            X = normal((4096, 768), np.float32)
            self.model = fastem.KMeans(4096, init=X, max_iter=1).fit(X)
        elif name == "100 Gaussians":
            parts = np.full(100, 0.01), normal((100, 64)), np.tile(np.eye(64), (100, 1, 1))
            self.model = fastem.GaussianMixture.from_parameters(*parts)
        else:
            self.model = fastem.MixtureOfPPCA.from_parameters(
                normal((512, 64, 8)),
                np.ones((512, 64)),
                mean=normal((512, 64)),
                weights=np.full(512, 1 / 512),
            )
        self.row = normal((1, self.model.n_features_in_), np.float32)
        self.model.predict(self.row)

    def time_predict(self, name):
        self.model.predict(self.row)


class Precompile:
    timeout, number, repeat, rounds, warmup_time = 900, 1, 1, 1, 0

    def time_k_means(self):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "fastem", "precompile", "KMeans"]
            subprocess.check_call(command, env=os.environ | {"NUMBA_CACHE_DIR": folder})
