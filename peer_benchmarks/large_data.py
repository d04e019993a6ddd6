"""An iteration of the same mixture from memory, from a file and on a Dask cluster."""

from asv_benchmarks.large_data import Memmap, TenMillionRows
from peer_benchmarks import best_time, print_head, print_row


def main():
    print_head("Source", "Rows", "Seconds an iteration")
    for title, kind, argument in [
        ("memory", TenMillionRows, "memory"),
        ("two Dask workers", TenMillionRows, "two Dask workers"),
        ("a memmap", Memmap, 10_000_000),
        ("a memmap", Memmap, 100_000_000),
    ]:
        (job := kind()).setup(argument)
        seconds = best_time(job.time_fit, least_runs=1) / job.model.max_iter
        print_row(title, f"{len(job.X):,}", f"{seconds:.2g}")
        job.teardown(argument)


if __name__ == "__main__":
    main()
