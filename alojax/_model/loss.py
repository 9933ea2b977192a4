"""The interface of a loss."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from .._backend.arrays import Array, Numeric, xp
from .._backend.choice import on_host
from .._backend.precision import by_precision, eps
from .._backend.rows import over_rows
from .._backend.tree import PlainMethods
from .._data.arrays import require
from .._data.domain import BINARY, REAL, Domain
from .._data.stored import Stored
from .labels import LabelColumns
from .links import Identity, Link, Log, Shared, has_strata
from .survival_labels import Spells

_IDENTITY = Identity()


class LossTerms(NamedTuple):
    """Each row's loss, and its first and second derivatives in ``z``.

    With K outputs, ``g`` is (rows, K) and ``d`` is (rows, K, K), except that a quadratic loss has one ``d`` per row. If
    the loss couples the rows, `Problem.terms` gives a `Coupled` object as ``d``, which only `Problem`'s methods read.
    """

    values: Array
    g: Array
    d: Any


class Loss(PlainMethods, Stored):
    """A function of one row's label ``y`` and linear prediction ``z``. Its derivatives come from autodiff."""

    labels: ClassVar[Domain] = REAL
    label_columns: ClassVar[LabelColumns | None] = None
    """What the columns of ``y`` are, if it must have several."""
    quadratic: ClassVar[bool] = False
    """Whether the second derivative in ``z`` is a positive constant, which makes ALO exact and opens fast paths."""
    shift_invariant: ClassVar[bool] = False
    """Whether adding one number to all outputs changes nothing."""
    partly_linear: ClassVar[bool] = False
    """Whether it is smooth and convex, but linear over a `linear_range`, so that the solution may not be unique."""
    softmax: ClassVar[bool] = False
    """Whether a row's curvature is ``diag(p) − ppᵀ``, where ``p`` is its slope with 1 added at its label."""
    arbitrary_level: ClassVar[bool] = False
    """Whether it may include an additive constant, as a log-likelihood does, so that its size is meaningless."""
    censored: ClassVar[bool] = False
    """Whether ``y`` holds times to an event, as `spells`."""
    intercept: ClassVar[bool | None] = None
    """Whether its fits must have an intercept or must not, or None to follow ``Model.intercept``."""
    metric_scale: ClassVar[float] = 1.0
    """The default metric is this multiple of the loss."""

    @property
    def link(self) -> Link:
        """The scale of ``z``."""
        return _IDENTITY

    @property
    def kinked(self) -> bool:
        """Whether the slope in ``z`` jumps, so that the loss is used through its `envelope`."""
        return False

    @property
    def piecewise_linear(self) -> bool:
        """Whether it is piecewise linear in ``z``, and implements `pieces`."""
        return False

    @property
    def outputs(self) -> int | None:
        """The length of ``z``, or None if it is a scalar."""
        return None

    @property
    def shared_count(self) -> int:
        """How many parameters the rows share. If any, it is called as ``(y, z, shared)``."""
        return link.count if isinstance(link := self.link, Shared) else 0

    @property
    def tie_rule(self) -> str | None:
        """For a partial likelihood, its rule for tied event times. None for a loss that is a sum over rows."""
        return None

    @property
    def couples_rows(self) -> bool:
        """Whether one row's prediction affects other rows' slopes, through risk sets or profiled shared parameters."""
        return self.shared_count > 0 or self.tie_rule is not None

    @property
    def coupled_numbers(self) -> int:
        """If it `couples_rows`, about how many array entries one row's derivatives take."""
        return (3 + self.of_window.shared_count) ** 2 + 3 * self.shared_count

    @property
    def takes_any_labels(self) -> bool:
        """Whether ``y`` may have any number of columns."""
        return self.quadratic

    @property
    def categorical(self) -> bool:
        """Whether ``y`` is a class."""
        return self.labels is BINARY

    @abc.abstractmethod
    def __call__(self, y: Array, z: Array) -> Array: ...

    def of_row(self, y: Array, z: Array) -> Array:
        """The loss of one row, for a ``z`` that is `joined` to any shared parameters."""
        call: Callable[..., Array] = self
        return call(y, *link.split(z)) if isinstance(link := self.link, Shared) else call(y, z)

    def shared_start(self, y: Array, z: Array, weights: Array) -> Array:
        """Starting values for the shared parameters. The predictions and weights may have leading axes."""
        raise NotImplementedError

    def window_starts(self, y: Array) -> Array | None:
        """If each row's loss reads only a *window* of adjacent shared parameters, the index of each row's first."""
        return None

    @property
    def of_window(self) -> "Loss":
        """The loss as a function of only the shared parameters that a row reads, such as its two thresholds."""
        return self

    def spells(self, y: Array) -> Spells:
        """The columns of a ``y`` that is ``censored``."""
        return Spells.of(y, has_strata(self.link))

    def outcomes(self, y: Array) -> Array:
        """The labels by which folds are stratified."""
        return self.spells(y).event if self.censored else y

    def without_start(self) -> Self:
        """A copy for scoring only, without the starting values of the shared parameters."""
        return self

    def for_counts(self) -> Self:
        """The loss to use if weights count repeated rows. Only a loss that is not a sum over rows changes."""
        return self

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> LossTerms:
        """The losses and derivatives of all rows. ``z`` may have leading axes. Without ``curvature``, ignore ``d``.

        They come from autodiff. Common losses override this with closed forms, which on the host are three times as
        fast and compile nothing.
        """
        if not curvature and (starts := self.window_starts(y)) is not None:
            link = self.link
            assert isinstance(link, Shared)
            window, jacobian = link.window(z[..., 1:], starts)
            narrow = xp.concatenate([z[..., :1], window], axis=-1)
            values, g, _ = self.of_window.terms(y, narrow, narrow.shape[-1], False)
            g = xp.concatenate([g[..., :1], xp.einsum("...m,...mk->...k", g[..., 1:], jacobian)], axis=-1)
            return LossTerms(values, g, g)
        # On the host the cheap second derivatives are always computed, so that only one function is compiled.
        of_row = _with_curvature if curvature or (on_host() and (outputs is None or self.shared_count)) else _with_slope
        return over_rows(of_row, self, y, z, axes=(y.ndim - 1, int(outputs is not None)))

    def envelope(self, y: Array, v: Array, width: Array) -> tuple[Array, Array]:
        """For a kinked loss: the slope and curvature at ``v`` of each row's Moreau envelope of this width."""
        if self.piecewise_linear:
            return envelope_of_pieces(*self.pieces(y), v, width)
        return over_rows(_envelope_by_prox, self, y, v, width, axes=(y.ndim - 1, 0, 0))

    def snapshot(self, labels: tuple[int, ...], predictions: tuple[int, ...]) -> Self:
        """A copy with a `snapshot` of each user function, for a row's ``y`` and ``z`` of these shapes."""
        return self

    def proximal(self, y: Array, v: Array, t: Array) -> Array:
        """For a kinked loss that has no `pieces`, the ``z`` that minimizes ``t · loss(y, z) + (z − v)² / 2``."""
        raise NotImplementedError

    def pieces(self, y: Array) -> tuple[Array, Array]:
        """For all rows: the (k, rows) kinks in ascending order, and the (k + 1, rows) slopes around them."""
        raise NotImplementedError

    def linear_range(self, y: Array, z: Array) -> tuple[Array, Array]:
        """For each row, the ends of the interval around ``z`` on which the loss is linear, or ``(z, z)``."""
        raise NotImplementedError

    def label_domain(self) -> Domain:
        """The valid labels, which may depend on hyperparameters that are not traced."""
        return self.labels if self.label_columns is None else self.label_columns.domain

    def require_labels(self, y: Array, context: str) -> None:
        """Raise unless ``y`` is in the `label_domain`. Tracers are not checked."""
        if self.label_columns is None:
            require("y", y, self.label_domain(), context)
        else:
            self.label_columns.require(y, context)

    def location(self, y: Array) -> Array:
        """For each row, a number on the scale of ``z`` that represents its label. Solvers take scales from it."""
        return y if y.ndim == 1 else y[:, 0]


def with_counts(value: Any) -> Any:
    """A model, a list of models or a metric, with each loss replaced by its `Loss.for_counts`."""

    def is_loss(part: object) -> bool:
        return isinstance(part, Loss)

    if not any(is_loss(part) and part.for_counts() is not part for part in jax.tree.leaves(value, is_leaf=is_loss)):
        return value
    return jax.tree.map(lambda part: part.for_counts() if is_loss(part) else part, value, is_leaf=is_loss)


def envelope_of_pieces(kinks: Array, slopes: Array, v: Array, width: Array) -> tuple[Array, Array]:
    """The slope and curvature at ``v`` of the Moreau envelope of a piecewise linear loss."""
    slope, at_kink = slopes[0], xp.zeros(v.shape, bool)
    for piece in range(len(kinks)):
        envelope_slope = (v - kinks[piece]) / width
        under, over = envelope_slope < slopes[piece], envelope_slope > slopes[piece + 1]
        slope, at_kink = (
            xp.where(under, slope, xp.where(over, slopes[piece + 1], envelope_slope)),
            at_kink | ~(under | over),
        )
    return slope, at_kink / width


def _with_slope(loss: Loss, y: Array, z: Array) -> LossTerms:
    value, g = jax.value_and_grad(loss.of_row, 1)(y, z)
    return LossTerms(value, g, g)


def _with_curvature(loss: Loss, y: Array, z: Array) -> LossTerms:
    def along(direction: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        return jax.jvp(lambda z: jax.value_and_grad(loss.of_row, 1)(y, z), (z,), (direction,))

    (value, g), (_, d) = jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(z))) if z.ndim else along(jnp.ones_like(z))
    return LossTerms(value, g, d)


def _envelope_by_prox(loss: Loss, y: Array, v: Array, width: Array) -> tuple[Array, Array]:
    def slope(v: Array) -> Array:
        nearest = loss.proximal(y, v, width)
        envelope_slope, own = (v - nearest) / width, jax.grad(loss, 1)(y, nearest)
        # Away from a kink the two are equal, and the loss's own slope has no cancellation error.
        return jnp.where(jnp.abs(envelope_slope - own) * width <= 2 * eps() * jnp.abs(v), own, envelope_slope)

    return jax.jvp(slope, (v,), (jnp.ones_like(v),))


class Kinked(Loss):
    """A loss that is piecewise linear in ``z``."""

    kinked = True
    piecewise_linear = True

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> LossTerms:
        kinks, slopes = self.pieces(y)
        g = slopes[0] + sum((z > kink) * jump for kink, jump in zip(kinks, slopes[1:] - slopes[:-1], strict=True))
        # Each of these losses is 0 from its first kink to its last.
        values = xp.maximum(slopes[0] * (z - kinks[0]), 0) + xp.maximum(slopes[-1] * (z - kinks[-1]), 0)
        return LossTerms(values, g, xp.zeros_like(g))


class LogLinear(Loss):
    """Half the deviance of a likelihood whose mean is ``exp(z)``."""

    metric_scale: ClassVar[float] = 2.0

    @property
    def link(self) -> Link:
        return Log()


def as_pieces(kinks: list[Array], slopes: list[Numeric]) -> tuple[Array, Array]:
    """`Loss.pieces`, from lists whose slopes may be the same for all rows."""
    return xp.stack(kinks), xp.stack([xp.zeros_like(kinks[0]) + slope for slope in slopes])


def half_line(edge: Array, side: Array, z: Array) -> tuple[Array, Array]:
    """The interval ``[edge, ∞)`` where ``side ≥ 1``, ``(−∞, edge]`` where ``side ≤ −1``, and ``[z, z]`` elsewhere."""
    reached = 1 - by_precision(1e-6, 3e-4)
    low = xp.where(side > reached, edge, xp.where(side < -reached, -xp.inf, z))
    return low, xp.where(side > reached, xp.inf, xp.where(side < -reached, edge, z))
