"""A strength for each target. Call this where float64 is on."""

import numpy as np

from .. import Fit, Model, Status, tune_each
from .._backend.arrays import to_numpy
from .._model.metric import MetricLike
from .._model.model import with_strength
from ._choice import Choice, Strengths
from ._sample import Sample


def choose_per_target(model: Model, sample: Sample, metric: MetricLike | None, strengths: Strengths) -> Choice:
    """A choice whose numbers are arrays over the targets. Standard errors would cost more than the search."""
    settings = {"estimator": sample.estimator, "tol": sample.tol, "rule": sample.rule, **sample.by_row}
    given = None if strengths is None else np.unique(strengths)[::-1]
    tuned = to_numpy(tune_each(model, sample.X, sample.y, strengths=given, metric=metric, **settings))
    if tuned.status.any():
        raise ValueError(f"{model} could not be tuned for every target. The warning before this says for which.")
    fit = Fit(tuned.coefs.T, tuned.intercepts, np.array(Status.OK, np.int32))
    risks = None if given is None else tuned._stacked["history"]["risk"].T
    se, df = np.full(len(tuned), np.nan), np.nan * tuned.risks if tuned.df is None else tuned.df
    chosen = with_strength(model, tuned.strengths)
    return Choice(chosen, fit, tuned.risks, se, df, tuned.reliable, given, risks)
