"""The names in pickles.

A pickle names each class by its module, so a class that moved would strand the files that hold it. Every class that
can be stored therefore has a module that stays: the public one that exports it, or else this one. `_MOVED` serves the
files of releases 0.1 and 0.2, which named the modules that the classes were written in.
"""

import inspect
import sys
import types

from . import kernels, losses, metrics, penalties
from ._cv.black_box import _columns, estimator_predictions
from ._cv.compare import Difference
from ._cv.cv_variance import MEstimator, Variances
from ._data.names import Names
from ._data.status import Status
from ._data.stored import RENAMED_FIELDS, jax_array
from ._model.function import Frozen, Function, Recording
from ._model.links import (
    Decision,
    HazardRanking,
    Identity,
    Inferred,
    Labels,
    Log,
    LogHazard,
    Logit,
    Margin,
    Ranking,
    Returned,
    Supplied,
    Undeclared,
)
from ._model.metric import BoundMetric
from ._model.model import Model
from ._model.shared import CumulativeLogit, Dispersed, LogTime, OfWholeRow, OwnShared
from ._risk.results.diagnostics import Diagnostics
from ._risk.results.observations import Observations
from ._risk.results.risk import Risk
from ._risk.results.variance import VarianceComponents
from ._solvers.fit import Fit
from ._subsample.base import _constant
from ._subsample.boxes import _call
from ._subsample.curve import Curve
from ._subsample.monotonize import Monotonized
from ._tuning.grid import Grid
from ._tuning.path import Path
from ._tuning.tuned import Tuned
from .penalties._sum import Sum

_PRIVATE = (
    *(Difference, Variances, Sum, Function, Names, BoundMetric, Diagnostics, Observations, VarianceComponents),
    *(Decision, Identity, Labels, Log, Logit, Margin, Ranking, Returned, Supplied, Undeclared),
    *(CumulativeLogit, Dispersed, HazardRanking, LogHazard, LogTime, OfWholeRow, OwnShared),
    *(Frozen, Inferred, Recording),
    *(jax_array, estimator_predictions, _call, _columns, _constant),
)
"""What is stored but not exported. If one of these is renamed, its former name must stay in this module."""

_MOVED: dict[str, dict[str, object]] = {
    "_function": {"Function": Function},
    "_model": {"Model": Model},
    "_risk.black_box": {"estimator_predictions": estimator_predictions},
    "_risk.compare": {"Difference": Difference},
    "_risk.doubts": {"Doubts": Diagnostics},
    "_risk.result": {"Risk": Risk},
    "_risk.spread": {"Spread": VarianceComponents},
    "_risk.variance": {"MEstimator": MEstimator, "Variances": Variances},
    "_search.grid": {"Grid": Grid},
    "_search.path": {"Path": Path},
    "_search.tuned": {"Tuned": Tuned},
    "_solve.fit": {"Fit": Fit},
    "_status": {"Status": Status},
    "_subsample.base": {"_constant": _constant},
    "_subsample.boxes": {"_call": _call},
    "_subsample.curve": {"Curve": Curve},
    "_subsample.monotonize": {"Monotonized": Monotonized},
}
"""By former module and name. Those files also name the modules of `penalties` and `sklearn`, which have not moved."""

RENAMED_FIELDS[Risk] = {"_doubts": "_diagnostics", "_spread": "_variance"}
RENAMED_FIELDS[Difference] = {"_spread": "_variance"}


def name_publicly(module: types.ModuleType) -> None:
    """Have the classes that a module exports pickled under its name."""
    for name in module.__all__:
        if inspect.isclass(exported := getattr(module, name)):
            exported.__module__ = module.__name__


def register() -> None:
    """Give the stored classes their lasting names, and make their former ones lead to them."""
    for module in (sys.modules[__package__], kernels, losses, metrics, penalties):
        name_publicly(module)
    for stored in _PRIVATE:
        stored.__module__ = __name__
    for former, contents in _MOVED.items():
        name = f"{__package__}.{former}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(contents)
