"""What the engine asks of a penalty: its strength, and which of a few forms its ``R`` takes.

Solvers and fast paths look at the form, never at the class that the user wrote. A form is a function of all the
coordinates ``theta``, which are the coefficients followed by the intercept.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._domain import NONNEGATIVE, hyperparameter
from .._function import call_for_scalar


class Form(eqx.Module):
    """A penalty at strength 1."""

    quadratic: ClassVar[bool] = True
    """Whether the smooth part has a constant Hessian."""

    @abc.abstractmethod
    def smooth(self, theta: Array) -> Array:
        """The value, without any ℓ1 term."""

    @abc.abstractmethod
    def hessian(self, theta: Array) -> Array:
        """The Hessian of the smooth part."""

    def value(self, theta: Array) -> Array:
        return self.smooth(theta)

    def diagonal(self, theta: Array) -> Array:
        """The diagonal of the Hessian."""
        return jnp.diag(self.hessian(theta))

    def along(self, theta: Array, direction: Array) -> tuple[Array, Array]:
        """The smooth part and its derivative in a direction."""
        return jax.jvp(self.smooth, (theta,), (direction,))

    def pull_back(self, basis: Array, theta: Array) -> Array:
        """The Hessian in the directions that are the rows of ``basis``."""
        return basis @ self.hessian(theta) @ basis.T


class Diagonal(Form):
    """``Σ l2·θ²/2 + slope·θ``. ``free`` lists the coordinates at which ``l2`` may be 0 for every strength."""

    l2: Array
    slope: Array | None = None
    free: tuple[int, ...] = eqx.field(static=True, default=())

    def smooth(self, theta: Array) -> Array:
        value = (self.l2 * theta) @ theta / 2
        return value if self.slope is None else value + self.slope @ theta

    def hessian(self, theta: Array) -> Array:
        return self.l2 * jnp.eye(len(self.l2))

    def diagonal(self, theta: Array) -> Array:
        return self.l2

    def pull_back(self, basis: Array, theta: Array) -> Array:
        return (basis * self.l2) @ basis.T


class Sparse(Form):
    """``Σ l1·|θ|`` plus a diagonal quadratic, which is 0 unless ``has_ridge``."""

    l1: Array
    ridge: Diagonal
    has_ridge: bool = eqx.field(static=True)

    def smooth(self, theta: Array) -> Array:
        return self.ridge.smooth(theta)

    def hessian(self, theta: Array) -> Array:
        return self.ridge.hessian(theta)

    def value(self, theta: Array) -> Array:
        return self.ridge.smooth(theta) + self.l1 @ abs(theta)

    def diagonal(self, theta: Array) -> Array:
        return self.ridge.l2


class LeastL1(Form):
    """The limit of ``lasso`` as its strength falls to 0."""

    lasso: Sparse
    quadratic: ClassVar[bool] = False

    def smooth(self, theta: Array) -> Array:
        return self.lasso.smooth(theta)

    def hessian(self, theta: Array) -> Array:
        return self.lasso.hessian(theta)


class Dense(Form):
    """``θᵀMθ/2 + slope·θ`` for a symmetric ``M``."""

    matrix: Array
    slope: Array | None = None

    def smooth(self, theta: Array) -> Array:
        value = theta @ (self.matrix @ theta) / 2
        return value if self.slope is None else value + self.slope @ theta

    def hessian(self, theta: Array) -> Array:
        return self.matrix


class General(Form):
    """A smooth function of the first ``columns`` coordinates."""

    fn: Callable[..., Any]
    columns: int = eqx.field(static=True)
    quadratic: ClassVar[bool] = False

    def smooth(self, theta: Array) -> Array:
        return call_for_scalar(self.fn, "penalty", "Sum it over the coefficients.", theta[: self.columns])

    def hessian(self, theta: Array) -> Array:
        return jax.hessian(self.smooth)(theta)


class Penalty(eqx.Module):
    """``strength · R(coef)``."""

    strength: Array = hyperparameter(NONNEGATIVE)

    @property
    def has_strength(self) -> bool:
        """Whether the strength changes the fit."""
        return True

    @abc.abstractmethod
    def form(self, columns: int, intercept: bool) -> Form:
        """``R`` for a design with this many columns. Raises if the penalty was made for another number."""

    def check(self) -> None:
        """Raise for concrete values that the hyperparameters' domains alone do not rule out."""


def as_column_groups(labels: Any) -> tuple[int, ...]:
    """Each column's group, numbered in the sorted order of the labels."""
    if np.ndim(labels) != 1 or not len(labels):
        raise ValueError(f"groups has shape {np.shape(labels)}, and must hold one label per column.")
    return tuple(np.unique(np.asarray(labels), return_inverse=True)[1].tolist())
