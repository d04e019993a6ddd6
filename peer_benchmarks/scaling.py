"""What a second thread gains at a million rows, and the share of a fit that no thread can help."""

import time
import warnings
from unittest import mock

import numba

import fastem
from asv_benchmarks.workloads import Workload
from fastem._kernels.runtime.threads import Schedule
from peer_benchmarks import best_time, print_head, print_row, times
from peer_benchmarks.peers import in_fastem

WORKLOADS = [
    Workload("full", 1_000_000, 2, 8),
    Workload("full", 1_000_000, 16, 16),
    Workload("diag", 1_000_000, 16, 16),
    Workload("k-means", 1_000_000, 16, 64),
]


def serial_share(fit):
    """On one thread, the time outside passes that are cut into more than two slabs."""
    run, shared = Schedule.run, []

    def timed(schedule, *arguments):
        start = time.perf_counter()
        run(schedule, *arguments)
        shared.append((time.perf_counter() - start) * (schedule.n_slabs > 2))

    with mock.patch.object(Schedule, "run", timed):
        whole = best_time(fit, 0, least_runs=1)
    return 1 - sum(shared) / whole


def main():
    warnings.simplefilter("ignore")
    print_head("Workload", "Start", "Gain from a second thread", "Serial share")
    for job in WORKLOADS:
        X = job.rows()
        usual = fastem.KMeans(job.n_components, random_state=0)
        if job.model != "k-means":
            usual = fastem.GaussianMixture(job.n_components, covariance_type=job.model)
        fits = {
            "given": in_fastem(job, X, job.start(X), 20),
            "default": lambda X=X, usual=usual: usual.set_params(random_state=0).fit(X),
        }
        for start, fit in fits.items():
            numba.set_num_threads(2)
            two = best_time(fit, 0)
            numba.set_num_threads(1)
            share, one = serial_share(fit), best_time(fit, 0, least_runs=1)
            print_row(job, start, times(one / two), f"{share:.1%}")


if __name__ == "__main__":
    main()
