"""Calls from several Python threads give their own answers, and leave the process as they found it."""

from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from numpy.testing import assert_allclose
from reference import draw, lasso
from threadpoolctl import threadpool_info, threadpool_limits

import alojax as aj
from alojax._backend.threads import serial_blas


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_the_last_to_leave_restores_the_number_of_blas_threads():
    first, second = serial_blas(10), serial_blas(10)
    with threadpool_limits(2, "blas"):
        before = blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == before and 2 in before


@pytest.mark.thorough
def test_searches_can_run_side_by_side():
    def risk(seed):
        return jax.block_until_ready(aj.tune(lasso(), *draw((60, 30), seed=seed)).risk.value)

    expected = [risk(seed) for seed in range(8)]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = blas_threads()
        assert_allclose(list(pool.map(risk, range(8))), expected)
        assert blas_threads() == before
