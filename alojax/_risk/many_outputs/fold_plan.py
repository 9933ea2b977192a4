"""Which sets of a `priority_sample` share a refit, and what error that causes.

Each set has a *size*, its share of the rise from the training risk to the held-out risk R. Let
``γ = (R − training risk) / R``, and let f be the mean size of the other sets in a set's fold. Sharing causes:

- A bias of about ``f·γR/2``, since ``γ/2`` is the slope of a well-specified model's learning curve on logarithmic axes.
  The penalty's value stands in for ``γR/2`` if it is larger, since fewer rows also make the penalty stronger.
- Noise, as the sets of a fold move each other's predictions. Its variance is f times the pair term of `covariance`,
  which is about γ times the variance of R.
- Under a metric with jumps, more of both. Through the intercepts, sharing changes all steps alike by a share of about
  ``f · rows / df``, which moves that share of the doubtful rows across their jumps. Others cross at random.

Under a softmax, row j moves the loss of row i about in proportion to ``aᵢ·aⱼ``, where a holds the absolute held-out
slopes, scaled to sum to 1. That is small unless the two have a class, or a likely wrong class, in common. So the noise
takes f with each size weighted by the *overlap*: ``(aᵢ·aⱼ)²`` over its mean in all pairs. Where noise limits the folds,
they are made of rows that overlap little, which takes about a third as many.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, Numeric, put, ratio, segment_sum, total, xp
from ..._inputs.sets import Sets
from ..scoring import Scorer

_LEAST_BIAS = 0.3
"""Folds are planned for at least this bias over f, which limits their size where a fit is heavily penalized."""
_LEAST_OVERLAP = 0.1
"""Added to each overlap, since rows also act on each other through third classes."""
_NOISE_LIMITED = 0.7
"""Overlaps are used if random folds could be only this share as thick as their bias allows."""
_GROWTH = 6
"""Between two estimates of the error, the folds grow by at least the reciprocal of this."""


class Interference(NamedTuple):
    """The relative bias over f, the relative variance of the noise over f, and the standard errors in a bound."""

    bias: Array
    noise: Array
    deviations: float

    def bound(self, mates: Numeric, overlapping: Numeric) -> Array:
        """On the relative error, at the plain f and at that with overlaps."""
        return ((mates * self.bias) ** 2 + self.deviations**2 * overlapping * self.noise) ** 0.5

    def cautious(self) -> "Interference":
        return self._replace(bias=xp.maximum(self.bias, _LEAST_BIAS))

    def thickness_for(self, allowed: Numeric) -> Array:
        """The f of random folds at which the `bound` is ``allowed``: the root of a quadratic."""
        half = self.deviations**2 * self.noise / 2
        return allowed**2 / (half + xp.hypot(half, allowed * self.cautious().bias) + 1e-30)

    def is_noise_limited(self, allowed: Numeric) -> bool:
        return bool(self.thickness_for(allowed) * self.cautious().bias < _NOISE_LIMITED * allowed)


class FoldPlan(NamedTuple):
    """The folds below ``end`` are to be refitted. The arrays have an entry for each set.

    Attributes
    ----------
    sizes, priorities
        They are 0 for a set that is never drawn.
    mates, overlapping
        The total size of the other sets in its fold, and the same weighted by their overlaps with it.
    """

    end: int
    sizes: Array
    priorities: Array
    folds: Array
    mates: Array
    overlapping: Array

    @property
    def drawn(self) -> Array:
        return (self.folds < self.end) & (self.sizes > 0)

    def thickness(self) -> tuple[Array, Array]:
        """The arguments of `Interference.bound`."""
        sizes = self.drawn * self.sizes
        return ratio(total(sizes * self.mates), total(sizes)), ratio(total(sizes * self.overlapping), total(sizes))

    def folds_for(self, rows: float, sets: Sets) -> int:
        """On the host: how many folds it takes to predict so many rows, or all that are ever drawn."""
        totals = np.bincount(sets.to_rows(self.folds)[sets.to_rows(self.sizes) > 0]).cumsum()
        return min(int(np.searchsorted(totals, rows)) + 1, len(totals))


def random_plan(
    sizes: Array, thickness: Numeric, scorer: Scorer, sets: Sets, classes: int | None, seed: tuple[int, ...]
) -> FoldPlan:
    """Folds of this total size, filled in order of priority. A set that is thicker has one to itself.

    If y holds so many ``classes``, the sets of one that would leave all at once are not drawn.
    """
    priorities, absent = sizes / np.random.default_rng(seed).random(sets.count), sizes * max(sets.overlap, 1)
    order, widths = xp.argsort(-priorities), xp.minimum(absent / xp.maximum(thickness, 1e-30), 1)
    places = xp.floor(xp.cumsum(widths[order]) - widths[order] / 2)
    folds, drawn = put(xp.zeros_like(order), order, places.astype(order.dtype)), sizes > 0
    if classes is not None:
        of_rows, labels = sets.to_rows(folds), xp.where(scorer.weights > 0, scorer.y.astype(folds.dtype), classes)
        any_fold = put(xp.zeros(classes + 1, folds.dtype), labels, of_rows)
        elsewhere = segment_sum(1.0 * (of_rows != any_fold[labels]), labels, classes + 1)
        drawn &= (widths == 1) | (sets.sum(1.0 * (elsewhere[labels] == 0) * (scorer.weights > 0)) == 0)
    folds = xp.where(drawn, folds, sets.count)
    mates = segment_sum(absent, folds, sets.count + 1)[folds] - absent
    return FoldPlan(0, drawn * sizes, drawn * priorities, folds, mates, mates)


def random_rounds(plan: FoldPlan, sets: Sets, width: int) -> Iterator[FoldPlan]:
    """A `random_plan` at ever greater ends, of which the first is ``width``."""
    most = plan.folds_for(np.inf, sets)
    while plan.end < most:
        plan = plan._replace(end=min(plan.end + max(plan.end // _GROWTH, width), most))
        yield plan


def rounds_by_overlap(
    plan: FoldPlan, slopes: np.ndarray, scorer: Scorer, errors: Interference, allowed: float, width: int
) -> Iterator[FoldPlan]:
    """For single rows of classes. In each round, ``width`` new folds take rows while their bound is ``allowed``.

    Only the sizes and priorities of the ``plan`` are kept. No fold gets all the rows of a class.
    """
    sizes, errors, labels = np.asarray(plan.sizes), errors.cautious(), np.asarray(scorer.y).astype(int)
    profiles = ratio(np.abs(slopes), np.abs(slopes).sum(axis=1, keepdims=True))
    mean_overlap = np.sum(((profiles.T * sizes) @ profiles) ** 2) or 1.0
    spare = np.maximum(np.bincount(labels, scorer.weights > 0) - 1, 1)
    # About the derivatives of the squared bound in its two arguments.
    per_mate, per_overlap = errors.bias * allowed, errors.deviations**2 * errors.noise
    waiting = np.argsort(-plan.priorities)[: np.count_nonzero(sizes)]
    plan = plan._replace(end=0, folds=np.full(len(sizes), len(sizes)))
    while len(waiting):
        folds, overlapping, queued = np.zeros(len(waiting), int), np.zeros(len(waiting)), profiles[waiting]
        weights, filled, members = sizes[waiting], np.zeros(width), np.zeros((len(spare), width))
        taken, size, pairs, overlaps = 0, 0.0, 0.0, 0.0
        for weight, label in zip(weights.tolist(), labels[waiting].tolist(), strict=True):
            squares = (queued[:taken] @ queued[taken]) ** 2 / mean_overlap + _LEAST_OVERLAP
            by_fold = np.bincount(folds[:taken], squares * weights[:taken], width)
            fold = np.where(members[label] < spare[label], per_mate * filled + per_overlap * by_fold, np.inf).argmin()
            size, pairs, overlaps = size + weight, pairs + weight * filled[fold], overlaps + weight * by_fold[fold]
            if errors.bound(2 * pairs / size, 2 * overlaps / size) > allowed:
                break
            overlapping[:taken] += weight * squares * (folds[:taken] == fold)
            folds[taken], overlapping[taken] = fold, by_fold[fold]
            filled[fold] += weight
            members[label, fold] += 1
            taken += 1
        rows, waiting, folds = waiting[:taken], waiting[taken:], folds[:taken]
        plan = plan._replace(
            end=plan.end + int(folds.max()) + 1,
            folds=put(plan.folds, rows, plan.end + folds),
            mates=put(plan.mates, rows, filled[folds] - weights[:taken]),
            overlapping=put(plan.overlapping, rows, overlapping[:taken]),
        )
        yield plan
