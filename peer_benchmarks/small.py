"""Small default fits, many of them, and single rows, beside scikit-learn's."""

import warnings
from functools import partial

import numpy as np
from sklearn import cluster, decomposition, mixture
from sklearn.base import clone

import fastem
from asv_benchmarks.common import clusters
from asv_benchmarks.small import ManyFits, OneRow
from peer_benchmarks import best_time

SIZES = [(150, 4, 3), (1000, 2, 3), (2000, 10, 4), (5000, 3, 5)]


def pairs(size):
    yield fastem.GaussianMixture(size), mixture.GaussianMixture(size)
    yield tuple(home.BayesianGaussianMixture(n_components=size) for home in (fastem, mixture))
    yield fastem.KMeans(size), cluster.KMeans(size)
    yield fastem.SoftKMeans(size), cluster.KMeans(size)
    yield fastem.PPCA(2), decomposition.PCA(2)
    yield fastem.PPCA(1, "diagonal"), decomposition.FactorAnalysis(1)
    yield fastem.IndependentFactorAnalysis(2), decomposition.FastICA(2)


def cell(ours, theirs):
    own, peer = best_time(ours, 0.5), best_time(theirs, 0.5)
    return f"{own * 1e3:.3g} ms, {peer / own:.2g}x"


def fit_each(model, tables):
    return [clone(model).fit(X) for X in tables]


def main():
    warnings.simplefilter("ignore")
    lines = {}
    for size in SIZES:
        X = np.random.default_rng(0).permutation(clusters(*size, separation=5))
        for pair in pairs(size[2]):
            fits = (partial(model.set_params(random_state=0).fit, X) for model in pair)
            names = " beside ".join(type(model).__name__ for model in pair)
            lines.setdefault(names, []).append(cell(*fits))
    for names, cells in {"fit": map(str, SIZES), **lines}.items():
        print("|", " | ".join([names, *cells]), "|")
    for size in ManyFits.params[0]:
        (many := ManyFits()).setup(size)
        loop = partial(fit_each, mixture.GaussianMixture(size[2], random_state=0), many.tables)
        print(f"| 500 tables of {size} | {cell(partial(many.time_500_tables, size), loop)} |")
    for name in OneRow.params:
        (one := OneRow()).setup(name)
        dense = one.model.to_mixture() if hasattr(one.model, "to_mixture") else one.model
        theirs = partial(fastem.to_sklearn(dense).predict, one.row)
        print(f"| one row, {name} | {cell(partial(one.time_predict, name), theirs)} |")


if __name__ == "__main__":
    main()
