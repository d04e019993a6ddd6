"""Converged fits of Student-t's and of latent classes."""

import numpy as np

import fastem

from .common import _Fit, clusters


class Students(_Fit):
    params, param_names = [(3000, 2, 3), (200_000, 10, 6)], ["rows, features, components"]

    def prepare(self, size):
        noise = np.random.default_rng(0).standard_t(3, (size[0], 1))
        model = fastem.StudentMixture(size[2], random_state=0)
        return model, clusters(*size, separation=8) + noise


class LatentClasses(_Fit):
    params, param_names = [(2000, 12, 3), (500_000, 20, 5)], ["rows, columns, classes"]

    def prepare(self, size):
        answers = clusters(*size, separation=4).round().clip(-2, 1).astype(int)
        return fastem.LatentClassMixture(size[2], "categorical", random_state=0), answers
