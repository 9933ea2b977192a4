"""A loss and a penalty."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

from .. import losses, penalties
from .._backend.arrays import Numeric, to_backend
from .._backend.precision import as_floats, working_dtype
from .._data.stored import replaced
from .._data.types import JaxFunction
from ..penalties._base import Penalty
from .function import Function, as_pytree, name_of
from .kernel import kernel_snapshot
from .loss import Loss


class Model(eqx.Module):
    """The problem ``minimize Σ wᵢ · loss(yᵢ, zᵢ) + penalty(coef)``, with ``z = X·coef + intercept + offset``.

    A model holds no data. It is a pytree whose leaves are its hyperparameters, so it passes through ``jax.jit``,
    ``jax.vmap`` and ``jax.grad``. The loss is a sum, not a mean. A result keeps the values that your functions
    read from closures and globals as they were at the call, except within a ``jax.pure_callback``.

    Parameters
    ----------
    loss
        One of `alojax.losses`, or a JAX function ``(y, z)`` of one row. An Equinox module keeps its leaves.
    penalty
        One of `alojax.penalties`, a sum of them, or a smooth JAX function of the coefficients. With none, and more
        than one solution, the fit is the solution of least ℓ2 norm.
    intercept
        Whether to fit an intercept, which is never penalized. ``Ordinal`` has none, and ``Cox`` sets its own.
    kernel
        One of `alojax.kernels`, or a JAX function of two rows. X is then replaced by the kernel's features, whose
        penalty must be a plain ``Ridge`` or none.
    standardize
        If true, the penalty sees the coefficients of columns of unit weighted standard deviation, as in glmnet.
        Coefficients are reported, and a ``Box`` bounds them, in the columns' own units. A refit takes the scales from
        its own training rows. ALO keeps those of all rows, and is checked for that.
    """

    loss: JaxFunction
    penalty: Penalty | None
    intercept: bool = eqx.field(static=True)
    kernel: JaxFunction | None
    standardize: bool = eqx.field(static=True, default=False)

    def __init__(
        self,
        loss: JaxFunction,
        penalty: Penalty | JaxFunction | None = None,
        *,
        intercept: bool = True,
        kernel: JaxFunction | None = None,
        standardize: bool = False,
    ) -> None:
        if isinstance(loss, Penalty) or isinstance(penalty, Loss):
            raise ValueError("Model got a penalty for its loss, or a loss for its penalty. Write Model(loss, penalty).")
        loss = as_pytree(loss)
        self.loss = losses.Custom(loss) if isinstance(loss, Function) else loss
        self.penalty = penalty if penalty is None or isinstance(penalty, Penalty) else penalties.Custom(1.0, penalty)
        self.intercept, self.kernel = bool(intercept), None if kernel is None else as_pytree(kernel)
        self.standardize = bool(standardize)
        if kernel is not None and standardize:
            raise ValueError(
                f"standardize cannot go with the kernel {name_of(kernel)}, whose features are not the columns of X. "
                "Standardize X itself, or give the kernel a length per column."
            )
        if kernel is not None and not is_plain_ridge(self.penalty):
            raise ValueError(
                f"{_describe(self.penalty)} cannot go with the kernel {name_of(kernel)}, whose features are not the "
                "columns of X. Use Ridge without factors, and weigh columns by the kernel's lengths."
            )
        if self.penalty is not None and not self.penalty.convex and loss_of(self).kinked:
            raise ValueError(
                f"{_describe(self.penalty)} is not convex, so it needs a smooth loss, and {name_of(loss)} has a kink. "
                "Use a smooth loss such as Huber, or a convex penalty."
            )
        if isinstance(penalty, penalties.MinL1) and not loss_of(self).quadratic:
            raise ValueError(
                f"MinL1 chooses among least-squares solutions, so it cannot go with {name_of(loss)}. Use Squared(), or "
                "a Lasso with a small strength."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"standardize": False} | state)  # which releases 0.1 and 0.2 did not store

    def __repr__(self) -> str:
        parts = [_describe(part) for part in (self.loss, self.penalty) if part is not None]
        parts += ["intercept=False"] * (not self.intercept) + ["standardize=True"] * self.standardize
        return f"Model({', '.join(parts + [f'kernel={_describe(self.kernel)}'] * (self.kernel is not None))})"


def is_plain_ridge(penalty: Penalty | None) -> bool:
    """Whether the penalty is a multiple of the squared norm, if only 0 times it."""
    return penalty is None or (isinstance(penalty, penalties.Ridge) and penalty.factors is None)


def refits_share_scales(model: Model) -> bool:
    """Whether the model standardizes, and its batched refits first use the full data's scales and need correcting."""
    return model.standardize and (model.penalty is None or model.penalty.convex)


def loss_of(model: Model) -> Loss:
    """The model's loss. A user's module is stored bare, so that its fields are where the user expects them."""
    return model.loss if isinstance(model.loss, Loss) else losses.Custom(model.loss)


Over: TypeAlias = str | Sequence[str] | Callable[[Any], object]
"""The names of a `Model`'s leaves to tune, or a function that selects them."""


def parts_of(model: Model) -> list[object]:
    """The modules that may declare hyperparameters."""
    summands = () if model.penalty is None else model.penalty.summands
    return [loss_of(model), model.kernel, model.penalty, *(part for part in summands if part is not model.penalty)]


def with_strength(model: Model, strength: Numeric) -> Model:
    """The same model at another strength."""
    return replaced(model, penalty=replaced(model.penalty, strength=as_floats(strength)))


def snapshot_of(model: Model, columns: int, labels: tuple[int, ...], outputs: int | None) -> Model:
    """The model as solvers take it: in the working precision, with a `snapshot` of each user function."""

    def cast(leaf: Any) -> Any:
        return leaf.astype(working_dtype()) if eqx.is_inexact_array(leaf) and leaf.dtype != working_dtype() else leaf

    model, per_output = jax.tree.map(cast, to_backend(model)), () if outputs is None else (outputs,)
    return replaced(
        model,
        loss=loss_of(model).snapshot(labels, per_output),
        intercept=model.intercept if (required := loss_of(model).intercept) is None else required,
        penalty=None if model.penalty is None else model.penalty.snapshot((columns, *per_output)),
        kernel=None if model.kernel is None else kernel_snapshot(model.kernel, columns),
    )


def _describe(part: object) -> str:
    if isinstance(part, jax.Array | np.ndarray):
        is_number = part.ndim == 0 and not isinstance(part, jax.core.Tracer) and part.dtype.kind == "f"
        return f"{float(part):.6g}" if is_number else f"{part.dtype}{list(part.shape)}"
    if isinstance(part, penalties.MinL1):
        return "MinL1()"
    if isinstance(part, penalties.Box):
        return f"Box({_describe(part.lower)}, {_describe(part.upper)})"
    if isinstance(part, Penalty) and len(part.summands) > 1:
        return f"{_describe(part.strength)} × ({' + '.join(map(_describe, part.summands))})"
    if isinstance(part, Function) or not dataclasses.is_dataclass(part):
        return name_of(part) if callable(part) else repr(part)
    shown = [(field.name, getattr(part, field.name)) for field in dataclasses.fields(part) if field.repr]
    arguments = ", ".join(f"{name}={_describe(value)}" for name, value in shown if value is not None)
    return f"{type(part).__name__}({arguments})"
