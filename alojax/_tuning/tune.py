"""Find the hyperparameters with the least risk."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import Mesh

from .._cv.estimator import Estimator, as_estimator
from .._data.status import quiet
from .._data.stored import replaced
from .._data.types import ArrayLike, MatrixLike, NeighborsLike, Numbers
from .._inputs.entry import entry_point
from .._model.metric import MetricLike
from .._model.model import Model, Over
from .._model.targets import is_by_target, of_target
from .._risk.alo import alo
from .._risk.covariance import Detail, detail_of
from .._risk.results.result import warn_if_unreliable
from .._risk.results.risk import Risk
from ..penalties._separable import Separable
from .joint.joint_search import STEPS
from .joint.space import as_space
from .joint.tune_jointly import tune_jointly
from .parts import with_parts
from .strength.one_se import Rule, require_rule
from .strength.review import EstimatorReview
from .strength.tune_strength import tune_strength
from .tune_each import tune_each
from .tuned import Tuned


@entry_point
def tune(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    over: Over | None = None,
    rule: Rule = "min",
    optimizer: Any = None,
    steps: int = STEPS,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    neighbors: NeighborsLike | None = None,
    estimator: Callable[..., Risk] = alo,
    tol: float | None = 0.01,
    uncertainty: bool = True,
    mesh: Mesh | None = None,
) -> Tuned:
    """Find the penalty's strength, or any hyperparameters, with the best leave-one-out risk, at any scale of X and y.

    It searches by ALO, and then refits the rows that matter at its choice and wherever ALO may hide a better one. It
    reports that checked risk. A strength that is searched for need not be given. The search runs from the host, and
    cannot be transformed by JAX. Other arguments are those of `alo`.

    With fewer than 20 rows for each hyperparameter, or 40 under a kernel, the least risk would overfit. The search then
    goes from the best single strength only as far as five folds of the whole search show a gain, and those folds give
    its ``optimism``.

    Parameters
    ----------
    over
        What to tune: names as for `product`, such as ``["strength", "length"]``, or a function that picks leaves, as
        for ``equinox.tree_at``. ``"parts"`` is the strength of each part of a sum. No other leaf changes. By default,
        the strength.
    rule
        ``"min"`` chooses the least risk. ``"1se"`` then raises the strength as far as the risk stays within one
        standard error of that, for a simpler model. Under a likelihood, that error is of the rows' deviances.
    optimizer
        An optax optimizer that can update a plain vector, in place of L-BFGS. It sees the risk over its first value, as
        a function of the logarithms of positive hyperparameters. No folds stop it, so with fewer than 20 rows for each
        hyperparameter its risk is not ``reliable``.
    steps
        The most steps that the optimizer takes, or that each stage of a search with folds takes.
    estimator
        What to search by in place of `alo`: `loo`, `kfold` or `holdout`, configured by ``functools.partial``.
    tol
        The relative error allowed in the values of ALO that decide the choice, as for `loo`. None gives plain ALO.
        Under a penalty that is not convex, see `Tuned.by_folds`.
    mesh
        A ``jax.sharding.Mesh``, whose devices share out the rows of each Hessian, and the refits. Each holds a copy of
        X. If it spans processes, every one must make the same call.

    Warns
    -----
    ReliabilityWarning
        If the best strength is at a limit, or the best risk is not ``reliable``.
    ConvergenceWarning
        If nothing could be fitted.
    """
    bound = as_estimator(
        estimator,
        X,
        y,
        tol,
        weights=weights,
        offset=offset,
        metric=metric,
        frequency=frequency,
        groups=groups,
        neighbors=neighbors,
    )
    tuned = search(model, X, y, bound, over, optimizer, steps, detail_of(uncertainty), rule=rule)
    return with_parts(tuned, bound, X, y)


def search(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    estimator: Estimator,
    over: Over | None,
    optimizer: Any,
    steps: int,
    detail: Detail,
    *,
    rule: Rule = "min",
) -> Tuned:
    """`tune` for an `Estimator`: it picks the search for one strength, for each target's factors, or for any leaves."""
    require_rule(rule)
    if not isinstance(steps, numbers.Integral) or steps < 1:
        raise ValueError(f"steps is {steps!r}, and must be a whole number of at least 1.")
    if over is None and (optimizer is None or getattr(model, "penalty", None) is None):
        return tune_strength(model, X, y, estimator, detail, rule)
    over = "penalty.strength" if over is None else over
    if is_by_target(model) and optimizer is None:
        return _by_target(model, X, y, estimator, over, detail, rule)
    return tune_jointly(model, X, y, estimator, over, optimizer, steps, detail, rule)


def _by_target(
    model: Model, X: MatrixLike, y: ArrayLike, estimator: Estimator, over: Over, detail: Detail, rule: Rule
) -> Tuned:
    """Tune a model with a column of factors per target.

    Each column affects only its own target, so `tune_each` does it.
    """
    first = of_target(model, 0)
    names, penalty = as_space(first, over, np.shape(X)[1]).names, model.penalty
    if names == ("penalty.strength",):
        return tune_strength(model, X, y, estimator, detail, rule)
    start = np.asarray(penalty.factors if isinstance(penalty, Separable) else 0)
    if names != ("penalty.factors",) or not np.all((start > 0) & (start < np.inf)):
        raise ValueError(
            "With so many factors by target, over may pick the strength, or factors that are positive and finite. For "
            "anything else, give tune_each a model of one target."
        )
    given = {name: getattr(estimator, name) for name in ("weights", "offset", "metric", "frequency", "groups")}
    function = functools.partial(estimator.function, **estimator.options)
    with quiet():
        each = tune_each(first, X, y, over=over, rule=rule, estimator=function, tol=estimator.tolerance, **given)
    factors = np.asarray(each._stacked["leaves"]["penalty.factors"]).T
    factors = np.where(np.isnan(factors), start, factors)  # as given, for a target that has no risk
    review = EstimatorReview(estimator, (chosen := replaced(model, penalty=replaced(penalty, factors=factors)), X, y))
    if estimator.tolerance is not None:
        review.check(estimator.tolerance)
    warn_if_unreliable(risk := review.risk(detail))
    found = {"values": factors.ravel(), "risk": risk.value, "df": np.nan if risk.df is None else risk.df}
    history = {name: np.array([value]) for name, value in (found | {"refitted": np.sum(risk.refitted)}).items()}
    return Tuned(chosen, risk, history, rule=rule)
