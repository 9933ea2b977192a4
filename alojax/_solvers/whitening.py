"""Coordinates in which a quadratic penalty is a plain ridge, in NumPy."""

import numpy as np

from ..penalties._forms import Dense, Diagonal


class Whitening:
    """Attributes
    ----------
    design
        In the new coordinates, without columns that nothing depends on.
    free
        How many of them have no penalty. They come first, and are as large as the largest other.
    """

    def __init__(self, form: Diagonal | Dense, design: np.ndarray) -> None:
        assert form.slope is None or not np.asarray(form.slope).any()
        penalty = np.asarray(form.l2 if isinstance(form, Diagonal) else form.matrix)
        self._kept, self._turn = design.any(axis=1), None
        if penalty.ndim == 1:
            values, design = penalty[self._kept].astype(np.float64), design[self._kept]
        else:
            self._kept |= penalty.any(axis=1)
            block = penalty[self._kept][:, self._kept].astype(np.float64)
            scale = np.where(block.diagonal() > 0, block.diagonal(), 1) ** -0.5
            values, vectors = np.linalg.eigh(block * scale * scale[:, None])
            values = np.where(values > 8 * np.finfo(penalty.dtype).eps * values.max(initial=0), values, 0)
            self._turn = vectors.T * scale
            design = self._turn @ design[self._kept]
        penalized, squares = values > 0, np.einsum("ji,ji->j", design, design)
        self._order, self.free = np.argsort(penalized, kind="stable"), int(np.count_nonzero(~penalized))
        largest = np.max(squares[penalized] / values[penalized], initial=0) or 1
        self._scale = np.where(penalized, values, np.where(squares > 0, squares, 1) / largest) ** -0.5
        self.design = design[self._order]
        self.design *= self._scale[self._order, None]

    def back(self, white: np.ndarray) -> np.ndarray:
        """The original coordinates. There may be a leading axis."""
        turned = white[..., np.argsort(self._order)] * self._scale
        theta = np.zeros((*white.shape[:-1], self._kept.size))
        theta[..., self._kept] = turned if self._turn is None else turned @ self._turn
        return theta
