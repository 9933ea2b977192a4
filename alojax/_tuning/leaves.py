"""A model's hyperparameters by name, with what their fields declare about them."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax

from .._data.domain import Domain

R = TypeVar("R")


class Leaf(NamedTuple):
    """A float array of a model, at ``position`` among all its leaves.

    The last three fields are what its class declares: its valid values, its possible numbers of axes, and whether it is
    structure, such as a matrix, that is not tuned unless it is named. A user's own class declares nothing.
    """

    position: int
    name: str
    value: Any
    domain: Domain | None
    axes: tuple[int, ...] | None
    structural: bool


def leaves_of(model: object) -> list[Leaf]:
    """A model's float arrays, each named by its path, such as ``penalty.strength``."""
    found = []
    for position, (path, value) in enumerate(jax.tree.leaves_with_path(model)):
        if eqx.is_inexact_array(value):
            declared = _declaration(model, path)
            name = name_of_path(path)
            structural = declared.get("structural", False)
            found.append(Leaf(position, name, value, declared.get("domain"), declared.get("axes"), structural))
    return found


def name_of_path(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def full_name(name: str, known: Collection[str], remedy: str) -> str:
    """The one of the ``known`` names that ends with ``name``.

    It raises, with the ``remedy``, unless there is just one.
    """
    matches = [each for each in known if f".{each}".endswith(f".{name}")]
    if len(matches) != 1:
        raise ValueError(
            f"{name!r} names {len(matches)} of the model's hyperparameters, {list(known)}, and must name one. {remedy}"
        )
    return matches[0]


def with_leaves(model: R, values: Mapping[int, object]) -> R:
    """The same model with other values at some positions."""
    leaves, structure = jax.tree.flatten(model)
    return jax.tree.unflatten(structure, [values.get(position, leaf) for position, leaf in enumerate(leaves)])


def _declaration(node: Any, path: tuple[Any, ...]) -> Any:
    """The metadata of the field that a path leads to, through attributes and the parts of a sum. Otherwise empty."""
    if isinstance(node, tuple) and isinstance(path[0], jax.tree_util.SequenceKey) and len(path) > 1:
        return _declaration(node[path[0].idx], path[1:])
    if not dataclasses.is_dataclass(node) or not isinstance(path[0], jax.tree_util.GetAttrKey):
        return {}
    name = path[0].name
    if len(path) > 1:
        return _declaration(getattr(node, name), path[1:])
    return next((field.metadata for field in dataclasses.fields(node) if field.name == name), {})
