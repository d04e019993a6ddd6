import os

import numba
import numpy as np
import pytest

from fastem._kernels.runtime import processor
from fastem._kernels.runtime.elementary import exp2, exp_limit, log, vanishing_power
from fastem._kernels.runtime.simd import (
    add_totals,
    any_lane,
    fill,
    fma,
    load,
    smallest,
    store,
    total,
    where,
)


@numba.njit
def apply_exp_and_log(x, y):
    for s in range(len(x)):
        store(x, s, exp2(load(x, s) * (1 / np.log(2))))
        store(y, s, log(load(y, s)))


def test_exp_and_log_are_accurate_over_their_whole_range(dtype):
    info, lanes = np.finfo(dtype), processor.strip_rows(dtype)
    x = -np.geomspace(1e-8, -exp_limit(dtype), 500 * lanes).astype(dtype).reshape(-1, lanes)
    y = np.geomspace(1, 1e30, 500 * lanes).astype(dtype).reshape(-1, lanes)
    x[0, 0] = 0
    powers, logs = x.copy(), y.copy()
    apply_exp_and_log(powers, logs)
    assert (np.abs(powers / np.exp(x.astype(float)) - 1) <= (4 - x) * info.eps).all()
    np.testing.assert_allclose(logs, np.log(y.astype(float)), rtol=3 * info.eps)
    assert (powers[0, 0], logs[0, 0]) == (1, 0)


def test_the_vanishing_power_gives_exactly_zero(dtype):
    powers = np.ones(processor.strip_rows(dtype), dtype)
    numba.njit(lambda x: store(x, 0, exp2(fill(x, vanishing_power(x)))))(powers)
    assert not powers.any()


@numba.njit
def operate(x, out, sums):
    a, b = load(x, 0), load(x, 1)
    store(out, 0, where(a < b, fma(a, 0.1, b), 2 / b - a))
    add_totals(sums, 0, (a, b))
    return total(a), smallest(b), any_lane(a > 100), any_lane(a == a)


def test_operators_and_reductions(dtype, tolerance):
    x = np.random.default_rng(0).uniform(1, 2, (2, processor.strip_rows(dtype))).astype(dtype)
    out, sums = np.empty_like(x[0]), np.ones(2 * processor.PARTS)
    results = operate(x, out, sums)
    a, b = x.astype(float)
    assert results == (pytest.approx(a.sum(), rel=1e-14), b.min(), False, True)
    np.testing.assert_allclose(out, np.where(a < b, a * 0.1 + b, 2 / b - a), atol=tolerance)
    by_part = x.reshape(2, processor.PARTS, -1).sum(axis=2).T.ravel()
    np.testing.assert_allclose(sums, 1 + by_part, rtol=tolerance)


def test_machine_code_uses_the_registers_of_the_target_processor():
    expected = {"haswell": 32, "generic": 16}.get(os.environ.get("NUMBA_CPU_NAME"))
    assert expected in (None, processor.REGISTER_BYTES)
    x = np.ones((2, processor.strip_rows(float)))
    operate(x, x[0].copy(), np.zeros(8))
    assembly = "".join(operate.inspect_asm().values())
    assert ("zmm" in assembly) == (processor.REGISTER_BYTES == 64)
    assert ("ymm" in assembly) == (processor.REGISTER_BYTES >= 32)
