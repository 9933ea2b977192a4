"""Penalties: ``strength · R(coef)``, added to the summed loss. The intercept is never penalized.

Any smooth JAX function of the coefficients that returns a scalar is a penalty too.
"""

from ._separable import ElasticNet, Lasso, MinL1, Ridge
from ._smooth import Custom, Quadratic

__all__ = ["Custom", "ElasticNet", "Lasso", "MinL1", "Quadratic", "Ridge"]
