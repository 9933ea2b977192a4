"""Subsets that hold whole groups. An order keeps each group's rows together, and sizes are rounded to a group's end."""

from collections.abc import Callable

import jax
import numpy as np

from .._backend.arrays import Array, xp
from .._backend.choice import backend_for, is_traced, running_on
from .._backend.random import fold_in
from .._inputs.sets import Sets
from .._inputs.splits import concrete, shuffled


def group_orders(groups: Sets, pool: np.ndarray, y: Array, bags: int, key: Array, classes: bool) -> np.ndarray:
    """(bags, pool). If y holds ``classes`` and is not traced, a group is stratified by the class of its first row."""
    key, (_, first, places) = concrete("With groups, key", key), np.unique(groups.labels[pool], True, True)
    strata = np.asarray(y)[pool[first]] if classes and not is_traced(y) else np.zeros(len(first))
    with jax.core.eval_context(), running_on(backend_for(needs_host=True)):
        keys = (fold_in(key, np.array(1 + member)) for member in range(bags))
        ranks = [np.argsort(shuffled(own, strata, np.ones(len(first)), classes)) for own in keys]
    return np.array([pool[np.argsort(rank[places], kind="stable")] for rank in ranks])


def rounded(groups: Sets | None, order: Array, sizes: np.ndarray) -> np.ndarray:
    """The nearest sizes at which an order's first rows are whole groups. Only 0 becomes 0."""
    if groups is None:
        return sizes
    ends = np.append(np.flatnonzero(np.diff(np.asarray(groups.labels)[order])) + 1, len(order))
    return np.where(sizes > 0, ends[np.searchsorted((ends[:-1] + ends[1:]) / 2, sizes)], 0)


def at_rounded(
    groups: Sets | None, order: Array, sizes: np.ndarray, at: Callable[[np.ndarray], Array], axis: int = 0
) -> Array:
    """``at`` takes distinct, ascending sizes, and has this axis for them."""
    if groups is None:
        return at(sizes)
    distinct, places = np.unique(rounded(groups, order, sizes), return_inverse=True)
    return xp.take(at(distinct), places, axis=axis)
