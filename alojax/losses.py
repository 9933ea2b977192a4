"""Losses: functions of one row's label ``y`` and linear prediction ``z``.

Any JAX function ``(y, z)`` that returns a scalar is a loss too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from . import _domain, _function, _loss

__all__ = ["Custom", "Gamma", "Huber", "Logistic", "NegativeBinomial", "Poisson", "Squared", "SquaredHinge", "Tweedie"]

_COUNTS = dataclasses.replace(_domain.NONNEGATIVE, remedy="Use Squared() or Huber() for a response of either sign.")
_AMOUNTS = dataclasses.replace(_domain.POSITIVE, remedy="Use Tweedie(1.5) for a response with exact zeros.")
_TWEEDIE_POWERS = _domain.Domain("finite and at least 1", lambda x: (x >= 1) & (x < jnp.inf), low=1)


class Squared(_loss.Loss):
    """Least squares, ``(y − z)² / 2``. The default metric is ``(y − z)²``."""

    quadratic: ClassVar[bool] = True
    metric_scale: ClassVar[float] = 2.0

    def __call__(self, y: Array, z: Array) -> Array:
        return (y - z) ** 2 / 2


class Logistic(_loss.Loss):
    """Logistic regression, ``softplus(z) − y·z`` for ``y`` in {0, 1}."""

    labels: ClassVar[_domain.Domain] = _domain.BINARY

    def __call__(self, y: Array, z: Array) -> Array:
        # Written with the margin, a confident and correct row keeps the digits of its tiny slope.
        return jax.nn.softplus((1 - 2 * y) * z)


class Poisson(_loss.Loss):
    """Half the Poisson deviance with mean ``exp(z)``, for ``y ≥ 0``. The default metric is the deviance."""

    labels: ClassVar[_domain.Domain] = _COUNTS
    metric_scale: ClassVar[float] = 2.0

    def __call__(self, y: Array, z: Array) -> Array:
        # Like the other deviances, in terms of log(mean / y): the textbook terms cancel for large counts.
        r = z - _log_or_zero(y)
        return jnp.where(y > 0, y * (jnp.expm1(r) - r), jnp.exp(z))


class Gamma(_loss.Loss):
    """Half the gamma deviance with mean ``exp(z)``, for ``y > 0``. The default metric is the deviance."""

    labels: ClassVar[_domain.Domain] = _AMOUNTS
    metric_scale: ClassVar[float] = 2.0

    def __call__(self, y: Array, z: Array) -> Array:
        log_ratio = jnp.log(y) - z
        return jnp.expm1(log_ratio) - log_ratio


class Tweedie(_loss.Loss):
    """Half the Tweedie deviance with mean ``exp(z)``. The default metric is the deviance.

    Parameters
    ----------
    power
        The variance is proportional to ``mean ** power``: 1 is Poisson, 2 is gamma and 3 is inverse Gaussian.
        Below 2 the labels may be 0; from 2 on they must be positive.
    """

    power: Array = _domain.hyperparameter(_TWEEDIE_POWERS, default=1.5)
    labels: ClassVar[_domain.Domain] = _COUNTS
    metric_scale: ClassVar[float] = 2.0

    def __call__(self, y: Array, z: Array) -> Array:
        # The textbook form divides by 1 − power and 2 − power. This one is smooth in the power through both.
        a, b = 1 - self.power, 2 - self.power
        log_y = _log_or_zero(y)
        r = z - log_y
        positive = jnp.exp(b * log_y) * r * (_expm1_ratio(b * r) - _expm1_ratio(a * r))
        b_at_zero = jnp.where(y > 0, 1, jnp.maximum(b, 0))
        return jnp.where(y > 0, positive, jnp.exp(b_at_zero * z) / b_at_zero)

    def label_domain(self) -> _domain.Domain:
        return _COUNTS if isinstance(self.power, jax.core.Tracer) or float(self.power) < 2 else _AMOUNTS


class NegativeBinomial(_loss.Loss):
    """Half the negative binomial deviance with mean ``exp(z)``, for ``y ≥ 0``. The default metric is the deviance.

    Parameters
    ----------
    dispersion
        The variance is ``mean + dispersion · mean²``.
    """

    dispersion: Array = _domain.hyperparameter(_domain.POSITIVE, default=1.0)
    labels: ClassVar[_domain.Domain] = _COUNTS
    metric_scale: ClassVar[float] = 2.0

    def __call__(self, y: Array, z: Array) -> Array:
        # The deviance is symmetric in (y, r) and (size, −r). The side with the lesser count does not cancel.
        size, r = 1 / self.dispersion, z - _log_or_zero(y)
        lesser, r = jnp.where(y < size, y, size), jnp.where(y < size, r, -r)
        positive = (y + size) * jnp.log1p(lesser / (y + size) * jnp.expm1(r)) - lesser * r
        return jnp.where(y > 0, positive, size * jax.nn.softplus(z - jnp.log(size)))


class Huber(_loss.Loss):
    """Half the squared residual up to ``delta``, in the units of ``y``, and linear beyond."""

    delta: Array = _domain.hyperparameter(_domain.POSITIVE, default=1.0)

    def __call__(self, y: Array, z: Array) -> Array:
        r = y - z
        return jnp.where(abs(r) <= self.delta, r**2 / 2, self.delta * (abs(r) - self.delta / 2))


class SquaredHinge(_loss.Loss):
    """The squared-loss support vector machine, ``max(0, 1 − t·z)²`` with ``t = 2y − 1``, for ``y`` in {0, 1}."""

    labels: ClassVar[_domain.Domain] = _domain.BINARY

    def __call__(self, y: Array, z: Array) -> Array:
        return jax.nn.relu(1 - (2 * y - 1) * z) ** 2


class Custom(_loss.Loss):
    """The user's loss. `Model` wraps a plain function in this.

    Parameters
    ----------
    fn
        A JAX function ``(y, z)`` of two scalars, with a continuous derivative in ``z``, or an Equinox module that
        is called so. It need not be convex; the fit is then a local minimum.
    """

    fn: Callable[..., Any] = eqx.field(converter=_function.as_pytree)

    def __call__(self, y: Array, z: Array) -> Array:
        return _function.call_on_row(self.fn, "loss", y, z)


def _log_or_zero(y: Array) -> Array:
    return jnp.log(jnp.where(y > 0, y, 1))


def _expm1_ratio(x: Array) -> Array:
    """``expm1(x) / x``, by its series near 0, where the quotient's derivatives cancel."""
    small = abs(x) < 0.25
    series = jnp.ones_like(x)
    for order in range(13, 1, -1):
        series = 1 + series * x / order
    safe = jnp.where(small, 1, x)
    return jnp.where(small, series, jnp.expm1(safe) / safe)
