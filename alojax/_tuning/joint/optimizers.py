"""What proposes the steps of a descent: L-BFGS, or an optimizer of the user's from optax."""

import collections
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ..._backend.arrays import Array, as_jax
from ..._backend.precision import as_floats
from .objective import Objective, TrialWithSlope

_MEMORY = 10


class Optimizer(Protocol):
    def step(self, here: TrialWithSlope) -> np.ndarray:
        """The step to try next."""

    def reset(self) -> None:
        """Forget the earlier steps."""

    @property
    def is_quasi_newton(self) -> bool:
        """Whether it estimates the curvature from its steps."""


class Lbfgs:
    """L-BFGS, by the two-loop recursion of Nocedal (1980). With no history, its step is minus the slope."""

    is_quasi_newton = True

    def __init__(self) -> None:
        self._scale = 1.0
        self._last: TrialWithSlope | None = None
        self._pairs = collections.deque[tuple[np.ndarray, np.ndarray]](maxlen=_MEMORY)

    def reset(self) -> None:
        self._last = None
        self._pairs.clear()

    def restart(self, scale: float) -> None:
        """Keep the curvature for a slightly different objective. Without any, a step is ``−scale · slope``."""
        self._last, self._scale = None, scale

    def step(self, here: TrialWithSlope) -> np.ndarray:
        if self._last is not None:
            move, change = here.trial.position - self._last.trial.position, here.slope - self._last.slope
            # Scaling both changes nothing below, and keeps the products of a tiny risk's slopes from underflowing.
            if (size := abs(change).max()) > 0 and move @ (change / size) > 0:
                self._pairs.append((move / np.float64(size), change / np.float64(size)))
        self._last = here

        direction, shares = -here.slope.astype(np.float64), []
        for move, change in reversed(self._pairs):
            shares.append(move @ direction / (move @ change))
            direction -= shares[-1] * change
        if self._pairs:
            move, change = self._pairs[-1]
            direction *= move @ change / (change @ change)
        else:
            direction *= self._scale
        for (move, change), share in zip(self._pairs, reversed(shares), strict=True):
            direction += (share - change @ direction / (move @ change)) * move
        return direction.astype(here.slope.dtype)


class _CallsTheRisk(Exception):
    """Raised while tracing an optimizer that has a line search, which calls the objective."""


class FromOptax:
    """An optax optimizer, which is given the cost and its slope divided by ``unit``.

    Its update is compiled once. One with a line search runs eagerly instead, since the objective cannot be traced.
    """

    def __init__(self, optimizer: Any, objective: Objective, unit: float) -> None:
        import optax  # slow to import

        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(f"optimizer is {optimizer!r}, and must be one from optax, such as optax.adam(0.1).")
        self._optimizer, self._objective, self._unit = optax.with_extra_args_support(optimizer), objective, unit
        position = as_jax(objective.space.zero())
        self._compiled = jax.jit(functools.partial(self._update, _untraceable))
        try:
            self._first = jax.jit(self._optimizer.init)(position)
            self._compiled.trace(position, as_floats(1), position, self._first)
            self._searches = False
        except _CallsTheRisk:
            self._searches = True
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"The optimizer cannot update a plain vector from its gradient and value ({error}). Give one that "
                "can, such as optax.adam(0.1), or write a loop of your own around alo."
            ) from error
        self._state: Any = self._first

    def reset(self) -> None:
        self._state = self._first

    @property
    def is_quasi_newton(self) -> bool:
        import optax

        def is_memory(node: object) -> bool:
            return isinstance(node, optax.ScaleByLBFGSState)

        return any(map(is_memory, jax.tree.leaves(self._state, is_leaf=is_memory)))

    def step(self, here: TrialWithSlope) -> np.ndarray:
        given = (here.trial.position, *self._scaled(here), self._state)
        if self._searches:
            with jax.disable_jit():
                update, self._state = self._update(self._risk_near(here), *jax.tree.map(as_jax, given))
        else:
            update, self._state = self._compiled(*given)
        return np.asarray(update)

    def _update(self, risk: Callable[[Array], Array], position: Array, value: Array, slope: Array, state: Any) -> Any:
        return self._optimizer.update(slope, state, position, value=value, grad=slope, value_fn=risk)

    def _risk_near(self, here: TrialWithSlope) -> Callable[[Array], Array]:
        """The objective as a function that JAX can differentiate at concrete positions."""

        def cost_and_slope(position: Array) -> tuple[jax.Array, jax.Array]:
            with jax.disable_jit(False), jax.core.eval_context():
                return jax.tree.map(as_jax, self._scaled(self._objective.at(np.asarray(position), here.solution)))

        @jax.custom_jvp
        def cost(position: Array) -> jax.Array:
            return cost_and_slope(position)[0]

        @cost.defjvp
        def _(positions: tuple[Array], changes: tuple[Array]) -> tuple[jax.Array, jax.Array]:
            value, slope = cost_and_slope(*positions)
            return value, jnp.vdot(slope, changes[0])

        return lambda position: cost(position)

    def _scaled(self, found: TrialWithSlope) -> tuple[np.ndarray, np.ndarray]:
        return as_floats(found.trial.cost / self._unit), as_floats(found.slope / self._unit)


def _untraceable(position: Array) -> Array:
    raise _CallsTheRisk
