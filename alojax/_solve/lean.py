"""Newton's method for a well-behaved problem, without the code for any other.

It is the general solver with a `Shortcut`, and compiles in a fraction of the time. Where the shortcut does not hold it
gives up, so only a driver, which can then call the general solver, may use it.
"""

import jax
import jax.numpy as jnp

from .._curvature.factor import factorize
from .._precision import by_precision
from .._problem import Problem
from ..penalties._base import Sparse
from .optimum import Start, gather
from .smooth import solve_smooth
from .sparse import solve_sparse, support_of
from .stops import Stops


def solve_lean(problem: Problem, start: Start) -> tuple[Stops, Start]:
    """The solution, with a leading axis of 1, and the start that it offers a nearby problem."""
    assert problem.shortcut is not None
    if isinstance(problem.form, Sparse):
        theta, converged = solve_sparse(problem, start.theta, start.cold)
        support = support_of(problem, theta)
        index = jnp.argsort(~support)[: problem.shortcut.rung]
        narrow, point, factor = gather(problem, theta, support, index), theta[index], None
    else:
        assert start.root is not None
        theta, factor, converged = solve_smooth(problem, start.theta, start.root, start.cold)
        narrow, point = problem, theta

    z = narrow.predict(point)
    g, d = narrow.derivatives(z)
    root, error, _ = factorize(narrow, point, d) if factor is None else factor
    design = narrow.coarse_design
    q = jnp.sum((root.astype(design.dtype) @ design) ** 2, axis=0).astype(z.dtype)
    # A coarse factor touches only the leverages, whose errors mostly average out of a risk.
    tolerated = by_precision(1e-7, 3e-4) if design.dtype == z.dtype else 3e-5
    stops = Stops(theta, z, g, d, q, jnp.where(converged, error / tolerated, jnp.inf))
    return jax.tree.map(lambda array: array[None], stops), Start(theta, factor and root, jnp.array(False))
