"""Losses of the residual ``y − z``."""

import jax
import jax.numpy as jnp

from .._backend.arrays import Array, xp
from .._data.domain import NONNEGATIVE, POSITIVE, Domain, hyperparameter
from .._data.stored import final
from .._model.loss import Kinked, Loss, LossTerms, as_pieces, half_line

_QUANTILES = Domain("above 0 and below 1", lambda x: (x > 0) & (x < 1), low=0, high=1)


@final
class Squared(Loss):
    """Least squares, ``(y − z)² / 2``. The default metric is ``(y − z)²``.

    ``y`` may have a column per target. The losses then add up, and the default metric is their mean.
    """

    quadratic = True
    metric_scale = 2.0

    def __call__(self, y: Array, z: Array) -> Array:
        return (y - z) ** 2 / 2

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> LossTerms:
        values = self(y, z) if outputs is None else self(y, z).sum(axis=-1)
        return LossTerms(values, z - y, xp.ones_like(values))


@final
class Huber(Loss):
    """Half the squared residual up to ``delta``, in the units of ``y``, and linear beyond."""

    delta: Array = hyperparameter(POSITIVE, default=1.0)
    partly_linear = True

    def __call__(self, y: Array, z: Array) -> Array:
        r = y - z
        return jnp.where(jnp.abs(r) <= self.delta, r**2 / 2, self.delta * (jnp.abs(r) - self.delta / 2))

    def linear_range(self, y: Array, z: Array) -> tuple[Array, Array]:
        return half_line(y + xp.sign(z - y) * self.delta, (z - y) / self.delta, z)


@final
class Absolute(Kinked):
    """Median regression, ``|y − z|``."""

    def __call__(self, y: Array, z: Array) -> Array:
        return jnp.abs(y - z)

    def pieces(self, y: Array) -> tuple[Array, Array]:
        return as_pieces([y], [-1, 1])


@final
class Pinball(Kinked):
    """Quantile regression: ``quantile · (y − z)`` where ``y`` is above ``z``, else ``(1 − quantile) · (z − y)``."""

    quantile: Array = hyperparameter(_QUANTILES, default=0.5)

    def __call__(self, y: Array, z: Array) -> Array:
        return (y - z) * (self.quantile - (y < z))

    def pieces(self, y: Array) -> tuple[Array, Array]:
        return as_pieces([y], [-self.quantile, 1 - self.quantile])


@final
class EpsilonInsensitive(Kinked):
    """Support vector regression, ``max(0, |y − z| − epsilon)``."""

    epsilon: Array = hyperparameter(NONNEGATIVE, default=0.1)

    def __call__(self, y: Array, z: Array) -> Array:
        return jax.nn.relu(jnp.abs(y - z) - self.epsilon)

    def pieces(self, y: Array) -> tuple[Array, Array]:
        return as_pieces([y - self.epsilon, y + self.epsilon], [-1, 0, 1])
