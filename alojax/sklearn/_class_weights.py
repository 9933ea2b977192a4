"""Class weights as part of the loss, so that they weigh the fit and not the risk."""

from typing import Self

import equinox as eqx
import numpy as np

from .. import Model, losses
from .._backend.arrays import Array, xp
from .._data.domain import Domain, as_leaf
from .._data.stored import replaced
from .._data.types import JaxFunction
from .._model.links import Link
from .._model.loss import Loss


class ClassWeighted(Loss):
    """``factors[y] · plain(y, z)``. Every other property is that of the ``plain`` loss."""

    plain: JaxFunction
    factors: Array = eqx.field(converter=as_leaf)

    @property
    def _loss(self) -> Loss:
        return self.plain if isinstance(self.plain, Loss) else losses.Custom(self.plain)

    @property
    def shift_invariant(self) -> bool:  # type: ignore[override]
        return self._loss.shift_invariant

    @property
    def intercept(self) -> bool | None:  # type: ignore[override]
        return self._loss.intercept

    @property
    def link(self) -> Link:
        return self._loss.link

    @property
    def kinked(self) -> bool:
        return self._loss.kinked

    @property
    def piecewise_linear(self) -> bool:
        return self._loss.piecewise_linear

    @property
    def supplied_prox(self) -> bool:
        return self._loss.supplied_prox

    @property
    def outputs(self) -> int | None:
        return self._loss.outputs

    @property
    def categorical(self) -> bool:
        return self._loss.categorical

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
