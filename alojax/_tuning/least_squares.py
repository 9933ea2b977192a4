"""On the host: many targets on one design under a quadratic penalty, from one spectrum and by matrix products."""

from typing import NamedTuple

import jax
import numpy as np

from .. import metrics
from .._backend.arrays import Index
from .._backend.control import in_chunks
from .._backend.precision import eps
from .._data.domain import BINARY
from .._data.stored import replaced
from .._model.metric import unbound
from .._risk.covariance import Detail
from .._risk.risk import Risk
from .._risk.rows import Rows
from .._solvers.optimum import Start
from .._solvers.path_solutions import is_tolerated
from .._solvers.spectral import gains_at
from . import one_problem
from .chunk import Chunk
from .one_problem import ROUGH, Solved
from .problems import Own, Shared, take

_CACHED_NUMBERS, _FEWEST = 2**19, 64
"""Residuals are formed for so many numbers at a time, which stay in the cache, but for at least so many problems."""
_FLOAT32_LOSS = 1e4
"""A search forms them in float32, unless that magnifies the variance of its rounding by more than this."""
_ROUNDINGS = 8
"""A mean is off by at most about so many units of rounding."""


class _Regressions(NamedTuple):
    """Centred labels, their inner products with the ``images`` of the spectrum's basis, and those."""

    labels: np.ndarray
    targets: np.ndarray
    images: np.ndarray

    def residuals(self, index: np.ndarray, gains: np.ndarray) -> np.ndarray:
        moves = (gains * self.targets[index]).astype(self.images.dtype, copy=False) @ self.images
        return np.subtract(self.labels[index], moves, out=moves)

    def mean_squares(
        self, index: np.ndarray, gains: np.ndarray, which: np.ndarray, weights: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        """(problems, 2). By the ``weights`` of the strength ``which`` each has, and by the rows' ``shares``."""
        weights, shares = (array.astype(self.images.dtype) for array in (weights, shares))

        def of_some(some: Index) -> np.ndarray:
            squares = np.square(residuals := self.residuals(index[some], gains[which[some]]), out=residuals)
            weighted = squares @ weights[0] if len(weights) == 1 else np.vecdot(squares, weights[which[some]])
            return np.column_stack([weighted, squares @ shares])

        return in_chunks(of_some, len(index), max(_CACHED_NUMBERS // len(shares), _FEWEST)).astype(np.float64)


class LeastSquares(Chunk):
    """A strength's leverages serve every problem that tries it, and a held-out residual is ``residual / slack``."""

    def __init__(self, shared: Shared, own: Own) -> None:
        super().__init__(shared, own)
        assert shared.spectrum is not None
        self._spectrum, (self._prepared, scorer, _) = shared.spectrum, self.element(0)
        problem, self._fraction = self._prepared.problem, np.asarray(scorer.fraction)
        self._weights = np.asarray(problem.weights)
        self._shares = self._weights / self._weights.sum()
        self._by_squares = unbound(shared.metric) in (None, metrics.squared_error)

        labels = np.subtract(own.y, problem.offset if own.offset is None else own.offset)
        self._means = labels @ self._shares * problem.intercept
        labels -= self._means[:, None]
        self._variances = np.einsum("ki,ki,i->k", labels, labels, self._shares)
        # All that centring leaves of a constant target is the rounding of its mean, which a search would chase.
        labels[np.sqrt(self._variances) < _ROUNDINGS * eps() * np.abs(self._means)] = 0
        images = np.asarray(problem.design.times(self._spectrum.basis))
        self._exact = _Regressions(labels, labels @ (images * self._weights).T, images)
        self._rough = self._exact._replace(labels=labels.astype(np.float32), images=images.astype(np.float32))

    def landmarks(self) -> np.ndarray:
        return np.tile(one_problem.begin(self.element(0))[0], (self.count, 1))

    def scores_at(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        if not self._by_squares:
            solved = self.solutions(index, strengths)
            return self.each(one_problem.scores, index, solved.rows, solved.usable)
        distinct, which = np.unique(strengths, return_inverse=True)
        gains, leverages, slacks, usable, _ = self._at(distinct)
        inflated = np.where(self._shares > 0, self._shares / slacks**2, 0)

        squares = self._rough.mean_squares(index, gains, which, inflated, self._shares)
        in_range = np.abs(np.log10(self._variances[index])) < 20
        resolved = self._variances[index] * inflated.sum(axis=1)[which] < _FLOAT32_LOSS * squares[:, 0]
        if (again := ~(in_range & resolved & np.isfinite(squares[:, 0]))).any():
            squares[again] = self._exact.mean_squares(index[again], gains, which[again], inflated, self._shares)
        risk, training = squares.T
        table = np.column_stack([risk, risk, risk, training, training, leverages.sum(axis=1)[which]])
        return np.where(usable[which, None], table, np.nan)

    def risks(self, index: np.ndarray, solved: Solved, detail: Detail, checked: bool) -> Risk:
        """Where it can, it makes one result in full, and puts in what differs for the others all at once."""
        (_, coordinates, space), y = self._prepared, self.own.y[index]
        may_rank = BINARY.contains(y[:, :64]).all(axis=1).any()
        if detail or not self._by_squares or coordinates.features is not None or may_rank:
            return super().risks(index, solved, detail, checked)
        first = super().risks(index[:1], take(solved, slice(1)), detail, checked)
        risks = jax.tree.map(lambda array: np.broadcast_to(array, (len(index), *array.shape[1:])), first)
        fitted, predictions, leverage, _ = solved.rows
        coef, intercept = coordinates.coefficients(
            solved.start.theta if space is None else space.lift(solved.start.theta)
        )
        pointwise = np.square(errors := np.subtract(y, predictions), out=errors)
        return replaced(
            risks,
            value=pointwise @ self._shares,
            predictions=predictions,
            pointwise=pointwise,
            influence=np.abs(shifts := np.subtract(predictions, fitted), out=shifts),
            leverage=leverage,
            df=leverage.sum(axis=1),
            fit=replaced(risks.fit, coef=coef, intercept=intercept),
            _y=y,
        )

    def solve(self, index: np.ndarray, strengths: np.ndarray) -> tuple[np.ndarray, Solved]:
        return self.scores_at(index, strengths), self.solutions(index, strengths)

    def solutions(self, index: np.ndarray, strengths: np.ndarray) -> Solved:
        distinct, which = np.unique(strengths, return_inverse=True)
        gains, leverages, slacks, usable, accurate = (array[which] for array in self._at(distinct))
        theta = (gains * self._exact.targets[index]) @ self._spectrum.basis
        theta[:, -1] += self._means[index]
        residuals, y = self._exact.residuals(index, gains), self.own.y[index]
        predictions = np.subtract(y, np.divide(residuals, slacks, out=slacks), out=slacks)
        rows = Rows(np.subtract(y, residuals, out=residuals), predictions, leverages)
        start, none = Start(theta, np.zeros(len(index), bool)), np.zeros(y.shape, bool)
        return Solved(strengths, start, rows, usable, accurate, none, np.zeros(len(index)))

    def _at(self, strengths: np.ndarray) -> tuple[np.ndarray, ...]:
        """The gains, the leverages, what those that leave lack of 1, and ``usable`` and ``accurate`` of `Solved`."""
        gains, q, error, reach = map(np.asarray, gains_at(self._spectrum, strengths))
        leverages, space = self._weights * q, self._prepared.space
        slacks = 1 - self._fraction * leverages
        usable = np.asarray(is_tolerated(error / ROUGH, slacks, reach)) & (space is None or space.accurate)
        return gains, leverages, slacks, usable, usable & (error < 1)
