"""Come near the optimum by products with the design alone, which many problems on one design do in one matrix product.

Newton's method then needs a Hessian of each problem's own only once or twice, where it would from afar need many.
Nothing here is trusted: it only gives a start.
"""

from .._backend.arrays import Array, xp
from .._backend.control import scan, while_loop
from .._linalg.factor import Factor
from ..penalties._forms import Sparse
from .hessian import factorize
from .newton import Position, Step, minimize, point_at, relative_size, safe_curvature
from .optimum import Start
from .options import FAST
from .problem import Problem
from .proximal_gradient import Iterate, advance, at_rest
from .smooth import newton_step, stopping_for

_ITERATIONS, _PRODUCTS = 20, 30
_ROUNDS, _STEPS = 25, 16
"""Proximal steps go in rounds, since each test of whether to go on makes a GPU wait for the host."""


def warm_start(problem: Problem, theta: Array) -> Start:
    """For a regular problem. If a batch shares ``theta`` and the loss, it shares the only Gram matrix too."""
    point, warm = point_at(problem, theta), xp.array(False)
    safe = safe_curvature(problem, point.z, point.terms)
    own = problem.diagonals(point.terms.d)
    d = xp.where(own < 1e-3 * safe, safe, own)
    if isinstance(problem.form, Sparse):
        found, factor = _by_proximal_steps(problem, theta, d), None
    elif problem.quadratic:
        return Start(theta, warm)
    else:
        found, factor = _by_one_factor(problem, point, d)
    return Start(xp.where(xp.isfinite(problem.objective(found)), found, theta), warm, factor)


def _by_one_factor(problem: Problem, start: Position, d: Array) -> tuple[Array, Factor]:
    """Newton's method, with the Hessian at the start as the preconditioner throughout."""
    factor = factorize(problem, start.theta, d, FAST)

    def propose(problem: Problem, theta: Array, gradient: Array, d: Array, near: Array, memory: object) -> Step:
        direction, _ = newton_step(problem, theta, gradient, d, factor, _PRODUCTS)
        return Step(direction, problem.shift(direction), xp.zeros(()), xp.array(True), xp.array(False), None)

    return minimize(problem, start, xp.array(False), propose, None, stopping_for(FAST, _ITERATIONS))[0].theta, factor


def _by_proximal_steps(problem: Problem, theta: Array, d: Array) -> Array:
    """Until the signs settle."""
    assert isinstance(problem.form, Sparse)
    l1 = problem.strength * problem.form.l1
    curvatures = problem.design.squares(d) + problem.strength * problem.form.rest.l2

    def step(now: Iterate, _: Array) -> tuple[Iterate, None]:
        return advance(problem, now, curvatures, lambda v, steps: v - xp.clip(v, -steps * l1, steps * l1)), None

    def one_round(state: tuple[Iterate, Array, Array]) -> tuple[Iterate, Array, Array]:
        before, rounds, _ = state
        now, _ = scan(step, before, xp.arange(_STEPS))
        size = relative_size(problem, now.z, *problem.terms(now.z)[1:], now.z - before.z)
        return now, rounds + 1, (xp.sign(now.theta) == xp.sign(before.theta)).all() & (size < 1e-4)

    start = (at_rest(problem, theta), xp.zeros((), int), xp.array(False))
    return while_loop(lambda state: (state[1] < _ROUNDS) & ~state[2], one_round, start)[0].theta
