"""The risk and the coefficients along a sequence of strengths."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
from jax.sharding import Mesh

from .._backend.arrays import Array
from .._backend.precision import as_floats
from .._backend.progress import progress
from .._cv.estimator import Estimator, as_estimator
from .._data.arrays import as_array, require
from .._data.domain import NONNEGATIVE
from .._data.status import ConvergenceWarning, ReliabilityWarning, Status, warn
from .._data.stored import replaced
from .._data.types import ArrayLike, MatrixLike, NeighborsLike, Numbers
from .._inputs.entry import Named, entry_point
from .._model.builtin_metric import Metric
from .._model.metric import MetricLike
from .._model.model import Model, loss_of, with_strength
from .._risk.alo import alo
from .._risk.covariance import detail_of
from .._risk.results.explanation import SEPARATED, is_misled
from .._risk.results.metric_identity import by_metric, identity_of
from .._risk.results.risk import Risk
from .._solvers.nonconvex.continuation import remembering_paths
from .strength.confirmation import confirm
from .strength.landmarks import is_dominated
from .strength.path_risks import PathEntry, PathRisks, standard_error_of
from .strength.risk_curve import RiskCurve
from .strength.search import Search
from .strength.tune_strength import curve_for

_UNCHANGED = 1e-3
"""A fit counts as the null model if its training loss has moved by less than this share of its range."""
_FITTED = 1e-2
"""A fit counts as interpolating if its training loss is below this share of the null model's."""
_SAME_FIT, _BISECTIONS = 1e-9, 6
_NEAR_NULL = 0.15
"""The null model may be the best if its ALO is within this share of the least."""


class Path(Named):
    """One entry per strength, NaN where it failed.

    Attributes
    ----------
    strengths, risks, df, intercepts, status, reliable
        Arrays of one length, with the meanings that they have in `Risk` and `Fit`.
    coefs
        (strengths, columns).
    shared
        (strengths, parameters), if the rows share any.
    best
        The model at the strength with the best risk; among equals, the strongest.
    one_se
        The model at the greatest strength whose risk is within one standard error of the best, as under ``rule="1se"``
        in `tune`. None if the best has no standard error.
    se
        Each risk's standard error; NaN where it was not computed. None if there is none.
    by_folds
        Which risks are those of 10 folds, in place of leave-one-out. None if none is.
    columns
        The labels of X's columns, if it was a data frame.
    """

    strengths: Array
    risks: Array
    coefs: Array
    intercepts: Array
    df: Array
    status: Array
    reliable: Array
    best: Model
    one_se: Model | None
    se: Array | None = None
    shared: Array | None = None
    by_folds: Array | None = None
    _metric: Metric | str | None = eqx.field(static=True, default=None)

    def table(self) -> dict[str, np.ndarray]:
        """A row per strength, for ``pandas.DataFrame`` or the like. ``"nonzero"`` counts coefficients."""
        strengths, coefs = np.asarray(self.strengths), np.asarray(self.coefs)
        return {
            "strength": strengths,
            "risk": np.asarray(self.risks),
            "se": np.full_like(strengths, np.nan) if self.se is None else np.asarray(self.se),
            "df": np.asarray(self.df),
            "nonzero": np.count_nonzero(np.nan_to_num(coefs), axis=tuple(range(1, coefs.ndim))),
            "status": np.array([Status(code).name for code in np.asarray(self.status)]),
            "reliable": np.asarray(self.reliable),
        } | ({} if self.by_folds is None else {"by_folds": np.asarray(self.by_folds)})

    def __repr__(self) -> str:
        strengths, risks, df, status, reliable = map(
            np.asarray, (self.strengths, self.risks, self.df, self.status, self.reliable)
        )
        assert self.best.penalty is not None
        best = np.flatnonzero(strengths == np.asarray(self.best.penalty.strength))[:1]
        title = f"Path of {len(strengths)} strengths{by_metric(self._metric)}"
        lines = [title, f"{'strength':>12}{'risk':>12}{'df':>9}"]
        for index in np.union1d(np.linspace(0, len(strengths) - 1, 7).round().astype(int), best):
            doubt = Status(status[index]).name if status[index] else "" if reliable[index] else "unreliable"
            by_folds = self.by_folds is not None and bool(np.asarray(self.by_folds)[index])
            notes = ", ".join(filter(None, ["best" * (index in best), "by folds" * by_folds, doubt]))
            lines.append(f"{strengths[index]:12.4g}{risks[index]:12.6g}{df[index]:9.2f}  {notes}".rstrip())
        return "\n".join(lines)


@entry_point
def path(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    strengths: Any = 100,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    neighbors: NeighborsLike | None = None,
    estimator: Callable[..., Risk] = alo,
    tol: float | None = 0.01,
    uncertainty: bool | str = True,
    mesh: Mesh | None = None,
) -> Path:
    """Fit a model and estimate its risk at many strengths, sharing work between them.

    ALO is corrected by refits wherever it could decide the choice, and on up to 200 rows at every strength whose
    refits are cheap. At other strengths an unreliable risk is repaired if that is cheap, or else flagged.
    Where ALO cannot rank the strengths, as under `Mcp` beyond 200 rows, 10 folds take its place: see ``by_folds``. It
    cannot be transformed by JAX. Other arguments are those of `tune`.

    Parameters
    ----------
    strengths
        A sequence, all of which are computed and returned in the given order. Or a count of strengths in a
        descending geometric series. It runs from where the fit leaves the null model to where the fit stops changing or
        nearly interpolates. If the best strength is greater still, that one comes first.
    uncertainty
        True computes the standard error at the best strength only, and ``"all"`` at every one.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If some strengths failed, or the risk of the best is not ``reliable``.
    """
    wanted = _requested(strengths)
    estimate = as_estimator(
        estimator,
        X,
        y,
        tol,
        weights=weights,
        offset=offset,
        metric=metric,
        frequency=frequency,
        groups=groups,
        neighbors=neighbors,
    )
    return path_and_best_risk(model, X, y, wanted, estimate, uncertainty)[0]


def path_and_best_risk(
    model: Model, X: MatrixLike, y: ArrayLike, wanted: int | np.ndarray, estimate: Estimator, uncertainty: bool | str
) -> tuple[Path, Risk]:
    """`path` for checked strengths and options, with the whole `Risk` of its best strength."""
    with progress("path") as bar, remembering_paths():
        curve = curve_for("path", (model, X, y), estimate, bar)
        values = automatic_strengths(curve, wanted) if isinstance(wanted, int) else wanted
        bar.total = bar.n + len(values)
        order = np.argsort(-values, kind="stable")
        risks = PathRisks(curve, values[order], detail_of(uncertainty == "all"))
        risk = risks.best_risk(detail_of(uncertainty))

    found, best, se = risks.found, risks.found[risks.best], standard_error_of(risk)
    misled = len(values) > 1 and is_misled(risk, estimate.metric)
    found[risks.best] = best._replace(se=np.nan if se is None else se, reliable=best.reliable & (not misled))
    bound = np.nan if se is None else best.cost + (curve.error_of_deviance(risk) or se)
    given = dict(zip(PathEntry._fields, zip(*(found[place] for place in np.argsort(order)), strict=True), strict=True))
    near = next((each.strength for each in found if each.cost <= bound), np.nan)
    result = Path(
        strengths=as_floats(values),
        risks=as_floats(given["risk"]),
        coefs=as_floats(given["coef"]),
        intercepts=as_floats(given["intercept"]),
        df=as_floats(given["df"]),
        status=np.array(given["status"]),
        reliable=np.array(given["reliable"]),
        best=with_strength(model, best.strength if best.cost < np.inf else np.nan),
        one_se=None if np.isnan(bound) else with_strength(model, near),
        se=None if se is None else as_floats(given["se"]),
        shared=None if best.shared is None else as_floats(given["shared"]),
        by_folds=np.array(given["by_folds"]) if any(given["by_folds"]) else None,
        _metric=identity_of(estimate.metric, loss_of(model)),
    )
    curve.warn_if_unreliable(risk, best.strength)
    if misled:
        warn(f"The best risk is unreliable: {SEPARATED}", ReliabilityWarning)
    _warn_of_failures(result)
    return result, replaced(risk, reliable=risk.reliable & (not misled))


def _requested(strengths: Any) -> int | np.ndarray:
    """The argument ``strengths`` of `path`, as a count or as checked values."""
    values = np.asarray(as_array("strengths", strengths))
    return int(values) if values.ndim == 0 and values.dtype.kind in "iu" and values > 0 else as_strengths(strengths)


def as_strengths(strengths: ArrayLike) -> np.ndarray:
    """Check a sequence of strengths."""
    values = np.asarray(as_array("strengths", strengths))
    if values.ndim != 1 or not values.size:
        raise ValueError(
            f"strengths is {strengths!r}, and must be a sequence such as [0.1, 1, 10] or, for path, a positive count."
        )
    require("Each of the strengths", values, NONNEGATIVE, " (never negative)")
    return values.astype(np.float64)


def _warn_of_failures(result: Path) -> None:
    strengths, status = np.asarray(result.strengths), np.asarray(result.status)
    fits = (result.coefs, result.intercepts)
    unfitted = np.isnan(np.column_stack([part.reshape(len(part), part[0].size) for part in fits])).any(axis=1)
    for failed, what, category in (
        (unfitted, "fit", ConvergenceWarning),
        (~unfitted & (status != Status.OK), "risk", ReliabilityWarning),
    ):
        if failed.any():
            warn(
                f"The {what} failed at {failed.sum()} of {len(failed)} strengths, the largest being "
                f"{strengths[failed].max():.3g}, and is NaN there. Call alo at that strength for the cause.",
                category,
            )


def automatic_strengths(curve: RiskCurve, count: int) -> np.ndarray:
    """So many strengths in a geometric series, strongest first, over the range in which the fit changes.

    If a few rows dominate the loss, or the null model is nearly the best, ALO may misplace the best strength. It is
    then found by refits, and the range is extended to include it.
    """
    search = Search(curve, whole=True)
    search.run(refines=False)
    dominated, null, best = is_dominated(curve.problem), search.trials.first, search.trials.best
    near_null = search.traits.sparse and (null.cost - best.cost < _NEAR_NULL * np.abs(best.cost)).all()
    start, (strongest, weakest) = null.strength[0], _useful_range(search)
    if curve.tolerance is None or not (dominated or near_null):
        return np.geomspace(strongest, weakest, count)
    chosen = confirm(search, curve.tolerance).strength[0]
    weakest = min(weakest, max(chosen / 10, search.trials.last.strength[0]))
    if search.traits.sparse and chosen > start and count > 2:
        return np.r_[chosen, np.geomspace(strongest, weakest, count - 1)]
    return np.geomspace(strongest, weakest, count)


def _useful_range(search: Search) -> tuple[float, float]:
    """The strength at which the fit starts to change, and that at which it stops or, past the best, interpolates."""
    trials, sparse = search.trials, search.traits.sparse
    if not (fitted := ~np.isnan(trials.df[0])).any():
        return trials.strength[0, 0], trials.strength[0, 0] / 1000
    strengths, losses, df = (field[0, fitted] for field in (trials.strength, trials.training_loss, trials.df))
    null, moved = losses[0], abs(losses[0] - losses[-1])
    if not moved > _SAME_FIT * abs(null):
        return strengths[0], strengths[0] / 1000

    unchanged = (_SAME_FIT if sparse else _UNCHANGED) * moved
    is_null = (np.abs(losses - null) <= unchanged) & (sparse | (np.abs(df - df[0]) < 0.005))
    count = int(is_null[:-1].cumprod().sum())
    strongest, weaker = strengths[count - 1], strengths[count]
    spent = ((losses >= 0) & (losses < _FITTED * null)) | (trials.cost[0, fitted] == np.inf)
    if search.traits.coupled and sparse:
        # A coupled loss never nears 0, so the range ends where even the floor is above the null model's cost.
        spent |= trials.floor[0, fitted] > trials.cost[0, fitted][0]
    # Only the plain lasso has a formula for the strength at which the first column enters.
    for _ in range(_BISECTIONS * (sparse and not search.traits.exact_start)):
        middle = math.sqrt(strongest * weaker)
        search.visit(np.array([0]), np.array([middle]))
        still_null = abs(trials.training_loss[trials.strength == middle][0] - null) <= unchanged
        strongest, weaker = (middle, weaker) if still_null else (strongest, middle)

    spent &= strengths < min(trials.best.strength[0] / 10, strongest)
    return strongest, strengths[spent.argmax() if spent.any() else -1]
