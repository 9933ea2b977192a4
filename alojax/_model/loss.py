"""What the engine asks of a loss."""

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
from .labels import LabelColumns, first_label
from .links import Identity, Link, Log, Shared, has_strata
from .survival_labels import Spells


class LossTerms(NamedTuple):
    """Each row's loss, and its first and second derivatives in ``z``.

    With K outputs ``g`` has an axis over them and ``d`` two, unless the loss is quadratic and so curves alike in all.
    Where a loss couples the rows, a problem's ``d`` is no array, and is used only through that problem's methods.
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
    """Whether it is smooth and convex, but linear over a `linear_range`, so that a fit may have many solutions."""
    softmax: ClassVar[bool] = False
    """Whether a row's curvature is ``diag(p) − ppᵀ``, where ``p`` is its slope with 1 added at its label."""
    arbitrary_level: ClassVar[bool] = False
    """Whether it may hold a constant, as a log-likelihood does, so that its size says nothing about the fit."""
    censored: ClassVar[bool] = False
    """Whether ``y`` holds times to an event, as `spells`."""
    intercept: ClassVar[bool | None] = None
    """Whether its fits have one, unless that is the model's to say."""
    metric_scale: ClassVar[float] = 1.0
    """The default metric is this multiple of the loss."""

    @property
    def link(self) -> Link:
        """How ``z`` stands for the mean of ``y``."""
        return Identity()

    @property
    def kinked(self) -> bool:
        """Whether the slope in ``z`` jumps, so that the loss is used through its `envelope`."""
        return False

    @property
    def piecewise_linear(self) -> bool:
        """Whether it is kinked, and also knows its `pieces`."""
        return False

    @property
    def supplied_prox(self) -> bool:
        """Whether its prox is the user's, and so has to be checked."""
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
        """For a partial likelihood, which has no value for one row: its rule for events at one time."""
        return None

    @property
    def couples_rows(self) -> bool:
        """Whether one row's prediction changes the slopes of others, once any shared parameters have followed it."""
        return self.shared_count > 0 or self.tie_rule is not None

    @property
    def coupled_numbers(self) -> int:
        """If it `couples_rows`, about how many numbers a row's derivatives take."""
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
        """Its value for a prediction as the link has it."""
        call: Callable[..., Array] = self
        return call(y, *link.split(z)) if isinstance(link := self.link, Shared) else call(y, z)

    def shared_start(self, y: Array, z: Array, weights: Array) -> Array:
        """Where to look for the best shared parameters. The predictions and weights may have leading axes."""
        raise NotImplementedError

    def window_starts(self, y: Array) -> Array | None:
        """If each row's loss reads only a few adjacent shared parameters, the place of the first of them."""
        return None

    @property
    def of_window(self) -> "Loss":
        """The same loss, as a function of those few."""
        return self

    def spells(self, y: Array) -> Spells:
        """The columns of a ``y`` that is ``censored``."""
        return Spells.of(y, has_strata(self.link))

    def outcomes(self, y: Array) -> Array:
        """What folds are stratified by, if it holds classes."""
        return self.spells(y).event if self.censored else y

    def without_start(self) -> Self:
        """For scoring alone: with no array that only a fit needs."""
        return self

    def for_counts(self) -> Self:
        """The same, where a weight is a number of repeated rows. A sum over rows needs no change."""
        return self

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> LossTerms:
        """For all rows. ``z`` may have leading axes. Without ``curvature``, ``d`` means nothing.

        Autodiff gives them. The commonest losses write them out as well, which on the host takes a third of the time
        and compiles nothing.
        """
        if not curvature and (starts := self.window_starts(y)) is not None:
            link = self.link
            assert isinstance(link, Shared)
            window, jacobian = link.window(z[..., 1:], starts)
            narrow = xp.concatenate([z[..., :1], window], axis=-1)
            values, g, _ = self.of_window.terms(y, narrow, narrow.shape[-1], False)
            g = xp.concatenate([g[..., :1], xp.einsum("...m,...mk->...k", g[..., 1:], jacobian)], axis=-1)
            return LossTerms(values, g, g)
        # The host compiles one function for both uses, unless the second derivatives are those of outputs.
        of_row = _with_curvature if curvature or (on_host() and (outputs is None or self.shared_count)) else _with_slope
        return over_rows(of_row, self, y, z, axes=(y.ndim - 1, int(outputs is not None)))

    def envelope(self, y: Array, v: Array, width: Array) -> tuple[Array, Array]:
        """For a kinked loss: the slope and curvature at ``v`` of each row's Moreau envelope of this width."""
        if self.piecewise_linear:
            return envelope_of_pieces(*self.pieces(y), v, width)
        return over_rows(_envelope_by_prox, self, y, v, width, axes=(y.ndim - 1, 0, 0))

    def snapshot(self, labels: tuple[int, ...], predictions: tuple[int, ...]) -> Self:
        """With a `snapshot` of each function of the user's, for a row's ``y`` and ``z`` of these shapes."""
        return self

    def proximal(self, y: Array, v: Array, t: Array) -> Array:
        """For a kinked loss that has no `pieces`, the ``z`` that minimizes ``t · loss(y, z) + (z − v)² / 2``."""
        raise NotImplementedError

    def pieces(self, y: Array) -> tuple[Array, Array]:
        """For all rows: the (k, rows) kinks in ascending order, and the (k + 1, rows) slopes around them."""
        raise NotImplementedError

    def linear_range(self, y: Array, z: Array) -> tuple[Array, Array]:
        """For all rows: the ends of the linear part that ``z`` is in or all but touches, and otherwise ``z`` twice."""
        raise NotImplementedError

    def label_domain(self) -> Domain:
        """``labels``, narrowed by concrete hyperparameters where they matter."""
        return self.labels if self.label_columns is None else self.label_columns.domain

    def require_labels(self, y: Array, context: str) -> None:
        """Raise unless they are in the `label_domain`. Traced values pass."""
        if self.label_columns is None:
            require("y", y, self.label_domain(), context)
        else:
            self.label_columns.require(y, context)

    def location(self, y: Array) -> Array:
        """For all rows: a number that stands for the label, by which solvers guess the scale of ``z``."""
        return first_label(y)


def with_counts(value: Any) -> Any:
    """A model, a list of them or a metric, with each loss as it is `for_counts`."""

    def is_loss(part: object) -> bool:
        return isinstance(part, Loss)

    if not any(is_loss(part) and part.for_counts() is not part for part in jax.tree.leaves(value, is_leaf=is_loss)):
        return value
    return jax.tree.map(lambda part: part.for_counts() if is_loss(part) else part, value, is_leaf=is_loss)


def envelope_of_pieces(kinks: Array, slopes: Array, v: Array, width: Array) -> tuple[Array, Array]:
    """`Loss.envelope`, from `Loss.pieces`."""
    slope, at_kink = slopes[0], xp.zeros(v.shape, bool)
    for piece in range(len(kinks)):
        pressed = (v - kinks[piece]) / width
        under, over = pressed < slopes[piece], pressed > slopes[piece + 1]
        slope, at_kink = xp.where(under, slope, xp.where(over, slopes[piece + 1], pressed)), at_kink | ~(under | over)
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
        pressed, own = (v - nearest) / width, jax.grad(loss, 1)(y, nearest)
        # Away from a kink the two agree, and the loss's own slope has not been through a subtraction.
        return jnp.where(jnp.abs(pressed - own) * width <= 2 * eps() * jnp.abs(v), own, pressed)

    return jax.jvp(slope, (v,), (jnp.ones_like(v),))


class Kinked(Loss):
    """A loss that is piecewise linear in ``z``."""

    @property
    def kinked(self) -> bool:
        return True

    @property
    def piecewise_linear(self) -> bool:
        return True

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


def half_line(edge: Array, way: Array, z: Array) -> tuple[Array, Array]:
    """The half-line from ``edge`` where ``z`` has come all the ``way`` to it, which is ±1, and elsewhere ``z``."""
    reached = 1 - by_precision(1e-6, 3e-4)
    low = xp.where(way > reached, edge, xp.where(way < -reached, -xp.inf, z))
    return low, xp.where(way > reached, xp.inf, xp.where(way < -reached, edge, z))
