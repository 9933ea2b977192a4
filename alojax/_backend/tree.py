"""The engine's own pytrees."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar, dataclass_transform

import equinox as eqx
import jax

from .choice import on_host

R = TypeVar("R")


def static(**options: Any) -> Any:
    """A field that is no array, and that compiled code is specialized to."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Tree:
    """A frozen dataclass that is a pytree. The host's loops make too many for an Equinox module, which checks each."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, eq=False, repr=False))  # type: ignore[call-overload]

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class PlainMethods(eqx.Module):
    """A module whose methods the host calls in its loops. Equinox would make a pytree of each, which costs more."""

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__


def memoized(method: Callable[..., R]) -> Callable[..., R]:
    """Keep the result of a method on the host. In JAX it may be traced, and must not outlive its trace."""

    @functools.wraps(method)
    def call(self: object, *arguments: int) -> R:
        if not on_host():
            return method(self, *arguments)
        if (name := f"_remembered_{method.__name__}{arguments}") not in vars(self):
            vars(self)[name] = method(self, *arguments)
        return vars(self)[name]

    return call
