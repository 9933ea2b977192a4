"""What the engine asks of a loss."""

import abc
from typing import ClassVar

import equinox as eqx
from jax import Array

from ._domain import REAL, Domain


class Loss(eqx.Module):
    """A function of one row's label ``y`` and linear prediction ``z``. Its derivatives come from autodiff."""

    labels: ClassVar[Domain] = REAL
    quadratic: ClassVar[bool] = False
    """Whether the second derivative in ``z`` is a positive constant, which makes ALO exact and opens fast paths."""
    metric_scale: ClassVar[float] = 1.0
    """The default metric is this multiple of the loss."""

    @property
    def kinked(self) -> bool:
        """Whether the slope in ``z`` jumps, so that the loss is used through its prox."""
        return False

    @abc.abstractmethod
    def __call__(self, y: Array, z: Array) -> Array: ...

    def label_domain(self) -> Domain:
        """``labels``, narrowed by concrete hyperparameters where they matter."""
        return self.labels

    def metric(self, y: Array, z: Array) -> Array:
        """The default metric of one row."""
        return self.metric_scale * self(y, z)
