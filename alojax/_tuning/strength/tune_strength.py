"""`tune` for one strength: the search, the check of its choice, and the warnings."""

from typing import Any

import numpy as np
from tqdm import tqdm

from ..._backend.progress import progress
from ..._cv.estimator import Estimator
from ..._data.status import ReliabilityWarning, warn
from ..._data.stored import replaced
from ..._model.model import Model, with_strength
from ..._model.targets import is_by_target
from ..._risk.covariance import Detail
from ..._risk.results.explanation import SEPARATED, is_misled
from ..._solvers.nonconvex.continuation import remembering_paths
from ..._solvers.options import Options
from ..tuned import Tuned, describe_limit
from .confirmation import confirm
from .hessian_free_curve import HessianFreeCurve
from .nonconvex_curve import NonconvexCurve
from .one_se import Rule, required_error, within_one_se
from .risk_curve import Posed, RiskCurve, prepare_checked, require_searchable
from .search import LIMITS, Search
from .stopping import lacks_comparison
from .targets_curve import TargetsCurve

_ONLY = np.array([0])


def tune_strength(
    model: Model,
    X: Any,
    y: Any,
    estimator: Estimator,
    detail: Detail,
    rule: Rule = "min",
    posed: Posed | None = None,
    strengths: np.ndarray | None = None,
) -> Tuned:
    """Search for the strength, or try the given descending ``strengths``, and check the best by refits."""
    with progress("tune") as bar, remembering_paths():
        arguments = (model, X, y)
        curve = (
            TargetsCurve(arguments, estimator)
            if is_by_target(model)
            else curve_for("tune", arguments, estimator, bar, posed)
        )
        search = Search(curve, whole=curve.traits.small)
        if strengths is None:
            search.run()
        else:
            search.try_all(strengths)
        choice = confirm(search, curve.tolerance)
        if rule == "1se" and choice.cost[0] < np.inf:
            least = curve.kept.risk(Detail.TOTALS)
            error = curve.error_of_deviance(least) or required_error(least, estimator.metric)
            within_one_se(choice, _ONLY, np.array([error]))
        best = float(choice.strength[0])
        risk = curve.kept.risk(detail)

    tried, risks, df, refitted = search.trials.history(curve.sign)[:, 0]
    failed, limit = tried[np.isnan(risks)], LIMITS[search.limits(_ONLY, choice.strength)[0]]
    curve.warn_if_unreliable(risk, best)
    doubt = f"The risk is unreliable: {SEPARATED}" * is_misled(risk, estimator.metric)
    risk = replaced(risk, reliable=risk.reliable & (not doubt))
    if limit is not None:
        message = (
            f"The best strength, {best:.3g}, is at the {limit} limit: {describe_limit(limit, rule, search.given)}."
        )
        if failed.size:
            message += f" The risk failed at {len(failed)} others; call alo at {failed[0]:.3g} for the cause."
        warn(f"{message} {doubt}".strip(), ReliabilityWarning)
    elif doubt:
        warn(doubt, ReliabilityWarning)
    elif choice.cost[0] < np.inf and lacks_comparison(tried, risks, df):
        warn(
            f"The risk failed at {len(failed)} of {len(tried)} strengths, so the chosen {best:.3g} was compared with "
            f"no other fit. Call loo at {failed[0]:.3g} for the cause.",
            ReliabilityWarning,
        )
    elif (beside := tried[np.isnan(df) & (best / 3 < tried) & (tried < 3 * best)]).size and not curve.problem.nonconvex:
        warn(
            f"The fit failed at the strength {beside[0]:.3g}, so near the chosen {best:.3g} that a better one may be "
            "hidden. Call fit there for the cause.",
            ReliabilityWarning,
        )
    risks[np.isin(tried, list(curve.partial))] = np.nan
    history = {"strength": tried, "risk": risks, "df": df, "refitted": refitted.astype(int)}
    chosen = with_strength(model, best if choice.cost[0] < np.inf else np.nan)
    return Tuned(chosen, risk, history, limit, rule=rule, _given=search.given)


def curve_for(
    name: str, arguments: tuple[Model, Any, Any], estimator: Estimator, bar: "tqdm[Any]", posed: Posed | None = None
) -> RiskCurve:
    """The kind of `RiskCurve` that suits a model, X and y. ``name`` is that of the public call, for messages."""
    inputs = posed.inputs if posed else estimator.checked(*arguments)
    require_searchable(name, arguments[0])
    posed = posed or Posed(inputs, prepare_checked(inputs, Options(probing=estimator.probing)))
    problem = posed.prepared.problem
    kind = HessianFreeCurve if problem.hessian_free else NonconvexCurve if problem.nonconvex else RiskCurve
    return kind(arguments, estimator, bar, posed)
