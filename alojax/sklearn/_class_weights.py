"""Class weights as part of the loss, so that they weigh the fit and not the risk."""

from typing import Any, Self

import equinox as eqx
import numpy as np

from .. import Model, losses
from .._backend.arrays import Array, xp
from .._data.domain import Domain, as_leaf
from .._data.stored import replaced
from .._data.types import JaxFunction
from .._model.loss import Loss


def _of_plain(name: str) -> Any:
    """A property that reads the attribute of this name from the loss without class weights."""
    return property(lambda self: getattr(self._loss, name))


class ClassWeighted(Loss):
    """``factors[y] · plain(y, z)``. Every other property is that of the ``plain`` loss."""

    plain: JaxFunction
    factors: Array = eqx.field(converter=as_leaf)

    @property
    def _loss(self) -> Loss:
        return self.plain if isinstance(self.plain, Loss) else losses.Custom(self.plain)

    shift_invariant = _of_plain("shift_invariant")
    intercept = _of_plain("intercept")
    link = _of_plain("link")
    kinked = _of_plain("kinked")
    piecewise_linear = _of_plain("piecewise_linear")
    outputs = _of_plain("outputs")
    categorical = _of_plain("categorical")

    def __call__(self, y: Array, z: Array, *shared: Array) -> Array:
        return self._factor(y) * self._loss(y, z, *shared)

    def shared_start(self, y: Array, z: Array, weights: Array) -> Array:
        return self._loss.shared_start(y, z, self._factor(y) * weights)

    def window_starts(self, y: Array) -> Array | None:
        return self._loss.window_starts(y)

    @property
    def of_window(self) -> Loss:
        return replaced(self, plain=self._loss.of_window)

    def proximal(self, y: Array, v: Array, t: Array) -> Array:
        return self._loss.proximal(y, v, self._factor(y) * t)

    def pieces(self, y: Array) -> tuple[Array, Array]:
        kinks, slopes = self._loss.pieces(y)
        return kinks, self._factor(y) * slopes

    def snapshot(self, labels: tuple[int, ...], predictions: tuple[int, ...]) -> Self:
        return replaced(self, plain=self._loss.snapshot(labels, predictions))

    def label_domain(self) -> Domain:
        return self._loss.label_domain()

    def _factor(self, y: Array) -> Array:
        return xp.asarray(self.factors)[y.astype(np.int32)]


def with_class_weights(model: Model, factors: np.ndarray) -> Model:
    return replaced(model, loss=ClassWeighted(model.loss, factors))


def without_class_weights(model: Model) -> Model:
    return replaced(model, loss=model.loss.plain) if isinstance(model.loss, ClassWeighted) else model
