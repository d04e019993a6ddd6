"""The selector and the bootstrap beside R's mclust, which `Rscript` must be able to load.

The tables are iris and wine, unless .npy files are given.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris, load_wine

import fastem
from peer_benchmarks import best_time, in_r, print_head, print_row, times

MCLUST = "suppressMessages(library(mclust))\n"
TWO = 'fit <- Mclust(X, G=2, modelNames="VVV", verbose=FALSE)'


def selection(X):
    return fastem.MixtureSelector(random_state=0, verbose=False).fit(X).results_["bic"].min()


def standard_error(X):
    model = fastem.GaussianMixture(2, random_state=0).fit(X)
    return fastem.bootstrap(model, X).standard_errors["weights"][0]


def statistic(X):
    return fastem.bootstrap_test(fastem.GaussianMixture(1, random_state=0), X).statistic


SELECTION = ["BIC", selection, "-max(mclustBIC(X, verbose=FALSE), na.rm=TRUE)", ""]
RESAMPLING = [
    ["a weight's error", standard_error, "sd(MclustBootstrap(fit, verbose=FALSE)$pro[, 1])", TWO],
    ["1 against 2", statistic, 'mclustBootstrapLRT(X, "VVV", maxG=1, verbose=FALSE)$obs', ""],
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, help="the first is also resampled")
    tables = {path.stem: np.load(path) for path in parser.parse_args().tables}
    tables = tables or {"iris": load_iris().data, "wine": load_wine().data}
    warnings.simplefilter("ignore")
    print_head("Table", "Figure", "fastem", "mclust", "Seconds", "Lead")
    for place, (name, X) in enumerate(tables.items()):
        for figure, ours, call, setup in [SELECTION, *(RESAMPLING if place == 0 else [])]:
            value, own = ours(X), best_time(lambda: ours(X), 3)  # noqa: B023
            seconds, theirs = in_r(X, call, 3 if len(X) < 1000 else 1, MCLUST + setup)
            values = f"{value:.7g}", f"{theirs:.7g}"
            print_row(name, figure, *values, f"{own:.2g}", times(seconds / own))


if __name__ == "__main__":
    main()
