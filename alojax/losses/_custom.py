"""The user's own loss."""

from typing import ClassVar, Self

import equinox as eqx

from .._backend.arrays import Array
from .._backend.snapshot import snapshot
from .._data.domain import require_count
from .._data.stored import replaced
from .._data.types import JaxFunction
from .._model.final import final
from .._model.function import as_optional_pytree, as_pytree, call_for_scalar, call_on_row, snapshot_in_range
from .._model.links import Link, Supplied, Undeclared
from .._model.loss import Loss


@final
class Custom(Loss):
    """The user's loss. `Model` wraps a plain function in this.

    Parameters
    ----------
    fn
        A JAX function ``(y, z)`` of one row, or an Equinox module that is called so. Without a ``prox`` it must have a
        continuous derivative in ``z``. It need not be convex; the fit is then a local minimum. If ``y`` has several
        columns, it gets a row of them.
    outputs
        Makes ``z`` a vector of this length.
    prox
        For a convex loss with a kink: ``prox(y, v, t)`` is the ``z`` that minimizes ``t · fn(y, z) + (z − v)² / 2``.
    mean
        A JAX function from one row's ``z`` to the mean of ``y``, such as ``jnp.exp``, for ``predict_mean`` and the
        built-in metrics. Without one, they take ``z`` as it is.
    """

    fn: JaxFunction = eqx.field(converter=as_pytree)
    outputs: int | None = eqx.field(static=True, default=None, kw_only=True)
    prox: JaxFunction | None = eqx.field(converter=as_optional_pytree, default=None, kw_only=True)
    mean: JaxFunction | None = eqx.field(converter=as_optional_pytree, default=None, kw_only=True)
    arbitrary_level: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.outputs is not None:
            require_count("Custom's outputs", self.outputs, 1)
            if self.prox is not None:
                raise ValueError("Custom got both outputs and a prox, but a loss with a kink must have one output.")

    @property
    def takes_any_labels(self) -> bool:
        return True

    @property
    def kinked(self) -> bool:
        return self.prox is not None

    @property
    def supplied_prox(self) -> bool:
        return self.kinked

    @property
    def link(self) -> Link:
        return Undeclared() if self.mean is None else Supplied(self.mean)

    def __call__(self, y: Array, z: Array) -> Array:
        return _loss_of_row(self.fn, y, z)

    def proximal(self, y: Array, v: Array, t: Array) -> Array:
        assert self.prox is not None
        return _prox_of_row(self.prox, y, v, t)

    def snapshot(self, labels: tuple[int, ...], predictions: tuple[int, ...]) -> Self:
        prox = self.prox and snapshot(self.prox, _prox_of_row, labels, (), (), order=1)
        mean = self.mean and Supplied(self.mean).snapshot(predictions).fn
        fn = snapshot_in_range(self.fn, _loss_of_row, "loss", {"y": labels, "z": predictions})
        return replaced(self, fn=fn, prox=prox, mean=mean)


def _loss_of_row(fn: JaxFunction, y: Array, z: Array) -> Array:
    return call_on_row(fn, "loss", y, z)


def _prox_of_row(prox: JaxFunction, y: Array, v: Array, t: Array) -> Array:
    return call_for_scalar(prox, "loss's prox", "It takes one row's y, and the scalars v and t.", y, v, t)
