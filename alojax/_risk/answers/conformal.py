"""The weighted quantile of held-out scores, for conformal intervals and sets."""

import math
import numbers
from typing import NamedTuple

import jax
import numpy as np

from ..._backend.arrays import Array, total, xp
from ..._backend.choice import backend_for, is_traced, on_host, running_on
from ..._backend.precision import eps
from ..._backend.sharding import whole
from ..._inputs.sets import Sets, removed_fraction


class Rank(NamedTuple):
    """Defines a quantile: the least score at which the ``masses`` of the rows up to it sum to ``needed``."""

    masses: Array
    needed: Array


def as_level(level: float) -> float:
    if not (isinstance(level, numbers.Real) and 0 < level < 1):
        raise ValueError(f"level is {level!r}, and must be a plain number between 0 and 1, such as 0.9.")
    return float(level)


def conformal_rank(level: Array | float, weights: Array, frequency: bool, groups: Sets | None) -> Rank:
    """The weighted form of the rank ``level·(n + 1)``.

    The 1 stands for a new observation, whose score may exceed all others. Its mass is the weighted mean of theirs.
    """
    masses = weights if frequency else weights / weights.max()  # so that counts, or equal weights, add up exactly
    own = masses * removed_fraction(weights, frequency) if groups is None else groups.to_rows(groups.sum(masses))
    # In floating point 0.9 · 100 might be just over 90, which would take one row too many.
    return Rank(masses, level * (total(masses) + total(masses * own) / total(masses)) * (1 - 8 * eps()))


def quantile(values: Array, rank: Rank) -> Array:
    """Of ``values`` over the training rows, which are its second axis."""
    values, (masses, needed) = xp.moveaxis(values, 1, -1), rank
    if on_host():
        # For speed, rows that are on one side of the quantile for all of these new rows are left out of the sort.
        flat = values.reshape(-1, len(masses))
        least, most = np.nan_to_num(flat.min(axis=0), nan=-np.inf), np.nan_to_num(flat.max(axis=0), nan=np.inf)
        below, above = most < _by_sorting(least, masses, needed), least > _by_sorting(most, masses, needed)
        undecided = ~below & ~above & (masses > 0)
        values, masses, needed = values[..., undecided], masses[undecided], needed - masses[below].sum()
    return _by_sorting(values, masses, needed)


def _by_sorting(values: Array, masses: Array, needed: Array) -> Array:
    if on_host() and not np.ptp(masses):
        place = int(np.clip(np.ceil(needed / masses[0]), 1, len(masses))) - 1
        return np.partition(values, place, axis=-1)[..., place]
    order = xp.argsort(values, axis=-1)
    place = xp.sum(xp.cumsum(masses[order], axis=-1) < needed, axis=-1, keepdims=True)
    row = xp.take_along_axis(order, xp.minimum(place, len(masses) - 1), axis=-1)
    return xp.take_along_axis(values, row, axis=-1)[..., 0]


def require_enough(level: float, weights: Array, frequency: bool, groups: Sets | None) -> None:
    """Raise if the quantile would lie beyond all the scores. Traced weights pass."""
    if is_traced(weights):
        return
    with jax.core.eval_context(), running_on(backend_for(needs_host=True)):
        masses, needed = conformal_rank(level, np.asarray(whole(weights), np.float64), frequency, groups)
    if needed > (mass := masses.sum()):
        count, noun = mass / (needed / level - mass), "rows" if groups is None else "groups"
        greatest = math.floor(1000 * count / (count + 1)) / 1000
        raise ValueError(
            f"A level of {level:g} needs at least {math.ceil(round(level / (1 - level), 6))} {noun}, but with their "
            f"weights these count as {count:.4g}. Collect more, or lower the level to {greatest:g}."
        )
