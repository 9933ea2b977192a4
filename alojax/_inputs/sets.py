"""Which rows are held out together: single rows, groups, neighborhoods, folds or one test set."""

import numpy as np

from .._backend.arrays import Array, gather, overwrite, ratio, segment_sum, xp
from .._backend.tree import Tree, static

_BUCKET_RATIO = 4
"""Sets are padded to a common size only with others at most this much larger."""


class Sets(Tree):
    """Sets of rows, numbered from 0. Sets made on the host hold NumPy arrays, which stay concrete under jit.

    Attributes
    ----------
    labels
        Each row's set, or ``count`` for a row that is never held out.
    members
        The rows of each set, shuffled. Sets of similar size share a *bucket*: an array of shape (sets, size), padded
        with the number of rows. The buckets list the sets in order. Empty if every row is a set.
    unused
        (sets, rows). Rows outside a set that are not trained on either, if there are any.
    complete
        Whether every row is in a set.
    rescale
        Whether the strength shrinks with the share of the weight that is trained on.
    blocks
        Nonzero if each set's fit sees only earlier rows. The rows are then taken to be a time series with dependent
        errors, and the standard error is computed from this many blocks of consecutive test rows.
    overlap
        0 if the sets are disjoint, and otherwise their mean size. They are then neighborhoods: each row has its own
        set, in which it is the first member. The other members are held out with it, but predicted by their own sets'
        fits.
    """

    labels: Array
    members: tuple[Array, ...]
    count: int = static()
    unused: Array | None = None
    complete: bool = static(default=True)
    rescale: bool = static(default=False)
    blocks: int = static(default=0)
    overlap: float = static(default=0.0)

    @property
    def single(self) -> bool:
        """Whether every row is a set."""
        return not self.members

    @property
    def plain(self) -> bool:
        """Whether a refit differs from the full fit only by the loss of its own set."""
        return self.unused is None and not self.rescale

    def absent(self, index: Array | int) -> Array:
        """A mask of the rows that are left out of the fit for set ``index``, which may be an array."""
        if self.overlap:
            return self._neighbors_of(xp.asarray(index))
        own = self.labels == xp.asarray(index)[..., None]
        return own if self.unused is None else own | xp.asarray(self.unused)[index]

    def sum(self, values: Array) -> Array:
        """For each set, the sum of ``values`` over the rows that it predicts."""
        return values if self.single else segment_sum(values, self.labels, self.count)

    def to_rows(self, values: Array) -> Array:
        """For each row, its set's entry of ``values``, or 0 if it is in no set."""
        return values if self.single else gather(values, self.labels)

    def on_own_rows(self, indices: Array, z: Array) -> Array:
        """From the predictions ``z`` of the fits for the sets ``indices``: each row's held-out one, or else 0."""
        own = self.labels == indices[:, None]
        first = own & (xp.arange(len(indices))[:, None] == own.argmax(axis=0))  # a batch's padding repeats a set
        return xp.where(first.T, xp.moveaxis(z, (0, 1), (-1, -2)), 0).sum(axis=-1).T

    def sum_absent(self, values: Array) -> Array:
        """For each set, the sum of ``values`` over all its members. It equals `sum` unless sets overlap."""
        if not self.overlap:
            return self.sum(values)
        return xp.concatenate([gather(values, bucket).sum(axis=1) for bucket in self.members])

    def covering(self, values: Array) -> Array:
        """For each row, the sum of ``values`` over the sets that contain it. This is the transpose of `sum_absent`."""
        if not self.overlap:
            return self.to_rows(values)
        widths = np.repeat([bucket.shape[1] for bucket in self.members], [len(bucket) for bucket in self.members])
        members = xp.concatenate([bucket.ravel() for bucket in self.members])
        return segment_sum(xp.repeat(values, widths), members, len(self.labels))

    def shares(self) -> Array | float:
        """``1/√m`` for a row in m sets. With this factor, a sum of squares over the sets counts each row once."""
        return self.covering(xp.ones(self.count)) ** -0.5 if self.overlap else 1.0

    def _neighbors_of(self, index: Array) -> Array:
        flat, rows, start = index.ravel(), len(self.labels), 0
        absent = xp.zeros((len(flat), rows + 1), bool)
        for bucket in self.members:
            inside = (flat >= start) & (flat < start + len(bucket))
            members = xp.where(inside[:, None], xp.asarray(bucket)[xp.clip(flat - start, 0, len(bucket) - 1)], rows)
            absent, start = overwrite(absent, (xp.arange(len(flat))[:, None], members), True), start + len(bucket)
        return absent[:, :rows].reshape(*index.shape, rows)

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
    order = np.argsort(_bucket_of(sizes), kind="stable")
    labels, sizes = np.append(np.argsort(order), len(order))[labels], sizes[order]

    shuffled = np.random.default_rng(0).permutation(rows)
    by_set, starts = shuffled[np.argsort(labels[shuffled], kind="stable")], np.cumsum(sizes) - sizes
    members, kept = _in_buckets(by_set, starts, sizes, rows), None if unused is None else unused[order]
    return Sets(labels.astype(np.int32), members, len(order), kept, int(sizes.sum()) == rows), order


def from_neighborhoods(starts: np.ndarray, listed: np.ndarray) -> tuple[Sets, np.ndarray]:
    """Sets in which row i is held out with ``listed[starts[i]:starts[i + 1]]``, and the row of each set."""
    rows, sizes = len(starts) - 1, np.diff(starts)
    own = np.flatnonzero(listed == np.repeat(np.arange(rows), sizes))
    listed = np.array(listed)
    listed[own], listed[starts[:-1]] = listed[starts[:-1]], np.arange(rows)
    order = np.argsort(_bucket_of(sizes), kind="stable")
    members = _in_buckets(listed, starts[order], sizes[order], rows)
    return Sets(np.argsort(order).astype(np.int32), members, rows, overlap=float(sizes.mean())), order


def _bucket_of(sizes: np.ndarray) -> np.ndarray:
    return np.floor(np.log(sizes.max() / sizes) / np.log(_BUCKET_RATIO))


def _in_buckets(listed: np.ndarray, starts: np.ndarray, sizes: np.ndarray, rows: int) -> tuple[Array, ...]:
    """`Sets.members`, for the sets ``listed[start : start + size]``, which must be sorted by bucket."""
    members, buckets = [], _bucket_of(sizes)
    for bucket in np.unique(buckets)[:, None] == buckets:
        places = np.arange(sizes[bucket].max())
        found = listed[np.minimum(starts[bucket, None] + places, len(listed) - 1)]
        members.append(np.where(places < sizes[bucket, None], found, rows).astype(np.int32))
    return tuple(members)


def in_time_blocks(blocks: int, weights: Array, tested: Array, groups: Sets | None) -> Array:
    """Each row's block of time. The test rows, or their groups, are split in order into ``blocks`` equal blocks.

    Rows that are only trained on go into further blocks, which are at least as long.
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
    """The share of each row's weight w that is one observation: 1 or, for frequency weights, ``min(1, 1/w)``."""
    return 1 / xp.where(weights > 1, weights, 1) if frequency else xp.ones_like(weights)


def training_weights(sets: Sets, weights: Array, fraction: Array, index: Array) -> Array:
    """The weights of the fit for set ``index``. A single row loses ``fraction`` of its weight, and a larger set all."""
    return weights * (1 - sets.absent(index) * (fraction if sets.single else 1))
