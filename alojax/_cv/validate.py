"""Cross-validation by refits: leave-one-out, k-fold and one split."""

import numbers
from typing import Any

import numpy as np

from .._backend.choice import is_traced
from .._data.status import InsufficientData
from .._data.types import ArrayLike, BlackBox, Folds, Key, MatrixLike, NeighborsLike, Numbers
from .._inputs.checks import Data, checked
from .._inputs.entry import entry_point
from .._inputs.neighbors import groups_or_neighbors
from .._inputs.sets import Sets
from .._inputs.splits import Split, as_folds, as_groups, as_test_set, by_row_or_group, listed_folds, require_rows
from .._inputs.start import with_start
from .._model.links import has_strata
from .._model.metric import MetricLike, as_metric, needs_pairs
from .._model.model import Model, loss_of
from .._model.risk_sets import has_pairs
from .._model.survival_labels import Spells
from .._model.targets import is_by_target
from .._risk.covariance import Detail, detail_of
from .._risk.results.result import completed, risk_by_target, warn_if_unreliable
from .._risk.results.risk import Risk
from .._risk.scoring import Scorer
from .._solvers.fit import Fit, case_of
from .black_box import Clones, checked_for_box, estimator_risk, holds_classes, is_estimator
from .exact import refitted_risk
from .plan import Plan
from .procedure import checked_procedure, procedure_risk


@entry_point
def loo(
    model: Model | BlackBox,
    X: MatrixLike,
    y: ArrayLike,
    *,
    tol: float = 0.0,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    neighbors: NeighborsLike | None = None,
    uncertainty: bool = True,
    start: Fit | None = None,
) -> Risk:
    """The leave-one-out risk, by refitting without each row, group or neighborhood.

    With ``tol=0`` it works under ``jit``, ``vmap`` and ``grad``. Other arguments are those of `alo`.

    Parameters
    ----------
    model
        A `Model`, or a black box, which needs a ``metric`` and takes no ``offset``: a scikit-learn estimator, or a JAX
        function ``(X, y, weights) -> predict`` that ignores the rows of weight 0. Either predicts on the scale of y.
        A classifier gives what a built-in metric needs: probabilities, its ``decision_function``, or labels. A
        precomputed kernel loses its columns along with its rows.
    tol
        Above 0, start from ALO and refit only the rows that matter, until the risk is estimated to be within this
        relative error; for a pooled metric, until the loss's own is. ``refitted`` marks them. A black box is always
        refitted in full.
    start
        As for `fit`. If the problem has several local minima, the refits stay in the one that it picks. A start that
        was fitted to these rows thus leaks them into the risk.

    Warns
    -----
    ConvergenceWarning
        If a fit failed, unless the call is traced.
    """
    if not (isinstance(tol, numbers.Real) and 0 <= tol < 1):
        raise ValueError(f"tol is {tol!r}, and must be a number from 0 to below 1, such as 0.01.")
    call = _Arguments(
        model, X, y, weights, offset, metric, frequency, groups_or_neighbors(groups, neighbors), uncertainty
    )
    return call.run(by_row_or_group(call.groups, len(call.data.y)), folds=False, tolerance=float(tol), start=start)


@entry_point
def kfold(
    model: Model | BlackBox,
    X: MatrixLike,
    y: ArrayLike,
    *,
    folds: Folds = 10,
    rescale: bool = False,
    key: Key = 0,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    uncertainty: bool = True,
    start: Fit | None = None,
) -> Risk:
    """The k-fold risk, pooled over rows. It is that of models trained on all folds but one.

    It works under ``jit``, ``vmap`` and ``grad``. Other arguments are those of `loo`.

    Parameters
    ----------
    folds
        A count: rows are shuffled, and stratified by class or by event, or whole ``groups`` are dealt out. Or a label
        per row. Or a scikit-learn splitter or its list of splits, whose test sets may leave rows out but not overlap.
    rescale
        Whether to multiply the strength by the share of the weight that is trained on, as scikit-learn's lasso does.
    key
        A JAX key or an integer, for the shuffle.
    uncertainty
        Except on large, tall data, the standard error needs a factorization per fold. Without it, all share one.
    """
    call = _Arguments(model, X, y, weights, offset, metric, frequency, groups, uncertainty)
    split = as_folds(
        listed_folds(folds, X, y, groups), call.outcomes, call.data.weights, call.groups, key, call.classes
    )
    return call.run(split, folds=True, rescale=bool(rescale), start=start)


@entry_point
def holdout(
    model: Model | BlackBox,
    X: MatrixLike,
    y: ArrayLike,
    *,
    test: Numbers = 0.2,
    rescale: bool = False,
    key: Key = 0,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    uncertainty: bool = True,
    start: Fit | None = None,
) -> Risk:
    """The risk on one test set of the model trained on the other rows, whose ``predictions`` are NaN.

    It works under ``jit``, ``vmap`` and ``grad``. Other arguments are those of `kfold`.

    Parameters
    ----------
    test
        A share of the rows, drawn as a fold is, or a boolean mask. For ``Cox``'s loss or the concordance, it must hold
        an event and another row at risk at that time.
    """
    call = _Arguments(model, X, y, weights, offset, metric, frequency, groups, uncertainty)
    split = as_test_set(test, call.outcomes, call.data.weights, call.groups, key, call.classes)
    return call.run(split, folds=True, rescale=bool(rescale), start=start)


class _Arguments:
    """The checked arguments that `loo`, `kfold` and `holdout` have in common."""

    def __init__(
        self,
        model: Any,
        X: MatrixLike,
        y: ArrayLike,
        weights: ArrayLike | None,
        offset: Numbers | None,
        metric: Any,
        frequency: bool,
        groups: ArrayLike | None,
        wanted: bool | Detail,
    ) -> None:
        if isinstance(model, Model):
            model, self.data, metric = checked(model, X, y, weights, offset, metric, in_turn=True)
        else:
            self.data = checked_for_box(model, X, y, weights, offset, metric)
        self.groups = as_groups(groups, len(self.data.y))
        self.classes = loss_of(model).categorical if isinstance(model, Model) else holds_classes(model)
        self.outcomes = loss_of(model).outcomes(self.data.y) if isinstance(model, Model) else self.data.y
        self._model, self._given = model, (X, y, weights is not None)
        self._metric, self._frequency, self._detail = as_metric(metric), bool(frequency), detail_of(wanted)

    def run(
        self, split: Split, folds: bool, rescale: bool = False, tolerance: float = 0.0, start: Fit | None = None
    ) -> Risk:
        """Refit without each set of the ``split``, and score the held-out predictions."""
        model, data, sets = self._model, self.data, split.sets.replace(rescale=rescale)
        require_rows(split, data.y, data.weights, self._frequency, self.classes)
        if needs_pairs(loss_of(model) if self._metric is None else self._metric):
            _require_tested_event(model, data, sets)
        plan = Plan(self._metric, self._frequency, self.groups and self.groups.sets, sets, folds, self._detail)
        if isinstance(model, Model):
            model = with_start(model, data, self._given[0], start)
            risk = completed(_of_model(model, data, plan, tolerance), plan.metric, sets)
        elif start is not None:
            raise ValueError("A black box cannot begin at a Fit. Leave start out, or use a Model.")
        elif rescale:
            raise ValueError("A black box has no strength to rescale. Leave rescale out, or use a Model.")
        elif is_estimator(model):
            risk = estimator_risk(Clones(model, *self._given, plan.metric), data, plan)
        else:
            risk = procedure_risk(checked_procedure(model, data, plan.metric), data, plan)
        warn_if_unreliable(risk, split, case_of(model, data, self._given[0]) if isinstance(model, Model) else None)
        return risk


def _of_model(model: Model, data: Data, plan: Plan, tolerance: float) -> Risk:
    """The risk of a `Model`. One with a column of factors per target is refitted target by target."""
    if not is_by_target(model):
        return refitted_risk(model, data, plan, tolerance)
    scorer = Scorer(plan.metric, loss_of(model), data.y, data.weights, plan.frequency, plan.groups, plan.sets)

    def estimate(model: Model, data: Data, detail: Detail) -> Risk:
        return refitted_risk(model, data, plan._replace(metric=None, detail=detail), tolerance)

    return risk_by_target(estimate, model, data, scorer, plan.sets, plan.detail)


def _require_tested_event(model: Any, data: Data, sets: Sets) -> None:
    """Raise unless the test rows hold a pair that Cox's loss or the concordance can compare."""
    if is_traced((data.y, data.weights, sets.labels)):
        return
    spells = Spells.of(np.asarray(data.y), isinstance(model, Model) and has_strata(loss_of(model).link))
    if not has_pairs(spells, np.asarray(data.weights) * (np.asarray(sets.labels) < sets.count)):
        raise InsufficientData(
            "The test rows hold no event with another row at risk at its time, so every model would score alike. Test "
            "on more events or, if strata are small, on whole strata as groups, or call kfold with a count of folds."
        )
