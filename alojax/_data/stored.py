"""The base of modules whose pickles load in later releases of this package and of JAX, and the `final` decorator."""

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
"""The name of the attribute, not a field, in which a result that was rounded to float32 keeps its float64 original."""

RENAMED_FIELDS: dict[type, dict[str, str]] = {}
"""For each class, a map from former field names to present ones. `_pickles` fills it."""
C = TypeVar("C", bound=type)


class Stored(eqx.Module):
    """A module whose old pickles still load after it gains fields. New fields need defaults that hold no arrays."""

    def __getstate__(self) -> dict[str, object]:
        return {name: portable(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = (field for field in dataclasses.fields(self) if field.default is not dataclasses.MISSING)
        renamed = RENAMED_FIELDS.get(type(self), {})
        vars(self).update({field.name: field.default for field in fields})
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    def __copy__(self) -> Self:
        # The default would pass the _Portable wrappers of __getstate__ straight to __setstate__.
        same = object.__new__(type(self))
        vars(same).update(vars(self))
        return same


def replaced(module: M, **fields: object) -> M:
    """A copy of a module with some fields replaced. Converters and checks are not run."""
    changed = object.__new__(type(module))
    vars(changed).update({name: value for name, value in vars(module).items() if name != UNROUNDED} | fields)
    return changed


def jax_array(values: np.ndarray) -> jax.Array:
    """Restore an array from a pickle."""
    with jax.default_device(host_device()):
        return jax.device_put(values)


class _Portable:
    """Pickles ``value`` as ``restore(argument)``, since JAX's own pickles name private functions that may move."""

    def __init__(self, value: Any, restore: Callable[[Any], object], argument: object) -> None:
        self._value, self._call = value, (restore, (argument,))

    def __call__(self, *args: object, **kwargs: object) -> object:
        """Defined because `functools.partial` accepts only callables."""
        return self._value(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return self._call

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        return self._value if callable(self._value) else copy.deepcopy(self._value, memo)


def _name_in_jax(fn: object) -> str | None:
    """The public name of a JAX function, such as ``jax.numpy:exp``, which pickle often cannot find itself."""
    name = getattr(fn, "__name__", "")
    modules = (sys.modules[module] for module in _JAX if module in sys.modules)
    return next((f"{module.__name__}:{name}" for module in modules if vars(module).get(name) is fn), None)


def portable(value: Any) -> Any:
    """A field as it is pickled. Nested modules convert their own fields, and dicts hold NumPy arrays already."""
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
    """A class decorator that forbids subclasses of a built-in loss, penalty or kernel.

    Solvers rely on what such a class declares, such as its prox or that it is quadratic. A subclass would inherit those
    declarations even if they were false for it, and get a wrong fit.
    """

    def refuse(subclass: type) -> NoReturn:
        raise TypeError(
            f"{subclass.__name__} cannot inherit from {finished.__name__}, whose properties it may not have. Write it "
            "as a function or an Equinox module, which may call the built-in one, and give any prox to Custom."
        )

    finished.__init_subclass__ = classmethod(refuse)  # type: ignore[assignment,method-assign]
    return finished
