"""Newton's method on the host, for a design that is only multiplied by. JAX still evaluates the loss.

As in `sparse`, each step gives a sign to the support and to the columns that most violate optimality, and drops the
coordinates that would change sign. Where that fails to descend, the Hessian is damped towards its diagonal, for which
it cannot fail.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._batch import is_traced
from .._curvature.hosted import Hessian
from .._matrix_free import Hosted, checked_rows, host
from .._model import Model
from .._precision import LOST_DIGITS, by_precision, compiled, eps, working_dtype
from .._problem import Problem
from .._status import Status
from .face import Stepper
from .newton import cold_start, relative_size, safe_curvature, tolerance
from .sparse import TIE_MARGIN

_ITERATIONS = 300


class Terms(NamedTuple):
    """The loss at some predictions: its sum, its derivatives, `safe_curvature`, and the `relative_size` of a shift."""

    value: Any
    g: Any
    d: Any
    safe: Any
    size: Any


def terms_at(problem: Problem, z: np.ndarray, shift: Any = 0) -> Terms:
    found = _terms(_bare(problem), *(array.astype(working_dtype()) for array in np.broadcast_arrays(z, shift)))
    return Terms(*(np.asarray(array, np.float64) for array in found))


@compiled
def _terms(rows: Problem, z: Array, shift: Array) -> Terms:
    g, d = rows.derivatives(z)
    safe = d if rows.loss.quadratic else safe_curvature(rows, z, g, d)
    return Terms(rows.losses(z).sum(), g, d, safe, relative_size(rows, z, g, safe, shift))


_cold_start = compiled(cold_start)


def null_fit(problem: Problem) -> np.ndarray:
    """Zero coefficients and a fair intercept."""
    level = np.asarray(_cold_start(_bare(problem)), np.float64)
    return np.append(np.zeros(len(problem.design) - len(level)), level)


@np.errstate(all="ignore")
def solve_hosted(hosted: Hosted, start: np.ndarray | None = None) -> tuple[np.ndarray, Status]:
    """The optimum, from a nearby one if there is any."""
    descent = _Descent(hosted, start)
    for _ in range(_ITERATIONS):
        if not np.isfinite(descent.terms.value + descent.terms.g.sum() + descent.terms.d.sum()):
            return descent.theta, Status.NOT_FINITE
        if descent.advance():
            return descent.theta, Status.OK if descent.is_determined() else Status.SINGULAR
    return descent.theta, Status.NOT_CONVERGED


def in_given_terms(hosted: Hosted, theta: np.ndarray, status: Status) -> tuple[Array, Array, Array]:
    """The coefficients, intercept and status of a `Fit`."""
    theta = theta * (1 if status == Status.OK else np.nan)
    coef, intercept = (np.asarray(part, working_dtype()) for part in hosted.frame.coefficients(theta))
    return jax.device_put((coef, intercept, np.int32(status)))


def fit_hosted(model: Model, X: Any, y: Any, weights: Any, offset: Any) -> tuple[Array, Array, Array]:
    """The fields of `fit`'s result."""
    hosted = host(model, checked_rows(model, X, y, weights, offset))
    return in_given_terms(hosted, *solve_hosted(hosted))


def predict_sparse(fit: Any, X: Any, offset: Any) -> Array:
    """`Fit.predict` for checked arguments, also for a stack of fits."""
    if fit._kernel is not None or is_traced((fit, offset)):
        raise ValueError("A sparse X cannot go with a kernel, or with jit, vmap or grad. Pass X.toarray().")
    axis = fit.status.ndim
    coef = np.moveaxis(np.asarray(fit.coef), axis, 0)
    z = np.moveaxis((X @ coef.reshape(len(coef), -1)).reshape(X.shape[0], *coef.shape[1:]), 0, axis)
    return jax.device_put((z + np.expand_dims(fit.intercept, axis) + np.asarray(offset)).astype(working_dtype()))


def pulls_at(problem: Any, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a search: the size of the loss's gradient in each coordinate, and its standard deviation under no signal."""
    g = terms_at(problem, z).g
    return abs(problem.design @ g), np.sqrt(np.maximum(problem.design.squares(g**2), 0))


def curvatures(problem: Any) -> tuple[np.ndarray, np.ndarray]:
    """For a search: the diagonals of the loss's Hessian at the null model, and of the penalty's."""
    z = null_fit(problem) @ problem.design + problem.offset
    return problem.design.squares(terms_at(problem, z).safe), problem.form.diagonal(None)


def _bare(problem: Problem) -> Problem:
    """Without the columns of X, as compiled code can take it."""
    if problem.form is None:
        return problem
    design = np.zeros((int(problem.intercept), len(problem.y)), working_dtype())
    return problem.replace(design=design, form=None, strength=None)


def without_rows(hosted: Hosted, theta: np.ndarray, weights: np.ndarray) -> tuple[Hosted, np.ndarray]:
    """The problem under other weights, and the same predictions in its coordinates."""
    design = hosted.design.centred(weights) if hosted.problem.intercept else hosted.design
    theta = theta.copy()
    theta[-1] += theta @ (design.centre - hosted.design.centre)
    problem = hosted.problem.replace(design=design, weights=weights.astype(working_dtype()), ignored=weights == 0)
    return hosted._replace(problem=problem), theta


class _Descent:
    def __init__(self, hosted: Hosted, start: np.ndarray | None) -> None:
        self._design, self._problem, strength = hosted.design, _bare(hosted.problem), float(hosted.problem.strength)
        self._l1, self._l2 = strength * hosted.l1, strength * hosted.l2
        self._lengths = np.sqrt(np.maximum(self._design.squares(self._problem.weights), 0))
        self.theta = np.where(self._lengths > 0, null_fit(hosted.problem) if start is None else start, 0)
        self._z = self.theta @ self._design + np.asarray(self._problem.offset)
        self.terms = terms_at(self._problem, self._z)
        self._damping = 1.0 * (start is None and (self.terms.d < 1e-3 * self.terms.safe).any())
        self._size: Any = np.inf
        self._stepper = Stepper()

    def advance(self) -> bool:
        """Take a step. True if it proves optimality."""
        gradient = self._design @ self.terms.g + self._l2 * self.theta
        face, complete = self._face(gradient)
        if not face.any():
            return True
        point, l1, damping, (_, _, d, safe, _) = self.theta[face], self._l1[face], self._damping, self.terms
        signs = np.sign(np.where(point != 0, point, -gradient[face])) * (l1 > 0)
        slopes, design = gradient[face] + l1 * signs, self._design[face]
        # As in `newton`, damping also raises the curvature of flat rows. Negative curvature is left out.
        hessian = Hessian(design, np.maximum(d + min(damping, 1) * (safe - d), 0), self._l2[face])
        step, exact = self._stepper.step(hessian, damping, point, slopes, signs)
        length = self._search(face, step, step @ design, slopes @ step, l1 * signs)

        # The coefficients count as well as the predictions, which do not see all directions of a wide problem.
        lengths = self._lengths[face]
        moved = np.linalg.norm(lengths * step) / (np.linalg.norm(lengths * point) + np.linalg.norm(self._z) + 1e-300)
        size = np.maximum(self.terms.size, moved) if length else np.inf
        near, self._size = size < by_precision(1e-9, 1e-5) or self._size <= size < tolerance(), size
        self._damping = max(10 * damping, 1e-4) if length < 0.5 else damping / 8 * (damping > 1e-6 and not near)
        return bool(near and exact and complete and not damping and length == 1)

    def _search(self, face: np.ndarray, step: np.ndarray, shift: np.ndarray, slope: float, l1: np.ndarray) -> float:
        """Go as much of the step as lowers the objective, and return that share. ``l1`` has the signs of the face."""
        point, value = self.theta[face], self.terms.value
        rounding = 1e3 * eps() * abs(value)
        for length in 0.5 ** np.arange(12 if slope <= rounding else 0):
            terms = terms_at(self._problem, self._z + length * shift, shift)
            penalty = length * (l1 + self._l2[face] * (point + length * step / 2)) @ step
            if terms.value + penalty <= value + 1e-4 * length * slope + rounding:
                self.theta[face], self._z, self.terms = point + length * step, self._z + length * shift, terms
                return length
        return 0.0

    def is_determined(self) -> bool:
        """Whether the rows determine the coordinates that have no penalty."""
        free = (self._l1 + self._l2 == 0) & (self._lengths > 0)
        if not free.any():
            return True
        factor = Hessian(self._design[free], self.terms.d, np.zeros(free.sum())).factor()
        return factor is not None and factor.rank == free.sum() and factor.error < LOST_DIGITS

    def _face(self, gradient: np.ndarray) -> tuple[np.ndarray, bool]:
        """The support and the worst violators, and whether there are no others."""
        face = ((self.theta != 0) | (self._l1 == 0)) & (self._lengths > 0)
        excess = abs(gradient) - self._l1 * (1 + by_precision(*TIE_MARGIN))
        violators = np.flatnonzero(~face & (excess > 0) & (self._lengths > 0))
        count = max(32, int(face.sum()))
        face[violators[np.argsort(-excess[violators] / self._lengths[violators])[:count]]] = True
        return face, len(violators) <= count
