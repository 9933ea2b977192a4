"""Losses for labels that are classes."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array, overwrite, stop_gradient, xp
from .._backend.choice import in_jax
from .._data.domain import BINARY, NONNEGATIVE, Domain, classes, require_count
from .._data.stored import final
from .._model.labels import LabelColumns
from .._model.links import Link, Logit, Margin
from .._model.loss import Kinked, Loss, LossTerms, as_pieces, half_line
from .._model.shared import CumulativeLogit, log_probabilities

_ONE_TRIAL = dataclasses.replace(
    BINARY, remedy=f"{BINARY.remedy} For proportions or counts, give Binomial() the columns (successes, failures)."
)
_FAILURES = dataclasses.replace(NONNEGATIVE, remedy="The failures are the trials less the successes.")


@final
class Logistic(Loss):
    """Logistic regression, ``softplus(z) − y·z`` for ``y`` in {0, 1}."""

    labels = BINARY
    link = Logit()

    def __call__(self, y: Array, z: Array) -> Array:
        # This form, unlike softplus(z) − y·z, keeps the tiny slope of a confident and correct row accurate.
        return jax.nn.softplus((1 - 2 * y) * z)

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> LossTerms:
        signs = 1 - 2 * y
        wrong = (against := signs * z) >= 0
        odds = xp.exp(xp.where(wrong, -against, against))  # of the less likely class
        likelier = 1 / (1 + odds)
        other = odds * likelier
        values = xp.where(wrong, against, 0) + xp.log1p(odds)
        return LossTerms(values, signs * xp.where(wrong, likelier, other), likelier * other)

    def label_domain(self) -> Domain:
        return _ONE_TRIAL


@final
class Binomial(Loss):
    """Logistic regression for rows of several trials: ``successes · softplus(−z) + failures · softplus(z)``.

    ``y`` has the columns (successes, failures), which need not be whole: a proportion ``p`` is ``(p, 1 − p)``. A row
    leaves with all its trials, and the mean is the probability of a success.
    """

    label_columns = LabelColumns(("successes", "failures"), (NONNEGATIVE, _FAILURES))
    arbitrary_level = True
    link = Logit()

    def __call__(self, y: Array, z: Array) -> Array:
        return y[..., 0] * jax.nn.softplus(-z) + y[..., 1] * jax.nn.softplus(z)

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> LossTerms:
        won, lost = (Logistic().terms(xp.full(len(y), label), z, None) for label in (1.0, 0.0))
        return LossTerms(*(y[:, 0] * a + y[:, 1] * b for a, b in zip(won, lost, strict=True)))

    def location(self, y: Array) -> Array:
        return xp.log((y[:, 0] + 0.5) / (y[:, 1] + 0.5))


@final
class Multinomial(Loss):
    """Cross-entropy, ``logsumexp(z) − z[y]``, with one ``z`` per class and ``y`` in 0, ..., ``classes`` − 1."""

    classes: int = eqx.field(static=True, converter=functools.partial(require_count, "Multinomial's classes", least=2))
    shift_invariant = True
    softmax = True
    categorical = True
    link = Logit()

    @property
    def outputs(self) -> int:
        return int(self.classes)

    def __call__(self, y: Array, z: Array) -> Array:
        own = jnp.where(jnp.arange(self.classes) == jnp.expand_dims(y, -1), z, 0).sum(axis=-1, keepdims=True)
        return jax.nn.logsumexp(z - own, axis=-1)

    def terms(self, y: Array, z: Array, outputs: int | None, curvature: bool = True) -> LossTerms:
        # Sum the other classes directly, not as 1 − p, so that a confident row's terms stay accurate.
        own, top = (xp.arange(self.classes)[:, None] == y).T, stop_gradient(z.max(axis=-1))
        own_z, other_odds = xp.where(own, z, 0).sum(axis=-1) - top, xp.exp(xp.where(own, -xp.inf, z - top[..., None]))
        own_odds, others = xp.exp(own_z), other_odds.sum(axis=-1)
        likeliest, whole = own_z == 0, own_odds + others
        values = xp.where(likeliest, xp.log1p(others / xp.where(likeliest, own_odds, 1)), xp.log(whole) - own_z)
        g = xp.where(own, -others[..., None], other_odds) / whole[..., None]
        if not curvature:
            return LossTerms(values, g, g)
        probabilities, classes = (
            xp.where(own, own_odds[..., None], other_odds) / whole[..., None],
            xp.arange(self.classes),
        )
        variances = probabilities * (probabilities @ (1 - xp.eye(self.classes)))
        d = overwrite(-probabilities[..., None] * probabilities[..., None, :], (..., classes, classes), variances)
        return LossTerms(values, g, d)

    def label_domain(self) -> Domain:
        return classes(self.classes)


@final
class Ordinal(Loss):
    """Proportional odds, ``P(y ≤ k) = sigmoid(thresholdₖ − z)``, for an ordered ``y`` in 0, ..., ``classes`` − 1.

    `Fit.shared` holds the fitted thresholds, which take the place of the intercept. The mean is a row of class
    probabilities, and the loss is minus the log of the true class's.
    """

    classes: int = eqx.field(static=True, converter=functools.partial(require_count, "Ordinal's classes", least=2))
    intercept = False
    categorical = True

    @property
    def link(self) -> Link:
        return CumulativeLogit(int(self.classes) - 1)

    def __call__(self, y: Array, z: Array, shared: Array) -> Array:  # type: ignore[override]
        own = jnp.arange(self.classes) == jnp.expand_dims(y, -1)
        with in_jax():
            return -jnp.where(own, log_probabilities(jnp.asarray(z), jnp.asarray(shared)), 0).sum(axis=-1)

    def window_starts(self, y: Array) -> Array | None:
        return None if self.classes <= 3 else xp.clip(y - 1, 0, self.classes - 3).astype(np.int32)

    @property
    def of_window(self) -> Loss:
        return self if self.classes <= 3 else _BetweenThresholds(np.array(self.classes - 1, np.int32))

    def shared_start(self, y: Array, z: Array, weights: Array) -> Array:
        shares = weights / weights.sum(axis=-1, keepdims=True)
        # Add a small constant, so that the thresholds differ even if a class has no weight.
        of_classes = shares @ (1.0 * (y[:, None] == xp.arange(self.classes))) + 1e-3 / len(y)
        below, mean = xp.cumsum(of_classes, axis=-1), xp.vecdot(shares, z)[..., None]
        logits = xp.log(below[..., :-1] / (below[..., -1:] - below[..., :-1]))
        # The spread of z adds to that of the logistic noise, whose variance is π²/3.
        return mean + logits * xp.sqrt(1 + xp.vecdot(shares, (z - mean) ** 2)[..., None] * 3 / xp.pi**2)

    def label_domain(self) -> Domain:
        return classes(self.classes)


class _BetweenThresholds(Loss):
    """`Ordinal` as a function of two thresholds: those around the row's class, or nearest to class 0 or ``last``."""

    last: Array
    link = CumulativeLogit(2)

    def __call__(self, y: Array, z: Array, shared: Array) -> Array:  # type: ignore[override]
        return Ordinal(3)(jnp.where(y == self.last, 2, jnp.minimum(y, 1)), z, shared)


@final
class Hinge(Kinked):
    """The support vector machine, ``max(0, 1 − t·z)`` with ``t = 2y − 1``, for ``y`` in {0, 1}."""

    labels = BINARY
    link = Margin()

    def __call__(self, y: Array, z: Array) -> Array:
        return jax.nn.relu(1 - (2 * y - 1) * z)

    def pieces(self, y: Array) -> tuple[Array, Array]:
        return as_pieces([2 * y - 1], [-y, 1 - y])


@final
class SquaredHinge(Loss):
    """The squared-loss support vector machine, ``max(0, 1 − t·z)²`` with ``t = 2y − 1``, for ``y`` in {0, 1}."""

    labels = BINARY
    partly_linear = True
    link = Margin()

    def __call__(self, y: Array, z: Array) -> Array:
        return jax.nn.relu(1 - (2 * y - 1) * z) ** 2

    def linear_range(self, y: Array, z: Array) -> tuple[Array, Array]:
        return half_line(2 * y - 1, xp.where((2 * y - 1) * z > 0, z, 0), z)
