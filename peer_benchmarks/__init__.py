"""fastem beside other libraries: each module prints a table of docs/performance.md."""

import math
import multiprocessing
import os
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from threadpoolctl import threadpool_info

# Pinning OpenBLAS to an older processor would slow the peers. NumPy reads these on import.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)


def import_peer(name):
    """A peer's own, older OpenBLAS may take a new processor for one of 2007, and run four times too
    slowly. So it is told what NumPy's found. `python -m peer_benchmarks.machine` shows the result.
    """
    import_module("numpy")
    for library in threadpool_info():
        if library.get("architecture"):
            os.environ.setdefault("OPENBLAS_CORETYPE", library["architecture"])
    return import_module(name)


def alone(function, *arguments):
    """Call it in a process of its own, so that no library's threads are in another's way.

    The result is NaN if it needs a peer that is not installed.
    """
    context, options = multiprocessing.get_context("spawn"), ("ignore",)
    with ProcessPoolExecutor(1, context, warnings.simplefilter, options) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except ModuleNotFoundError:
            return math.nan


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|")


def times(ratio):
    """Two digits are all that a timing deserves."""
    return f"{float(f'{ratio:.2g}'):,g}\N{MULTIPLICATION SIGN}"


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
