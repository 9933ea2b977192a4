"""Which rows are held out together: single rows, groups, folds or one test set."""

import numpy as np

from .._backend.arrays import Array, gather, ratio, segment_sum, xp
from .._backend.tree import Tree, static

_BUCKET_RATIO = 4
"""Sets are padded to a common size only with others at most this much larger."""


class Sets(Tree):
    """Disjoint sets of rows, numbered from 0. Sets made on the host hold NumPy arrays, which stay concrete under jit.

    Attributes
    ----------
    labels
        Each row's set, or ``count`` for a row that is never held out.
    members
        The rows of each set, in an order unrelated to the data's: arrays of shape (sets, size), padded with the number
        of rows, that list the sets in order. Empty if every row is a set.
    unused
        (sets, rows). Rows outside a set that are not trained on either, if there are any.
    complete
        Whether every row is in a set.
    rescale
        Whether the strength shrinks with the share of the weight that is trained on.
    blocks
        If each set's fit sees only earlier rows, the rows are taken to be in time order, where neighbours' errors are
        dependent. So many runs of consecutive test rows are then the observations of a standard error. Otherwise 0.
    """

    labels: Array
    members: tuple[Array, ...]
    count: int = static()
    unused: Array | None = None
    complete: bool = static(default=True)
    rescale: bool = static(default=False)
    blocks: int = static(default=0)

    @property
    def single(self) -> bool:
        """Whether every row is a set."""
        return not self.members

    @property
    def plain(self) -> bool:
        """Whether a refit differs from the full fit only by the loss of its own set."""
        return self.unused is None and not self.rescale

    def absent(self, index: Array | int) -> Array:
        """The rows that the fit for a set, or for each of several, does not see."""
        own = self.labels == xp.asarray(index)[..., None]
        return own if self.unused is None else own | xp.asarray(self.unused)[index]

    def sum(self, values: Array) -> Array:
        """From an entry per row to a total per set."""
        return values if self.single else segment_sum(values, self.labels, self.count)

    def to_rows(self, values: Array) -> Array:
        """From an entry per set to one per row, with 0 for the rows in no set."""
        return values if self.single else gather(values, self.labels)

    def leading(self, size: int) -> Array:
        """(sets, size). The first members of each set."""
        padded = (
            xp.pad(bucket[:, :size], ((0, 0), (0, max(size - bucket.shape[1], 0))), constant_values=len(self.labels))
            for bucket in self.members
        )
        return xp.concatenate(list(padded))


def single_rows(rows: int) -> Sets:
    """Leave-one-out."""
    return Sets(np.arange(rows, dtype=np.int32), (), rows)


def from_labels(labels: np.ndarray, unused: np.ndarray | None = None) -> tuple[Sets, np.ndarray]:
    """Sets from labels 0, 1, ..., with −1 for no set. Also returns the label of each set, since they are renumbered."""
    rows, sizes = len(labels), np.bincount(labels[labels >= 0])
    depth = np.floor(np.log(sizes.max() / sizes) / np.log(_BUCKET_RATIO))
    order = np.argsort(depth, kind="stable")
    labels, sizes = np.append(np.argsort(order), len(order))[labels], sizes[order]

    shuffled = np.random.default_rng(0).permutation(rows)
    by_set, starts = shuffled[np.argsort(labels[shuffled], kind="stable")], np.cumsum(sizes) - sizes
    members = []
    for level in np.unique(depth):
        bucket = depth[order] == level
        places = np.arange(sizes[bucket].max())
        found = by_set[np.minimum(starts[bucket, None] + places, rows - 1)]
        members.append(np.where(places < sizes[bucket, None], found, rows).astype(np.int32))
    kept = None if unused is None else unused[order]
    return Sets(labels.astype(np.int32), tuple(members), len(order), kept, int(sizes.sum()) == rows), order


def in_time_blocks(blocks: int, weights: Array, tested: Array, groups: Sets | None) -> Array:
    """Each row's block. The first ``blocks`` share out the test rows, or their groups, evenly and in order.

    The rows that are only trained on fill further blocks, which are at least as long.
    """
    if groups is None:
        return _consecutive(blocks, weights > 0, tested > 0)
    weight = groups.sum(weights)
    order = xp.argsort(ratio(groups.sum(weights * xp.arange(len(weights))), weight))
    labels = _consecutive(blocks, weight[order] > 0, groups.sum(tested)[order] > 0)
    return groups.to_rows(labels[xp.argsort(order)])


def _consecutive(blocks: int, present: Array, tested: Array) -> Array:
    trained = present & ~tested
    tests, others = xp.maximum(tested.sum(), 1), trained.sum()
    count = xp.minimum(blocks, tests)
    of_test = (xp.cumsum(tested) - 1) * count // tests
    of_other = count + (xp.cumsum(trained) - 1) * count // xp.maximum(tests, others)
    return xp.where(tested, of_test, xp.where(trained, of_other, 0))


def removed_fraction(weights: Array, frequency: bool) -> Array:
    """How much of each row's weight counts as one observation: all, or one repeat's worth."""
    return 1 / xp.where(weights > 1, weights, 1) if frequency else xp.ones_like(weights)


def training_weights(sets: Sets, weights: Array, fraction: Array, index: Array) -> Array:
    """The weights of the fit for a set. Repeats of a row leave one at a time only if sets are single rows."""
    return weights * (1 - sets.absent(index) * (fraction if sets.single else 1))
