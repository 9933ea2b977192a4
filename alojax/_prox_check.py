"""Whether a prox that the user supplied is the prox of its function, and whether JAX differentiates it rightly."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._batch import is_traced, opaque
from ._loss import Loss
from ._precision import by_precision, compiled
from .penalties._base import Penalty

Prox = Callable[[Array, Array], Array]

_FAULTS = (
    "returns NaN or infinity. Guard any division by a norm that may be 0.",
    "is not the prox of its function: other points have a lower t·fn(b) + ‖b − v‖²/2. Check how it uses t.",
    "has a derivative that is NaN or infinite. Mask the argument of a square root or norm, and not only its result.",
    "has a derivative by JAX that differs from its finite differences. A search such as bisection passes no derivative "
    "on: finish it with a step in closed form.",
    "has a derivative that is not symmetric with eigenvalues from 0 to 1, so it is not the prox of a convex function.",
)
_STEPS = np.array([0.03, 0.3, 1.7, 30.0])


def check_proxes(loss: Loss, penalty: Penalty | None, y: Array, shape: tuple[int, ...]) -> None:
    """Raise, saying what is wrong, if a supplied prox fails at some probes. ``shape`` is that of the coefficients."""
    for role, supplied in _supplied(loss, penalty).items():
        found = _probed(supplied, y, shape)
        if not is_traced(found) and found.any():
            raise ValueError(f"The {role}'s prox {_FAULTS[int(np.argmax(found))]}")


def proxes_pass(loss: Loss, penalty: Penalty | None, y: Array, shape: tuple[int, ...]) -> list[Array]:
    """The same checks, for traced values."""
    return [~opaque(_probed, supplied, y, shape).any() for supplied in _supplied(loss, penalty).values()]


def derivative_faults(prox: Prox, v: Array, t: Array, scale: Array) -> Array:
    """The last three of the faults, at one point around which ``prox`` changes over lengths of ``scale``."""
    a, b = (jnp.asarray(draw, v.dtype) for draw in np.random.default_rng(1).normal(size=(2, *v.shape)))
    here, derivative = jax.linearize(lambda v: prox(v, t), v)
    along_a, along_b, margin = derivative(a), derivative(b), by_precision(1e-4, 3e-2) * jnp.sum(a**2) ** 0.5
    steps = by_precision(1e-7, 1e-3) * scale * jnp.array([1.0, -1.0])
    differences = lax.map(lambda step: (prox(v + step * a, t) - here) / step, steps)
    # A kink may lie just to one side of an entry.
    mismatch = abs(differences - along_a).min(axis=0)
    proper = (abs(jnp.sum(a * along_b - b * along_a)) < margin) & (jnp.sum(along_a * (along_a - a)) < margin)
    return ~jnp.stack([jnp.isfinite(along_a + along_b).all(), jnp.sum(mismatch**2) ** 0.5 < margin, proper])


def _supplied(loss: Loss, penalty: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"loss": loss} if loss.supplied_prox else {}
    parts = () if penalty is None else penalty.summands
    own = [part for part in parts if part.kink == "supplied"]
    return found | ({"penalty": own[0]} if own else {})


@compiled
def _probed(supplied: Any, y: Array, shape: tuple[int, ...]) -> Array:
    if isinstance(supplied, Loss):
        labels = y[np.linspace(0, len(y) - 1, 32).astype(int)]
        centre, scale = labels, 1 + abs(labels).max()

        def value(z: Array) -> Array:
            return jax.vmap(supplied)(labels, z).sum()

        def prox(v: Array, t: Array) -> Array:
            return jax.vmap(supplied.proximal, (0, 0, None))(labels, v, t)

    else:
        term = supplied.form(shape[0], False).term
        value, prox, centre, scale = term.value, term.prox, jnp.zeros(shape), jnp.ones(())

    def at(probe: tuple[Array, Array]) -> Array:
        v, t = centre + probe[0], probe[1]
        b = prox(v, t)
        # Other values of the prox are feasible, even if the function is a constraint.
        rivals = lax.map(lambda factor: prox(v, t * factor), jnp.array([1.0, 0.5, 0.9, 1.1, 2.0]))
        rivals = jnp.concatenate([rivals, prox(b + 0.1 * (v - b), 0.001 * t)[None], prox(0.9 * b, 0.001 * t)[None]])
        costs = lax.map(lambda rival: t * value(rival) + jnp.sum((rival - v) ** 2) / 2, rivals)
        beaten = (costs < costs[0] - by_precision(1e-7, 1e-3) * abs(costs[0])).any()
        return jnp.concatenate([jnp.stack([~jnp.isfinite(b).all(), beaten]), derivative_faults(prox, v, t, scale)])

    draws = np.random.default_rng(0).normal(size=(len(_STEPS), *centre.shape)).astype(y.dtype)
    return lax.map(at, (draws, _STEPS.astype(y.dtype))).any(axis=0)
