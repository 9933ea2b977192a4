"""The risk of a model that `is_by_target`, from the risks of its targets."""

from collections.abc import Callable

from .._backend.arrays import ratio, total, xp
from .._data.status import Status
from .._data.stored import replaced
from .._inputs.checks import Data
from .._inputs.sets import Sets
from .._model.metric import unbound
from .._model.model import Model
from .._solvers.fit import for_each_target, joined_fits
from ..metrics import squared_error
from .covariance import Detail, pair_term
from .result import HeldOut, as_risk
from .risk import Risk
from .scoring import Scorer

_FEW_GROUPS = 32
"""With up to so many, each target's matrix of pairs is kept."""


def risk_by_target(
    estimate: Callable[..., Risk], model: Model, data: Data, scorer: Scorer, sets: Sets | None, detail: Detail
) -> Risk:
    """``estimate(model, data, detail)`` gives one target's risk by the squared error. The scorer scores them all."""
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
    else:  # The terms between targets would take a large matrix for each, so the share of those within them stands in.
        pair = total(own.pair) * ratio(total(joint.own**2), xp.sum(own.own**2))
    through = own.through.mean(axis=0) if is_mean else None
    return replaced(risk, _variance=replaced(joint, pair=pair, through=through))
