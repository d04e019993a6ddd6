"""Every public call beside its nearest peer, on awkward shapes; and last, a table of the leads.

An argument keeps only the lines that match it as a regular expression, such as "KMeans.*120011".
"""

import re
import sys
import warnings
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn import cluster, decomposition, discriminant_analysis, mixture
from sklearn.base import clone
from sklearn.metrics.pairwise import euclidean_distances

import fastem
from asv_benchmarks.data import hide, shuffled_clusters
from peer_benchmarks import best_time, import_peer, print_head, print_row, times

LARGE = 100_000  # rows


class Table(NamedTuple):
    n_rows: int
    n_features: int
    n_components: int
    dtype: str = "float64"
    form: str = "C"


TABLES = [
    Table(130, 4, 3),
    Table(900, 2, 4, "float32"),
    Table(4001, 9, 6, form="frame"),
    Table(15_013, 300, 8, "float32"),
    Table(110_017, 1, 3),
    Table(120_011, 6, 4, "float32", "Fortran"),
    Table(100_019, 45, 6),
    Table(140_009, 19, 11, form="weights"),
    Table(180_001, 8, 14, form="frame"),
    Table(130_003, 12, 700, "float32"),
    Table(3_000_017, 3, 3, "float32"),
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
    if size > 100:
        return
    for name, shape in (
        *(("GaussianMixture", shape) for shape in ("full", "tied", "diag", "spherical")),
        ("BayesianGaussianMixture", "full"),
    ):
        label = f"{name}[{shape}]"
        options = {"n_components": size, "random_state": 0, "covariance_type": shape}
        options |= {"max_iter": 10, "tol": 1e-3} if "Bayes" in name else {}
        ours, theirs = (getattr(home, name)(**options) for home in (fastem, mixture))
        yield from fitting(label, ours, theirs, X, weights)
        if shape in ("full", "diag"):
            fitted = cache(partial(quickly_fitted, ours, X))
            methods = "predict", "predict_proba", "score_samples"
            methods += ("sample", "bic") * ("Bayes" not in name)
            yield from scoring(label, fitted, converted(fitted), X, *methods)


def quickly_fitted(model, X):
    return clone(model).set_params(max_iter=5, random_state=0).fit(X[:10_000])


def other_mixtures(X, weights, size):
    """Student-t's and mixtures with gaps are beside scikit-learn's Gaussians of complete rows."""
    if size > 100 or X.shape[1] > 100:
        return
    gaussians = cache(partial(quickly_fitted, fastem.GaussianMixture(size), X))
    students = cache(partial(quickly_fitted, fastem.StudentMixture(size), X))
    methods = "predict_proba", "score_samples", "sample"
    yield from scoring("StudentMixture", students, converted(gaussians), X, *methods)
    holed, complete = cache(lambda: hide(np.array(X), 0.03)), converted(gaussians)
    yield (
        "GaussianMixture.score_samples, 3% missing",
        lambda: partial(gaussians().score_samples, holed()),
        lambda: partial(complete().score_samples, X),
    )
    y = cache(lambda: gaussians().predict(X))
    ours = fastem.MixtureClassifier(fastem.GaussianMixture())
    theirs = discriminant_analysis.QuadraticDiscriminantAnalysis(tol=0)
    yield "MixtureClassifier.fit", *(lambda m=m: partial(m.fit, X, y()) for m in (ours, theirs))
    fitted = (cache(lambda model=model: model.fit(X, y())) for model in (ours, theirs))
    yield from scoring("MixtureClassifier", *fitted, X, "predict_proba")


def latent_classes(X, weights, size):
    """Beside StepMix, which takes a long time on a million rows."""
    if size > 100 or X.shape[1] > 100 or len(X) > 1e6:
        return
    codes = (np.asarray(X).round().clip(-2, 1) + 2).astype(int)
    ours = cache(partial(quickly_fitted, fastem.LatentClassMixture(size, "categorical"), codes))

    @cache
    def theirs():
        options = {"measurement": "categorical", "progress_bar": 0}
        return quickly_fitted(import_peer("stepmix").StepMix(size, **options), codes)

    yield from scoring(
        "LatentClassMixture", ours, theirs, codes, "predict_proba", "score", "sample"
    )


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
    if X.size < 2e6:
        analyses = fastem.PPCA(n_sources, "diagonal"), decomposition.FactorAnalysis(n_sources)
        yield from fitting("PPCA[diagonal]", *analyses, X, weights)
    if size > 100 or X.shape[1] > 100:
        return
    for model in (
        fastem.MixtureOfPPCA(size, n_sources),
        fastem.MixtureSourcePPCA(n_sources, size),
        fastem.IndependentFactorAnalysis(min(3, n_sources), 2),
    ):
        own = cache(partial(quickly_fitted, model, X))
        dense = converted(lambda own=own: own().to_mixture())
        methods = "predict_proba", "score_samples", "sample"
        yield from scoring(type(model).__name__, own, dense, X, *methods)


def gaps(X, weights, size):
    if size > 100 or not 1 < X.shape[1] <= 100:
        return
    holed = np.array(X)
    holed[::5, 0] = np.nan
    model = cache(partial(quickly_fitted, fastem.GaussianMixture(size), holed))

    def in_numpy():
        filled, rows = holed.copy(), np.isnan(holed).any(axis=1)
        seen, means, covariances = holed[rows, 1:], model().means_, model().covariances_
        shares = fastem.to_sklearn(model().marginal(range(1, X.shape[1]))).predict_proba(seen)
        slopes = np.linalg.solve(covariances[:, 1:, 1:], covariances[:, 1:, :1])[..., 0]
        guesses = seen @ slopes.T + means[:, 0] - (slopes * means[:, 1:]).sum(axis=1)
        filled[rows, 0] = (shares * guesses).sum(axis=1)

    yield "GaussianMixture.impute", lambda: partial(model().impute, holed), lambda: in_numpy


def selection(X, weights, size):
    if X.size * size > 1e6:
        return
    sizes = range(1, size + 2)
    selector = fastem.MixtureSelector(sizes, "full", tol=1e-3, random_state=0, verbose=False)

    def loop():
        return [mixture.GaussianMixture(k, random_state=0).fit(X).bic(X) for k in sizes]

    yield "MixtureSelector.fit", lambda: partial(selector.fit, X), lambda: loop


def lines():
    for table in TABLES:
        X = shuffled_clusters(*table[:4], separation=5)
        forms = {"Fortran": np.asfortranarray, "frame": lambda X: pd.DataFrame(X).add_prefix("x")}
        X = forms.get(table.form, np.asarray)(X)
        weights = 1.0 + np.arange(len(X)) % 3 if table.form == "weights" else None
        for family in (mixtures, other_mixtures, latent_classes, k_means, linear, gaps, selection):
            for label, *makers in family(X, weights, table.n_components):
                yield label, table, *makers


def span(leads):
    if len(leads) < 2:
        return "".join(map(times, leads))
    return f"{times(leads.min())} to {times(leads.max())} ({times(leads.median())})"


def main():
    warnings.simplefilter("ignore")
    found = []
    for label, table, ours, theirs in lines():
        line = f"{label:48} {' '.join(map(str, table)):32}"
        if re.search(" ".join(sys.argv[1:]), line):
            own, peer = best_time(ours(), 0.1), best_time(theirs(), 0.1, least_runs=1)
            print(f"{line} {own * 1e3:10.2f} ms {peer / own:7.1f}x", flush=True)
            found.append((label, table.n_rows >= LARGE, peer / own))
    frame = pd.DataFrame(found, columns=["call", "is_large", "lead"])
    print_head("Call", f"Under {LARGE:,} rows", f"From {LARGE:,} rows")
    for call, own in frame.groupby("call", sort=False):
        print_row(call, span(own.lead[~own.is_large]), span(own.lead[own.is_large]))
    small, large = frame.lead[~frame.is_large], frame.lead[frame.is_large]
    print(f"\nOf {len(small)} small calls, {sum(small < 1)} are slower than the peer's.")
    print(
        f"Of {len(large)} large ones, {sum(large < 1)} are, and {sum(large < 3)} lead by under 3."
    )


if __name__ == "__main__":
    main()
