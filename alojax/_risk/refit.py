"""Exact held-out predictions: by a shortcut where one applies and passes its check, else by the general solver."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._batch import (
    batches_models,
    in_any_lane,
    is_differentiated,
    lanes_for,
    lanes_for_fits,
    opaque,
    progress,
)
from .._blas import serial_blas
from .._precision import compiled, eps
from .._problem import Problem
from .._sets import Sets, by_row, on_rows, row_sums, training_weights
from .._shards import is_spread
from .._solve import row_path
from .._solve.lean_groups import LeanGroups, has_groups
from .._solve.lean_sparse import LeanSparse
from .._solve.margin import Margins, has_margin
from .._solve.margin_path import Departures
from .._solve.nearby import solve_again, solve_with_shared_factor
from .._solve.optimum import Optimum, Start
from .._solve.working_set import fitted_to
from .._status import Status, void_unless_ok
from ..penalties._base import Sparse
from .check import is_exact

_PATH_LANES = (16, 128)


class Refits(NamedTuple):
    """A solved problem, with its factor's root if it is smooth, and the sets of rows to refit it without."""

    problem: Problem
    theta: Array
    root: Array | None
    sets: Sets
    fraction: Array
    duals: Any = None

    def without(self, index: Array) -> Problem:
        weights = training_weights(self.sets, self.problem.weights, self.fraction, index)
        return self.problem.reweighted(weights, self.sets.rescale)

    @property
    def closed_form(self) -> bool:
        """Whether the Newton step has given every prediction that a shortcut could."""
        return is_exact(self.problem) and self.sets.plain

    @property
    def follows_paths(self) -> bool:
        return isinstance(self.problem.form, Sparse) and self.problem.quadratic and self.sets.single

    @property
    def lanes(self) -> int:
        """How many sets the batched shortcut takes at once, or 0 if there is none."""
        size, rows = self.problem.design.shape
        if self.follows_paths:
            return lanes_for(self.sets.count, row_path.KNOTS * row_path.working_size(self.problem) + 4 * (size + rows))
        if self.root is None:
            return lanes_for_fits(self.sets.count, self.problem.coordinates, rows) if batches_models() else 0
        if self.closed_form or self.problem.shares_factor:
            return 0
        return lanes_for(self.sets.count, 16 * (size + rows) * (self.problem.outputs or 1) ** 2)


def refit_all(refits: Refits, known: Array, status: Array) -> tuple[Array, Array]:
    """In traceable code: each row's prediction and each set's status. ``known`` holds the closed form's, or NaN.

    Shortcuts have no derivatives, so under differentiation the general solver takes every set.
    """
    sets, lanes = refits.sets, refits.lanes
    pending = sets.sum(1 * jnp.isnan(row_sums(known))) > 0
    if lanes:
        known, trusted = opaque(_all_chunks, refits)
        pending = ~trusted | (is_differentiated(refits.theta) > 0)
    pending &= status == Status.OK

    def general() -> tuple[Array, Array]:
        def one(index: Array) -> tuple[Array, Array]:
            z, status, _ = refit_one(refits, index, lambda optimum: None)
            return on_rows(sets.labels == index, z), status

        def add(total: Array, index: Array) -> tuple[Array, Array]:
            skip = (jnp.zeros_like(total), jnp.int32(Status.OK))
            own, status = jax.checkpoint(lambda index: lax.cond(needed[index], one, lambda _: skip, index))(index)
            return total + own, status

        found, statuses = lax.scan(add, jnp.zeros_like(known), jnp.arange(sets.count))
        return on_rows(sets.to_rows(needed), found, known), statuses

    needed = in_any_lane(pending)
    return lax.cond(needed.any(), general, lambda: (known, jnp.zeros(sets.count, jnp.int32)))


def refit_one(refits: Refits, index: Array, read: Callable[[Optimum], Any]) -> tuple[Array, Array, Any]:
    """By the general solver: every row's prediction from the fit without a set, its status, and what was read off."""

    def with_predictions(optimum: Optimum) -> tuple[Array, Any]:
        return optimum.problem.predict(optimum.theta), read(optimum)

    start = Start(refits.theta, refits.root, jnp.array(False), refits.duals)
    theta, _, status, (z, reading), _ = solve_again(fewer := refits.without(index), start, with_predictions)
    if fewer.loss.kinked and fewer.loss.categorical:
        status = jnp.where((status == Status.OK) & _separates_freely(fewer, theta, z), Status.SINGULAR, status)
    return void_unless_ok(status, z), status, reading


def _separates_freely(problem: Problem, theta: Array, z: Array) -> Array:
    """Whether two classes are parted at no cost. Any multiple of the fit then does as well, and predicts otherwise."""
    both = (problem.weights @ problem.y > 0) & (problem.weights @ (1 - problem.y) > 0)
    parted = jnp.all(problem.losses(z) <= eps() ** 0.5 * problem.weights)
    return both & parted & (problem.strength * problem.form.value(theta) == 0)


class Refitter:
    """From the host: refits any sets on demand, and compiles the general solver only if it needs it.

    Attributes
    ----------
    predictions
        Each row's prediction, to begin with as given.
    done, statuses
        Which sets have been refitted, and how that ended.
    """

    def __init__(self, refits: Refits, predictions: Any) -> None:
        self._refits, self._labels = refits, np.asarray(refits.sets.labels)
        self.predictions, self._knots = np.array(predictions), row_path.FEW_KNOTS
        self.done, self.statuses = np.zeros(refits.sets.count, bool), np.zeros(refits.sets.count, np.int32)

    @property
    def pulls(self) -> np.ndarray | None:
        """Under a kinked loss, each row's slope in the fit on all rows. Without one, leaving it out changes nothing."""
        problem = self._refits.problem
        return np.asarray(problem.weights) * np.asarray(self._refits.duals.rows) if problem.loss.kinked else None

    def refit(self, indices: np.ndarray) -> None:
        """Replace the predictions of these sets, stopping at the first that fails."""
        lanes = self._lanes(len(indices))
        if (pulls := self.pulls) is not None and self._refits.sets.single and np.isfinite(self.predictions).all():
            self.done[indices[pulls[indices] == 0]], indices = True, indices[pulls[indices] != 0]
        with progress("refit", len(indices), "fits") as bar, serial_blas(min(self._refits.problem.design.shape)):
            for chunk in np.split(indices, range(lanes or 1, len(indices), lanes or 1)):
                trusted = self._together(chunk, lanes) if lanes and len(chunk) else np.zeros(len(chunk), bool)
                for index in chunk[~trusted]:
                    z, self.statuses[index] = self._alone(np.array(index, np.int32))
                    self._record(index, z)
                    if self.statuses[index] != Status.OK:
                        return
                bar.update(len(chunk))

    def _lanes(self, count: int) -> int:
        refits = self._refits
        if self._departures is None and (batches_models() or not refits.follows_paths):
            return refits.lanes
        # On a CPU paths are followed in turn, and a chunk only shares the products that start and check them.
        few, many = _PATH_LANES
        return lanes_for(refits.sets.count, 16 * sum(refits.problem.design.shape), many if count > 2 * many else few)

    def _together(self, chunk: np.ndarray, lanes: int) -> np.ndarray:
        filled = np.resize(chunk, lanes).astype(np.int32)
        z: Any
        passed: Any
        if self._departures is None:
            z, passed = _chunk(self._refits, self._shared, filled, self._knots)
        else:
            # Lanes past the end have no force, and so no knots.
            z, fraction = self.predictions.copy(), np.asarray(self._refits.fraction)[filled]
            found, passed = self._departures.follow(filled, fraction * (np.arange(lanes) < len(chunk)))
            z[chunk] = found[: len(chunk)]
        trusted = np.asarray(passed)[: len(chunk)]
        if self._shared is not None and self._knots < row_path.KNOTS and not trusted.all():
            self._knots = row_path.KNOTS
            return self._together(chunk, lanes)
        self._record(chunk, z)
        return trusted

    def _record(self, indices: Any, z: Any) -> None:
        self.done[indices] = True
        np.copyto(
            self.predictions, z, casting="same_kind", where=by_row(np.isin(self._labels, indices), self.predictions)
        )

    def _alone(self, index: np.ndarray) -> tuple[Any, Any]:
        if self._margins is not None:
            weights, strength = map(np.asarray, _training(self._refits, index))
            if (margin := self._margins.solve(float(strength), weights)) is not None:
                return margin.z, Status.OK
        if self._lean is not None:
            weights, strength = map(np.asarray, _training(self._refits, index))
            stops = self._lean.solve(float(strength), np.asarray(self._refits.theta), weights)
            if stops is not None and stops.error[0] < 1:
                return stops.z[0], Status.OK
        if self._sized is not None and (found := _general(self._sized, index))[1] == Status.OK:
            return found
        return _general(self._refits, index)

    @functools.cached_property
    def _sized(self) -> Refits | None:
        """For wide data under a structured penalty, a bet that refits have about the columns of the full fit."""
        problem = fitted_to(self._refits.problem, self._refits.theta)
        return None if problem.capacity is None else self._refits._replace(problem=problem.replace(lean=True))

    @functools.cached_property
    def _shared(self) -> row_path.Shared | None:
        return _share(self._refits) if self._refits.follows_paths else None

    @functools.cached_property
    def _margins(self) -> Margins | None:
        return Margins(self._refits.problem) if has_margin(self._refits.problem) else None

    @functools.cached_property
    def _departures(self) -> Departures | None:
        if self._margins is None or not self._refits.sets.single:
            return None
        with serial_blas(min(self._refits.problem.design.shape)):
            margin = self._margins.solve(float(self._refits.problem.strength))
            return None if margin is None else Departures(margin)

    @functools.cached_property
    def _lean(self) -> LeanSparse | LeanGroups | None:
        problem = self._refits.problem
        if not problem.strength > 0 or batches_models() or is_spread(problem.design):
            return None
        lean: LeanSparse | LeanGroups | None = LeanGroups(problem) if has_groups(problem) else None
        lean = LeanSparse(problem) if isinstance(problem.form, Sparse) else lean
        # It would not notice a free column that the remaining rows leave undetermined.
        return lean if lean and np.count_nonzero(~lean.penalized) == problem.intercept else None


@compiled
def _share(refits: Refits) -> row_path.Shared | None:
    return row_path.tabulate(refits.problem, refits.theta) if refits.follows_paths else None


@compiled
def _chunk(refits: Refits, shared: row_path.Shared | None, indices: Array, knots: int) -> tuple[Array, Array]:
    """The shortcut's predictions for the rows of some sets, with 0 for other rows, and which sets it got right."""
    problem, theta, root, sets, fraction, _ = refits
    if shared is not None:
        z, trusted = row_path.follow(problem, shared, indices, fraction[indices], knots)
        return jnp.zeros_like(problem.y).at[indices].set(z), trusted

    def one(index: Array) -> tuple[Array, Array]:
        if root is not None:
            return solve_with_shared_factor(problem, refits.without(index), theta, root)
        z, status, _ = refit_one(refits, index, lambda optimum: None)
        return z, status == Status.OK

    z, trusted = jax.vmap(one)(indices)
    own = sets.labels == indices[:, None]
    return on_rows(own.any(axis=0), z[own.argmax(axis=0), jnp.arange(len(sets.labels))]), trusted


def _all_chunks(refits: Refits) -> tuple[Array, Array]:
    count, shared = refits.sets.count, _share(refits)

    def add(predictions: Array, indices: Array) -> tuple[Array, Array]:
        z, trusted = _chunk(refits, shared, indices, row_path.KNOTS)
        return on_rows(jnp.isin(refits.sets.labels, indices), z, predictions), trusted

    chunks = jnp.resize(jnp.arange(count, dtype=np.int32), (-(-count // refits.lanes), refits.lanes))
    predictions, trusted = lax.scan(add, jnp.zeros_like(refits.problem.offset), chunks)
    return predictions, trusted.ravel()[:count]


@compiled
def _general(refits: Refits, index: Array) -> tuple[Array, Array]:
    return refit_one(refits, index, lambda optimum: None)[:2]


@compiled
def _training(refits: Refits, index: Array) -> tuple[Array, Array]:
    fewer = refits.without(index)
    return fewer.weights, fewer.strength
