"""Tune one strength for each of many problems."""

import contextlib
from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from .._backend.choice import accelerator, without_accelerator
from .._backend.compilation import fetch
from .._backend.progress import progress
from .._data.status import ConvergenceWarning, InsufficientData, ReliabilityWarning, quiet, warn
from .._data.types import ArrayLike, MatrixLike, NeighborsLike, Numbers
from .._inputs.checks import check_model
from .._inputs.entry import entry_point
from .._inputs.placement import is_worth_an_accelerator_alone
from .._model.metric import MetricLike
from .._model.model import Model
from .._risk.alo import alo
from .._risk.covariance import Detail, detail_of
from .._risk.risk import Risk
from .gathering import Gathering
from .lockstep import Lockstep, Settings
from .one_se import Rule, require_rule
from .path import as_strengths
from .problems import Problems
from .risk_curve import require_searchable
from .strength import tune_strength
from .tuned_each import TunedEach


@entry_point
def tune_each(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    strengths: ArrayLike | None = None,
    rule: Rule = "min",
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    neighbors: NeighborsLike | None = None,
    estimator: Callable[..., Risk] = alo,
    tol: float | None = 0.01,
    uncertainty: bool = False,
    mesh: Mesh | None = None,
) -> TunedEach:
    """Find the best strength for each of many problems: many responses on one X, or a stack of data sets.

    Each choice is checked as `tune` checks it, and the problems share what work they can. It takes any loss of one
    output and any penalty, and cannot be transformed by JAX. Other arguments are those of `tune`.

    Parameters
    ----------
    X
        One matrix for all, or (problems, rows, columns).
    y
        (rows, problems). If a label has several columns, they are on a third axis.
    strengths
        Values to choose from. By default, each problem is searched with no grid.
    weights, offset
        One per row for all, or (rows, problems). Rows of weight 0 let problems have different rows.
    uncertainty
        Whether to compute standard errors, which cost more than the search.
    mesh
        A ``jax.sharding.Mesh``, over all of whose devices the problems are spread.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        Once, if some problems failed, are not ``reliable`` or are at a limit. A failure is NaN and spoils no other.
    """
    require_rule(rule)
    values = None if strengths is None else np.unique(as_strengths(strengths))[::-1]
    check_model(model)
    require_searchable("tune_each", model)
    given = {"weights": weights, "offset": offset, "metric": metric, "frequency": frequency, "groups": groups}
    problems = Problems(model, X, y, estimator, tol, neighbors=neighbors, **given)
    result = _tune_each(problems, values, rule, detail_of(uncertainty))
    if remarks := result.remarks():
        category = ConvergenceWarning if np.any(result.status) else ReliabilityWarning
        warn(f"{' '.join(remarks)} See table(), and call tune on one for the cause.", category)
    return result


def _tune_each(problems: Problems, strengths: np.ndarray | None, rule: Rule, detail: Detail) -> TunedEach:
    shared, estimator = problems.checked(), problems.estimator
    by_rows = estimator.abilities.one_step and estimator.groups is None and not estimator.options
    gathering = Gathering(problems.count, by_rows and problems.own.weights is None)
    done = np.zeros(problems.count, bool)

    with progress("tune_each", problems.count, "problems") as bar, quiet(), contextlib.ExitStack() as stack:
        settings = Settings(strengths, estimator.tolerance, detail)
        if rule == "min" and by_rows and (lockstep := Lockstep(problems, shared, settings)).applies:
            for finished in lockstep.run(gathering):
                done[finished] = True
                bar.update(len(finished))
        # One at a time, problems may be too small for the accelerator that suited them all together.
        if (
            not done.all()
            and accelerator() is not None
            and not is_worth_an_accelerator_alone(problems.model, shared.data)
        ):
            stack.enter_context(without_accelerator())
            shared = problems.shared()
        for number in np.flatnonzero(~done).tolist():
            X, y, estimator = problems.alone(number)
            posed = shared.prepared and shared.pose(problems.one(number))
            try:
                gathering.add_one(
                    number, tune_strength(problems.model, X, y, estimator, detail, rule, posed, strengths)
                )
            except InsufficientData as error:
                gathering.refuse(number, error)
            bar.update()

    rows = shared.data.X if problems.own.X is None else problems.own.X
    rows = None if problems.model.kernel is None else fetch(rows)
    return gathering.result(problems.model, rows, problems.names, rule, given=strengths is not None)
