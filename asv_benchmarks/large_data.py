"""The same fits from memory, from a file, and on a Dask cluster."""

import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

import fastem

from .common import _Fit
from .data import clusters

N_FEATURES, N_COMPONENTS, CHUNK_ROWS = 5, 8, 1_000_000


def five_iterations(rows):
    return fastem.GaussianMixture(
        N_COMPONENTS,
        tol=0,
        max_iter=5,
        weights_init=np.full(N_COMPONENTS, 1 / N_COMPONENTS),
        means_init=rows[:N_COMPONENTS] / 2,
        precisions_init=np.tile(np.eye(N_FEATURES), (N_COMPONENTS, 1, 1)),
    )


class Memmap(_Fit):
    """The largest file is 4 GB. Peak memory counts its pages, which the system can take back."""

    params = ([2_000_000, 10_000_000, 100_000_000],)
    param_names = ["n_rows"]
    repeat = 1

    def prepare(self, n_rows):
        self.folder = tempfile.TemporaryDirectory()
        path, rows = Path(self.folder.name, "X"), clusters(CHUNK_ROWS, N_FEATURES, N_COMPONENTS)
        with path.open("wb") as file:
            for _ in range(n_rows // CHUNK_ROWS):
                rows.tofile(file)
        return five_iterations(rows), np.memmap(path, float, "r", shape=(n_rows, N_FEATURES))

    def teardown(self, n_rows):
        del self.X
        self.folder.cleanup()


class TenMillionRows(_Fit):
    params = (["memory", "two Dask workers"],)
    param_names = ["source"]

    def prepare(self, source):
        X = clusters(10_000_000, N_FEATURES, N_COMPONENTS)
        if source == "memory":
            return five_iterations(X), X
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        self.client = Client(LocalCluster(n_workers=2, **options))
        futures = self.client.scatter(np.split(X, len(X) // CHUNK_ROWS))
        wait(futures)
        chunks = [da.from_delayed(each, (CHUNK_ROWS, N_FEATURES), float) for each in futures]
        return five_iterations(X), da.concatenate(chunks)

    def teardown(self, source):
        if source != "memory":
            self.client.shutdown()


class PartialFit:
    params = ([256, 4096],)
    param_names = ["batch_rows"]

    def setup(self, batch_rows):
        self.batches = np.split(clusters(2**17, 39, 64), 2**17 // batch_rows)
        self.model = fastem.GaussianMixture(64, covariance_type="diag", random_state=0)
        self.model.partial_fit(np.concatenate(self.batches[:16]))

    def time_pass(self, batch_rows):
        for batch in self.batches:
            self.model.partial_fit(batch)
