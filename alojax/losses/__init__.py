"""Losses: functions of one row's label ``y`` and linear prediction ``z``.

Any JAX function ``(y, z)`` that returns a scalar is a loss too. If ``y`` has several columns, it gets a row of them.
"""

from ._classes import Binomial, Hinge, Logistic, Multinomial, Ordinal, SquaredHinge
from ._custom import Custom
from ._log_linear import Gamma, NegativeBinomial, Poisson, Tweedie
from ._regression import Absolute, EpsilonInsensitive, Huber, Pinball, Squared
from ._survival import Cox, Weibull

__all__ = [
    "Absolute",
    "Binomial",
    "Cox",
    "Custom",
    "EpsilonInsensitive",
    "Gamma",
    "Hinge",
    "Huber",
    "Logistic",
    "Multinomial",
    "NegativeBinomial",
    "Ordinal",
    "Pinball",
    "Poisson",
    "Squared",
    "SquaredHinge",
    "Tweedie",
    "Weibull",
]
