"""Options of the solvers, and the rounding error that each method may have."""

from typing import NamedTuple

from .._backend.choice import on_host
from .._backend.precision import LOST_DIGITS, by_precision
from .._inputs.sizes import is_worth_factoring
from .._linalg.factor import Factor
from .._linalg.matrix_free import Probing
from ..penalties._forms import L1, Diagonal
from .problem import Problem

FLOAT32_ERROR = 3e-5
"""The rounding error tolerated in leverages from a float32 Hessian. It mostly averages out of a risk."""
WORTH_FLOAT32 = 1e8
"""Float32 is used for a Hessian that takes more operations than this."""


class Options(NamedTuple):
    """How to solve a problem.

    Attributes
    ----------
    fast
        Take the fast path: no fallback for a problem that is ill-conditioned, and on the host a large Hessian in
        float32. It may fail where the general solver would not, so the caller must be able to try again without it.
    exact
        Factor the Hessian whatever its size.
    ties
        Choose the solution of least norm also under a smooth loss with a smooth or ℓ1 penalty, which in JAX adds half
        to the compile time. Without it a lasso gives any solution, and a flat objective is ``SINGULAR``.
    """

    fast: bool = False
    exact: bool = False
    probing: Probing = Probing()
    ties: bool = True


GENERAL, FAST = Options(), Options(fast=True)


def tolerated_error() -> float:
    """The relative rounding error beyond which a fast path defers to the general solver."""
    return by_precision(1e-7, 3e-4)


def tie_tolerance() -> float:
    """The relative difference below which two slopes count as equal."""
    return by_precision(1e-6, 3e-4)


def allowed_error(factor: Factor, fast: bool) -> float:
    """The largest acceptable ``factor.error``."""
    if factor.is_rough:
        return FLOAT32_ERROR
    return tolerated_error() if fast and factor.is_explicit else LOST_DIGITS


def uses_float32(problem: Problem, options: Options) -> bool:
    """Whether the Hessian is formed in float32. Gradients, and so the solution, never are."""
    operations = problem.design.rows * problem.coordinates**2
    suits = problem.design.is_dense and not (problem.form.stiff or problem.loss.kinked)
    suits &= problem.coupling is None or problem.coupling.convex  # a profile's Hessian is a difference that may cancel
    return options.fast and on_host() and suits and operations > WORTH_FLOAT32


def allows_flat(problem: Problem, options: Options) -> bool:
    """Whether a smooth loss's objective may be flat at a solution, which is then chosen by `least_norm`."""
    return problem.loss.partly_linear and options.ties and (on_host() or not options.fast)


def can_be_matrix_free(problem: Problem) -> bool:
    by_rows = problem.outputs is None and problem.coupling is None and not problem.loss.kinked
    return by_rows and isinstance(problem.form, Diagonal | L1)


def is_matrix_free(problem: Problem, options: Options) -> bool:
    """Whether the Hessian is only multiplied by, and leverages are randomized."""
    design = problem.design
    wanted = options.probing.probes is not None or not is_worth_factoring(design.rows, design.size, design.entries)
    return wanted and not options.exact and on_host() and can_be_matrix_free(problem) and not problem.interpolates
