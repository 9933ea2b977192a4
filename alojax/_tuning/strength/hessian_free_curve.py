"""The `RiskCurve` of a `HessianFree` problem."""

import functools
from typing import Any

import numpy as np
from tqdm import tqdm

from ..._cv.estimator import Estimator
from ..._inputs.splits import as_groups, by_row_or_group, require_rows
from ..._model.model import Model
from ..._risk.scoring import Scorer
from ..._solvers.smooth.hessian_free import HessianFree
from .curves import Spacing, Traits
from .review import Entry, EstimatorReview, Review
from .risk_curve import Point, Posed, RiskCurve
from .thin_fold_sweep import ThinFoldSweep, ThinFoldTrial


class HessianFreeCurve(RiskCurve):
    """Evaluates each strength as a `ThinFoldTrial`, whether single rows or groups are left out."""

    def __init__(self, arguments: tuple[Model, Any, Any], estimator: Estimator, bar: "tqdm[Any]", posed: Posed) -> None:
        super().__init__(arguments, estimator, bar, posed)
        (model, data, metric), problem = posed.inputs, self.problem
        assert isinstance(problem, HessianFree)
        groups = as_groups(estimator.groups, len(data.y))
        if self.by_alo:
            split = by_row_or_group(groups, len(data.y))
            require_rows(split, data.y, data.weights, estimator.frequency, problem.loss.categorical)
        scorer = Scorer(metric, problem.loss, data.y, data.weights, estimator.frequency, groups and groups.sets)
        self._folds = ThinFoldSweep(problem, scorer, self.by_alo, estimator.probing.seed)
        # A trial standardizes by all rows. Where that may leak the held-out rows, `EstimatorReview` checks it instead.
        self._checks = self.by_alo and not (model.standardize and (groups is not None or self._scales is not None))
        self._swept = self.by_alo

    @functools.cached_property
    def traits(self) -> Traits:
        return super().traits._replace(small=False, iterative=True)

    @functools.cached_property
    def spacing(self) -> Spacing:
        return Spacing(1 / 4 if self.traits.sparse else 1 / 2, 1 / 8, (self.tolerance or 0.01) / 4)

    def landmarks(self) -> np.ndarray:
        return self._folds.landmarks()[None]

    def hides_signal(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        trial = self._recall(strengths[0])[1].solved
        assert isinstance(trial, ThinFoldTrial)
        return np.array([trial.hides_signal()])

    def visit(self, strengths: np.ndarray) -> list[tuple[Point, Entry]]:
        strength = float(strengths[0])
        trial = ThinFoldTrial(self._folds, strength, functools.partial(self._fit_of, strength))
        (point,) = self._points([strength], trial.scores()[None])
        return [self._estimated(point, Entry(strength, trial, trial.fit, 0))]

    def review(self, entry: Entry, as_visited: bool = False) -> Review:
        assert isinstance(entry.solved, ThinFoldTrial)
        return entry.solved if self._checks else EstimatorReview(self._estimator, self._at(entry.strength), entry.risk)
