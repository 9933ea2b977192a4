"""The links of losses whose rows share parameters."""

from typing import Self

import equinox as eqx
import jax
import numpy as np

from .._backend.arrays import Array, Numeric, square_root, xp
from .._backend.rows import over_rows
from .._backend.snapshot import snapshot
from .._data.stored import replaced
from .._data.types import JaxFunction
from .links import Link, Log, Logit, Shared, mean_of_row


class CumulativeLogit(Shared):
    """``P(y ≤ k) = sigmoid(thresholdₖ − z)``. The unconstrained form is the first threshold and the log of each gap."""

    holds = "cumulative log-odds"

    def natural(self, free: Array) -> Array:
        return xp.cumsum(xp.concatenate([free[..., :1], xp.exp(free[..., 1:])], axis=-1), axis=-1)

    def free(self, shared: Array) -> Array:
        return xp.concatenate([shared[..., :1], xp.log(xp.diff(shared, axis=-1))], axis=-1)

    def given(self, z: Array, shared: Array) -> tuple[Array, Link]:
        return log_probabilities(z, shared), Logit()

    def window(self, free: Array, starts: Array) -> tuple[Array, Array]:
        """A window is one threshold, and the log of the gap to the next."""
        places = xp.arange(self.count)
        is_below, is_next = places <= starts[..., None], places == starts[..., None] + 1
        of_threshold = xp.where(places == 0, 1, xp.exp(xp.where(is_below & (places > 0), free, -np.inf)))
        threshold = free[..., 0] + of_threshold[..., 1:].sum(axis=-1)
        values = xp.stack([threshold, xp.where(is_next, free, 0).sum(axis=-1)], axis=-1)
        return values, xp.stack([of_threshold, is_next + xp.zeros_like(of_threshold)], axis=-2)

    def window_curvature(self, jacobians: Array, slopes: Array) -> Array:
        diagonal = xp.sum(slopes[..., :1] * jacobians[..., 0, :], axis=-2) * (xp.arange(self.count) > 0)
        return diagonal[..., None] * xp.eye(self.count)

    def window_correction(self, slopes: Array) -> Array:
        return slopes * (xp.arange(2) > 0)


def log_probabilities(z: Array, thresholds: Array) -> Array:
    """``log P(y = k)`` for each class. The difference of sigmoids is written as a product, to avoid cancellation."""
    margins = thresholds - z[..., None]
    none, ends = xp.zeros_like(margins[..., :1]), xp.zeros_like(thresholds[..., :1])
    not_above = xp.concatenate([-xp.logaddexp(0, -margins), none], axis=-1)
    not_below = xp.concatenate([none, -xp.logaddexp(0, margins)], axis=-1)
    widths = xp.concatenate([ends, xp.log(-xp.expm1(-xp.diff(thresholds, axis=-1))), ends], axis=-1)
    return not_above + not_below + widths


class Dispersed(Shared):
    """A log link with a dispersion, whose unconstrained form is its square root so that it can reach 0."""

    holds = Log.holds

    def natural(self, free: Array) -> Array:
        return free**2

    def free(self, shared: Array) -> Array:
        return square_root(shared)

    def given(self, z: Array, shared: Array) -> tuple[Array, Link]:
        return z, Log()


class LogTime(Shared):
    """``log(time) = z + scale · noise``, where the noise is the log of a standard exponential variable."""

    holds = "logarithms of Weibull times"

    def natural(self, free: Array) -> Array:
        return xp.exp(free)

    def free(self, shared: Array) -> Array:
        return xp.log(shared)

    def given(self, z: Array, shared: Array) -> tuple[Array, Link]:
        return z + over_rows(_log_gamma, None, 1 + shared[..., 0]), Log()


def _log_gamma(_: None, x: Array) -> Array:
    return jax.scipy.special.gammaln(x)


class OwnShared(Shared):
    """The link of a user's loss with shared parameters. ``link`` reads ``z`` or, if ``whole``, the joined vector."""

    link: Link
    whole: bool = eqx.field(static=True)
    holds = "the linear predictions of its own loss"

    def given(self, z: Array, shared: Array) -> tuple[Array, Link]:
        return self.joined(z, shared) if self.whole else z, self.link

    def ranking(self, z: Array, shared: Array) -> tuple[Array, Link]:
        return self.given(z, shared)

    def snapshot(self, shape: tuple[int, ...]) -> Self:
        return replaced(self, link=self.link.snapshot((1 + self.count,) if self.whole else ()))


class OfWholeRow(eqx.Module):
    """A user's ``fn(z, shared)``, as a function of the joined vector ``(z, *shared)``."""

    fn: JaxFunction

    def __call__(self, row: Array) -> Numeric:
        return self.fn(row[0], row[1:])

    def snapshot(self, count: int) -> Self:
        return replaced(self, fn=snapshot(self.fn, mean_of_row, (), (count,), order=1))
