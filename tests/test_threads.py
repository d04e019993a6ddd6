"""Threads, forks and the compiled cache. Each needs a process of its own."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from fastem import GaussianMixture
from fastem._kernels.runtime.threads import Schedule, fitting
from tests.reference import blobs

PRELUDE = """
    import hashlib, multiprocessing
    from concurrent.futures import ThreadPoolExecutor
    import numba, numpy as np
    from fastem import GaussianMixture, KMeans

    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 6)) + 2 * rng.integers(3, size=(60_000, 6))

    def fingerprint(shape="full", dtype="float64"):
        model = GaussianMixture(7, covariance_type=shape, random_state=0)
        data = X.astype(dtype)
        outputs = model.fit(data).covariances_, model.lower_bounds_, model.predict_proba(data)
        outputs += KMeans(40, random_state=0).fit(data).cluster_centers_,
        return hashlib.sha256(b"".join(np.array(each).tobytes() for each in outputs)).hexdigest()
"""

SMALL_FIT = """
from numba.core import event
import fastem
with event.install_recorder("numba:compile") as compiles:
    labels = fastem.KMeans(2, init=[[0], [9]]).fit([[1], [8]]).labels_
print(labels, "compiled" if compiles.buffer else "loaded")
"""


@pytest.fixture(params=["omp", "workqueue", "tbb"])
def layer(request):
    pytest.importorskip(
        {"omp": "numba.np.ufunc.omppool", "tbb": "numba.np.ufunc.tbbpool"}.get(
            request.param, "numba"
        ),
        exc_type=ImportError,
    )
    return {"NUMBA_THREADING_LAYER": request.param, "NUMBA_NUM_THREADS": "3"}


def test_the_same_bits_on_any_number_of_threads(run_python):
    code = """
    for threads in (1, 2, 7):
        numba.set_num_threads(threads)
        shapes = "full", "tied", "diag", "spherical"
        print(*(fingerprint(shape, dtype) for shape in shapes for dtype in ("f4", "f8")))
    """
    lines = run_python(PRELUDE + code, NUMBA_NUM_THREADS="7").splitlines()
    assert len(lines) == 3
    assert len(set(lines)) == 1


def test_concurrent_python_threads(run_python, layer):
    code = """
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(fingerprint, ["full"] * 8))
    print(results == {fingerprint()}, numba.threading_layer())
    """
    assert run_python(PRELUDE + code, **layer).split() == ["True", layer["NUMBA_THREADING_LAYER"]]


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_a_forked_child_and_grandchild(run_python, layer):
    code = """
    expected = fingerprint()

    def descend(generations):
        assert fingerprint() == expected
        if generations:
            context = multiprocessing.get_context("fork")
            child = context.Process(target=descend, args=[generations - 1])
            child.start()
            child.join(120)
            child.kill()
            assert child.exitcode == 0

    descend(2)
    print("done")
    """
    assert run_python(PRELUDE + code, **layer) == "done\n"


def test_a_later_process_compiles_nothing(run_python):
    code = """
    from numba.core import event
    with event.install_recorder("numba:compile") as compiles:
        fingerprint()
    print(len(compiles.buffer))
    """
    run_python(PRELUDE + code)
    assert run_python(PRELUDE + code) == "0\n"


def test_two_processes_fill_one_cold_cache(run_python, tmp_path):
    code = f"""
    import subprocess, sys
    command = [sys.executable, "-c", {SMALL_FIT!r}]
    pair = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    outputs = [each.communicate()[0] for each in pair] + [subprocess.check_output(command)]
    print(*(output.decode().strip() for output in outputs), sep=";")
    """
    printed = run_python(code, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    *pair, last = printed.strip().split(";")
    assert (min(pair), max(pair)[:5], last) == ("[0 1] compiled", "[0 1]", "[0 1] loaded")


def test_ctrl_c_stops_a_pass_part_way_and_changes_nothing(run_python):
    code = """
    import signal, numpy as np
    from fastem import GaussianMixture
    from fastem._kernels.runtime import threads

    X = np.random.default_rng(0).normal(size=(200_000, 32))
    model = GaussianMixture(64, init_params="random", refine=False, max_iter=0).fit(X[:5000])
    before, run_slabs = model.means_.copy(), threads._run_slabs

    def interrupted(closure, first, count, n_slabs, *rest):
        run_slabs(closure, first, count, n_slabs, *rest)
        if count < n_slabs:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threads._run_slabs = interrupted
    try:
        model.set_params(max_iter=1, warm_start=True).fit(X)
    except KeyboardInterrupt:
        print((model.means_ == before).all(), threads._state.pool.locked())
    """
    assert run_python(code, NUMBA_NUM_THREADS="2") == "True False\n"


def test_a_source_may_run_parallel_code_of_its_own(run_python):
    code = """
    @numba.njit(parallel=True)
    def doubled(batch):
        return 2 * batch

    def batches():
        return map(doubled, [X] * 10)

    print(GaussianMixture(7, max_iter=3, tol=0, refine=False).fit(batches).n_iter_)
    """
    threads = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "2"}
    assert run_python(PRELUDE + code, **threads) == "3\n"


def test_a_limit_on_openmp_is_respected(monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    with threadpool_limits(1), fitting():
        assert Schedule(1000, 1e10).n_threads == 1


def test_blas_gets_its_threads_back_if_the_first_fit_ends_first():
    def later():
        with fitting():
            has_begun.set()
            assert may_end.wait(20)

    before, has_begun, may_end = threadpool_info(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with fitting():
            second = pool.submit(later)
            assert has_begun.wait(20)
        may_end.set()
        second.result()
    assert threadpool_info() == before


def test_blas_gets_its_threads_back_after_overlapping_fits():
    def counts():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    before = counts()
    with fitting():
        GaussianMixture(2).fit(blobs(100, 2, 2)[0])
        assert set(counts()) <= {1}
    assert counts() == before
