"""Kernels: the inner product of two rows' features. A `Model` that has one fits ``z = Σ coefᵢ · kernel(x, xᵢ)``.

Any positive semidefinite JAX function of two rows that returns a scalar is a kernel too.
"""

import numbers
from typing import Any

import equinox as eqx
import jax

from ._backend.arrays import Array, stop_gradient, xp
from ._backend.choice import on_host
from ._backend.control import if_any
from ._data import domain as _domain
from ._data.names import Names, PerColumn, names_in
from ._data.stored import final
from ._model.kernel import Kernel

__all__ = ["Matern", "Polynomial", "Rbf"]

_FAR = 128.0
"""The squared distance from the mean, in length scales, at which ``‖a‖² + ‖b‖² − 2a·b`` loses two digits."""


@final
class Rbf(Kernel, PerColumn):
    """``exp(−‖(x − x′) / length‖² / 2)``, with one ``length`` or one per column."""

    length: Array = _domain.hyperparameter(_domain.POSITIVE, axes=(0, 1))

    def __init__(self, length: Any = 1.0, *, names: tuple[Names, ...] = ()) -> None:
        self.length, self.names = length, _names_of(length, names)

    def __call__(self, a: Array, b: Array) -> Array:
        return xp.exp(-_squared_distance(self, a, b) / 2)


@final
class Matern(Kernel, PerColumn):
    """The Matérn kernel, scaled as scikit-learn's is.

    Parameters
    ----------
    length
        One, or one per column.
    nu
        0.5, 1.5 or 2.5, for fits that have 0, 1 or 2 derivatives.
    """

    length: Array = _domain.hyperparameter(_domain.POSITIVE, axes=(0, 1))
    nu: float = eqx.field(static=True, default=1.5)

    def __init__(self, length: Any = 1.0, nu: float = 1.5, *, names: tuple[Names, ...] = ()) -> None:
        self.length, self.nu, self.names = length, nu, _names_of(length, names)
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"Matern's nu is {self.nu!r}, and must be 0.5, 1.5 or 2.5. Rbf is its limit as nu grows.")

    def __call__(self, a: Array, b: Array) -> Array:
        squared = 2 * self.nu * _squared_distance(self, a, b)
        # Mask the square root at a distance of 0, where it has no derivative.
        r = xp.sqrt(xp.where(squared > 0, squared, 1))
        return xp.where(squared == 0, 1, xp.exp(-r) * (1 + r * (self.nu > 1) + squared / 3 * (self.nu > 2)))


@final
class Polynomial(Kernel):
    """``(x·x′ + constant) ** degree``."""

    degree: int = eqx.field(static=True, default=2)
    constant: Array = _domain.hyperparameter(_domain.NONNEGATIVE, default=1.0)

    def __check_init__(self) -> None:
        if not isinstance(self.degree, numbers.Integral) or self.degree < 1:
            raise ValueError(f"Polynomial's degree is {self.degree!r}, and must be a whole number of at least 1.")

    def __call__(self, a: Array, b: Array) -> Array:
        return (xp.vecdot(a, b) + self.constant) ** int(self.degree)


def _names_of(length: object, kept: tuple[Names, ...]) -> tuple[Names, ...]:
    """The labels of ``length``. Those ``kept`` by ``dataclasses.replace`` still apply to a JAX array of their size."""
    if kept and isinstance(length, jax.Array) and length.shape == (len(kept[0].labels),):
        return kept
    return names_in(length=length)


def _squared_distance(kernel: Any, a: Array, b: Array) -> Array:
    if kernel.length.shape not in ((), a.shape[-1:]):
        raise ValueError(
            f"{type(kernel).__name__}'s length has shape {kernel.length.shape}, but X has {a.shape[-1]} columns. "
            "Give one length, or one per column."
        )

    def by_differences() -> Array:
        differences = (a - b) * (1 / kernel.length)
        return xp.einsum("...j,...j->...", differences, differences) if on_host() else xp.sum(differences**2, axis=-1)

    if on_host() or b.ndim != 2 or getattr(kernel, "nu", 1) < 1:
        return by_differences()
    # ‖a‖² + ‖b‖² − 2a·b is a matrix product, and ten times as fast to differentiate. It cancels far from the mean, and
    # at distances near 0, to which only the Matérn kernel with nu = 0.5 is sensitive.
    centre = stop_gradient(b.mean(axis=0))
    first, second = (a - centre) / kernel.length, (b - centre) / kernel.length
    norms = xp.sum(first**2, axis=-1) + xp.sum(second**2, axis=-1)

    def by_products() -> Array:
        squared = norms - 2 * xp.einsum("...j,...j->...", first, second)
        return squared - stop_gradient(xp.minimum(squared, 0))

    return if_any(~(norms < _FAR), jax.checkpoint(by_differences), by_products)
