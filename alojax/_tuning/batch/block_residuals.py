"""The residuals of least squares without a set of rows S, from those of the fit on all rows.

They are ``(I − H·W)⁻¹ r``, where ``H = A·Bᵀ`` is the block of ``X·G·Xᵀ`` for the rows in S, G is the inverse Hessian,
and W and r are those rows' weights and residuals. If S has more rows than A has columns, Woodbury's identity gives the
smaller form ``r + B(I − Aᵀ·W·B)⁻¹ Aᵀ·W·r``. Either is a linear map that serves every target with that Hessian.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from ..._backend.arrays import Array, Index, greatest_of_each, overwrite, xp
from ..._backend.control import in_chunks
from ..._backend.lapack import inverses
from ..._backend.memory import CHUNK_NUMBERS
from ..._inputs.sets import Sets
from ..._risk.blocks import amplification_of

Maps: TypeAlias = list[Array]
"""For sets of one size: a stack of matrices for the first form, or two for Woodbury's. They multiply row vectors."""


class Bucket(NamedTuple):
    """Sets that are padded to one size.

    Attributes
    ----------
    members, weights
        (sets, size). The rows that leave, and their weights. Padding repeats a row, with the weight 0.
    predicted
        How many of a set's first members can be among those that it predicts.
    """

    members: Array
    weights: Array
    predicted: int

    def map_shapes(self, rank: int) -> list[tuple[int, int, int]]:
        sets, size = self.members.shape
        return [(sets, size, self.predicted)] if size <= rank else [(sets, size, rank), (sets, rank, self.predicted)]

    def maps(self, left: Array, right: Array, gains: Array) -> tuple[Maps, Array]:
        """For ``A = left·diag(γ)`` and ``B = right``. Also how much the maps amplify errors at most.

        The results have a leading axis over the rows γ of ``gains``.
        """
        rank, size = left.shape[1], self.members.shape[1]

        def of_some(some: Index) -> tuple[Maps, Array]:
            weighted, own = left[self.members[some]] * self.weights[some][..., None], right[self.members[some]][:, None]
            weighted = weighted[:, None] * gains[:, None]
            products = weighted @ own.mT if size <= rank else own.mT @ weighted
            inverse = inverses(xp.eye(side := min(size, rank)) - products.reshape(-1, side, side))
            inverse, amplification = inverse.reshape(products.shape), amplification_of(inverse).reshape(-1, len(gains))
            if size <= rank:
                return [inverse[..., : self.predicted]], amplification
            return [weighted, inverse @ own[..., : self.predicted, :].mT], amplification

        maps, amplification = in_chunks(of_some, len(self.members), 4 * CHUNK_NUMBERS // (size * rank))
        return [each.swapaxes(0, 1) for each in maps], greatest_of_each(amplification.T)

    def of_members(self, values: Array) -> Array:
        """From (targets, rows) to (sets, targets, size)."""
        return xp.take(values, self.members, axis=1, mode="clip").swapaxes(0, 1)


def mapped(residuals: Array, maps: Maps) -> Array:
    """The held-out residuals of the predicted members, from `Bucket.of_members` of the fit's residuals."""
    found = residuals @ maps[0].astype(residuals.dtype)
    if len(maps) == 1:
        return found
    return residuals[..., : maps[1].shape[-1]] + found @ maps[1].astype(residuals.dtype)


class SetLayout(NamedTuple):
    """Which rows leave together.

    Attributes
    ----------
    buckets
        Empty if each row leaves alone.
    places
        Each row's place among the predicted members of all the sets, or 0 for a row that is never held out.
    held_out, tested
        Whether each row is ever held out, and its weight if so.
    """

    buckets: tuple[Bucket, ...]
    places: Array
    held_out: Array
    tested: Array

    @classmethod
    def of(cls, sets: Sets, weights: np.ndarray) -> "SetLayout":
        rows, held_out = len(weights), np.asarray(sets.labels) < sets.count
        unused = None if sets.unused is None else np.sort(np.where(sets.unused, np.arange(rows), rows))
        buckets, listed = [], [np.zeros(0, int)]
        for members in map(np.asarray, sets.members):
            predicted = 1 if sets.overlap else members.shape[1]
            listed.append(members[:, :predicted].ravel())
            if unused is not None:
                most = (unused < rows).sum(axis=1).max()
                members = np.hstack([members, unused[sets.labels[members[:, 0]], :most]])
            own_weights = np.append(weights, 0).astype(weights.dtype)[members]
            buckets.append(Bucket(np.minimum(members, rows - 1), own_weights, predicted))
        order = np.concatenate(listed)
        places = overwrite(np.zeros(rows + 1, int), order, np.arange(len(order)))[:rows]
        return cls(tuple(buckets), places, held_out, weights * held_out)

    def by_row(self, parts: list[Array]) -> Array:
        """From (sets, targets, predicted) for each bucket to (targets, rows)."""
        joined = xp.hstack([part.swapaxes(0, 1).reshape(part.shape[1], -1) for part in parts])
        return xp.take(joined, self.places, axis=1, mode="clip")

    def left_out(self, residuals: Array, maps: list[Maps]) -> Array:
        """The held-out residuals, from the fit's. Both are (targets, rows)."""

        def of_some(some: Index) -> Array:
            own = residuals[some]
            return self.by_row(
                [mapped(each.of_members(own), its) for each, its in zip(self.buckets, maps, strict=True)]
            )

        listed = sum(bucket.members.size for bucket in self.buckets)
        return in_chunks(of_some, len(residuals), 4 * CHUNK_NUMBERS // listed)
