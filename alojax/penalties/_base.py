"""What the engine asks of a penalty: its strength, and which of a few forms its ``R`` takes.

Solvers and fast paths look at the form, never at the class that the user wrote. A form is a function of all the
coordinates ``theta``, which are the coefficients followed by the intercept, and so on for each output.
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
from .._names import values_in
from .._stored import Stored
from ._terms import Magnitudes, Term

WORKING_COLUMNS = 4096
"""The most columns that can be nonzero under a group or sorted penalty."""


class Form(eqx.Module):
    """A penalty at strength 1."""

    quadratic: ClassVar[bool] = True
    """Whether the smooth part has a constant Hessian."""
    stiff: ClassVar[bool] = False
    """Whether its Hessian dwarfs the loss's in some directions, so that its rounding could swamp the others."""

    @abc.abstractmethod
    def smooth(self, theta: Array) -> Array:
        """The value, without any ℓ1 term."""

    @abc.abstractmethod
    def hessian(self, theta: Array) -> Array:
        """The Hessian of the smooth part."""

    def value(self, theta: Array) -> Array:
        return self.smooth(theta)

    def gradient(self, theta: Array) -> Array:
        """The gradient of the smooth part."""
        return jax.grad(self.smooth)(theta)

    def remainder(self, theta: Array, step: Array) -> Array:
        """The gradient at the end of a step, less what the Hessian at its start foresees."""
        return self.gradient(theta + step) - sum(jax.jvp(self.gradient, (theta,), (step,)))

    def widened(self, outputs: int) -> "Form":
        """The same penalty on the coefficients of several outputs."""
        return Repeated(self, outputs)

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
    outputs: int | None = eqx.field(static=True, default=None)
    quadratic: ClassVar[bool] = False

    def smooth(self, theta: Array) -> Array:
        coef = coefficients_of(theta, self.columns, self.outputs)
        return call_for_scalar(self.fn, "penalty", "Sum it over the coefficients.", coef)

    def widened(self, outputs: int) -> Form:
        return General(self.fn, self.columns, outputs)

    def hessian(self, theta: Array) -> Array:
        return jax.hessian(self.smooth)(theta)


class Added(Form):
    """A weighted sum of smooth forms that are not all quadratic."""

    weights: tuple[Array, ...]
    parts: tuple[Form, ...]
    quadratic: ClassVar[bool] = False

    def smooth(self, theta: Array) -> Array:
        return jnp.stack(self.weights) @ jnp.stack([part.smooth(theta) for part in self.parts])

    def hessian(self, theta: Array) -> Array:
        return jax.hessian(self.smooth)(theta)

    def widened(self, outputs: int) -> Form:
        return Added(self.weights, tuple(part.widened(outputs) for part in self.parts))


class Repeated(Form):
    """The sum of a quadratic form over the outputs."""

    each: Form
    outputs: int = eqx.field(static=True)

    def smooth(self, theta: Array) -> Array:
        return jax.vmap(self.each.smooth)(theta.reshape(self.outputs, -1)).sum()

    def hessian(self, theta: Array) -> Array:
        return jnp.kron(jnp.eye(self.outputs), self.each.hessian(theta[: len(theta) // self.outputs]))

    def diagonal(self, theta: Array) -> Array:
        return jnp.tile(self.each.diagonal(theta[: len(theta) // self.outputs]), self.outputs)


class Structured(Form):
    """A smooth form plus ``term(matrix @ coef)``, where ``term`` is known by its prox. Usually there is no matrix."""

    rest: Form
    term: Term
    matrix: Array | None
    columns: int = eqx.field(static=True)
    outputs: int | None = eqx.field(static=True, default=None)
    quadratic: ClassVar[bool] = False

    def arguments(self, theta: Array) -> Array:
        """What the term is a function of."""
        coef = coefficients_of(theta, self.columns, self.outputs)
        return coef if self.matrix is None else self.matrix @ coef

    def spread(self, forces: Array, size: int) -> Array:
        """The transpose of `arguments`, for so many coordinates."""
        return jax.linear_transpose(self.arguments, jnp.zeros(size))(forces)[0]

    def smooth(self, theta: Array) -> Array:
        return self.rest.smooth(theta)

    def hessian(self, theta: Array) -> Array:
        return self.rest.hessian(theta)

    def diagonal(self, theta: Array) -> Array:
        return self.rest.diagonal(theta)

    def value(self, theta: Array) -> Array:
        return self.rest.smooth(theta) + self.term.value(self.arguments(theta))

    def widened(self, outputs: int) -> Form:
        return Structured(self.rest.widened(outputs), self.term, self.matrix, self.columns, outputs)


def structured(term: Term, columns: int, intercept: bool, matrix: Array | None = None) -> Structured:
    """The form of a term alone."""
    return Structured(Diagonal(jnp.zeros(columns + intercept)), term, matrix, columns)


def without_shortcuts(form: Form, columns: int) -> Form:
    """An ℓ1 penalty as any other that has a prox."""
    return Structured(form.ridge, Magnitudes(form.l1[:columns]), None, columns) if isinstance(form, Sparse) else form


def coefficients_of(theta: Array, columns: int, outputs: int | None) -> Array:
    """(columns,) or (columns, outputs)."""
    return theta[:columns] if outputs is None else theta.reshape(outputs, -1)[:, :columns].T


class Penalty(Stored):
    """``strength · R(coef)``. Penalties add with ``+``."""

    strength: Array = hyperparameter(NONNEGATIVE)

    @property
    def has_strength(self) -> bool:
        """Whether the strength changes the fit."""
        return True

    @property
    def kink(self) -> str | None:
        """The kind of its non-smooth term, if it has one, which decides what it can be added to."""
        return None

    @property
    def selects(self) -> bool:
        """Whether it is a norm that sets coefficients to 0, with no ridge mixed in."""
        return False

    @property
    def summands(self) -> tuple["Penalty", ...]:
        """The parts of a sum, or the penalty itself."""
        return (self,)

    def __eq__(self, other: object) -> Any:
        # SelectFromModel keeps every nonzero coefficient of an estimator if its penalty == "l1", and else only half.
        return other == "l1" and self.selects if isinstance(other, str) else super().__eq__(other)

    __hash__ = Stored.__hash__

    def __add__(self, other: Any) -> "Penalty":
        from ._sum import add  # which is built on this module

        return add(self, other)

    def __radd__(self, other: Any) -> "Penalty":
        return self if isinstance(other, int) and other == 0 else self + other

    @abc.abstractmethod
    def form(self, columns: int, intercept: bool) -> Form:
        """``R`` for a design with this many columns. Raises if the penalty was made for another number."""

    def check(self) -> None:
        """Raise for concrete values that the hyperparameters' domains alone do not rule out."""

    def is_consistent(self) -> Any:
        """The same check, for traced values."""
        return True

    def check_shape(self, columns: int, outputs: int) -> None:
        """Raise if the penalty was made for another number of coefficients in all."""


def as_column_groups(labels: Any) -> tuple[int, ...]:
    """Each column's group, numbered in the sorted order of the labels."""
    labels = values_in(labels)
    if np.ndim(labels) != 1 or not len(labels):
        raise ValueError(f"groups has shape {np.shape(labels)}, and must hold one label per column.")
    return tuple(np.unique(np.asarray(labels), return_inverse=True)[1].tolist())
