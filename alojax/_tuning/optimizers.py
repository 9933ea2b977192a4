"""What proposes the steps of a descent: L-BFGS, or an optimizer of the user's from optax."""

import collections
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array, as_jax
from .._backend.precision import as_floats
from .objective import Evaluation, Objective

_MEMORY = 10


class Optimizer(Protocol):
    def step(self, here: Evaluation) -> np.ndarray:
        """The step to try next."""

    def reset(self) -> None:
        """Forget the earlier steps."""

    @property
    def is_quasi_newton(self) -> bool:
        """Whether it estimates the curvature from its steps."""


class Lbfgs:
    """The two-loop recursion of Nocedal (1980). With nothing to remember, its step is the slope's opposite."""

    is_quasi_newton = True

    def __init__(self) -> None:
        self._last: Evaluation | None = None
        self._pairs = collections.deque[tuple[np.ndarray, np.ndarray]](maxlen=_MEMORY)

    def reset(self) -> None:
        self._last = None
        self._pairs.clear()

    def step(self, here: Evaluation) -> np.ndarray:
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
        for (move, change), share in zip(self._pairs, reversed(shares), strict=True):
            direction += (share - change @ direction / (move @ change)) * move
        return direction.astype(here.slope.dtype)


class FromOptax:
    """It sees the risk in units of ``unit``.

    It runs one operation at a time, so that a line search within it can call the objective, which is not traced.
    """

    def __init__(self, optimizer: Any, objective: Objective, unit: float) -> None:
        import optax  # slow to import

        self._optimizer, self._objective, self._unit = optax.with_extra_args_support(optimizer), objective, unit
        self._state: Any = None

    def reset(self) -> None:
        self._state = None

    @property
    def is_quasi_newton(self) -> bool:
        import optax

        def is_memory(node: object) -> bool:
            return isinstance(node, optax.ScaleByLBFGSState)

        return any(map(is_memory, jax.tree.leaves(self._state, is_leaf=is_memory)))

    def step(self, here: Evaluation) -> np.ndarray:
        def cost_and_slope(position: Array) -> tuple[jax.Array, jax.Array]:
            with jax.disable_jit(False), jax.core.eval_context():
                return self._scaled(self._objective.at(np.asarray(position), here.solution))

        @jax.custom_jvp
        def cost(position: Array) -> jax.Array:
            return cost_and_slope(position)[0]

        @cost.defjvp
        def _(positions: tuple[Array], changes: tuple[Array]) -> tuple[jax.Array, jax.Array]:
            value, slope = cost_and_slope(*positions)
            return value, jnp.vdot(slope, changes[0])

        position, (value, slope) = as_jax(here.trial.position), self._scaled(here)
        with jax.disable_jit():
            state = self._optimizer.init(position) if self._state is None else self._state
            update, self._state = self._optimizer.update(
                slope, state, position, value=value, grad=slope, value_fn=lambda position: cost(position)
            )
        return np.asarray(update)

    def _scaled(self, found: Evaluation) -> tuple[jax.Array, jax.Array]:
        return as_jax(as_floats(found.trial.cost / self._unit)), as_jax(found.slope / self._unit)
