"""Estimators for scikit-learn, which is the ``sklearn`` extra.

They take and give NumPy arrays, and compute in float64 whatever JAX's settings are, without changing those. A loss
or penalty that is built while float64 is off has its settings rounded to float32.

- ``risk_se_`` is NaN unless the metric is a mean over rows, as the accuracy, the log loss and the squared error are.
- With ``cv``, ``df_`` is NaN, and if test sets overlap ``risk_se_`` is that of the first repeat.
- ``"f1"`` and ``"average_precision"`` take the label 1 as positive or, if there is none, the second of ``classes_``.
- A scorer ``(estimator, X, y)`` can use the estimator's predictions, but not X itself or ``coef_``.
- Under ``"r2"`` a constant target is left out of ``risk_``, or with ``alpha_per_target=True`` has NaN.
- ``SelectFromModel`` keeps a lasso's coefficients from 1e-5 up. For an elastic net, give it a ``threshold``.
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
