"""How well a penalized model will predict new data, from about one fit."""

from . import kernels, losses, metrics, penalties
from ._model import Model
from ._risk.alo import alo
from ._risk.classical import gcv, jackknife, sure
from ._risk.compare import compare
from ._risk.result import Risk
from ._risk.validate import holdout, kfold, loo
from ._risk.variance import MEstimator, cv_variance
from ._search.grid import Grid, grid
from ._search.nested import nested
from ._search.path import Path, path
from ._search.stack import product
from ._search.tune import tune
from ._search.tuned import Tuned
from ._shard_rows import shard_rows
from ._solve.fit import Fit, fit
from ._status import ConvergenceWarning, PrecisionWarning, ReliabilityWarning, Status
from ._subsample.curve import Curve, learning_curve
from ._subsample.monotonize import Monotonized, monotonize

__all__ = [
    "ConvergenceWarning",
    "Curve",
    "Fit",
    "Grid",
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
    "gcv",
    "grid",
    "holdout",
    "jackknife",
    "kernels",
    "kfold",
    "learning_curve",
    "loo",
    "losses",
    "metrics",
    "monotonize",
    "nested",
    "path",
    "penalties",
    "product",
    "shard_rows",
    "sure",
    "tune",
]
