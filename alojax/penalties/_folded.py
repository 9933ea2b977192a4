"""The folded concave penalties: the lasso near 0, and constant for large coefficients, which they do not shrink."""

from typing import Any, ClassVar

import numpy as np

from .._backend.arrays import Array, xp
from .._data.domain import Domain, hyperparameter
from .._data.stored import final
from .._data.types import Numbers, PerColumnLike
from ._forms import L1, Diagonal, Form
from ._separable import Separable
from ._weakly_convex import WeaklyConvex


def _above(least: int) -> Domain:
    return Domain(f"finite and above {least}", lambda x: (x > least) & (x < np.inf), low=least)


class FoldedConcave(Separable):
    """``n · Σ fⱼ P(|bⱼ|)``. With ``λ = strength / n``, P′ is λ up to ``knot·λ``, and falls to 0 at ``gamma·λ``."""

    gamma: Array = hyperparameter(_above(1), structural=True, kw_only=True)
    knot: ClassVar[float]
    kink = "concave"
    convex = False
    selects = True

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        factors = self._ridge(columns, intercept, outputs).l2
        lasso = L1(Diagonal(xp.zeros_like(factors)), factors, has_ridge=False)
        curvature = factors / (self.gamma - self.knot)
        return WeaklyConvex(lasso, curvature, xp.asarray(self.knot), self.gamma, columns, dilates=True)


@final
class Mcp(FoldedConcave):
    """The minimax concave penalty of Zhang (2010): ``n · Σ fⱼ P(|bⱼ|)``, with ``P′(b) = max(λ − b / gamma, 0)``.

    Here n is the total weight of the rows, which refits hold fixed, and ``λ = strength / n``. It is not convex. The fit
    is the local minimum that the path from the null model reaches, or that which a ``start`` leads to.
    `alo` is NaN if that minimum vanishes without some row. With ``frequency=True`` a search ranks the strengths by
    refits, which is slower, since folds would drop all copies of a row.

    Parameters
    ----------
    strength
        The number of rows times skglm's ``alpha``, or ncvreg's ``lambda``.
    gamma
        Above 1. The greater it is, the nearer the penalty is to the lasso. It depends on the units of X, and 3 suits
        columns of variance 1 under the squared loss.
    factors, groups
        As for `Ridge`.
    """

    knot = 0.0

    def __init__(
        self,
        strength: Numbers = 1.0,
        gamma: Any = 3.0,
        factors: PerColumnLike | None = None,
        *,
        groups: PerColumnLike | None = None,
    ) -> None:
        Separable.__init__(self, strength, factors, groups)
        self.gamma = gamma


@final
class Scad(FoldedConcave):
    """The smoothly clipped absolute deviation of Fan and Li (2001). It is `Mcp` with another P.

    ``P′(b) = λ`` up to ``b = λ``, and then ``max(gamma·λ − b, 0) / (gamma − 1)``. ``gamma`` is above 2.
    """

    gamma: Array = hyperparameter(_above(2), structural=True, kw_only=True)
    knot = 1.0

    def __init__(
        self,
        strength: Numbers = 1.0,
        gamma: Any = 3.7,
        factors: PerColumnLike | None = None,
        *,
        groups: PerColumnLike | None = None,
    ) -> None:
        Separable.__init__(self, strength, factors, groups)
        self.gamma = gamma
