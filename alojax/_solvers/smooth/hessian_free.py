"""A problem with too many outputs to form its Hessian, so that solvers use only Hessian–vector products."""

from typing import Any

import jax
import numpy as np

from ..._backend.arrays import Array, Index, ratio, totals, xp
from ..._backend.choice import accelerator, on_host
from ..._backend.compilation import placed, program
from ..._backend.control import opaque
from ..._backend.rows import over_rows
from ..._backend.tree import memoized
from ..._inputs.checks import Data
from ..._inputs.sizes import MOST_AXES, is_hessian_free
from ..._linalg.block_diagonal import Axes, BlockDiagonal, contiguous, principal_basis
from ..._linalg.design import DenseDesign
from ..._linalg.device_design import DeviceDesign
from ..._model.loss import Loss, LossTerms
from ..._model.model import Model
from ...penalties._forms import L1, Diagonal, Form, Repeated, Structured
from ...penalties._terms import L1Norm
from ..problem import Problem, SoftmaxProblem

_TIE, _LEAST_LOG_ODDS = 1e-5, -50
CACHED_NUMBERS, _LEAST_ROWS = 2**18, 256
"""The host works on arrays of so many numbers at a time, if they then have so many rows."""
_COLOURS = 32
"""The diagonal of a row's curvature is read from at most so many products with it."""


class HessianFree(SoftmaxProblem):
    """A `Problem` that never forms the K×K Hessian of a row's loss.

    Its ``d`` is (rows, K), and holds what a product with that Hessian needs: the weighted probabilities for a softmax,
    and otherwise ``z`` itself.

    An ℓ1 penalty is an `L1` form of all the coordinates.

    Attributes
    ----------
    axes
        Once it is `ready`, the basis in which conjugate gradients run.
    """

    axes: Axes | None = None

    @property
    def hessian_free(self) -> bool:
        return True

    @property
    def uses_nonlinear_cg(self) -> bool:
        """Whether `nonlinear_cg` is used. On an accelerator it would add a fifth to the time of compiling."""
        return self.loss.softmax and not isinstance(self.form, L1) and accelerator() is None

    def shift(self, direction: Array) -> Array:
        """Laid out by output in memory, as `by_output` coefficients are. Sums over a row's outputs are then quick."""
        return contiguous(super().shift(direction).mT).mT

    def terms(self, z: Array, curvature: bool = True) -> LossTerms:
        def of_rows(rows: Index) -> tuple[Array, Array]:
            some = self.replace(y=self.y[rows], weights=self.weights[..., rows], ignored=self.ignored[..., rows])
            return Problem.terms(some, z[..., rows, :], curvature=False)[:2]

        if not on_host() or z.size <= CACHED_NUMBERS:
            values, g = of_rows(slice(None))
        else:
            # A loss makes several temporary arrays, which then stay small.
            leading, (count, outputs) = np.broadcast_shapes(z.shape[:-2], self.weights.shape[:-1]), z.shape[-2:]
            values, g = np.empty((*leading, count)), np.empty((*leading, outputs, count)).mT
            width = max(CACHED_NUMBERS * count // g.size, _LEAST_ROWS)
            for rows in (slice(start, start + width) for start in range(0, count, width)):
                values[..., rows], g[..., rows, :] = of_rows(rows)
        return LossTerms(values, g, self.curvature_at(z) if curvature else g)

    def curvature_at(self, z: Array) -> Array:
        """``d``, in the precision of the weights. The floor avoids subnormal numbers, on which a CPU is slow."""
        if not self.loss.softmax:
            return z
        log_odds = (z.mT - z.mT.max(axis=-2, keepdims=True)).astype(self.weights.dtype, copy=False)
        odds = xp.exp(log_odds.clip(_LEAST_LOG_ODDS, 0))
        return (odds * (self.weights / odds.sum(axis=-2))[..., None, :]).mT

    def curvature_given(self, z: Array, g: Array) -> Array:
        """`curvature_at` from the slopes ``g = weights · (probabilities − labels)``, which saves a softmax."""
        if not self.loss.softmax:
            return z
        return (g.T + self.weights * self.labels().T).T

    def curvature_times(self, d: Any, shift: Array) -> Array:
        if self.loss.softmax:
            return super().curvature_times(d, shift)
        return self._weighted(over_rows(_curvature_times, self.loss, self.y, d, shift, axes=(self.y.ndim - 1, 1, 1)))

    def diagonals(self, d: Any) -> Array:
        if self.loss.softmax:
            return xp.maximum(super().diagonals(d).mT, 0).mT
        return xp.abs(self._weighted(over_rows(_diagonal, self.loss, self.y, d, axes=(self.y.ndim - 1, 1))))

    def noise(self, z: Array, diagonals: Array) -> Array:
        """About ``Σ g²/d``, the scale for tolerances on the Newton decrement. For a softmax, that is ``Σ d``."""
        (curvature,) = totals(diagonals.mT.sum(axis=-2))
        return curvature if self.loss.softmax else ratio(xp.abs(self.slopes(z)).sum(axis=(-2, -1)) ** 2, curvature)

    def by_output(self, theta: Array) -> Array:
        """(..., outputs, size)."""
        return theta.reshape(*theta.shape[:-1], self.offset.shape[1], self.design.size)

    def along_axes(self) -> "HessianFree":
        """The smooth part in the coordinates of the ``axes`` and in float32, for products with the Hessian."""
        assert self.axes is not None
        l2, weights, strength = self.axes.l2, _in_float32(self.weights), _in_float32(xp.asarray(self.strength))
        form = Diagonal(xp.broadcast_to(l2, (self.offset.shape[1], l2.shape[1])).ravel())
        return self.replace(design=self.axes.images, form=form, weights=weights, strength=strength)

    def approximate_inverse(self, diagonals: Array) -> BlockDiagonal:
        """A block-diagonal preconditioner, from the `diagonals` of the rows' Hessians, or a batch's mean of those."""
        assert self.axes is not None
        d = diagonals.mT.reshape(-1, *diagonals.mT.shape[-2:])
        return BlockDiagonal.of(
            self.axes, d[0] if len(d) == 1 else d.mean(axis=0), xp.mean(self.strength) * self.axes.l2
        )

    def sliding_columns(self) -> Array:
        """The columns in which adding one number to all K coefficients changes the ℓ1 term, and nothing else."""
        return self.loss.shift_invariant & self._is_penalized() & ~self.ridge().any(axis=0)

    def slid(self, theta: Array, least_norm: bool = False) -> Array:
        """``theta`` less the weighted median of each of the `sliding_columns`, which minimizes the ℓ1 term.

        If the medians form an interval, an end is taken, so that a coefficient is 0. With ``least_norm``, the point
        nearest the mean is.
        """
        if not (isinstance(self.form, L1) and self.loss.shift_invariant):
            return theta
        each = self.by_output(theta)
        order = xp.argsort(each, axis=-2)
        ascending = xp.take_along_axis(each, order, -2)
        below = xp.take_along_axis(xp.broadcast_to(self.by_output(self.form.l1), each.shape), order, -2).cumsum(axis=-2)
        low, high = (
            xp.take_along_axis(ascending, xp.argmax(below > half * below[..., -1:, :], axis=-2, keepdims=True), -2)
            for half in (0.5 - _TIE, 0.5 + _TIE)
        )
        nearer = xp.where(xp.abs(low) <= xp.abs(high), low, high)
        median = xp.clip(each.mean(axis=-2, keepdims=True), low, high) if least_norm else nearer
        return (each - self.sliding_columns() * median).reshape(theta.shape)

    def gauge_columns(self) -> Array:
        """The columns in which adding one number to all K coefficients changes nothing: all unpenalized ones."""
        return super().gauge_columns() if isinstance(self.form, Repeated) else ~self._is_penalized()

    @memoized
    def _is_penalized(self) -> Array:
        """For each column, in any output."""
        l1 = self.by_output(self.form.l1) if isinstance(self.form, L1) else 0
        return xp.any(self.ridge() + l1, axis=0)

    def ridge(self) -> Array:
        """The diagonal of the penalty's Hessian: (outputs, size), or one row if the outputs share it."""
        if isinstance(self.form, Repeated):
            return self.form.each.diagonal(xp.zeros(self.design.size))[None]
        return self.by_output(self.form.diagonal(xp.zeros(self.coordinates)))

    def _weighted(self, values: Array) -> Array:
        return xp.where(self.ignored[..., None], 0, self.weights[..., None] * values).astype(self.weights.dtype)


def by_cost(problem: Problem, model: Model, data: Data) -> Problem:
    """A model's problem as posed, or as a `HessianFree` one if that is the cheaper."""
    if not is_hessian_free(model, data.X.shape, data.outputs):
        return problem
    return HessianFree(**vars(problem.replace(form=_flattened(problem.form, problem))))


def _flattened(form: Form, problem: Problem) -> Form:
    if not isinstance(form, Structured):
        return form
    assert isinstance(form.term, L1Norm)
    l1 = xp.broadcast_to(form.term.by_output, (form.columns, problem.outputs))
    l1 = xp.pad(l1.T, ((0, 0), (0, int(problem.intercept)))).ravel()
    return L1(Diagonal(form.rest.diagonal(xp.zeros_like(l1))), l1, has_ridge=False)


def ready(problem: HessianFree) -> HessianFree:
    """The problem as its solvers need it: with its ``axes``, and with its arrays on the design's device."""
    design, is_constant = problem.design, isinstance(problem.offset, np.ndarray) and not problem.offset.any()
    rotates = design.size <= MOST_AXES and isinstance(problem.form, Repeated) and not design.is_sparse
    l2, gram = problem.ridge(), design.whole_gram if on_host() else design.gram
    basis = opaque(principal_basis, gram(problem.weights), l2[0], problem.intercept) if rotates else None
    problem = problem.replace(offset=np.array(problem.offset[:1])) if is_constant else problem
    if on_host() and isinstance(problem.form, Repeated):
        problem = problem.replace(form=Repeated(Diagonal(l2[0]), problem.form.outputs))  # a row space's is `Dense`
    if design.is_dense:
        problem = problem.replace(design=DenseDesign(design.held))
    if isinstance(design, DeviceDesign):
        problem, basis = problem.replace(y=placed(problem.y), offset=placed(problem.offset)), placed(basis)
    return problem.replace(axes=_axes_of(problem.design, basis, l2, problem.intercept))


_axes_of = program(Axes.of)


def _in_float32(array: Array) -> Array:
    return array.astype(np.float32)


def _curvature_times(loss: Loss, y: Array, z: Array, shift: Array) -> Array:
    return jax.jvp(lambda z: jax.grad(loss.of_row, 1)(y, z), (z,), (shift.astype(z.dtype),))[1]


def _diagonal(loss: Loss, y: Array, z: Array) -> Array:
    """The diagonal of a row's Hessian, by probing (Bekas et al. 2007). It is exact up to `_COLOURS` outputs."""
    colours = np.arange(len(z)) % _COLOURS == np.arange(min(len(z), _COLOURS))[:, None]
    probes = colours * np.random.default_rng(0).choice([-1.0, 1.0], len(z))
    return (probes * jax.vmap(lambda probe: _curvature_times(loss, y, z, probe))(probes)).sum(axis=0)
