"""Classifiers that choose their hyperparameters by leave-one-out."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from .. import Model, losses, penalties
from .._backend.arrays import to_numpy
from .._backend.choice import backend_for, running_on
from .._data.arrays import require
from .._data.domain import BINARY, NONNEGATIVE
from .._data.frames import require_same_order
from .._data.status import InsufficientData
from .._data.types import ArrayLike, JaxFunction, MatrixLike, Numbers
from .._model.links import Link, Logit, Shared, converted, joined
from .._model.loss import Loss
from .._model.model import Over, loss_of
from .._model.shared import CumulativeLogit
from ..penalties._base import Penalty
from ._base import LinearALO
from ._choice import Selection, elastic_nets, l1_ratio_of, on_grid, strengths_of_grid
from ._sample import TrainingData
from ._scoring import PredictedClasses


def _is_logistic(classifier: "Classifier") -> bool:
    loss = getattr(classifier, "loss", classifier._own_loss)
    return loss is None or isinstance(loss, losses.Logistic | losses.Multinomial | losses.Ordinal)


class Classifier(ClassifierMixin, LinearALO):
    """The base class of the classifiers: it numbers the labels, and turns linear predictions into classes."""

    class_weight: Mapping[Any, float] | str | None
    _own_loss: ClassVar[Loss | None] = None
    """The loss of a subclass that has no ``loss`` parameter. None means logistic."""
    _codes: np.ndarray | slice = slice(None)
    """The number that the loss sees for each of ``classes_``. The default slice gives each its position."""
    _multilabel = False

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """The linear predictions: one per row for two classes, positive for the second, and otherwise one per class.

        Under ``Ordinal`` they are the log-odds or the log-probabilities.
        """
        return self._predicted(X).decision_function()

    def predict(self, X: MatrixLike) -> np.ndarray:
        """The most likely labels."""
        return self._predicted(X).predict()

    @available_if(_is_logistic)
    def predict_log_proba(self, X: MatrixLike) -> np.ndarray:
        """The logarithms of `predict_proba`."""
        return self._predicted(X).predict_log_proba()

    @available_if(_is_logistic)
    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Each class's probability, in the order of ``classes_``. Only the logistic losses and ``Ordinal`` give one."""
        return self._predicted(X).predict_proba()

    def score(self, X: MatrixLike, y: Any, sample_weight: Numbers | None = None) -> float:
        """By ``scoring``, signed so that greater is better. Without one, the accuracy."""
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        if self.scoring in (None, "accuracy"):
            return super().score(X, y, sample_weight)
        check_is_fitted(self, "model_")
        return self._score(X, self._encoded(y), sample_weight)

    def _choose(self, *arguments: Any, **options: Any) -> Selection:
        try:
            return super()._choose(*arguments, **options)
        except InsufficientData as error:  # Its message has a class's number, which is replaced by the label.
            labels = self.classes_[np.argsort(np.arange(len(self.classes_))[self._codes])].tolist()
            named = re.sub(r"(?<=row of class )\d+", lambda number: repr(labels[int(number[0])]), str(error))
            raise InsufficientData(named) from None

    def _record(self, choice: Selection) -> Selection:
        self.__dict__.pop("held_out_proba_", None)
        if _is_logistic(self) and (risk := choice.held_out) is not None:
            link = loss_of(choice.model).link
            with running_on(backend_for(needs_host=True)):
                z = np.asarray(joined(link, *to_numpy((risk.predictions, risk.shared))))
            predicted = PredictedClasses(self.classes_, self._decisions(link, z), logistic=True, multilabel=False)
            self.held_out_proba_ = predicted.predict_proba()
        return super()._record(choice)

    def _encoded(self, y: Any) -> np.ndarray:
        """The labels, converted to the numbers that the loss sees."""
        if not (known := np.isin(y := column_or_1d(y), self.classes_)).all():
            raise ValueError(f"y has the class {y[~known].tolist()[0]!r}, but the fit has only {self.classes_}.")
        return np.arange(len(self.classes_))[self._codes][np.searchsorted(self.classes_, y)]

    def _linear_predictions(self, X: MatrixLike) -> np.ndarray:
        """A vector if the loss has one output, although ``coef_`` then has the shape (1, columns)."""
        z = super()._linear_predictions(X)
        return z.ravel() if z.shape[1:] == (1,) else z

    def _predicted(self, X: MatrixLike) -> PredictedClasses:
        z = self._joined(self._linear_predictions(X))
        return PredictedClasses(
            self.classes_, self._decisions(loss_of(self.model_).link, z), _is_logistic(self), self._multilabel
        )

    def _decisions(self, link: Link, z: np.ndarray) -> np.ndarray:
        """`decision_function`, from linear predictions with any shared parameters as further columns."""
        if isinstance(link, CumulativeLogit):
            with running_on(backend_for(needs_host=True)):
                z = np.asarray(converted(z, link, Logit()))[:, self._codes]
        elif isinstance(link, Shared):
            z = z[:, 0]
        return z[:, 1] - z[:, 0] if z.shape[1:] == (2,) and not self._multilabel else z

    def _stand_in(self, link: Link, y: np.ndarray, z: np.ndarray) -> tuple[BaseEstimator, np.ndarray]:
        classes = self.classes_
        if isinstance(self.scoring, str) and len(classes) == 2 and 1 not in classes.tolist():
            classes = np.arange(2)  # a name such as "f1" takes 1 as the positive class, which is then the second
        predicted = PredictedClasses(classes, self._decisions(link, z), _is_logistic(self), self._multilabel)
        if self._multilabel:
            return predicted, y
        positions = np.argsort(np.arange(len(classes))[self._codes])
        return predicted, classes[positions[y.astype(int)]]

    def _sample(self, *data: Any, **options: Any) -> TrainingData:
        if self.scoring in ("neg_mean_squared_error", "neg_mean_absolute_error", "r2"):
            raise ValueError(
                f"scoring={self.scoring!r} is for regression, and would take the classes for amounts. "
                "Use a name such as 'neg_brier_score', 'neg_log_loss', 'accuracy' or 'roc_auc'."
            )
        sample = super()._sample(*data, **options)
        check_classification_targets(sample.y)
        return sample

    def _coded(self, sample: TrainingData, class_weight: Mapping[Any, float] | str | None) -> TrainingData:
        """Set ``classes_``, and return the data with the classes numbered. A class with no weight is left out."""
        y, weights = sample.y, sample.weights
        factors = np.ones(len(present := np.unique(y[weights > 0])))
        if class_weight is not None:
            counted = {"y": y[weights > 0], "sample_weight": weights[weights > 0]}
            factors = compute_class_weight(class_weight, classes=present, **counted)
            require("class_weight", factors, NONNEGATIVE)
        self.classes_, factors = present[factors > 0], factors[factors > 0]
        self._codes = slice(None)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class with any weight, {self.classes_}. A classifier needs two or more.")
        weights = weights * np.isin(y, self.classes_)
        codes = np.where(weights > 0, np.searchsorted(self.classes_, y), 0)
        return sample._replace(y=codes, weights=weights, class_weights=None if (factors == 1).all() else factors)

    def _logistic_loss(self) -> Loss:
        return losses.Logistic() if len(self.classes_) == 2 else losses.Multinomial(len(self.classes_))

    def _as_rows_of_classes(self) -> None:
        """Give ``coef_`` and ``intercept_`` scikit-learn's shapes, which have a leading axis of classes."""
        self.intercept_ = np.atleast_1d(self.intercept_)
        if isinstance(self.model_.loss, losses.Multinomial):
            # A shift of all intercepts changes no probability, and the ℓ1 solvers do not centre them.
            self.intercept_ -= self.intercept_.mean()
        if hasattr(self, "coef_"):
            self.coef_: np.ndarray = np.atleast_2d(self.coef_)


@dataclass(repr=False, eq=False, kw_only=True)
class LogisticRegressionALO(Classifier):
    """Logistic regression, multinomial for more than two classes, tuned by leave-one-out.

    It stands in for ``LogisticRegressionCV``.

    Parameters
    ----------
    alphas, Cs
        The strengths to try or their inverses, or how many to spread over the useful range. By default, a search with
        no grid. scikit-learn has ``alphas`` from version 1.10.
    l1_ratios
        From 0, which is ridge, to 1, which is the lasso; or a list to choose from.
    class_weight
        ``"balanced"``, or a weight for each label. It weighs the fit, and not the risk.
    scoring
        What to tune and `score` by: any of scikit-learn's names, such as ``"accuracy"`` or ``"f1"``, a scorer from
        ``make_scorer``, or a metric as for `alojax.alo`.
    cv, frequency, tol, rule
        As for `RidgeALO`. A number of folds is stratified.

    Attributes
    ----------
    alpha_, C_, l1_ratio_
        The choices, each one number.
    classes_, coef_, intercept_
        As in scikit-learn.
    risk_, risk_se_
        The leave-one-out risk, by default the log loss, and its standard error. For ``"accuracy"``, the error rate.
    held_out_proba_
        (rows, classes). Each training row's probabilities by the fit that left it out, in the order of ``classes_``.
        With a ``cv`` that tests rows more than once, they are those of its first repeat.
    alphas_, Cs_, risks_
        The values tried, strongest first, and their risks.
    df_, reliable_, model_
        As for `RidgeALO`.
    """

    alphas: Numbers | None = None
    Cs: Numbers | None = None
    l1_ratios: Numbers = 0.0
    class_weight: Mapping[Any, float] | str | None = None

    @property
    def penalty(self) -> Penalty | None:
        """The penalty of ``model_``. ``SelectFromModel`` reads this attribute to detect an ℓ1 penalty."""
        return self.model_.penalty

    def fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Choose ``C_``, and fit on all rows. The arguments are those of `RidgeALO.fit`."""
        if self.alphas is not None and self.Cs is not None:
            raise ValueError("alphas and Cs are both given, and each is the inverse of the other. Give one.")
        sample = self._coded(self._sample(X, y, sample_weight, groups), self.class_weight)
        strengths = strengths_of_grid("Cs", self.Cs, np.reciprocal)
        strengths = strengths_of_grid("alphas", self.alphas, np.positive) if strengths is None else strengths
        with jax.enable_x64(True):
            mixes = elastic_nets("l1_ratios", self.l1_ratios)
            models = [Model(self._logistic_loss(), mix, intercept=self.fit_intercept) for mix in mixes]
            choice = self._choose(models, sample, strengths)
        assert choice.strengths is not None and choice.model.penalty is not None
        self.alpha_, self.alphas_ = float(choice.model.penalty.strength), choice.strengths
        with np.errstate(divide="ignore"):
            self.C_ = float(on_grid(np.reciprocal(self.alpha_), self.Cs))
            self.Cs_ = on_grid(np.reciprocal(self.alphas_), self.Cs)
        self.l1_ratio_ = l1_ratio_of(choice.model)
        self._as_rows_of_classes()
        return self


@dataclass(repr=False, eq=False)
class ALOClassifier(Classifier):
    """Classification under any loss and penalty, tuned by leave-one-out.

    It has the attributes of `LogisticRegressionALO`, but for the choices and the values tried: the
    hyperparameters are in ``model_``. It has ``held_out_proba_`` if it has `predict_proba`. Its other parameters are
    those of that class and of `ALORegressor`.

    Parameters
    ----------
    loss
        It sees y as 0, 1, … in the order of ``classes_``. By default logistic, and multinomial for more than two
        classes. A loss of one output takes two classes, and must favour z > 0 for the second; for more, wrap
        this in ``OneVsRestClassifier``. ``Ordinal`` orders the classes by number, or as an ordered categorical y does.

    Attributes
    ----------
    shared_
        The parameters that the rows share, such as the thresholds of ``Ordinal``, or None if the loss has none.
    """

    loss: JaxFunction | None = None
    penalty: Penalty | JaxFunction | None = None
    _: KW_ONLY
    kernel: JaxFunction | None = None
    over: Over | Literal[False] | None = None
    class_weight: Mapping[Any, float] | str | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.loss is None or _classes_of(self.loss) is not None
        return tags

    def fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Tune, and fit on all rows. The arguments are those of `RidgeALO.fit`."""
        sample = self._coded(self._sample(X, y, sample_weight, groups), self.class_weight)
        with jax.enable_x64(True):
            loss = self._logistic_loss() if self.loss is None else self.loss
            _require_loss_for(loss, len(self.classes_))
            if isinstance(loss, losses.Ordinal):
                self._codes = _ranks(self.classes_, y)
                factors = None if sample.class_weights is None else sample.class_weights[np.argsort(self._codes)]
                sample = sample._replace(y=self._codes[sample.y], class_weights=factors)
            penalty = penalties.Ridge() if self.penalty is None else self.penalty or None
            model = Model(loss, penalty, intercept=self.fit_intercept, kernel=self.kernel)
            self._fit = self._choose([model], sample, over=self.over).fit
        self.shared_ = None if self._fit.shared is None else np.array(self._fit.shared)
        self._as_rows_of_classes()
        return self


def _ranks(classes: np.ndarray, y: Any) -> np.ndarray:
    """Each class's place in the order that a categorical ``y`` declares, or else in that of the numbers."""
    dtype: Any = getattr(y, "dtype", None)
    if getattr(dtype, "ordered", False) or type(dtype).__name__ == "Enum":  # pandas, polars
        declared = list(dtype.categories)
        return np.argsort(np.argsort([declared.index(label) for label in classes]))
    if len(classes) > 2 and isinstance(classes[0], str):
        raise ValueError(
            f"Ordinal needs the order of the classes {classes.tolist()}, which text does not give. Number them, or "
            "make y a pandas.Categorical with ordered=True."
        )
    return np.arange(len(classes))


def _classes_of(loss: Any) -> int | None:
    """How many classes a loss declares, or None if it has one output, for two."""
    return loss.classes if isinstance(loss, losses.Ordinal) else getattr(loss, "outputs", None)


def _require_loss_for(loss: Any, classes: int) -> None:
    """Raise unless this is a loss for classification into so many classes."""
    declared, built_in = _classes_of(loss), isinstance(loss, Loss) and not isinstance(loss, losses.Custom)
    if built_in and declared is None and loss.labels is not BINARY:
        raise ValueError(
            f"{type(loss).__name__} is a loss for regression, whose sign says nothing of the class. Use Logistic(), "
            "Hinge() or SquaredHinge(), or a function (y, z) that favours z > 0 where y is 1."
        )
    if declared is None and classes > 2:
        raise ValueError(
            f"Only binary classification is supported. The loss has one output, and y has {classes} classes. Leave the "
            "loss out, use one with an output per class, or wrap this in OneVsRestClassifier."
        )
    if declared not in (None, classes):
        kind = "classes" if isinstance(loss, losses.Ordinal) else "outputs"
        raise ValueError(f"The loss has {declared} {kind}, but y has {classes} classes. Give it {classes} {kind}.")
