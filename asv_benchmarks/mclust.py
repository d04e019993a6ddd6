"""What mclust has: covariance families, a background, known labels and the bootstrap."""

import numpy as np

import fastem

from .common import _Fit
from .data import clusters


class Families(_Fit):
    params = (["VEI", "VEE", "VVE", "VEV"], [(300, 12, 3), (100_000, 8, 8)])
    param_names = ["family", "rows, features, components"]

    def prepare(self, code, size):
        model = fastem.GaussianMixture(size[2], covariance_type=code, random_state=0)
        return model, clusters(*size, separation=6)


class Background(_Fit):
    def prepare(self):
        X = clusters(200_000, 5, 6, separation=8)
        X[::17] = np.random.default_rng(0).uniform(-15, 15, X[::17].shape)
        return fastem.GaussianMixture(6, background=True, random_state=0), X


class KnownLabels:
    timeout, rounds = 300, 1

    def setup(self):
        self.X, rows = clusters(100_000, 6, 10, separation=6), np.arange(100_000)
        self.labels = np.where(rows % 11, -1, rows % 10)
        self.time_fit()

    def time_fit(self):
        fastem.GaussianMixture(10, random_state=0).fit(self.X, labels=self.labels)


class Bootstrap:
    timeout, rounds = 300, 1

    def setup(self):
        self.X = clusters(300, 2, 2, separation=6)
        self.model = fastem.GaussianMixture(2, random_state=0).fit(self.X)
        fastem.bootstrap(self.model, self.X, 2)
        fastem.bootstrap_test(self.model, self.X, 2)

    def time_standard_errors(self):
        fastem.bootstrap(self.model, self.X)

    def time_test(self):
        fastem.bootstrap_test(self.model, self.X)
