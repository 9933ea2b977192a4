"""Estimators for scikit-learn, which is the ``sklearn`` extra.

They take and give NumPy arrays, and compute in float64 whatever JAX's settings are, without changing those.
"""

import sys as _sys

from .. import _pickles
from ._classifiers import ALOClassifier, LogisticRegressionALO
from ._convert import from_sklearn
from ._monotonized import MonotonizedRegressor
from ._regressors import ALORegressor, ElasticNetALO, LassoALO, RidgeALO
from ._ridge_classifier import RidgeClassifierALO

__all__ = [
    "ALOClassifier",
    "ALORegressor",
    "ElasticNetALO",
    "LassoALO",
    "LogisticRegressionALO",
    "MonotonizedRegressor",
    "RidgeALO",
    "RidgeClassifierALO",
    "from_sklearn",
]

_pickles.name_publicly(_sys.modules[__name__])
