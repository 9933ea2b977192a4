"""Likelihoods of counts and amounts, whose mean is ``exp(z)``."""

import dataclasses

import jax
import jax.numpy as jnp

from .._backend.arrays import Array, xp
from .._data.domain import NONNEGATIVE, POSITIVE, Domain, hyperparameter
from .._data.stored import final
from .._model.links import Link, Log
from .._model.loss import LogLinear, LossTerms
from .._model.shared import Dispersed

_COUNTS = dataclasses.replace(NONNEGATIVE, remedy="Use Squared() or Huber() for a response of either sign.")
_AMOUNTS = dataclasses.replace(POSITIVE, remedy="Use Tweedie(1.5) for a response with exact zeros.")
_TWEEDIE_POWERS = Domain("finite and at least 1", lambda x: (x >= 1) & (x < jnp.inf), low=1)


@final
class Poisson(LogLinear):
    """Half the Poisson deviance with mean ``exp(z)``, for ``y ≥ 0``. The default metric is the deviance."""

    labels = _COUNTS

    def __call__(self, y: Array, z: Array) -> Array:
        # In terms of r = log(mean / y), because the textbook terms cancel for large counts.
        r = z - _log_or_zero(y)
        return jnp.where(y > 0, y * (jnp.expm1(r) - r), jnp.exp(z))

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> LossTerms:
        counted, mean = y > 0, xp.exp(z)
        r = z - xp.log(xp.where(counted, y, 1))
        g = xp.where(counted, y * xp.expm1(r), mean)
        return LossTerms(g - y * r, g, mean)


@final
class Gamma(LogLinear):
    """Half the gamma deviance with mean ``exp(z)``, for ``y > 0``. The default metric is the deviance."""

    labels = _AMOUNTS

    def __call__(self, y: Array, z: Array) -> Array:
        log_ratio = jnp.log(y) - z
        return jnp.expm1(log_ratio) - log_ratio


@final
class Tweedie(LogLinear):
    """Half the Tweedie deviance with mean ``exp(z)``. The default metric is the deviance.

    Parameters
    ----------
    power
        The variance is proportional to ``mean ** power``: 1 is Poisson, 2 is gamma and 3 is inverse Gaussian.
        Below 2 the labels may be 0; from 2 on they must be positive.
    """

    power: Array = hyperparameter(_TWEEDIE_POWERS, default=1.5)
    labels = _COUNTS

    def __call__(self, y: Array, z: Array) -> Array:
        # The textbook form divides by 1 − power and 2 − power. This one is smooth in the power through both.
        a, b = 1 - self.power, 2 - self.power
        log_y = _log_or_zero(y)
        r = z - log_y
        positive = jnp.exp(b * log_y) * r * (_expm1_ratio(b * r) - _expm1_ratio(a * r))
        b_at_zero = jnp.where(y > 0, 1, jnp.maximum(b, 0))
        return jnp.where(y > 0, positive, jnp.exp(b_at_zero * z) / b_at_zero)

    def label_domain(self) -> Domain:
        return _COUNTS if isinstance(self.power, jax.core.Tracer) or float(self.power) < 2 else _AMOUNTS


@final
class NegativeBinomial(LogLinear):
    """Half the negative binomial deviance with mean ``exp(z)``, for ``y ≥ 0``. The default metric is the deviance.

    Parameters
    ----------
    dispersion
        The variance is ``mean + dispersion · mean²``. None fits it with the coefficients, as `Fit.shared`; it is 0
        for counts that vary no more than Poisson's. The loss and the default metric are then minus the log-likelihood.
    """

    dispersion: Array | None = hyperparameter(POSITIVE, default=1.0)
    labels = _COUNTS

    @property
    def link(self) -> Link:
        return Dispersed(1) if self.dispersion is None else Log()

    @property
    def arbitrary_level(self) -> bool:  # type: ignore[override]
        return self.dispersion is None

    @property
    def metric_scale(self) -> float:  # type: ignore[override]
        return 1.0 if self.dispersion is None else 2.0

    def shared_start(self, y: Array, z: Array, weights: Array) -> Array:
        """The moment estimate, kept away from 0, where the slope in the dispersion's square root vanishes."""
        mean = xp.exp(z)
        excess, squares = xp.vecdot(weights, (y - mean) ** 2 - y), xp.vecdot(weights, mean**2)
        return xp.clip(excess / squares, 0.1 / (1 + xp.vecdot(weights, y) / weights.sum(axis=-1)), 10)[..., None]

    def __call__(self, y: Array, z: Array, shared: Array | None = None) -> Array:
        if self.dispersion is None:
            assert shared is not None
            return _negative_binomial(y, z, shared[..., 0])
        # The deviance is symmetric under (y, r) ↔ (size, −r). The form with the smaller count does not cancel.
        size, r = 1 / self.dispersion, z - _log_or_zero(y)
        lesser, r = jnp.where(y < size, y, size), jnp.where(y < size, r, -r)
        positive = (y + size) * jnp.log1p(lesser / (y + size) * jnp.expm1(r)) - lesser * r
        return jnp.where(y > 0, positive, size * jax.nn.softplus(z - jnp.log(size)))


def _negative_binomial(y: Array, z: Array, dispersion: Array) -> Array:
    """Minus the log-likelihood, in a form that is smooth down to Poisson's at a dispersion of 0.

    It is the half deviance plus the value at ``mean = y``, in which Stirling's series replaces the gamma functions.
    Nothing then cancels for large counts or a large ``size = 1 / dispersion``.
    """
    mean, log_y, spread = jnp.exp(z), _log_or_zero(y), 1 + dispersion * y
    excess = jnp.where(y > 0, y * jnp.expm1(z - log_y), mean)
    # The deviance has (y + size) · log((mean + size) / (y + size)), whose argument is 1 + change.
    change = dispersion * excess / spread
    near = jnp.abs(change) < 0.02
    far = (jnp.log1p(dispersion * mean) - jnp.log(spread)) * spread / jnp.where(near, 1, dispersion)
    deviance = jnp.where(near, excess * _log1p_series(jnp.where(near, change, 0)), far) - y * (z - log_y)
    # For y > size those two terms cancel, so use the form with (y, r) and (size, −r) exchanged.
    large = spread > 2
    size, r = 1 / jnp.where(large, dispersion, 1), jnp.where(large, z - log_y, 0)
    deviance = jnp.where(large, (y + size) * jnp.log1p(jnp.expm1(-r) / spread) + size * r, deviance)
    counts = jnp.where(y > 0, y, 1)
    poisson = jnp.where(y > 0, jnp.log(2 * jnp.pi * counts) / 2 + _stirling_error(1 / counts), 0)
    errors = _stirling_error(dispersion[..., None] / jnp.stack([jnp.ones_like(spread), spread], axis=-1))
    return deviance + poisson + jnp.log(spread) / 2 + errors @ jnp.array([1.0, -1.0])


def _stirling_error(inverse: Array) -> Array:
    """``log Γ(x) − (x − ½)·log x + x − log(2π)/2``, given ``inverse = 1 / x``.

    An x below 10 is shifted up by 10 through the recurrence. The derivatives of ``gammaln`` take far longer to compile.
    """
    large = inverse < 0.1
    x = 1 / jnp.where(large, 1, inverse)
    at = jnp.where(large, inverse, 1 / (x + 10))
    series = at * _polynomial((1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360), at**2)
    # The factors from x to x + 9, taken in pairs from both ends.
    ends = x * (x + 9)
    rising = ends * (ends + 8) * (ends + 14) * (ends + 18) * (ends + 20)
    return series + jnp.where(large, 0, (x + 9.5) * jnp.log(x + 10) - (x - 0.5) * jnp.log(x) - 10 - jnp.log(rising))


def _log1p_series(x: Array) -> Array:
    """``log1p(x) / x`` for a small ``x``, by the series of the inverse hyperbolic tangent."""
    return (half := 1 / (2 + x)) * _polynomial((2, 2 / 3, 2 / 5, 2 / 7), (x * half) ** 2)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """``Σₖ coefficients[k]·xᵏ``, by Horner's rule."""
    value = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        value = (value + coefficient) * x
    return value + coefficients[0]


def _log_or_zero(y: Array) -> Array:
    return jnp.log(jnp.where(y > 0, y, 1))


def _expm1_ratio(x: Array) -> Array:
    """``expm1(x) / x``, by its series near 0, where the quotient's derivatives cancel."""
    small = jnp.abs(x) < 0.25
    series = jnp.ones_like(x)
    for order in range(13, 1, -1):
        series = 1 + series * x / order
    safe = jnp.where(small, 1, x)
    return jnp.where(small, series, jnp.expm1(safe) / safe)
