"""Which rows are tested on, and which sizes are tried.

With groups, an order keeps each group's rows together, and a size is rounded to the end of a group.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from .._backend.arrays import Array, xp
from .._backend.choice import backend_for, is_traced, running_on
from .._backend.compilation import compiled
from .._backend.memory import available_memory
from .._backend.precision import working_dtype
from .._backend.random import fold_in
from .._data.types import ArrayLike, Numbers
from .._inputs.checks import Data
from .._inputs.sets import Sets
from .._inputs.splits import Split, as_test_set, concrete, require_rows, shuffled

_MOST_SIZES = 40


def as_sizes(sizes: ArrayLike | None) -> np.ndarray | None:
    """Check the argument ``sizes``, and convert it to integers."""
    if sizes is None:
        return None
    given = concrete("sizes", sizes)
    if (
        given.ndim != 1
        or not given.size
        or given.dtype.kind not in "iuf"
        or not np.all((given >= 1) & (given % 1 == 0))
    ):
        raise ValueError(f"sizes is {sizes!r}, and must be a sequence of whole numbers of rows, each at least 1.")
    return np.minimum(given.astype(np.float64), 2.0**62).astype(np.int64)


def train_and_test_rows(
    data: Data, test: Numbers | None, sizes: np.ndarray | None, key: Array, classes: bool, groups: Split | None
) -> tuple[Array, Array]:
    """The numbers of the rows to draw subsets from, and of those to test on.

    By default, n / log n of the n rows or groups are tested on, or fewer if ``sizes`` need the others.
    """
    rows = len(data.y)
    if rows < 4:
        raise ValueError(f"X has {rows} rows, too few to split into a training and a test set. Give at least 4.")
    if test is None:
        # A share is rounded to whole groups, by up to half of the largest.
        count, margin = (rows, 0) if groups is None else (groups.sets.count, np.bincount(groups.sets.labels).max() / 2)
        test = min(usual_test_size(count) / count, 1 if sizes is None else max(rows - sizes.max() - margin, 2) / rows)
    found = as_test_set(test, data.y, data.weights, groups, key, classes)
    require_rows(found, data.y, data.weights, False, False)
    if groups is not None:
        counted = True if is_traced(data.weights) else np.asarray(data.weights) > 0
        return np.flatnonzero((found.sets.labels > 0) & counted), found.sets.members[0][0]
    return _training_rows(found.sets.labels, rows - found.sets.members[0].size), found.sets.members[0][0]


def usual_test_size(rows: int) -> int:
    return min(math.ceil(rows / math.log(rows)), rows // 2)


def default_sizes(rows: int, pool: int, groups: Sets | None, every: bool = False) -> np.ndarray:
    """Sizes from √rows to ``pool``: ``every`` one, or in steps of √rows. If those are too many, a geometric series.

    With groups, √rows is rounded up to a multiple of their mean size.
    """
    unit = 1 if groups is None else rows / groups.count
    least, every = min(round(math.ceil(rows**0.5 / unit) * unit), pool), every and groups is None
    sizes = np.arange(pool, least - 1, -1 if every else -least)[::-1]
    return (
        sizes
        if every or len(sizes) <= _MOST_SIZES
        else np.unique(np.geomspace(least, pool, _MOST_SIZES).round().astype(int))
    )


def require_room(sizes: np.ndarray, pool: int, rows: int, tested: int) -> None:
    """Raise if a size is more than there are rows to draw, or if the predictions would not fit in memory."""
    if sizes.max() > pool:
        kept = f", since {rows - pool} of the {rows} are kept for testing or have no weight" * (pool < rows)
        raise ValueError(f"sizes goes up to {sizes.max()}, but only {pool} rows can be trained on{kept}. Lower it.")
    needed, available = 8 * working_dtype().itemsize * len(sizes) * tested, available_memory()
    if needed > available:
        raise ValueError(
            f"Predicting {tested} rows at {len(sizes)} sizes needs about {needed / 1e9:.0f} GB of memory, but the "
            f"device has {available / 1e9:.0f} GB. Give fewer sizes."
        )


@compiled
def _training_rows(labels: Array, count: int) -> Array:
    return xp.argsort(labels == 0, stable=True)[:count]


def group_orders(groups: Sets, pool: np.ndarray, y: Array, bags: int, key: Array, classes: bool) -> np.ndarray:
    """(bags, rows): for each member, the rows ``pool`` with their groups in a random order.

    If y holds ``classes`` and is not traced, the order is stratified by the class of each group's first row.
    """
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
    """``at(sizes)`` at the `rounded` sizes, of which several may coincide.

    ``at`` is called with distinct, ascending sizes, and its result has this ``axis`` for them.
    """
    if groups is None:
        return at(sizes)
    distinct, places = np.unique(rounded(groups, order, sizes), return_inverse=True)
    return xp.take(at(distinct), places, axis=axis)
