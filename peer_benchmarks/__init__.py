"""fastem beside other libraries: `python -m peer_benchmarks.fits` and `.calls`."""

import os
import time
from importlib import import_module

from threadpoolctl import threadpool_info

# Pinning OpenBLAS to an older processor would slow the peers. NumPy reads these on import.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)


def import_faiss():
    """Its own OpenBLAS takes a new processor for an old one, so it is told what NumPy's found."""
    import_module("numpy")
    for library in threadpool_info():
        if library.get("architecture"):
            os.environ.setdefault("OPENBLAS_CORETYPE", library["architecture"])
    return import_module("faiss")


def best_time(call, budget=1.0, least_runs=2):
    """The fastest of as many runs as fit in `budget` seconds. The first may have to compile."""
    time.sleep(0.1)  # until the last library's idle threads have stopped spinning
    times = []
    while len(times) < least_runs or (sum(times[1:]) < budget and len(times) < 50):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
