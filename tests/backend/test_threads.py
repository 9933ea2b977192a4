"""Calls from several Python threads give their own answers, and leave the process as they found it."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from numpy.testing import assert_allclose
from reference import draw, lasso, ridge
from threadpoolctl import threadpool_info

import alojax as aj
from alojax._backend.threads import serial_blas


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def leave_in_the_order_of_entering():
    first, second = serial_blas(10), serial_blas(10)
    before = blas_threads()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        assert blas_threads() == {1}
        one.submit(first.__exit__, None, None, None).result()
        other.submit(second.__exit__, None, None, None).result()
        assert blas_threads() == before


def search_side_by_side():
    def risk(seed):
        return jax.block_until_ready(aj.tune(lasso(), *draw((60, 30), seed=seed)).risk.value)

    expected = [risk(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        before = blas_threads()
        assert_allclose(list(pool.map(risk, range(8))), expected)
        assert blas_threads() == before


@pytest.mark.parametrize(
    "check", [leave_in_the_order_of_entering, pytest.param(search_side_by_side, marks=pytest.mark.thorough)]
)
def test_threads_restore_the_number_of_blas_threads(check):
    """In a process of its own, since the suite has only one BLAS thread."""
    settings = {"OPENBLAS_NUM_THREADS": "2", "JAX_ENABLE_X64": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"import test_threads; test_threads.{check.__name__}()"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | settings, timeout=300)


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
