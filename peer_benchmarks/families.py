"""`StudentMixture` beside studenttmixture, and `LatentClassMixture` beside StepMix and R's poLCA.

Each library makes one default call, so a peer has one start. `Rscript` must be able to load poLCA.
A shortfall is in nats, from the best log-likelihood in its row.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

import fastem
from asv_benchmarks.data import answers, heavy_tails
from asv_benchmarks.workloads import CLASS_SIZES, STUDENT_SIZES
from peer_benchmarks import best_time, in_r, print_head, print_row, times

MOST_POLCA_ROWS = 20_000  # beyond which it takes minutes
PASSES = [(200_000, 2, 3), (200_000, 10, 8), (100_000, 32, 16)]
POLCA = """
suppressMessages(library(poLCA))
X <- as.data.frame(X + 1)
answers <- as.formula(paste0("cbind(", paste(names(X), collapse=","), ") ~ 1"))
"""


def once(model, X):
    """The seconds that a fit takes, and its log-likelihood."""
    start = time.perf_counter()
    model.fit(X)
    return time.perf_counter() - start, model.score(X) * len(X)


def ours(model, X):
    return best_time(lambda: model.fit(X), 2), model.score(X) * len(X)


def describe(shape):
    return "; ".join(f"{each:,}" for each in shape)


def report(shape, own, *peers):
    best = max(value for _, value in (own, *peers))
    cells = [f"{own[0]:.2g} ({best - own[1]:.1f})"]
    cells += [f"{times(seconds / own[0])} ({best - value:.1f})" for seconds, value in peers]
    print_row(describe(shape), *cells)


def student():
    from studenttmixture import EMStudentMixture

    print_head("Rows; features; K; df", "Seconds (shortfall)", "Lead over studenttmixture")
    for shape in STUDENT_SIZES:
        X, size = heavy_tails(*shape), shape[2]
        own = ours(fastem.StudentMixture(size, random_state=0), X)
        report(shape, own, once(EMStudentMixture(size, fixed_df=False), X))


def classes():
    from stepmix import StepMix

    print_head("Rows; columns; K; levels", "Seconds (shortfall)", "Lead over StepMix", "Over poLCA")
    for shape in CLASS_SIZES:
        X, size = answers(*shape), shape[2]
        frame = pd.DataFrame(X).astype("category")
        own = ours(fastem.LatentClassMixture(size, random_state=0), frame)
        stepmix = StepMix(size, measurement="categorical", random_state=0, progress_bar=0)
        call = f"poLCA(answers, X, nclass={size}, verbose=FALSE, calc.se=FALSE)$llik"
        polca = [in_r(X, call, 1, POLCA)] if len(X) <= MOST_POLCA_ROWS else []
        report(shape, own, once(stepmix, X), *polca)


def step_time(kind, X, size, covariance_type):
    """Of one plain iteration, some way into a fit."""
    model = kind(size, covariance_type=covariance_type, random_state=0).fit(X)
    model.set_params(warm_start=True, tol=0)
    few, many = (best_time(lambda n=n: model.set_params(max_iter=n).fit(X)) for n in (2, 12))
    return (many - few) / 10


def passes():
    """A Gaussian pass skips the components that are far from a strip, and heavy tails skip none."""
    names = "full", "tied", "diag", "spherical"
    print_head("Rows; features; K; distance", *names)
    for shape in ((*each, distance) for each in PASSES for distance in (3, 12)):
        X, kinds = (
            heavy_tails(*shape[:3], 5, shape[3]),
            (fastem.StudentMixture, fastem.GaussianMixture),
        )
        ratios = (
            np.divide(*(step_time(kind, X, shape[2], name) for kind in kinds)) for name in names
        )
        print_row(describe(shape), *(f"{each:.1f}" for each in ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["student", "classes", "passes"])
    warnings.simplefilter("ignore")
    globals()[parser.parse_args().table]()
