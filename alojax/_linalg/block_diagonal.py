"""An approximate inverse of a Hessian of K outputs, in O(K · columns) numbers.

The blocks that couple different outputs are dropped. Output k's own block is ``Σᵢ dᵢₖxᵢxᵢᵀ`` plus the penalty's. With
the mean ``μₖ = Σᵢ dᵢₖxᵢ / tₖ``, where ``tₖ = Σᵢ dᵢₖ``, it is taken to be ``diag(δₖ) + tₖμₖμₖᵀ`` in the principal axes
of X. That serves as a preconditioner, and gives approximate leverages.
"""

import numpy as np

from .._backend.arrays import Array, dot, overwrite, ratio, xp
from .._backend.lapack import eigh
from .._backend.tree import Tree, static
from .design import Design

_FREE = 1e-6
"""A column with no penalty is scaled as if it had this share of the least, so that it gets an axis of its own."""
_CANCELLED = 1e-6
"""A variance is a difference of float32 sums. It is floored at this share of the mean square."""


class Axes(Tree):
    """A design and a ridge penalty in the basis in which blocks are taken to be diagonal. All arrays are float32.

    Attributes
    ----------
    basis
        (size, size), with an axis in each row. It keeps the intercept's coordinate. None stands for the identity.
    images
        The design in that basis.
    l2
        The penalty's Hessian there, which is diagonal: (outputs, size), or one row if the outputs share it.
    """

    basis: Array | None
    images: Design
    l2: Array
    intercept: bool = static()

    @classmethod
    def of(cls, design: Design, basis: Array | None, l2: Array, intercept: bool) -> "Axes":
        design, l2 = design.in_float32(), l2.astype(np.float32)
        if basis is None:
            return cls(None, design, l2, intercept)
        return cls(basis, design.in_basis(basis).in_float32(), l2 @ (basis**2).T, intercept)

    def along(self, gradients: Array) -> Array:
        """In this basis. The last axis holds each output's coordinates in turn."""
        return gradients if self.basis is None else _rows_times(gradients, self.basis.T)

    def back(self, steps: Array) -> Array:
        """The transpose of `along`."""
        return steps if self.basis is None else _rows_times(steps, self.basis)


def principal_basis(gram: Array, l2: Array, intercept: bool) -> Array:
    """The basis of `Axes` that diagonalizes both a Gram matrix and ``diag(l2)``."""
    columns = len(l2) - intercept
    gram, l2 = gram[:columns, :columns], l2[:columns]
    squares = xp.diagonal(gram)
    least = _FREE * ratio(squares, ratio(squares, l2).max(initial=0))
    scale = xp.where(l2 > 0, l2, xp.where(least > 0, least, 1)) ** -0.5
    basis = eigh(gram * scale * scale[:, None])[1].T * scale
    return (overwrite(xp.pad(basis, (0, 1)), (-1, -1), 1) if intercept else basis).astype(np.float32)


class BlockDiagonal(Tree):
    """Arrays have a row for each output, and a column for each axis.

    Attributes
    ----------
    means
        ``μ``, with 0 for the intercept. Without an intercept it is all 0.
    inverse
        ``1/δ``, and ``1/t`` for the intercept. It is 0 for a coordinate that is held fixed.
    """

    axes: Axes
    means: Array
    inverse: Array

    @classmethod
    def of(cls, axes: Axes, d: Array, penalty: Array) -> "BlockDiagonal":
        """From the rows' curvatures, (outputs, rows), and the diagonal of the penalty's Hessian along the axes."""
        d = d.astype(np.float32)
        squares = contiguous(axes.images.squares(d))
        means, totals = xp.zeros_like(squares), squares[:, -1:]  # which are those of the column of ones
        if axes.intercept:
            means = ratio(contiguous(axes.images.transposed_times(d)), totals) * ~_is_last(squares)
        variances = xp.maximum(squares - totals * means**2, _CANCELLED * squares)
        return cls(axes, means.astype(np.float32), ratio(1, variances + penalty).astype(np.float32))

    def restricted(self, active: Array) -> "BlockDiagonal":
        """With the other coordinates held fixed. ``active`` may have a leading axis."""
        return self.replace(inverse=self.inverse * active)

    def solve(self, gradients: Array) -> Array:
        """For (..., outputs, size) along the axes. Measured from the means, the intercept is solved for alone."""
        steps = self.inverse * (gradients - self.means * gradients[..., -1:])
        return overwrite(steps, (..., -1), steps[..., -1] - dot(steps, self.means))

    def row_variances(self) -> Array:
        """(outputs, rows). ``qᵢₖ = 1/tₖ + Σⱼ (xᵢⱼ − μₖⱼ)² / δₖⱼ``."""
        images, shrunk = self.axes.images, self.means * self.inverse
        q = images.row_squares(self.inverse) - images.times(2 * shrunk) + dot(shrunk, self.means)[:, None]
        return xp.maximum(q, 0)

    def row_covariances(self, output: int, rows: np.ndarray) -> Array:
        """On the host: the matrix among some rows whose diagonal `row_variances` gives for one output."""
        images, means, inverse = self.axes.images.some_rows(rows), self.means[output], self.inverse[output]
        cross = images.times(means * inverse) - means**2 @ inverse / 2
        return images.row_gram(inverse) - cross - cross[:, None]


def contiguous(array: Array) -> Array:
    """In row-major order on the host. Products with a sparse design are not, and mixed orders are slow."""
    return array.ravel().reshape(array.shape)


def _rows_times(vectors: Array, matrix: Array) -> Array:
    """As one matrix product."""
    return (vectors.reshape(-1, len(matrix)) @ matrix).reshape(vectors.shape)


def _is_last(array: Array) -> np.ndarray:
    return np.arange(array.shape[-1]) == array.shape[-1] - 1
