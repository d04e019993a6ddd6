"""fastem beside other libraries: `python -m peer_benchmarks.fits` and `.calls`."""

import os
import subprocess
import tempfile
import time
from importlib import import_module
from pathlib import Path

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


_R_SCRIPT = """
set.seed(1)
X <- as.matrix(read.csv(commandArgs(TRUE)[1], header=FALSE))
{setup}
seconds <- replicate({n_runs}, system.time(value <<- {call})[3])
cat(min(seconds), format(value, digits=15))
"""


def in_r(X, call, n_runs, setup):
    """The seconds that `call` takes in R, and its value."""
    with tempfile.TemporaryDirectory() as folder:
        script, rows = Path(folder, "script.R"), Path(folder, "rows.csv")
        script.write_text(_R_SCRIPT.format(setup=setup, n_runs=n_runs, call=call))
        import_module("numpy").savetxt(rows, X, delimiter=",")
        printed = subprocess.check_output(["Rscript", script, rows], text=True)
    return tuple(map(float, printed.split()))
