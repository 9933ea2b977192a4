"""Losses: functions of one row's label ``y`` and linear prediction ``z``.

Any JAX function ``(y, z)`` that returns a scalar is a loss too. If ``y`` has several columns, it gets a row of them.
"""

from ._classes import Binomial, Hinge, Logistic, Multinomial, SquaredHinge
from ._custom import Custom
from ._log_linear import Gamma, NegativeBinomial, Poisson, Tweedie
from ._regression import Absolute, EpsilonInsensitive, Huber, Pinball, Squared

__all__ = [
    "Absolute",
    "Binomial",
    "Custom",
    "EpsilonInsensitive",
    "Gamma",
    "Hinge",
    "Huber",
    "Logistic",
    "Multinomial",
    "NegativeBinomial",
    "Pinball",
    "Poisson",
    "Squared",
    "SquaredHinge",
    "Tweedie",
]
