"""Single passes, timed by pytest-benchmark: `python -m pytest kernel_benchmarks`."""

import numba
import numpy as np
import pytest

from asv_benchmarks.data import clusters
from asv_benchmarks.workloads import PASS_SIZES
from fastem._data.in_memory import InMemory
from fastem._kernels.runtime.processor import strip_rows
from fastem._kernels.runtime.simd import fill, fma, total
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.lloyd import Partition
from fastem._starts.seeds import plus_plus_seeds
from tests.kernels.gaussians import e_step, from_factors

pytestmark = pytest.mark.parametrize("dtype", ["float64", "float32"])
sizes = pytest.mark.parametrize("size", PASS_SIZES, ids=str)


def unit_gaussians(X, n_components, name):
    layout, n_features = LAYOUTS[name], X.shape[1]
    factors = np.zeros(layout.dimensions(n_components, n_features))
    layout.diagonal(factors)[...] = 1
    weights = np.full(n_components, 1 / n_components)
    return from_factors(name, weights, X[:n_components] / np.float64(n_features), factors)


@numba.njit(parallel=True)
def multiply_adds(like, n_threads, n_rounds):
    result = 0.0
    for _ in numba.prange(n_threads):
        result += _multiply_adds(like, n_rounds)
    return result


@numba.njit
def _multiply_adds(like, n_rounds):
    x, a, b, c, d = fill(like, like[0]), fill(like, 1), fill(like, 2), fill(like, 3), fill(like, 4)
    for _ in range(n_rounds):
        a, b, c, d = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d)
    return total(a + b + c + d)


def test_multiply_add_peak(benchmark, dtype):
    n_threads, n_rounds = numba.get_num_threads(), 2_000_000
    benchmark.extra_info["multiply_adds"] = n_threads * n_rounds * 4 * strip_rows(dtype)
    assert benchmark(multiply_adds, np.ones(1, dtype), n_threads, n_rounds) > n_rounds


@sizes
@pytest.mark.parametrize("shape", LAYOUTS)
def test_mixture_pass(benchmark, shape, size, dtype):
    X = clusters(*size, dtype)
    if shape == "full":  # a triangle to score and one to accumulate, and two vectors
        benchmark.extra_info["multiply_adds"] = size[0] * size[2] * size[1] * (size[1] + 3)
    moments = benchmark(e_step, unit_gaussians(X, size[2], shape), InMemory.of(X).pack())
    assert moments.counts.sum() == pytest.approx(len(X))


@sizes
@pytest.mark.parametrize("shape", LAYOUTS)
def test_scoring_pass(benchmark, shape, size, dtype):
    X = clusters(*size, dtype)
    assert np.isfinite(
        benchmark(unit_gaussians(X, size[2], shape).infer, X, "evidence", X.dtype)
    ).all()


@sizes
def test_packing(benchmark, size, dtype):
    block = benchmark(InMemory.of(clusters(*size, dtype)).pack, np.arange(size[0]) % size[2])
    assert block.weights.sum() == size[0]


@sizes
def test_unpruned_lloyd_pass(benchmark, size, dtype):
    rows = InMemory.of(clusters(*size, dtype))
    centres = rows.take(np.arange(size[2]))
    assert benchmark(lambda: Partition(rows, size[2]).assign(centres)).n_moved >= size[0]


@sizes
def test_seeding(benchmark, size, dtype):
    rows = InMemory.of(clusters(*size, dtype))
    assert len(set(benchmark(plus_plus_seeds, rows, size[2], np.random.RandomState(0)))) == size[2]
