"""The n×n form of a wide problem. Under a diagonal quadratic penalty, the solution lies in a space of n dimensions."""

import numpy as np

from ..._backend.arrays import Array, Index, overwrite, put, ratio, stop_gradient, xp
from ..._backend.choice import on_host
from ..._backend.control import in_cached_chunks, opaque
from ..._backend.lapack import diagonal_of, gram
from ..._backend.memory import CHUNK_NUMBERS
from ..._backend.precision import LOST_DIGITS, eps
from ..._backend.tree import Tree, static
from ..._inputs.sizes import ALWAYS_FACTORED
from ..._linalg.design import Design, with_weight
from ..._linalg.factor import directions
from ...penalties._forms import Dense, Diagonal, Repeated
from ..options import Options, is_matrix_free
from ..problem import Problem


class RowSpace(Tree):
    """The subspace ``origin + inverse · Xᵀ(u @ mixing)``, which contains the penalized coordinates at any strength.

    The ``narrow`` problem is the wide one restricted to it, and is a differentiable function of the wide one. Its
    coordinates are ``u``, followed by the unpenalized coordinates ``free``.

    Attributes
    ----------
    mixing
        (rows, rows). A change of basis that makes the penalty on ``u`` a plain ridge.
    inverse
        The reciprocal of the penalty's curvature, or 0 outside the penalized part.
    accurate
        False if part of the row space was lost to rounding.
    """

    narrow: Problem
    design: Design
    origin: Array
    mixing: Array
    inverse: Array
    accurate: Array
    free: tuple[int, ...] = static()

    def lift(self, narrow: Array) -> Array:
        """Wide coordinates from narrow ones, which may have a leading axis."""
        rows, each = len(self.mixing), narrow.reshape(-1, self.narrow.design.size)
        theta = self.origin + self._spanned(each[:, :rows])
        return put(theta, (slice(None), np.array(self.free, int)), each[:, rows:]).reshape(*narrow.shape[:-1], -1)

    def project(self, theta: Array) -> Array:
        """Narrow coordinates from wide ones."""
        each = theta.reshape(-1, self.design.size)
        inside = self.design.times((self.inverse > 0) * (each - self.origin)) @ self.mixing.T
        return xp.hstack([inside, each[:, np.array(self.free, int)]]).ravel()

    def restrict(self, rows: Array) -> Array:
        """Map rows of the wide design to rows of the narrow one. This is the transpose of `lift`'s linear part."""
        inside = self.design.times(self.inverse * rows) @ self.mixing.T
        return xp.hstack([inside, rows[:, np.array(self.free, int)]])

    def escape(self, strength: Array, g: Array) -> Array:
        """Zero, but with the derivative in X of the solution's component outside the subspace.

        If rows are dependent, perturbing X adds dimensions to the subspace. ``g`` is the rows' slopes.
        """
        outside = stop_gradient(g.T - self.narrow.design.transposed_times(g.T)[..., : len(g)] @ self.mixing)
        gradient = self.design.transposed_times(outside)
        change = self.inverse * (gradient - stop_gradient(gradient))
        return (self._spanned(self.design.times(change) @ self.mixing.T) - change).ravel() * ratio(1, strength)

    def _spanned(self, u: Array) -> Array:
        return self.inverse * self.design.transposed_times(u @ self.mixing)


def is_wide(problem: Problem, options: Options) -> bool:
    """Whether the n×n form applies and p ≥ n. At p = n it is needed already, since a refit has fewer rows."""
    form = problem.form.each if isinstance(problem.form, Repeated) else problem.form
    alike = isinstance(form, Diagonal) and (problem.outputs is None or form is not problem.form)  # in all outputs
    applies = alike and not problem.interpolates and not is_matrix_free(problem, options)
    applies = applies and (not problem.hessian_free or problem.design.rows <= ALWAYS_FACTORED)
    return applies and problem.design.size >= problem.design.rows


def row_space(problem: Problem, active: Array | None = None) -> RowSpace:
    """Restrict a problem with a `Diagonal` penalty to its row space. Coordinates not ``active`` are held at 0."""
    if problem.outputs is not None:
        space = row_space(problem.first_output(), active)
        form = space.narrow.form.for_outputs(problem.outputs)
        return space.replace(narrow=space.narrow.replace(form=form, y=problem.y, offset=problem.offset))
    form, design = problem.form, problem.design
    assert isinstance(form, Diagonal)
    free = np.array(form.free, int)
    penalized = put(xp.ones(design.size, bool) if active is None else active, free, False)
    inverse = penalized / xp.where(penalized, form.l2, 1)

    used, index = with_weight(design, inverse)
    mixing, accurate = opaque(_mixing, used, inverse[index], problem.weights)
    features = _row_gram_times(used, inverse[index], mixing)
    ridge = features @ mixing.T
    matrix = xp.pad((ridge + ridge.T) / 2, (0, len(free))) + xp.diag(xp.pad(form.l2[free], (design.rows, 0)))
    # Completing the square moves a linear term into the origin.
    slope = xp.zeros(design.size) if form.slope is None else form.slope
    origin = -slope * inverse
    narrow = problem.replace(
        design=design.beside(xp.concatenate([features, design.columns(free).written_out()])),
        offset=problem.offset if form.slope is None else problem.predict(origin),
        form=Dense(matrix, xp.pad(slope[free], (design.rows, 0))),
        interpolates=True,
    )
    return RowSpace(narrow, design, origin, mixing, inverse, accurate, form.free)


def _row_gram_times(design: Design, weights: Array, vectors: Array) -> Array:
    """``X·diag(weights)·Xᵀ·v`` for each vector, by products with X, which are more accurate than its Gram matrix."""
    width = max(8 * CHUNK_NUMBERS // max(design.size, 1), 1)

    def of_chunk(index: Index) -> Array:
        return design.times(weights * design.transposed_times(vectors[index]))

    return in_cached_chunks(of_chunk, len(vectors), width)


def _row_gram_in(design: Design, weights: Array, basis: Array) -> Array:
    """``basis·X·diag(weights)·Xᵀ·basisᵀ``, as the Gram matrix of ``basis·X``, which keeps null directions null."""
    width = max(8 * CHUNK_NUMBERS // max(len(basis), 1), 1)
    if not on_host() or design.size <= width:
        return gram(design.transposed_times(basis), weights)
    formed = np.zeros((len(basis), len(basis)))
    for index in np.split(np.arange(design.size), range(width, design.size, width)):
        formed += gram(design.columns(index).transposed_times(basis), weights[index])
    return formed


def _mixing(design: Design, inverse: Array, weights: Array) -> tuple[Array, Array]:
    """`RowSpace.mixing` and `RowSpace.accurate`.

    The host omits rows of weight 0, whose directions have only the penalty's curvature, which may be tiny. JAX keeps
    them, for the derivatives in their weights.
    """
    if not on_host() or weights.all():
        return _orthonormalize(design, inverse)
    counted = np.flatnonzero(weights)
    mixing, accurate = _orthonormalize(design.some_rows(counted), inverse)
    return overwrite(np.zeros((design.rows, design.rows)), np.ix_(counted, counted), mixing), accurate


def _orthonormalize(design: Design, inverse: Array) -> tuple[Array, Array]:
    row_gram = design.row_gram(inverse)

    def formed_in(basis: Array) -> Array:
        if design.is_dense:
            return _row_gram_in(design, inverse, basis)
        # Products with a sparse design are cheaper. An entry is accurate if the direction of smaller eigenvalue is
        # multiplied by X first, unless both eigenvalues are small.
        formed = (_row_gram_times(design, inverse, basis) @ basis.T).T
        weak = np.flatnonzero(basis**2 @ diagonal_of(row_gram) > eps() ** -0.5)
        return overwrite(formed, np.ix_(weak, weak), _row_gram_in(design, inverse, basis[weak]))

    found = directions(row_gram, formed_in)
    # A column far smaller than the rest may have a component in a direction that was wrongly taken for null.
    hidden = design.transposed_times(found.probe) ** 2 > eps() * design.squares(found.scale**2)
    accurate = (found.error < LOST_DIGITS) & ~(hidden & (inverse > 0)).any()
    return xp.where(found.kept[:, None], found.basis, 0), accurate
