"""The `RiskCurve` of a `HessianFree` problem, and the choice between the two."""

import functools
from typing import Any, cast

import numpy as np
from tqdm import tqdm

from .._backend.arrays import Array
from .._backend.precision import as_floats
from .._cv.estimator import Estimator
from .._data.stored import replaced
from .._inputs.splits import as_groups, by_row_or_group, require_rows
from .._model.model import Model
from .._risk.hessian_free_loo import has_leak
from .._risk.refit import Unscaled
from .._risk.scoring import Scorer
from .._solvers.fit import Fit
from .._solvers.hessian_free import HessianFree
from .._solvers.options import Options
from .curves import Spacing, Traits
from .review import Entry, Review
from .risk_curve import Point, Posed, RiskCurve, fit_at, prepare_checked, require_searchable
from .thin_fold_sweep import ThinFoldSweep, ThinFoldTrial


def curve_for(
    name: str, arguments: tuple[Model, Any, Any], estimator: Estimator, bar: "tqdm[Any]", posed: Posed | None = None
) -> RiskCurve:
    """For the public call of this name. The arguments may have been checked and ``posed`` already."""
    inputs = posed.inputs if posed else estimator.checked(*arguments)
    require_searchable(name, arguments[0])
    posed = posed or Posed(inputs, prepare_checked(inputs, Options(probing=estimator.probing)))
    kind = HessianFreeCurve if isinstance(posed.prepared.problem, HessianFree) else RiskCurve
    return kind(name, arguments, estimator, bar, posed)


class HessianFreeCurve(RiskCurve):
    """Each strength is a `ThinFoldTrial`, which also serves groups."""

    def __init__(
        self, name: str, arguments: tuple[Model, Any, Any], estimator: Estimator, bar: "tqdm[Any]", posed: Posed
    ) -> None:
        super().__init__(name, arguments, estimator, bar, posed)
        (model, data, metric), problem = posed.inputs, self.problem
        assert isinstance(problem, HessianFree)
        groups = as_groups(estimator.groups, len(data.y))
        if self.by_alo:
            split = by_row_or_group(groups, len(data.y))
            require_rows(split, data.y, data.weights, estimator.frequency, problem.loss.categorical)
        scorer = Scorer(metric, problem.loss, data.y, data.weights, estimator.frequency, groups and groups.sets)
        unscaled = Unscaled(model, data, np.zeros(0)) if model.standardize and has_leak(posed.inputs, scorer) else None
        self._folds = ThinFoldSweep(problem, scorer, unscaled, self.by_alo, estimator.probing.seed)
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
        scores = trial.scores() * (self.sign, 1, self.sign, self.sign, 1, 1)
        scores[:3] = np.where(np.isfinite(scores[:3]), scores[:3], np.inf)
        point = Point(strength, *scores.tolist())
        self._bar.update(1)
        return [self._estimated(point, Entry(strength, cast(Any, trial), trial.fit, 0))]

    def review(self, entry: Entry, as_visited: bool = False) -> Review:
        assert isinstance(entry.solved, ThinFoldTrial)
        return entry.solved if self.by_alo else super().review(entry)

    def _fit_of(self, strength: float, theta: Array, status: Array) -> Fit:
        fit, features = (
            fit_at(self._prepared, (theta, status, as_floats(strength))),
            self._prepared.coordinates.features,
        )
        return fit if features is None else replaced(fit, _kernel=features.kernel, _rows=np.array(features.rows))
