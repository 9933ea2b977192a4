"""Choose among candidate models, and return the best one's fit and risk in NumPy. Call these with float64 enabled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .. import (
    Fit,
    Model,
    Path,
    ReliabilityWarning,
    Risk,
    Status,
    TunedEach,
    alo,
    loo,
    metrics,
    penalties,
    tune,
    tune_each,
)
from .._backend.arrays import Boolean, Numeric, to_numpy
from .._cv.estimator import as_estimator
from .._data.names import following_columns
from .._data.status import quiet, warn
from .._data.stored import replaced
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._inputs.entry import entry_point
from .._model.metric import HeldMetric, MetricLike, as_metric, orientation
from .._model.model import Over, loss_of, with_strength
from .._tuning.joint.space import as_picker
from .._tuning.leaves import leaves_of, with_leaves
from .._tuning.path import path_and_best_risk
from .._tuning.strength.one_se import required_error
from ..penalties._base import Penalty
from ._class_weights import with_class_weights, without_class_weights
from ._sample import TrainingData

Strengths: TypeAlias = int | np.integer | np.ndarray | None
"""None to search, or how many strengths to try, or which."""


class Selection(NamedTuple):
    """A fitted model, its risk, and the strengths that were tried, strongest first, with theirs.

    With a strength per target, each number is an array over the targets, and there is no ``held_out`` risk.
    """

    model: Model
    fit: Fit
    risk: Numeric
    se: Numeric
    df: Numeric
    reliable: Boolean
    strengths: np.ndarray | None = None
    risks: np.ndarray | None = None
    held_out: Risk | None = None


def elastic_net(strength: float, ratio: float) -> Penalty:
    """The elastic net of this ℓ1 ratio. The ratios 0 and 1 give ridge and the lasso, which have faster solvers."""
    if ratio in (0, 1):
        return penalties.Lasso(strength) if ratio else penalties.Ridge(strength)
    return penalties.ElasticNet(strength, ratio)


def elastic_nets(name: str, ratios: Numbers) -> list[Penalty]:
    """An `elastic_net` for each of the ℓ1 ratios. ``name`` is that of the parameter, for the error message."""
    values = np.atleast_1d(np.asarray(ratios, float))
    if values.ndim != 1 or not values.size or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"{name} is {ratios!r}, and must be a number from 0 to 1, or a list of them.")
    return [elastic_net(1.0, ratio) for ratio in values]


def l1_ratio_of(model: Model) -> float:
    """The ℓ1 ratio of a model whose penalty is an `elastic_net`."""
    assert model.penalty is not None
    mix = model.penalty.summands[0]
    return float(getattr(mix, "l1_ratio", isinstance(mix, penalties.Lasso)))


def strengths_of_grid(name: str, values: Numbers | None, convert: Callable[[np.ndarray], np.ndarray]) -> Strengths:
    """Check a grid such as ``alphas``. Listed values are converted to strengths, and sorted largest first."""
    if values is None or (isinstance(values, int | np.integer) and values > 0):
        return values
    array = np.atleast_1d(np.asarray(values, float))
    with np.errstate(divide="ignore"):
        strengths = convert(array)
    if array.ndim != 1 or not array.size or not ((array >= 0) & np.isfinite(strengths)).all():
        raise ValueError(
            f"{name} is {values!r}, and must be None, a count, or a list of numbers above 0. For no penalty, alpha may "
            "be 0, and C infinite."
        )
    return np.sort(strengths)[::-1]


def on_grid(values: Any, grid: Numbers | None) -> Any:
    """The nearest members of a ``grid`` that lists its values. This undoes the rounding in a change of scale."""
    if grid is None or isinstance(grid, int | np.integer):
        return values
    members = np.unique(np.asarray(grid, float))
    midpoints = (members[:-1] + members[1:]) / 2
    return members[np.searchsorted(midpoints, values, side="right")]


def choose_model(
    models: Sequence[Model],
    sample: TrainingData,
    metric: HeldMetric,
    strengths: Strengths = None,
    over: Over | Literal[False] | None = None,
) -> Selection:
    """The best of the models, each at its best strength. ``over=False`` tunes nothing."""
    if sample.class_weights is not None:
        metric = loss_of(models[0]) if as_metric(metric) is None else metric
        models = [with_class_weights(model, sample.class_weights) for model in models]
        over = over and functools.partial(_of_plain_model, over)
    search = functools.partial(_search, metric=metric, strengths=strengths, over=over)
    best = models[0]
    if len(models) > 1:
        # Only the winner's warnings matter, so it is searched again.
        with quiet():
            risks = np.array([search(model, sample._replace(rule="min")).risk for model in models])
        best = models[np.argsort(orientation(metric) * risks)[0]]
    choice = search(best, sample)
    best = without_class_weights(best)
    if (status := Status(int(choice.fit.status))) != Status.OK:
        raise ValueError(f"{best} could not be fitted ({status.name}). The warning before this gives the cause.")
    if over is not False and np.isnan(choice.risk):
        raise ValueError(f"{best} could not be tuned, as it has no risk. The warning before this gives the cause.")
    return choice._replace(model=to_numpy(without_class_weights(choice.model)), fit=to_numpy(choice.fit))


def _of_plain_model(over: Over, model: Model) -> object:
    """Apply ``over`` to the model as the user gave it, without the wrapper for class weights."""
    return as_picker(over)(without_class_weights(model))


def _search(
    model: Model, sample: TrainingData, metric: HeldMetric, strengths: Strengths, over: Over | Literal[False] | None
) -> Selection:
    """Tune one model: among the ``strengths`` if there are any, and otherwise by a search over ``over``."""
    if strengths is not None:
        return _on_path(model, sample, metric, strengths)
    X, y, estimator = sample.X, sample.y, sample.estimator
    given: dict[str, Any] = {"metric": metric, **sample.by_row}
    if over is False and sample.splits is not None:
        return _as_choice(model, estimator(model, X, y, **given))
    if over is False:
        checked = alo if sample.tol is None else functools.partial(loo, tol=sample.tol)
        return _as_choice(model, checked(model, X, y, **given))
    tuned = tune(model, X, y, over=over, rule=sample.rule, estimator=estimator, tol=sample.tol, **given)
    choice, history = _as_choice(tuned.model, tuned.risk), tuned.history
    if np.isnan(choice.df) and (tried := history["risk"] == choice.risk).any():
        choice = choice._replace(df=float(history["df"][tried][0]))
    return choice._replace(strengths=history.get("strength"), risks=history["risk"])


def _on_path(
    model: Model, sample: TrainingData, metric: HeldMetric, strengths: int | np.integer | np.ndarray
) -> Selection:
    """Choose by the sample's rule among given strengths, largest first, or among so many."""
    given: dict[str, Any] = {"metric": metric, **sample.by_row}
    curve, best = path(model, sample.X, sample.y, strengths, sample.estimator, sample.tol, **given)
    table, choice = curve.table(), _as_choice(curve.best, best)

    def place_of(model: Model) -> np.intp:
        assert model.penalty is not None
        return np.argmax(table["strength"] == model.penalty.strength)

    place = place_of(curve.best)
    if sample.rule == "1se" and not np.isnan(choice.risk):
        if curve.one_se is not None:
            place = place_of(curve.one_se)
        else:  # A path has no standard error for a pooled metric.
            with quiet():
                se = required_error(sample.estimator(curve.best, sample.X, sample.y, **given), metric)
            place = np.argmax(orientation(metric) * (table["risk"] - choice.risk) <= se)
        choice = _search(with_strength(model, table["strength"][place]), sample, metric, None, False)
    return choice._replace(df=float(table["df"][place]), strengths=table["strength"], risks=table["risk"])


@entry_point
def path(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    strengths: int | np.integer | np.ndarray,
    estimator: Callable[..., Risk],
    tol: float | None,
    metric: HeldMetric,
    weights: ArrayLike,
    frequency: bool,
    groups: ArrayLike | None,
    offset: Numbers | None,
) -> tuple[Path, Risk]:
    """`alojax.path`, which also returns the `Risk` of the best strength, for its held-out predictions.

    It must have this name, by which `entry_point` estimates the cost of the call.
    """
    by_row = {"weights": weights, "frequency": frequency, "groups": groups, "offset": offset}
    wanted = strengths if isinstance(strengths, np.ndarray) else int(strengths)
    return path_and_best_risk(model, X, y, wanted, as_estimator(estimator, X, y, tol, metric=metric, **by_row), True)


def _as_choice(model: Model, risk: Risk) -> Selection:
    assert risk.fit is not None
    value, se, df = (np.nan if each is None else float(each) for each in (risk.value, risk.se, risk.df))
    return Selection(model, risk.fit, value, se, df, bool(risk.reliable), held_out=risk)


def choose_per_target(
    model: Model, sample: TrainingData, metric: MetricLike | None, strengths: Strengths, over: str | None = None
) -> Selection:
    """Tune each column of y by `tune_each`. Standard errors are NaN, since they would cost more than the search.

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
    model = with_strength(model, chosen) if over is None else with_leaves(model, places)
    return Selection(model, fit, risk, se, df, reliable, grid, risks)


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
    """Tune the targets that ``which`` marks. Messages name each by its column in the whole y."""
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
