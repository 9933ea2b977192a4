"""Modules whose pickles outlast a release of this package, and one of JAX."""

import copy
import dataclasses
import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

import equinox as eqx
import jax
import numpy as np

from .._backend.accelerator import host_device

M = TypeVar("M")

_JAX = ("jax.numpy", "jax.nn", "jax.lax", "jax.scipy.special", "jax.numpy.linalg")

UNROUNDED = "_unrounded"
"""The attribute, which is no field, under which a result that was rounded to float32 keeps its original."""

RENAMED_FIELDS: dict[type, dict[str, str]] = {}
"""For a class, the present name of each field that a release stored under another. `_pickles` fills it."""
C = TypeVar("C", bound=type)


class Stored(eqx.Module):
    """A module whose pickles keep loading as it gains fields. Those must have defaults, which hold no arrays."""

    def __getstate__(self) -> dict[str, object]:
        return {name: portable(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = (field for field in dataclasses.fields(self) if field.default is not dataclasses.MISSING)
        renamed = RENAMED_FIELDS.get(type(self), {})
        vars(self).update({field.name: field.default for field in fields})
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    def __copy__(self) -> Self:
        # The default would hand the result of __getstate__ to __setstate__ without a pickle in between.
        same = object.__new__(type(self))
        vars(same).update(vars(self))
        return same


def replaced(module: M, **fields: object) -> M:
    """A copy of a module with other fields, which are neither converted nor checked."""
    changed = object.__new__(type(module))
    vars(changed).update({name: value for name, value in vars(module).items() if name != UNROUNDED} | fields)
    return changed


def jax_array(values: np.ndarray) -> jax.Array:
    """What a pickle calls to restore an array."""
    with jax.default_device(host_device()):
        return jax.device_put(values)


class _Portable:
    """Pickles as a call that restores a value. JAX's own pickles name private functions, which any release may move."""

    def __init__(self, value: Any, restore: Callable[[Any], object], argument: object) -> None:
        self._value, self._call = value, (restore, (argument,))

    def __call__(self, *args: object, **kwargs: object) -> object:
        """`functools.partial` takes only a callable."""
        return self._value(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return self._call

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        return self._value if callable(self._value) else copy.deepcopy(self._value, memo)


def _name_in_jax(fn: object) -> str | None:
    """Such as ``jax.numpy:exp``. Pickle cannot find most of JAX's functions by itself, since they are wrapped."""
    name = getattr(fn, "__name__", "")
    modules = (sys.modules[module] for module in _JAX if module in sys.modules)
    return next((f"{module.__name__}:{name}" for module in modules if vars(module).get(name) is fn), None)


def portable(value: Any) -> Any:
    """A field, as it is pickled. A module within it answers for itself, and a dict of results is NumPy's already."""
    if isinstance(value, jax.Array):
        return _Portable(value, jax_array, np.asarray(value))
    if callable(value) and (name := _name_in_jax(value)):
        return _Portable(value, pkgutil.resolve_name, name)
    if isinstance(value, tuple):
        return jax.tree.map(portable, value, is_leaf=lambda part: part is not value)
    if type(value) is functools.partial:
        return functools.partial(portable(value.func), *portable(value.args), **value.keywords)
    return value


def final(finished: C) -> C:
    """Refuse subclasses of a built-in loss, penalty or kernel.

    Solvers rely on what such a class declares, such as its prox or that it is quadratic. A subclass would inherit
    those claims whether or not they held for it, and get a wrong fit.
    """

    def refuse(subclass: type) -> NoReturn:
        raise TypeError(
            f"{subclass.__name__} cannot inherit from {finished.__name__}, whose properties it may not have. Write it "
            "as a function or an Equinox module, which may call the built-in one, and give any prox to Custom."
        )

    finished.__init_subclass__ = classmethod(refuse)  # type: ignore[assignment,method-assign]
    return finished
