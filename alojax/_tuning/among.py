"""Choose among given strengths."""

import numpy as np
from jax.sharding import Mesh

from .._backend.progress import progress
from .._cv.estimator import Estimator
from .._data.types import ArrayLike, MatrixLike
from .._model.model import Model, with_strength
from .._risk.covariance import Detail
from .one_se import Rule, required_error
from .own_scales import at_own_scales
from .path_risks import PathRisks
from .risk_curve import Posed, RiskCurve
from .tuned import Tuned


def tune_among(
    strengths: np.ndarray,
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    estimator: Estimator,
    detail: Detail,
    mesh: Mesh | None,
    rule: Rule,
    posed: Posed | None,
) -> Tuned:
    """`tune_strength`, but for descending ``strengths`` that are all tried, as `path` tries them."""
    with progress("tune") as bar:
        risks = PathRisks(RiskCurve("tune", (model, X, y), estimator, bar, mesh, posed), strengths, Detail.NONE)
        if rule == "1se" and (least := risks.found[risks.best].cost) < np.inf:
            bound = least + required_error(risks.best_risk(Detail.TOTALS), estimator.metric)
            risks.best = next(place for place, each in enumerate(risks.found) if each.cost <= bound)
        risk, chosen = risks.best_risk(detail), with_strength(model, strengths[risks.best])
    values, df = np.array([(each.risk, each.df) for each in risks.found]).T
    refitted = np.count_nonzero(risk.refitted) * (np.arange(len(strengths)) == risks.best)
    history = {"strength": strengths, "risk": values, "df": df, "refitted": refitted}
    return Tuned(chosen, at_own_scales(risk, estimator, (chosen, X, y), detail), history, rule=rule)
