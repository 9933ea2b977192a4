"""When a walk over the strengths may end, and whether a choice is at an end. Each rule gives a boolean per problem.

`curves.py` defines the terms. A walk down ends once the risk has stopped falling and the fit has stopped changing, or
early if the fit is well past the best. A walk up ends once no stronger penalty can be the best.
"""

import functools

import numpy as np

from ..._backend.precision import by_precision, eps
from .curves import Landmarks, Traits, Trials

_SAME_DF = 0.01
"""Fits whose degrees of freedom differ by less are taken to be the same fit."""
_VISIBLE_DF, _CHANCE = 1e-4, 16
"""A change in the df that is well above their rounding, and a χ² of 1 degree of freedom that is beyond chance."""
_SAME_LOSS = 1e-3
"""A change in the training loss of less than this share is negligible."""
_MOST_DF = 0.75
"""A fit with this share of the greatest possible degrees of freedom has fitted most rows, and not only the largest."""
_DECADES_LEFT = 50
"""A fall in the risk is ignored if it would not reach the least value within so many more decades."""
_DIVERGED = 3
"""A held-out log loss of this multiple of its least is taken to be diverging, as it does on separated classes."""
_CROWDED, _FEW_ROWS = 0.25, 200
"""On up to the second number of rows, a walk never ends early if the best fit has the first number of df per row."""


def is_level(a: np.ndarray, b: np.ndarray, trials: Trials, traits: Traits) -> np.ndarray:
    """Whether two risks agree to 6 digits.

    If the loss has an arbitrary constant, those are of the training loss's range.
    """
    size = np.minimum(np.abs(a), np.abs(b))
    if traits.arbitrary_level:
        size = np.fmin(size, np.abs(trials.first.training_loss - trials.last.training_loss) + eps() ** 0.5 * size)
    return np.abs(a - b) <= by_precision(1e-6, 1e-4) * size


def weakest_strength(marks: Landmarks) -> np.ndarray:
    """The weakest strength that is ever tried. Without one, the risk of separable classes could fall for ever."""
    return marks.weak * by_precision(1e-10, 1e-4)


class WeakEnd:
    """The rules of a walk towards weaker penalties."""

    def __init__(self, trials: Trials, marks: Landmarks, traits: Traits) -> None:
        self._trials, self._marks, self._traits, self._counts = trials, marks, traits, trials.counts
        self._first, self._before, self._last = trials.first, trials.at(self._counts - 2), trials.at(self._counts - 1)
        self._decade_ago = trials.at(trials.place_of(9.9 * self._last.strength) - 1)
        self._is_below_weak = self._last.strength < marks.weak

    def verdicts(self) -> tuple[np.ndarray, np.ndarray]:
        """Two masks: the problems whose walk ends, and those whose walk ends unless the score test finds a signal."""
        traits, last = self._traits, self._last
        ends = (last.strength < weakest_strength(self._marks)) | self._has_failed()
        not_falling = (self._counts > 1) & ~np.isnan(last.df) & ~self._is_falling()
        if not not_falling.any():
            return ends, not_falling
        if traits.log_odds and not (traits.sparse or traits.small):
            ends |= not_falling & self._is_diverging()
        at_limit, overfitted = not_falling & self._is_at_limit, not_falling & self._is_overfitted()
        if traits.iterative and not traits.sparse:
            # Randomized degrees of freedom are too noisy to show that a few columns are still held back.
            return ends, ~ends & (at_limit | overfitted)
        # Dependent columns leave the df short for good. Nearly dependent ones do so until a far weaker penalty.
        is_short = (last.df < self._marks.full_df - 0.5) & (self._marks.full_df < traits.rows) & ~self._interpolates
        if (doubted := at_limit & is_short).any() and not (traits.kinked or traits.nonconvex):
            goes_on = doubted & self._finds_a_direction()
            tested = doubted & ~goes_on & traits.exact_start
            at_limit, overfitted = at_limit & ~goes_on & ~tested, (overfitted | tested) & ~goes_on
        return ends | at_limit, ~ends & ~at_limit & overfitted

    def is_near_enough(self) -> np.ndarray:
        """Whether the walk may end here, given that the next fit has failed.

        The risk must have stopped falling, or fall by under half as much as before and by a negligible amount. Also the
        fit must have stopped changing, or the held-out loss must be twice its least.
        """
        earlier, before, last = self._trials.at(self._counts - 3), self._before, self._last
        fall, least = before.cost - last.cost, self._trials.loss.min(axis=1)
        fading = (2 * fall < earlier.cost - before.cost) & (fall < 2e-4 * np.abs(last.cost - last.training_cost))
        not_falling = fading | ~self._is_falling() | self._is_level(before.cost, last.cost)
        return (self._counts > 2) & not_falling & (self._is_at_limit | (last.loss - least > np.abs(least)))

    @np.errstate(all="ignore")
    def _finds_a_direction(self) -> np.ndarray:
        """Under a ridge term, whether the fit has begun to move in a direction of tiny curvature e.

        At a strength s ≫ e that direction adds e/s to the df, and takes ``2·G·e/s`` off the training loss, where G is
        its whole gain. So the fall of the training loss grows as s shrinks. Once the df show it, G must be well above
        what noise gains, which is about ``(loss − training loss) / (2·df)``.
        """
        earlier, before, last = self._trials.at(self._counts - 3), self._before, self._last
        fall, gained_df = before.training_loss - last.training_loss, last.df - before.df
        rate = fall / np.log(before.strength / last.strength)
        earlier_rate = (earlier.training_loss - before.training_loss) / np.log(earlier.strength / before.strength)
        grows = (rate > earlier_rate) & (fall > by_precision(1e-11, 1e-4) * np.abs(last.training_loss))
        beyond_chance = fall * last.df > _CHANCE * gained_df * (last.loss - last.training_loss)
        shows_in_df = gained_df > np.maximum(_VISIBLE_DF, before.df - earlier.df)
        return grows & (beyond_chance | ~shows_in_df)

    def _is_diverging(self) -> np.ndarray:
        """Whether the held-out log loss is far above its least, after the training loss has halved.

        Weaker penalties then only push separated rows further out, and those fits are the slowest of all. Before the
        training loss has fallen, one extreme row can cause such a rise while the signal is still to come.
        """
        last, least = self._last, self._trials.loss.min(axis=1)
        has_risen = (last.loss > _DIVERGED * least) & (last.loss < np.inf)
        return has_risen & (last.training_loss < self._first.training_loss / 2)

    def _has_failed(self) -> np.ndarray:
        """Whether the last fits failed over `Traits.patience` decades, after a success or below the weak landmark."""
        trials, patience = self._trials, self._traits.patience
        if not (failed := np.isnan(self._last.df)).any():
            return failed
        after_success = (~np.isnan(trials.df) * np.arange(1, trials.df.shape[1] + 1)).max(axis=1)
        long_enough = trials.at(after_success).strength >= 0.99 * 10**patience * self._last.strength
        return failed & long_enough & ((trials.best.cost < np.inf) | self._is_below_weak | (patience == 0))

    def _is_falling(self) -> np.ndarray:
        """Whether the loss or the cost fell at the last step, and has changed over the last decade.

        Once the fit interpolates only the loss counts, since a ranking can go on improving for ever. Once the fit has
        stopped changing, a fall does not count if it is too slow to reach the least value so far.
        """

        def falls(values: np.ndarray, before: np.ndarray, last: np.ndarray, ago: np.ndarray) -> np.ndarray:
            hopeless = _DECADES_LEFT * np.abs(ago - last) < last - values.min(axis=1)
            return (last < before) & ~self._is_level(last, ago) & ~(hopeless & self._is_at_limit)

        points = (self._trials, self._before, self._last, self._decade_ago)
        return falls(*(each.loss for each in points)) | (falls(*(each.cost for each in points)) & ~self._interpolates)

    @functools.cached_property
    def _interpolates(self) -> np.ndarray:
        """Whether the training loss is negligible beside the least held-out loss, with a slight penalty or many df.

        The first condition alone also holds where a few huge rows make up the held-out loss, long before the others are
        fitted. A kinked loss reaches 0 at a positive strength, and every weaker penalty then gives the same fit.
        """
        last, reference = self._last, np.fmin(self._first.training_loss, self._trials.loss.min(axis=1))
        negligible = (last.training_loss >= 0) & (last.training_loss < _SAME_LOSS * reference)
        if self._traits.arbitrary_level:
            return negligible & self._is_below_weak
        slight = self._is_below_weak if self._traits.sparse else last.strength < self._marks.weak * by_precision(1e4, 1)
        is_zero = self._traits.kinked & (last.training_loss < by_precision(1e-12, 1e-6) * reference)
        return negligible & (slight | is_zero | (last.df > _MOST_DF * self._marks.full_df))

    @functools.cached_property
    def _is_at_limit(self) -> np.ndarray:
        """Whether the fit interpolates, has all its degrees of freedom, or has not changed for a decade."""
        traits, last, ago, full_df = self._traits, self._last, self._decade_ago, self._marks.full_df
        df = np.minimum(self._before.df, last.df) if traits.sparse else last.df
        # The df do not show a full fit under a kinked loss, where they can be full at any strength, or under a concave
        # penalty, where a coefficient has more than one.
        full = (df > full_df - np.clip(full_df / 100, 0.05, 0.5)) & (not traits.kinked)
        full &= (full_df == 0) | (not traits.nonconvex)
        # A sparse fit with a column per row can still exchange columns.
        exchanges = traits.sparse & (df >= traits.rows - 1) & ~_is_same_fit(last, ago, _SAME_LOSS)
        change = np.abs(last.training_loss - ago.training_loss)
        settled = change < _SAME_LOSS * np.abs(last.training_loss - self._first.training_loss)
        if traits.sparse and not traits.arbitrary_level:
            # With little noise, shrinkage still makes up most of the loss here, and a rise is only a column's entry.
            settled &= change < np.abs(last.loss)
        return self._interpolates | np.where(full, ~exchanges, settled & (self._is_below_weak | (df > full_df - 0.5)))

    def _is_overfitted(self) -> np.ndarray:
        """Whether the df exceed the best fit's by 50%, or by 15% if the loss has risen, and by some 20 more.

        This early end is for sparse and iterative problems, most of whose time would go to strengths past the best.
        """
        traits, trials, last = self._traits, self._trials, self._last
        if traits.small or not (traits.sparse or traits.iterative):
            return np.zeros(len(last.df), bool)
        best, least = trials.best, trials.at(trials.loss.argmin(axis=1))
        rise = (last.loss - least.loss) / np.abs(least.loss - least.training_loss)
        if traits.iterative and traits.outputs > 1:
            return rise > 0.03  # Most outputs of a row have next to no curvature, so the df hardly grow.
        risen = rise > 0.1
        margin = 20 + (0.02 if traits.sparse else 0.05) * self._marks.full_df
        grown = last.df > np.where(risen, 1.15, 1.5) * np.maximum(least.df, best.df) + margin
        crowded = np.minimum(last.df / 2, best.df) > _CROWDED * traits.rows * traits.outputs
        # A likelihood of coupled rows that is worse than the null model's only rises further.
        erratic = crowded & (traits.rows <= _FEW_ROWS) & ~(traits.coupled & (last.loss > self._first.loss))
        return grown & ~erratic

    def _is_level(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return is_level(a, b, self._trials, self._traits)


def is_strong_enough(trials: Trials, marks: Landmarks, traits: Traits, whole: bool) -> np.ndarray:
    """Whether a walk towards stronger penalties ends.

    The training cost is a lower bound on the held-out cost, and grows with the strength. So the walk ends once it
    exceeds the best held-out cost, unless it is to be ``whole``. Once checks have begun only their costs count, since
    ALO's may be far too low. Past the strong landmark, it also ends where the fit has stopped changing or fits fail.
    """
    counted = trials.checked | ~trials.checked.any(axis=1, keepdims=True)
    first, least = trials.first, trials.cost.min(axis=1, where=counted, initial=np.inf)
    beaten = (first.training_cost > least) & (first.cost > least) & (not whole)
    reach, same_loss = (3, by_precision(1e-6, 1e-3)) if traits.sparse else (9.9, _SAME_LOSS)
    still = _is_same_fit(first, trials.at(trials.place_of(first.strength / reach)), same_loss)
    inner = trials.place_of(first.strength / (0.99 * 10**traits.patience))
    failed = np.isnan(trials.df).cumprod(axis=1).sum(axis=1)
    unfittable = (failed > inner) & (inner < trials.counts)
    beyond = (first.strength > marks.strong) & (still | unfittable)
    given_up = unfittable & (traits.patience == 0)
    return beaten | beyond | given_up | (first.strength > marks.strong * by_precision(1e20, 1e8))


def _is_same_fit(a: Trials, b: Trials, same_loss: float) -> np.ndarray:
    close = np.abs(a.training_loss - b.training_loss) <= same_loss * np.abs(a.training_loss)
    return close & (np.abs(a.df - b.df) < _SAME_DF / 2)


def lacks_comparison(strengths: np.ndarray, risks: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Whether some risks failed, and all the others are of fits within half a degree of freedom of each other."""
    valid = np.isfinite(risks)
    spread = df.max(axis=-1, where=valid, initial=-np.inf) - df.min(axis=-1, where=valid, initial=np.inf)
    return (~valid & ~np.isnan(strengths)).any(axis=-1) & (spread < 0.5)


def at_ends(trials: Trials, chosen: Trials, traits: Traits) -> tuple[np.ndarray, np.ndarray]:
    """Whether the chosen trial is equivalent to the strongest fit, and whether to the weakest that has a risk.

    Equivalent fits have the same cost and degrees of freedom. Neither holds for a problem that `lacks_comparison`.
    """
    valid, fitted = trials.cost < np.inf, ~np.isnan(trials.df)
    strongest = trials.at(valid.argmax(axis=1))
    weakest = trials.at(valid.shape[1] - 1 - valid[:, ::-1].argmax(axis=1))
    compared = (chosen.cost < np.inf) & ~lacks_comparison(trials.strength, trials.cost, trials.df)

    def is_at(end: Trials, rises: np.ndarray | np.bool_ = np.False_) -> np.ndarray:
        tied = is_level(chosen.cost, end.cost, trials, traits) & ~rises
        # Noise-free data leave only rounding, which has no relative accuracy.
        tied |= np.abs(chosen.cost - end.cost) <= eps() * np.abs(strongest.cost)
        # A checked cost need not equal an unchecked one of the same fit.
        same_loss = np.abs(chosen.training_loss - end.training_loss) <= 1e-4 * np.abs(end.training_loss)
        tied |= ((chosen.refitted > 0) | (end.refitted > 0)) & same_loss
        return compared & tied & (np.abs(chosen.df - end.df) < _SAME_DF)

    is_null = np.abs(chosen.df - trials.at(fitted.argmax(axis=1)).df) < _SAME_DF
    # On many rows the best penalty gains very little, but any rise beyond rounding shows an interior minimum.
    # Between fits of the same degrees of freedom, a rise can only be rounding.
    rises = weakest.cost - chosen.cost > by_precision(1e-10, 1e-4) * np.abs(chosen.cost)
    rises &= weakest.df - chosen.df > 1e-5
    return is_at(strongest) & is_null, is_at(weakest, rises)
