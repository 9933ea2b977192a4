"""The risk of a scikit-learn estimator, and the checks and scoring that it shares with `procedure.py`.

A *black box* is anything but a `Model`: such an estimator, or a JAX function ``(X, y, weights) -> predict``.
"""

import inspect
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy  # its special functions, which are slow to import, load on first use

from .._backend.arrays import Array, xp
from .._backend.choice import as_called, is_traced
from .._backend.compilation import compiled
from .._backend.progress import progress
from .._data.arrays import as_array, as_labels, as_rows, require
from .._data.domain import classes
from .._data.rows import on_rows, row_sums
from .._data.status import Status, flag
from .._data.types import ArrayLike, BlackBox, MatrixLike, Numbers
from .._inputs.checks import Data, checked_data, checked_metric
from .._inputs.sets import training_weights
from .._model.function import name_of
from .._model.links import GREATEST_LOG_ODDS, Identity, Labels, Link, Logit, Margin, Ranking, Supplied
from .._model.loss import Loss
from .._model.metric import BoundMetric, HeldMetric, as_metric, bound, reads_labels, reads_mean, scale_read_by, unbound
from .._risk.results.result import HeldOut, as_risk, completed
from .._risk.results.risk import Risk
from .._risk.scoring import Scorer
from .plan import Plan


def is_estimator(box: object) -> bool:
    """Whether it follows scikit-learn's interface."""
    return hasattr(box, "fit") and hasattr(box, "predict")


def holds_classes(box: object) -> bool:
    """Whether a black box is a classifier: by its scikit-learn tag or, without one, by its methods."""
    if not is_estimator(box):
        return False
    from sklearn.base import ClassifierMixin

    if (tags := _tags(box)) is not None and tags.estimator_type is not None:
        return bool(tags.estimator_type == "classifier")
    offers = ("predict_proba", "decision_function", "classes_")
    return isinstance(box, ClassifierMixin) or any(hasattr(box, name) for name in offers)


def _tags(estimator: Any) -> Any:
    """scikit-learn's tags, or None for an estimator that does not inherit from ``BaseEstimator``."""
    from sklearn.utils import get_tags

    try:
        return get_tags(estimator)
    except AttributeError:
        return None


def checked_for_box(
    box: BlackBox, X: MatrixLike, y: ArrayLike, weights: ArrayLike | None, offset: Numbers | None, metric: HeldMetric
) -> Data:
    """Check and convert the data. An estimator validates X itself, so it gets an X with no columns here."""
    if isinstance(box, type | Loss) or not (callable(box) or is_estimator(box)):
        raise ValueError(
            f"model is {box!r}, and must be a Model, a JAX function (X, y, weights) -> predict, or an instance of a "
            "scikit-learn estimator."
        )
    if as_metric(metric) is None:
        raise ValueError("A black box has no loss to score it by. Give a metric, such as metrics.squared_error.")
    if isinstance(metric, Loss) and isinstance(metric.link, Supplied):
        raise ValueError(
            "A black box predicts the mean, and a Custom loss cannot be told the z that has that mean. Give a metric "
            "(y, mean) of your own."
        )
    if offset is not None:
        raise ValueError("A black box takes no offset. Make it a column of X, or use a Model.")
    if is_estimator(box) and is_traced((X, y, weights)):
        raise ValueError("A scikit-learn estimator runs on the host, and cannot be used under jit, vmap or grad.")
    columns = np.zeros((np.shape(X)[0], 0), np.float32) if is_estimator(box) else X
    return checked_data(columns, as_labels(y, classes=holds_classes(box) or not is_estimator(box)), weights, None)


def box_scorer(data: Data, plan: Plan) -> Scorer:
    """The scorer of a black box's predictions. The plan's metric must be a `BoundMetric`."""
    return Scorer(plan.metric, None, data.y, data.weights, plan.frequency, plan.groups, plan.sets)


def box_risk(data: Data, predictions: Array, plan: Plan) -> Risk:
    """Score a black box's held-out predictions."""
    return completed(_scored(data, predictions, plan), plan.metric, plan.sets)


class Clones:
    """Fits clones of a scikit-learn estimator to subsets of the rows. X is passed on as it was given.

    Attributes
    ----------
    metric
        The metric, bound to the scale of the `estimator_predictions`: labels, margins, log-odds or means.
    checked_metric
        The same metric, checked against y and traced, which is the one to score by.
    outputs
        The number of classes, if the predictions have a column for each.
    """

    def __init__(self, estimator: Any, X: MatrixLike, y: ArrayLike, weighted: bool, metric: HeldMetric) -> None:
        from sklearn.utils import indexable

        self._estimator, self._keyword = estimator, _weights_keyword(estimator) if weighted else None
        self._y = np.ravel(as_array("y", y, classes=True))
        if self._y.dtype.kind == "f" and (missing := np.isnan(self._y)).any():  # at rows of weight 0
            self._y = np.where(missing, self._y[missing.argmin()], self._y)
        (self._X,) = indexable(np.asarray(X) if isinstance(X, jax.Array) else X)
        self._pairwise = (tags := _tags(estimator)) is not None and tags.input_tags.pairwise
        if self._pairwise and np.shape(X) != (len(self._y),) * 2:
            raise ValueError(f"X has shape {np.shape(X)}, but a precomputed kernel has a row and a column per row.")
        has_mean = hasattr(estimator, "predict_proba") and bool(np.isin(self._y, (0, 1)).all())
        self.metric, self.outputs = bound(metric, _link_for(estimator, metric, has_mean)), None
        if isinstance(self.metric.link, Logit | Margin):
            count = max(len(np.unique(self._y)), 2)
            require("y", self._y, classes(count), f" for the metric {name_of(unbound(metric))}")
            self.outputs = count if count > 2 else getattr(unbound(metric), "outputs", None)
        self.checked_metric = checked_metric(self.metric, self._y, self.outputs)

    def rows(self, index: np.ndarray) -> MatrixLike:
        from sklearn.utils import _safe_indexing  # despite its name, a documented function

        return _safe_indexing(self._X, index)

    def fit(self, index: np.ndarray, weights: np.ndarray) -> Any:
        """A new clone, fitted on those of the rows ``index`` whose weight is not 0."""
        from sklearn.base import clone
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer

        index = index[weights[index] > 0]
        options = {} if self._keyword is None else {self._keyword: weights[index]}
        fresh = clone(self._estimator)
        # A random_state left at None is seeded from the row numbers, so that the result depends only on the key.
        unseeded = [
            name for name, value in fresh.get_params().items() if name.endswith("random_state") and value is None
        ]
        fresh.set_params(**dict.fromkeys(unseeded, zlib.crc32(index.astype(np.int64).tobytes())))
        with as_called():
            if not self._pairwise:
                return fresh.fit(self.rows(index), self._y[index], **options)
            # A precomputed kernel has a column per row, of which the fit takes those of its own rows.
            own = FunctionTransformer(_columns, kw_args={"index": index})
            return make_pipeline(own, fresh.fit(own.transform(self.rows(index)), self._y[index], **options))


def estimator_risk(clones: Clones, data: Data, plan: Plan) -> Risk:
    """The risk of a scikit-learn estimator, by fitting a clone without each set."""
    sets, scorer = plan.sets, box_scorer(data, plan._replace(metric=clones.checked_metric))
    labels, links = np.asarray(sets.labels), []
    predictions = np.full((len(labels),) if clones.outputs is None else (len(labels), clones.outputs), np.nan)
    with progress("refit", sets.count, "fits") as bar:
        for index in range(sets.count):
            weights = np.asarray(training_weights(sets, scorer.weights, scorer.fraction, np.array(index, np.int32)))
            fitted, test = clones.fit(np.arange(len(labels)), weights), np.flatnonzero(labels == index)
            predictions[test], link = _response(fitted, clones.metric, clones.rows(test), clones.outputs)
            links.append(link)
            bar.update()
    # Margins can be read as log-odds only if those of every fit are.
    link = next((link for link in links if not isinstance(link, Logit)), links[0])
    metric = BoundMetric(clones.checked_metric.metric, link)
    return box_risk(data, predictions.astype(data.y.dtype), plan._replace(metric=metric))


def estimator_predictions(fitted: Any, metric: HeldMetric, X: MatrixLike, outputs: int | None = None) -> np.ndarray:
    """What a fitted member of a bag predicts, on the scale that the metric needs."""
    found, link = _response(fitted, metric, X, outputs)
    if isinstance(link, Logit) and not isinstance(scale_read_by(metric), Margin | Ranking):
        # Unclipped, one member's infinite log-odds would outweigh all others in the bag's mean.
        return np.clip(found, -GREATEST_LOG_ODDS, GREATEST_LOG_ODDS)
    return found


def _link_for(estimator: Any, metric: HeldMetric, has_mean: bool) -> Link:
    """The scale on which the metric needs an estimator's predictions: means, labels, margins or log-odds.

    A classifier ``has_mean`` if y is 0 or 1 and it has ``predict_proba``. A regression metric then scores that
    probability.
    """
    if not holds_classes(estimator):
        return Identity()
    if reads_labels(metric) and not (has_mean and reads_mean(metric)):
        return Labels(of_classifier=True)
    return (Margin if isinstance(scale_read_by(metric), Margin | Ranking) else Logit)(of_classifier=True)


def _response(fitted: Any, metric: HeldMetric, X: MatrixLike, outputs: int | None) -> tuple[np.ndarray, Link]:
    """A fitted estimator's predictions for a metric, and their scale.

    If ``decision_function`` is the log-odds, it is preferred to ``predict_proba``, whose values tie when rounded to 0
    or 1.
    """
    has_mean = isinstance(metric, BoundMetric) and isinstance(metric.link, Logit)
    wanted = _link_for(fitted, metric, has_mean)
    if isinstance(wanted, Identity):
        return _per_row("prediction", fitted.predict, X), wanted
    if outputs is None and len(getattr(fitted, "classes_", (0, 1))) == 2 and hasattr(fitted, "decision_function"):
        margins = _per_row("decision_function", fitted.decision_function, X)
    else:
        margins = None
    chances = _probabilities(fitted, X, outputs or 2) if hasattr(fitted, "predict_proba") else None

    log_odds = Logit(of_classifier=True)
    if (
        margins is not None
        and chances is not None
        and np.allclose(scipy.special.expit(margins), chances[:, 1], 1e-6, 1e-12)
    ):
        return margins, log_odds
    if margins is not None and isinstance(wanted, Margin):
        return margins, wanted
    if chances is not None and not isinstance(scale_read_by(metric), Margin):
        logs = np.log(np.maximum([chances, 1 - chances], np.finfo(np.float64).tiny))
        return logs[0] if outputs else logs[0, :, 1] - logs[1, :, 1], log_odds
    lacking = "decision_function" if isinstance(wanted, Margin) else "predict_proba"
    raise ValueError(
        f"{name_of(unbound(metric))} needs {'margins' if isinstance(wanted, Margin) else 'probabilities'}, but "
        f"{type(fitted).__name__} has no {lacking}. Use another metric, such as error_rate."
    )


def _per_row(name: str, method: Callable[[MatrixLike], ArrayLike], X: MatrixLike) -> np.ndarray:
    with as_called():
        found = method(X)
    return as_rows(f"The estimator's {name}", found, np.shape(X)[0], "the test set")


def _probabilities(fitted: Any, X: MatrixLike, count: int) -> np.ndarray:
    """``predict_proba`` with a column for each of ``count`` classes, which is 0 for a class that the fit never saw."""
    found = np.zeros((np.shape(X)[0], count))
    with as_called():
        found[:, np.asarray(getattr(fitted, "classes_", range(count)), int)] = fitted.predict_proba(X)
    return found


def _weights_keyword(estimator: Any) -> str:
    """The name under which ``fit`` takes weights. Without metadata routing, a pipeline's go to its last step."""
    from sklearn import get_config
    from sklearn.pipeline import Pipeline

    parameters = inspect.signature(estimator.fit).parameters
    forwards = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "sample_weight" in parameters or (forwards and get_config()["enable_metadata_routing"]):
        return "sample_weight"
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return f"{name}__{_weights_keyword(last)}"
    if not forwards:
        raise ValueError(f"{type(estimator).__name__}.fit takes no sample_weight, so it cannot be given weights.")
    inner = getattr(estimator, "estimator", getattr(estimator, "regressor", None))
    return "sample_weight" if inner is None else _weights_keyword(inner)


def _columns(kernel: Any, index: np.ndarray) -> Any:
    return (kernel.tocsr() if hasattr(kernel, "tocsr") else np.asarray(kernel))[:, index]


@compiled
def _scored(data: Data, predictions: Array, plan: Plan) -> Risk:
    scorer, tested = box_scorer(data, plan), plan.sets.labels < plan.sets.count
    predictions = on_rows(tested, predictions, xp.nan)
    status = flag((xp.isnan(row_sums(predictions)) & (scorer.tested > 0)).any(), Status.NOT_FINITE)
    # For `pooling_bias`, the curvature of the log loss is p(1 − p), which is near var(y) for a weak model.
    rate = xp.var(data.y) if isinstance(scorer.link, Logit) else 1.0
    held = HeldOut(predictions, refitted=tested, status=status, sets=plan.sets, curvature=rate)
    return as_risk(scorer, None, held, plan.detail)
