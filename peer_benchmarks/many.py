"""Many centres and wide rows: k-means of embeddings in fastem and every peer that is installed.

The rows are made up, unless a .npy file of real ones is given.
"""

import argparse

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min

import fastem
from asv_benchmarks.data import embeddings
from asv_benchmarks.workloads import Workload
from peer_benchmarks import alone, best_time, import_peer, print_head, print_row, times
from peer_benchmarks.fits import N_STEPS, race
from peer_benchmarks.peers import fastest


def faiss_default(X, size):
    model = import_peer("faiss").Kmeans(X.shape[1], size)
    model.train(X)
    return model.centroids


def fastem_default(X, size):
    return fastem.KMeans(size, random_state=0).fit(X).cluster_centers_


def superkmeans_hierarchical(X, size):
    return import_peer("superkmeans").SuperKMeans(size, X.shape[1], hierarchical=True).train(X)


def default_fit(fit, X, size):
    """Its seconds, and the inertia of its centres."""
    fit(X[: 40 * 256], 256)  # loads the compiled kernels
    found = []
    seconds = best_time(lambda: found.append(fit(X, size)), 2, least_runs=1 + (size < 4096))
    return seconds, (pairwise_distances_argmin_min(X, found[0])[1].astype(float) ** 2).sum()


def search(library, X, size, n):
    centres = fastem.KMeans(size, init=X[:size], max_iter=3).fit(X)
    if library == "fastem":
        return best_time(lambda: centres.predict(X) if n == 1 else centres.nearest(X, n))
    index = import_peer("faiss").IndexFlatL2(X.shape[1])
    index.add(centres.cluster_centers_)
    return best_time(lambda: index.search(X, n))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", help="a .npy file of embeddings")
    path = parser.parse_args().rows
    X = np.load(path).astype(np.float32) if path else embeddings(100_000, 384)
    print_head("`KMeans`", "Seconds", "Lead", "Over")
    own, leads = race(Workload("k-means", *X.shape, 1024, "float32"), X)
    rival = fastest(leads)
    print_row(f"{N_STEPS} iterations, K=1024", f"{own:.2g}", times(leads[rival]), rival)
    for call, n in ("`predict`", 1), ("`nearest(X, 10)`", 10):
        own, other = (alone(search, library, X, 1024, n) for library in ("fastem", "faiss"))
        print_row(f"{call}, K=1024", f"{own:.2g}", times(other / own), "FAISS's exact search")
    for size, name, peer in [
        (256, "FAISS's default", faiss_default),
        (1024, "FAISS's default", faiss_default),
        (8192, "SuperKMeans' hierarchical mode", superkmeans_hierarchical),
    ]:
        (own, inertia), (other, theirs) = (
            np.broadcast_to(alone(default_fit, fit, X, size), 2) for fit in (fastem_default, peer)
        )
        more = f"{name}, with {theirs / inertia - 1:.1%} more inertia"
        print_row(f"a default fit, K={size}", f"{own:.2g}", times(other / own), more)


if __name__ == "__main__":
    main()
