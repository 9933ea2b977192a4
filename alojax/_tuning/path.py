"""The risk and the coefficients along a sequence of strengths."""

from collections.abc import Callable
from typing import Any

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
from .._risk.covariance import detail_of
from .._risk.result import Risk, warn_if_unreliable
from .._risk.variance import standard_error
from .line_search import LineSearch
from .risk_curve import Point, RiskCurve, Verdict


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
    uncertainty: bool | str = True,
    mesh: Any = None,
) -> Path:
    """Fit a model and estimate its risk at many strengths, sharing work between them.

    Unlike `tune` it flags ALO but does not repair it. It cannot be transformed by JAX. Other
    arguments are those of `tune`.

    Parameters
    ----------
    strengths
        A sequence, all of which are computed and returned in the given order. Or a count, spread geometrically and
        downward over the range that `tune` would search; a lasso's starts where the first column enters.
    uncertainty
        True computes the standard error at the best strength only, and ``"all"`` at every one.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If some strengths failed, or the risk of the best is not ``reliable``.
    """
    wanted = _requested(strengths)
    estimate = as_estimator(
        estimator, X, y, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups
    )
    with progress("path") as bar:
        curve = RiskCurve("path", (model, X, y), estimate, bar, mesh)
        values = _automatic(curve, wanted) if isinstance(wanted, int) else wanted
        bar.total = bar.n + len(values)
        order = np.argsort(-values, kind="stable")
        rows: list[Any] = []
        points: list[Point] = []
        while len(rows) < len(values):
            visited = curve.visit(values[order[len(rows) :]])
            together = None if uncertainty == "all" else curve.risks(visited[0][1])
            for point, entry in visited:
                result_with = None if together else curve.risk(entry)[1]
                risk = result_with(detail_of(uncertainty == "all")) if result_with else entry.pick(together)
                fit, own_se = (
                    entry.pick(entry.fits()),
                    np.nan if _standard_error(risk) is None else _standard_error(risk),
                )
                rows.append((risk.value, fit.coef, fit.intercept, point.df, risk.status, risk.reliable, own_se))
                if all(point.cost < earlier.cost for earlier in points):
                    best, best_entry, best_with = point, entry, result_with
                points.append(point)
        risk = (best_with or curve.risk(best_entry)[1])(detail_of(uncertainty))

    *columns, each_se = (np.array(column)[np.argsort(order)] for column in zip(*rows, strict=True))
    risks, coefs, intercepts, df, status, reliable = columns
    chosen, se = with_strength(model, best.strength if best.cost < np.inf else np.nan), _standard_error(risk)
    bound = np.nan if se is None else best.cost + float(se)
    near = next((point.strength for point in points if point.cost <= bound), np.nan)
    one_se = None if np.isnan(bound) else with_strength(model, near)
    strengths = as_floats(values)
    errors = None if se is None else np.where(values == best.strength, se, each_se).astype(se.dtype)
    result = Path(strengths, risks, coefs, intercepts, df, status, reliable, chosen, one_se, errors)
    warn_if_unreliable(risk)
    _warn_of_failures(result)
    return result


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
    search = LineSearch(curve)
    search.explore()
    valid = [point for point in search.points if point.cost < np.inf] or search.points
    return np.geomspace(valid[0].strength, valid[-1].strength, count)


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
