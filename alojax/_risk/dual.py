"""ALO under a transformation, from one n×n inverse: for a kernel, or for wide data under `Ridge`.

With ``K`` the kernel matrix or ``X·diag(1/factors)·Xᵀ``, the fit is ``z = Kα + b + offset``. Its coefficients solve

    g(z) + λα = 0,   Σα = 0,   whose Jacobian is   J = [DK + λI, d; 1ᵀ, 0]

where ``g`` and ``d`` are the rows' weighted derivatives. Without an intercept ``b``, the border is left out. Then
``qᵢ = ([K, 1]·J⁻¹)ᵢᵢ`` and ``1 − dᵢqᵢ = λ·J⁻¹ᵢᵢ``, so the ALO formula needs nothing else.

That takes about a tenth of the time of an orthonormal basis of the features, but keeps fewer digits, and holds only for
a convex problem and ``λ > 0``. Otherwise a branch takes the general route.
"""

from typing import NamedTuple

import jax

from .._backend.arrays import Array, ratio, total, xp
from .._backend.choice import on_host
from .._backend.control import choose, if_any, opaque
from .._backend.derivatives import implicit, with_derivative
from .._backend.lapack import cholesky, diagonal_of, plus_diagonal, solve
from .._backend.precision import LOST_DIGITS, by_precision, eps
from .._backend.sharding import is_sharded
from .._data.rows import by_row
from .._data.status import Status, flag, void_unless_ok
from .._inputs.checks import Data
from .._inputs.start import StartedModel
from .._linalg.design import DenseDesign
from .._model.kernel import Kernel, kernel_matrix
from .._model.model import Model
from .._solvers.fit import Fit, as_fit
from .._solvers.local_model import LocalModel
from .._solvers.newton import Step, Stopping, cold_start, minimize, point_at, relative_size, tolerance
from .._solvers.optimum import solve_from
from .._solvers.options import Options
from .._solvers.prepared import Prepared, prepare
from .._solvers.problem import Problem
from ..penalties._forms import Dense, Diagonal, Repeated
from .leave_out import leave_out
from .results.result import HeldOut

_LEAST_ROWS = 64
"""With fewer, the time saved is not worth compiling both routes."""
_STEPS, _PATIENCE = 50, 3


class _DualSolution(NamedTuple):
    """The result of the dual form, or of the general solver in its place."""

    fit: Fit
    predictions: Array
    fitted: Array
    leverage: Array
    curvature: Array


def has_dual_form(prepared: Prepared) -> bool:
    """Whether the call is traced, and its problem is smooth, with a kernel or with wide data under ridge."""
    problem = prepared.given
    if on_host() or problem.design.rows < _LEAST_ROWS or problem.nonsmooth or problem.coupling is not None:
        return False
    if problem.couples_outputs or is_sharded(problem.y):
        return False
    if prepared.space is None:
        return prepared.coordinates.features is not None
    return len(prepared.space.free) == problem.intercept


def in_dual_form(
    model: Model, data: Data, options: Options, prepared: Prepared, fraction: Array, held: HeldOut
) -> tuple[Fit, HeldOut]:
    """The fit, and ``held`` with its predictions, leverages and curvature replaced by those of the dual form.

    XLA then removes the general computation that made ``held`` as dead code, unless its error or covariance is used.
    """
    given, features = prepared.given, prepared.coordinates.features
    if features is None:
        l2, columns = _penalized(given), given.design.written_out()
        matrix = (columns.T * xp.pad(ratio(1, l2), (0, int(given.intercept)))) @ columns
        is_kernel = xp.asarray((l2 > 0).all())
    else:
        matrix = kernel_matrix(features.kernel, features.rows, features.rows)
        is_kernel = xp.array(True) if isinstance(features.kernel, Kernel) else opaque(_is_semidefinite, matrix)
    border = int(given.intercept)
    design = DenseDesign(xp.pad(matrix, ((0, border), (0, 0)), constant_values=1))
    problem = given.replace(design=design, form=Dense(xp.pad(matrix, (0, border))))
    solution, inverse, ignored, accurate = opaque(_solve, problem, _start_of(model, prepared))
    problem = problem.replace(ignored=ignored)

    def dual() -> _DualSolution:
        theta = implicit(
            lambda theta: _residual(problem, theta), solution, lambda v: inverse @ v, lambda v: inverse.T @ v
        )
        z, alpha = _predict(problem, theta), theta[: design.rows]
        d = problem.terms(z).d
        own = _known_inverse(_jacobian(problem, d), inverse)[:, : design.rows]
        q, slack = xp.sum(design.values * own, axis=0), problem.strength * diagonal_of(own[: design.rows])
        # Near an interpolation g and 1 − d·q are mostly rounding, so their equals −λα and λ·J⁻¹ᵢᵢ are used.
        shift = by_row(-fraction * q * problem.strength / (1 - fraction + fraction * slack), z) * alpha
        return _DualSolution(_as_fit(prepared, theta), z + shift, z, d * q, problem.mean_curvature(d))

    def general() -> _DualSolution:
        def read(local: LocalModel) -> tuple[Array, ...]:
            rows = leave_out(local, fraction)
            return rows.predictions, rows.fitted, rows.leverage, own.problem.mean_curvature(local.d)

        own = prepare(model, data, options)
        found = solve_from(own.problem, own.start, read, options)
        return _DualSolution(own.fit(found, ties=options.ties), *found.reading)

    # Reverse mode fills the residuals of the branch not taken with zeros. To keep those few, the general branch saves
    # only the results of its `opaque` calls, and recomputes the rest.
    sparing = jax.checkpoint(general, policy=lambda primitive, *_, **__: primitive.name == "custom_vmap_call")
    fit, predictions, fitted, leverage, curvature = if_any(~(accurate & is_kernel), sparing, dual)
    return fit, held._replace(predictions=predictions, fitted=fitted, leverage=leverage, curvature=curvature)


def _penalized(problem: Problem) -> Array:
    """The penalty's factor for each column."""
    form = problem.form.each if isinstance(problem.form, Repeated) else problem.form
    assert isinstance(form, Diagonal)
    return form.l2[: problem.design.size - problem.intercept]


def _is_semidefinite(matrix: Array) -> Array:
    margin = eps() ** 0.5 * diagonal_of(matrix).max()
    return xp.isfinite(cholesky(plus_diagonal(matrix, margin))).all() & (xp.abs(matrix - matrix.T).max() <= margin)


def _start_of(model: Model, prepared: Prepared) -> Array | None:
    """The predictions of the user's start."""
    if not isinstance(model, StartedModel):
        return None
    if prepared.coordinates.features is not None:
        return model.start[0] + model.start[1] + prepared.given.offset
    assert prepared.coordinates.start is not None
    return prepared.given.predict(prepared.coordinates.start)


def _as_fit(prepared: Prepared, theta: Array) -> Fit:
    problem, coordinates = prepared.given, prepared.coordinates
    alpha, border = theta[: problem.design.rows], theta[problem.design.rows :]
    if coordinates.features is None:
        coef = problem.design.transposed_times(alpha.T)[..., : problem.design.size - len(border)]
        wide = xp.concatenate([ratio(coef, _penalized(problem)), border.T], axis=-1)
        return as_fit(problem, coordinates, wide.ravel(), xp.int32(Status.OK), ties=False)
    status = flag(~coordinates.valid, Status.NOT_FINITE)
    coef, intercept = void_unless_ok(status, alpha), void_unless_ok(status, border.sum(axis=0))
    return Fit(coef, intercept, status, coordinates.features.kernel, xp.array(coordinates.features.rows))


def _predict(problem: Problem, theta: Array) -> Array:
    """``z = Kα + b + offset``, where ``theta`` is α above b, with a column for each target if there are several."""
    return problem.design.times(theta.T).T + problem.offset


def _residual(problem: Problem, theta: Array, g: Array | None = None) -> Array:
    """The two equations at the top of this file, ``(g + λα, Σα)``."""
    alpha, g = theta[: problem.design.rows], problem.slopes(_predict(problem, theta)) if g is None else g
    return xp.concatenate([g + problem.strength * alpha, alpha.sum(axis=0, keepdims=True)])[: len(theta)]


def _jacobian(problem: Problem, d: Array) -> Array:
    rows, size = problem.design.rows, problem.design.size
    upper = d[:, None] * problem.design.written_out().T + problem.strength * xp.eye(rows, size)
    return xp.concatenate([upper, 1.0 * (xp.arange(size) < rows)[None]])[:size]


@with_derivative(lambda inverse, _, changes: -inverse @ changes[0] @ inverse)
def _known_inverse(matrix: Array, inverse: Array) -> Array:
    """The ``inverse``, with the derivatives that it has as a function of the matrix."""
    return inverse


def _solve(problem: Problem, start: Array | None) -> tuple[Array, Array, Array, Array]:
    """The solution, ``J⁻¹`` there, the rows whose loss overflows, and whether the first two are accurate."""
    rows, size = problem.design.rows, problem.design.size
    theta = xp.zeros((size, *problem.offset.shape[1:])) if problem.quadratic else _by_newton(problem, start)
    jacobian = _jacobian(problem, d := problem.terms(_predict(problem, theta)).d)
    inverse = solve(jacobian, xp.eye(size))
    theta -= inverse @ _residual(problem, theta)
    step, z = inverse @ _residual(problem, theta), _predict(problem, theta)
    values, g, _ = problem.terms(z)
    converged = relative_size(problem, z, g, d, problem.design.times(step.T).T) < tolerance()

    # To first order, rounding changes J⁻¹ᵢᵢ by eps·‖J‖ times the norms of its row and its column.
    block = inverse[:rows, :rows]
    norms = xp.abs(jacobian[:rows, :rows]).sum(axis=1).max() * xp.sqrt(total(block**2) * total(block.T**2))
    accurate = (eps() * norms < by_precision(1e-8, LOST_DIGITS) * diagonal_of(block)).all()
    convex = (d >= 0).all() & (problem.strength > 0)
    # A row of weight 0 is masked only if its loss overflows, so that its weight keeps a derivative.
    ignored = problem.ignored & ~xp.isfinite(problem.loss.terms(problem.y, z, problem.outputs, False).values)
    return theta - step, inverse, ignored, converged & accurate & convex & xp.isfinite(total(values))


def _by_newton(problem: Problem, start: Array | None) -> Array:
    """The solution for a loss that is not quadratic, by Newton's method from the predictions ``start``, if any."""

    def propose(problem: Problem, theta: Array, gradient: Array, d: Array, near: Array, memory: None) -> Step:
        direction = -solve(_jacobian(problem, d), _residual(problem, theta))
        return Step(direction, problem.shift(direction), xp.zeros(()), xp.array(True), xp.array(False), None)

    theta, cold = cold_start(problem), xp.array(True)
    if start is not None:
        # The start's coefficients may belong to another kernel, so take a Newton step from its predictions instead.
        _, g, d = problem.terms(start)
        linearized = _residual(problem, xp.zeros_like(theta), g + d * (problem.offset - start))
        warm = -solve(_jacobian(problem, d), linearized)
        cold = ~(problem.objective(warm) < problem.objective(theta))
        theta = choose(cold, theta, warm)
    stopping = Stopping(tolerance(), _STEPS, _PATIENCE)
    return minimize(problem, point_at(problem, theta), cold, propose, None, stopping)[0].theta
