"""From held-out predictions to a `Risk`, and the warnings if it is not reliable."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from ..._backend.arrays import Array, anywhere, ratio, stop_gradient, to_numpy, total, weighted_totals, xp
from ..._backend.choice import backend_for, running_on
from ..._backend.compilation import compiled
from ..._backend.sharding import whole
from ..._data.rows import row_sums
from ..._data.status import ConvergenceWarning, ReliabilityWarning, Status, first_failure, flag, void_unless_ok, warn
from ..._data.stored import replaced
from ..._inputs.checks import Data
from ..._inputs.sets import Sets, training_weights
from ..._inputs.splits import Split
from ..._linalg.matrix_free import without_noise
from ..._model.links import split
from ..._model.metric import HeldMetric, ranks, runs_on_host, scale_read_by, unbound
from ..._model.model import Model
from ..._model.pooled import pooled_value
from ..._solvers.diagnosis.case import Case
from ..._solvers.diagnosis.causes import cause_of
from ..._solvers.fit import Fit, for_each_target, is_single, joined_fits, warn_if_failed
from ...metrics import squared_error
from ..covariance import CovarianceTerms, Detail, pair_term
from ..scoring import Replicates, Scorer
from .diagnostics import Diagnostics, pooling_bias, rounding_error
from .explanation import explain, listed_rows
from .observations import Observations
from .risk import Risk, joined_predictions
from .variance import variance_components

_FEW_GROUPS = 32
"""With up to so many groups, each target's matrix ``D`` is kept, which gives the exact pair term of their mean."""


class HeldOut(NamedTuple):
    """Each row's held-out prediction, and what else an estimator has found.

    Attributes
    ----------
    fitted
        The predictions of the fit on all rows.
    refitted
        Which rows' predictions come from refits.
    status
        The first failure among the refits.
    error
        The risk's estimated relative distance from that of exact refits.
    sets
        The sets that were held out, if they are neither single rows nor the scorer's groups.
    curvature
        The mean of the loss's second derivative, for `pooling_bias`.
    replicates
        With randomized leverages, the predictions from subsets of the probes, which show their noise.
    scale
        What ``error`` is relative to, if the loss holds an arbitrary constant. Otherwise that is the risk itself.
    pointwise
        Each row's metric, if that is known already.
    """

    predictions: Array
    fitted: Array | None = None
    leverage: Array | None = None
    refitted: ArrayLike = False
    status: ArrayLike = 0
    error: ArrayLike = 0.0
    covariance: CovarianceTerms | None = None
    sets: Sets | None = None
    curvature: ArrayLike = 1.0
    replicates: Replicates | None = None
    scale: Array | None = None
    pointwise: Array | None = None


def as_risk(scorer: Scorer, fit: Fit | None, held: HeldOut, detail: Detail) -> Risk:
    """Score held-out predictions. It can be compiled, so a user's pooled metric is left at 0 for `completed`."""
    fitting = xp.int32(Status.OK) if fit is None else fit.status
    predictions = void_unless_ok(fitting, held.predictions)
    if held.pointwise is None:
        value, pointwise = scorer.score(predictions)
    else:
        pointwise = void_unless_ok(fitting, held.pointwise)
        value = weighted_totals(scorer.tested, pointwise)[0] / total(scorer.tested)
    linear, shared = split(scorer.link, predictions)
    error, scatter = held.error + rounding_error(scorer.y, linear, scorer.tested), None
    if held.replicates is not None and not runs_on_host(scorer.metric):
        value, scatter = without_noise(scorer.risks(held.replicates.predictions), int(held.replicates.probes))
        error += 2 * scatter / (xp.abs(value) or np.inf)
    undetermined = anywhere(xp.isnan(row_sums(predictions)) & (scorer.tested > 0))
    own = flag(undetermined, Status.SINGULAR, flag(~xp.isfinite(value), Status.NOT_FINITE))
    status = first_failure(first_failure(fitting, xp.int32(held.status)), own)

    fitted = None if held.fitted is None else split(scorer.link, held.fitted)[0]
    bias = pooling_bias(scorer, held.sets or scorer.groups, linear, fitted, held.curvature)
    scale = xp.abs(value) if held.scale is None and scorer.records_scale else held.scale
    diagnostics = stop_gradient(Diagnostics(xp.asarray(error, value.dtype), bias, scale=scale))
    leverage = None if held.leverage is None else void_unless_ok(fitting, held.leverage)
    return Risk(
        void_unless_ok(status, value),
        linear,
        pointwise,
        None if fitted is None else _distance(linear - fitted),
        leverage,
        None if leverage is None else total(leverage),
        xp.zeros(len(predictions), bool) | held.refitted,
        fit,
        status,
        (status == Status.OK) & diagnostics.is_reliable(ranks(scorer.metric)),
        scorer.y,
        scorer.tested,
        diagnostics,
        variance_components(scorer, predictions, held.covariance) if detail and not scorer.pooled else None,
        None if scatter is None else void_unless_ok(status, scatter),
        scorer.link,
        shared=shared,
        _observations=Observations(scorer.frequency, scorer.blocks, scorer.groups is not None),
    )


_compiled_risk = compiled(as_risk)


def finished_risk(scorer: Scorer, fit: Fit | None, held: HeldOut, detail: Detail) -> Risk:
    """`as_risk`, and then `completed`. It is for callers outside compiled code."""
    return completed(_compiled_risk(scorer, fit, held, detail), scorer.metric, held.sets)


def completed(risk: Risk, metric: HeldMetric, sets: Sets | None = None) -> Risk:
    """Fill in the value of a user's pooled metric, which may be in NumPy and so is left out of compiled code."""
    if not runs_on_host(metric):
        return risk
    # Under a transformation, only the rows of a single test set can be picked out.
    rows = sets.members[0][0] if sets is not None and sets.count == 1 else slice(None)
    z = risk.predictions if scale_read_by(metric) is None else joined_predictions(risk)
    value = pooled_value(unbound(metric), risk._y[rows], z[rows], risk._tested[rows])
    status = first_failure(risk.status, flag(~xp.isfinite(value), Status.NOT_FINITE))
    jumps = risk.value - stop_gradient(risk.value)  # which is 0, but has the derivative of any expected jumps
    value, reliable = void_unless_ok(status, value + jumps), risk.reliable & (status == Status.OK)
    return replaced(risk, value=value, status=status, reliable=reliable)


def _distance(shift: Array) -> Array:
    return xp.abs(shift) if shift.ndim == 1 else xp.linalg.norm(shift, axis=1)


def warn_if_unreliable(risk: Risk, split: Split | None = None, case: Case | None = None) -> None:
    """Warn with the cause if a risk failed or is not reliable. Traced and stacked risks never warn.

    ``split`` names the refits in the message, and ``case`` has the data from which a failure is diagnosed.
    """
    if not is_single(risk):
        return
    if risk.reliable:
        if split is not None and split.sets.count == 1 and risk.se is not None and np.isnan(risk.se):
            warn("One test row or group gives no standard error. Test on more, or call kfold.", ReliabilityWarning)
        return
    risk = to_numpy(risk)
    failed = np.isnan(row_sums(risk.predictions)) & risk.refitted & (risk._tested > 0)
    if risk.fit is not None and risk.fit.status != Status.OK:
        warn_if_failed(risk.fit, case)
    elif failed.any():
        where, case = listed_rows(failed), None if split is None else case
        if split is not None:
            index = int(split.sets.labels[np.argmax(failed)])
            where, case = split.describe(index), case and _without(case, split.sets, index)
        cause = "The black box predicted NaN." if risk.fit is None else cause_of(Status(int(risk.status)), case)
        warn(f"The refit without {where} failed. {cause}", ConvergenceWarning)
    else:
        warn(f"The risk is unreliable: {explain(risk, case)}", ReliabilityWarning)


def _without(case: Case, sets: Sets, index: int) -> Case | None:
    """The case with one set's rows at weight 0, or None if that leaves no rows."""
    with running_on(backend_for(needs_host=True)):
        weights = training_weights(to_numpy(sets), np.asarray(whole(case.data.weights)), np.ones(()), np.array(index))
    return case._replace(data=case.data._replace(weights=weights)) if weights.any() else None


def risk_by_target(
    estimate: Callable[..., Risk], model: Model, data: Data, scorer: Scorer, sets: Sets | None, detail: Detail
) -> Risk:
    """The risk of a model that `is_by_target`, from the risks of its targets.

    ``estimate(model, data, detail)`` gives one target's risk by the squared error. The scorer scores all targets
    together.
    """
    is_mean = unbound(scorer.metric) in (None, squared_error)
    has_pairs = is_mean and scorer.groups is not None and scorer.groups.count <= _FEW_GROUPS
    own_detail = detail and (Detail.PAIRS if has_pairs else Detail.TOTALS)
    each = for_each_target(lambda *own: estimate(*own, own_detail), model, data)
    assert each.fit is not None and each.influence is not None
    held = HeldOut(
        each.predictions.T,
        leverage=None if each.leverage is None else each.leverage.sum(axis=0),
        refitted=each.refitted.all(axis=0),
        status=each.status[xp.argmax(each.status != Status.OK)],
        error=ratio(total(each._diagnostics.error * each.value), total(each.value)),
        sets=sets,
    )
    risk = replaced(
        as_risk(scorer, joined_fits(each.fit), held, detail), influence=xp.linalg.norm(each.influence, axis=0)
    )
    if (joint := risk._variance) is None or (own := each._variance) is None or own.pair is None or own.through is None:
        return risk
    if own.pairs is not None:
        pair = pair_term(own.pairs.mean(axis=0))
    else:  # Assume that the pair term has the same share of the variance as it has within the targets.
        pair = total(own.pair) * ratio(total(joint.own**2), xp.sum(own.own**2))
    through = own.through.mean(axis=0) if is_mean else None
    return replaced(risk, _variance=replaced(joint, pair=pair, through=through))
