"""`grid`: the risk of each of many models. Those that differ only in their strength are solved as one batch."""

import collections
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
from jax.sharding import Mesh

from .._backend.arrays import Array
from .._backend.choice import is_transforming
from .._backend.precision import as_floats, eps, working_dtype
from .._backend.progress import progress
from .._backend.threads import blas_for
from .._cv.estimator import Estimator, as_estimator
from .._data.arrays import is_for_accelerator
from .._data.domain import NONNEGATIVE
from .._data.frames import columns_of
from .._data.status import ConvergenceWarning, ReliabilityWarning, Status, warn
from .._data.stored import Stored
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._inputs.checks import Inputs, as_design_matrix, in_domains
from .._inputs.entry import entry_point
from .._model.builtin_metric import Metric
from .._model.metric import MetricLike, orientation
from .._model.model import Model, loss_of, with_strength
from .._risk.alo import alo, alo_checked
from .._risk.batch_alo import Pool, Scoring, SolvedMembers, cold_starts, is_worth_a_pool, rounding_errors
from .._risk.covariance import Detail
from .._risk.results.diagnostics import TOLERATED_ERROR
from .._risk.results.explanation import LEAST_TOTAL, LOG_ODDS, SEPARATED, is_misled
from .._risk.results.metric_identity import by_metric, identity_of
from .._risk.results.result import completed
from .._risk.results.risk import Risk
from .._solvers.batched.batch import as_batch, members_at_once
from .._solvers.newton import cold_start
from .._solvers.options import FAST, Options, uses_float32
from .._solvers.prepared import prepare
from .._solvers.problem import Coordinates
from .leaves import leaves_of
from .stack import Flat, by_all_but_strength, unstack
from .strength.confirmation import check_contenders
from .strength.review import relative_error

_SHOWN = 5
_SUMMARY = np.dtype([("risk", float), ("df", float), ("status", np.int32), ("reliable", bool), ("error", float)])
"""What is kept of each model's risk. ``error`` bounds its relative distance from exact refits."""
_INVALID = (np.nan, np.nan, Status.NOT_FINITE, False, 0)
"""The summary of a model whose hyperparameters are not valid."""
_FEWEST = 4
"""Fewer strengths than this are solved one at a time."""


class Grid(Stored):
    """One entry per model, in the order given.

    Attributes
    ----------
    risks, df, status, reliable
        Arrays of one length, with the meanings that they have in `Risk`. A model that failed has NaN.
    best
        The model with the best risk; among equals, the first. None if all failed.
    """

    risks: Array
    df: Array
    status: Array
    reliable: Array
    best: Model | None
    _settings: dict[str, np.ndarray]
    _sign: float = eqx.field(static=True)
    _metric: Metric | str | None = eqx.field(static=True, default=None)

    @property
    def best_index(self) -> int | None:
        """The position of ``best``."""
        return None if self.best is None else int(np.nanargmin(self._sign * np.asarray(self.risks)))

    def table(self) -> dict[str, np.ndarray]:
        """Columns for ``pandas.DataFrame`` or the like: what differs between the models, and then their results."""
        status = np.array([Status(code).name for code in np.asarray(self.status)])
        results = {"risk": self.risks, "df": self.df, "status": status, "reliable": self.reliable}
        return self._settings | {name: np.asarray(column) for name, column in results.items()}

    def __repr__(self) -> str:
        order, failed = np.argsort(self._sign * np.asarray(self.risks), kind="stable"), np.count_nonzero(self.status)
        columns = [
            [name] + [f"{cell:.6g}" if column.dtype.kind == "f" else str(cell) for cell in column[order[:_SHOWN]]]
            for name, column in ({"index": np.arange(len(order))} | self.table()).items()
        ]
        padded = [[cell.rjust(max(map(len, column)) + 2) for cell in column] for column in columns]
        failures = f", of which {failed} failed" if failed else ""
        title = f"Grid of {len(order)} models{failures}. The best{by_metric(self._metric)}:"
        return "\n".join([title, *map("".join, zip(*padded, strict=True))])


@entry_point
def grid(
    models: Any,
    X: MatrixLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    estimator: Callable[..., Risk] = alo,
    tol: float | None = 0.01,
    mesh: Mesh | None = None,
) -> Grid:
    """Estimate the risk of each of many models, on the same held-out rows.

    Models that differ only in their strength are solved side by side, on an accelerator or a mesh too. ALO is corrected
    by refits wherever it could decide the choice, and elsewhere only flagged. It cannot be transformed. On a CPU,
    `path` is faster if only the strength varies. Other arguments are those of `tune`.

    Parameters
    ----------
    models
        A list of models, or one whose hyperparameters have a leading axis, as `product` and ``jax.vmap`` make.
    mesh
        A ``jax.sharding.Mesh``, over all of whose devices the models are spread. Each holds a copy of X. If it spans
        processes, every one must make the same call, and every one gets the result.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If some models failed, or the risk of the best is not ``reliable``.
    """
    if is_transforming():
        raise ValueError(
            "grid runs from the host, so it cannot run under jit, vmap or grad. Use jax.vmap of alo there."
        )
    columns = X.shape[1] if is_for_accelerator(X) else as_design_matrix(X).shape[1]  # type: ignore[union-attr]
    listed = unstack(models, columns, columns_of(X))
    bound = as_estimator(
        estimator, X, y, tol, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups
    )
    sign = orientation(bound.metric)

    with blas_for(X):
        found, standardized, members = _summaries(listed, bound, X, y)

    def check(index: int, least: float) -> tuple[float, float]:
        family, place = members[index]
        found[index] = family.checked(place)
        return float(np.nan_to_num(sign * found["risk"][index], nan=np.inf, posinf=np.inf)), 0.0

    costs = np.where(np.isnan(found["risk"]), np.inf, sign * found["risk"])
    index = int(np.argmin(costs))
    if bound.tolerance is not None:
        # ALO does not standardize anew without each row, so a standardized model must be checked to win.
        unsettled = np.nextafter(bound.tolerance, 1) * standardized
        with blas_for(X):
            index = check_contenders(costs, np.maximum(found["error"], unsettled), sign, bound.tolerance, check)

    risks, df = (found[name].astype(working_dtype()) for name in ("risk", "df"))
    status, reliable = found["status"].copy(), found["reliable"].copy()
    best = listed[index].model
    if status.any():
        warn(
            f"{np.count_nonzero(status)} of {len(listed)} models failed and have NaN, the first being number "
            f"{np.argmax(status != 0)}. Call {bound.name} on "
            "one for the cause.",
            ConvergenceWarning,
        )
    is_low = type(loss_of(best).link) in LOG_ODDS and 0 <= costs[index] * np.shape(y)[0] < LEAST_TOTAL
    if len(listed) > 1 and is_low and is_misled(bound.quietly(best, X, y, Detail.NONE), bound.metric):
        reliable[index] = False
        warn(f"The risk of the best model, {best}, is unreliable: {SEPARATED}", ReliabilityWarning)
    elif not (status[index] or reliable[index]):
        warn(
            f"The risk of the best model, {best}, is unreliable. Call {bound.name} on it for the cause.",
            ReliabilityWarning,
        )
    name = identity_of(bound.metric, loss_of(best))
    return Grid(risks, df, status, reliable, None if status[index] else best, _settings(listed), sign, name)


class Family:
    """One model at several ``strengths``, or as it is if those are None. Its methods return `_SUMMARY` records."""

    def __init__(
        self, arguments: tuple[Model, MatrixLike, ArrayLike], strengths: np.ndarray | None, estimator: Estimator
    ) -> None:
        self._arguments, self._strengths, self._estimator = arguments, strengths, estimator
        self._by_rows = estimator.is_alo and estimator.groups is None
        self._options = Options(probing=estimator.probing)
        self._in_pool = np.zeros(1 if strengths is None else len(strengths), bool)

    def summaries(self, inputs: Inputs, count_done: Callable[[int], object]) -> np.ndarray:
        """One for each strength, from the model's checked ``inputs``. ``count_done`` advances a progress bar."""
        found, strengths = np.array([_INVALID] * len(self._in_pool), _SUMMARY), self._strengths
        if strengths is not None and (pooled := self._pool(inputs)) is not None:
            # Each member of the batch takes a run of neighbouring strengths, each from the last solution.
            (pool, _), descending = pooled, np.argsort(-strengths)
            theta, runs = np.array(pool.cold_starts), -(-len(strengths) // pool.size)
            for places in (descending[step::runs] for step in range(runs)):
                solved = pool.solve(np.arange(len(places)), as_floats(strengths[places]), theta[: len(places)])
                theta[: len(places)][solved.usable] = solved.theta[solved.usable]
                found[places] = _of_members(*pooled, solved, solved.scores[:, 0], pool.measure(solved))
                count_done(int(np.sum(~np.isnan(found["risk"][places]))))
        self._in_pool = ~np.isnan(found["risk"])
        for place in np.flatnonzero(~self._in_pool).tolist():
            found[place] = _summary_of(self._alone(place, inputs))
            count_done(1)
        return found

    def checked(self, place: int) -> np.ndarray:
        """The summary of one strength, corrected by refits to within the estimator's tolerance."""
        (model, X, y), tolerance, strengths = self._arguments, self._estimator.tolerance, self._strengths
        assert tolerance is not None
        pooled = self._in_pool[place] and self._pool(self._estimator.checked(model, X, y))
        if pooled and strengths is not None:
            pool = pooled[0]
            solved = pool.solve(np.zeros(1, int), as_floats(strengths[place : place + 1]), pool.cold_starts[:1])
            repaired = pool.repair(solved, tolerance, lambda _: False)
            summary = _of_members(*pooled, solved, repaired.cost, repaired.error)[0]
            if not np.isnan(summary["risk"]):
                return summary
        return _summary_of(self._estimator.by_refits(tolerance).quietly(self._at(place, model), X, y, Detail.NONE))

    def _at(self, place: int, model: Model) -> Model:
        return model if self._strengths is None else with_strength(model, self._strengths[place])

    def _alone(self, place: int, inputs: Inputs) -> Risk:
        (model, X, y), estimator = self._arguments, self._estimator
        if not self._by_rows:
            return estimator.quietly(self._at(place, model), X, y, Detail.NONE)
        own, data, metric = self._at(place, inputs.model), inputs.data, inputs.metric
        return completed(alo_checked(own, data, metric, estimator.frequency, None, Detail.NONE, self._options), metric)

    def _pool(self, inputs: Inputs) -> tuple[Pool, Coordinates] | None:
        """A batch for the strengths, if one applies. It holds a copy of X, so it is not kept between calls."""
        if not self._by_rows or len(self._in_pool) < _FEWEST or inputs.model.standardize:
            return None
        prepared = prepare(inputs.model, inputs.data, self._options)
        problem, (_, coordinates, space) = prepared.problem, prepared
        if not is_worth_a_pool(problem, inputs.metric, self._options) or not (space is None or space.accurate):
            return None
        size = members_at_once(len(self._in_pool), problem, factored=True)
        scoring = Scoring(inputs.metric, problem.loss, self._estimator.frequency)
        batch = as_batch(problem, uses_float32(problem, FAST))
        return Pool(batch, cold_starts(batch, size, cold_start(problem)), scoring, problem.design), coordinates


def _summary_of(risk: Risk) -> np.ndarray:
    """The error is infinite if only the fit succeeded, so that refits are tried, and 0 if even the fit failed."""
    fitted = risk.fit is not None and risk.fit.status == Status.OK
    df, error = np.nan if risk.df is None else risk.df, relative_error(risk) if fitted else 0
    return np.array((risk.value, df, risk.status, risk.reliable, error), _SUMMARY)


def _of_members(
    pool: Pool, coordinates: Coordinates, solved: SolvedMembers, cost: np.ndarray, error: np.ndarray
) -> np.ndarray:
    """The summaries of a batch. The risk is NaN for a member that must be solved again alone."""
    error = error + rounding_errors(pool.batch.y, pool.batch.weights, solved)
    # Where the loss is not convex, `fit` may reach another local minimum than the batch did.
    convex = solved.curvature[:, 2] > -(eps() ** 0.5) * solved.curvature[:, 1]
    sound = solved.accurate & convex & np.isfinite(cost + error)
    if coordinates.features is not None:
        sound &= coordinates.features.resolves(solved.strengths, solved.curvature[:, 1])
    risks = np.where(sound, orientation(pool.scoring.metric) * cost, np.nan)
    columns = (risks, solved.scores[:, 5], np.full(len(risks), Status.OK), error < TOLERATED_ERROR, error)
    return np.array(list(zip(*columns, strict=True)), _SUMMARY)


def _summaries(
    models: list[Flat], estimator: Estimator, X: MatrixLike, y: ArrayLike
) -> tuple[np.ndarray, np.ndarray, dict[int, tuple[Family, int]]]:
    """For each model: its summary, whether it is standardized, and its family with its place in that.

    An invalid hyperparameter fails its own model alone.
    """
    found, standardized, families = np.array([_INVALID] * len(models), _SUMMARY), np.zeros(len(models), bool), []
    for model, places, strengths in by_all_but_strength(models):
        if strengths is not None:
            places, strengths = (each[NONNEGATIVE.contains(strengths)] for each in (places, strengths))
        if len(places) and _is_valid(model := models[places[0]].model):
            families.append((model, places, strengths))
    if not families:
        estimator.checked(models[0].model, X, y)  # raises, and names the invalid hyperparameter
    estimator.require_one_metric([model for model, _, _ in families])

    inputs, members = None, dict[int, tuple[Family, int]]()
    with progress("grid", sum(len(places) for _, places, _ in families), "models") as bar:
        for model, places, strengths in families:
            loss = loss_of(model)
            # A loss's hyperparameters may restrict y, as Tweedie's power does. Such a model fails alone.
            is_like_the_last = inputs is not None and type(loss) is type(loss_of(inputs.model))
            if inputs is None or not is_like_the_last or loss.label_domain().contains(inputs.data.y).all():
                inputs, family = estimator.checked(model, X, y), Family((model, X, y), strengths, estimator)
                found[places], standardized[places] = family.summaries(inputs, bar.update), model.standardize
                members |= {index: (family, place) for place, index in enumerate(places.tolist())}
    return found, standardized, members


def _is_valid(model: Model) -> bool:
    summands = () if model.penalty is None else model.penalty.summands
    return in_domains(model) and all(part.is_consistent() for part in summands)


def _settings(models: list[Flat]) -> dict[str, np.ndarray]:
    """The hyperparameters that differ between models, by their shortest names, or else a description of each."""
    if len({each.structure for each in models}) > 1:
        return {"model": np.array([repr(each.model) for each in models])}
    leaves, found = leaves_of(models[0].model), {}
    ends = collections.Counter(leaf.name.split(".")[-1] for leaf in leaves) + collections.Counter(["risk", "df"])
    for leaf in leaves:
        values, end = [each.leaves[leaf.position] for each in models], leaf.name.split(".")[-1]
        if len({value.tobytes() for value in values}) > 1:
            cells = (
                [np.array2string(value.ravel(), threshold=6) for value in values]
                if any(map(np.ndim, values))
                else values
            )
            found[end if ends[end] == 1 else leaf.name] = np.array(cells)
    return found
