"""Class weights as part of the loss, where they shape the fit and leave the weights of the score alone."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .. import Model
from .._domain import Domain
from .._links import Link
from .._loss import Loss
from .._model import loss_of


class ClassWeighted(Loss):
    """A model's loss, times the factor of each row's class."""

    plain: Callable[..., Any]
    factors: Array = eqx.field(converter=jnp.asarray)

    @property
    def _loss(self) -> Loss:
        return loss_of(Model(self.plain))

    @property
    def shift_invariant(self) -> bool:  # type: ignore[override]
        return self._loss.shift_invariant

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

    def __call__(self, y: Array, z: Array) -> Array:
        return self._factor(y) * self._loss(y, z)

    def proximal(self, y: Array, v: Array, t: Array) -> Array:
        return self._loss.proximal(y, v, self._factor(y) * t)

    def pieces(self, y: Array) -> tuple[Array, Array]:
        kinks, slopes = self._loss.pieces(y)
        return kinks, self._factor(y) * slopes

    def label_domain(self) -> Domain:
        return self._loss.label_domain()

    def _factor(self, y: Array) -> Array:
        return jnp.asarray(self.factors)[y.astype(jnp.int32)]


def with_class_weights(model: Model, factors: Any) -> Model:
    return eqx.tree_at(lambda model: model.loss, model, ClassWeighted(model.loss, factors))


def without_class_weights(model: Model) -> Model:
    weighted = isinstance(model.loss, ClassWeighted)
    return eqx.tree_at(lambda model: model.loss, model, replace_fn=lambda loss: loss.plain) if weighted else model
