"""On a real Dask cluster of two worker processes."""

import os
import signal

import cloudpickle
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

import fastem
from fastem._kernels.runtime.threads import Schedule
from tests.conftest import unconverged
from tests.reference import assert_close, blobs, explicit_start, parameters, with_missing

pytestmark = unconverged

X = with_missing(blobs(20_000, 4, 3)[0], 0.01)
OPTIONS = explicit_start(np.nan_to_num(X), 3, "full") | {"tol": 0, "max_iter": 8}


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    quiet = {
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(**options, **quiet) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def rows(client):
    persisted = (da.from_array(X, chunks=(1000, -1)) + 0).persist()
    wait(persisted)
    return persisted


def test_a_fit_equals_that_in_memory_and_scoring_is_lazy(client, rows):
    weights = np.arange(len(X)) % 3
    expected = fastem.GaussianMixture(**OPTIONS).fit(X, sample_weight=weights)
    found = fastem.GaussianMixture(**OPTIONS).fit(rows, sample_weight=da.from_array(weights, 777))
    assert_close(parameters(found), parameters(expected), 1e-10)
    lazy = found.predict_proba(rows)
    found.means_ += 1  # a result that is still to be computed must not change with the model
    assert lazy.chunks == (rows.chunks[0], (3,))
    assert_close(lazy.compute(), expected.predict_proba(X), 1e-9)


def test_tasks_run_on_workers_with_one_thread_each(client, rows):
    class Census(fastem.em.Model):
        def initialize(self, data, rng):
            return []

        def e_step(self, params, block):
            return fastem.em.Statistics(
                objective=0, seen=[(os.getpid(), Schedule(999, 1e12).n_threads)]
            )

        def m_step(self, params, statistics):
            return statistics.seen

    processes, threads = zip(
        *fastem.em.fit(Census(), rows, start=[], max_iter=1).params, strict=True
    )
    assert set(processes) <= set(client.run(os.getpid).values())
    assert threads == (1,) * 20


def test_the_parameters_are_in_the_graph_only_once(client, rows):
    means = np.random.default_rng(0).normal(size=(2000, 4))
    model = fastem.GaussianMixture.from_parameters(
        np.full(2000, 1 / 2000), means, np.ones((2000, 4)), "diag"
    )
    tasks = model.predict(rows).__dask_graph__().values()
    assert sum(len(cloudpickle.dumps(task)) > means.nbytes for task in tasks) == 1


def test_a_killed_worker_changes_nothing(client, rows):
    expected, before = fastem.GaussianMixture(**OPTIONS).fit(rows), client.run(os.getpid)
    victim = before[max(before, key=lambda worker: len(client.has_what()[worker]))]

    def kill(model):
        if model.n_iter_ == 3:
            os.kill(victim, signal.SIGKILL)

    found = fastem.GaussianMixture(**OPTIONS).fit(rows, callback=kill)
    np.testing.assert_equal(parameters(found), parameters(expected))
    client.wait_for_workers(2, timeout=60)
    assert victim not in client.run(os.getpid).values()
