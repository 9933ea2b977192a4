"""The `RiskCurve` under a penalty that is not convex.

ALO misses each row's effect on the choice of columns, and keeps falling as more of them enter. So folds rank the
strengths, and leave-one-out checks the choice. Each refit follows a whole path from the null model, so a check has a
budget.
"""

import functools
import math
from typing import Any

import numpy as np
from tqdm import tqdm

from ..._cv.estimator import Estimator
from ..._data.status import Status
from ..._model.model import Model
from ..._risk.refits.remainder import FIRST_SAMPLE
from ..._solvers.nonconvex.continuation import may_condense
from .curves import Spacing, Traits
from .review import Entry, Loses, Review, folds_like, relative_error, tolerated_estimate
from .risk_curve import Point, Posed, RiskCurve

_BUDGET = 2e9
"""The most that one check may cost: the operations of one Newton step, summed over its refits."""
_FEW_ROWS, _USUAL_TOLERANCE = 200, 0.01
"""There is no budget on up to so many rows, or under a lower tolerance than this."""
_FAILED_DECADES = 0.1
"""A walk ends after failures over so many decades. A fit that diverges does so under every weaker penalty too."""


class NonconvexCurve(RiskCurve):
    """Ranks the strengths by folds, if the estimator is ALO with a tolerance.

    The exception is repeated rows, all of whose copies a fold would leave out. Every strength is then checked by
    refits.
    """

    def __init__(self, arguments: tuple[Model, Any, Any], estimator: Estimator, bar: "tqdm[Any]", posed: Posed) -> None:
        super().__init__(arguments, estimator, bar, posed)
        repeats = estimator.frequency and estimator.groups is None and self.problem.weights.max() > 1
        if self.tolerance is not None and not repeats:
            folds = folds_like(estimator, len(self.problem.y))
            self._by_folds = folds.replace(options=folds.options | {"rescale": True})

    @functools.cached_property
    def traits(self) -> Traits:
        traits = super().traits
        return traits._replace(small=False, nonconvex=True, patience=min(traits.patience, _FAILED_DECADES))

    @property
    def refits_in_batches(self) -> bool:
        return True

    def _spacing(self, batched: bool) -> Spacing:
        """Short strides, since the risk can have a narrow valley and the paths are reused between strengths."""
        return super()._spacing(batched)._replace(stride=1 / 10, resolution=1 / 20)

    def _estimated(self, point: Point, entry: Entry) -> tuple[Point, Entry]:
        if self.tolerance is None or math.isnan(point.df):
            return super()._estimated(point, entry)
        if self._by_folds is not None:
            return self._on_folds(self._by_folds, point, entry)
        (review := self.review(entry)).check(self.tolerance)
        return self.rescored(point, review.for_comparison()), entry

    def _least_gain(self, point: Point) -> float:
        """The point's loss minus the best. Under heavy tails, some smaller gain is significant at every strength."""
        lost = point.loss - self._lowest[0][0].loss
        return lost if lost < math.inf else 0.0

    def _most_refits(self, entry: Entry) -> float:
        problem, design = self.problem, self.problem.design
        if entry.folds is None or design.rows <= _FEW_ROWS or (self.tolerance or 0) < _USUAL_TOLERANCE:
            return math.inf
        active = int(np.count_nonzero(entry.pick(entry.swept.batch.theta)))
        rows = 4 * design.size if (is_condensed := may_condense(problem)) else design.rows
        entries = rows * design.size if is_condensed else design.entries
        return _BUDGET / ((problem.outputs or 1) * (rows * active**2 + 10 * entries) + 10 * active**3)

    def _checked(self, review: Review, entry: Entry, tolerance: float, loses: Loses | None) -> Review:
        """Check by leave-one-out, but report the folds if the budget allows too few refits to near the tolerance."""
        if (most := self._most_refits(entry)) < FIRST_SAMPLE:
            return self.review(entry, as_visited=True)
        review.check(tolerance)
        risk = review.for_comparison()
        is_far = risk.status == Status.OK and relative_error(risk) > tolerated_estimate(tolerance)
        return self.review(entry, as_visited=True) if is_far and most < math.inf else review
