"""What a new process pays: for the import, and for compiling or loading the kernels."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from peer_benchmarks import best_time, print_head, print_row

FIRST_CALL = """
import time, numpy, fastem
X = numpy.random.default_rng(0).normal(size=({n_rows}, 4))
began = time.perf_counter()
fastem.{name}(4, random_state=0).fit(X).predict(X)
print(time.perf_counter() - began)
"""
IMPORTS = ["sklearn.cluster, sklearn.mixture", "sklearn.cluster, sklearn.mixture, numba", "fastem"]


def python(cache, *arguments):
    """Bytecode is kept, as it is for any installed package."""
    settings = {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | settings)


def main():
    print_head("Call", "Seconds with an empty cache", "In a later process")
    for modules in IMPORTS:
        seconds = best_time(partial(python, "", "-c", f"import {modules}"), 0, least_runs=8)
        print_row(f"Python, and `import {modules}`", "", f"{seconds:.2g}")
    for name, n_rows in ("KMeans", 150), ("GaussianMixture", 150), ("GaussianMixture", 200_000):
        with tempfile.TemporaryDirectory() as cache:
            code = FIRST_CALL.format(name=name, n_rows=n_rows)
            cold, warm = (float(python(cache, "-c", code)) for _ in range(2))
        print_row(f"a default `{name}` of {n_rows:,} rows", f"{cold:.0f}", f"{warm:.2g}")
    with tempfile.TemporaryDirectory() as cache:
        seconds = best_time(partial(python, cache, "-m", "fastem", "precompile"), 0, least_runs=1)
        size = sum(path.stat().st_size for path in Path(cache).rglob("*.nbc"))
    print_row(f"`precompile`, which writes {size / 1e6:.0f} MB", f"{seconds:.0f}", "")


if __name__ == "__main__":
    main()
