"""Many targets on one design under a quadratic penalty, from one spectrum and by matrix products.

At a strength with the gains γ, a target's residuals are ``r = y − Uᵀ(γ ⊙ U·W·y)``, where the rows of U are the
images of the spectrum's basis. Its held-out residuals are ``r / (1 − leverage)``, and the leverages serve every target.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import metrics
from .._backend.arrays import Array, total, xp
from .._backend.choice import on_host
from .._backend.compilation import fetch, placed, program
from .._backend.control import in_chunks
from .._backend.memory import padded_batch
from .._backend.precision import as_floats, eps, working_dtype
from .._linalg.design import DenseDesign
from .._model.metric import unbound
from .._risk.batch_alo import ROUGH, Scoring, Solved, scores_of
from .._risk.rows import Rows
from .._solvers import spectral
from .._solvers.path_solutions import is_tolerated
from .._solvers.prepared import Prepared
from .._solvers.problem import Problem
from .chunk import Chunk, Result, pointwise_of, with_none_refitted
from .curves import Checked
from .landmarks import smooth_landmarks
from .problems import Own

_CACHED_NUMBERS, _FEWEST = 2**19, 64
"""The host forms so many residuals at a time, which stay in the cache, but those of at least so many problems."""
_STRENGTHS = 256
"""A program takes so many distinct strengths."""
_FLOAT32_LOSS = 1e4
"""A search forms residuals in float32, unless that magnifies the variance of its rounding by more than this."""
_ROUNDINGS = 8
"""A mean is off by at most about so many units of rounding."""


class Basis(NamedTuple):
    """What all targets share, where the design is. ``images`` is U, and ``rough`` is U in float32."""

    spectrum: spectral.Spectrum
    images: Array
    rough: Array
    weights: Array
    fraction: Array
    offset: Array
    intercept: bool

    @classmethod
    def of(cls, problem: Problem, scoring: Scoring, spectrum: spectral.Spectrum, images: Array) -> "Basis":
        by_rows = (problem.weights, scoring.of(problem.y, problem.weights).fraction, problem.offset)
        return placed(cls(spectrum, images, _in_float32(images), *by_rows, problem.intercept))


def spectrum_at(problem: Problem, anchor: float) -> tuple[spectral.Spectrum, Array]:
    """For a `Basis`: a spectrum that is most accurate at the strength ``anchor``, and U."""
    spectrum, images = spectral.with_images(problem.replace(strength=as_floats(anchor)), float32=False)
    return spectrum._replace(squares=DenseDesign(spectrum.squares.held)), images.held


class Targets(NamedTuple):
    """Each problem's y; its labels less the offset and their mean, also in float32; ``U·W`` times those; and more."""

    y: Array
    labels: Array
    rough: Array
    products: Array
    means: Array
    variances: Array


class LeastSquares(Chunk):
    """ALO is exact here, so a check only solves."""

    def __init__(self, prepared: Prepared, scoring: Scoring, basis: Basis, own: Own, count: int, size: int) -> None:
        super().__init__(prepared, scoring, count, size)
        self._basis, self._targets, self._offsets = basis, _as_targets(basis, own.y, own.offset), own.offset
        self._by_squares = unbound(scoring.metric) in (None, metrics.squared_error)

    def landmarks(self) -> np.ndarray:
        problem = self.prepared.problem
        return np.tile(smooth_landmarks(problem), (self.count, 1))

    def scores_at(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        if not self._by_squares:
            return self._solve(index, strengths).scores
        scores, resolved = self._mean_squares(index, strengths, float32=True)
        if not resolved.all():
            scores[~resolved] = self._mean_squares(index[~resolved], strengths[~resolved], float32=False)[0]
        return scores

    def checked(
        self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray
    ) -> tuple[Result, Checked]:
        solved, none = self._solve(index, strengths), np.zeros(len(index))
        plain = with_none_refitted(solved.scores)
        return Result(solved, None, none), Checked(plain, plain[:, 0], plain[:, 1], none, none)

    def labels(self) -> tuple[Array, Array]:
        return self._targets.y, self.prepared.problem.weights[None]

    def problem(self, number: int) -> Problem:
        problem = self.prepared.problem
        offset = problem.offset if self._offsets is None else as_floats(fetch(self._offsets)[number])
        return problem.replace(y=fetch(self._targets.y)[number], offset=offset)

    def by_row(self, solved: Solved) -> dict[str, Array]:
        """Under a plain mean square, each row's metric and its fitted value follow from the residuals."""
        y, weights, rows = self._targets.y, self.prepared.problem.weights, solved.rows
        y = y if len(solved.places) == self.count else placed(fetch(y)[padded_batch(solved.places, self.size)], True)
        found = {"_y": y, "_tested": np.broadcast_to(weights, y.shape)}
        if self._by_squares:
            return found | {"squared": np.ones(len(y), bool)}
        return found | {"fitted": rows.fitted} | pointwise_of(self.scoring, y, rows.predictions)

    def _mean_squares(self, index: np.ndarray, strengths: np.ndarray, float32: bool) -> tuple[np.ndarray, np.ndarray]:
        """The scores, and whether the precision resolves them."""
        distinct, which = np.unique(strengths, return_inverse=True)
        scores, resolved = np.empty((len(index), 6)), np.empty(len(index), bool)
        for start in range(0, len(distinct), _STRENGTHS):
            some = np.flatnonzero((which >= start) & (which < start + _STRENGTHS))
            problems = placed(tuple(padded_batch(each, self.size) for each in (index[some], which[some] - start)), True)
            at = padded_batch(distinct[start : start + _STRENGTHS], _STRENGTHS)
            found = fetch(_mean_squares(self._basis, self._targets, at, problems[0], problems[1], float32))
            scores[some], resolved[some] = (each[: len(some)] for each in found)
        return scores, resolved

    def _solve(self, index: np.ndarray, strengths: np.ndarray) -> Solved:
        # The host saves work on repeated strengths, where a program has one shape.
        distinct, which = np.unique(strengths, return_inverse=True)
        at, *problems = (padded_batch(each, self.size) for each in (distinct, index, which))
        scoring = None if self._by_squares else self.scoring
        rows, numbers = _solutions(self._basis, self._targets, scoring, at, *placed(tuple(problems), split=True))
        theta, scores, usable, accurate = (each[: len(index)] for each in fetch(numbers))
        return self._as_solved(index, strengths, theta, rows, scores, usable, accurate)

    def _as_solved(self, index: np.ndarray, *fields: Any) -> Solved:
        """From all its fields but the curvature."""
        curvature = np.tile([1, self.prepared.problem.weights.max(), 0], (len(index), 1))
        return Solved._make([index, *fields, curvature])


def coordinates_of(basis: Basis, steps: Array, means: Array) -> Array:
    """The solutions, from ``γ ⊙ U·W·y`` and the means of y, which go to the intercept."""
    theta = steps @ basis.spectrum.basis
    return theta + means[:, None] * (xp.arange(theta.shape[1]) == theta.shape[1] - 1)


def is_resolved(variances: Array, inflation: Array, risks: Array) -> Array:
    """Whether float32 suffices for mean squares, if leaving out multiplies the variance of errors by so much."""
    return (variances * inflation < _FLOAT32_LOSS * risks) & xp.isfinite(risks) & (xp.abs(xp.log10(variances)) < 20)


@program
def _in_float32(images: Array) -> Array:
    return images.astype(np.float32)


@program
def _as_targets(basis: Basis, y: Array, offset: Array | None) -> Targets:
    y, shares = y.astype(working_dtype(), copy=False), basis.weights / total(basis.weights)
    labels = y - (basis.offset if offset is None else offset)
    means = labels @ shares * basis.intercept
    labels -= means[:, None]
    variances = xp.einsum("ki,ki,i->k", labels, labels, shares)
    # All that centring leaves of a constant target is the rounding of its mean, which a search would chase.
    labels *= ~(xp.sqrt(variances) < _ROUNDINGS * eps() * xp.abs(means))[:, None]
    products = labels @ (basis.images * basis.weights).T
    return Targets(y, labels, labels.astype(np.float32), products, means, variances)


def _at(basis: Basis, strengths: Array) -> tuple[Array, ...]:
    """The gains, the leverages, what those that leave lack of 1, and ``usable`` and ``accurate`` of `Solved`."""
    gains, q, error, reach = spectral.gains_at(basis.spectrum, strengths)
    leverages = basis.weights * q
    slacks = 1 - basis.fraction * leverages
    usable = is_tolerated(error / ROUGH, slacks, reach)
    return gains, leverages, slacks, usable, usable & (error < 1)


def scores_by_squares(risk: Array, training: Array, df: Array, usable: Array) -> Array:
    """As from `scores_of`, where the metric is the loss and the risk is exact."""
    return xp.where(usable[:, None], xp.stack([risk, risk, risk, training, training, df], axis=1), np.nan)


@program
def _mean_squares(
    basis: Basis, targets: Targets, strengths: Array, index: Array, which: Array, float32: bool
) -> tuple[Array, Array]:
    """The scores of the problems ``index``, each at the strength ``which``, and whether float32 resolves them."""
    (gains, leverages, slacks, usable, _), shares = _at(basis, strengths), basis.weights / total(basis.weights)
    inflated = xp.where(shares > 0, shares / slacks**2, 0)
    labels, images = (targets.rough, basis.rough) if float32 else (targets.labels, basis.images)
    weights, own_shares = inflated.astype(images.dtype), shares.astype(images.dtype)

    def of_some(some: Any) -> Array:
        squares = (gains[which[some]] * targets.products[index[some]]).astype(images.dtype) @ images
        squares -= labels[index[some]]
        squares *= squares
        weighted = squares @ weights[0] if len(weights) == 1 else xp.vecdot(squares, weights[which[some]])
        return xp.stack([weighted, squares @ own_shares]).T

    at_once = max(_CACHED_NUMBERS // len(shares), _FEWEST) if on_host() else len(index)
    risk, training = in_chunks(of_some, len(index), at_once).astype(shares.dtype).T
    scores = scores_by_squares(risk, training, total(leverages)[which], usable[which])
    return scores, is_resolved(targets.variances[index], total(inflated)[which], risk) | ~usable[which]


@program
def _solutions(
    basis: Basis, targets: Targets, scoring: Scoring | None, strengths: Array, index: Array, which: Array
) -> tuple[Rows, tuple[Array, ...]]:
    """The rows, and ``theta``, ``scores``, ``usable`` and ``accurate`` of `Solved`. No scoring means mean squares."""
    gains, leverages, slacks, usable, accurate = (each[which] for each in _at(basis, strengths))
    steps, y, shares = gains * targets.products[index], targets.y[index], basis.weights / total(basis.weights)
    theta = coordinates_of(basis, steps, targets.means[index])
    # Each array of this size costs as much to allocate as to compute, so the errors become the predictions in place.
    fitted = steps @ basis.images
    fitted -= targets.labels[index]
    predictions = fitted / slacks
    risk, training = (xp.einsum("ki,ki,i->k", errors, errors, shares) for errors in (predictions, fitted))
    fitted += y
    predictions += y
    rows = Rows(fitted, predictions, leverages)
    if scoring is None:
        return rows, (theta, scores_by_squares(risk, training, total(leverages), usable), usable, accurate)
    scores = scores_of(scoring, y, xp.broadcast_to(basis.weights, y.shape), rows, rows.predictions)
    return rows, (theta, xp.where(usable[:, None], scores, np.nan), usable, accurate)
