import numpy as np

import fastem

from .common import _Fit
from .data import clusters, hide, mixed

TWENTY = {"tol": 0, "max_iter": 20, "warm_start": True, "random_state": 0}


class Mixture(_Fit):
    """Each fit after the first is warm, so the start is not timed."""

    params = (["full", "diag"], ["none", "3% of rows, in three patterns", "20% of cells"])
    param_names = ["shape", "gaps"]

    def prepare(self, shape, gaps):
        X = clusters(300_000, 7, 10)
        if gaps.startswith("3%"):
            X[::100, 4:6] = X[1::100, 3:6] = X[2::100, :5] = np.nan
        model = fastem.GaussianMixture(10, covariance_type=shape, **TWENTY)
        return model, hide(X, 0.2) if gaps.startswith("20%") else X

    def time_impute(self, shape, gaps):
        self.model.impute(self.X)


class PPCA(_Fit):
    def prepare(self):
        return fastem.PPCA(8, **TWENTY), hide(mixed(100_000, 64, 8), 0.2)


class Selector(_Fit):
    repeat = 1

    def prepare(self):
        selector = fastem.MixtureSelector(range(1, 31), "full", tol=1e-3, random_state=0, verbose=0)
        return selector, clusters(80_000, 8, 20, separation=6)
