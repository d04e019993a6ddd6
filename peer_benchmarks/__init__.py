"""fastem beside other libraries: `python -m peer_benchmarks.fits` and `.calls`."""

import os
import time

# Pinning OpenBLAS to an older processor would slow the peers. NumPy reads these on import.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)


def best_time(call, budget=1.0, least_runs=2):
    """The fastest of as many runs as fit in `budget` seconds. The first may have to compile."""
    time.sleep(0.1)  # until the last library's idle threads have stopped spinning
    times = []
    while len(times) < least_runs or (sum(times[1:]) < budget and len(times) < 50):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
