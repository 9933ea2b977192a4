"""The linear smoother of penalized least squares at each strength, which all targets share.

The fitted values are ``Uᵀ·diag(γ)·U·W·y``. Here W holds the weights, ``U = B·Xᵀ`` for the basis B of a `Spectrum`, and
the *gains* γ are the diagonal of the inverse Hessian in that basis. A row's held-out residual is its residual divided
by ``1 − leverage``. For sets of rows it is the linear map of `block_residuals`. A table caches the latest strengths.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._backend.arrays import Array, greatest, overwrite, totals, where_true, xp
from ..._backend.choice import accelerator, on_host
from ..._backend.compilation import fetch, placed, program
from ..._backend.control import while_loop
from ..._backend.memory import CHUNK_NUMBERS, device_chunk_size
from ..._backend.precision import as_floats
from ..._linalg.design import DenseDesign
from ..._risk.batch_alo import ROUGH
from ..._solvers.local_model import is_tolerated
from ..._solvers.problem import Problem
from ..._solvers.smooth import spectral
from .block_residuals import Maps, SetLayout

_TABLE_NUMBERS, _MOST_STRENGTHS, _MOST_WITH_SETS = 2**26, 512, 64
"""A table holds up to so many numbers, and so many strengths."""
_INVERSES, _SMALL_SET = 128, 512
"""A GPU inverts so many matrices in the time of one, if their side is at most so long."""


class CommonRows(NamedTuple):
    """The weights, offsets and held-out sets, which are the same for all targets.

    Attributes
    ----------
    shares, test_shares
        Each row's share of the weight, and of the weight that is ever held out.
    fraction
        The share of a row's weight that leaves with it.
    """

    weights: Array
    shares: Array
    test_shares: Array
    fraction: Array
    offset: Array
    intercept: bool
    layout: SetLayout


class Basis(NamedTuple):
    """``images`` is U, and ``rough`` is U in float32. Sets of rows are gathered from ``by_row``, a copy of Uᵀ."""

    spectrum: spectral.Spectrum
    images: Array
    rough: Array
    by_row: Array | None


class StrengthTable(NamedTuple):
    """Each array has a leading axis over the slots, which hold one strength each.

    Attributes
    ----------
    slacks
        ``1 − fraction · leverage`` for each row. With sets, 1 / (the most by which the maps amplify rounding errors).
    maps
        The `Maps` from residuals to held-out residuals, for each `Bucket` of sets.
    """

    gains: Array
    leverages: Array
    slacks: Array
    maps: list[Maps]


class Summaries(NamedTuple):
    """The numbers that the host keeps for each slot.

    Attributes
    ----------
    inflation
        The mean factor by which leaving rows out multiplies the variance of rounding errors.
    usable, accurate
        As in `SolvedMembers`.
    """

    df: Array
    inflation: Array
    usable: Array
    accurate: Array


def spectrum_at(problem: Problem, anchor: float) -> tuple[spectral.Spectrum, Array]:
    """A spectrum that is most accurate at the strength ``anchor``, and U."""
    spectrum, images = spectral.with_images(problem.replace(strength=as_floats(anchor)), float32=False)
    return placed((spectrum._replace(squares=DenseDesign(spectrum.squares.held)), images.held))


class Smoother:
    """A spectrum and its `StrengthTable`. All arrays are on the design's device."""

    def __init__(self, common: CommonRows, spectrum: spectral.Spectrum, images: Array) -> None:
        (rank, rows), buckets = images.shape, common.layout.buckets
        numbers = rank + 2 * rows + sum(np.prod(bucket.map_shapes(rank), axis=1).sum() for bucket in buckets)
        self._capacity = int(np.clip(_TABLE_NUMBERS // numbers, 1, _MOST_WITH_SETS if buckets else _MOST_STRENGTHS))
        rough, by_row, self.table = _prepared(images, common.layout, self._capacity)
        self.common, self.basis = common, Basis(spectrum, images, rough, by_row)
        self._at_once = min(_strengths_at_once(common.layout), self._capacity)
        self._strengths = as_floats(np.full(self._capacity, np.nan))
        self._summaries = Summaries(*np.zeros((2, self._capacity)), *np.zeros((2, self._capacity), bool))

    def summaries(self, slots: np.ndarray) -> Summaries:
        return Summaries(*[field[slots] for field in self._summaries])

    def batches(self, strengths: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The places of up to ``size`` strengths at a time, in ascending order, and their slots in `table`."""
        order, every = np.argsort(strengths, kind="stable"), np.unique(strengths)
        if len(order) > size and len(every) <= self._capacity:
            self._slots_of(every)  # fill them all in one call
        while len(order):
            distinct, which = np.unique(strengths[order[:size]], return_inverse=True)
            which = which[which < self._capacity]
            yield order[: len(which)], self._slots_of(distinct[: self._capacity])[which]
            order = order[len(which) :]

    def _slots_of(self, distinct: np.ndarray) -> np.ndarray:
        """The slots of these strengths. Missing ones are computed into empty slots, or else replace other strengths."""
        found = distinct[:, None] == self._strengths
        slots, is_new = found.argmax(axis=1), ~found.any(axis=1)
        if is_new.any():
            free = np.lexsort((~np.isnan(self._strengths), found.any(axis=0)))[: is_new.sum()]
            slots[is_new], self._strengths[free] = free, distinct[is_new]
            marked = overwrite(np.zeros(self._capacity, bool), free, True)
            groups = np.resize(free, (-(-self._capacity // self._at_once), self._at_once))
            given = self._strengths.copy(), marked, groups, np.array(-(-len(free) // self._at_once))
            self.table, found = _filled(self.common, self.basis, self.table, *given)
            for whole, new in zip(self._summaries, fetch(found), strict=True):
                overwrite(whole, marked, new[marked] if len(new) == len(marked) else new)
        return slots


def _strengths_at_once(layout: SetLayout) -> int:
    """For how many the maps are formed together: enough to keep an accelerator busy."""
    shapes = [bucket.members.shape for bucket in layout.buckets]
    if accelerator() is None or not shapes or any(size > _SMALL_SET for _, size in shapes):
        return 1
    return int(np.clip(_INVERSES // max(sets for sets, _ in shapes), 1, device_chunk_size(16 * CHUNK_NUMBERS)))


def left_out(common: CommonRows, table: StrengthTable, residuals: Array, slots: Array) -> Array:
    """The held-out residuals of (targets, rows), each at the strength in its slot. It may overwrite the argument."""
    if not common.layout.buckets:
        is_uniform = on_host() and (slots == slots[0]).all()
        residuals /= table.slacks[slots[:1] if is_uniform else slots].astype(residuals.dtype, copy=False)
        return residuals

    def at_slot(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Apply one slot's maps, and find the next lower slot, or −1."""
        slot, found = state
        some, maps = where_true(slots == slot), [[stack[slot] for stack in each] for each in table.maps]
        new = common.layout.left_out(found[some], maps)
        found = overwrite(found, some, new) if on_host() else xp.where((slots == slot)[:, None], new, found)
        return greatest(xp.where(slots < slot, slots, -1), -1), found

    return while_loop(lambda state: state[0] >= 0, at_slot, (greatest(slots, -1), residuals))[1]


@program
def _prepared(images: Array, layout: SetLayout, capacity: int) -> tuple[Array, Array | None, StrengthTable]:
    """``rough`` and ``by_row`` of a `Basis`, and an empty table."""

    rank, rows = images.shape
    maps = [[xp.zeros((capacity, *shape), images.dtype) for shape in each.map_shapes(rank)] for each in layout.buckets]
    gains, leverages, slacks = (xp.zeros((capacity, size), images.dtype) for size in (rank, rows, 1 if maps else rows))
    table = StrengthTable(gains, leverages, slacks, maps)
    return images.astype(np.float32), images.T.ravel().reshape(rows, rank) if layout.buckets else None, table


@program
def _filled(
    common: CommonRows, basis: Basis, table: StrengthTable, strengths: Array, marked: Array, groups: Array, count: Array
) -> tuple[StrengthTable, Summaries]:
    """The table with the marked slots computed, and their summaries.

    The first ``count`` rows of ``groups`` list those slots, some perhaps twice, and a row's maps are formed together.
    Compiled code has fixed shapes, so it recomputes everything but the maps for all slots, and summarizes them all.
    """
    some, maps = where_true(marked), table.maps
    gains, q, error, reach = spectral.gains_at(basis.spectrum, strengths[some])
    all_gains, leverages = overwrite(table.gains, some, gains), common.weights * q

    def with_maps(state: tuple[Any, ...]) -> tuple[Any, ...]:
        assert basis.by_row is not None
        slots = groups[done := state[0]]
        found = [bucket.maps(basis.by_row, basis.by_row, all_gains[slots]) for bucket in common.layout.buckets]
        amplification = xp.stack([amplification for _, amplification in found]).max(axis=0)
        own = [each for each, _ in found], 1 / amplification[:, None]
        return done + 1, *jax.tree.map(lambda whole, part: overwrite(whole, slots, part), state[1:], own)

    if common.layout.buckets:
        _, maps, all_slacks = while_loop(lambda state: state[0] < count, with_maps, (0, maps, table.slacks))
    else:
        all_slacks = overwrite(table.slacks, some, 1 - common.fraction * leverages)
    slacks, shares = all_slacks[some], common.shares
    usable = is_tolerated(error / ROUGH, slacks, reach)
    df, inflation = totals(leverages, xp.where(shares > 0, shares / slacks**2, 0))
    table = StrengthTable(all_gains, overwrite(table.leverages, some, leverages), all_slacks, maps)
    return table, Summaries(df, inflation, usable, usable & (error < 1))
