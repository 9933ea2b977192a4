"""A problem's Hessian, for any number of outputs, and its factor."""

import numpy as np

from .._backend.arrays import Array, anywhere, gather, greatest, stop_gradient, total, xp
from .._backend.choice import on_host
from .._backend.control import accumulate, cond, if_needed, map_in_turn
from .._backend.lapack import diagonal_of
from .._backend.memory import CHUNK_NUMBERS
from .._backend.precision import LOST_DIGITS, by_precision, eps, working_dtype
from .._inputs.sizes import ALWAYS_FACTORED
from .._linalg.device_design import DeviceDesign
from .._linalg.factor import Factor, PenaltyKind, RootFactor, by_cholesky, directions, generic_vector, least_norm_root
from .._linalg.hessian_solver import Hessian
from .._linalg.matrix_free import FORCING, MatrixFreeFactor, concave_rows
from ..penalties._forms import Diagonal, Repeated
from .options import GENERAL, Options, is_matrix_free, uses_float32
from .problem import Problem


def factorize(problem: Problem, theta: Array, d: Array, options: Options = GENERAL) -> Factor:
    """Factor the Hessian at ``theta``: by Cholesky if that keeps enough digits, and otherwise by `directions`."""
    if problem.shares_factor:
        return factorize(problem.first_output(), theta[: problem.design.size], d, options)
    if is_matrix_free(problem, options):
        return matrix_free_factor(problem, d, options)
    float32 = uses_float32(problem, options)
    limits = np.finfo(np.float32 if float32 else working_dtype())
    by_loss = loss_hessian(problem.replace(design=problem.design.in_float32()) if float32 else problem, d)
    hessian = problem.form.added_to(by_loss, theta, problem.strength)
    root, error, scale = by_cholesky(hessian, float(limits.eps))

    # A zero row of the Hessian is harmless if its column of X is 0 too, but not if the loss is flat there or
    # underflows.
    def has_flat_column() -> Array:
        return anywhere((_effective_shift(problem, generic_vector(empty)) != 0) & problem.by_row(problem.weights > 0))

    empty = diagonal_of(hessian) == 0
    sound = ~(if_needed(empty, has_flat_column, lambda: np.False_) | anywhere(scale**-2 < limits.tiny / limits.eps))
    if options.fast:
        return RootFactor(xp.where(sound, error, np.inf), sound & xp.isfinite(error), root, float32)
    return cond(
        sound & (error < by_precision(1e-10, 3e-5)),
        lambda: RootFactor(error, xp.array(True), root),
        lambda: _by_directions(problem, theta, d, hessian, options.ties),
    )


def _by_directions(problem: Problem, theta: Array, d: Array, hessian: Array, ties: bool) -> RootFactor:
    """The factor of an ill-conditioned Hessian. Its solves have least norm; on an ℓ1 support, only if ``ties``."""
    penalty = problem.strength * problem.form.hessian(theta)
    found = directions(hessian, lambda basis: loss_hessian_in(problem, d, basis), penalty, _kind_of_penalty(problem))
    largest = greatest(problem.design.squares(problem.weights) * found.scale.reshape(-1, problem.design.size) ** 2)
    moved = _effective_shift(problem, found.probe)
    moved -= moved.mean(axis=1, keepdims=True) if problem.loss.shift_invariant else 0
    flat = total((problem.by_row(problem.weights) * moved**2).ravel()) > eps() * largest
    if not ties and isinstance(problem.form, Diagonal) and problem.form.slope is not None:
        return RootFactor(found.error, ~flat & ~found.negative, xp.where(found.kept[:, None], found.basis, 0))
    weights = diagonal_of(penalty) if problem.form.stiff else problem.form.diagonal(theta)
    if problem.form.stiff:
        weights = xp.where(weights * found.scale**2 > 64 * eps(), weights, 0)  # the rest is rounding
    return RootFactor(found.error, ~flat & ~found.negative, least_norm_root(found, weights))


def _effective_shift(problem: Problem, direction: Array) -> Array:
    """The change in the predictions, less any constant that shared parameters absorb."""
    shift = problem.shift(direction)
    return shift if problem.coupling is None else problem.coupling.seen(shift, problem.weights)


def _kind_of_penalty(problem: Problem) -> PenaltyKind:
    form = problem.form.each if isinstance(problem.form, Repeated) else problem.form
    if form.stiff:
        return "stiff"
    return "plain" if isinstance(form, Diagonal) or problem.interpolates else "dense"


def large_hessian(problem: Problem, d: Array, options: Options, known: Hessian | None = None) -> Hessian:
    """The `Hessian` at the curvatures ``d``. A ``known`` one is reused, with any factor, if they have not changed."""
    assert isinstance(problem.form, Diagonal)
    if known is not None and np.array_equal(known.d, d):
        return known
    may_factor, is_easy = options.probing.probes is None, known is None or known.is_easy
    return Hessian(problem.design, d, problem.strength * problem.form.l2, may_factor, is_easy)


def matrix_free_factor(problem: Problem, d: Array, options: Options, known: Hessian | None = None) -> MatrixFreeFactor:
    """The unpenalized columns are checked for dependence by Cholesky, since conjugate gradients would not detect it."""
    form, hessian = problem.form, large_hessian(problem, d, options, known)
    assert isinstance(form, Diagonal)
    penalized = hessian.l2 > 0 if form.slope is None else (hessian.l2 > 0) | (problem.strength * form.slope != 0)
    free = np.flatnonzero(~penalized & (hessian.diagonal > 0))
    definite = (
        len(free) <= ALWAYS_FACTORED and by_cholesky(problem.design.columns(free).gram(d), eps())[1] < LOST_DIGITS
    )
    return MatrixFreeFactor(np.array(FORCING**2), np.array(definite), hessian, concave_rows(d), options.probing)


def loss_hessian(problem: Problem, d: Array) -> Array:
    """(coordinates, coordinates), from the rows' curvatures."""
    design, outputs = problem.design, problem.outputs
    if outputs is None:
        return problem.gram(design, d)
    if not problem.has_blocks:
        return xp.kron(xp.eye(outputs), design.gram(d))
    pairs, places = np.triu_indices(outputs), np.zeros((outputs, outputs), int)
    places[pairs] = places.T[pairs] = np.arange(len(pairs[0]))
    blocks = map_in_turn(design.gram, d[:, pairs[0], pairs[1]].T)[places]
    hessian = blocks.transpose(0, 2, 1, 3).reshape(problem.coordinates, problem.coordinates)
    if not problem.loss.shift_invariant:
        return hessian
    return hessian + xp.tile(xp.diag(gauge_curvatures(problem, d)), (outputs, outputs))


def gauge_curvatures(problem: Problem, d: Array) -> Array:
    """For each column, an artificial curvature along its *gauge* direction, which adds one number to all its outputs.

    A shift-invariant loss has a gradient of 0 there, so this changes no step, but it keeps the Hessian nonsingular.
    """
    traces = stop_gradient(problem.diagonals(d).sum(axis=-1))
    return problem.gauge_columns() * problem.design.squares(traces) / d.shape[-1] ** 2


def loss_hessian_in(problem: Problem, d: Array, basis: Array) -> Array:
    """``B·loss_hessian·Bᵀ`` for ``B = basis``. It is formed from ``XBᵀ``, which is more accurate."""

    def of_rows(part: Problem, d: Array) -> Array:
        if part.outputs is None:
            return part.gram(part.design.in_basis(basis), d)
        rotated = part.shift(basis)
        if part.loss.shift_invariant:
            rotated -= rotated.mean(axis=-1, keepdims=True)  # otherwise rounding in d would appear as curvature
        return xp.tensordot(part.curvature_times(d, rotated), rotated, ((1, 2), (1, 2)))

    def of_chunk(number: Array) -> tuple[Array, None]:
        index = number * width + xp.arange(width)
        return of_rows(
            problem.replace(design=problem.design.some_rows(xp.minimum(index, rows - 1))), gather(d, index)
        ), None

    rows, width = len(problem.y), max(2 * CHUNK_NUMBERS // max(len(basis) * (problem.outputs or 1), 1), 1)
    # A device has room for another array of the design's size, and chunks would gather sharded rows.
    at_once = problem.outputs is None and (not on_host() or isinstance(problem.design, DeviceDesign))
    if width >= rows or problem.coupling or at_once:
        return of_rows(problem, d)
    return accumulate(of_chunk, xp.zeros((len(basis),) * 2), -(-rows // width))[0]


def loss_diagonal(problem: Problem, d: Array) -> Array:
    """The diagonal of `loss_hessian`, without any coupling."""
    if problem.coupling is not None:
        return problem.design.squares(problem.diagonals(d))
    if not problem.has_blocks:
        return xp.tile(problem.design.squares(d), problem.outputs or 1)
    return problem.design.squares(xp.diagonal(d, axis1=1, axis2=2).T).ravel()
