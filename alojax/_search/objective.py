"""The risk as a function of a position in a `Space`, and the slope that a search should follow."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from .._entry import Call
from .._metric import orientation
from .._model import Model, loss_of
from .._precision import compiled
from .._problem import pose
from .._risk.alo import alo
from .._risk.estimators import Traceable
from .._risk.result import Risk
from .._risk.scoring import Scorer
from .._solve.fit import Fit, fit_checked
from ..penalties._base import Sparse
from .space import Space


class Trial(NamedTuple):
    """A position, and its risk signed so that lower is better, which is infinite if it failed."""

    position: np.ndarray
    cost: float
    df: float
    refitted: int = 0


class Objective(eqx.Module):
    space: Space
    estimator: Traceable

    def cost(self, position: Array, near: Fit) -> tuple[Array, Risk]:
        model = self.space.model(position)
        risk = self.estimator(model, near)
        cost = orientation(self.estimator.metric) * risk.value
        if self.estimator.function is alo and (jumps := _jumps(model, self.estimator, risk)) is not None:
            cost += jumps - stop_gradient(jumps)
        return cost, risk

    def at(self, position: np.ndarray, near: Fit) -> tuple[Trial, np.ndarray, Fit]:
        """Also the slope, and the fit, which started from one that was ``near``."""
        *numbers, fit = _evaluate(self, position, near)
        cost, slope, df = jax.device_get(numbers)
        return Trial(position, float(cost) if np.isfinite(cost + slope.sum()) else np.inf, float(df)), slope, fit

    def no_fit(self) -> Fit:
        """A fit that is near nothing."""
        shapes = eqx.filter_eval_shape(fit_checked, self.space.origin, self.estimator.data)
        return jax.tree.map(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf, shapes
        )

    def with_weights(self, weights: Any) -> "Objective":
        return eqx.tree_at(lambda objective: objective.estimator.data.weights, self, weights)

    def scorer(self) -> Scorer:
        data = self.estimator.data
        return Scorer(self.estimator.metric, loss_of(self.space.origin), data.y, data.weights, False, None)


@compiled
def _evaluate(objective: Objective, position: Array, near: Fit) -> tuple[Array, Array, Array, Fit]:
    def cost(position: Array) -> tuple[Array, Any]:
        value, risk = objective.cost(position, near)
        return value, (jnp.nan if risk.df is None else risk.df, risk.fit and risk.fit._made_by(Call()))

    (value, (df, fit)), slope = eqx.filter_value_and_grad(cost, has_aux=True)(position)
    return value, slope, df, fit


def _jumps(model: Model, estimator: Traceable, risk: Risk) -> Array | None:
    """What ALO's slope in the ℓ1 bounds leaves out, as a term whose value means nothing.

    ALO jumps as a column enters, and between jumps less shrinkage always looks better. So let each column be active
    with the probability that its pull, given that pull's noise, is past its bound. Its activity costs one jump, and its
    shrinkage half a jump per squared bound, in units of that noise.
    """
    problem = pose(model, estimator.data)[0]
    if not isinstance(problem.form, Sparse):
        return None
    assert risk.fit is not None and risk.leverage is not None
    columns = len(risk.fit.coef)
    bounds = problem.strength * problem.form.l1[:columns]
    ridge = stop_gradient(problem.strength * problem.form.ridge.l2[:columns])
    coef, intercept, held, leverage = stop_gradient(
        (risk.fit.coef, risk.fit.intercept, risk.predictions, risk.leverage)
    )

    fixed = eqx.combine(stop_gradient(eqx.filter(problem, eqx.is_array)), problem)
    z = estimator.data.X @ coef + intercept + problem.offset
    held, (g, d) = jnp.where(problem.weights > 0, held, z), fixed.derivatives(z)
    scorer = Scorer(estimator.metric, fixed.loss, problem.y, problem.weights, False, None)
    effects = scorer.sensitivity(z, held).slopes * (g + d * (held - z)) / problem.weights.sum()
    curvature, variance, effect = (fixed.column_squares(rows)[:columns] for rows in (d * (1 - leverage), g**2, effects))

    usable = (variance > 0) & (curvature > 0)
    noise, jump = jnp.sqrt(jnp.where(usable, variance, 1)), jnp.where(usable, effect / (curvature + ridge), 0)
    active = jax.scipy.special.ndtr((abs(curvature * coef - fixed.design[:columns] @ g) - bounds) / noise)
    return jump @ (active + stop_gradient(active - (coef != 0)) * (bounds / noise) ** 2 / 2)
