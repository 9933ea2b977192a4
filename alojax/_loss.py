"""What the engine asks of a loss."""

import abc
from typing import ClassVar

from jax import Array

from ._domain import BINARY, REAL, Domain
from ._links import Identity, Link, Log
from ._stored import Stored


class Loss(Stored):
    """A function of one row's label ``y`` and linear prediction ``z``. Its derivatives come from autodiff."""

    labels: ClassVar[Domain] = REAL
    quadratic: ClassVar[bool] = False
    """Whether the second derivative in ``z`` is a positive constant, which makes ALO exact and opens fast paths."""
    shift_invariant: ClassVar[bool] = False
    """Whether adding one number to all outputs changes nothing."""
    metric_scale: ClassVar[float] = 1.0
    """The default metric is this multiple of the loss."""

    @property
    def link(self) -> Link:
        """How ``z`` stands for the mean of ``y``."""
        return Identity()

    @property
    def kinked(self) -> bool:
        """Whether the slope in ``z`` jumps, so that the loss is used through its prox."""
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
    def categorical(self) -> bool:
        """Whether ``y`` is a class."""
        return self.labels is BINARY

    @abc.abstractmethod
    def __call__(self, y: Array, z: Array) -> Array: ...

    def proximal(self, y: Array, v: Array, t: Array) -> Array:
        """For a kinked loss, the ``z`` that minimizes ``t · loss(y, z) + (z − v)² / 2``."""
        raise NotImplementedError

    def pieces(self, y: Array) -> tuple[Array, Array]:
        """For all rows: the (k, rows) kinks in ascending order, and the (k + 1, rows) slopes around them."""
        raise NotImplementedError

    def label_domain(self) -> Domain:
        """``labels``, narrowed by concrete hyperparameters where they matter."""
        return self.labels

    def metric(self, y: Array, z: Array) -> Array:
        """The default metric of one row, and its mean over several targets."""
        return self.metric_scale * self(y, z).mean()


class Kinked(Loss):
    """A loss that is piecewise linear in ``z``."""

    @property
    def kinked(self) -> bool:
        return True

    @property
    def piecewise_linear(self) -> bool:
        return True


class LogLinear(Loss):
    """Half the deviance of a likelihood whose mean is ``exp(z)``."""

    metric_scale: ClassVar[float] = 2.0

    @property
    def link(self) -> Link:
        return Log()
