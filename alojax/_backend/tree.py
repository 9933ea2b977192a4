"""Lightweight pytrees for internal use."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar, dataclass_transform

import equinox as eqx
import jax

from .choice import on_host

R = TypeVar("R")


def static(**options: Any) -> Any:
    """Declare a field that is part of the pytree's structure, so that compiled code is specialized to its value."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Tree:
    """A frozen dataclass that is a pytree. It is cheaper to create than an Equinox module, which matters in loops."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, eq=False, repr=False))  # type: ignore[call-overload]

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class PlainMethods(eqx.Module):
    """An Equinox module whose bound methods are plain Python ones. Equinox's are pytrees, and slower to look up."""

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__


def memoized(method: Callable[..., R]) -> Callable[..., R]:
    """Cache a method's result on the instance, but only on the host: a cached tracer would leak."""

    @functools.wraps(method)
    def call(self: object, *arguments: int) -> R:
        if not on_host():
            return method(self, *arguments)
        if (name := f"_memoized_{method.__name__}{arguments}") not in vars(self):
            vars(self)[name] = method(self, *arguments)
        return vars(self)[name]

    return call
