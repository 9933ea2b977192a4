"""A ridge problem for any factors on its bands of columns, from Gram matrices that are formed once.

With the factors F, the weights W and the centred X, it decomposes ``F^-½·XᵀWX·F^-½`` or, if that is the smaller,
``W^½·X·F⁻¹·Xᵀ·W^½``, which is a sum over the bands. An eigenvalue λ has the share ``1 / (λ + anchor)`` in a `Spectrum`.
"""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, total, xp
from ..._backend.compilation import placed, program
from ..._backend.lapack import diagonal_of, eigh, gram, inverses
from ..._backend.precision import as_floats, eps
from ..._linalg.design import DenseDesign
from ..._solvers.problem import Problem
from ..._solvers.smooth.spectral import Spectrum


class BandedDesign(NamedTuple):
    """A dense design whose columns are in bands, numbered from 0. Its arrays are where the design is.

    Attributes
    ----------
    values
        (columns, rows), followed by the intercept's ones if there is one.
    labels, members
        Each column's band, and each band's columns.
    grams
        One of all columns if they are fewer than the rows, and otherwise a stack: each band's, between the rows.
    squares
        Each column's weighted sum of squares.
    """

    values: Array
    weights: Array
    labels: Array
    members: tuple[Array, ...]
    grams: Array
    squares: Array

    @classmethod
    def of(cls, problem: Problem, labels: np.ndarray) -> "BandedDesign":
        members = tuple(np.flatnonzero(labels == band) for band in range(labels.max() + 1))
        values, weights = problem.design.held, problem.weights
        return placed(cls(values, weights, labels, members, *_grams(values, weights, members)))

    def spectrum(self, factors: np.ndarray, anchor: float) -> tuple[Spectrum, Array]:
        """The spectrum, and the design in its basis."""
        return _spectrum(self, as_floats(1 / factors), as_floats(anchor))

    def through_inverse(self, penalties: Array) -> Array:
        """``X·G``, (rows, coordinates), for the inverse Hessian G under these strengths of the bands."""
        columns = self.values[: len(self.labels)]
        if self.grams.ndim == 2:
            found = columns.T @ inverses((self.grams + xp.diag(penalties[self.labels]))[None])[0]
        else:
            by_rows = xp.eye(len(self.weights)) + xp.tensordot(1 / penalties, self.grams, 1) * self.weights
            found = inverses(by_rows[None])[0] @ columns.T / penalties[self.labels]
        return xp.hstack([found, self.values[len(self.labels) :].T / total(self.weights)])


@program
def _grams(values: Array, weights: Array, members: tuple[Array, ...]) -> tuple[Array, Array]:
    """Also the squares."""
    columns = values[: sum(map(len, members))]
    if len(columns) < len(weights):
        return (found := gram(columns, weights)), diagonal_of(found)
    return xp.stack([own.T @ own for own in (values[each] for each in members)]), columns**2 @ weights


@program
def _spectrum(design: BandedDesign, reciprocals: Array, anchor: Array) -> tuple[Spectrum, Array]:
    """An intercept is the last direction of the basis."""
    values, weights, labels, _, grams, _ = design
    columns, roots, by_column = values[: len(labels)], xp.sqrt(weights), reciprocals[labels]
    by_rows = xp.tensordot(reciprocals, grams, 1) if grams.ndim == 3 else None
    matrix = grams * xp.sqrt(by_column[:, None] * by_column) if by_rows is None else by_rows * roots[:, None] * roots
    eigenvalues, vectors = eigh(matrix)
    rounding = eps() * total(diagonal_of(matrix))
    shares = 1 / (xp.maximum(eigenvalues, 0) + anchor)
    if by_rows is None:
        basis = vectors.T * xp.sqrt(shares[:, None] * by_column)
        images = basis @ columns
    else:
        # Centring and each row of weight 0 leave an eigenvalue of exactly 0, whose gain would count as rounding error.
        nulls = len(values) - len(labels) + total(1 * (weights == 0))
        shares = xp.where(xp.arange(len(shares)) < nulls, 0, shares)
        duals = vectors.T * roots * xp.where(eigenvalues > rounding, xp.sqrt(shares / eigenvalues), 0)[:, None]
        basis, images = (duals @ columns.T) * by_column, duals @ by_rows
    if len(values) > len(labels):
        level = total(weights) ** -0.5
        basis = xp.vstack([xp.pad(basis, ((0, 0), (0, 1))), level * (xp.arange(len(values)) == len(labels))])
        shares, images = xp.pad(shares, (0, 1)), xp.vstack([images, level * values[-1]])
    none = xp.zeros(0, weights.dtype)
    return Spectrum(anchor, shares, basis, DenseDesign(images**2), none, none, rounding / anchor, False), images
