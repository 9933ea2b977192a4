"""Representations of ``G``, the inverse of a Hessian, and the computation of its square root."""

import abc
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

from .._backend.arrays import Array, Index, anywhere, dot, greatest, greatest_of_each, total, xp
from .._backend.choice import on_host
from .._backend.compilation import program
from .._backend.control import if_needed
from .._backend.lapack import cholesky, diagonal_of, eigh, plus_diagonal, triangular_inverse
from .._backend.memory import CHUNK_NUMBERS
from .._backend.precision import LOST_DIGITS, as_floats, eps
from .._backend.tree import Tree, memoized, static
from .design import Design
from .device_design import in_held_chunks, is_indexed_on_device


class Probed(Protocol):
    """Estimates of ``qᵢ = xᵢᵀGxᵢ`` from ``count`` random probes."""

    count: int

    def row_variances(self) -> Array:
        """(1 + batches, rows). ``qᵢ`` from all the probes, and then without each batch."""
        ...


class Factor(Tree, abc.ABC):
    """``G`` as a product of three maps: ``G·v = unwhiten(finish(whiten(v)))``. `unwhiten` is the transpose of `whiten`.

    If ``G = BᵀB`` is known, `whiten` multiplies by B and `finish` is the identity. Otherwise `finish` is the whole
    solve.

    Attributes
    ----------
    error
        An estimate of the relative rounding error in the predictions and leverages that come from it.
    definite
        False if some direction that moves the predictions has no curvature, or a negative one.
    """

    error: Array
    definite: Array

    @abc.abstractmethod
    def whiten(self, vectors: Array) -> Array: ...

    @abc.abstractmethod
    def finish(self, white: Array) -> Array: ...

    @abc.abstractmethod
    def unwhiten(self, steps: Array) -> Array: ...

    @abc.abstractmethod
    def whiten_rows(self, design: Design, rows: Index) -> Array:
        """(rows, outputs, coordinates). `whiten` of some rows of a design, for each output that the factor spans."""

    @abc.abstractmethod
    def variances(self) -> Array:
        """The diagonal of ``G``."""

    def solve(self, vectors: Array) -> Array:
        return self.unwhiten(self.finish(self.whiten(vectors)))

    def whitener(self, design: Design) -> Callable[[Index], Array]:
        """`whiten_rows` for a `program` to call. The result stays on the device, and may be zero-padded."""
        return functools.partial(self.whiten_rows, design)

    def row_variances(self, design: Design) -> Array:
        """``qᵢ = xᵢᵀGxᵢ`` for each row of the design, for a Hessian of one output. It has no derivatives."""
        return self.block_variances(design, 1)[:, 0, 0]

    def block_variances(self, design: Design, outputs: int) -> Array:
        """(rows, K, K). ``XᵢGXᵢᵀ`` for each row, for a Hessian of K outputs. It has no derivatives."""
        whitened = self.whitener(design)

        def of_rows(rows: Index) -> Array:
            white = whitened(rows)
            return _inner_products(white, self.finish(white))

        width = CHUNK_NUMBERS // 4 // max(outputs**2 * design.size, 1)
        return as_floats(in_held_chunks(design, of_rows, design.rows, width))

    @property
    def is_explicit(self) -> bool:
        """Whether it has a `basis`. A solve is then two matrix products, and otherwise iterative."""
        return False

    @property
    def is_rough(self) -> bool:
        """Whether the Hessian was formed in float32, though the call computes in float64."""
        return False

    @property
    def widest_batch(self) -> int | None:
        """How many systems are best solved at once, if memory is not the limit."""
        return None

    def basis(self) -> Array:
        """A matrix B with ``G = BᵀB``. Its nonzero rows are orthonormal in the inner product of the Hessian."""
        raise TypeError(f"A {type(self).__name__} is not explicit, and has no basis.")

    def is_singular(self) -> Array:
        """Whether the Hessian is known to be singular, so that `solve` returns the solution of least norm."""
        return xp.array(False)

    def probes(self) -> Probed | None:
        """The random probes, if `row_variances` come from those."""
        return None

    def as_preconditioner(self) -> Self:
        """This factor, for solves that need few digits."""
        return self

    def on_support(self, active: Array) -> Self:
        """This factor, with a mask of the columns of X that it covers. Random probes are drawn per column of X."""
        return self


@program
def _inner_products(left: Array, right: Array) -> Array:
    return left @ right.mT


class RootFactor(Factor):
    """``G = rootᵀ·root``. If the Hessian is singular, this is the inverse that gives solutions of least norm.

    Attributes
    ----------
    root
        (coordinates, coordinates). A vector of K times that length holds K outputs that share this factor.
    float32
        Whether the Hessian was formed in float32. Products with the design then use float32 too.
    """

    root: Array
    float32: bool = static(default=False)
    is_explicit = True

    def whiten(self, vectors: Array) -> Array:
        if vectors.shape == self.root.shape[1:]:
            return self.root @ vectors  # XLA compiles this much faster than a product with the transpose
        return (by_output(vectors, len(self.root)) @ self.root.T).reshape(vectors.shape)

    def finish(self, white: Array) -> Array:
        return white

    def unwhiten(self, steps: Array) -> Array:
        return (by_output(steps, len(self.root)) @ self.root).reshape(steps.shape)

    def whiten_rows(self, design: Design, rows: Index) -> Array:
        design, root = self._in_precision(design).some_rows(rows), self._root_by_output(design)
        if on_host() and root.shape[1] > 1:
            return (design.written_out().T @ self._by_column(root.shape[1])).reshape(design.rows, *root.shape[1::-1])
        return design.times(root).T

    def whitener(self, design: Design) -> Callable[[Index], Array]:
        held = self._in_precision(design)
        return held.row_images(self._root_by_output(design)) if is_indexed_on_device(held) else super().whitener(design)

    def variances(self) -> Array:
        return xp.sum(self.root**2, axis=0)

    def row_variances(self, design: Design) -> Array:
        return self._in_precision(design).row_norms(self._rough_root()).astype(self.root.dtype)

    @property
    def is_rough(self) -> bool:
        return self.float32

    def basis(self) -> Array:
        return self.root

    def is_singular(self) -> Array:
        return ~xp.all(self.root.any(axis=1))

    def _in_precision(self, design: Design) -> Design:
        return design.in_float32() if self.float32 else design

    @memoized
    def _rough_root(self) -> Array:
        return self.root.astype(np.float32) if self.float32 else self.root

    def _root_by_output(self, design: Design) -> Array:
        """The root, reshaped to (coordinates, outputs, columns)."""
        side = len(self.root)
        return self._rough_root().reshape(side, side // design.size if design.size else 1, design.size)

    @memoized
    def _by_column(self, outputs: int) -> Array:
        """The root as (columns, outputs · coordinates), so that ``X @`` it is contiguous for each row."""
        side = len(self.root)
        return self._rough_root().T.reshape(outputs, -1, side).swapaxes(0, 1).reshape(-1, outputs * side)


def by_output(vectors: Array, side: int) -> Array:
    """``vectors`` reshaped to rows of length ``side``: one for each vector and each output that shares a factor."""
    is_one_output = vectors.ndim <= 2 and vectors.shape[-1] == side
    return vectors if is_one_output or not side else vectors.reshape(-1, side)


def exact_factor(root: Array) -> RootFactor:
    """The factor of a root whose error the caller has already checked."""
    return RootFactor(xp.zeros(()), xp.array(True), root)


def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix scaled to a unit diagonal, and the scales. Empty rows are left as they are."""
    diagonal = xp.abs(diagonal_of(matrix))
    scale = xp.where(diagonal == 0, 1, diagonal) ** -0.5
    scaled = matrix * scale[..., None, :]
    scaled *= scale[..., None]
    return scaled, scale


def by_cholesky(matrix: Array, rounding: float) -> tuple[Array, Array, Array]:
    """A root B with ``BᵀB = matrix⁻¹``, its relative error, and the scales of `equilibrate`.

    The error is ``rounding · maxⱼ matrixⱼⱼ·(matrix⁻¹)ⱼⱼ``. Zero rows are skipped. The matrix may have a leading axis.
    """
    empty = diagonal_of(matrix) == 0
    scaled, scale = equilibrate(matrix)
    inverse = triangular_inverse(cholesky(plus_diagonal(scaled, empty)))
    error = rounding * greatest_of_each(xp.einsum("...ij,...ij->...j", inverse, inverse))
    return inverse * xp.where(empty, 0, scale)[..., None, :], error, scale


class Directions(NamedTuple):
    """A basis that diagonalizes a symmetric matrix H.

    Attributes
    ----------
    basis, kept
        Rows b with ``bᵀHb = ±1`` where ``kept``. The other rows span the numerical null space.
    negative, error
        Whether H has a negative eigenvalue, and the estimated relative rounding error.
    scale, probe
        The scales of `equilibrate`, and a generic null vector with ``‖probe / scale‖ = 1``, or 0 if there is none.
    """

    basis: Array
    kept: Array
    negative: Array
    error: Array
    scale: Array
    probe: Array


_NEAR_ROUNDING = 100
"""An eigenvalue below this multiple of the eigenvalues' rounding error counts as tiny."""

PenaltyKind = Literal["plain", "dense", "stiff"]
"""How rounding affects a penalty's Hessian. ``"plain"`` is diagonal. The null space of a ``"dense"`` one arises by
cancellation, and may intersect the design's. ``"stiff"`` is a Moreau envelope, whose huge entries leave noise in its
null space."""


def directions(
    matrix: Array, formed_in: Callable[[Array], Array], penalty: Array | None = None, kind: PenaltyKind = "plain"
) -> Directions:
    """Diagonalize ``matrix = XᵀDX + penalty`` as accurately as an SVD of the design would, for D of any sign.

    A first eigendecomposition resolves eigenvalues down to eps, and gives a rough basis B. ``formed_in(B)`` recomputes
    ``(XBᵀ)ᵀD(XBᵀ)`` from the design, and a second eigendecomposition then resolves them down to eps².
    """
    scaled, scale = equilibrate(matrix)
    values, vectors = eigh(scaled)
    floor = 2 * eps() * greatest(xp.abs(values), 1)
    rough = (vectors * xp.maximum(xp.abs(values), floor) ** -0.5).T * scale

    whole = by_design = formed_in(rough)
    if penalty is not None and kind == "plain":
        whole = _without_null_space(by_design, rough @ penalty @ rough.T, xp.abs(values) < _NEAR_ROUNDING * floor)
    elif penalty is not None:
        whole = by_design + through_root(penalty, rough)
    values, vectors = eigh(whole)
    rotated, negligible = vectors.T @ rough, 32 * eps() * len(values) ** 0.5
    if kind == "dense":
        assert penalty is not None
        negligible += LOST_DIGITS * eps() * rotated**2 @ xp.abs(diagonal_of(penalty))
    elif kind == "stiff":
        in_null_space = xp.abs(xp.vecdot(vectors.T @ by_design, vectors.T)) <= negligible + LOST_DIGITS * xp.abs(values)
        negligible += in_null_space * (4 * eps() * rotated**2 @ scale**-2)
    kept = ~(xp.abs(values) <= negligible)  # keeps NaN, so that a failure propagates
    basis = xp.where(kept, xp.abs(values) ** -0.5, 1)[:, None] * rotated

    # The design's rounding enters through its singular values, but a dense penalty's through its eigenvalues.
    squares = xp.where(kept[:, None], basis**2, 0)
    by_penalty = 0 if penalty is None or kind == "stiff" else greatest(dot(squares, xp.abs(diagonal_of(penalty))))
    error = eps() * (xp.sqrt(greatest(dot(squares, scale**-2), 1)) + by_penalty)
    probe = generic_vector(~kept) @ basis
    probe /= xp.where(anywhere(~kept), xp.sqrt(total((probe / scale) ** 2)), 1)
    return Directions(basis, kept, anywhere(kept & (values < 0)), error, scale, probe)


def _without_null_space(by_design: Array, by_penalty: Array, tiny: Array) -> Array:
    """``by_design + by_penalty``, less the ``tiny`` directions in the design's null space, as one-hot columns have.

    A step along one would be rounding error divided by a tiny penalty. `least_norm_root` treats them exactly instead.
    """
    in_null_space = xp.abs(diagonal_of(by_design)) <= 32 * eps() + LOST_DIGITS**2 * diagonal_of(by_penalty)
    kept = ~(tiny & in_null_space)
    return xp.where(kept & kept[:, None], by_design + by_penalty, 0)


def least_norm_root(found: Directions, weights: Array) -> Array:
    """The root whose solutions minimize ``Σ weights·θ²``: the kept directions, made orthogonal to the null space."""

    def projected() -> Array:
        least = -greatest(xp.where(weights > 0, -weights, -np.inf), -1)
        metric = xp.sqrt(xp.where(weights > 0, weights, least * eps() ** 0.5))
        # Zero the entries of null vectors that are only rounding error, which a small scale would magnify.
        parts = xp.abs(found.basis / found.scale)
        real = found.kept[:, None] | (parts > eps() ** 0.75 * parts.max(axis=1, keepdims=True, initial=0))
        # With the null directions first, the leading columns of Q span them.
        q, _ = xp.linalg.qr((found.basis * real * metric)[xp.argsort(found.kept, stable=True)].T)
        null = xp.where(xp.arange(len(q)) < total(1 * ~found.kept), q, 0)
        root = xp.where(found.kept[:, None], found.basis, 0)
        return root - ((root * metric) @ null) @ null.T / metric

    return if_needed(~found.kept, projected, lambda: found.basis)


def through_root(matrix: Array, basis: Array) -> Array:
    """``basis @ matrix @ basis.T``, by an eigendecomposition whose negligible eigenvalues are set to exactly 0."""
    scaled, scale = equilibrate(matrix)
    values, vectors = eigh((scaled + scaled.T) / 2)
    rotated = (basis / scale * (diagonal_of(matrix) != 0)) @ vectors
    rounding = 8 * eps() * len(values) ** 0.5 * xp.abs(values).max()
    return (rotated * xp.where(xp.abs(values) <= rounding, 0, values)) @ rotated.T


def generic_vector(mask: Array) -> Array:
    """A fixed pseudo-random vector on ``mask``, which is unlikely to be orthogonal to any direction of the data."""
    return xp.where(mask, np.cos(np.arange(len(mask))), 0)
