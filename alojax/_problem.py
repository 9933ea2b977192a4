"""A model joined to its data, in the coordinates that the engine works in."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ._domain import NONNEGATIVE, hyperparameters
from ._expansion import Expansion, expand
from ._inputs import Data
from ._loss import Loss
from ._model import Model, loss_of, parts_of
from ._prox_check import proxes_pass
from ._sets import on_rows, row_sums
from ._shards import row_of
from .penalties import Ridge
from .penalties._base import Form, Repeated, Structured, without_shortcuts


class Problem(eqx.Module):
    """``minimize Σ weights · loss(y, theta @ design + offset) + strength · form(theta)``.

    With K outputs, ``offset`` and the predictions are (rows, K), and ``theta`` holds each output's coordinates in turn.

    Attributes
    ----------
    design
        (coordinates, rows). Stored transposed, so that a column is contiguous and Gram matrices are fastest.
    ignored
        Rows of no weight whose loss is not evaluated, because it might overflow.
    intercept
        Whether the last coordinate is a column of ones.
    interpolates
        Whether rows are too few to determine the coordinates, so that a fit without a penalty has least norm.
    lean, coarse
        A driver's bet that the problem is well conditioned, so that fallbacks need not be compiled, and with it
        perhaps a copy of the design in float32.
    capacity
        A driver's bet on how many columns a structured penalty leaves nonzero at most.
    """

    loss: Loss
    form: Form
    strength: Array
    design: Array
    y: Array
    weights: Array
    offset: Array
    ignored: Array
    intercept: bool = eqx.field(static=True)
    interpolates: bool = eqx.field(static=True, default=False)
    lean: bool = eqx.field(static=True, default=False)
    coarse: Array | None = None
    capacity: int | None = eqx.field(static=True, default=None)

    @property
    def hessian_design(self) -> Array:
        """The design in the precision that Hessians are formed in."""
        return self.design if self.coarse is None else self.coarse

    @property
    def quadratic(self) -> bool:
        """Whether the Hessian of the smooth part is constant."""
        return self.loss.quadratic and self.form.quadratic

    @property
    def regular(self) -> bool:
        """Whether the loss is smooth and of one output, and the penalty is smooth or ℓ1. Fast paths need that."""
        return self.outputs is None and not self.nonsmooth

    @property
    def nonsmooth(self) -> bool:
        """Whether the loss or the penalty is used through its prox."""
        return self.loss.kinked or isinstance(self.form, Structured)

    @property
    def shares_factor(self) -> bool:
        """Whether there are several outputs, all with the Hessian of `first_output`."""
        return self.outputs is not None and self.quadratic

    @property
    def outputs(self) -> int | None:
        """How many predictions a row has, if they form a vector."""
        return self.offset.shape[1] if self.offset.ndim == 2 else None

    @property
    def coordinates(self) -> int:
        return len(self.design) * (self.outputs or 1)

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def reweighted(self, weights: Array, rescale: bool) -> "Problem":
        """The problem on fewer rows. With ``rescale``, the strength shrinks with their share of the weight."""
        share = weights.sum() / self.weights.sum() if rescale else 1
        return self.replace(weights=weights, ignored=weights == 0, strength=self.strength * share)

    def first_output(self) -> "Problem":
        """The first output's own problem, under a `Repeated` form. Only its design and penalty count."""
        assert isinstance(self.form, Repeated)
        return self.replace(form=self.form.each, y=self.y.reshape(len(self.y), -1)[:, 0], offset=self.offset[:, 0])

    def shift(self, direction: Array) -> Array:
        """The change in the predictions. ``direction`` may have a leading axis."""
        if self.outputs is None:
            return direction @ self.design
        return (direction.reshape(*direction.shape[:-1], self.outputs, -1) @ self.design).mT

    def pull(self, forces: Array) -> Array:
        """The transpose of `shift`."""
        if self.outputs is None:
            return self.design @ forces if forces.ndim == 1 else forces @ self.design.T
        return (forces.mT @ self.design.T).reshape(*forces.shape[:-2], -1)

    def bend(self, d: Array, shift: Array) -> Array:
        """The change in the rows' slopes, to first order."""
        if d.ndim == 3:
            return jnp.sum(d * shift[..., None, :], axis=-1)
        return d * shift if self.outputs is None else d[:, None] * shift

    def predict(self, theta: Array) -> Array:
        return self.shift(theta) + self.offset

    def losses(self, z: Array) -> Array:
        """Each row's weighted loss."""
        values = row_sums(jax.vmap(self.loss)(self.y, on_rows(~self.ignored, z)))
        return self.weights * jnp.where(self.ignored, 0, values)

    def objective(self, theta: Array) -> Array:
        return self.losses(self.predict(theta)).sum() + self.strength * self.form.value(theta)

    def slopes(self, z: Array) -> Array:
        """``g``: each row's weighted derivative of the loss."""
        return jax.grad(lambda z: self.losses(z).sum())(z)

    def derivatives(self, z: Array) -> tuple[Array, Array]:
        """``g`` and ``d``: each row's weighted first and second derivatives of the loss.

        With K outputs ``d`` is (rows, K, K), unless the loss is quadratic and so curves alike in all.
        """
        if self.outputs is None or self.loss.quadratic:
            g, d = jax.jvp(self.slopes, (z,), (jnp.ones_like(z),))
            return g, d if self.outputs is None else d[:, 0]
        g, along = jax.linearize(self.slopes, z)
        return g, jax.vmap(lambda unit: along(jnp.broadcast_to(unit, z.shape)), out_axes=2)(jnp.eye(self.outputs))

    def mean_curvature(self, z: Array) -> Array:
        """The loss's second derivative, per unit of weight."""
        return self.derivatives(z)[1].sum() / self.weights.sum()

    def gradient(self, theta: Array, g: Array) -> Array:
        """The gradient of the objective without any ℓ1 term, given the rows' slopes."""
        return self.pull(g) + self.strength * self.form.gradient(theta)

    def penalty_hessian(self, theta: Array) -> Array:
        return self.strength * self.form.hessian(theta)

    def column_squares(self, row_weights: Array) -> Array:
        """Each column's weighted sum of squares. A fused sum: a product would first square all of the design."""
        return jnp.sum(self.design**2 * row_weights, axis=1)


class Frame(eqx.Module):
    """What links a problem to the user's terms.

    Attributes
    ----------
    centre
        The means taken off the columns, if there is an intercept to absorb them.
    valid
        Whether the input passes the checks that could not be made while it was traced.
    expansion
        Under a kernel, what the columns stand for.
    """

    centre: Array | None
    valid: Array
    expansion: Expansion | None

    def coefficients(self, theta: Array) -> tuple[Array, Array]:
        """The coefficients and intercept. ``theta`` may have a leading axis."""
        if self.centre is None:
            return theta, jnp.zeros(theta.shape[:-1], theta.dtype)
        return theta[..., :-1], theta[..., -1] - theta[..., :-1] @ self.centre


def pose(model: Model, data: Data) -> tuple[Problem, Frame]:
    """Join a model to its data. No penalty is ridge at strength 0, whose limit is the solution of least norm."""
    X, y, weights, offset = data
    model = jax.tree.map(lambda leaf: leaf.astype(X.dtype) if eqx.is_inexact_array(leaf) else leaf, model)
    loss, penalty = loss_of(model), Ridge(0.0) if model.penalty is None else model.penalty

    checks = [NONNEGATIVE.contains(weights).all(), weights.any(), loss.label_domain().contains(y).all()]
    checks += [jnp.all(domain.contains(x)) for part in parts_of(model) for _, x, domain in hyperparameters(part)]
    checks += proxes_pass(loss, penalty, y, (X.shape[1], *offset.shape[1:]))

    X, expansion = (X, None) if model.kernel is None else expand(model.kernel, X)
    design, centre = centred(X, weights) if model.intercept else (X.T, None)
    form = penalty.form(X.shape[1], model.intercept)
    form = without_shortcuts(form, X.shape[1]) if loss.kinked or offset.ndim == 2 else form
    form = form.widened(offset.shape[1]) if offset.ndim == 2 else form
    checks += [jnp.asarray(part.is_consistent()) for part in penalty.summands]
    problem = Problem(
        loss, form, jnp.asarray(penalty.strength), design, y, weights, offset, weights == 0, model.intercept
    )
    return problem.replace(interpolates=expansion is not None), Frame(centre, jnp.stack(checks).all(), expansion)


def centred(X: Array, weights: Array) -> tuple[Array, Array]:
    """The design of centred columns and a column of ones, and the means taken off."""
    # Measured from a row that counts, a constant column centres to exactly 0 and its rounding is not fitted.
    anchor = jax.lax.stop_gradient(row_of(X, jnp.argmax(weights)))
    design = jnp.pad((X - anchor).T, ((0, 1), (0, 0)))
    shift = design @ (weights / weights.sum())
    return design - shift.at[-1].set(-1)[:, None], anchor + shift[:-1]
