"""Filling the cache of compiled code ahead of time."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
from tqdm.auto import tqdm

from fastem._kernels.runtime.cache import FOLDER
from fastem._kernels.runtime.processor import PORTABLE_TARGET
from fastem._rehearsal import REHEARSALS

MODELS = tuple(REHEARSALS)
_MOST_PROCESSES = 16  # each takes up to a gigabyte


def precompile(*models: str | type, verbose: bool = True) -> Path:
    """Compile all that these models can call, on all cores, and return the cache's folder.

    The code serves any processor with the same vector instructions as this one, and needs only to
    be read. The functions of a `Family` of your own are still compiled in each process.

    Parameters
    ----------
    *models : str or class
        Estimators or their names, or "functions" for `responsibilities` and its like. By default
        all of them.
    verbose : bool, default=True
        Show a progress bar.
    """
    names = [model.__name__ if isinstance(model, type) else model for model in models or MODELS]
    if unknown := [name for name in names if name not in MODELS]:
        raise ValueError(f"Cannot precompile {unknown[0]!r}. Choose from {', '.join(MODELS)}.")
    FOLDER.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=FOLDER).close()  # a cache that cannot be written says nothing
    jobs = [(name, part) for name in dict.fromkeys(names) for part in range(len(REHEARSALS[name]))]
    pool = ThreadPoolExecutor(min(joblib.cpu_count(), _MOST_PROCESSES))
    try:
        for _ in tqdm(pool.map(_rehearse, jobs), "Compiling", len(jobs), disable=not verbose):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
    return FOLDER


def _rehearse(job: tuple[str, int]) -> None:
    """In a process of its own, since Numba chooses its processor when it is imported."""
    settings = {
        "NUMBA_CPU_NAME": PORTABLE_TARGET[0],
        "NUMBA_CPU_FEATURES": PORTABLE_TARGET[1],
        "NUMBA_CACHE_DIR": str(FOLDER.parent.absolute()),
        "OMP_NUM_THREADS": "1",  # the processes share out the cores
        "NUMBA_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    code = f"from fastem._rehearsal import rehearse; rehearse{job!r}"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(
            f"Compiling {job[0]} failed with status {done.returncode}.\n{done.stderr}"
        )
