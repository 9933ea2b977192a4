"""The arithmetic of the repair loop: which sets to refit next, and a bound on what the others would change.

A set's *exposure* e is the part of its metric that ALO could have got wrong, and its *change* c is what a refit did to
that metric. Sets are refitted by falling exposure. The rates c/e of the refitted sets are taken to hold for the rest,
whose smaller steps are if anything more accurate.

The last axis of an array runs over the sets, and any leading axes over problems. Counts have the leading axes alone.
No shape or branch depends on a value, so these functions also run under ``jit``.
"""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, Boolean, descending_order, greatest_of_each, ratio, total, totals, xp

FIRST_BATCH, FIRST_SAMPLE = 16, 48
"""The number of sets in the first batch. It is larger with kinks, where most refits change little and a few much."""
ALL_SETS = 100
"""Up to so many sets are all refitted, unless each takes the general solver for kinks."""
_LONGEST = 50
"""A step is taken to fall short by at most this factor."""


def stretch(leverage: Array) -> Array:
    """The factor by which ALO's step may fall short: ``1 / (1 − leverage)``, and at least 2.

    The loss of a row that nearly determines a coefficient flattens along the step, so the refit lies further on.
    """
    return 1 / xp.clip(1 - leverage, 1 / _LONGEST, 1 / 2)


def exposure_of(values: Array, linear_changes: Array, *other_values: Array) -> Array:
    """The largest change in each row's weighted metric m over ALO's step, or over what that step may have missed.

    Parameters
    ----------
    values
        m at the held-out prediction.
    linear_changes
        The slope of m there, times the shift: the held-out prediction less the full fit's.
    other_values
        m at the full fit's prediction, at ``fitted + stretch(leverage) · shift``, and wherever else a refit may lead.
    """
    found = xp.abs(linear_changes)
    for other in other_values:
        found = xp.maximum(found, xp.abs(other - values))
    return found


def is_forced(values: Array, exposures: Array, influential: Array, exact: Boolean = False) -> Array:
    """Which sets are refitted first, and give no rate c/e: those with no finite ALO, and a few ``influential`` ones.

    A set is influential if one of its rows has a leverage over 1/2. A few such sets are not typical of the others. They
    need no refit where ALO is ``exact``.
    """
    few = total(1 * influential) <= min(FIRST_SAMPLE, influential.shape[-1] // 8)
    return ~xp.isfinite(values + exposures) | (influential & (few & xp.logical_not(exact))[..., None])


class Queue(NamedTuple):
    """The ``order`` of the sets' refits.

    The first ``forced`` are not used for the rates, and any past ``length`` need none.
    """

    order: Array
    forced: Array
    length: Array


def queue_of(forced: Array, urgency: Array) -> Queue:
    """The ``forced`` sets, and then those of positive ``urgency``, greatest first.

    The urgency is usually the exposure.
    """
    keys = xp.where(forced, np.inf, urgency)
    return Queue(descending_order(keys), *totals(1 * forced, 1 * (keys > 0)))


def next_count(queue: Queue, done: Array | int, first_batch: int = FIRST_BATCH) -> Array:
    """How many sets of a queue are done after one more batch. Each batch after the first adds half as many again."""
    sampled = xp.maximum(done - queue.forced, 0)
    batch = xp.where(sampled == 0, first_batch, xp.maximum(min(first_batch, FIRST_BATCH), sampled // 2))
    return xp.minimum(queue.forced + sampled + batch, queue.length)


def remaining_change(
    changes: Array, exposures: Array, queue: Queue, place: Array, done: Array | int, first_batch: int, rare: bool
) -> Array:
    """A bound on the total change of the sets of a queue that come after the first ``done``.

    ``place`` is each set's in the queue. Only the changes of the first ``done`` are read.

    From k rates of mean μ and root mean square σ, and the exposures e of the rest, the bound is
    ``(|μ| + σ/√k)·Σe + 2σ·‖e‖``. The *latest* rates are the last half, and at least half a ``first_batch``.
    With no rate yet the bound is Σe, and it is infinite until the forced sets are done. If changes are ``rare``, the
    latest rates may all be 0 by chance, and so may not lower the bound.
    """
    done = xp.asarray(done)
    sampled = xp.maximum(done - queue.forced, 0)
    recent = xp.minimum(sampled, xp.maximum(sampled - sampled // 2, first_batch // 2))
    seen = (place >= (done - sampled)[..., None]) & (place < done[..., None])
    latest = seen & (place >= (done - recent)[..., None])

    rest = xp.where((place >= done[..., None]) & (place < queue.length[..., None]), exposures, 0)
    exposed, squares = totals(rest, rest**2)
    typical = ratio(exposed, queue.length - done)
    rates = xp.where(seen, ratio(changes, xp.maximum(exposures, typical[..., None])), 0)
    late_rates = xp.where(latest, rates, 0)
    sum_all, squares_all, sum_latest, squares_latest = totals(rates, rates**2, late_rates, late_rates**2)

    def bounds(sum_of_rates: Array, sum_of_squares: Array, count: Array) -> tuple[Array, Array]:
        """``|μ|·Σe``, and the whole bound."""
        count = xp.maximum(count, 1).astype(exposed.dtype)
        drift, spread = xp.abs(sum_of_rates) / count * exposed, xp.sqrt(sum_of_squares / count)
        return drift, drift + spread * (exposed / xp.sqrt(count) + 2 * xp.sqrt(squares))

    # All the rates estimate μ better, but the latest are more like the rest, so the lower bound is taken. The largest
    # recent change is added, in case one more set changes as much.
    _, by_all = bounds(sum_all, squares_all, sampled)
    drift, by_latest = bounds(sum_latest, squares_latest, recent)
    found = xp.maximum(by_all if rare else xp.minimum(by_all, by_latest), drift)
    found += greatest_of_each(xp.where(latest, xp.abs(changes), 0))
    found = xp.where((sampled == 0) | (exposed == 0), exposed, found)
    return xp.where(done < queue.forced, np.inf, found)
