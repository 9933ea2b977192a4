"""How well a penalized model will predict new data, from about one fit."""

from . import _pickles, kernels, losses, metrics, penalties
from ._cv.compare import compare
from ._cv.cv_variance import MEstimator, cv_variance
from ._cv.prediction_set import prediction_set
from ._cv.validate import holdout, kfold, loo
from ._data.status import ConvergenceWarning, PrecisionWarning, ReliabilityWarning, Status
from ._inputs.shard_rows import shard_rows
from ._model.model import Model
from ._risk.alo import alo
from ._risk.answers.attribution import attribution
from ._risk.answers.jackknife_plus import prediction_interval
from ._risk.classical import gcv, jackknife, sure
from ._risk.results.risk import Risk
from ._solvers.fit import Fit, fit
from ._subsample.curve import Curve, learning_curve
from ._subsample.monotonize import Monotonized, monotonize
from ._tuning.grid import Grid, grid
from ._tuning.nested import Nested, nested
from ._tuning.path import Path, path
from ._tuning.stack import product
from ._tuning.tune import tune
from ._tuning.tune_each import tune_each
from ._tuning.tuned import Tuned
from ._tuning.tuned_each import TunedEach

__all__ = [
    "ConvergenceWarning",
    "Curve",
    "Fit",
    "Grid",
    "MEstimator",
    "Model",
    "Monotonized",
    "Nested",
    "Path",
    "PrecisionWarning",
    "ReliabilityWarning",
    "Risk",
    "Status",
    "Tuned",
    "TunedEach",
    "alo",
    "attribution",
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
    "prediction_interval",
    "prediction_set",
    "product",
    "shard_rows",
    "sure",
    "tune",
    "tune_each",
]

_pickles.register()
