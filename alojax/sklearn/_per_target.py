"""A strength for each target. Call this where float64 is on."""

import numpy as np

from .. import Fit, Model, ReliabilityWarning, Status, TunedEach, metrics, tune_each
from .._backend.arrays import to_numpy
from .._data.names import following_columns
from .._data.status import quiet, warn
from .._data.stored import replaced
from .._model.metric import MetricLike
from .._model.model import with_strength
from .._tuning.leaves import leaves_of, with_leaves
from ._choice import Selection, Strengths
from ._sample import TrainingData


def choose_per_target(
    model: Model, sample: TrainingData, metric: MetricLike | None, strengths: Strengths, over: str | None = None
) -> Selection:
    """A choice whose numbers are arrays over the targets. Standard errors would cost more than the search.

    A constant target has no R² or correlation. It is then tuned by the squared error, and its risks are NaN.
    With ``over="factors"``, the model gets a column of factors for each target.
    """
    grid = None if strengths is None else np.unique(strengths)[::-1]
    model, targets, factors = following_columns(model, sample.columns), sample.y.shape[1], dict[str, np.ndarray]()
    needs_spread = metric is metrics.r2 or metric is metrics.correlation
    unscored = _constant(sample.y[sample.weights > 0]) if needs_spread else np.zeros(targets, bool)

    coefs, reliable = np.zeros((targets, sample.X.shape[1])), np.zeros(targets, bool)
    chosen, intercepts, risk, se, df = np.full((5, targets), np.nan)
    risks = None if grid is None else np.full((len(grid), targets), np.nan)
    for scored, which in ((True, ~unscored), (False, unscored)):
        if not which.any():
            continue
        tuned = _tuned(model, sample, which, metric if scored else None, grid, over)
        for name, leaf in tuned._stacked.get("leaves", {}).items():
            factors.setdefault(name, np.empty((leaf.shape[1], targets)))[:, which] = leaf.T
        coefs[which], intercepts[which], chosen[which] = tuned.coefs, tuned.intercepts, tuned.strengths
        df[which] = np.nan if tuned.df is None else tuned.df
        if scored:
            risk[which], reliable[which] = tuned.risks, tuned.reliable
            if risks is not None:
                risks[:, which] = tuned._stacked["history"]["risk"].T
            if remarks := tuned.remarks():
                warn(" ".join(remarks), ReliabilityWarning)
    fit = Fit(coefs.T, intercepts, np.array(Status.OK, np.int32))
    places = {leaf.position: factors[leaf.name] for leaf in leaves_of(model) if leaf.name in factors}
    return Selection(
        with_strength(model, chosen) if over is None else with_leaves(model, places),
        fit,
        risk,
        se,
        df,
        reliable,
        grid,
        risks,
    )


def _constant(y: np.ndarray) -> np.ndarray:
    """Which columns are constant up to rounding."""
    return np.ptp(y, axis=0) <= 4 * np.spacing(np.abs(y).max(axis=0))


def _tuned(
    model: Model,
    sample: TrainingData,
    which: np.ndarray,
    metric: MetricLike | None,
    grid: np.ndarray | None,
    over: str | None,
) -> TunedEach:
    """The targets in a mask, named by their positions among all."""
    settings = {"estimator": sample.estimator, "tol": sample.tol, "rule": sample.rule, **sample.by_row}
    y = sample.y if which.all() else sample.y[:, which]
    with quiet():
        tuned = to_numpy(tune_each(model, sample.X, y, over=over, strengths=grid, metric=metric, **settings))
    tuned = replaced(tuned, names=tuple(np.flatnonzero(which).tolist()))
    if tuned.status.any():
        raise ValueError(
            f"{model} could not be tuned for every target. {tuned.remarks()[0]} Fit one alone for the cause."
        )
    return tuned
