"""Twenty iterations from one start, in fastem and every peer that is installed.

Prints a table of fastem's lead over the fastest peer, and draws it in docs/images/speed.png.
"""

import multiprocessing
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from asv_benchmarks.common import clusters
from peer_benchmarks import best_time, import_faiss

N_STEPS = 20
CHART = Path(__file__).parent.parent / "docs" / "images" / "speed.png"


class Workload(NamedTuple):
    model: str
    n_rows: int
    n_features: int
    n_components: int
    dtype: str = "float64"
    separation: float = 3

    def __str__(self):
        notes = ", float32" * (self.dtype == "float32") + ", apart" * (self.separation > 3)
        return f"{self.model} {self.n_rows:,} x {self.n_features}, K={self.n_components}{notes}"


WORKLOADS = [
    Workload("full", 500_000, 2, 8),
    Workload("full", 80_000, 8, 32, separation=8),
    Workload("full", 200_000, 16, 16),
    Workload("full", 200_000, 16, 16, "float32"),
    Workload("full", 200_000, 16, 16, separation=15),
    Workload("full", 100_000, 64, 8),
    Workload("diag", 130_000, 39, 64),
    Workload("diag", 200_000, 32, 64, "float32"),
    Workload("k-means", 250_000, 3, 64, "float32"),
    Workload("k-means", 1_000_000, 16, 64),
    Workload("k-means", 1_000_000, 16, 64, "float32"),
    Workload("k-means", 130_000, 39, 256, "float32"),
    Workload("k-means", 100_000, 128, 1024, "float32", 15),
]


def estimator(home, job, X, means, **options):
    size = job.n_components
    options |= {"tol": 0, "max_iter": N_STEPS}
    if job.model == "k-means":
        model = import_module(home).KMeans(size, init=means, **options)
    else:
        options |= {"weights_init": np.full(size, 1 / size), "precisions_init": units(job)}
        options |= {"means_init": means, "covariance_type": job.model, "reg_covar": 1e-6}
        model = import_module(home.replace("cluster", "mixture")).GaussianMixture(size, **options)
    return lambda: model.fit(X)


def units(job):
    one = np.eye(job.n_features) if job.model == "full" else np.ones(job.n_features)
    return np.array([one] * job.n_components, job.dtype)


def in_fastem(*given):
    return estimator("fastem", *given)


def in_scikit_learn(*given):
    return estimator("sklearn.cluster", *given)


def by_elkan(job, *given):
    return job.model == "k-means" and estimator("sklearn.cluster", job, *given, algorithm="elkan")


def in_onedal(job, X, means):
    if job.model == "k-means":
        return estimator("sklearnex.cluster", job, X, means)
    em = import_module("daal4py").em_gmm
    options = {"maxIterations": N_STEPS, "accuracyThreshold": 0.0}
    options["fptype"] = {"float32": "float", "float64": "double"}[job.dtype]
    options["covarianceStorage"] = {"full": "full", "diag": "diagonal"}[job.model]
    weights = np.full((1, len(means)), 1 / len(means), X.dtype)
    covariances = list(map(np.atleast_2d, units(job)))
    return lambda: em(len(means), **options).compute(X, weights, means, covariances)


def in_faiss(job, X, means):
    if (job.model, job.dtype) != ("k-means", "float32"):
        return None
    options = {"niter": N_STEPS, "max_points_per_centroid": len(X)}
    model = import_faiss().Kmeans(job.n_features, job.n_components, **options)
    return lambda: model.train(X, init_centroids=means)


def in_superkmeans(job, X, means):
    """It takes no start. Its shortcuts that change the result are off."""
    if (job.model, job.dtype) != ("k-means", "float32"):
        return None
    kind, options = import_module("superkmeans").SuperKMeans, {"iters": N_STEPS}
    options |= {"sampling_fraction": 1.0, "max_points_per_cluster": len(X)}
    options |= {"hierarchical": False, "early_termination": False}
    return lambda: kind(job.n_components, job.n_features, **options).train(X)


PEERS = {
    "scikit-learn": in_scikit_learn,
    "scikit-learn (Elkan)": by_elkan,
    "oneDAL": in_onedal,
    "FAISS": in_faiss,
    "SuperKMeans": in_superkmeans,
}


def seconds(library, job):
    warnings.simplefilter("ignore")
    X = clusters(*job[1:])
    np.random.default_rng(0).shuffle(X)
    try:
        fit = library(job, X, X[: job.n_components].copy())
    except ModuleNotFoundError:
        fit = None
    if not fit:
        return np.inf
    first = best_time(fit, 0, least_runs=1)
    is_hopeless = first > 8 and library is not in_fastem  # which may have been compiling
    return first if is_hopeless else min(first, best_time(fit, 1.0))


def alone(function, *arguments):
    """In a process of its own, so that no library's threads are in another's way."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def draw(leads, rivals):
    figure = Figure((8, 4.6), layout="constrained")
    axes = figure.subplots()
    colours = [{"full": "C0", "diag": "C2", "k-means": "C1"}[job.model] for job in WORKLOADS]
    bars = axes.barh(list(map(str, WORKLOADS)), leads, color=colours)
    labels = [f"{lead:.1f}x {name}" for lead, name in zip(leads, rivals, strict=True)]
    axes.bar_label(bars, labels, padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times faster than the fastest peer", xlim=(0, 1.4 * max(leads)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, dpi=110)


def main():
    print("| Workload | Seconds | Lead | Over | Lead over scikit-learn |\n|---|---|---|---|---|")
    leads, rivals = [], []
    for job in WORKLOADS:
        own = alone(seconds, in_fastem, job)
        ratios = {name: alone(seconds, library, job) / own for name, library in PEERS.items()}
        rivals.append(min(ratios, key=ratios.get))
        leads.append(ratios[rivals[-1]])
        lead, usual = f"{leads[-1]:.1f}x", f"{ratios['scikit-learn']:.1f}x"
        print(f"| {job} | {own:.3f} | {lead} | {rivals[-1]} | {usual} |", flush=True)
    print(f"\nThe geometric mean of the leads is {statistics.geometric_mean(leads):.1f}.")
    draw(leads, rivals)


if __name__ == "__main__":
    main()
