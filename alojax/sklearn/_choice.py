"""From candidate models to the best one's fit and risk, as NumPy arrays. Call these where float64 is on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .. import Fit, Model, Path, Risk, Status, alo, loo, penalties, tune
from .._backend.arrays import Boolean, Numeric, to_numpy
from .._cv.estimator import as_estimator
from .._data.status import quiet
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._inputs.entry import entry_point
from .._model.metric import HeldMetric, as_metric, orientation
from .._model.model import Over, loss_of, with_strength
from .._tuning.one_se import required_error
from .._tuning.path import path_and_best_risk
from .._tuning.space import as_picker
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
    """The penalty of one mix. The ends are ridge and the lasso, which have faster paths."""
    if ratio in (0, 1):
        return penalties.Lasso(strength) if ratio else penalties.Ridge(strength)
    return penalties.ElasticNet(strength, ratio)


def elastic_nets(name: str, ratios: Numbers) -> list[Penalty]:
    """A penalty for each mix that the setting ``name`` lists."""
    values = np.atleast_1d(np.asarray(ratios, float))
    if values.ndim != 1 or not values.size or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"{name} is {ratios!r}, and must be a number from 0 to 1, or a list of them.")
    return [elastic_net(1.0, ratio) for ratio in values]


def l1_ratio_of(model: Model) -> float:
    """The mix of an `elastic_net`."""
    assert model.penalty is not None
    mix = model.penalty.summands[0]
    return float(getattr(mix, "l1_ratio", isinstance(mix, penalties.Lasso)))


def as_strengths(name: str, values: Numbers | None, convert: Callable[[np.ndarray], np.ndarray]) -> Strengths:
    """None, a count, or scikit-learn's values in alojax's scaling."""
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


def choose(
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
    return as_picker(over)(without_class_weights(model))


def _search(
    model: Model, sample: TrainingData, metric: HeldMetric, strengths: Strengths, over: Over | Literal[False] | None
) -> Selection:
    X, y, estimator = sample.X, sample.y, sample.estimator
    given: dict[str, Any] = {"metric": metric, **sample.by_row}
    if strengths is not None:
        curve, best = path(model, X, y, strengths, estimator, sample.tol, **given)
        choice = _best_of(curve)._replace(held_out=best)
        if sample.rule == "min" or np.isnan(choice.risk):
            return choice
        table = curve.table()
        if curve.one_se is not None and curve.one_se.penalty is not None:
            place = np.argmax(table["strength"] == curve.one_se.penalty.strength)
        else:
            with quiet():
                se = required_error(estimator(curve.best, X, y, **given), metric)
            place = np.argmax(orientation(metric) * (table["risk"] - choice.risk) <= se)  # the strongest comes first
        simpler = _search(with_strength(model, table["strength"][place]), sample, metric, None, False)
        return simpler._replace(df=float(table["df"][place]), strengths=choice.strengths, risks=choice.risks)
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
    """`alojax.path`, and the risk of its best strength, whose held-out predictions a `Path` does not keep."""
    by_row = {"weights": weights, "frequency": frequency, "groups": groups, "offset": offset}
    wanted = strengths if isinstance(strengths, np.ndarray) else int(strengths)
    return path_and_best_risk(model, X, y, wanted, as_estimator(estimator, X, y, tol, metric=metric, **by_row), True)


def _as_choice(model: Model, risk: Risk) -> Selection:
    assert risk.fit is not None
    value, se, df = (np.nan if each is None else float(each) for each in (risk.value, risk.se, risk.df))
    return Selection(model, risk.fit, value, se, df, bool(risk.reliable), held_out=risk)


def _best_of(curve: Path) -> Selection:
    strengths, risks, curve = np.asarray(curve.strengths), np.asarray(curve.risks), to_numpy(curve)
    assert curve.best.penalty is not None
    best = np.argmax(strengths == curve.best.penalty.strength)
    fit = Fit(curve.coefs[best], curve.intercepts[best, ...], curve.status[best, ...])
    value, se, df = (np.nan if each is None else float(each[best]) for each in (risks, curve.se, curve.df))
    return Selection(curve.best, fit, value, se, df, bool(curve.reliable[best]), strengths, risks)
