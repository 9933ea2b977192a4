"""Refit many sets: all of them under a transformation, or any on demand outside one."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from ..._backend.arrays import Array, xp
from ..._backend.control import accumulate, in_any_element, opaque, scan
from ..._backend.derivatives import is_differentiated
from ..._backend.progress import progress
from ..._data.rows import on_rows, row_sums
from ..._data.status import Status
from ..._solvers.least_norm import may_have_ties
from ..._solvers.specialized import Specialized
from .refit import Refits, refit_one
from .refit_methods import Shortcut, shortcut_for
from .remainder import ALL_SETS, Queue

_BUDGET = 2e8
"""The most that a budgeted `Refitter` spends on refits that it solves one by one, in operations of one Newton step."""
_AT_ONCE = 6e5
"""Refits at their own scales make one batch if X has at most so many entries, summed over them."""


def refit_all(refits: Refits, known: Array, status: Array) -> tuple[Array, Array]:
    """Each row's exact held-out prediction and each set's status, under a transformation.

    ``known`` holds the predictions that need no refit, and NaN for the others. ``status`` is that of the full fit.
    Batched methods have no derivatives, so under differentiation the general solver takes every set.
    """
    sets = refits.sets
    pending = sets.sum(1 * xp.isnan(row_sums(known))) > 0
    if (found := opaque(_all_batches, refits)) is not None:
        known, trusted = found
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


def _all_batches(refits: Refits) -> tuple[Array, Array] | None:
    """Each row's held-out prediction and which sets are trusted, by a batched method. None if none applies."""
    if (shortcut := shortcut_for(refits)) is None:
        return None
    count, (size, run) = refits.sets.count, shortcut

    def add(predictions: Array, indices: Array) -> tuple[Array, Array]:
        _, z, trusted = run(indices, 0.0)
        return on_rows(xp.isin(refits.sets.labels, indices), z, predictions), trusted

    batches = xp.resize(xp.arange(count, dtype=np.int32), (-(-count // size), size))
    predictions, trusted = scan(add, refits.problem.padded(xp.zeros_like(refits.problem.offset)), batches)
    return predictions, trusted.ravel()[:count]


class TooCostly(Exception):
    """More refits would have to be solved one by one than a budgeted `Refitter` allows."""


class Refitter:
    """Refits any sets on demand, outside a transformation: in batches, and one by one where a batch is not trusted.

    If ``budgeted``, it raises `TooCostly` once too many go one by one. That is for optional work. Solutions are not
    stored, but ``keep(sets, solutions)`` is called if it is given.

    Attributes
    ----------
    predictions
        Each row's held-out prediction: as given, until its set is refitted.
    done, statuses
        Which sets have been refitted, and the status of each refit.
    """

    def __init__(
        self,
        refits: Refits,
        predictions: Array,
        specialized: Specialized | None = None,
        budgeted: bool = False,
        keep: Callable[[np.ndarray, Array], None] | None = None,
    ) -> None:
        self.refits = refits if specialized is None else refits.replace(specialized=specialized)
        self.predictions, self._allowed_alone, self.keep = np.array(predictions), np.inf, keep
        if budgeted:
            design, active = refits.problem.design, np.count_nonzero(np.asarray(refits.start.theta))
            self._allowed_alone = max(_BUDGET // (design.rows * active**2 + 10 * design.entries), 2)
        self.done, self.statuses = np.zeros(refits.sets.count, bool), np.zeros(refits.sets.count, np.int32)

    @functools.cached_property
    def kinked_slopes(self) -> np.ndarray | None:
        """Under a kinked loss, each row's weighted subgradient. If that is 0, leaving the row out changes nothing.

        None for other losses, or if the solution may not be unique, since such a row can then decide among the ties.
        """
        problem, multipliers = self.refits.problem, self.refits.start.multipliers
        if (
            multipliers is None
            or not problem.loss.kinked
            or may_have_ties(problem, self.refits.start.theta, multipliers)
        ):
            return None
        return np.asarray(problem.weights) * np.asarray(multipliers.rows)

    def takes_all(self, queue: Queue) -> bool:
        """Whether refitting a whole queue costs about as much as a small batch does."""
        problem = self.refits.problem
        if self.refits.unscaled is not None:
            return bool(problem.design.entries * queue.length <= _AT_ONCE) and self.has_shortcut
        return self.refits.sets.count <= ALL_SETS and (not problem.nonsmooth or self.has_shortcut)

    def refit(self, indices: np.ndarray, accuracy: np.ndarray | float = 0.0) -> None:
        """Refit these sets, up to the first that fails. ``accuracy`` is as in `batched_refits`, and 0 is exact."""
        accuracies, failures = np.broadcast_to(accuracy, indices.shape), np.count_nonzero(self.statuses)
        for each in np.unique(accuracies).tolist():
            if np.count_nonzero(self.statuses) == failures:
                self._refit(indices[accuracies == each], each)

    def _refit(self, indices: np.ndarray, accuracy: float) -> None:
        """Refit at one accuracy: by the batched method, and then one by one where that is not trusted."""
        slopes = self.kinked_slopes
        if slopes is not None and self.refits.sets.single and np.isfinite(self.predictions).all():
            self.done[indices[slopes[indices] == 0]], indices = True, indices[slopes[indices] != 0]
        if not len(indices):
            return
        size = 1 if self._shortcut is None else self._shortcut.size
        with progress("refit", len(indices), "fits") as bar:
            for batch in np.split(indices, range(size, len(indices), size)):
                trusted = np.zeros(len(batch), bool)
                if self._shortcut is not None:
                    theta, z, trusted = map(np.asarray, self._shortcut.run(batch.astype(np.int32), accuracy))
                    self._record(batch, z)
                    if (failed := trusted & np.isnan(theta).reshape(len(batch), -1).all(axis=1)).any():
                        self.statuses[batch[failed]] = Status.NOT_CONVERGED
                        return
                    if self.keep:
                        self.keep(batch[trusted], theta[trusted])
                self._allowed_alone -= np.count_nonzero(~trusted)
                if self._allowed_alone < 0:
                    raise TooCostly
                for index in batch[~trusted]:
                    found = refit_one(self.refits, np.array(index, np.int32))
                    self.statuses[index] = found.status
                    self._record(index, found.z)
                    if self.statuses[index] != Status.OK:
                        return
                    if self.keep:
                        self.keep(index[None], found.theta[None])
                bar.update(len(batch))

    def _record(self, indices: Any, z: Array) -> None:
        self.done[indices] = True
        sets = self.refits.sets
        rows = np.atleast_1d(indices) if sets.single else np.isin(sets.labels, indices)
        self.predictions[rows] = np.asarray(z)[rows]

    @property
    def has_shortcut(self) -> bool:
        return self._shortcut is not None

    @functools.cached_property
    def _shortcut(self) -> Shortcut | None:
        return shortcut_for(self.refits)
