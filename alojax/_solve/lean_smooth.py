"""The solver of `smooth` for a well-conditioned problem, compiled without the code for any other.

That halves the first call's wait and allows Hessians in float32. Where the bet is lost it gives up, so only a driver,
which can then call the general solver, may use it.
"""

import jax
import jax.numpy as jnp

from .._problem import Problem
from .optimum import Start
from .smooth import solve_smooth
from .stops import COARSE_ERROR, Stops, tolerated_error


def solve_lean(problem: Problem, start: Start) -> tuple[Stops, Start]:
    """The solution of a lean problem, with a leading axis of 1, and the start that it offers a nearby one."""
    assert problem.lean and start.root is not None
    theta, (root, error, _), converged = solve_smooth(problem, start.theta, start.root, start.cold)
    z, design = problem.predict(theta), problem.hessian_design
    q = jnp.sum((root.astype(design.dtype) @ design) ** 2, axis=0).astype(z.dtype)
    error /= tolerated_error() if problem.coarse is None else COARSE_ERROR
    stops = Stops(theta, z, *problem.derivatives(z), q, jnp.where(converged, error, jnp.inf))
    return jax.tree.map(lambda array: array[None], stops), Start(theta, root, jnp.array(False))
