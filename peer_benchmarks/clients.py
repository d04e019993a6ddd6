"""Other people's programs from end to end, with and without fastem. It needs the clients extra."""

import contextlib
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd

import fastem
from asv_benchmarks.data import clusters
from peer_benchmarks import alone, best_time, print_head, print_row, times


def pyod():
    X, kind = clusters(200_000, 16, 4, separation=6), import_module("pyod.models.gmm").GMM
    return lambda: kind(4, random_state=0).fit(X).decision_function(X)


def rdt():
    frame = pd.DataFrame({"x": clusters(50_000, 1, 5, separation=8)[:, 0]})
    kind = import_module("rdt.transformers").ClusterBasedNormalizer
    return lambda: kind().fit_transform(frame, "x")


def scikit_image():
    images = np.split(clusters(100_000, 64, 32, separation=8), 100)
    feature = import_module("skimage.feature")

    def encode():
        options = {"covariance_type": "diag", "random_state": 0}
        model = feature.learn_gmm(images, n_modes=32, gm_args=options)
        return [feature.fisher_vector(each, model) for each in images]

    return encode


def hmmlearn():
    X, kind = clusters(100_000, 13, 8, separation=6), import_module("hmmlearn.hmm").GaussianHMM
    return lambda: kind(8, random_state=0).fit(X)


def imbalanced_learn(separation):
    """The rare class is two whole clusters. The program's own work depends on what is found."""
    X, is_rare = clusters(200_000, 16, 20, separation=separation), np.arange(200_000) % 20 < 2
    kind, cluster = (
        import_module("imblearn.over_sampling").KMeansSMOTE,
        import_module("sklearn.cluster"),
    )
    sampler = kind(kmeans_estimator=cluster.KMeans(20, random_state=0), random_state=0)
    return lambda: sampler.fit_resample(X, is_rare.astype(int))


PROGRAMS = {
    "PyOD's `GMM`, 200,000 x 16, K=4": pyod,
    "RDT's `ClusterBasedNormalizer`, 50,000 x 1, K=10": rdt,
    "scikit-image's `learn_gmm` and `fisher_vector`, 100,000 x 64, K=32": scikit_image,
    "hmmlearn's `GaussianHMM`, 100,000 x 13, K=8": hmmlearn,
    "imbalanced-learn's `KMeansSMOTE`, 200,000 x 16, K=20": partial(imbalanced_learn, 5),
    "the same, of clusters that are apart": partial(imbalanced_learn, 10),
}


def seconds(program, is_patched):
    with fastem.patch_sklearn() if is_patched else contextlib.nullcontext():
        return best_time(program(), least_runs=3)


def main():
    print_head("Program", "Seconds", "Gain")
    for title, program in PROGRAMS.items():
        own, usual = (alone(seconds, program, is_patched) for is_patched in (True, False))
        print_row(title, f"{own:.2g}", times(usual / own))


if __name__ == "__main__":
    main()
