"""The risk of a model that `is_by_target`, as a function of the one strength that multiplies all its factors."""

from typing import Any

import numpy as np

from ..._cv.estimator import Estimator
from ..._data.status import Status
from ..._inputs.checks import checked
from ..._linalg.matrix_free import Probing
from ..._model.metric import default_of, orientation
from ..._model.model import Model, loss_of, with_strength
from ..._model.targets import of_target
from ..._risk.alo import alo
from ..._risk.covariance import Detail
from ..._risk.results.result import warn_if_unreliable
from ..._risk.results.risk import Risk, rescored
from ..._risk.scoring import Scorer
from ..._solvers.problem import pose
from .curves import SCORES, Checked, Spacing, Traits
from .landmarks import has_top_strength, measure
from .review import EstimatorReview, Review
from .risk_curve import require_searchable
from .sweeps import NewtonSweep

_MEASURED = 8
"""The landmarks are measured on at most so many targets."""


class TargetsCurve:
    """The `Curves` of one such model. It calls the estimator at each strength, which solves the targets in turn."""

    count = 1
    kept: Review

    def __init__(self, arguments: tuple[Model, Any, Any], estimator: Estimator) -> None:
        require_searchable("tune", arguments[0])
        model, data, metric = checked(*arguments, estimator.weights, estimator.offset, estimator.metric, in_turn=True)
        self._arguments, self._estimator, self._data = arguments, estimator, data
        self._scorer = Scorer(metric, loss_of(model), data.y, data.weights, estimator.frequency, None)
        targets = np.unique(np.linspace(0, data.y.shape[1] - 1, _MEASURED).astype(int))
        self._problems = [pose(of_target(model, target), data.of_target(target))[0] for target in targets]
        self.problem = self._problems[0]
        self.traits = Traits.of(self.problem, has_top_strength(self.problem))
        self.traits = self.traits._replace(outputs=data.y.shape[1], small=False, exact_start=False)
        self.spacing = Spacing(1 / 3, 1 / 16, 5e-4) if self.traits.sparse else Spacing(1.0, 1 / 50, 5e-4)
        self.sign, self.tolerance, self.partial = orientation(estimator.metric), estimator.tolerance, set[float]()

    def landmarks(self) -> np.ndarray:
        marks = np.array(
            [measure(each, NewtonSweep(each, self._scorer.fraction, Probing())) for each in self._problems]
        )
        start = marks[:, 0].max() if self.traits.sparse else np.median(marks[:, 0])
        return np.array([[start, marks[:, 1].max(), marks[:, 2].min(), marks[:, 3].mean() * self.traits.outputs]])

    def scores(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return self._scores_of(self._review(strengths[0, 0]).risk(Detail.NONE), strengths[0, 0])[None, None]

    def hides_signal(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return np.ones(1, bool)

    def check(self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray) -> Checked:
        self._reviewed = self._review(strengths[0])
        plain = self._scores_of(self._reviewed.risk(Detail.NONE), strengths[0])
        if tolerance is not None:
            self._reviewed.check(tolerance)
        cost, loss = self._costs(risk := self._reviewed.risk(Detail.NONE))
        return Checked(plain[None], *np.array([[cost], [loss], [np.count_nonzero(risk.refitted)], [abs(cost)]]))

    def keep(self, index: np.ndarray) -> None:
        self.kept = self._reviewed

    def error_of_deviance(self, risk: Risk) -> None:
        return None

    def warn_if_unreliable(self, risk: Risk, strength: float) -> None:
        warn_if_unreliable(risk)

    def _review(self, strength: float) -> EstimatorReview:
        model, X, y = self._arguments
        return EstimatorReview(self._estimator, (with_strength(model, strength), X, y))

    def _costs(self, risk: Risk) -> tuple[float, float]:
        return self.sign * float(risk.value), float(rescored(risk, default_of(loss_of(self._arguments[0]))))

    def _scores_of(self, risk: Risk, strength: float) -> np.ndarray:
        """The `SCORES` of a risk. That of folds has no degrees of freedom, so `alo` is called for them."""
        (model, X, y), offset = self._arguments, self._data.offset
        if risk.fit is None or risk.fit.status != Status.OK:
            return np.full(len(SCORES), np.nan)
        by_rows = self._estimator.replace(function=alo, options={}, groups=None)
        df = by_rows.quietly(with_strength(model, strength), X, y, Detail.NONE).df if risk.df is None else risk.df
        (cost, loss), fitted = self._costs(risk), risk.fit._predictions(X, offset)
        training = self.sign * self._scorer.risk(fitted), self._scorer.by_default().risk(fitted)
        return np.array([cost, loss, cost, *training, df, 0], float)
