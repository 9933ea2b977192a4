"""Losses: functions of one row's label ``y`` and linear prediction ``z``.

Any JAX function ``(y, z)`` that returns a scalar is a loss too.
"""

import dataclasses
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from ._backend.arrays import Array, Numeric, overwrite, stop_gradient, xp
from ._backend.precision import by_precision
from ._backend.snapshot import snapshot
from ._data import domain as _domain
from ._data.stored import replaced
from ._data.types import JaxFunction
from ._model import function as _function
from ._model import links as _links
from ._model import loss as _loss
from ._model.final import final

__all__ = [
    "Absolute",
    "Custom",
    "EpsilonInsensitive",
    "Gamma",
    "Hinge",
    "Huber",
    "Logistic",
    "Multinomial",
    "NegativeBinomial",
    "Pinball",
    "Poisson",
    "Squared",
    "SquaredHinge",
    "Tweedie",
]

_COUNTS = dataclasses.replace(_domain.NONNEGATIVE, remedy="Use Squared() or Huber() for a response of either sign.")
_AMOUNTS = dataclasses.replace(_domain.POSITIVE, remedy="Use Tweedie(1.5) for a response with exact zeros.")
_TWEEDIE_POWERS = _domain.Domain("finite and at least 1", lambda x: (x >= 1) & (x < jnp.inf), low=1)
_QUANTILES = _domain.Domain("above 0 and below 1", lambda x: (x > 0) & (x < 1), low=0, high=1)


@final
class Squared(_loss.Loss):
    """Least squares, ``(y − z)² / 2``. The default metric is ``(y − z)²``.

    ``y`` may have a column per target. The losses then add up, and the default metric is their mean.
    """

    quadratic: ClassVar[bool] = True
    metric_scale: ClassVar[float] = 2.0

    def __call__(self, y: Array, z: Array) -> Array:
        return (y - z) ** 2 / 2

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> _loss.LossTerms:
        values = self(y, z) if outputs is None else self(y, z).sum(axis=-1)
        return _loss.LossTerms(values, z - y, xp.ones_like(values))


@final
class Logistic(_loss.Loss):
    """Logistic regression, ``softplus(z) − y·z`` for ``y`` in {0, 1}."""

    labels: ClassVar[_domain.Domain] = _domain.BINARY

    @property
    def link(self) -> _links.Link:
        return _links.Logit()

    def __call__(self, y: Array, z: Array) -> Array:
        # Written with the margin, a confident and correct row keeps the digits of its tiny slope.
        return jax.nn.softplus((1 - 2 * y) * z)

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> _loss.LossTerms:
        signs = 1 - 2 * y
        wrong = (against := signs * z) >= 0
        odds = xp.exp(xp.where(wrong, -against, against))  # of the less likely class
        likelier = 1 / (1 + odds)
        other = odds * likelier
        values = xp.where(wrong, against, 0) + xp.log1p(odds)
        return _loss.LossTerms(values, signs * xp.where(wrong, likelier, other), likelier * other)


@final
class Poisson(_loss.LogLinear):
    """Half the Poisson deviance with mean ``exp(z)``, for ``y ≥ 0``. The default metric is the deviance."""

    labels: ClassVar[_domain.Domain] = _COUNTS

    def __call__(self, y: Array, z: Array) -> Array:
        # Like the other deviances, in terms of log(mean / y): the textbook terms cancel for large counts.
        r = z - _log_or_zero(y)
        return jnp.where(y > 0, y * (jnp.expm1(r) - r), jnp.exp(z))

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> _loss.LossTerms:
        counted, mean = y > 0, xp.exp(z)
        r = z - xp.log(xp.where(counted, y, 1))
        g = xp.where(counted, y * xp.expm1(r), mean)
        return _loss.LossTerms(g - y * r, g, mean)


@final
class Gamma(_loss.LogLinear):
    """Half the gamma deviance with mean ``exp(z)``, for ``y > 0``. The default metric is the deviance."""

    labels: ClassVar[_domain.Domain] = _AMOUNTS

    def __call__(self, y: Array, z: Array) -> Array:
        log_ratio = jnp.log(y) - z
        return jnp.expm1(log_ratio) - log_ratio


@final
class Tweedie(_loss.LogLinear):
    """Half the Tweedie deviance with mean ``exp(z)``. The default metric is the deviance.

    Parameters
    ----------
    power
        The variance is proportional to ``mean ** power``: 1 is Poisson, 2 is gamma and 3 is inverse Gaussian.
        Below 2 the labels may be 0; from 2 on they must be positive.
    """

    power: Array = _domain.hyperparameter(_TWEEDIE_POWERS, default=1.5)
    labels: ClassVar[_domain.Domain] = _COUNTS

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


@final
class NegativeBinomial(_loss.LogLinear):
    """Half the negative binomial deviance with mean ``exp(z)``, for ``y ≥ 0``. The default metric is the deviance.

    Parameters
    ----------
    dispersion
        The variance is ``mean + dispersion · mean²``.
    """

    dispersion: Array = _domain.hyperparameter(_domain.POSITIVE, default=1.0)
    labels: ClassVar[_domain.Domain] = _COUNTS

    def __call__(self, y: Array, z: Array) -> Array:
        # The deviance is symmetric in (y, r) and (size, −r). The side with the lesser count does not cancel.
        size, r = 1 / self.dispersion, z - _log_or_zero(y)
        lesser, r = jnp.where(y < size, y, size), jnp.where(y < size, r, -r)
        positive = (y + size) * jnp.log1p(lesser / (y + size) * jnp.expm1(r)) - lesser * r
        return jnp.where(y > 0, positive, size * jax.nn.softplus(z - jnp.log(size)))


@final
class Huber(_loss.Loss):
    """Half the squared residual up to ``delta``, in the units of ``y``, and linear beyond."""

    delta: Array = _domain.hyperparameter(_domain.POSITIVE, default=1.0)
    partly_linear: ClassVar[bool] = True

    def __call__(self, y: Array, z: Array) -> Array:
        r = y - z
        return jnp.where(jnp.abs(r) <= self.delta, r**2 / 2, self.delta * (jnp.abs(r) - self.delta / 2))

    def linear_range(self, y: Array, z: Array) -> tuple[Array, Array]:
        return _beyond(y + xp.sign(z - y) * self.delta, (z - y) / self.delta, z)


@final
class SquaredHinge(_loss.Loss):
    """The squared-loss support vector machine, ``max(0, 1 − t·z)²`` with ``t = 2y − 1``, for ``y`` in {0, 1}."""

    labels: ClassVar[_domain.Domain] = _domain.BINARY
    partly_linear: ClassVar[bool] = True

    @property
    def link(self) -> _links.Link:
        return _links.Margin()

    def __call__(self, y: Array, z: Array) -> Array:
        return jax.nn.relu(1 - (2 * y - 1) * z) ** 2

    def linear_range(self, y: Array, z: Array) -> tuple[Array, Array]:
        return _beyond(2 * y - 1, xp.where((2 * y - 1) * z > 0, z, 0), z)


@final
class Multinomial(_loss.Loss):
    """Cross-entropy, ``logsumexp(z) − z[y]``, with one ``z`` per class and ``y`` in 0, ..., ``classes`` − 1."""

    classes: int = eqx.field(static=True)
    shift_invariant: ClassVar[bool] = True
    softmax: ClassVar[bool] = True

    def __check_init__(self) -> None:
        _domain.require_count("Multinomial's classes", self.classes, 2)

    @property
    def outputs(self) -> int:
        return int(self.classes)

    @property
    def categorical(self) -> bool:
        return True

    @property
    def link(self) -> _links.Link:
        return _links.Logit()

    def __call__(self, y: Array, z: Array) -> Array:
        own = jnp.where(jnp.arange(self.classes) == jnp.expand_dims(y, -1), z, 0).sum(axis=-1, keepdims=True)
        return jax.nn.logsumexp(z - own, axis=-1)

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> _loss.LossTerms:
        # Sums over the other classes are formed as such, and not by subtraction, so that a confident row keeps digits.
        own = 1.0 * (xp.arange(self.classes)[:, None] == y).T
        relative = z - stop_gradient(z.max(axis=-1, keepdims=True))
        odds = xp.exp(relative)
        rivals = odds * (1 - own)
        own_z, own_odds, others = (each.sum(axis=-1) for each in (own * relative, own * odds, rivals))
        likeliest, whole = own_z == 0, own_odds + others
        values = xp.where(likeliest, xp.log1p(others / xp.where(likeliest, own_odds, 1)), xp.log(whole) - own_z)
        g = (rivals - own * others[..., None]) / whole[..., None]
        if not curvature:
            return _loss.LossTerms(values, g, g)
        chances, classes = odds / whole[..., None], xp.arange(self.classes)
        variances = chances * (chances @ (1 - xp.eye(self.classes)))
        d = overwrite(-chances[..., None] * chances[..., None, :], (..., classes, classes), variances)
        return _loss.LossTerms(values, g, d)

    def label_domain(self) -> _domain.Domain:
        return _domain.classes(self.classes)


@final
class Hinge(_loss.Kinked):
    """The support vector machine, ``max(0, 1 − t·z)`` with ``t = 2y − 1``, for ``y`` in {0, 1}."""

    labels: ClassVar[_domain.Domain] = _domain.BINARY

    @property
    def link(self) -> _links.Link:
        return _links.Margin()

    def __call__(self, y: Array, z: Array) -> Array:
        return jax.nn.relu(1 - (2 * y - 1) * z)

    def pieces(self, y: Array) -> tuple[Array, Array]:
        return _pieces([2 * y - 1], [-y, 1 - y])


@final
class Absolute(_loss.Kinked):
    """Median regression, ``|y − z|``."""

    def __call__(self, y: Array, z: Array) -> Array:
        return jnp.abs(y - z)

    def pieces(self, y: Array) -> tuple[Array, Array]:
        return _pieces([y], [-1, 1])


@final
class Pinball(_loss.Kinked):
    """Quantile regression: ``quantile · (y − z)`` where ``y`` is above ``z``, else ``(1 − quantile) · (z − y)``."""

    quantile: Array = _domain.hyperparameter(_QUANTILES, default=0.5)

    def __call__(self, y: Array, z: Array) -> Array:
        return (y - z) * (self.quantile - (y < z))

    def pieces(self, y: Array) -> tuple[Array, Array]:
        return _pieces([y], [-self.quantile, 1 - self.quantile])


@final
class EpsilonInsensitive(_loss.Kinked):
    """Support vector regression, ``max(0, |y − z| − epsilon)``."""

    epsilon: Array = _domain.hyperparameter(_domain.NONNEGATIVE, default=0.1)

    def __call__(self, y: Array, z: Array) -> Array:
        return jax.nn.relu(jnp.abs(y - z) - self.epsilon)

    def pieces(self, y: Array) -> tuple[Array, Array]:
        return _pieces([y - self.epsilon, y + self.epsilon], [-1, 0, 1])


@final
class Custom(_loss.Loss):
    """The user's loss. `Model` wraps a plain function in this.

    Parameters
    ----------
    fn
        A JAX function ``(y, z)`` of one row, or an Equinox module that is called so. Without a ``prox`` it must have a
        continuous derivative in ``z``. It need not be convex; the fit is then a local minimum.
    outputs
        Makes ``z`` a vector of this length. ``y`` may then have several columns too.
    prox
        For a convex loss with a kink: ``prox(y, v, t)`` is the ``z`` that minimizes ``t · fn(y, z) + (z − v)² / 2``.
    mean
        A JAX function from one row's ``z`` to the mean of ``y``, such as ``jnp.exp``, for ``predict_mean`` and the
        built-in metrics. Without one, they take ``z`` as it is.
    """

    fn: JaxFunction = eqx.field(converter=_function.as_pytree)
    outputs: int | None = eqx.field(static=True, default=None, kw_only=True)
    prox: JaxFunction | None = eqx.field(converter=_function.as_optional_pytree, default=None, kw_only=True)
    mean: JaxFunction | None = eqx.field(converter=_function.as_optional_pytree, default=None, kw_only=True)
    arbitrary_level: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.outputs is not None:
            _domain.require_count("Custom's outputs", self.outputs, 1)
            if self.prox is not None:
                raise ValueError("Custom got both outputs and a prox, but a loss with a kink must have one output.")

    @property
    def kinked(self) -> bool:
        return self.prox is not None

    @property
    def supplied_prox(self) -> bool:
        return self.kinked

    @property
    def link(self) -> _links.Link:
        return _links.Undeclared() if self.mean is None else _links.Supplied(self.mean)

    def __call__(self, y: Array, z: Array) -> Array:
        return _loss_of_row(self.fn, y, z)

    def proximal(self, y: Array, v: Array, t: Array) -> Array:
        assert self.prox is not None
        return _prox_of_row(self.prox, y, v, t)

    def snapshot(self, labels: tuple[int, ...], predictions: tuple[int, ...]) -> Self:
        prox = self.prox and snapshot(self.prox, _prox_of_row, (), (), (), order=1)
        mean = self.mean and _links.Supplied(self.mean).snapshot(predictions).fn
        return replaced(self, fn=snapshot(self.fn, _loss_of_row, labels, predictions), prox=prox, mean=mean)


def _loss_of_row(fn: JaxFunction, y: Array, z: Array) -> Array:
    return _function.call_on_row(fn, "loss", y, z)


def _prox_of_row(prox: JaxFunction, y: Array, v: Array, t: Array) -> Array:
    return _function.call_for_scalar(prox, "loss's prox", "It takes the scalars y, v and t.", y, v, t)


def _pieces(kinks: list[Array], slopes: list[Numeric]) -> tuple[Array, Array]:
    return xp.stack(kinks), xp.stack([xp.zeros_like(kinks[0]) + slope for slope in slopes])


def _beyond(edge: Array, way: Array, z: Array) -> tuple[Array, Array]:
    """The half-line from ``edge`` where ``z`` has come all the ``way`` to it, which is ±1, and elsewhere ``z``."""
    reached = 1 - by_precision(1e-6, 3e-4)
    low = xp.where(way > reached, edge, xp.where(way < -reached, -xp.inf, z))
    return low, xp.where(way > reached, xp.inf, xp.where(way < -reached, edge, z))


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
