"""Refits of all sets in traceable code, and of any sets on demand outside it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from .._backend.arrays import Array, put, xp
from .._backend.compilation import compiled
from .._backend.control import accumulate, in_any_element, opaque, scan
from .._backend.derivatives import is_differentiated
from .._backend.memory import batch_size, padded
from .._backend.progress import progress
from .._data.rows import on_rows, row_sums
from .._data.status import Status
from .._solvers.least_norm import may_have_ties
from .._solvers.margin_path import Departures
from .._solvers.simplex import is_linear_program
from .._solvers.specialized import Specialized, specialized_for
from .refit import RefitBatch, Refits, on_own_rows, refit_batch, refit_one, shared_by_paths

_DEPARTURES, _VERTICES = 128, 64
_THRIFT = 2e8
"""In operations of one Newton step, summed over the refits that are solved one by one."""


def refit_all(refits: Refits, known: Array, status: Array) -> tuple[Array, Array]:
    """Under a transformation: each row's prediction and each set's status. ``known`` holds the closed form's, or NaN.

    Shortcuts have no derivatives, so under differentiation the general solver takes every set.
    """
    sets = refits.sets
    pending = sets.sum(1 * xp.isnan(row_sums(known))) > 0
    if refits.batch:
        known, trusted = opaque(_all_batches, refits)
        pending = ~trusted | (is_differentiated(refits.start.theta) > 0)
    needed = in_any_element(pending & (status == Status.OK))

    def one(index: Array) -> tuple[Array, Array]:
        found = refit_one(refits, index)
        return on_rows(sets.labels == index, found.z), found.status

    def if_pending(index: Array) -> tuple[Array, Array]:
        return lax.cond(needed[index], one, lambda _: (xp.zeros_like(known), xp.int32(Status.OK)), index)

    def general() -> tuple[Array, Array]:
        found, statuses = accumulate(if_pending, xp.zeros_like(known), sets.count)
        return on_rows(sets.to_rows(needed), found, known), statuses

    return lax.cond(needed.any(), general, lambda: (known, xp.zeros(sets.count, np.int32)))


def _all_batches(refits: Refits) -> tuple[Array, Array]:
    count, shared = refits.sets.count, shared_by_paths(refits)

    def add(predictions: Array, indices: Array) -> tuple[Array, Array]:
        _, z, trusted = refit_batch(refits, shared, indices)
        return on_rows(xp.isin(refits.sets.labels, indices), z, predictions), trusted

    batches = xp.resize(xp.arange(count, dtype=np.int32), (-(-count // refits.batch), refits.batch))
    predictions, trusted = scan(add, refits.problem.padded(xp.zeros_like(refits.problem.offset)), batches)
    return predictions, trusted.ravel()[:count]


Shortcut = Callable[[np.ndarray, float], RefitBatch]
"""Takes some sets, and an accuracy."""


class TooCostly(Exception):
    """More refits would have to be solved one by one than a thrifty `Refitter` allows."""


class Refitter:
    """Refits any sets on demand. In JAX it compiles the general solver only if it needs it.

    A ``thrifty`` one is for work that can be done without. It raises `TooCostly` where the shortcuts keep failing.
    Solutions are not kept, but ``keep`` is called with the numbers of some sets and theirs.

    Attributes
    ----------
    predictions
        Each row's prediction, to begin with as given.
    done, statuses
        Which sets have been refitted, and how that ended.
    """

    def __init__(
        self,
        refits: Refits,
        predictions: Array,
        specialized: Specialized | None = None,
        thrifty: bool = False,
        keep: Callable[[np.ndarray, Array], None] | None = None,
    ) -> None:
        self.refits, self._labels, self._given = refits, np.asarray(refits.sets.labels), specialized
        self.predictions, self._allowed_alone, self._keep = np.array(predictions), np.inf, keep
        if thrifty:
            design, active = refits.problem.design, np.count_nonzero(np.asarray(refits.start.theta))
            self._allowed_alone = max(_THRIFT // (design.rows * active**2 + 10 * design.entries), 2)
        self.done, self.statuses = np.zeros(refits.sets.count, bool), np.zeros(refits.sets.count, np.int32)

    @functools.cached_property
    def kinked_slopes(self) -> np.ndarray | None:
        """Under a kinked loss, each row's slope in the fit on all rows. Without one, leaving it out changes nothing.

        None if that fit has other solutions, among which such a row may decide.
        """
        problem, multipliers = self.refits.problem, self.refits.start.multipliers
        if multipliers is None or not problem.loss.kinked or _tied(problem, self.refits.start.theta, multipliers):
            return None
        return np.asarray(problem.weights) * np.asarray(multipliers.rows)

    def refit(self, indices: np.ndarray, accuracy: float = 0.0) -> None:
        """Replace the predictions of these sets, stopping at the first that fails. See `batched_refits`."""
        slopes = self.kinked_slopes
        if slopes is not None and self.refits.sets.single and np.isfinite(self.predictions).all():
            self.done[indices[slopes[indices] == 0]], indices = True, indices[slopes[indices] != 0]
        if not len(indices):
            return
        shortcut, size = self._shortcut
        with progress("refit", len(indices), "fits") as bar:
            for batch in np.split(indices, range(size, len(indices), size)):
                trusted = np.zeros(len(batch), bool)
                if shortcut is not None:
                    theta, z, passed = shortcut(padded(batch, size).astype(np.int32), accuracy)
                    self._record(batch, z)
                    trusted = np.asarray(passed)[: len(batch)]
                    if self._keep:
                        self._keep(batch[trusted], theta[: len(batch)][trusted])
                self._allowed_alone -= np.count_nonzero(~trusted)
                if self._allowed_alone < 0:
                    raise TooCostly
                for index in batch[~trusted]:
                    found = _alone(self.refits, np.array(index, np.int32), None, self._specialized)
                    self.statuses[index] = found.status
                    self._record(index, found.z)
                    if self.statuses[index] != Status.OK:
                        return
                    if self._keep:
                        self._keep(index[None], found.theta[None])
                bar.update(len(batch))

    def _record(self, indices: Any, z: Array) -> None:
        self.done[indices] = True
        rows = np.atleast_1d(indices) if self.refits.sets.single else np.isin(self._labels, indices)
        self.predictions[rows] = np.asarray(z)[rows]

    @property
    def has_shortcut(self) -> bool:
        return self._shortcut[0] is not None

    @functools.cached_property
    def _specialized(self) -> Specialized | None:
        return self._given or specialized_for(self.refits.problem)

    @functools.cached_property
    def _shortcut(self) -> tuple[Shortcut | None, int]:
        """The way to refit a batch, if there is one, and its size."""
        refits = self.refits
        if refits.batch:
            return functools.partial(refit_batch, refits, shared_by_paths(refits)), refits.batch
        applies = self._specialized and (refits.sets.single or is_linear_program(refits.problem))
        found = self._specialized(refits.problem, refits.start) if self._specialized and applies else None
        if found is not None and (simplex := found.simplex) is not None:

            def by_simplex(indices: np.ndarray, accuracy: float) -> RefitBatch:
                theta, z, trusted = simplex.solve_batch(refits.without(indices), np.asarray(refits.start.theta))
                return RefitBatch(theta, on_own_rows(refits.sets, indices, z), trusted)

            return by_simplex, batch_size(refits.sets.count, simplex.numbers_each, _VERTICES)
        if found is None or found.margin is None:
            return None, 1
        margin, places, shares = found.margin
        departures = Departures(margin)

        def by_departures(rows: np.ndarray, accuracy: float) -> RefitBatch:
            theta, z, trusted = departures.follow(places[rows], (np.asarray(refits.fraction) * shares)[rows])
            return RefitBatch(theta, put(self.predictions, rows, z), trusted)

        return by_departures, batch_size(refits.sets.count, departures.numbers_each, _DEPARTURES)


_alone, _tied = compiled(refit_one), compiled(may_have_ties)
