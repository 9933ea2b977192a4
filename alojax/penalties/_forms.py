"""The mathematical forms of a penalty's ``R``. Solvers dispatch on the form, never on the penalty's class.

A form is a function of the coordinates ``theta``: the coefficients and then the intercept, for each output in turn. A
smooth form also accepts a batch of them.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from .._backend.arrays import Array, dot, xp
from .._backend.lapack import diagonal_of, plus_diagonal
from .._backend.rows import over_rows
from .._backend.tree import Tree, static
from ._terms import L1Norm, Term

WORKING_COLUMNS = 4096
"""The most columns that can be nonzero under a group or sorted penalty."""


class Form(Tree, abc.ABC):
    """A penalty at strength 1. Its derivatives are those of its smooth part."""

    quadratic: ClassVar[bool] = True
    """Whether the smooth part has a constant Hessian."""
    stiff: ClassVar[bool] = False
    """Whether its Hessian is so large in some directions that its rounding error could swamp the loss's."""

    @abc.abstractmethod
    def smooth(self, theta: Array) -> Array:
        """The value, without any term that has a kink."""

    @abc.abstractmethod
    def gradient(self, theta: Array) -> Array: ...

    @abc.abstractmethod
    def hessian_times(self, theta: Array, directions: Array) -> Array: ...

    def value(self, theta: Array) -> Array:
        return self.smooth(theta)

    def hessian(self, theta: Array) -> Array:
        return self.hessian_times(theta, xp.eye(len(theta)))

    def added_to(self, matrix: Array, theta: Array, strength: Array) -> Array:
        """``matrix + strength · hessian(theta)``. It may overwrite ``matrix``."""
        return matrix + (strength * self.hessian(theta)).astype(matrix.dtype)

    def diagonal(self, theta: Array) -> Array:
        """The diagonal of the Hessian."""
        return xp.diag(self.hessian(theta))

    def hessian_in(self, theta: Array, basis: Array) -> Array:
        """The Hessian in the directions that are the rows of ``basis``."""
        return self.hessian_times(theta, basis) @ basis.T

    def remainder(self, theta: Array, step: Array) -> Array:
        """The error of the linearized gradient: ``∇R(θ + step) − ∇R(θ) − ∇²R(θ)·step``."""
        return self.gradient(theta + step) - self.gradient(theta) - self.hessian_times(theta, step)

    def for_outputs(self, outputs: int) -> "Form":
        """The same penalty on the coefficients of several outputs."""
        return Repeated(self, outputs)


class Diagonal(Form):
    """``Σ l2·θ²/2 + slope·θ``. ``free`` lists the coordinates at which ``l2`` may be 0 for every strength.

    Before `for_outputs` is called, ``l2`` may have a row for each output.
    """

    l2: Array
    slope: Array | None = None
    free: tuple[int, ...] = static(default=())

    def smooth(self, theta: Array) -> Array:
        value = dot(self.l2 * theta, theta) / 2
        return value if self.slope is None else value + theta @ self.slope

    def gradient(self, theta: Array) -> Array:
        return self.l2 * theta if self.slope is None else self.l2 * theta + self.slope

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        return self.l2 * directions

    def added_to(self, matrix: Array, theta: Array, strength: Array) -> Array:
        return plus_diagonal(matrix, strength * self.l2)

    def diagonal(self, theta: Array) -> Array:
        return self.l2

    def for_outputs(self, outputs: int) -> Form:
        return Diagonal(self.l2.ravel()) if self.l2.ndim == 2 else Repeated(self, outputs)


class Dense(Form):
    """``θᵀMθ/2 + slope·θ`` for a symmetric ``M``. In a `Batch`, it may have a leading axis and no slope."""

    matrix: Array
    slope: Array | None = None

    def smooth(self, theta: Array) -> Array:
        value = xp.vecdot(self.hessian_times(theta, theta), theta) / 2
        return value if self.slope is None else value + theta @ self.slope

    def gradient(self, theta: Array) -> Array:
        product = self.hessian_times(theta, theta)
        return product if self.slope is None else product + self.slope

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        return directions @ self.matrix if self.matrix.ndim == 2 else (directions[:, None] @ self.matrix)[:, 0]

    def diagonal(self, theta: Array) -> Array:
        return diagonal_of(self.matrix)

    def hessian(self, theta: Array) -> Array:
        return self.matrix


class General(Form):
    """The user's smooth function of the first ``columns`` coordinates of each output."""

    fn: Callable[..., Any]
    columns: int = static()
    outputs: int | None = static(default=None)
    quadratic = False

    def smooth(self, theta: Array) -> Array:
        return over_rows(_expansion, self, theta, theta, axes=(1, 1), whole=True)[0]

    def gradient(self, theta: Array) -> Array:
        return over_rows(_expansion, self, theta, theta, axes=(1, 1), whole=True)[1]

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        return over_rows(_expansion, self, theta, directions, axes=(1, 1), whole=True)[2]

    def for_outputs(self, outputs: int) -> Form:
        return General(self.fn, self.columns, outputs)


def _expansion(form: General, theta: Array, direction: Array) -> tuple[Array, Array, Array]:
    def value(theta: Array) -> Array:
        coef = coefficients_of(theta, form.columns, form.outputs)
        return form.fn(coef if form.outputs else coef[:, 0])

    (here, gradient), (_, change) = jax.jvp(jax.value_and_grad(value), (jnp.asarray(theta),), (jnp.asarray(direction),))
    return here, gradient, change


class Added(Form):
    """A weighted sum of smooth forms that are not all quadratic."""

    weights: tuple[Array, ...]
    parts: tuple[Form, ...]
    quadratic = False

    def smooth(self, theta: Array) -> Array:
        return self._sum([part.smooth(theta) for part in self.parts])

    def gradient(self, theta: Array) -> Array:
        return self._sum([part.gradient(theta) for part in self.parts])

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        return self._sum([part.hessian_times(theta, directions) for part in self.parts])

    def for_outputs(self, outputs: int) -> Form:
        return Added(self.weights, tuple(part.for_outputs(outputs) for part in self.parts))

    def _sum(self, terms: list[Array]) -> Array:
        return xp.stack(terms, axis=-1) @ xp.stack(self.weights)


class Repeated(Form):
    """The sum of a quadratic form over the outputs."""

    each: Form
    outputs: int = static()

    def smooth(self, theta: Array) -> Array:
        return self.each.smooth(self._by_output(theta)).sum(axis=-1)

    def gradient(self, theta: Array) -> Array:
        return self.each.gradient(self._by_output(theta)).reshape(theta.shape)

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        return self.each.hessian_times(self._by_output(theta), self._by_output(directions)).reshape(directions.shape)

    def hessian(self, theta: Array) -> Array:
        return xp.kron(xp.eye(self.outputs), self.each.hessian(self._by_output(theta)[0]))

    def diagonal(self, theta: Array) -> Array:
        return xp.tile(self.each.diagonal(self._by_output(theta)[0]), self.outputs)

    def _by_output(self, theta: Array) -> Array:
        return theta.reshape(*theta.shape[:-1], self.outputs, theta.shape[-1] // self.outputs)


class Nonsmooth(Form):
    """A smooth form, the ``rest``, plus a term with kinks."""

    rest: Form

    def smooth(self, theta: Array) -> Array:
        return self.rest.smooth(theta)

    def gradient(self, theta: Array) -> Array:
        return self.rest.gradient(theta)

    def hessian_times(self, theta: Array, directions: Array) -> Array:
        return self.rest.hessian_times(theta, directions)

    def diagonal(self, theta: Array) -> Array:
        return self.rest.diagonal(theta)


class L1(Nonsmooth):
    """``Σ l1·|θ|`` plus a diagonal quadratic, which is 0 unless ``has_ridge``."""

    rest: Diagonal
    l1: Array
    has_ridge: bool = static()

    def value(self, theta: Array) -> Array:
        return self.rest.smooth(theta) + dot(xp.abs(theta), self.l1)


class LeastL1(Nonsmooth):
    """The limit of a lasso as its strength falls to 0."""

    rest: L1
    quadratic = False


class Structured(Nonsmooth):
    """A smooth form plus ``term(matrix @ coef)``, where ``term`` is known by its prox. Usually there is no matrix."""

    term: Term
    matrix: Array | None
    columns: int = static()
    outputs: int | None = static(default=None)
    quadratic = False

    def arguments(self, theta: Array) -> Array:
        """(..., terms, outputs). The argument of the term: ``matrix @ coef``, or ``coef``."""
        coef = coefficients_of(theta, self.columns, self.outputs)
        if self.matrix is None:
            return coef
        return (coef.mT.reshape(-1, self.columns) @ self.matrix.T).reshape(*coef.mT.shape[:-1], -1).mT

    def transposed(self, values: Array, size: int) -> Array:
        """The transpose of `arguments`, for a ``theta`` of length ``size``."""
        each = values.mT.reshape(-1, values.shape[-2])
        each = each if self.matrix is None else each @ self.matrix
        intercepts = xp.zeros((len(each), size // (self.outputs or 1) - self.columns))
        return xp.concatenate([each, intercepts], axis=1).reshape(*values.shape[:-2], size)

    def value(self, theta: Array) -> Array:
        return self.rest.smooth(theta) + self.term.value(self.arguments(theta))

    def for_outputs(self, outputs: int) -> Form:
        return Structured(self.rest.for_outputs(outputs), self.term, self.matrix, self.columns, outputs)


def structured(term: Term, columns: int, intercept: bool, matrix: Array | None = None) -> Structured:
    """The form of a term alone."""
    return Structured(Diagonal(xp.zeros(columns + intercept)), term, matrix, columns)


def as_structured(form: Form, columns: int) -> Form:
    """An `L1` form as a `Structured` one, for the solvers that use a prox. Other forms are unchanged."""
    if not isinstance(form, L1):
        return form
    return Structured(form.rest, L1Norm(form.l1.T[:columns]), None, columns)


def coefficients_of(theta: Array, columns: int, outputs: int | None) -> Array:
    """(..., columns, outputs). The coefficients in ``theta``, without the intercepts."""
    each = theta.reshape(*theta.shape[:-1], outputs or 1, theta.shape[-1] // (outputs or 1))
    return each[..., :columns].mT
