"""Tune each of many problems."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
from jax.sharding import Mesh

from .._backend.choice import accelerator, without_accelerator
from .._backend.compilation import fetch
from .._backend.progress import progress
from .._data.status import ConvergenceWarning, InsufficientData, ReliabilityWarning, quiet, warn
from .._data.stored import replaced
from .._data.types import ArrayLike, MatrixLike, NeighborsLike, Numbers
from .._inputs.checks import check_model
from .._inputs.entry import entry_point
from .._inputs.placement import is_worth_an_accelerator_alone
from .._model.metric import MetricLike
from .._model.model import Model, Over, loss_of
from .._model.targets import of_target
from .._risk.alo import alo
from .._risk.covariance import Detail, detail_of
from .._risk.results.explanation import LEAST_TOTAL, LOG_ODDS, is_misled
from .._risk.results.risk import Risk
from .batch.bands import BandedRidge, is_banded
from .batch.gathering import Gathering
from .batch.joint_lockstep import JointLockstep
from .batch.lockstep import Lockstep, Settings
from .batch.problems import CommonData, Problems
from .joint.joint_search import STEPS
from .joint.space import Space, as_space
from .joint.tune_jointly import require_tunable, tune_jointly
from .path import as_strengths
from .strength.landmarks import warn_if_out_of_reach
from .strength.one_se import Rule, require_rule
from .strength.risk_curve import require_searchable
from .strength.tune_strength import tune_strength
from .tuned_each import TunedEach

_WORTH_A_SPECTRUM = 16
"""So many problems are quicker with a spectrum of their own than by Newton's method beside the others."""


@entry_point
def tune_each(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    over: Over | None = None,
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
    model
        Its penalty's ``factors`` may have a column per problem. They are then tuned one at a time.
    X
        One matrix for all, or (problems, rows, columns).
    y
        (rows, problems). If a label has several columns, they are on a third axis.
    over
        As in `tune`, for each problem. With ``Ridge(groups=bands)`` and ``over="factors"`` it is banded ridge.
    strengths
        Values to choose from. By default, each problem is searched with no grid.
    weights, offset
        One per row for all, or (rows, problems). Rows of weight 0 let problems have different rows, and their y
        may be NaN.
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
    if over is None:
        require_searchable("tune_each", model)
    elif strengths is not None:
        raise ValueError("strengths gives values of one strength, so it cannot go with over. Leave one of them out.")
    given = {"weights": weights, "offset": offset, "metric": metric, "frequency": frequency, "groups": groups}
    problems = Problems(model, X, y, estimator, tol, neighbors=neighbors, **given)
    result = _tune_each(problems, over, values, rule, detail_of(uncertainty))
    if type(link := loss_of(model).link) in LOG_ODDS:
        for number in np.flatnonzero(result.reliable & (result.risks * len(y) < LEAST_TOTAL)).tolist():
            risk = replaced(result[number].risk, _link=link)
            result.reliable[number] = not is_misled(risk, problems.estimator.metric)
    if remarks := result.remarks():
        category = ConvergenceWarning if np.any(result.status) else ReliabilityWarning
        warn(f"{' '.join(remarks)} See table(), and call tune on one for the cause.", category)
    return result


def _tune_each(
    problems: Problems, over: Over | None, strengths: np.ndarray | None, rule: Rule, detail: Detail
) -> TunedEach:
    prepares = over is None and problems.by_target is None
    shared, estimator = problems.checked(prepares), problems.estimator
    space = None if over is None else as_space(problems.model, over, shared.data.X.shape[1])
    if space is not None and space.names == ("penalty.strength",):
        return _tune_each(problems, None, strengths, rule, detail)
    if space is not None:
        require_tunable(space, estimator.metric, rule)
    plan, guarded = estimator.plan(shared.data, detail), space is None or not is_banded(problems, space)
    gathering = Gathering(problems.count, space)
    done, prepared = problems.is_empty.copy(), shared.prepared
    for number in np.flatnonzero(done).tolist():
        gathering.refuse(number, InsufficientData(f"Problem {number} has the weight 0 in every row."))

    with progress("tune_each", problems.count, "problems") as bar, quiet(), contextlib.ExitStack() as stack:

        def record(finished: Iterator[np.ndarray]) -> None:
            for numbers in finished:
                done[numbers] = True
                bar.update(len(numbers))

        if plan is not None and problems.by_target is None:
            settings = Settings(strengths, estimator.tolerance, rule, plan)
            record(_side_by_side(problems, shared, space, settings, gathering))
            joint = None if space is None or done.all() else JointLockstep(problems, shared, settings, space, guarded)
            if joint is not None and joint.applies:
                record(joint.run(gathering, np.flatnonzero(~done)))
        # One at a time, problems may be too small for the accelerator that suited them all together.
        if (
            not done.all()
            and accelerator() is not None
            and not is_worth_an_accelerator_alone(problems.model, shared.data)
        ):
            stack.enter_context(without_accelerator())
            shared = problems.shared(prepares)
        for number in np.flatnonzero(~done).tolist():
            X, y, estimator = problems.alone(number)
            model = problems.model if problems.by_target is None else of_target(problems.by_target, number)
            posed = shared.prepared and shared.pose(problems.one(number))
            try:
                if over is None:
                    tuned = tune_strength(model, X, y, estimator, detail, rule, posed, strengths)
                else:
                    tuned = tune_jointly(model, X, y, estimator, over, None, STEPS, detail, rule, guarded)
                gathering.add_one(number, tuned)
            except InsufficientData as error:
                gathering.refuse(number, error)
            bar.update()

    rows = shared.data.X if problems.own.X is None else problems.own.X
    rows = None if problems.model.kernel is None else fetch(rows)
    result = gathering.result(problems.model, rows, problems.names, rule, given=strengths is not None)
    if prepared and strengths is None and result.df is not None:
        warn_if_out_of_reach(prepared.problem, result.df)
    missing = None if problems.missing is None else np.packbits(problems.missing, axis=1)
    return replaced(result, _model=problems.by_target or result._model, _stacked=result._stacked | {"missing": missing})


def _side_by_side(
    problems: Problems, shared: CommonData, space: Space | None, settings: Settings, gathering: Gathering
) -> Iterator[np.ndarray]:
    """Tune the problems that can share their work, and yield those that are done.

    Under ridge, problems with equal weights share a spectrum. If they are few, they may be batched with the others.
    """
    has_own_folds = problems.own_folds if settings.plan.folds and problems.is_ridge else np.zeros(problems.count, bool)
    if has_own_folds.any() and space is None and (apart := Lockstep(problems, shared, settings, True)).applies:
        yield from apart.run(gathering.add, np.flatnonzero(has_own_folds & ~problems.is_empty))
    if not (pending := np.flatnonzero(~has_own_folds & ~problems.is_empty)).size:
        return
    together = _tuner(problems, shared, space, settings, gathering)
    if problems.own.weights is not None and problems.is_ridge and (space is None or is_banded(problems, space)):
        done = np.zeros(problems.count, bool)
        for numbers in problems.by_weights(pending):
            if together is not None and len(numbers) < _WORTH_A_SPECTRUM:
                continue
            alike = problems.weighted_as(numbers[0])
            own = alike.shared(prepares=space is None)
            plan = alike.estimator.plan(own.data, settings.plan.detail)
            if plan is not None and (tuner := _tuner(alike, own, space, settings._replace(plan=plan), gathering)):
                yield from tuner(numbers)
                done[numbers] = True
        pending = pending[~done[pending]]
    if together is not None and pending.size:
        yield from together(pending)


def _tuner(
    problems: Problems, shared: CommonData, space: Space | None, settings: Settings, gathering: Gathering
) -> Callable[[np.ndarray], Iterator[np.ndarray]] | None:
    """What tunes some of the problems side by side, if anything can."""
    if space is None:
        lockstep = Lockstep(problems, shared, settings)
        return functools.partial(lockstep.run, gathering.add) if lockstep.applies else None
    if is_banded(problems, space) and problems.own.weights is None:
        bands = BandedRidge(problems, shared, settings, space)
        return functools.partial(bands.run, gathering) if bands.applies else None
    return None
