"""The residuals of least squares without a set of rows S, from those of the fit on all rows.

They are ``(I − H·W)⁻¹ r``, where ``H = Uᵀ·diag(γ)·U``, and the weights W and residuals r are those of the rows in S.
U and the gains γ are as in `least_squares`. If S has more rows than U, Woodbury's identity gives the smaller form
``r + Uᵀ(I − diag(γ)·U·W·Uᵀ)⁻¹ diag(γ)·U·W·r``. Either is a linear map that serves every target at one strength.
"""

import functools
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, Index, overwrite, total, xp
from .._backend.compilation import fetch, placed, program
from .._backend.control import in_chunks
from .._backend.lapack import inverses
from .._backend.memory import CHUNK_NUMBERS, padded_batch
from .._inputs.sets import Sets
from .._risk.batch_alo import ROUGH
from .._risk.blocks import amplification_of
from .._solvers import spectral
from .._solvers.path_solutions import is_tolerated
from .least_squares import Basis

_KEPT_NUMBERS = 2**26
"""The maps of the latest strengths are kept, up to so many numbers."""


class Layout(NamedTuple):
    """The rows of the sets, in arrays of one shape.

    Attributes
    ----------
    members
        Arrays of shape (sets, size): the rows that leave, of which the first are predicted. Padding repeats a row.
    weights
        Likewise their weights, which are 0 in the padding.
    predicted
        For each array, how many of a set's first members can be among those that it predicts.
    places
        Each row's place among all those, or 0 for a row that is never held out.
    tested
        Each row's weight if it is ever held out, and otherwise 0.
    """

    members: tuple[Array, ...]
    weights: tuple[Array, ...]
    predicted: tuple[int, ...]
    places: Array
    tested: Array

    @classmethod
    def of(cls, sets: Sets, weights: np.ndarray) -> "Layout":
        rows, members = len(weights), [np.asarray(bucket) for bucket in sets.members]
        predicted = tuple(1 if sets.overlap else bucket.shape[1] for bucket in members)
        listed = np.concatenate([bucket[:, :count].ravel() for bucket, count in zip(members, predicted, strict=True)])
        places = overwrite(np.zeros(rows + 1, int), listed, np.arange(len(listed)))[:rows]
        if sets.unused is not None:
            unused = np.sort(np.where(sets.unused, np.arange(rows), rows))[:, : np.sum(sets.unused, axis=1).max()]
            members = [np.hstack([bucket, unused[sets.labels[bucket[:, 0]]]]) for bucket in members]
        own_weights = tuple(np.append(weights, 0).astype(weights.dtype)[bucket] for bucket in members)
        members = [np.minimum(bucket, rows - 1) for bucket in members]
        return cls(tuple(members), own_weights, predicted, places, weights * (sets.labels < sets.count))


class Accuracy(NamedTuple):
    """Of one strength or several: the df, how much the maps amplify errors, and the flags of `Solved`."""

    df: Array
    amplification: Array
    usable: Array
    accurate: Array


class BlockResiduals:
    """Turns residuals into held-out ones, for all the targets of one `Basis`."""

    def __init__(self, basis: Basis, layout: Layout) -> None:
        self.layout, rank = placed(layout), len(basis.images)
        widths = zip(layout.members, layout.predicted, strict=True)
        numbers = sum(members.size * min(predicted, 2 * rank) for members, predicted in widths)
        self._maps = functools.lru_cache(max(_KEPT_NUMBERS // numbers, 1))(
            functools.partial(_maps_on_call, basis, _by_row(basis.images), self.layout)
        )

    def held_out(self, residuals: Array, strengths: np.ndarray) -> tuple[Array, Accuracy]:
        """From (targets, rows), which it may overwrite, and the strength of each target that is not padding."""
        (distinct, which), accuracies = np.unique(strengths, return_inverse=True), []
        for place, strength in enumerate(distinct):
            maps, accuracy = self._maps(strength)
            slots = padded_batch(np.flatnonzero(which == place), len(residuals))
            residuals = _mapped(residuals, slots, self.layout, maps)
            accuracies.append(accuracy)
        return residuals, Accuracy(*(np.concatenate(field)[which] for field in zip(*accuracies, strict=True)))


@program
def _by_row(images: Array) -> Array:
    """Uᵀ, copied so that the rows of a set are quick to gather."""
    return images.T.ravel().reshape(images.T.shape)


def _maps_on_call(
    basis: Basis, by_row: Array, layout: Layout, strength: np.floating
) -> tuple[list[list[Array]], Accuracy]:
    maps, accuracy = _maps(basis, by_row, layout, np.array([strength]))
    return maps, fetch(accuracy)


@program
def _maps(basis: Basis, by_row: Array, layout: Layout, strength: Array) -> tuple[list[list[Array]], Accuracy]:
    """For each array of members, a stack of matrices for the first form, or two stacks for Woodbury's."""
    gains, q, error, reach = spectral.gains_at(basis.spectrum, strength)
    found = [_of_sets(by_row, gains[0], *each) for each in zip(*layout[:3], strict=True)]
    amplification = xp.concatenate([each for _, each in found]).max(keepdims=True)
    usable = is_tolerated(error / ROUGH, 1 / amplification[:, None], reach)
    return [maps for maps, _ in found], Accuracy(total(basis.weights * q), amplification, usable, usable & (error < 1))


def _of_sets(by_row: Array, gains: Array, members: Array, weights: Array, predicted: int) -> tuple[list[Array], Array]:
    """The maps, which multiply row vectors from the right, and how much each amplifies errors."""
    rank, size = by_row.shape[1], members.shape[1]

    def of_some(some: Index) -> tuple[list[Array], Array]:
        own, own_weights = by_row[members[some]], weights[some][..., None]
        if size <= rank:
            inverse = inverses(xp.eye(size) - own_weights * ((own * gains) @ own.mT))
            maps = [inverse[..., :predicted]]
        else:
            scaled = own * own_weights * gains
            inverse = inverses(xp.eye(rank) - own.mT @ scaled)
            maps = [scaled, inverse @ own[:, :predicted].mT]
        return maps, amplification_of(inverse)

    return in_chunks(of_some, len(members), 4 * CHUNK_NUMBERS // (size * rank))


@program
def _mapped(residuals: Array, slots: Array, layout: Layout, maps: list[list[Array]]) -> Array:
    """With the held-out residuals in place of the residuals of some targets."""

    def of_some(some: Index) -> Array:
        by_row, parts = residuals[slots[some]], []
        for members, predicted, (first, *second) in zip(layout.members, layout.predicted, maps, strict=True):
            own = xp.take(by_row, members, axis=1).swapaxes(0, 1)
            found = own @ first.astype(own.dtype)
            found = own[..., :predicted] + found @ second[0].astype(own.dtype) if second else found
            parts.append(found.swapaxes(0, 1).reshape(len(by_row), -1))
        return xp.take(xp.hstack(parts), layout.places, axis=1)

    listed = sum(members.size for members in layout.members)
    return overwrite(residuals, slots, in_chunks(of_some, len(slots), 4 * CHUNK_NUMBERS // listed))
