import fastem

from .common import _Fit
from .data import clusters


class TwentyIterations(_Fit):
    params = (
        ["KMeans", "SoftKMeans"],
        [(250_000, 3, 64), (500_000, 16, 64), (30_000, 128, 256)],
        ["float64", "float32"],
    )
    param_names = ["estimator", "rows, features, clusters", "dtype"]

    def prepare(self, name, size, dtype):
        X = clusters(*size, dtype, separation=8)
        options = {"beta": 0.5} if name == "SoftKMeans" else {}
        return getattr(fastem, name)(size[2], init=X[: size[2]], tol=0, max_iter=20, **options), X


class Defaults(_Fit):
    params = (["KMeans", "SoftKMeans"], [(100_000, 2, 100), (200_000, 16, 32)], ["auto", False])
    param_names = ["estimator", "rows, features, clusters", "refine"]

    def prepare(self, name, size, refine):
        X = clusters(*size, separation=60 if size[1] == 2 else 8)
        return getattr(fastem, name)(size[2], refine=refine, random_state=0), X


class Scoring:
    params = (["predict", "transform", "score"], [1, 500_000])
    param_names = ["method", "rows"]
    timeout, rounds = 300, 1

    def setup(self, method, n_rows):
        X = clusters(500_000, 16, 64, "float32")
        self.method, self.X = (
            getattr(fastem.KMeans(64, init=X[:64]).fit(X[:5000]), method),
            X[:n_rows],
        )
        self.method(self.X)

    def time_score(self, *params):
        self.method(self.X)

    def peakmem_score(self, *params):
        self.method(self.X)
