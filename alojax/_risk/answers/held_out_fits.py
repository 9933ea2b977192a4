"""What the fit without each row or group predicts for new rows, for `attribution` and `prediction_interval`.

ALO's step for a set is ``G·Xᵀs``, where ``G`` is the inverse Hessian and ``s`` holds the slopes that the set's rows
have once they are held out. So one solve for a new row ``x`` gives ``xᵀG xᵢ·sᵢ`` for every row at once. Sets that were
refitted use their own solutions.
"""

import contextlib
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._backend.arrays import Array, Index, put, ratio, stop_gradient, xp
from ..._backend.choice import backend_for, is_traced, is_transforming, on_host, running_on
from ..._backend.control import if_needed, in_chunks
from ..._backend.memory import CHUNK_NUMBERS
from ..._backend.precision import LOST_DIGITS
from ..._data.rows import on_rows, row_sums
from ..._data.status import ConvergenceWarning, ReliabilityWarning, Status, void_unless_ok, warn
from ..._inputs.checks import Inputs
from ..._inputs.entry import NewRows
from ..._inputs.sets import Sets, single_rows
from ..._inputs.sizes import is_sparse
from ..._model.kernel import kernel_matrix
from ..._model.model import refits_share_scales
from ..._solvers.coupled.block_model import BlockModel, block_model
from ..._solvers.diagnosis.case import Case, listed
from ..._solvers.diagnosis.causes import cause_of
from ..._solvers.least_norm import break_l1_ties
from ..._solvers.local_model import LocalModel
from ..._solvers.optimum import Solution, examine, revisit, solve
from ..._solvers.options import Options
from ..._solvers.prepared import Prepared, prepare
from ..blocks import as_coupled_rows, leave_sets_out, leaving_in
from ..error import error_of
from ..leave_out import is_exact, leave_out
from ..refits.refit import Refits
from ..refits.refitter import Refitter
from ..refits.repair import Repair
from ..refits.rescaling import Rescaling
from ..results.diagnostics import TOLERATED_ERROR
from ..scoring import Rows, Scorer
from ..second_step import sample

R = TypeVar("R")

_AFFORDABLE_REFITS = 128
"""The most refits if the Hessian is not factored, since each then costs as much as the fit."""
_BATCH = 32
"""The least number of sets in each half of a round of `HeldOutFits._refit_for_changes`."""


class Request(NamedTuple):
    """Which rows leave together, and the relative ``tolerance`` of their fits. With None, the fits are ALO's.

    ALO's error is then estimated only if it is to be ``reported``.
    """

    frequency: bool
    groups: Sets | None
    tolerance: float | None
    reported: bool
    options: Options


class Outcome(NamedTuple):
    """The status of the fit and that of its refits, the rows with no held-out fit, and the error that is left."""

    fit: Array
    refits: Array
    undetermined: Array
    error: Array


class _AloStep(NamedTuple):
    """ALO's results, the slopes ``s``, and for Cox each held-out fit's centring constant.

    ``local`` is None if traced.
    """

    rows: Rows
    slopes: Array
    levels: Array | None
    error: Array
    local: LocalModel | None


class _RefittedCoefs(NamedTuple):
    """The solutions of some refitted ``sets``, as (sets, outputs, columns), in the ``columns`` that any of them uses.

    They multiply the prepared design or, if ``raw``, X itself beside a column of ones.
    """

    sets: np.ndarray
    columns: np.ndarray
    theta: Array
    raw: bool


def as_tolerance(tol: float | None) -> float | None:
    """Check the argument ``tol``."""
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 <= float(tol) < 1):
        raise ValueError(
            f"tol is {tol!r}, and must be a number from 0 to below 1, such as 0.01, or None for plain ALO."
        )
    return None if tol is None else float(tol)


def backend_to_refit(name: str, tolerance: float | None) -> contextlib.AbstractContextManager[None]:
    """A context for a call that refits until it meets its tolerance, which only the host can do."""
    if tolerance is not None and is_transforming():
        raise ValueError(f"{name} refits as it goes, so under jit, vmap or grad it needs tol=None, which is plain ALO.")
    return running_on(backend_for(needs_host=tolerance is not None))


class HeldOutFits:
    """The fit on all rows, and the fit without each set. Under a transformation those are always ALO's.

    The request's tolerance bounds the error of the risk, and that of the changes in the predictions of any ``watched``
    rows.

    Attributes
    ----------
    predictions
        Each row's held-out prediction, with any shared parameters.
    """

    def __init__(self, inputs: Inputs, request: Request, watched: NewRows | None = None) -> None:
        self._prepared, self._options = prepare(inputs.model, inputs.data, request.options), request.options
        problem, groups = self._prepared.problem, request.groups
        self.scorer = Scorer(inputs.metric, problem.loss, problem.y, problem.weights, request.frequency, groups)
        self.sets = groups or single_rows(len(problem.y))
        self._solution: Solution[_AloStep] = solve(
            problem, lambda local: self._step(local, request), None, self._options
        )
        fit = self._prepared.fit(self._solution, differentiable=False, ties=False)
        self._status = status = fit.status
        self._theta = self._solution.theta
        if request.options.ties:
            self._theta = break_l1_ties(problem, self._theta, status == Status.OK)

        self._refitted: list[_RefittedCoefs] = []
        self._watched = watched
        self._failed: Array | None = None
        self.predictions, refits, error = self._solution.reading.rows.predictions, 0, self._solution.reading.error
        if on_host() and status == Status.OK:
            if request.tolerance is not None and not (refits_share_scales(inputs.model) and request.tolerance == 0):
                self.predictions, refits, error = self._refit(request.tolerance, refits_share_scales(inputs.model))
            if refits_share_scales(inputs.model) and (refits == Status.OK or watched is not None):
                rescaling = Rescaling(inputs.model, inputs.data, self.scorer, self.sets, fit.coef, self.predictions)
                self.predictions, refits, added = self._rescale(rescaling, request.tolerance)
                error += added
        undetermined = xp.isnan(row_sums(self.predictions)) & (problem.weights > 0)
        self._failed = undetermined if refits != Status.OK else None
        self.outcome = Outcome(status, xp.asarray(refits, np.int32), undetermined, xp.asarray(error))

    def over(self, new: NewRows, reduce: Callable[[Index, Array, Array], R]) -> R:
        """Apply ``reduce(index, predictions, changes)`` to a few new rows at a time, and join the results.

        ``changes`` is (new rows, rows), with a last axis for any outputs: each new row's prediction without a training
        row, minus that with it. It is NaN where a row has no held-out fit.
        """
        given = self._prepared.given
        width = CHUNK_NUMBERS // ((given.outputs or 1) * max(given.offset.size, given.coordinates))
        needs_raw = any(each.raw for each in self._refitted)

        def read(local: LocalModel) -> R:
            def of_chunk(chunk: Index) -> R:
                X: Any
                X, offset = (part[chunk] if on_host() else xp.asarray(part)[chunk] for part in new)
                X = X.toarray() if is_sparse(X) else X
                rows = _as_design_rows(self._prepared, X)
                raw_rows = np.pad(X, ((0, 0), (0, 1)), constant_values=1) if needs_raw else X
                fitted = rows @ self._theta.reshape(-1, rows.shape[1]).T
                changes = self._changes(local, rows)
                for sets, columns, theta, raw in self._refitted:
                    refitted = np.tensordot((raw_rows if raw else rows)[:, columns], theta, (1, 2))
                    changes[:, sets] = refitted - fitted[:, None]
                changes = changes if self.sets.single else xp.take(changes, self.sets.labels, axis=1)
                if self._failed is not None:
                    changes[:, self._failed] = np.nan
                if given.outputs is None:
                    fitted, changes = fitted[..., 0], changes[..., 0]
                voided = functools.partial(void_unless_ok, self._status, changes)
                return reduce(chunk, fitted + offset, if_needed(self._status != Status.OK, voided, lambda: changes))

            return in_chunks(of_chunk, new.X.shape[0], max(width, 1))

        return read(self._local) if on_host() else revisit(self._prepared.problem, self._solution, read)

    def changes(self, new: NewRows) -> Array:
        """The ``changes`` of `over`, for all the new rows."""
        return self.over(new, lambda index, predictions, changes: changes)

    def _step(self, local: LocalModel, request: Request) -> _AloStep:
        """ALO at the full fit, with its estimated error if that is reported and no refits will measure it."""
        problem, scorer, groups = self._prepared.problem, self.scorer, request.groups
        apart, counted, levels = _with_independent_rows(local, groups), problem.weights > 0, None
        rows = leave_out(apart, scorer.fraction) if groups is None else leave_sets_out(apart, groups, LOST_DIGITS)
        shift = on_rows(counted, rows.predictions - apart.z)
        slopes = apart.problem.by_row(scorer.fraction) * (apart.g + apart.problem.curvature_times(apart.d, shift))
        if isinstance(apart, BlockModel):
            uncentred = rows.predictions[:, 0]
            rows = as_coupled_rows(local, apart, rows, leaving_in(self.sets, scorer.fraction))
            levels = on_rows(counted, problem.linear(rows.predictions) - uncentred)
            levels = ratio(self.sets.sum(levels), self.sets.sum(1.0 * counted))
        error = xp.zeros(())
        unchecked = request.tolerance is None or not local.factor.is_explicit
        if request.reported and unchecked and not is_exact(problem):
            error = error_of(problem, local, rows, scorer, scorer.sensitivity(rows.fitted, rows.predictions))
        return _AloStep(rows, slopes, levels, stop_gradient(error), local if on_host() else None)

    def _refit(self, tolerance: float, provisional: bool) -> tuple[Array, int, float]:
        """Refit to within the tolerance. Returns the held-out predictions, the refits' status and the error left.

        If they are ``provisional``, `_rescale` follows, and it does the refits for the watched rows.
        """
        problem, (rows, _, _, error, _) = self._prepared.problem, self._solution.reading
        refits = Refits(problem, self._solution.as_start(), self.sets, self.scorer.fraction, least_norm=True)
        undetermined = np.isnan(row_sums(rows.predictions)) & (problem.weights > 0)
        costly = not self._local.factor.is_explicit
        if not undetermined.any() and (refits.closed_form or (costly and tolerance and error < TOLERATED_ERROR)):
            return rows.predictions, Status.OK, float(error)

        def keep(sets: np.ndarray, theta: Array) -> None:
            self._keep(
                sets, _of_least_norm(self._local, theta).reshape(len(sets), problem.outputs or 1, problem.design.size)
            )

        refitter, left = Refitter(refits, rows.predictions, keep=keep), 0.0
        if refits.closed_form or not tolerance:
            wanted = undetermined if refits.closed_form else problem.weights > 0
            self._refit_each(refitter, np.unique(self.sets.labels[wanted]))
        else:
            repair = Repair(refitter, self.scorer, rows)
            repair.until(tolerance, lambda: costly and refitter.done.sum() >= _AFFORDABLE_REFITS)
            left = repair.error if repair.error > tolerance else 0.0
            if not provisional:
                self._refit_for_changes(refitter, tolerance)
        return refitter.predictions, int(refitter.statuses.max()), left

    def _rescale(self, rescaling: Rescaling, tolerance: float | None) -> tuple[Array, int, float]:
        """Refit with the columns standardized anew without each set. It returns what `_refit` does."""
        if tolerance is None:
            return self.predictions, Status.OK, 0.0 if np.isnan(self.predictions).any() else rescaling.measure()
        refitter = rescaling.refitter
        refitter.keep = functools.partial(self._keep, raw=True)
        if tolerance:
            rescaling.until(tolerance / 2)
            self._refit_for_changes(refitter, tolerance)
        else:
            self._refit_each(refitter, np.unique(self.sets.labels[self.scorer.weights > 0]))
        return refitter.predictions, int(refitter.statuses.max()), 0.0

    def _refit_for_changes(self, refitter: Refitter, tolerance: float) -> None:
        """Refit until each watched row's changes are estimated to be within a tolerance, relative to their norm.

        A set's size is the greatest share that it has in any watched row's squared norm. Each round refits the largest
        sets that are left, and a sample of the others. Both give an estimate of the squared error of the rest: the
        first per unit of size, and the second by its sampling weights. Twice the greater one counts, since a sample
        tends to miss the rare large errors.
        """
        if (watched := self._watched) is None:
            return
        members = np.unique(self.sets.labels, return_index=True)[1]

        def by_set() -> np.ndarray:
            return np.take(self.changes(watched), members, axis=1).reshape(len(watched.offset), len(members), -1)

        pending = np.asarray(self.sets.sum(self.scorer.weights) > 0) & ~self._solved(refitter)
        undetermined = self.sets.sum(1.0 * np.isnan(row_sums(refitter.predictions))) > 0
        self._refit_each(refitter, np.flatnonzero(pending & undetermined))
        changes = by_set()
        squares = np.nan_to_num(np.vecdot(changes, changes))
        sizes = ratio(squares, squares.sum(axis=1, keepdims=True)).max(axis=0)
        sizes += sizes.mean() / 4 or 1  # ALO may give no change at all where a refit gives one
        rest = np.argsort(-sizes, kind="stable")
        rest, count = rest[(pending & ~undetermined)[rest]], _BATCH
        while len(rest) > 2 * count:
            largest, rest = rest[:count], rest[count:]
            drawn, inflation = sample(sizes[rest], _BATCH)
            sampled, rest = rest[drawn], np.delete(rest, drawn)
            self._refit_each(refitter, np.union1d(largest, sampled))
            before = changes[:, np.r_[largest, sampled]]
            changes = by_set()
            errors = np.nan_to_num(changes[:, np.r_[largest, sampled]] - before)
            errors = np.vecdot(errors, errors)
            by_size = errors[:, :count].sum(axis=1) * sizes[rest].sum() / sizes[largest].sum()
            by_sample = errors[:, count:] @ inflation
            if np.all(2 * np.maximum(by_size, by_sample) <= tolerance**2 * np.nansum(changes**2, axis=(1, 2))):
                return
            count += count // 2
        self._refit_each(refitter, rest)

    def _refit_each(self, refitter: Refitter, sets: np.ndarray) -> None:
        """Refit these sets. With watched rows it goes on past a failure, at which a `Refitter` stops."""
        while len(sets):
            failures = np.count_nonzero(refitter.statuses)
            refitter.refit(sets)
            if self._watched is None or np.count_nonzero(refitter.statuses) == failures:
                return
            sets = sets[~self._solved(refitter)[sets]]

    def _solved(self, refitter: Refitter) -> np.ndarray:
        """Which sets the refitter has solved or failed on."""
        solved = refitter.statuses != Status.OK
        for each in self._refitted:
            solved[each.sets] |= each.raw == (refitter.refits.unscaled is not None)
        return solved

    def _keep(self, sets: np.ndarray, theta: Array, raw: bool = False) -> None:
        columns = np.flatnonzero(theta.any(axis=(0, 1)))
        self._refitted.append(_RefittedCoefs(sets, columns, theta[..., columns], raw))

    @functools.cached_property
    def _local(self) -> LocalModel:
        """The local model at the least-norm solution, where copies of a column share its coefficient and its change."""
        if not np.array_equal(self._theta, self._solution.theta, equal_nan=True):
            evened = self._solution._replace(theta=self._theta)
            found = examine(self._prepared.problem, evened, lambda local: local, self._options)
            if found.status == Status.OK:
                return found.reading
        assert self._solution.reading.local is not None
        return self._solution.reading.local

    def _changes(self, local: LocalModel, rows: Array) -> Array:
        """(new rows, sets, outputs): ALO's changes in the predictions of these rows of the design."""
        problem, (_, slopes, levels, _, _), rows = local.problem, self._solution.reading, local.restrict(rows)
        if levels is not None:
            apart = _with_independent_rows(local)
            rows = xp.pad(rows, ((0, 0), (0, len(apart.theta) - rows.shape[1])))
            changes = xp.vecdot(apart.move(apart.solve(apart.factor.whiten(rows))), slopes)
            return (self.sets.sum(changes.T).T + levels)[..., None]
        if problem.couples_outputs:
            count = slopes.shape[1]
            each = (xp.eye(count)[:, :, None] * rows[:, None, None, :]).reshape(len(rows) * count, -1)
            moves = local.move(local.solve(local.factor.whiten(each))).reshape(len(rows), count, *slopes.shape)
            changes = xp.einsum("mkij,ij->mik", moves, slopes)
        else:
            one = local.by_target() if problem.shares_factor else local
            changes = one.move(one.solve(one.factor.whiten(rows)))[..., None] * slopes.reshape(len(slopes), -1)
        return self.sets.sum(changes.swapaxes(0, 1)).swapaxes(0, 1)


def _with_independent_rows(local: LocalModel, groups: Sets | None = None) -> LocalModel:
    return local if local.problem.coupling is None else block_model(local, groups)


def _of_least_norm(local: LocalModel, theta: Array) -> Array:
    """Project a lasso's refits off the null space of the full fit's active columns.

    A batched refit may give one copy of a column all of the coefficient. A new row in which the copies differ would
    show that.
    """
    factor, index = local.factor, None if local.support is None else local.support.index
    if index is None or not factor.is_singular():
        return theta
    seen = factor.solve(local.problem.hessian_times(local.theta, local.d, theta[:, index]))
    return put(theta, np.s_[:, index], seen)


def _as_design_rows(prepared: Prepared, X: Array) -> Array:
    """New rows of X in the prepared problem's coordinates: scaled, mapped to a kernel's features, and centred."""
    coordinates = prepared.coordinates
    X = X if coordinates.scale is None else X / coordinates.scale
    if (features := coordinates.features) is not None:
        X = kernel_matrix(features.kernel, X, features.rows) @ features.mixing.T
    if coordinates.centre is not None:
        X = xp.pad(X - coordinates.centre, ((0, 0), (0, 1)), constant_values=1)
    return X if prepared.space is None else prepared.space.restrict(X)


def warn_if_fits_unreliable(outcome: Outcome, case: Case, tolerance: float | None) -> None:
    """Say why concrete held-out fits failed, or may be far from exact ones."""
    if is_traced(outcome):
        return
    fit, refits, undetermined, error = map(np.asarray, outcome)
    rows = listed("row", np.flatnonzero(undetermined).tolist()) if undetermined.any() else "a row"
    if fit != Status.OK:
        warn(cause_of(Status(int(fit)), case), ConvergenceWarning)
    elif refits != Status.OK:
        warn(f"The refit without {rows} failed. {cause_of(Status(int(refits)), None)}", ConvergenceWarning)
    elif undetermined.any():
        warn(
            f"One Newton step gives no fit without {rows}, whose leverage is 1 or more, so what rests on "
            "that fit is NaN. Give tol=0.01, which refits.",
            ReliabilityWarning,
        )
    elif not error < TOLERATED_ERROR:
        remedy = "tol=0.01, which refits the rows that matter" if tolerance is None else "tol=0, which refits every row"
        warn(
            f"The held-out fits may be {f'{float(error):.0%}' if error < 1 else 'far'} off exact ones, since leaving a "
            f"row out changes the fit by more than one Newton step can follow. Give {remedy}.",
            ReliabilityWarning,
        )
