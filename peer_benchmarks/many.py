"""Many centres and wide rows: k-means of embeddings in fastem and every peer that is installed.

The rows are made up, unless a .npy file of real ones is given.
"""

import argparse
import warnings
from importlib import import_module

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min

import fastem
from asv_benchmarks.common import embeddings
from peer_benchmarks import best_time, import_faiss
from peer_benchmarks.fits import PEERS, Workload, alone, in_fastem


def faiss_default(X, size):
    model = import_faiss().Kmeans(X.shape[1], size)
    model.train(X)
    return model.centroids


def fastem_default(X, size):
    return fastem.KMeans(size, random_state=0).fit(X).cluster_centers_


def superkmeans_hierarchical(X, size):
    return import_module("superkmeans").SuperKMeans(size, X.shape[1], hierarchical=True).train(X)


def default_fit(fit, X, size):
    """Its seconds, and the inertia of its centres."""
    fit(X[: 40 * 256], 256)  # loads the compiled kernels
    found = []
    seconds = best_time(lambda: found.append(fit(X, size)), 2, least_runs=1 + (size < 4096))
    return seconds, (pairwise_distances_argmin_min(X, found[0])[1].astype(float) ** 2).sum()


def same_steps(library, X, size):
    fit = library(Workload("k-means", *X.shape, size, "float32"), X, X[:size].copy())
    return best_time(fit)


def search(library, X, size, n):
    centres = fastem.KMeans(size, init=X[:size], max_iter=3).fit(X)
    if library == "fastem":
        return best_time(lambda: centres.predict(X) if n == 1 else centres.nearest(X, n))
    index = import_faiss().IndexFlatL2(X.shape[1])
    index.add(centres.cluster_centers_)
    return best_time(lambda: index.search(X, n))


def quietly(function, *arguments):
    warnings.simplefilter("ignore")
    try:
        return function(*arguments)
    except ModuleNotFoundError:
        return (np.nan, np.nan) if function is default_fit else np.nan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", help="a .npy file of embeddings")
    path = parser.parse_args().rows
    X = np.load(path).astype(np.float32) if path else embeddings(100_000, 384)
    print(f"{X.shape[0]:,} x {X.shape[1]}\n\n| Call | Seconds | Lead | Over |\n|---|---|---|---|")
    peers = {name: PEERS[name] for name in ("scikit-learn", "FAISS", "SuperKMeans")}
    own = alone(quietly, same_steps, in_fastem, X, 1024)
    leads = {name: alone(quietly, same_steps, peer, X, 1024) / own for name, peer in peers.items()}
    rival = min(leads, key=lambda name: np.nan_to_num(leads[name], nan=np.inf))
    print(f"| 20 iterations, K=1024 | {own:.2f} | {leads[rival]:.1f}x | {rival} |", flush=True)
    for call, n in ("`predict`", 1), ("`nearest(X, 10)`", 10):
        own, other = (
            alone(quietly, search, library, X, 1024, n) for library in ("fastem", "faiss")
        )
        print(f"| {call}, K=1024 | {own:.3f} | {other / own:.1f}x | FAISS's exact search |")
    for size, name, peer in [
        (256, "FAISS's default", faiss_default),
        (1024, "FAISS's default", faiss_default),
        (8192, "SuperKMeans' hierarchical mode", superkmeans_hierarchical),
    ]:
        (own, inertia), (other, theirs) = (
            alone(quietly, default_fit, fit, X, size) for fit in (fastem_default, peer)
        )
        more = f"{name}, with {theirs / inertia - 1:.1%} more inertia"
        print(f"| a default fit, K={size} | {own:.2f} | {other / own:.2g}x | {more} |", flush=True)


if __name__ == "__main__":
    main()
