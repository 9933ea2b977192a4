"""The spectrum of a ridge problem for any factors on its bands of columns, from Gram matrices that are formed once.

With the factors F, the weights W and the centred X, it decomposes ``F^-½·XᵀWX·F^-½`` or, if that is the smaller,
``W^½·X·F⁻¹·Xᵀ·W^½``, which is a sum over the bands. An eigenvalue λ has the share ``1 / (λ + anchor)`` in a `Spectrum`.
"""

import numpy as np

from .._backend.arrays import Array, total, xp
from .._backend.compilation import fetch, placed, program
from .._backend.lapack import diagonal_of, eigh, gram
from .._backend.precision import as_floats, eps
from .._linalg.design import DenseDesign
from .._solvers.problem import Problem
from .._solvers.spectral import Spectrum


class BandSpectra:
    """For a problem with a dense design and the band of each of its columns, numbered from 0.

    Attributes
    ----------
    traces
        The weighted sum of squares of each band's columns.
    """

    def __init__(self, problem: Problem, bands: np.ndarray) -> None:
        self._values, self._weights, self._bands = problem.design.held, problem.weights, bands
        self._grams = _grams(self._values, self._weights, tuple(bands.tolist()))
        self.traces = np.bincount(bands, problem.design.squares(problem.weights)[: len(bands)])

    def at(self, factors: np.ndarray, anchor: float) -> tuple[Spectrum, Array]:
        """The spectrum, and the design in its basis. Both are where the design is."""
        given = (as_floats(1 / factors), self._bands, as_floats(anchor))
        shares, basis, images, squares, error = _spectrum(self._values, self._weights, self._grams, *given)
        none = np.zeros(0, self._weights.dtype)
        return placed(Spectrum(given[2], shares, basis, DenseDesign(squares), none, none, fetch(error), False)), images


@program
def _grams(values: Array, weights: Array, bands: tuple[int, ...]) -> Array:
    """One of all columns if they are fewer than the rows, and otherwise a stack: each band's, between the rows."""
    columns = values[: len(bands)]
    if len(columns) < len(weights):
        return gram(columns, weights)
    own = (columns[np.flatnonzero(np.equal(bands, band))] for band in range(max(bands) + 1))
    return xp.stack([each.T @ each for each in own])


@program
def _spectrum(
    values: Array, weights: Array, grams: Array, reciprocals: Array, bands: Array, anchor: Array
) -> tuple[Array, ...]:
    """The shares, the basis, its images, their squares and the error. An intercept is the last of each."""
    columns, roots, by_column = values[: len(bands)], xp.sqrt(weights), reciprocals[bands]
    by_rows = xp.tensordot(reciprocals, grams, 1) if grams.ndim == 3 else None
    matrix = grams * xp.sqrt(by_column[:, None] * by_column) if by_rows is None else by_rows * roots[:, None] * roots
    eigenvalues, vectors = eigh(matrix)
    rounding = eps() * total(diagonal_of(matrix))
    shares = 1 / (xp.maximum(eigenvalues, 0) + anchor)
    if by_rows is None:
        basis = vectors.T * xp.sqrt(shares[:, None] * by_column)
        images = basis @ columns
    else:
        duals = vectors.T * roots * xp.where(eigenvalues > rounding, xp.sqrt(shares / eigenvalues), 0)[:, None]
        basis, images = (duals @ columns.T) * by_column, duals @ by_rows
    if len(values) > len(bands):
        level = total(weights) ** -0.5
        basis = xp.vstack([xp.pad(basis, ((0, 0), (0, 1))), level * (xp.arange(len(values)) == len(bands))])
        shares, images = xp.pad(shares, (0, 1)), xp.vstack([images, level * values[-1]])
    return shares, basis, images, images**2, rounding / anchor
