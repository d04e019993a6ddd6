import numpy as np

import fastem

from .common import _Fit
from .data import clusters


class TwentyIterations(_Fit):
    """The three inferences from one start, which should cost the same."""

    params = (["ML", "MAP", "VB"], ["full", "diag"], [(200_000, 1, 10), (200_000, 16, 16)])
    param_names = ["inference", "shape", "rows, features, components"]

    def prepare(self, inference, shape, size):
        options = {"n_components": size[2], "covariance_type": shape, "tol": 0, "max_iter": 20}
        options["init_params"] = np.arange(size[0]) % size[2]
        if inference == "VB":
            return fastem.BayesianGaussianMixture(**options), clusters(*size)
        prior = "auto" if inference == "MAP" else None
        return fastem.GaussianMixture(prior=prior, **options), clusters(*size)


class OneColumn(_Fit):
    """As synthetic-data tools use it: a skewed, rounded column, start included."""

    def prepare(self):
        column = np.random.default_rng(0).lognormal(7.8, 1, (54_000, 1)).round()
        options = {"n_components": 10, "weight_concentration_prior": 1e-3, "random_state": 0}
        return fastem.BayesianGaussianMixture(**options), column
