"""The hyperparameters that a search may change, as one unconstrained vector: the *position*.

It is 0 at the model as given. A positive leaf is multiplied by the exponential of its coordinates, and one in an
interval moves by them on the logit scale.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..._backend.arrays import to_numpy
from ..._backend.precision import as_floats, working_dtype
from ..._data.domain import POSITIVE, REAL, SEMIDEFINITE, Domain
from ..._data.stored import replaced
from ..._inputs.checks import Data
from ..._inputs.sizes import is_sparse
from ..._model.function import name_of
from ..._model.model import Model, Over
from ...kernels import Matern, Rbf
from ...losses import Huber
from ...penalties import Lasso
from ...penalties._base import Penalty
from ...penalties._separable import Separable
from ..leaves import Leaf, full_name, leaves_of, name_of_path, with_leaves

REACH = 16.0
"""How far a coordinate may go from its start: seven decades, for a positive hyperparameter."""
_INSIDE = 0.05
"""A number that is given on the edge of its domain starts this far inside."""
_LENGTHS, _SHORT = (1 / 9, 1 / 3, 1.0, 3.0), 1 / 5
"""A kernel's lengths to try, as multiples of the root mean square distance between two rows."""


@dataclasses.dataclass(frozen=True)
class Space:
    """The user's model, and the names, positions and domains of the leaves that were picked. It works in NumPy.

    Positions may have a leading axis in `leaves`, `model`, `values` and `gradient`, unless a matrix was picked.
    """

    origin: Model
    names: tuple[str, ...]
    positions: tuple[int, ...]
    domains: tuple[Domain, ...]

    @property
    def sizes(self) -> list[int]:
        return [leaf.size for leaf in self._starts]

    def zero(self) -> np.ndarray:
        return np.zeros(sum(self.sizes), working_dtype())

    def mask(self, name: str) -> np.ndarray:
        """1 at the coordinates of one leaf, if it was picked."""
        return np.repeat([picked == name for picked in self.names], self.sizes).astype(working_dtype())

    def axes(self) -> np.ndarray:
        """The indices of all coordinates but the strength's."""
        return np.flatnonzero(self.mask("penalty.strength") == 0)

    def scaling(self) -> np.ndarray:
        """The direction that multiplies the whole penalty by e, or 0 if there is none."""
        summands = () if self.origin.penalty is None else self.origin.penalty.summands
        terms = [f"penalty.parts.{at}.strength" for at, term in enumerate(summands) if term.has_strength]
        for names in (["penalty.strength"], ["penalty.factors"], terms):
            if names and set(names) <= set(self.names):
                return np.sum([self.mask(name) for name in names], axis=0)
        return self.zero()

    def levels(self) -> list[np.ndarray]:
        """Masks of the coordinates that make the fit smoother by rising together: strengths, and a kernel's lengths."""
        return [mask > 0 for mask in (self.scaling(), self.mask("kernel.length")) if mask.any()]

    def leaves(self, position: np.ndarray) -> list[np.ndarray]:
        """The picked leaves at a position."""
        with np.errstate(all="ignore"):
            return [as_floats(_moved(*each)) for each in self._by_leaf(position)]

    def overflows(self, leaves: list[np.ndarray]) -> bool:
        """Whether these picked leaves are NaN anywhere, or infinite where the origin's are not."""
        pairs = zip(leaves, self._starts, strict=True)
        return not all((np.isfinite(leaf) | (leaf == start)).all() for leaf, start in pairs)

    def model(self, position: np.ndarray) -> Model:
        return with_leaves(self.origin, dict(zip(self.positions, self.leaves(position), strict=True)))

    def values(self, position: np.ndarray) -> np.ndarray:
        """The picked leaves, flattened and joined."""
        return _joined(self.leaves(position), position)

    def values_in(self, model: Model) -> np.ndarray:
        """The `values` of a model, which must have the structure of the origin."""
        leaves = jax.tree.leaves(model)
        return np.concatenate([np.ravel(leaves[position]) for position in self.positions])

    def by_name(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """From the `values` of many models to each picked leaf, with a leading axis over the models."""
        parts = zip(self.names, np.split(values, np.cumsum(self.sizes)[:-1], axis=1), self._starts, strict=True)
        return {name: part.reshape(len(values), *start.shape) for name, part, start in parts}

    def gradient(self, position: np.ndarray, by_leaf: Sequence[np.ndarray]) -> np.ndarray:
        """A function's gradient in the position, from its gradients in the picked leaves."""
        with np.errstate(all="ignore"):
            parts = [_by_move(*each, outer) for each, outer in zip(self._by_leaf(position), by_leaf, strict=True)]
        return as_floats(_joined(parts, position))

    def _by_leaf(self, position: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, Domain]]:
        """Each picked leaf's value at the origin, its part of the position, and its domain."""
        moves = np.split(position, np.cumsum(self.sizes)[:-1], axis=-1)
        for start, move, domain in zip(self._starts, moves, self.domains, strict=True):
            yield start, move.reshape(position.shape[:-1] + start.shape), domain

    @functools.cached_property
    def _starts(self) -> list[np.ndarray]:
        leaves = jax.tree.leaves(self.origin)
        return [leaves[position] for position in self.positions]


def as_space(model: Model, over: Over, columns: int) -> Space:
    """The space of the leaves that ``over`` names or picks. If it picks ``factors`` that are None, they start at 1."""
    model = to_numpy(model)
    penalty = model.penalty
    if isinstance(penalty, Separable) and penalty.factors is None and model.kernel is None:
        filled = replaced(model, penalty=replaced(penalty, factors=as_floats(np.ones(columns))))
        model = filled if any(part[0].name == "penalty.factors" for part in _pick(filled, over)) else model
    picked = list({leaf.position: leaf for part in _pick(model, over) for leaf in part}.values())
    if penalty is not None and not penalty.has_strength and any(leaf.name == "penalty.strength" for leaf in picked):
        raise ValueError(f"over picks the strength of {name_of(penalty)}, which has nothing to tune. Use Lasso.")
    domains = [leaf.domain or (POSITIVE if (np.asarray(leaf.value) > 0).all() else REAL) for leaf in picked]
    starts = {leaf.position: _inside(leaf, domain) for leaf, domain in zip(picked, domains, strict=True)}
    return Space(with_leaves(model, starts), tuple(leaf.name for leaf in picked), tuple(starts), tuple(domains))


class _Mark:
    """A placeholder for a leaf, which shows what ``over`` picks. It supports no arithmetic."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf


def as_picker(over: Over) -> Callable[[Model], object]:
    """``over`` as a function, which picks from a model whose leaves are `_Mark`s."""
    if callable(over):
        return over
    names = [over] if isinstance(over, str) else over
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"over is {over!r}, and must be a name such as 'strength', a list of names, or a function of the model."
        )

    def pick(model: Model) -> list[object]:
        nodes = dict(_nodes_of(model))
        if "parts" in names and "penalty.parts" not in nodes and "penalty.strength" in nodes:
            nodes["penalty.parts"] = nodes["penalty.strength"]  # a sum of one penalty is that penalty
        return [nodes[full_name(name, nodes, "Where two share a name, give more of the path.")] for name in names]

    return pick


def _nodes_of(tree: object, path: tuple[object, ...] = ()) -> Iterator[tuple[str, object]]:
    """The marks, and the parts that hold some, each with its name."""
    for (key,), node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if _marked(node):
            yield name_of_path((*path, key)), node
            yield from () if isinstance(node, _Mark) else _nodes_of(node, (*path, key))


def _pick(model: Model, over: Over) -> list[list[Leaf]]:
    """The leaves of each part that is picked."""
    leaves = leaves_of(model)
    remedy = (
        f"It must pick whole leaves, as lambda model: model.penalty.strength does, from {[x.name for x in leaves]}."
    )
    try:
        picked = as_picker(over)(with_leaves(model, {leaf.position: _Mark(leaf) for leaf in leaves}))
    except (AttributeError, TypeError) as error:
        raise ValueError(f"over could not be applied to the model ({error}). {remedy}") from error
    parts = picked if isinstance(picked, tuple | list) else [picked]
    meant = [leaves for part in parts if (leaves := _meant_by(part))]
    if not meant or not all(map(_marked, parts)):
        raise ValueError(f"over picks something that is fixed, or holds no float array. {remedy}")
    return meant


def _marked(part: object) -> list[Leaf]:
    return [mark.leaf for mark in jax.tree.leaves(part) if isinstance(mark, _Mark)]


def _meant_by(part: object) -> list[Leaf]:
    """The leaves to tune in a picked part: all but a penalty's structural ones.

    For a term of a sum, only its strength.
    """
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


def _joined(by_leaf: list[np.ndarray], position: np.ndarray) -> np.ndarray:
    return np.concatenate([np.reshape(each, (*position.shape[:-1], -1)) for each in by_leaf], axis=-1)


def _inside(leaf: Leaf, domain: Domain) -> np.ndarray:
    """The leaf's value, moved inside its domain if it is one number on the edge. Factors of 0 and infinity are kept."""
    value = np.asarray(leaf.value)
    return as_floats(
        value if value.ndim else value + _INSIDE * (value == domain.low) - _INSIDE * (value == domain.high)
    )


def _moved(start: np.ndarray, move: np.ndarray, domain: Domain) -> np.ndarray:
    """A leaf's value after a move from its ``start``, which stays within its domain."""
    low, high = domain.low, domain.high
    if domain is SEMIDEFINITE:
        return _congruence(move) @ start @ _congruence(move).T
    if high < math.inf:
        return low + (high - low) / (1 + (high - start) / (start - low) * np.exp(-move))
    if low > -math.inf:
        return low + (start - low) * np.exp(move)
    return start + _unit(start) * move


def _by_move(start: np.ndarray, move: np.ndarray, domain: Domain, outer: np.ndarray) -> np.ndarray:
    """The chain rule through `_moved`, for a function whose gradient in the moved leaf is ``outer``."""
    low, high = domain.low, domain.high
    if domain is SEMIDEFINITE:
        return (outer @ _congruence(move) @ start.T + outer.T @ _congruence(move) @ start) / len(start) ** 0.5
    moved = _moved(start, move, domain)
    if high < math.inf:
        return outer * (moved - low) * (high - moved) / (high - low)
    if low > -math.inf:
        return outer * np.where(moved < math.inf, moved - low, 0)
    return outer * _unit(start)


def _congruence(move: np.ndarray) -> np.ndarray:
    """The ``T`` of ``T·M·Tᵀ``, which keeps a matrix semidefinite."""
    return np.eye(len(move)) + move / len(move) ** 0.5


def _unit(start: np.ndarray) -> float:
    """How far a leaf of any sign goes per unit of the position."""
    return (float(np.sqrt(np.mean(start**2))) or 1.0) / 4


def suggestions(space: Space, data: Data) -> Iterator[tuple[str, np.ndarray]]:
    """Further starts: the name of a picked leaf, and a position that is 0 except for scaling that leaf to the data.

    A kernel's length, for one, has the units of X. Far from that scale the risk is flat in it, and a descent would not
    move.
    """
    model, X = space.origin, data.X
    y, weights, offset = map(np.asarray, data[1:])
    if "kernel.length" in space.names and isinstance(model.kernel, Rbf | Matern):
        for share in _LENGTHS:
            yield _with_lengths(space, data, share)
    if "penalty.factors" in space.names and isinstance(model.penalty, Separable) and not model.standardize:
        variances, groups = _variances(X, weights), model.penalty.groups or range(X.shape[1])
        sizes = np.bincount(groups, variances) / np.bincount(groups)
        if sizes.max() > 10 * sizes[sizes > 0].min(initial=np.inf):
            sizes = (sizes / sizes.max()) ** (0.5 if isinstance(model.penalty, Lasso) else 1)
            sizes = sizes[:, None] if model.penalty.by_output else sizes
            yield _towards(space, "penalty.factors", sizes, model.penalty.factors)
    if "loss.delta" in space.names and isinstance(model.loss, Huber):
        residuals = (y - offset)[weights > 0]
        yield _towards(space, "loss.delta", np.median(abs(residuals - np.median(residuals))), model.loss.delta)


def with_short_lengths(space: Space, data: Data, best: np.ndarray) -> np.ndarray | None:
    """Where a descent in a length per column should begin, if all of the ``best`` start's lengths are longer.

    With many irrelevant columns, the best common length is so long that the fit is nearly linear. A column of a purely
    nonlinear effect then has no slope, and a descent would never shorten its length.
    """
    kernel, mask = space.origin.kernel, space.mask("kernel.length") > 0
    if mask.sum() < 2 or not isinstance(kernel, Rbf | Matern):
        return None
    _, short = _with_lengths(space, data, _SHORT)
    varying = _variances(data.X, np.asarray(data.weights)) > 0
    return np.where(mask, short, best) if (best > short)[mask][varying].all() else None


def _with_lengths(space: Space, data: Data, share: float) -> tuple[str, np.ndarray]:
    """A suggestion that sets the kernel's lengths to this ``share`` of the typical distance between two rows."""
    kernel = space.origin.kernel
    assert isinstance(kernel, Rbf | Matern)
    variances = _variances(data.X, np.asarray(data.weights))
    typical = variances * len(variances) if kernel.length.ndim else variances.sum()
    return _towards(space, "kernel.length", share * np.sqrt(2 * typical), kernel.length)


def _variances(X: Any, weights: np.ndarray) -> np.ndarray:
    if is_sparse(X):
        counted = X.tocsr()[weights > 0]
        return np.maximum(np.ravel(counted.power(2).mean(axis=0)) - np.ravel(counted.mean(axis=0)) ** 2, 0)
    counted = np.asarray(X)[weights > 0]
    return (counted - counted[0]).var(axis=0, dtype=np.float64)


def _towards(space: Space, name: str, wanted: np.ndarray, given: Any) -> tuple[str, np.ndarray]:
    """A suggestion that moves a positive leaf from its ``given`` value to the ``wanted`` one."""
    position, usable = space.zero(), (wanted > 0) & POSITIVE.contains(np.asarray(given))
    position[space.mask(name) > 0] = np.log(np.where(usable, wanted, 1) / np.where(usable, given, 1)).ravel()
    return name, position
