"""`precompile`, and what happens while kernels compile."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from numba import config
from numba.core.codegen import get_host_cpu_features

import fastem
from fastem.deployment import MODELS
from tests.estimators import CLASSES, make

COUNTED = """
from numba.core import event
import numpy as np
import fastem
with event.install_recorder("numba:compile") as compiles:
    {}
print("compiled" if compiles.buffer else "loaded")
"""
SERVE = """\
X = np.random.default_rng(1).normal(size=(300_000, 7))
    for rows in X[:99], X, np.asfortranarray(X, "f4"), (9 * X[:5000]).astype("i2"):
        fastem.KMeans(4, max_iter=5).fit(rows).predict(rows[:1])
        model = fastem.PPCA(2).fit(rows)
        model.transform(rows)
        model.score_samples([[np.nan, *rows[0, 1:]]])
"""
ONE_KERNEL = COUNTED.format("fastem.responsibilities([[0.0, 1.0]])")


def test_a_precompiled_cache_serves_a_read_only_image_on_another_processor(run_python, tmp_path):
    folder = tmp_path / "cache"
    command = [sys.executable, "-m", "fastem", "precompile", "KMeans", "PPCA"]
    cache = {"NUMBA_CACHE_DIR": str(folder)}
    done = subprocess.run(command, env=os.environ | cache, capture_output=True, text=True)
    assert (done.returncode, "100%" in done.stderr) == (0, True), done.stderr
    assert done.stdout.startswith(str(folder))
    paths = {*folder.rglob("*")}
    assert all(path.stat().st_mode & 0o004 for path in paths if path.suffix != ".lock")
    for path in (folder, *paths):
        path.chmod(0o555)
    try:
        features = config.CPU_FEATURES or get_host_cpu_features()
        other = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "HOME": "nowhere"}
        assert run_python(COUNTED.format(SERVE), **cache, **other) == "loaded\n"
        assert {*folder.rglob("*")} == paths
    finally:
        for path in (folder, *paths):
            path.chmod(0o755)


def test_rehearsals_reach_all_that_other_calls_do(run_python):
    code = f"""
    import sys, warnings
    import numpy as np
    sys.path.insert(0, {os.path.dirname(os.path.dirname(__file__))!r})
    from fastem import GaussianMixture, KMeans
    from fastem._kernels.runtime.cache import Cache
    from fastem._rehearsal import REHEARSALS, always_pooled, rehearse
    from tests.estimators import TABLE, having, make, outputs
    from tests.reference import blobs

    for name, parts in REHEARSALS.items():
        for part in range(len(parts)):
            rehearse(name, part)
    always_pooled.set(False)
    Cache.load_overload = lambda self, types, _: sys.exit(f"{{self._name[:99]}} {{types}}")
    warnings.simplefilter("ignore")
    for name in TABLE.keys() - {{"family"}}:
        for X in blobs(150, 9, 4)[0].astype("f4"), np.round(4 * blobs(40_000, 3, 4)[0]).astype(int):
            model = make(name, max_iter=20).fit(X)
            outputs(model, X)
            if name in having("NaN"):
                outputs(model, [[np.nan, *X[0, 1:]]])
    wide = np.round(9 * blobs(20_000, 140, 4)[0])
    for X in wide.astype("i1"), np.asfortranarray(wide, "f4"), wide[:, :7], np.split(wide, 4):
        for metric in "euclidean", "cosine":
            KMeans(300, metric=metric).fit(X).nearest(X, 3)
    for name in "diag", "tied":
        GaussianMixture(500, covariance_type=name).fit(wide[:, :9])
    print("complete")
    """
    assert run_python(code) == "complete\n"


def test_every_built_in_estimator_can_be_named():
    names = {type(make(name)).__name__ for name in CLASSES} - {"FamilyMixture"}
    assert {*MODELS} == {*names, "MixtureClassifier", "functions"}
    with pytest.raises(ValueError, match=r"Cannot precompile 'FamilyMixture'\. Choose from Gauss"):
        fastem.precompile("KMeans", fastem.FamilyMixture)


def test_a_folder_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    command = [sys.executable, "-m", "fastem", "precompile", "functions"]
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(command, env=os.environ | cache, capture_output=True, text=True)
    assert (done.returncode, str(tmp_path) in done.stderr) == (2, True)


def test_of_workers_that_need_a_kernel_only_one_compiles_it(run_python, tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    with ThreadPoolExecutor(3) as pool:
        printed = pool.map(lambda _: run_python(ONE_KERNEL, **cache), range(3))
    assert sorted(printed) == ["compiled\n", "loaded\n", "loaded\n"]


@pytest.mark.parametrize(
    ("prelude", "is_shown"),
    [
        ("", False),
        ("Output.isatty = lambda _: True", True),
        ("sys.modules['ipykernel'] = io", True),
    ],
    ids=["log", "terminal", "notebook"],
)
def test_one_line_says_why_the_first_call_waits(prelude, is_shown, run_python, tmp_path):
    code = f"""
    import io, sys
    import numpy as np
    import fastem
    class Output(io.StringIO): ...
    {prelude}
    sys.stderr = Output()
    for dtype in "f4", "f8":
        fastem.responsibilities(np.zeros((1, 2), dtype))
    print(sys.stderr.getvalue(), end="")
    """
    first, second = (run_python(code, NUMBA_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2))
    assert first == "fastem is compiling for some seconds. This happens once.\n" * is_shown
    assert second == ""
