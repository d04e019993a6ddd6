"""Kernels on disk: whatever is found there is the right code or a miss."""

import inspect
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest

import fastem
from fastem._kernels.runtime.cache import Cache

CALL = """
from numba.core import event
import numpy as np
import fastem
with event.install_recorder("numba:compile") as compiles:
    found = fastem.responsibilities(np.log([[1, 3]], dtype="{}"))
print(np.ravel(found[0]).round(3).astype("f2"), "compiled" if compiles.buffer else "loaded")
"""
COMPILED, LOADED = "[0.25 0.75] compiled\n", "[0.25 0.75] loaded\n"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def call(run_python, folder):
    def run(dtype="f8", prelude="", **environment):
        return run_python(prelude + CALL.format(dtype), NUMBA_CACHE_DIR=str(folder), **environment)

    return run


def test_damaged_or_swapped_entries_are_compiled_again(call, folder):
    assert call() == COMPILED
    for path in folder.glob("*/*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert call() == COMPILED
    ours = set(folder.glob("*/*.nbc"))
    assert call("f4") == COMPILED
    for path in ours:
        shutil.copy(min(set(folder.glob("*/*.nbc")) - ours), path)
    assert [call(), call()] == [COMPILED, LOADED]


def test_a_read_only_cache_is_used_and_a_full_disk_is_a_miss(call):
    no_writing = """
import pathlib
def refuse(*arguments, **options):
    raise OSError
pathlib.Path.mkdir = pathlib.Path.write_bytes = refuse
"""
    assert [call(prelude=no_writing), call(), call(prelude=no_writing)] == [COMPILED] * 2 + [LOADED]


def test_a_folder_that_cannot_be_made_is_a_miss(call, folder):
    folder.write_text("a file is in the way")
    assert call() == COMPILED


def test_processes_and_processors_may_share_a_cache(call):
    cases = [("f8", {}), ("f4", {}), ("f8", {"NUMBA_CPU_NAME": "generic"})]
    with ThreadPoolExecutor(3) as pool:
        first = list(pool.map(lambda case: call(case[0], **case[1]), cases))
    assert all(each.startswith("[0.25 0.75]") for each in first)
    assert [call(dtype, **environment) for dtype, environment in cases] == [LOADED] * 3


def test_nothing_is_written_inside_the_package(run_python, tmp_path):
    package = shutil.copytree(
        Path(fastem.__file__).parent,
        tmp_path / "fastem",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    home = {"NUMBA_CACHE_DIR": "", "HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": "home"}
    assert run_python(CALL.format("f8"), **home) == COMPILED
    assert not list(package.rglob("*.nb[ic]"))
    assert list((tmp_path / "home").rglob("*.nbc"))


def test_a_change_in_numba_is_a_clear_error():
    dispatcher = numba.njit(lambda: 0)
    del dispatcher._cache
    with pytest.raises(Exception, match="caches compiled code"):
        Cache("unused").attach(dispatcher)


def test_without_the_jit_only_a_call_fails(run_python):
    code = """
    import fastem
    try:
        fastem.KMeans(1).fit([[0.0], [1.0]])
    except RuntimeError as error:
        print(error)
    """
    assert "Unset NUMBA_DISABLE_JIT" in run_python(code, NUMBA_DISABLE_JIT="1")


@pytest.mark.parametrize("name", ["GaussianMixture", "KMeans", "PPCA", "MixtureSelector"])
def test_source_can_be_shown(name):
    assert f"class {name}(" in inspect.getsource(getattr(fastem, name))
