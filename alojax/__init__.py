"""How well a penalized model will predict new data, from about one fit."""

from . import losses, metrics, penalties
from ._model import Model
from ._risk.alo import alo
from ._risk.compare import compare
from ._risk.result import Risk
from ._risk.validate import holdout, kfold, loo
from ._risk.variance import MEstimator, cv_variance
from ._search.path import Path, path
from ._search.tune import Tuned, tune
from ._solve.fit import Fit, fit
from ._status import ConvergenceWarning, PrecisionWarning, ReliabilityWarning, Status
from ._subsample.curve import Curve, learning_curve
from ._subsample.monotonize import Monotonized, monotonize

__all__ = [
    "ConvergenceWarning",
    "Curve",
    "Fit",
    "MEstimator",
    "Model",
    "Monotonized",
    "Path",
    "PrecisionWarning",
    "ReliabilityWarning",
    "Risk",
    "Status",
    "Tuned",
    "alo",
    "compare",
    "cv_variance",
    "fit",
    "holdout",
    "kfold",
    "learning_curve",
    "loo",
    "losses",
    "metrics",
    "monotonize",
    "path",
    "penalties",
    "tune",
]
