"""The risk and the coefficients along a sequence of strengths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import Array
from .._backend.precision import as_floats
from .._backend.progress import progress
from .._cv.estimator import as_estimator
from .._data.arrays import as_array, require
from .._data.domain import NONNEGATIVE
from .._data.status import ConvergenceWarning, ReliabilityWarning, Status, warn
from .._inputs.entry import Named, entry_point
from .._model.model import Model, with_strength
from .._risk.alo import alo
from .._risk.check import is_exact
from .._risk.covariance import detail_of
from .._risk.result import Risk
from .._risk.variance import standard_error
from .contenders import check_contenders
from .extent import useful_range
from .line_search import LineSearch
from .review import Entry, Review, relative_error
from .risk_curve import Point, RiskCurve, Verdict

_WHOLLY_CHECKED = 200
"""In rows."""


class Path(Named):
    """One entry per strength, NaN where it failed.

    Attributes
    ----------
    strengths, risks, df, intercepts, status, reliable
        Arrays of one length, with the meanings that they have in `Risk` and `Fit`.
    coefs
        (strengths, columns).
    best
        The model at the strength with the best risk; among equals, the strongest.
    one_se
        The model at the greatest strength whose risk is within the best one's standard error of it. None if that has
        no standard error.
    se
        Each risk's standard error; NaN where it was not computed. None if there is none.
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

    def __repr__(self) -> str:
        strengths, risks, df, status, reliable = map(
            np.asarray, (self.strengths, self.risks, self.df, self.status, self.reliable)
        )
        assert self.best.penalty is not None
        best = np.flatnonzero(strengths == np.asarray(self.best.penalty.strength))[:1]
        lines = [f"Path of {len(strengths)} strengths", f"{'strength':>12}{'risk':>12}{'df':>9}"]
        for index in np.union1d(np.linspace(0, len(strengths) - 1, 7).round().astype(int), best):
            doubt = Status(status[index]).name if status[index] else "" if reliable[index] else "unreliable"
            notes = ", ".join(filter(None, ["best" * (index in best), doubt]))
            lines.append(f"{strengths[index]:12.4g}{risks[index]:12.6g}{df[index]:9.2f}  {notes}".rstrip())
        return "\n".join(lines)


@entry_point
def path(
    model: Model,
    X: Any,
    y: Any,
    *,
    strengths: Any = 100,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
    groups: Any = None,
    estimator: Callable[..., Any] = alo,
    tol: float | None = 0.01,
    uncertainty: bool | str = True,
    mesh: Any = None,
) -> Path:
    """Fit a model and estimate its risk at many strengths, sharing work between them.

    ALO is corrected by refits wherever it could decide the choice, and on up to 200 rows at every strength. Elsewhere
    it is made reliable if that is cheap, and otherwise flagged. It cannot be transformed by JAX. Other arguments are
    those of `tune`.

    Parameters
    ----------
    strengths
        A sequence, all of which are computed and returned in the given order. Or a count, spread geometrically and
        downward from where the fit starts to change to where it stops, or has long been overfitted.
    uncertainty
        True computes the standard error at the best strength only, and ``"all"`` at every one.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If some strengths failed, or the risk of the best is not ``reliable``.
    """
    wanted = _requested(strengths)
    estimate = as_estimator(
        estimator, X, y, tol, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups
    )
    with progress("path") as bar:
        curve = RiskCurve("path", (model, X, y), estimate, bar, mesh)
        values = _automatic(curve, wanted) if isinstance(wanted, int) else wanted
        bar.total = bar.n + len(values)
        order = np.argsort(-values, kind="stable")
        found, index, risk = _evaluate(curve, values[order], uncertainty)

    best, se = found[index], _standard_error(risk)
    found[index] = best._replace(se=np.nan if se is None else se)
    given = _Strength(*(np.array(column)[np.argsort(order)] for column in zip(*found, strict=True)))
    bound = np.nan if se is None else best.cost + float(se)
    near = next((each.strength for each in found if each.cost <= bound), np.nan)
    result = Path(
        as_floats(values),
        as_floats(given.risk),
        as_floats(given.coef),
        as_floats(given.intercept),
        as_floats(given.df),
        given.status,
        given.reliable,
        with_strength(model, best.strength if best.cost < np.inf else np.nan),
        None if np.isnan(bound) else with_strength(model, near),
        None if se is None else as_floats(given.se),
    )
    curve.warn_if_unreliable(risk, best.strength)
    _warn_of_failures(result)
    return result


class _Strength(NamedTuple):
    """What a path keeps of one. ``cost`` is as in `Point`, and ``error`` is a bound on its relative error."""

    strength: Any
    cost: Any
    error: Any
    risk: Any
    coef: Any
    intercept: Any
    df: Any
    status: Any
    reliable: Any
    se: Any


def _evaluate(curve: RiskCurve, strengths: np.ndarray, uncertainty: bool | str) -> tuple[list[_Strength], int, Risk]:
    """At descending strengths. Also which is the best, and its full result."""
    tolerance, detail = curve.tolerance, detail_of(uncertainty == "all")
    everywhere = tolerance is not None and curve.problem.design.rows <= _WHOLLY_CHECKED and curve.has_quick_refits
    found: list[_Strength] = []
    kept: dict[int, Review] = {}

    def record(index: int, point: Point, entry: Entry, risk: Risk | Verdict, review: Review | None) -> _Strength:
        nonlocal kept
        fit = risk.fit if isinstance(risk, Risk) and risk.fit is not None and curve.by_alo else entry.pick(entry.fits())
        se, cost = _standard_error(risk), curve.sign * float(risk.value)
        cost, error = np.inf if np.isnan(cost) else cost, 0.0
        if curve.by_alo and not np.isnan(point.df):
            error = relative_error(risk) if isinstance(risk, Risk) else float(np.nan_to_num(risk.error, nan=np.inf))
            error = 0.0 if point.floor == np.inf else np.inf if cost == np.inf else error
        if review is not None and all(cost < each.cost for at, each in enumerate(found) if at != index):
            kept = {index: review}
        fields = (
            risk.value,
            fit.coef,
            fit.intercept,
            point.df,
            risk.status,
            risk.reliable,
            np.nan if se is None else se,
        )
        return _Strength(point.strength, cost, error, *fields)

    def check(index: int, least: float) -> tuple[float, float]:
        assert tolerance is not None
        point, entry = curve.visit(strengths[index : index + 1])[0]
        review = curve.review(entry)
        review.check(tolerance, lambda value, error: curve.sign * value - error > least)
        found[index] = record(index, point, entry, review.risk(detail), review)
        return found[index].cost, found[index].error

    while len(found) < len(strengths):
        visited = curve.visit(strengths[len(found) :])
        together = None if detail or (everywhere and not is_exact(curve.problem)) else curve.risks(visited[0][1])
        for point, entry in visited:
            if together is not None:
                found.append(record(len(found), point, entry, entry.pick(together), None))
                continue
            review = curve.review(entry, as_visited=not everywhere)
            if tolerance is not None:
                review.check(tolerance) if everywhere else review.mend()
            found.append(record(len(found), point, entry, review.risk(detail), review))

    costs, errors = np.array([(each.cost, each.error) for each in found]).T
    index = (
        int(np.argmin(costs)) if tolerance is None or everywhere else check_contenders(costs, errors, tolerance, check)
    )
    if index not in kept:
        kept = {index: curve.review(curve.visit(strengths[index : index + 1])[0][1], as_visited=True)}
    return found, index, kept[index].risk(detail_of(uncertainty))


def _standard_error(risk: Risk | Verdict) -> Array | None:
    if isinstance(risk, Verdict) or risk._variance is None:
        return None
    return standard_error(risk._variance, risk.value, False)


def _requested(strengths: Any) -> int | np.ndarray:
    """A count, or the checked values."""
    values = np.asarray(as_array("strengths", strengths))
    if values.ndim == 0 and values.dtype.kind in "iu" and values > 0:
        return int(values)
    if values.ndim != 1 or not values.size:
        raise ValueError(
            f"strengths is {strengths!r}, and must be a positive count or a sequence such as [0.1, 1, 10]."
        )
    require("Each of the strengths", values, NONNEGATIVE, " (never negative)")
    return values.astype(np.float64)


def _automatic(curve: RiskCurve, count: int) -> np.ndarray:
    search = LineSearch(curve, whole=True)
    search.explore()
    return np.geomspace(*useful_range(search), count)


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
