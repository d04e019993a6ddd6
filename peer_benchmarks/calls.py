"""Every public call beside scikit-learn's, or plain NumPy, on awkward shapes.

An argument keeps only the lines that match it as a regular expression, such as "KMeans.*100003".
"""

import re
import subprocess
import sys
import warnings
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn import cluster, decomposition, mixture
from sklearn.metrics.pairwise import euclidean_distances

import fastem
from asv_benchmarks.common import clusters
from peer_benchmarks import best_time


class Table(NamedTuple):
    n_rows: int
    n_features: int
    n_components: int
    dtype: str = "float64"
    form: str = "C"


TABLES = [
    Table(100, 3, 2),
    Table(700, 1, 5),
    Table(3001, 11, 7, form="frame"),
    Table(20_011, 768, 10, "float32"),
    Table(100_003, 1, 1),
    Table(100_003, 5, 3, "float32", "Fortran"),
    Table(100_003, 3, 4096, "float32"),
    Table(100_003, 97, 5),
    Table(150_001, 23, 13, form="weights"),
    Table(200_003, 7, 21, form="frame"),
    Table(10_000_019, 2, 3, "float32"),
]


def scoring(label, ours, theirs, X, *methods):
    """`ours` and `theirs` make fitted models, so that a line that is left out costs nothing."""
    for method in methods:
        argument = len(X) if method == "sample" else X
        yield (
            f"{label}.{method}",
            lambda method=method, argument=argument: partial(getattr(ours(), method), argument),
            lambda method=method, argument=argument: partial(getattr(theirs(), method), argument),
        )


def fitting(label, ours, theirs, X, weights=None, their_weights=None, method="fit"):
    options = {} if their_weights is None else {"sample_weight": their_weights}
    yield (
        f"{label}.{method}",
        lambda: partial(getattr(ours, method), X, sample_weight=weights),
        lambda: partial(getattr(theirs, method), X, **options),
    )


def mixtures(X, weights, size):
    (n_rows, n_features), seeded = X.shape, {"n_components": size, "random_state": 0}
    for name, shape in (
        *(("GaussianMixture", shape) for shape in ("full", "tied", "diag", "spherical")),
        ("BayesianGaussianMixture", "full"),
    ):
        label, options = f"{name}[{shape}]", seeded | {"covariance_type": shape}
        options |= {"max_iter": 10, "tol": 1e-3} if "Bayes" in name else {}
        ours = getattr(fastem, name)(**options)
        if n_rows * size * (n_features if shape in ("full", "tied") else 1) < 1e8:
            yield from fitting(label, ours, getattr(mixture, name)(**options), X, weights)
        if shape in ("full", "diag") and n_rows * size < 1e8:
            fitted = cache(lambda ours=ours: ours.fit(X[:20_000]))
            methods = "predict", "predict_proba", "score_samples"
            methods += ("sample", "_estimate_weighted_log_prob") * ("Bayes" not in name)
            rows = X if not hasattr(X, "columns") else X.to_numpy()
            yield from scoring(label, fitted, converted(fitted), rows, *methods)


def converted(fitted):
    return lambda: fastem.to_sklearn(fitted())


def k_means(X, weights, size):
    ours, theirs = (home.KMeans(size, random_state=0) for home in (fastem, cluster))
    yield from fitting("KMeans", ours, theirs, X, weights, weights)
    start = {"n_clusters": size, "init": np.asarray(X[:size])}
    stepwise = fastem.KMeans(**start), cluster.MiniBatchKMeans(**start)
    yield from fitting("KMeans", *stepwise, X, weights, weights, "partial_fit")
    fitted = cache(lambda: fastem.KMeans(**start, max_iter=3).fit(X))
    peer = cache(lambda: cluster.KMeans(**start, max_iter=3).fit(X))
    yield from scoring("KMeans", fitted, peer, X, "predict", "score", "transform")
    soft = cache(lambda: fastem.SoftKMeans(beta=1, **start, max_iter=1).fit(X))

    def in_numpy():
        return softmax(-euclidean_distances(X, soft().cluster_centers_, squared=True), axis=1)

    yield "SoftKMeans.predict_proba", lambda: partial(soft().predict_proba, X), lambda: in_numpy


def linear(X, weights, size):
    n_sources = min(8, (X.shape[1] + 1) // 2)
    ours, theirs = fastem.PPCA(n_sources), decomposition.PCA(n_sources)
    yield from fitting("PPCA", ours, theirs, X, weights)
    fitted = [cache(partial(model.fit, X)) for model in (ours, theirs)]
    yield from scoring("PPCA", *fitted, X, "transform", "score_samples")
    sources = np.array(np.asarray(X)[:, :n_sources])
    yield from scoring("PPCA", *fitted, sources, "inverse_transform")
    if X.size < 4e6:
        analyses = fastem.PPCA(n_sources, "diagonal"), decomposition.FactorAnalysis(n_sources)
        yield from fitting("PPCA[diagonal]", *analyses, X, weights)
    if size > 100 or X.shape[1] > 100:
        return
    for model in (
        fastem.MixtureOfPPCA(size, n_sources),
        fastem.MixtureSourcePPCA(n_sources, size),
        fastem.IndependentFactorAnalysis(min(3, n_sources), 2),
    ):
        own = cache(partial(model.set_params(max_iter=5, random_state=0).fit, X[:20_000]))
        dense = converted(lambda own=own: own().to_mixture())
        methods = "predict_proba", "score_samples", "sample"
        yield from scoring(type(model).__name__, own, dense, X, *methods)


def gaps(X, weights, size):
    if size > 100 or not 1 < X.shape[1] <= 100:
        return
    holed = np.array(X)
    holed[::5, 0] = np.nan
    model = cache(partial(fastem.GaussianMixture(size, random_state=0).fit, holed[:20_000]))

    def in_numpy():
        filled, rows = holed.copy(), np.isnan(holed).any(axis=1)
        seen, means, covariances = holed[rows, 1:], model().means_, model().covariances_
        shares = fastem.to_sklearn(model().marginal(range(1, X.shape[1]))).predict_proba(seen)
        slopes = np.linalg.solve(covariances[:, 1:, 1:], covariances[:, 1:, :1])[..., 0]
        guesses = seen @ slopes.T + means[:, 0] - (slopes * means[:, 1:]).sum(axis=1)
        filled[rows, 0] = (shares * guesses).sum(axis=1)

    yield "GaussianMixture.impute", lambda: partial(model().impute, holed), lambda: in_numpy


def selection(X, weights, size):
    if X.size * size > 2e6:
        return
    sizes = range(1, size + 2)
    selector = fastem.MixtureSelector(sizes, "full", tol=1e-3, random_state=0, verbose=False)

    def loop():
        return [mixture.GaussianMixture(k, random_state=0).fit(X).bic(X) for k in sizes]

    yield "MixtureSelector.fit", lambda: partial(selector.fit, X), lambda: loop


def lines():
    def importing(modules):
        return lambda: partial(subprocess.check_call, [sys.executable, "-c", f"import {modules}"])

    yield "import", importing("fastem"), importing("sklearn.mixture, sklearn.decomposition")
    for table in TABLES:
        X = clusters(*table[:4], separation=5)
        np.random.default_rng(0).shuffle(X)
        X = {"Fortran": np.asfortranarray, "frame": pd.DataFrame}.get(table.form, np.asarray)(X)
        weights = 1.0 + np.arange(len(X)) % 3 if table.form == "weights" else None
        for family in (mixtures, k_means, linear, gaps, selection):
            for label, *makers in family(X, weights, table.n_components):
                yield f"{label:54} {' '.join(map(str, table)):32}", *makers


def main():
    warnings.simplefilter("ignore")
    for label, ours, theirs in lines():
        if re.search(" ".join(sys.argv[1:]), label):
            own, peer = best_time(ours(), 0.1), best_time(theirs(), 0.1, least_runs=1)
            print(f"{label:87} {own * 1e3:10.2f} ms {peer / own:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
