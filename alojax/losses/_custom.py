"""The user's own loss."""

import inspect
from typing import Self

import equinox as eqx
import numpy as np

from .._backend.arrays import Array
from .._backend.snapshot import snapshot
from .._data.domain import REAL, hyperparameter, require_count
from .._data.stored import final, replaced
from .._data.types import JaxFunction
from .._model.function import Function, as_optional_pytree, as_pytree, call_for_scalar, call_on_row, snapshot_in_range
from .._model.inferred_link import inferred_link, is_shift_invariant
from .._model.links import Link, Supplied
from .._model.loss import Loss
from .._model.shared import OfWholeRow, OwnShared


def _as_mean(fn: object) -> JaxFunction | None:
    """The argument ``mean`` as a function of one vector. One of two arguments is wrapped in `OfWholeRow`."""
    if (mean := as_optional_pytree(fn)) is None:
        return None
    return mean if _takes(mean, 1) else OfWholeRow(mean)


def _takes(fn: JaxFunction, count: int) -> bool:
    """Whether the signature of ``fn`` allows ``count`` positional arguments."""
    try:
        inspect.signature(fn.fn if isinstance(fn, Function) else fn).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        pass  # It has no signature.
    return True


def _require_arguments(fn: JaxFunction, shared: bool) -> None:
    if shared and _takes(fn, 2) and not _takes(fn, 3):
        raise ValueError("Custom got a start for shared, but the loss takes only (y, z). Write it as fn(y, z, shared).")
    if not shared and _takes(fn, 3) and not _takes(fn, 2):
        raise ValueError(
            "The loss takes three arguments, and gets only (y, z). If the third holds parameters to fit, give their "
            "start, as in Custom(fn, shared=np.zeros(1))."
        )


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
    shared
        A vector at which to start parameters that all rows share, such as a log scale. The loss is then
        ``fn(y, z, shared)``, and should take any real values for them. They are fitted with the coefficients, have no
        penalty, move in each held-out fit, and end in `Fit.shared`.
    prox
        For a convex loss with a kink: ``prox(y, v, t)`` is the ``z`` that minimizes ``t · fn(y, z) + (z − v)² / 2``.
    mean
        A JAX function from one row's ``z`` to the mean of ``y``, such as ``jnp.exp``, for ``predict_mean`` and the
        built-in metrics. It may be ``mean(z, shared)``. Without one, the loss's slope shows whether the mean is ``z``,
        ``exp(z)`` or, for one output, ``sigmoid(z)``. If labels and outputs differ in number, nothing is inferred:
        ``predict_mean`` gives ``z``, and intervals and ``r2`` are refused.
    """

    fn: JaxFunction = eqx.field(converter=as_pytree)
    outputs: int | None = eqx.field(static=True, default=None, kw_only=True)
    prox: JaxFunction | None = eqx.field(converter=as_optional_pytree, default=None, kw_only=True)
    mean: JaxFunction | None = eqx.field(converter=_as_mean, default=None, kw_only=True)
    shared: Array | None = hyperparameter(REAL, axes=(1,), structural=True, default=None, kw_only=True)
    _inferred: Link | None = eqx.field(static=True, default=None, init=False, repr=False)
    """In a snapshot, the link that was inferred if there is no ``mean``. It cannot be inferred while tracing."""
    _shift_invariant: bool = eqx.field(static=True, default=False, init=False, repr=False)
    """In a snapshot, the result of `is_shift_invariant`."""
    arbitrary_level = True
    takes_any_labels = True

    def __post_init__(self) -> None:
        self._inferred, self._shift_invariant = None, False

    def __check_init__(self) -> None:
        if self.outputs is not None:
            require_count("Custom's outputs", self.outputs, 1)
            if self.prox is not None:
                raise ValueError("Custom got both outputs and a prox, but a loss with a kink must have one output.")
        if self.shared is None:
            return
        if self.shared.ndim != 1 or not self.shared.size:
            raise ValueError(
                f"Custom's start for shared has shape {self.shared.shape}, and must be a vector with a value for each "
                "shared parameter, such as np.zeros(1)."
            )
        if self.prox is not None or self.outputs is not None:
            raise ValueError(
                "Custom got shared with outputs or a prox, but shared parameters need a smooth loss of one output. "
                "Make each a further output, and give that output large factors in the penalty."
            )

    @property
    def shift_invariant(self) -> bool:  # type: ignore[override]
        return self._shift_invariant

    @property
    def kinked(self) -> bool:
        return self.prox is not None

    @property
    def link(self) -> Link:
        link = self._link_without_mean() if self.mean is None else Supplied(self.mean)
        return link if self.shared is None else OwnShared(self.shared_count, link, isinstance(self.mean, OfWholeRow))

    def _link_without_mean(self) -> Link:
        return self._inferred or inferred_link(self.fn, _loss_of_row, self.outputs, self.shared_count)

    @property
    def shared_count(self) -> int:
        return 0 if self.shared is None else np.shape(self.shared)[-1]

    def __call__(self, y: Array, z: Array, *shared: Array) -> Array:
        return _loss_of_row(self.fn, y, z, *shared)

    def shared_start(self, y: Array, z: Array, weights: Array) -> Array:
        assert self.shared is not None
        return self.shared

    def without_start(self) -> Self:
        return self if self.shared is None else replaced(self, shared=(0.0,) * self.shared_count)

    def proximal(self, y: Array, v: Array, t: Array) -> Array:
        assert self.prox is not None
        return _prox_of_row(self.prox, y, v, t)

    def snapshot(self, labels: tuple[int, ...], predictions: tuple[int, ...]) -> Self:
        _require_arguments(self.fn, self.shared is not None)
        prox = self.prox and snapshot(self.prox, _prox_of_row, labels, (), (), order=1)
        shapes = {"y": labels, "z": predictions} | ({} if self.shared is None else {"shared": (self.shared_count,)})
        mean: JaxFunction | None
        if isinstance(self.mean, OfWholeRow):
            mean = self.mean.snapshot(self.shared_count)
        else:
            mean = self.mean and Supplied(self.mean).snapshot(predictions).fn
        fn = snapshot_in_range(self.fn, _loss_of_row, "loss", shapes)
        outputs, inferred = self.outputs or 1, None if mean else self._link_without_mean()
        invariant = self._shift_invariant or (outputs > 1 and is_shift_invariant(fn, labels, outputs))
        return replaced(self, fn=fn, prox=prox, mean=mean, _inferred=inferred, _shift_invariant=invariant)


def _loss_of_row(fn: JaxFunction, y: Array, z: Array, *shared: Array) -> Array:
    return call_on_row(fn, "loss", y, z, *shared)


def _prox_of_row(prox: JaxFunction, y: Array, v: Array, t: Array) -> Array:
    return call_for_scalar(prox, "loss's prox", "It takes one row's y, and the scalars v and t.", y, v, t)
