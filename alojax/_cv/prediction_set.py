"""Conformal sets of classes, with the held-out probabilities in place of a calibration set."""

import functools
import math
from typing import Any

import numpy as np

from .._backend.arrays import Array, running_max, total, xp
from .._backend.choice import is_transforming
from .._backend.compilation import compiled
from .._data.arrays import require
from .._data.domain import classes
from .._data.status import Status
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._inputs.checks import checked
from .._inputs.entry import checked_new_rows, entry_point, unrounded
from .._inputs.sets import Sets
from .._inputs.splits import as_groups
from .._model.function import name_of
from .._model.links import Link, Logit, Margin, converted, joined
from .._model.model import Model, loss_of
from .._model.shared import CumulativeLogit
from .._risk.alo import alo
from .._risk.answers.conformal import as_level, conformal_rank, quantile, require_enough
from .._risk.answers.held_out_fits import as_tolerance
from .._risk.results.risk import Risk
from ..losses import Custom
from .validate import kfold, loo

_NEAR, _THIN = 0.05, 0.02
"""The share of the rows on each side of the threshold that may be refitted, and the greatest share in one fold."""


@entry_point
def prediction_set(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    X_new: MatrixLike,
    level: float = 0.9,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    offset_new: Numbers | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    tol: float | None = 0.01,
) -> Array:
    """Sets of classes that hold the y of new rows, at about the cost of one fit.

    Let ``pᵢ`` be the probability that the fit without row i gives to that row's class. Of n rows, the threshold is
    the ``⌈level · (n + 1)⌉``-th greatest ``pᵢ``. A new row's set has the classes whose probability, by the fit on all
    rows, reaches the threshold. Coverage is an average over new rows that are like the old. If the classifier's
    accuracy is above ``level``, its least certain rows get an empty set.

    The loss is ``Logistic``, ``Multinomial``, ``Ordinal`` or your own loss for classes. Under ``Ordinal`` each set is
    a range of classes. With ``tol=None`` it works under ``jit`` and ``vmap``. The arguments are those of
    `prediction_interval`.

    Every class needs two rows or groups. With very many classes the held-out steps are right only on average, so the
    rows nearest the threshold are refitted too. With ``groups`` or ``frequency`` they are not: lower ``tol`` instead.

    Returns
    -------
    Array
        Booleans, (new rows, classes). If the fit failed, every set has every class.

    Raises
    ------
    ValueError
        If there are too few rows or groups for the level. It takes ``level / (1 − level)``.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        As `loo` does, unless the call is traced. A row that has no held-out fit counts as not covered.
    """
    level, tolerance = as_level(level), as_tolerance(tol)
    if tolerance is not None and is_transforming():
        raise ValueError("prediction_set refits as it goes, so under jit or vmap it needs tol=None, or plain ALO.")
    data = checked(model, X, y, weights, offset).data
    _require_classes(model, data.y)
    split = as_groups(groups, len(data.y))
    sets = split and split.sets
    require_enough(level, data.weights, bool(frequency), sets)
    new = checked_new_rows(X_new, offset_new, X, offset, data)

    estimator = alo if tolerance is None else functools.partial(loo, tol=tolerance)
    risk = unrounded(
        estimator(model, X, y, weights=weights, offset=offset, frequency=frequency, groups=groups, uncertainty=False)
    )
    fit, link, own = risk.fit, risk._link, _own_scores(risk)
    assert fit is not None and link is not None
    if tolerance is not None and sets is None and not frequency and (folds := _folds_near_threshold(risk, own, level)):
        given: dict[str, Any] = {"weights": weights, "offset": offset, "start": fit, "uncertainty": False}
        refitted = unrounded(kfold(model, X, y, folds=folds, **given))
        own = np.where(refitted._tested > 0, _own_scores(refitted), own)
    threshold = _threshold(own, risk._tested, xp.asarray(level, own.dtype), bool(frequency), sets)
    scores = _scores(link, joined(link, fit._predictions(new.X, new.offset), fit.shared))
    return ~(scores > threshold)  # so that a failed fit, whose scores are NaN, keeps every class


def _require_classes(model: Model, y: Array) -> None:
    loss = loss_of(model)
    if isinstance(loss.link, Margin):
        raise ValueError(f"{name_of(model.loss)} gives no probabilities to make sets from. Fit Logistic().")
    if y.ndim > 1 or not (loss.categorical or isinstance(loss, Custom)):
        raise ValueError(
            f"A prediction set needs one class per row, which {name_of(model.loss)} does not predict. Use Logistic, "
            "Multinomial or Ordinal, or for amounts and counts call prediction_interval."
        )


def _own_scores(risk: Risk) -> Array:
    """Each row's held-out score of its own class."""
    assert risk._link is not None
    scores = _scores(risk._link, joined(risk._link, risk.predictions, risk.shared))
    require("y", risk._y, classes(scores.shape[1]), " for a prediction set")
    return xp.take_along_axis(scores, risk._y.astype(np.int32)[:, None], axis=1)[:, 0]


def _folds_near_threshold(risk: Risk, scores: Array, level: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """(train, test) pairs that refit the rows whose approximate ``scores`` could be on the wrong side of the threshold.

    With many classes only a sample of the rows is refitted. The others' ALO steps are right on average, but too short
    in the tail of the scores. That matters only if the steps are long beside the spread of the scores near the
    threshold.
    """
    if risk.monte_carlo_error is None or risk.influence is None or risk.status != Status.OK:
        return []
    weights, ends = np.asarray(risk._tested), np.clip([level - _NEAR, level + _NEAR], 0, 1)
    low, high = np.quantile(scores[weights > 0], ends, weights=weights[weights > 0], method="inverted_cdf")
    rows = np.flatnonzero((scores >= low) & (scores <= high) & (weights > 0) & ~np.asarray(risk.refitted))
    if len(rows) < 2 or np.median(risk.influence[rows]) < (high - low) / 4:
        return []
    # The rows are dealt to the folds in order of class, so that no fold takes a whole class.
    rows, count = rows[np.argsort(risk._y[rows], kind="stable")], math.ceil(len(rows) / len(scores) / _THIN)
    count = min(max(count, 2), len(rows))
    return [(np.delete(np.arange(len(scores)), rows[fold::count]), rows[fold::count]) for fold in range(count)]


def _scores(link: Link, z: Array) -> Array:
    """(rows, classes). The nonconformity ``−log p``, which keeps its digits where ``p`` is near 1.

    For ordered classes the scores are lowered until they fall and then rise, so that every set is a range.
    """
    z = converted(z, link.snapshot(z.shape[1:]), Logit())
    z = xp.stack([xp.zeros_like(z), z], axis=1) if z.ndim == 1 else z
    relative, likeliest = z - z.max(axis=1, keepdims=True), xp.arange(z.shape[1]) == z.argmax(axis=1)[:, None]
    logs = relative - xp.log1p(xp.where(likeliest, 0, xp.exp(relative)).sum(axis=1, keepdims=True))
    if isinstance(link, CumulativeLogit):
        logs = xp.minimum(running_max(logs.T), running_max(logs.T[::-1])[::-1]).T
    return -logs


@compiled
def _threshold(scores: Array, weights: Array, level: Array, frequency: bool, groups: Sets | None) -> Array:
    """The greatest score that a class in a set may have."""
    rank = conformal_rank(level, weights, frequency, groups)
    found = quantile(xp.where(xp.isnan(scores), np.inf, scores)[None], rank)[0]
    return xp.where(rank.needed > total(rank.masses), np.inf, found)
