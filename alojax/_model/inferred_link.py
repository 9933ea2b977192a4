"""The link of a user's loss that declares no mean, inferred from its slope ``g(y, z) = ∂loss/∂z``.

``μ(z)`` is the mean if ``g`` changes sign at ``y = μ(z)``. The candidates are z, exp(z) and sigmoid(z). A smoothed
quantile loss has no such change of sign, and is recognized because its slope depends only on ``z − μ⁻¹(y)``.
"""

from collections.abc import Callable

import jax
import numpy as np

from .._backend.arrays import Array, expit, to_numpy
from .._backend.choice import backend_for, running_on
from .._backend.precision import eps
from .._backend.rows import over_rows
from .._backend.snapshot import snapshot
from .._data.types import JaxFunction
from .links import Inferred, Link, Log, Logit, Undeclared

_Z = np.array([0.3, 0.8, 1.7])
"""The test points. They are positive, since a loss on the scale of y may take the logarithm of z."""
_STEP = 1e-3
_SIZES, _ROUNDING = np.geomspace(0.1, 10, 32), 100
_PLACEHOLDER = 0.7
"""The value used for a traced parameter of the loss. Such a parameter seldom changes the link."""


def inferred_link(fn: JaxFunction, call: Callable[..., Array], outputs: int | None, shared: int) -> Link:
    """The link of the loss ``call(fn, y, z, *shared)``, which has ``shared`` shared parameters.

    It is `Undeclared` if the mean is z, or if y and z differ in shape. A metric that needs a mean rejects the latter.
    """
    shape = () if outputs is None else (outputs,)
    try:
        taken = snapshot(fn, call, shape, shape, *[(shared,)] * (shared > 0))
    except (ValueError, AssertionError, RuntimeError):  # The loss rejects labels of this shape.
        return Undeclared()
    taken = jax.tree.map(_concrete, taken)
    # Give the outputs different values and steps, so that no symmetry cancels their slopes.
    direction = np.linspace(1, 2, outputs or 1)
    z, steps = np.outer(_Z, direction), np.array([-_STEP, _STEP])[:, None, None] * direction
    with jax.core.eval_context(), running_on(backend_for(needs_host=True)):

        def slopes(y: Array) -> Array:
            rows = [each.reshape(*each.shape[:-1], *shape) for each in (y, z)] + [np.zeros(shared)] * (shared > 0)
            found = over_rows(_slope_of_row, to_numpy(taken), *rows, axes=(len(shape), len(shape), 1)[: len(rows)])
            return found.reshape(steps.shape[0], *z.shape)

        if _is_centred((linear := slopes(z + steps)) @ direction):
            return Undeclared()
        # A softmax is stationary at y = exp(z) too. It is told apart because its slopes sum to 0.
        is_relative = np.all(np.abs(linear.sum(axis=-1)) < _STEP * np.abs(linear).sum(axis=-1))
        if _is_centred((logarithmic := slopes(np.exp(z + steps))) @ direction) and not is_relative:
            return Inferred(Log())
        # Between labels of 0 and 1, the expected slope is 0 where the probability of a 1 is g₀ / (g₀ − g₁).
        at_zero, at_one = slopes(1.0 * (steps > 0))
        if outputs is None and np.allclose(at_zero / (at_zero - at_one), expit(z), rtol=_STEP):
            return Inferred(Logit())
    # If the loss is undefined at the test points, nothing can be inferred.
    return Inferred(None) if np.isfinite([linear, logarithmic]).all() else Undeclared()


def is_shift_invariant(taken: JaxFunction, labels: tuple[int, ...], outputs: int) -> bool:
    """Whether a loss's slopes sum to 0 over the outputs, as a softmax's do.

    It is tested at random predictions of many sizes, with every class or, if a label is a vector, with random labels.
    """
    rng, rows = np.random.default_rng(0), max(outputs, len(_SIZES))
    y = rng.random((rows, *labels)) if labels else 1.0 * (np.arange(rows) % outputs)
    z = np.resize(_SIZES, rows)[:, None] * (rng.normal(size=(rows, outputs)) + rng.normal(size=(rows, 1)))
    with jax.core.eval_context(), running_on(backend_for(needs_host=True)):
        g = over_rows(_slope_of_row, to_numpy(jax.tree.map(_concrete, taken)), y, z, axes=(len(labels), 1))
    sizes = np.abs(g).sum(axis=1)
    return bool(np.all(np.abs(g.sum(axis=1)) < _ROUNDING * eps() * (sizes + np.median(sizes))))


def _is_centred(slopes: Array) -> bool:
    """Whether a candidate is the mean, from the slopes at a ``y`` just below it and at a ``y`` just above."""
    below, above = slopes
    changes_sign = np.all((below >= 0) & (above <= 0))
    return bool(changes_sign or (np.allclose(slopes, slopes[:, :1], rtol=_STEP / 10, atol=0) and np.all(below > above)))


def _concrete(leaf: Array) -> Array:
    return np.full(leaf.shape, _PLACEHOLDER) if isinstance(leaf, jax.core.Tracer) else leaf


def _slope_of_row(fn: JaxFunction, y: Array, z: Array, *shared: Array) -> Array:
    return jax.grad(fn, 1)(y, z, *shared)
