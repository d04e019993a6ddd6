"""`StudentMixture` beside studenttmixture, and `LatentClassMixture` beside StepMix and R's poLCA.

Each library makes one default call, so a peer has one start. `Rscript` must be able to load poLCA.
A shortfall is in nats, from the best log-likelihood in its row.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy import stats

import fastem
from peer_benchmarks import best_time, in_r

STUDENT = [
    (3000, 2, 3, 3),
    (10_000, 5, 4, 4),
    (100_000, 10, 6, 5),
    (100_000, 3, 5, 10),
    (500_000, 8, 5, 3),
]
CLASSES = [(2000, 12, 3, 4), (20_000, 20, 5, 4), (100_000, 12, 4, 4), (1_000_000, 12, 2, 4)]
PASSES = [(200_000, 2, 3), (200_000, 10, 8), (100_000, 32, 16)]
POLCA = """
suppressMessages(library(poLCA))
X <- as.data.frame(X + 1)
answers <- as.formula(paste0("cbind(", paste(names(X), collapse=","), ") ~ 1"))
"""


def heavy_tails(n_rows, n_features, size, df, distance=5, seed=0):
    rng, parts = np.random.default_rng(seed), []
    for count in rng.multinomial(n_rows, rng.dirichlet(np.full(size, 10))):
        root = rng.standard_normal((n_features, 2 * n_features)) / np.sqrt(2 * n_features)
        mean = rng.standard_normal(n_features) * distance / np.sqrt(n_features)
        parts.append(stats.multivariate_t(mean, root @ root.T, df).rvs(count, random_state=rng))
    return rng.permutation(np.concatenate(parts))


def answers(n_rows, n_columns, size, n_levels, seed=0):
    rng = np.random.default_rng(seed)
    classes = rng.choice(size, n_rows, p=rng.dirichlet(np.full(size, 10)))
    edges = rng.dirichlet(np.full(n_levels, 3), (n_columns, size)).cumsum(axis=2)[..., :-1]
    return np.transpose([(rng.random((n_rows, 1)) > each[classes]).sum(axis=1) for each in edges])


def once(model, X):
    """The seconds that a fit takes, and its log-likelihood."""
    start = time.perf_counter()
    model.fit(X)
    return time.perf_counter() - start, model.score(X) * len(X)


def ours(model, X):
    return best_time(lambda: model.fit(X), 2), model.score(X) * len(X)


def report(shape, own, *peers):
    best = max(value for _, value in (own, *peers))
    cells = [f"{own[0]:.2g} ({best - own[1]:.1f})"]
    cells += [f"{seconds / own[0]:.0f}x ({best - value:.1f})" for seconds, value in peers]
    print("|", " | ".join([", ".join(f"{each:,}" for each in shape), *cells]), "|", flush=True)


def student():
    from studenttmixture import EMStudentMixture

    print("| Rows, features, K, df | Seconds (shortfall) | studenttmixture |\n|---|---|---|")
    for shape in STUDENT:
        X, size = heavy_tails(*shape), shape[2]
        own = ours(fastem.StudentMixture(size, random_state=0), X)
        report(shape, own, once(EMStudentMixture(size, fixed_df=False), X))


def classes():
    from stepmix import StepMix

    print("| Rows, columns, K, levels | Seconds (shortfall) | StepMix | poLCA |\n|---|---|---|---|")
    for shape in CLASSES:
        X, size = answers(*shape), shape[2]
        frame = pd.DataFrame(X).astype("category")
        own = ours(fastem.LatentClassMixture(size, random_state=0), frame)
        stepmix = StepMix(size, measurement="categorical", random_state=0, progress_bar=0)
        call = f"poLCA(answers, X, nclass={size}, verbose=FALSE, calc.se=FALSE)$llik"
        report(shape, own, once(stepmix, X), in_r(X, call, 1, POLCA))


def step_time(kind, X, size, covariance_type):
    """Of one plain iteration, some way into a fit."""
    model = kind(size, covariance_type=covariance_type, random_state=0).fit(X)
    model.set_params(warm_start=True, tol=0)
    few, many = (best_time(lambda n=n: model.set_params(max_iter=n).fit(X)) for n in (5, 45))
    return (many - few) / 40


def passes():
    """A Gaussian pass skips the components that are far from a strip, and heavy tails skip none."""
    names = "full", "tied", "diag", "spherical"
    print("| Rows, features, K, distance |", " | ".join(names), "|\n|---|---|---|---|---|")
    for shape in ((*each, distance) for each in PASSES for distance in (3, 12)):
        X, kinds = (
            heavy_tails(*shape[:3], 5, shape[3]),
            (fastem.StudentMixture, fastem.GaussianMixture),
        )
        ratios = (
            np.divide(*(step_time(kind, X, shape[2], name) for kind in kinds)) for name in names
        )
        print(
            "|",
            ", ".join(f"{each:,}" for each in shape),
            *(f"| {each:.1f}" for each in ratios),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["student", "classes", "passes"])
    warnings.simplefilter("ignore")
    globals()[parser.parse_args().table]()
