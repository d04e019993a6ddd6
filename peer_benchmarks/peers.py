"""For each library, a function that prepares a fit of a `Workload` from a given start.

It returns the call to time, or None if the library has no such model.
"""

import numpy as np

import fastem
from peer_benchmarks import best_time, import_peer


def _like_scikit_learn(library, job, X, start, n_steps, **options):
    model = job.estimator(start, library, tol=0, max_iter=n_steps, **options)
    return lambda: model.fit(X)


def in_fastem(*given):
    return _like_scikit_learn(fastem, *given)


def in_scikit_learn(job, *given):
    home = "sklearn.cluster" if job.model == "k-means" else "sklearn.mixture"
    return _like_scikit_learn(import_peer(home), job, *given)


def by_elkan(job, *given):
    if job.model != "k-means":
        return None
    return _like_scikit_learn(import_peer("sklearn.cluster"), job, *given, algorithm="elkan")


def in_onedal(job, X, start, n_steps):
    if job.model == "k-means":
        return _like_scikit_learn(import_peer("sklearnex.cluster"), job, X, start, n_steps)
    em = import_peer("daal4py").em_gmm
    options = {"maxIterations": n_steps, "accuracyThreshold": 0.0}
    options["fptype"] = {"float32": "float", "float64": "double"}[job.dtype]
    options["covarianceStorage"] = {"full": "full", "diag": "diagonal"}[job.model]
    weights = start.weights[None].astype(X.dtype)
    covariances = [np.atleast_2d(each).astype(X.dtype) for each in start.covariances]
    return lambda: em(job.n_components, **options).compute(X, weights, start.means, covariances)


def in_faiss(job, X, start, n_steps):
    if (job.model, job.dtype) != ("k-means", "float32"):
        return None
    options = {"niter": n_steps, "max_points_per_centroid": len(X)}
    model = import_peer("faiss").Kmeans(job.n_features, job.n_components, **options)
    return lambda: model.train(X, init_centroids=start.means)


def in_superkmeans(job, X, start, n_steps):
    """It takes no start. Its shortcuts that change the result are off."""
    if (job.model, job.dtype) != ("k-means", "float32"):
        return None
    kind, options = import_peer("superkmeans").SuperKMeans, {"iters": n_steps}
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


def seconds(library, *given):
    """The best of three runs or more; or a peer's only one, if noise could hardly matter."""
    if (fit := library(*given)) is None:
        return np.nan
    first = best_time(fit, 0, least_runs=1)
    is_slow = first > 5 and library is not in_fastem  # which may have been compiling
    return first if is_slow else min(first, best_time(fit, 1.0))


def fastest(timings):
    """The name of the peer that took the least time, of those that ran."""
    return list(timings)[np.nanargmin(list(timings.values()))]
