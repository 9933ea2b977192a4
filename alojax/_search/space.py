"""The leaves that a search may change, as one vector with no constraint, which is 0 at the model as given."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._domain import POSITIVE, REAL, SEMIDEFINITE, Domain, as_leaf
from .._function import name_of
from .._model import Model
from .._precision import compiled, working_dtype
from ..penalties._base import Penalty
from ..penalties._separable import Separable
from .leaves import Leaf, leaves_of, with_leaves

REACH = 16.0
"""How far a coordinate may go from its start: seven decades, for a positive hyperparameter."""
_INSIDE = 0.05
"""A number that is given on the edge of its domain starts this far inside."""


class Space(eqx.Module):
    """A model, and the names, positions and domains of the leaves that were picked."""

    origin: Model
    names: tuple[str, ...] = eqx.field(static=True)
    positions: tuple[int, ...] = eqx.field(static=True)
    domains: tuple[Domain, ...] = eqx.field(static=True)

    @property
    def sizes(self) -> list[int]:
        return [leaf.size for leaf in self._picked(self.origin)]

    def zero(self) -> np.ndarray:
        return np.zeros(sum(self.sizes), working_dtype())

    def mask(self, name: str) -> np.ndarray:
        """1 at the coordinates of one leaf, if it was picked."""
        return np.repeat([picked == name for picked in self.names], self.sizes).astype(working_dtype())

    def scaling(self) -> np.ndarray:
        """The direction that multiplies the whole penalty by e, or 0 if there is none."""
        summands = () if self.origin.penalty is None else self.origin.penalty.summands
        terms = [f"penalty.parts.{at}.strength" for at, term in enumerate(summands) if term.has_strength]
        for names in (["penalty.strength"], ["penalty.factors"], terms):
            if names and set(names) <= set(self.names):
                return np.sum([self.mask(name) for name in names], axis=0)
        return self.zero()

    @compiled
    def model(self, position: Any) -> Model:
        moves = jnp.split(position, np.cumsum(self.sizes)[:-1])
        moved = map(_moved, self._picked(self.origin), moves, self.domains)
        return with_leaves(self.origin, dict(zip(self.positions, moved, strict=True)))

    def values(self, position: np.ndarray) -> np.ndarray:
        """The picked leaves, flattened and joined."""
        return np.concatenate([np.ravel(leaf) for leaf in self._picked(self.model(position))])

    def _picked(self, model: Model) -> list[Array]:
        leaves = jax.tree.leaves(model)
        return [leaves[position] for position in self.positions]


def as_space(model: Model, over: Any, columns: int) -> Space:
    """From a function that picks leaves, or parts that hold some. Factors, if picked but not given, are all 1."""
    penalty = model.penalty
    if isinstance(penalty, Separable) and penalty.factors is None and model.kernel is None:
        filled = eqx.tree_at(lambda m: m.penalty.factors, model, as_leaf(np.ones(columns)), is_leaf=lambda x: x is None)
        model = filled if any(part[0].name == "penalty.factors" for part in _pick(filled, over)) else model
    picked = list({leaf.position: leaf for part in _pick(model, over) for leaf in part}.values())
    if penalty is not None and not penalty.has_strength and any(leaf.name == "penalty.strength" for leaf in picked):
        raise ValueError(f"over picks the strength of {name_of(penalty)}, which has nothing to tune. Use Lasso.")
    domains = [leaf.domain or (POSITIVE if (np.asarray(leaf.value) > 0).all() else REAL) for leaf in picked]
    starts = {leaf.position: _inside(leaf, domain) for leaf, domain in zip(picked, domains, strict=True)}
    return Space(with_leaves(model, starts), tuple(leaf.name for leaf in picked), tuple(starts), tuple(domains))


class _Mark:
    """Stands for a leaf, and supports no arithmetic."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf


def _pick(model: Model, over: Callable[[Any], Any]) -> list[list[Leaf]]:
    """The leaves of each part that is picked."""
    leaves = leaves_of(model)
    remedy = (
        f"It must pick whole leaves, as lambda model: model.penalty.strength does, from {[x.name for x in leaves]}."
    )
    try:
        picked = over(with_leaves(model, {leaf.position: _Mark(leaf) for leaf in leaves}))
    except (AttributeError, TypeError) as error:
        raise ValueError(f"over could not be applied to the model ({error}). {remedy}") from error
    parts = picked if isinstance(picked, tuple | list) else [picked]
    meant = [leaves for part in parts if (leaves := _meant_by(part))]
    if not meant or not all(map(_marked, parts)):
        raise ValueError(f"over picks something that is fixed, or holds no float array. {remedy}")
    return meant


def _marked(part: Any) -> list[Leaf]:
    return [mark.leaf for mark in jax.tree.leaves(part) if isinstance(mark, _Mark)]


def _meant_by(part: Any) -> list[Leaf]:
    """All its leaves, except a penalty's structural ones. A term of a sum stands for its strength alone."""
    found = []
    for node in jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, Penalty)):
        if not isinstance(node, Penalty):
            found += _marked(node)
        elif len(node.summands) > 1:
            found += _marked(node.strength) + _meant_by(node.summands)
        elif node.has_strength:
            is_term = _marked(node.strength)[0].name != "penalty.strength"
            found += _marked(node.strength) if is_term else [leaf for leaf in _marked(node) if not leaf.structural]
    return found


def _inside(leaf: Leaf, domain: Domain) -> Any:
    """A 0 among factors stays, since it leaves a column free."""
    value = np.asarray(leaf.value)
    return as_leaf(value if value.ndim else value + _INSIDE * (value == domain.low) - _INSIDE * (value == domain.high))


def _moved(start: Array, move: Array, domain: Domain) -> Array:
    move, low, high = move.reshape(start.shape), domain.low, domain.high
    if domain is SEMIDEFINITE:
        turn = jnp.eye(len(start)) + move / len(start) ** 0.5
        return turn @ start @ turn.T
    if high < math.inf:
        return low + (high - low) * jax.nn.sigmoid(jnp.log((start - low) / (high - start)) + move)
    if low > -math.inf:
        return low + (start - low) * jnp.exp(move)
    size = jnp.sqrt(jnp.mean(start**2))
    return start + jnp.where(size > 0, size, 1) * move / 4
