"""Penalties: ``strength · R(coef)``, added to the summed loss. The intercept is never penalized.

Any smooth JAX function of the coefficients that returns a scalar is a penalty too. Penalties add with ``+``: any with
smooth ones, and `Lasso` or `ElasticNet` with `GroupLasso`, `GeneralizedLasso`, `FusedLasso` or `Box`. A sum has the
``parts`` as given, and a ``strength`` of 1 that multiplies them all.
"""

from . import _sum  # noqa: F401  (lets penalties be added)
from ._folded import Mcp, Scad
from ._separable import ElasticNet, Lasso, MinL1, Ridge
from ._smooth import Custom, Quadratic
from ._structured import Box, FusedLasso, GeneralizedLasso, GroupLasso, MaxNorm, NuclearNorm, Slope

__all__ = [
    "Box",
    "Custom",
    "ElasticNet",
    "FusedLasso",
    "GeneralizedLasso",
    "GroupLasso",
    "Lasso",
    "MaxNorm",
    "Mcp",
    "MinL1",
    "NuclearNorm",
    "Quadratic",
    "Ridge",
    "Scad",
    "Slope",
]
