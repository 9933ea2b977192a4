"""Calls from several Python threads give their own answers, and leave the process as they found it."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from numpy.testing import assert_allclose
from reference import draw, lasso, ridge
from threadpoolctl import threadpool_info, threadpool_limits

import alojax as aj
from alojax._backend.threads import serial_blas


@pytest.fixture(autouse=True)
def several_blas_threads():
    with threadpool_limits(2, "blas"):
        yield


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_is_restored_when_the_thread_that_limited_it_leaves_first():
    first, second = serial_blas(10), serial_blas(10)
    before = blas_threads()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        assert blas_threads() == {1}
        one.submit(first.__exit__, None, None, None).result()
        other.submit(second.__exit__, None, None, None).result()
        assert blas_threads() == before == {2}


@pytest.mark.thorough
def test_searches_can_run_side_by_side():
    def risk(seed):
        return jax.block_until_ready(aj.tune(lasso(), *draw((60, 30), seed=seed)).risk.value)

    expected = [risk(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        before = blas_threads()
        assert_allclose(list(pool.map(risk, range(8))), expected)
        assert blas_threads() == before


def risk_by(loss):
    return float(aj.alo(ridge(1.0, loss()), *draw()).value)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_answers_or_names_the_remedy():
    expected = risk_by(aj.losses.Squared)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_allclose(pool.apply_async(risk_by, [aj.losses.Squared]).get(60), expected)
        with pytest.raises(RuntimeError, match="spawn"):
            pool.apply_async(risk_by, [aj.losses.Huber]).get(60)
