"""Each target's own strengths for three or more bands, by the Gauss–Newton method in a trust region.

A *point* holds ``log10(strength / sum of squares)`` for each band. All targets at one point share an inverse Hessian G.
So that many do, each step is rounded to the coarsest lattice that keeps most of its predicted gain.

Without the rows S, let β be the coefficients, and M the map of `block_residuals`. If band b has the strength λ and the
columns B, the held-out predictions have the derivative ``λ·M·(X·G)[S, B]·β[B]`` in ``log(1 / λ)``. They are more nearly
linear in ``s = (the band's df) / (its greatest possible df)``. So a step that multiplies ``1 / λ`` by t is
taken to move them by ``δ = (t − 1) / (1 + s·(t − 1))`` times that derivative.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ... import metrics
from ..._backend.arrays import Array, Index, ratio, total, xp
from ..._backend.choice import accelerator
from ..._backend.compilation import fetch, program
from ..._backend.control import in_chunks
from ..._backend.memory import CHUNK_NUMBERS, batch_size, device_batch_size
from ..._backend.precision import as_floats, by_precision, working_dtype
from ..._model.metric import orientation, size_of, unbound
from ..._risk.batch_alo import Scoring, risks_of
from .band_spectra import BandedDesign
from .block_residuals import Bucket, Maps, mapped
from .least_squares import is_by_squares, mean_squares
from .problems import Problems
from .smoother import CommonRows

_FIRST_GAIN, _LEAST_GAIN = 3e-3, 5e-4
"""A target takes its first step, and any later one, only if that is expected to gain this share of its risk."""
_LATTICES, _FORGONE = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 32), 1 / 4
"""The lattices' spacings in decades, and the share of a step's gain that may be lost by rounding to a lattice."""
_STRONGEST, _WIDEST = 1.0, 2.0
"""In decades: the point at which a band has at most 0.1 degrees of freedom, and the greatest trust radius."""
_MOST_STEPS, _SWEEPS, _TARGETS = 40, 24, 128
_SECANT = 0.1
"""A metric is differenced over changes in the predictions of this share of the size of their errors."""


class Expansion(NamedTuple):
    """For each of some targets: its cost at a point, and the quadratic model of that in δ. ``shares`` is s."""

    cost: Array
    df: Array
    shares: Array
    gradient: Array
    hessian: Array

    def change(self, decades: np.ndarray) -> np.ndarray:
        """The predicted change in the cost, if the strengths rise by so many decades."""
        delta = _to_delta(decades, self.shares)
        return np.vecdot(delta, self.gradient + (self.hessian @ delta[..., None])[..., 0] / 2)

    def best_step(self, least: np.ndarray, most: np.ndarray) -> np.ndarray:
        """The step in decades that minimizes the quadratic model within the bounds, by coordinate descent."""
        low, high = _to_delta(most, self.shares), _to_delta(least, self.shares)
        delta, slopes = np.zeros(low.shape), np.array(self.gradient)
        reciprocals = ratio(1, np.einsum("kbb->kb", self.hessian))
        for band in np.tile(np.arange(len(delta.T)), _SWEEPS):
            new = np.minimum(
                np.maximum(delta[:, band] - slopes[:, band] * reciprocals[:, band], low[:, band]), high[:, band]
            )
            slopes += self.hessian[:, band] * (new - delta[:, band])[:, None]
            delta[:, band] = new
        return -np.log10(1 + delta / (1 - self.shares * delta))


def _to_delta(decades: np.ndarray, shares: Array) -> np.ndarray:
    growth = 10**-decades - 1
    return growth / (1 + shares * growth)


class BandDescent:
    """The descent of targets that share their weights and held-out sets. ``traces`` has each band's sum of squares."""

    def __init__(
        self, problems: Problems, common: CommonRows, scoring: Scoring, design: BandedDesign, traces: np.ndarray
    ) -> None:
        self._problems, self._common, self._design, self._traces = problems, common, design, traces
        self._scoring, self._sign = None if is_by_squares(scoring) else scoring, orientation(scoring.metric)
        self._by_row = _transposed(design.values)
        sets, (size, rows) = sum(len(bucket.members) for bucket in common.layout.buckets), design.values.shape
        listed = max(rows, sum(bucket.members.size for bucket in common.layout.buckets))
        numbers = 8 * listed * len(traces) + min(sets * size, 2 * rows * size)
        sized = batch_size if accelerator() is None else device_batch_size
        self._size = sized(problems.count, numbers, _TARGETS)

    def run(self, numbers: np.ndarray, starts: np.ndarray, to_beat: np.ndarray, record: Callable[..., None]) -> None:
        """Descend from the ``starts`` for the targets ``numbers``, calling ``record(numbers, points, costs, df)``."""
        weakest = weakest_point(self._design, self._traces)
        points = np.clip(np.round(2 * starts) / 2, weakest, 0)
        here, radii = self._expand(numbers, points), np.full(len(numbers), _WIDEST)
        record(numbers, points, here.cost, here.df)
        for share in [_FIRST_GAIN] + [_LEAST_GAIN] * _MOST_STEPS:
            to_beat = np.fmin(to_beat, here.cost)
            least_gain = share * size_of(to_beat, self._sign)
            bounds = np.maximum(weakest - points, -radii[:, None]), np.minimum(_STRONGEST - points, radii[:, None])
            step = here.best_step(*bounds)
            going = (here.cost + here.change(step) < to_beat - least_gain) & (least_gain > 0)
            if not going.any():
                return
            numbers, points, radii, to_beat, step = (each[going] for each in (numbers, points, radii, to_beat, step))
            here = Expansion(*(field[going] for field in here))

            proposals = _on_lattice(here, points, step, least_gain[going])
            there = self._expand(numbers, proposals)
            record(numbers, proposals, there.cost, there.df)
            agreement = (there.cost - here.cost) / here.change(proposals - points)
            shrunk = np.minimum(np.abs(proposals - points).max(axis=1), radii) / 2.5
            radii = np.select([agreement > 0.6, agreement > 0.2], [np.minimum(2 * radii, _WIDEST), radii], shrunk)
            gained = there.cost < here.cost
            for old, new in zip((points, *here), (proposals, *there), strict=True):
                old[gained] = new[gained]

    def _expand(self, numbers: np.ndarray, points: np.ndarray) -> Expansion:
        parts, groups = [], with_equal_rows(points)
        for places in groups:
            penalties = as_floats(self._traces * 10 ** points[places[0]])
            factored = _factored(self._common, self._design, self._by_row, penalties)
            for some in np.split(numbers[places], range(self._size, len(places), self._size)):
                own = self._problems.batch(some, self._size)
                found = _expansion(self._common, self._design, factored, self._scoring, own.y, own.offset)
                parts.append([field[: len(some)] for field in fetch(found)])
        order = np.argsort(np.concatenate(groups))
        return Expansion(*(np.concatenate(field, dtype=np.float64)[order] for field in zip(*parts, strict=True)))


def weakest_point(design: BandedDesign, traces: np.ndarray) -> np.ndarray:
    """The lowest point: ``−7 + log10(least / mean of a band's columns' sums of squares)`` ≥ −13, or −3 in float32."""
    squares, members = fetch((design.squares, design.members))
    least = [np.min(own, where=own > 0, initial=np.inf) * len(own) for own in (squares[each] for each in members)]
    return by_precision(-7, -3) + np.round(np.log10(np.clip(least / traces, by_precision(1e-6, 1), 1)))


def with_equal_rows(table: np.ndarray) -> list[np.ndarray]:
    """The places of each distinct row, in ascending order."""
    _, which, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    return np.split(np.argsort(which, kind="stable"), np.cumsum(counts)[:-1])


def _on_lattice(here: Expansion, points: np.ndarray, step: np.ndarray, least_gain: np.ndarray) -> np.ndarray:
    """The ends of the steps, each rounded as coarsely as it can be."""
    rounded = np.array([spacing * np.round((points + step) / spacing) for spacing in _LATTICES])
    best = here.change(step)
    suffices = np.array([here.change(each - points) for each in rounded]) < best + np.maximum(
        -_FORGONE * best, least_gain / 2
    )
    suffices[-1] = True
    return rounded[suffices.argmax(axis=0), np.arange(len(points))]


class _Factored(NamedTuple):
    """What a point's targets share. ``solved`` is ``X·G``, and the ``maps`` predict every member of a set."""

    penalties: Array
    solved: Array
    leverages: Array
    shares: Array
    maps: list[Maps]


@program
def _transposed(values: Array) -> Array:
    return values.T.ravel().reshape(values.T.shape)


@program
def _factored(common: CommonRows, design: BandedDesign, by_row: Array, penalties: Array) -> _Factored:
    solved = design.through_inverse(penalties)
    products = solved * by_row
    df = common.weights @ products
    shares = xp.stack([df[columns].sum() / min(len(columns), len(by_row)) for columns in design.members])
    whole = [bucket._replace(predicted=bucket.members.shape[1]) for bucket in common.layout.buckets]
    maps = [[each[0] for each in bucket.maps(solved, by_row, xp.ones_like(df)[None])[0]] for bucket in whole]
    return _Factored(penalties, solved, common.weights * products.sum(axis=1), xp.clip(shares, 0, 1), maps)


@program
def _expansion(
    common: CommonRows, design: BandedDesign, point: _Factored, scoring: Scoring | None, y: Array, offset: Array | None
) -> Expansion:
    """The `Expansion` of some targets at a point. If ``scoring`` is None, the cost is the mean squared error."""
    y, tested = y.astype(working_dtype(), copy=False), common.layout.tested
    labels = y - (common.offset if offset is None else offset)
    theta = (labels * common.weights) @ point.solved
    residuals = labels - theta @ design.values
    errors, moves = (_by_sets if point.maps else _by_rows)(common, design, point, theta, residuals)
    errors, moves = xp.where(tested > 0, errors, 0), xp.where(tested > 0, moves, 0) * point.penalties[:, None]
    if scoring is None:
        weighted = moves * (2 * common.test_shares)
        cost, gradient, hessian = (
            mean_squares(errors, common),
            -xp.vecdot(weighted, errors[:, None]),
            weighted @ moves.mT,
        )
    else:
        cost, gradient, hessian = _by_differences(scoring, y, common, errors, moves)
    df = xp.broadcast_to(total(point.leverages), cost.shape)
    return Expansion(cost, df, xp.broadcast_to(point.shares, gradient.shape), gradient, hessian)


def _by_rows(
    common: CommonRows, design: BandedDesign, point: _Factored, theta: Array, residuals: Array
) -> tuple[Array, Array]:
    """The held-out residuals, and the derivatives of the predictions over λ: (targets, bands, rows)."""
    slacks, moves = 1 - common.fraction * point.leverages, []
    errors = residuals / slacks
    for columns in design.members:
        own = xp.take(point.solved, columns, axis=1)
        moves.append(theta[:, columns] @ own.T - errors * (common.fraction * common.weights * xp.vecdot(own, own)))
    return errors, xp.stack(moves, axis=1) / slacks


def _by_sets(
    common: CommonRows, design: BandedDesign, point: _Factored, theta: Array, residuals: Array
) -> tuple[Array, Array]:
    """As `_by_rows`, if rows are held out in sets."""

    def of_bucket(whole: Bucket, all_maps: Maps) -> Array:
        def of_some(some: Index) -> Array:
            bucket = whole._replace(members=whole.members[some], weights=whole.weights[some])
            own, maps = point.solved[bucket.members], [stack[some] for stack in all_maps]
            errors = mapped(bucket.of_members(residuals), maps)
            refits = theta - (errors * bucket.weights[:, None]) @ own
            pulls = [xp.take(refits, each, axis=2) @ xp.take(own, each, axis=2).mT for each in design.members]
            return xp.concatenate([errors, mapped(xp.concatenate(pulls, axis=1), maps)], axis=1)[..., : whole.predicted]

        numbers = (whole.members.shape[1] + len(theta)) * theta.shape[1]
        return in_chunks(of_some, len(whole.members), 4 * CHUNK_NUMBERS // numbers)

    parts = [of_bucket(*each) for each in zip(common.layout.buckets, point.maps, strict=True)]
    found = common.layout.by_row(parts).reshape(-1, *residuals.shape)
    return found[0], found[1:].swapaxes(0, 1)


def _by_differences(scoring: Scoring, y: Array, common: CommonRows, errors: Array, moves: Array) -> tuple[Array, ...]:
    """The cost by any metric, its gradient, and the multiple of the moves' Gram matrix that has its mean curvature."""
    tested, shares, z = common.layout.tested, common.test_shares, y - errors
    if unbound(scoring.metric) is metrics.correlation:  # which no change of level or of scale affects
        centred, moves = z - (z @ shares)[:, None], moves - (moves @ shares)[..., None]
        along = ratio(xp.vecdot(moves, (centred * shares)[:, None]), (centred**2 @ shares)[:, None])
        moves, errors = moves - along[..., None] * centred[:, None], centred
    gram, reach = (moves * shares) @ moves.mT, _SECANT**2 * mean_squares(errors, common)
    lengths = xp.sqrt(ratio(reach[:, None], xp.diagonal(gram, axis1=1, axis2=2)))
    changes = (moves * lengths[..., None]).swapaxes(0, 1)
    costs = orientation(scoring.metric) * risks_of(
        scoring, y, tested, xp.concatenate([z[None], z + changes, z - changes])
    )
    cost, (ahead, behind) = costs[0], costs[1:].reshape(2, *lengths.T.shape)
    curvature = ratio(xp.abs((ahead + behind - 2 * cost).mean(axis=0)), reach)
    return cost, ratio((ahead - behind).T, 2 * lengths), curvature[:, None, None] * gram
