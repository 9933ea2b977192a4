"""The link of a user's loss that declares no mean, read off its slope ``g(y, z) = ∂loss/∂z``.

A prediction ``z`` stands for ``μ(z)`` if ``g`` changes sign at ``y = μ(z)``. A smoothed quantile's does not, but it
depends only on the distance from ``z`` to the link of ``y``, which shows the scale as well.
"""

from collections.abc import Callable

import jax
import numpy as np

from .._backend.arrays import Array, expit, to_numpy
from .._backend.choice import backend_for, running_on
from .._backend.rows import over_rows
from .._backend.snapshot import snapshot
from .._data.types import JaxFunction
from .links import Inferred, Link, Log, Logit, Undeclared

_Z = np.array([0.3, 0.8, 1.7])
"""Positive, since a loss on the scale of y may take the logarithm of z."""
_STEP = 1e-3
_STAND_IN = 0.7
"""For a traced parameter, whose value is hidden, and seldom changes the link."""


def inferred_link(fn: JaxFunction, call: Callable[..., Array], shared: int) -> Link:
    """For a loss of one output and so many shared parameters. ``call(fn, y, z, *shared)`` evaluates it on one row."""
    try:
        taken = snapshot(fn, call, (), (), *[(shared,)] * (shared > 0))
    except Exception:  # It takes several labels, or has a fault that the call's checks report.
        return Undeclared()
    taken = jax.tree.map(_concrete, taken)
    with jax.core.eval_context(), running_on(backend_for(needs_host=True)):

        def slope(y: Array) -> Array:
            start = [np.zeros(shared)] * (shared > 0)
            return over_rows(_slope_of_row, to_numpy(taken), y, _Z, *start, axes=(0, 0, 1)[: 2 + len(start)])

        steps = np.array([-_STEP, _STEP])[:, None]
        if _is_centred(linear := slope(_Z + steps)):
            return Undeclared()
        if _is_centred(logarithmic := slope(np.exp(_Z + steps))):
            return Inferred(Log())
        # Between labels of 0 and 1, the expected slope is 0 where the probability of a 1 is g₀ / (g₀ − g₁).
        at_zero, at_one = slope(np.array([[0.0], [1.0]]))
        if np.allclose(at_zero / (at_zero - at_one), expit(_Z), rtol=_STEP):
            return Inferred(Logit())
    # A loss that is undefined on these labels shows nothing.
    return Inferred(None) if np.isfinite([linear, logarithmic]).all() else Undeclared()


def _is_centred(slopes: Array) -> bool:
    """From the slopes at a ``y`` just below each candidate mean, and at one just above."""
    below, above = slopes
    changes_sign = np.all((below >= 0) & (above <= 0))
    return bool(changes_sign or (np.allclose(slopes, slopes[:, :1], rtol=_STEP / 10, atol=0) and np.all(below > above)))


def _concrete(leaf: Array) -> Array:
    return np.full(leaf.shape, _STAND_IN) if isinstance(leaf, jax.core.Tracer) else leaf


def _slope_of_row(fn: JaxFunction, y: Array, z: Array, *shared: Array) -> Array:
    return jax.grad(fn, 1)(y, z, *shared)
