"""The optimism of a search by gradient: how far its least risk is below the true risk of its choice.

Let ``gᵢ`` be the gradient of row i's share of the risk in the search's coordinates, and ``H`` the risk's Hessian.
Without that row, the choice would have moved by ``H⁻¹gᵢ``, so the optimism is ``Σ gᵢᵀH⁻¹gᵢ``. This
is Takeuchi's correction, applied to the hyperparameters. ``H`` comes from differences of the gradient, so
nothing more is compiled.
"""

import collections
import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array
from ..._backend.precision import by_precision
from ..._backend.progress import progress
from ..._data.rows import by_row, on_rows, row_sums
from ..._inputs.sets import Sets, from_labels, in_time_blocks, single_rows
from ..._model.metric import orientation
from ..._risk.scoring import Scorer
from .adjoint import risk_and_slopes
from .objective import Objective, Trial, TrialWithSlope
from .space import REACH

_PROBES, _DIRECTIONS = 6, 30
"""The numbers of random probes and of finite differences, each of which costs one gradient. With no more
hyperparameters than directions the sum is exact. With more it is Hutchinson's estimate in the probes' block Krylov
space, and scatters by about an eighth."""
_MISMATCH = 0.25
"""The relative error in a finite difference that shows it to have crossed a jump."""
_DEPENDENT = 1e-6
"""A vector adds no direction if orthogonalization leaves no more than this share of its length."""


def search_optimism(objective: Objective, scorer: Scorer, first: Trial, end: Trial) -> float | None:
    """What to add to the cost at the ``end`` of a search. None if the metric has no slope.

    With more than half as many hyperparameters as rows, a search can drive the errors to 0, and the correction vanishes
    with them. So its whole gain then counts as optimism too.
    """
    start, rows = objective.at(first.position), _RiskOfRows(scorer)
    here = objective.at(end.position, start.solution)
    if here.trial.cost == math.inf:
        return math.nan
    if not rows.slopes(_held_out(here)).any():
        return None
    if np.array_equal(end.position, first.position):
        return 0.0
    saturated = 2 * len(end.position) > np.count_nonzero(scorer.tested)
    return _correction(_Neighbourhood(objective, rows, here, start)) + saturated * max(first.cost - end.cost, 0)


@dataclasses.dataclass(frozen=True)
class _RiskOfRows:
    """The risk as a function of the held-out predictions, with the groups of rows that form one observation."""

    scorer: Scorer

    def slopes(self, z: np.ndarray) -> np.ndarray:
        """The risk's derivative in each prediction."""
        return np.asarray(risk_and_slopes(self.scorer, on_rows(self.scorer.tested > 0, z))[1])

    def terms(self, shares: Array) -> np.ndarray:
        """From the rows' shares of a sum, an independent term of mean 0 for each observation."""
        sets, scales, weights = self._layout
        return np.asarray(sets.sum_absent(scales * (shares - weights * shares.sum())))

    def multipliers(self, rng: np.random.Generator) -> np.ndarray:
        """A multiplier for each row's share, such that the sum is ``Σ ±term`` over the `terms`, with random signs."""
        sets, scales, weights = self._layout
        signs = scales * np.asarray(sets.covering(rng.choice([-1.0, 1.0], sets.count)))
        return signs - weights @ signs

    @functools.cached_property
    def _layout(self) -> tuple[Sets, np.ndarray, np.ndarray]:
        """The sets that form an observation, each row's scale for repeats or neighbors, and its share of weight."""
        scorer = self.scorer
        sets = scorer.groups or single_rows(len(scorer.y))
        scales = np.sqrt(scorer.fraction) * sets.shares()
        if scorer.blocks:
            labels = in_time_blocks(scorer.blocks, scorer.weights, scorer.tested, scorer.groups)
            sets, scales = from_labels(np.unique(labels, return_inverse=True)[1])[0], np.ones_like(scales)
        return sets, scales, np.asarray(scorer.tested / scorer.tested.sum())


class _Derivative(NamedTuple):
    """The derivatives of the risk's slope and of the held-out predictions, along a unit ``direction``.

    ``adjustment`` is from `_Neighbourhood._smoothing`, and is added to the derivative of the risk's slopes in the
    predictions.
    """

    direction: np.ndarray
    of_slope: np.ndarray
    of_predictions: np.ndarray
    adjustment: np.ndarray


class _Neighbourhood:
    """The risk near a point that a search has reached from its ``start``.

    Attributes
    ----------
    slopes
        The risk's derivative in each held-out prediction.
    distance, steepness
        The distance from the start, and the norm of the gradient.
    probes
        (probes, hyperparameters). Each is ``Σ ±gᵢ``, with random signs.
    """

    def __init__(self, objective: Objective, rows: _RiskOfRows, here: TrialWithSlope, start: TrialWithSlope) -> None:
        self._objective, self._here, self._z = objective, here, _held_out(here)
        self._sign = orientation(rows.scorer.metric)
        self.rows, self.slopes, self.size = rows, rows.slopes(self._z), len(here.slope)
        self.distance = float(np.linalg.norm(here.trial.position - start.trial.position))
        self.steepness = float(np.linalg.norm(here.slope.astype(np.float64)))
        moves = row_sums((self._z - _held_out(start)) ** 2)
        self._bandwidth = float(np.sqrt(np.average(moves, weights=rows.scorer.tested)))

        rng = np.random.default_rng(0)
        self._tilts = np.array([by_row(rows.multipliers(rng), self._z) * self.slopes for _ in range(_PROBES)])
        tilted = [objective.at(here.trial.position, here.solution, tilt).slope for tilt in self._tilts]
        self.probes = np.array(tilted, np.float64) - here.slope

    def along(self, direction: np.ndarray) -> _Derivative | None:
        """The derivatives by a finite difference. None if the fit fails or ALO jumps at each step that is tried."""
        here = self._here
        for step in by_precision(1e-4, 2e-2) * np.array([1, -1, 0.1, -0.1]):
            position = (here.trial.position + step * direction).astype(here.slope.dtype)
            there = self._objective.at(position, here.solution)
            if there.trial.cost == math.inf:
                continue
            change = (_held_out(there) - self._z) / step
            if self._is_smooth(direction, change):
                return _Derivative(direction, (there.slope - here.slope) / step, change, self._smoothing(change, step))
        return None

    def _is_smooth(self, direction: np.ndarray, change: np.ndarray) -> bool:
        """Whether a finite difference agrees with the probes. A search often ends beside a jump in ALO."""
        found, expected = self._sign * self._tilts.reshape(_PROBES, -1) @ change.ravel(), self.probes @ direction
        tolerance = _MISMATCH * (np.linalg.norm(expected) + np.linalg.norm(self.probes) / self.size)
        return bool(np.linalg.norm(found - expected) <= tolerance)

    def _smoothing(self, change: np.ndarray, step: float) -> np.ndarray:
        """The correction that replaces each row's curvature of the metric by a secant, over the search's typical move.

        A metric such as the absolute error curves only at its kinks, which a small step either misses or overrates.
        """
        width, slopes = self._bandwidth, self.rows.slopes
        if self.rows.scorer.pooled or not width > 0:
            return np.zeros_like(change)
        lengths = by_row(np.sqrt(row_sums(change**2)), change)
        reach = width * change / np.where(lengths > 0, lengths, 1)
        secant = lengths * (slopes(self._z + reach) - slopes(self._z - reach)) / (2 * width)
        return np.nan_to_num(self._sign * (secant - (slopes(self._z + step * change) - self.slopes) / step), posinf=0)


def _correction(near: _Neighbourhood) -> float:
    """``Σ gᵢᵀH⁻¹gᵢ``, for a search that may have stopped short of a minimum."""
    exact = near.size <= _DIRECTIONS
    found = _krylov(near, np.eye(near.size) if exact else near.probes, min(near.size, _DIRECTIONS))
    if not found:
        return math.nan if near.probes.any() else 0.0
    basis, of_slope, of_predictions, adjustment = (np.array(each) for each in zip(*found, strict=True))
    hessian = basis @ of_slope.T + of_predictions.reshape(len(basis), -1) @ adjustment.reshape(len(basis), -1).T
    if exact:
        gradients = np.array([near.rows.terms(row_sums(near.slopes * change)) for change in of_predictions]).T
    else:
        gradients = near.probes @ basis.T / _PROBES**0.5

    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    variances = np.sum((gradients @ axes) ** 2, axis=0)
    # Stopping early acts as a ridge of strength ‖gradient‖ / distance on the move from the start.
    curvatures = np.abs(curvatures) + near.steepness / near.distance
    # Where the risk is flat, the move that noise causes is still bounded by `REACH`.
    curvatures = np.maximum(curvatures, np.sqrt(variances) / REACH)
    return float(np.sum(variances[variances > 0] / curvatures[variances > 0]))


def _krylov(near: _Neighbourhood, seeds: np.ndarray, count: int) -> list[_Derivative]:
    """Derivatives along orthonormal directions, which span the seeds and then the Hessian's products with them."""
    waiting, basis, found = collections.deque(seeds), np.zeros((0, near.size)), list[_Derivative]()
    with progress("optimism", count, "gradients") as bar:
        while waiting and len(found) < count:
            vector = rest = waiting.popleft()
            for _ in range(2):  # the second pass removes what rounding left
                rest = rest - (basis @ rest) @ basis
            length = np.linalg.norm(rest)
            if length > _DEPENDENT * np.linalg.norm(vector) and (derivative := near.along(rest / length)):
                basis = np.vstack([basis, derivative.direction])
                found.append(derivative)
                waiting.append(derivative.of_slope)
                bar.update()
    return found


def _held_out(evaluation: TrialWithSlope) -> np.ndarray:
    """The predictions, with 0 for a row that is not tested and has none."""
    z = np.asarray(evaluation.held_out, np.float64)
    return np.where(np.isfinite(z), z, 0)
