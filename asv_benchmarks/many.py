"""Thousands of components, and hundreds of features."""

import fastem

from .common import _Fit
from .data import clusters, embeddings


class Codebooks(_Fit):
    params = (
        [(65_536, 8, 256), (100_000, 384, 256), (100_000, 384, 1024), (100_000, 128, 8192)],
        ["euclidean", "cosine"],
    )
    param_names = ["rows, features, clusters", "metric"]

    def prepare(self, size, metric):
        return fastem.KMeans(size[2], metric=metric, random_state=0), embeddings(*size[:2])


class TenWideIterations(_Fit):
    params = ([(100_000, 384, 1024), (50_000, 768, 512)], ["float32", "float16"])
    param_names = ["rows, features, clusters", "dtype"]

    def prepare(self, size, dtype):
        X = embeddings(*size[:2], dtype)
        return fastem.KMeans(size[2], init=X[: size[2]], tol=0, max_iter=10), X


class Nearest:
    params = ([1, 10],)
    param_names = ["n"]
    timeout, rounds = 300, 1

    def setup(self, n):
        self.X = embeddings(100_000, 384)
        self.model = fastem.KMeans(1024, init=self.X[:1024], max_iter=2).fit(self.X)
        self.model.nearest(self.X, n)

    def time_nearest(self, n):
        self.model.nearest(self.X, n)

    def peakmem_nearest(self, n):
        self.model.nearest(self.X, n)


class ManyComponents(_Fit):
    params = ([("diag", 39, 256), ("diag", 39, 2048), ("full", 8, 256)],)
    param_names = ["covariances, features, components"]

    def prepare(self, job):
        shape, n_features, size = job
        model = fastem.GaussianMixture(size, covariance_type=shape, random_state=0)
        return model, clusters(128_000, n_features, size, separation=9)
