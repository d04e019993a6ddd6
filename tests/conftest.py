import os
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import pytest

from tests.reference import SHAPES

# For fits that are given a fixed number of iterations.
unconverged = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def peak_bytes(function, *arguments):
    function(*arguments)  # compiling allocates too
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture
def run_python(tmp_path):
    """Run code in a new process and an empty folder, and return what it printed."""

    def run(code, **environment):
        script = tmp_path / f"script_{threading.get_ident()}.py"
        script.write_text(textwrap.dedent(code), encoding="utf-8")
        done = subprocess.run(
            [sys.executable, script],
            env=os.environ | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=1200,  # against a hang: one script compiles every estimator
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
