"""The risk and the coefficients along a sequence of strengths."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from .._arrays import as_array, require
from .._batch import progress
from .._domain import NONNEGATIVE
from .._model import Model, with_strength
from .._precision import working_dtype
from .._risk.result import warn_if_unreliable
from .._status import ConvergenceWarning, ReliabilityWarning, Status, warn
from .scan import Scan
from .survey import Entry, Point, Survey, checked_for_search


class Path(eqx.Module):
    """One entry per strength, NaN where it failed.

    Attributes
    ----------
    strengths, risks, df, intercepts, status, reliable
        Arrays of one length, with the meanings that they have in `Risk` and `Fit`.
    coefs
        (strengths, columns).
    best
        The model at the strength with the best risk; among equals, the strongest.
    """

    strengths: Array
    risks: Array
    coefs: Array
    intercepts: Array
    df: Array
    status: Array
    reliable: Array
    best: Model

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
) -> Path:
    """Fit a model and estimate its ALO risk at many strengths, sharing work between them.

    It runs from the host, and cannot be transformed by JAX. Other arguments are those of `alo`.

    Parameters
    ----------
    strengths
        A sequence, all of which are computed and returned in the given order. Or a count, spread geometrically and
        downward over the range that `tune` would search; a lasso's starts where the first column enters.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If some strengths failed, or the risk of the best is not ``reliable``.
    """
    data = checked_for_search("path", model, X, y, weights, offset, metric)
    wanted = _requested(strengths)
    with progress("path") as bar:
        survey = Survey(model, data, metric, frequency, bar)
        values = _automatic(survey, wanted) if isinstance(wanted, int) else wanted
        bar.total = bar.n + len(values)
        order = np.argsort(-values, kind="stable")
        rows: list[tuple[np.ndarray, ...]] = []
        best: tuple[Point, Entry] | None = None
        while len(rows) < len(values):
            for point, entry in survey.visit(values[order[len(rows) :]]):
                risks = entry.risks
                fields = (risks.value, risks.fit.coef, risks.fit.intercept, risks.df, risks.status, risks.reliable)
                rows.append(tuple(np.asarray(field)[entry.slot] for field in fields))
                best = (point, entry) if best is None or point.cost < best[0].cost else best

    assert best is not None
    columns = [np.stack(column)[np.argsort(order)] for column in zip(*rows, strict=True)]
    chosen = with_strength(model, best[0].strength if best[0].cost < np.inf else np.nan)
    result = Path(*jax.device_put([values.astype(working_dtype()), *columns, chosen]))
    warn_if_unreliable(best[1].risk())
    _warn_of_failures(result)
    return result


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


def _automatic(survey: Survey, count: int) -> np.ndarray:
    scan = Scan(survey)
    scan.explore()
    valid = [point for point in scan.points if point.cost < np.inf] or scan.points
    return np.geomspace(valid[0].strength, valid[-1].strength, count)


def _warn_of_failures(result: Path) -> None:
    strengths, status = np.asarray(result.strengths), np.asarray(result.status)
    unfitted = np.isnan(np.asarray(result.intercepts)) | np.isnan(np.asarray(result.coefs)).any(axis=1)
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
