import numpy as np

import fastem

from .common import _Fit
from .data import clusters
from .workloads import PASS_SIZES, TO_THE_OPTIMUM

SHAPES = ["full", "tied", "diag", "spherical"]


class TwentyIterations(_Fit):
    params = (SHAPES, PASS_SIZES, ["float64", "float32"])
    param_names = ["shape", "rows, features, components", "dtype"]

    def prepare(self, shape, size, dtype):
        X = clusters(*size, dtype)
        options = {"means_init": X[: size[2]], "tol": 0, "max_iter": 20}
        return fastem.GaussianMixture(size[2], covariance_type=shape, **options), X


class ToTheOptimum(_Fit):
    """Overlapping clusters from a given start, on which plain EM takes a hundred steps or more."""

    jobs = {str(job): job for job in TO_THE_OPTIMUM if not job.file}
    params, param_names = list(jobs), ["workload"]

    def prepare(self, name):
        job = self.jobs[name]
        X = job.rows()
        return job.estimator(job.start(X)), X

    def track_iterations(self, *params):
        return self.model.n_iter_

    track_iterations.unit = "iterations"


class Defaults(_Fit):
    params = ([(272, 2, 2), (100_000, 8, 32)], [3, 15])
    param_names = ["rows, features, components", "separation"]

    def prepare(self, size, separation):
        X = clusters(*size, separation=separation)
        return fastem.GaussianMixture(size[2], random_state=0), X


class Scoring:
    params = (["full", "diag"], ["predict", "predict_proba", "score_samples"], [1, 500_000])
    param_names = ["shape", "method", "rows"]
    timeout, rounds = 300, 1

    def setup(self, shape, method, n_rows):
        X = clusters(500_000, 16, 16)
        labels = np.arange(5000) % 16
        model = fastem.GaussianMixture(16, covariance_type=shape, init_params=labels, max_iter=0)
        self.method, self.X = getattr(model.fit(X[:5000]), method), X[:n_rows]
        self.method(self.X)

    def time_score(self, *params):
        self.method(self.X)

    def peakmem_score(self, *params):
        self.method(self.X)


class FirstFit:
    """A new process's first fit, with the compiled cache empty or filled."""

    params, param_names = (["cold", "warm"], [150, 50_000]), ["cache", "rows"]
    timeout, number, repeat, rounds = 300, 1, 3, 1

    def timeraw_first_fit(self, cache, n_rows):
        empty_cache = (
            "folder = tempfile.TemporaryDirectory(); os.environ['NUMBA_CACHE_DIR'] = folder.name"
        )
        setup = f"""
        import os, tempfile
        {empty_cache if cache == "cold" else ""}
        import numpy, fastem
        X = numpy.random.default_rng(0).normal(size=({n_rows}, 4))
        """
        return "fastem.GaussianMixture(4, random_state=0).fit(X).predict(X)", setup
