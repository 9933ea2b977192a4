"""The link of a user's loss that declares no mean, read off its slope ``g(y, z) = ∂loss/∂z``.

A prediction ``z`` stands for ``μ(z)`` if ``g`` changes sign at ``y = μ(z)``. A smoothed quantile's does not, but it
depends only on the distance from ``z`` to the link of ``y``, which shows the scale as well.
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
"""Positive, since a loss on the scale of y may take the logarithm of z."""
_STEP = 1e-3
_SIZES, _ROUNDING = np.geomspace(0.1, 10, 32), 100
_STAND_IN = 0.7
"""For a traced parameter, whose value is hidden, and seldom changes the link."""


def inferred_link(fn: JaxFunction, call: Callable[..., Array], outputs: int | None, shared: int) -> Link:
    """For a loss with a label for each output, and so many shared parameters. ``call(fn, y, z, *shared)`` is a row's.

    Any other loss has no ``y`` to compare ``z`` with, so whatever reads a mean refuses it by its shapes.
    """
    shape = () if outputs is None else (outputs,)
    try:
        taken = snapshot(fn, call, shape, shape, *[(shared,)] * (shared > 0))
    except (ValueError, AssertionError, RuntimeError):  # It refuses labels of this shape.
        return Undeclared()
    taken = jax.tree.map(_concrete, taken)
    # Unequal outputs move by unequal steps, so that no symmetry cancels their slopes.
    direction = np.linspace(1, 2, outputs or 1)
    z, steps = np.outer(_Z, direction), np.array([-_STEP, _STEP])[:, None, None] * direction
    with jax.core.eval_context(), running_on(backend_for(needs_host=True)):

        def slopes(y: Array) -> Array:
            rows = [each.reshape(*each.shape[:-1], *shape) for each in (y, z)] + [np.zeros(shared)] * (shared > 0)
            found = over_rows(_slope_of_row, to_numpy(taken), *rows, axes=(len(shape), len(shape), 1)[: len(rows)])
            return found.reshape(steps.shape[0], *z.shape)

        if _is_centred((linear := slopes(z + steps)) @ direction):
            return Undeclared()
        # A softmax is stationary at exp(z) too, but reads only the differences between its outputs.
        is_relative = np.all(np.abs(linear.sum(axis=-1)) < _STEP * np.abs(linear).sum(axis=-1))
        if _is_centred((logarithmic := slopes(np.exp(z + steps))) @ direction) and not is_relative:
            return Inferred(Log())
        # Between labels of 0 and 1, the expected slope is 0 where the probability of a 1 is g₀ / (g₀ − g₁).
        at_zero, at_one = slopes(1.0 * (steps > 0))
        if outputs is None and np.allclose(at_zero / (at_zero - at_one), expit(z), rtol=_STEP):
            return Inferred(Logit())
    # A loss that is undefined on these labels shows nothing.
    return Inferred(None) if np.isfinite([linear, logarithmic]).all() else Undeclared()


def is_shift_invariant(taken: JaxFunction, labels: tuple[int, ...], outputs: int) -> bool:
    """Whether the slopes of a loss's snapshot sum to 0 over the outputs, as a softmax's do.

    That is tried for every class, or for random labels of another shape, and at predictions of many sizes.
    """
    rng, rows = np.random.default_rng(0), max(outputs, len(_SIZES))
    y = rng.random((rows, *labels)) if labels else 1.0 * (np.arange(rows) % outputs)
    z = np.resize(_SIZES, rows)[:, None] * (rng.normal(size=(rows, outputs)) + rng.normal(size=(rows, 1)))
    with jax.core.eval_context(), running_on(backend_for(needs_host=True)):
        g = over_rows(_slope_of_row, to_numpy(jax.tree.map(_concrete, taken)), y, z, axes=(len(labels), 1))
    sizes = np.abs(g).sum(axis=1)
    return bool(np.all(np.abs(g.sum(axis=1)) < _ROUNDING * eps() * (sizes + np.median(sizes))))


def _is_centred(slopes: Array) -> bool:
    """From the slopes at a ``y`` just below each candidate mean, and at one just above."""
    below, above = slopes
    changes_sign = np.all((below >= 0) & (above <= 0))
    return bool(changes_sign or (np.allclose(slopes, slopes[:, :1], rtol=_STEP / 10, atol=0) and np.all(below > above)))


def _concrete(leaf: Array) -> Array:
    return np.full(leaf.shape, _STAND_IN) if isinstance(leaf, jax.core.Tracer) else leaf


def _slope_of_row(fn: JaxFunction, y: Array, z: Array, *shared: Array) -> Array:
    return jax.grad(fn, 1)(y, z, *shared)
