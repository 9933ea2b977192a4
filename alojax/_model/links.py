"""Link functions. A model predicts on one scale, a metric expects another, and `converted` maps between them."""

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array, Boolean, expit, stop_gradient, xp
from .._backend.precision import by_precision
from .._backend.rows import over_rows
from .._backend.snapshot import snapshot
from .._data.stored import replaced
from .._data.types import JaxFunction
from .function import traced_call

_LEAST_PROBABILITY = float(np.finfo(np.float64).eps)
"""Probabilities are clipped to this distance from 0 and 1, as in scikit-learn's ``log_loss``."""
GREATEST_LOG_ODDS = -float(np.log(_LEAST_PROBABILITY))
_ROUNDING = 1e-5


class Link(eqx.Module):
    """The scale of predictions ``z``, which relates them to the mean of ``y``. They are (rows,) or (rows, outputs).

    Attributes
    ----------
    of_classifier
        Whether they come from a scikit-learn classifier, whose methods predict on different scales.
    """

    of_classifier: bool = eqx.field(static=True, default=False, kw_only=True)
    holds: ClassVar[str]
    """What the predictions are, for messages."""

    @abc.abstractmethod
    def mean(self, z: Array) -> Array:
        """The inverse link."""

    def of_mean(self, mean: Array) -> Array:
        """The link function, from the mean to ``z``."""
        raise ValueError(f"It needs {self.holds}, which do not follow from a mean.")

    def snapshot(self, shape: tuple[int, ...]) -> Self:
        """A copy with a `snapshot` of any user function, for a ``z`` of this shape."""
        return self

    def takes_as_is(self, source: "Link") -> bool:
        """Whether predictions on the ``source`` scale can be used on this one without conversion."""
        return type(source) is type(self)


class Identity(Link):
    """The scale of ``y``. For labels of 0 and 1, that is the probability of a 1."""

    holds = "values on the scale of y"

    def mean(self, z: Array) -> Array:
        return z

    def of_mean(self, mean: Array) -> Array:
        return mean


class Log(Link):
    """The logarithm of a rate or an amount."""

    holds = "logarithms of the mean"

    def mean(self, z: Array) -> Array:
        return xp.exp(z)

    def of_mean(self, mean: Array) -> Array:
        return xp.log(mean)


class Logit(Link):
    """The log-odds of class 1 or, with an output per class, their log-probabilities up to a constant."""

    holds = "log-odds"

    def mean(self, z: Array) -> Array:
        if z.ndim == 1:
            return expit(z)
        odds = xp.exp(z - stop_gradient(z.max(axis=-1, keepdims=True)))
        return odds / odds.sum(axis=-1, keepdims=True)

    def of_mean(self, mean: Array) -> Array:
        own, other = (xp.log(xp.maximum(each, _LEAST_PROBABILITY)) for each in (mean, 1 - mean))
        return own - other if mean.ndim == 1 else own


class Margin(Link):
    """A signed distance from the boundary between two classes. It does not give their probabilities."""

    holds = "margins"

    def mean(self, z: Array) -> Array:
        raise ValueError(
            "A margin has no mean and gives no probability. Score it by error_rate, auc or a hinge, or fit Logistic()."
        )

    def takes_as_is(self, source: Link) -> bool:
        return isinstance(source, Margin | Logit)


class Decision(Logit):
    """Any score whose sign, or whose greatest entry, gives the class."""

    def takes_as_is(self, source: Link) -> bool:
        return isinstance(source, Margin | Logit)


class Ranking(Identity):
    """Any score that rises with the mean."""

    def takes_as_is(self, source: Link) -> bool:
        return not isinstance(source, Supplied)


class LogHazard(Link):
    """The logarithm of a hazard, up to a baseline that all rows share or, with ``strata``, those of each stratum."""

    strata: bool = eqx.field(static=True, default=False)
    holds = "log relative hazards"

    def mean(self, z: Array) -> Array:
        raise ValueError(
            "A relative hazard has no mean. Score it by concordance or the deviance, call survival for curves, or fit "
            "Weibull()."
        )

    def ranking(self, z: Array) -> Array:
        """``z`` with values near 0 set to 0, so that solver noise in null models does not rank the rows."""
        return xp.where(xp.abs(z) < by_precision(1e-6, 1e-4), 0, z)


def has_strata(link: Link | None) -> bool:
    return isinstance(link, LogHazard) and link.strata


class HazardRanking(Ranking):
    """Any score that rises with the hazard, and so falls with the mean time."""

    def of_mean(self, mean: Array) -> Array:
        return -mean

    def takes_as_is(self, source: Link) -> bool:
        return isinstance(source, LogHazard)


class Labels(Identity):
    """The classes that a black box predicts."""

    holds = "labels"


class Undeclared(Identity):
    """The link of a user's loss with no ``mean``. Every metric gets ``z`` unconverted."""


class Inferred(Undeclared):
    """The link of a user's loss with no ``mean``, whose slope shows that ``z`` is not on the scale of ``y``.

    Attributes
    ----------
    scale
        The link that matches the slope. If None, only metrics that need no mean can score ``z``.
    """

    scale: Log | Logit | None
    holds = "the linear predictions of its own loss"

    def mean(self, z: Array) -> Array:
        if self.scale is None:
            raise ValueError(
                "The loss is not least where y is z, exp(z) or sigmoid(z), so the mean of y is unknown. Declare it, as "
                "in Custom(fn, mean=jax.nn.softplus), or with mean=lambda z: z to take z as it is."
            )
        return self.scale.mean(z)


class Returned(Identity):
    """The predictions of a JAX black box, which are taken to be on the scale of ``y``."""

    def are_probabilities(self, z: Array | np.ndarray) -> Boolean:
        """Whether each value is in [0, 1] up to rounding, or is NaN."""
        return ~((z < -_ROUNDING) | (z > 1 + _ROUNDING))


class Supplied(Link):
    """A user's function from one row's ``z`` to its mean."""

    fn: JaxFunction
    holds = "the linear predictions of its own loss"

    def mean(self, z: Array) -> Array:
        return over_rows(mean_of_row, self.fn, z, axes=(z.ndim - 1,))

    def snapshot(self, shape: tuple[int, ...]) -> Self:
        return replaced(self, fn=snapshot(self.fn, mean_of_row, shape, order=1))


def mean_of_row(fn: JaxFunction, z: Array, *shared: Array) -> Array:
    remedy = "It takes one row's z, and may take shared." if shared else "It takes one row's z."
    return jnp.asarray(traced_call(fn, "mean", remedy, z, *shared), float)


class Shared(Link):
    """The link of a loss whose rows share ``count`` parameters, such as thresholds or a scale.

    Its predictions are `joined`: each row's ``z``, followed by the shared parameters in the unconstrained form that
    solvers use. So each held-out prediction carries the shared parameters of its own held-out fit.
    """

    count: int = eqx.field(static=True)

    def natural(self, free: Array) -> Array:
        """The parameters as the user sees them, from their unconstrained form."""
        return free

    def free(self, shared: Array) -> Array:
        """The inverse of `natural`."""
        return shared

    @abc.abstractmethod
    def given(self, z: Array, shared: Array) -> tuple[Array, Link]:
        """Predictions that combine ``z`` with the shared parameters, and their link."""

    def ranking(self, z: Array, shared: Array) -> tuple[Array, Link]:
        """Predictions for a metric that uses only the order of the rows, and their link."""
        return z, Identity()

    def window(self, free: Array, starts: Array) -> tuple[Array, Array]:
        """The unconstrained parameters of the windows at `Loss.window_starts`, and their Jacobians in ``free``."""
        raise NotImplementedError

    def window_curvature(self, jacobians: Array, slopes: Array) -> Array:
        """The Hessian in ``free`` of ``Σ slopes · window``, summed over the windows that have these Jacobians."""
        raise NotImplementedError

    def window_correction(self, slopes: Array) -> Array:
        """The diagonal term by which a window's Hessian in unconstrained form exceeds that of its `natural` form."""
        raise NotImplementedError

    def joined(self, z: Array, shared: Array) -> Array:
        return beside(z, self.free(shared))

    def split(self, joined: Array) -> tuple[Array, Array]:
        return joined[..., 0], self.natural(joined[..., 1:])

    def mean(self, z: Array) -> Array:
        predictions, link = self.given(*self.split(z))
        return link.mean(predictions)

    def takes_as_is(self, source: Link) -> bool:
        return isinstance(source, Shared) and type(source) is type(self) and source.count == self.count


def beside(z: Array, others: Array) -> Array:
    """``z[..., None]`` concatenated with ``others`` along the last axis."""
    return xp.concatenate([z[..., None], xp.broadcast_to(others, (*z.shape, others.shape[-1]))], axis=-1)


def joined(link: Link | None, z: Array, shared: Array | None) -> Array:
    """``z`` followed by the shared parameters, if the link has any."""
    return link.joined(z, shared) if isinstance(link, Shared) and shared is not None else z


def split(link: Link, predictions: Array) -> tuple[Array, Array | None]:
    """The inverse of `joined`."""
    return link.split(predictions) if isinstance(link, Shared) else (predictions, None)


def converted(z: Array, source: Link, target: Link) -> Array:
    """Convert predictions from the ``source`` scale to the ``target`` scale. Raises if that is not possible."""
    if isinstance(source, Shared) and not (isinstance(target, Shared) and target.takes_as_is(source)):
        z, source = (source.ranking if isinstance(target, Ranking) else source.given)(*source.split(z))
    if isinstance(source, Inferred) and source.scale is not None:
        source = source.scale
    elif isinstance(source, Inferred) and type(target) is Identity:
        return source.mean(z)
    elif isinstance(source, Undeclared):
        return z
    if isinstance(source, LogHazard) and isinstance(target, HazardRanking):
        return source.ranking(z)
    if source.of_classifier and type(source) is type(target) is Logit:
        return xp.clip(z, -GREATEST_LOG_ODDS, GREATEST_LOG_ODDS)
    if target.takes_as_is(source):
        return z
    if isinstance(source, Returned) and isinstance(target, Logit):
        z = xp.where(source.are_probabilities(z), z, xp.nan)
    return target.of_mean(source.mean(z))
