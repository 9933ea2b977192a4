"""Many models at once: one `Model` whose leaves have a leading axis, or a list."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import to_numpy
from .._data.arrays import as_array
from .._data.domain import as_leaf
from .._data.names import Columns, following_columns
from .._data.status import ReliabilityWarning, warn
from .._data.types import ArrayLike
from .._model.model import Model
from .leaves import Leaf, full_name, leaves_of, with_leaves


def product(model: Model, **axes: ArrayLike) -> Model:
    """A stacked model for `grid` or ``jax.vmap``, with every combination of the values given. The last varies fastest.

    Parameters
    ----------
    **axes
        A hyperparameter's name and its values, as in ``product(model, strength=[1, 10], l1_ratio=[0.2, 0.5, 1])``.
        Where two share a name, give more of the path: ``**{"loss.scale": [1, 2]}``.
    """
    if not isinstance(model, Model) or not axes:
        raise ValueError("product takes a Model and at least one axis. Write product(model, strength=[0.1, 1, 10]).")
    leaves, given = leaves_of(model), {}
    for name, values in axes.items():
        leaf, values = _named(leaves, name), np.asarray(as_array(name, values))
        if not values.ndim or not len(values) or values.shape[1:] != leaf.value.shape:
            raise ValueError(f"{name} has shape {values.shape}, and must list values of shape {leaf.value.shape}.")
        given[leaf.position] = values
    choices = np.indices([len(values) for values in given.values()]).reshape(len(given), -1)
    stacked = {leaf.position: np.broadcast_to(leaf.value, (choices.shape[1], *leaf.value.shape)) for leaf in leaves}
    stacked |= {position: values[index] for (position, values), index in zip(given.items(), choices, strict=True)}
    return with_leaves(model, {position: as_leaf(values) for position, values in stacked.items()})


class Flat(NamedTuple):
    """A model as its tree structure and NumPy leaves, which is far quicker to make and to compare than a `Model`."""

    structure: Any
    leaves: list[Any]

    @classmethod
    def of(cls, model: Model) -> "Flat":
        return cls(*jax.tree.flatten(model)[::-1])

    @property
    def model(self) -> Model:
        return self.structure.unflatten(self.leaves)


def unstack(models: Model | Iterable[Model], count: int, columns: Columns | None) -> list[Flat]:
    """The models one by one, with named settings in the order of X's ``columns``, of which there are ``count``."""
    if not isinstance(models, Model):
        listed = list(models) if hasattr(models, "__iter__") else []
        if not listed or not all(isinstance(model, Model) for model in listed):
            raise ValueError("models must be a list of at least one Model, or a stacked one, such as product makes.")
        return [Flat.of(following_columns(to_numpy(model), columns)) for model in listed]

    leaves = leaves_of(models)
    known = [leaf for leaf in leaves if leaf.axes is not None and len(leaf.axes) == 1]
    stacked = [leaf for leaf in leaves if leaf.axes is not None and leaf.value.ndim > max(leaf.axes)]
    # A leaf that one model may have as a vector, such as factors, counts as stacked only if all leaves do.
    if all(leaf.axes and leaf.value.ndim > leaf.axes[0] for leaf in known):
        stacked = leaves if len({leaf.value.shape[:1] for leaf in leaves}) == 1 else stacked
    counts = {leaf.value.shape[:1] for leaf in stacked}
    if len(counts) != 1 or counts & {(), (0,)}:
        shapes = ", ".join(f"{leaf.name} {leaf.value.shape}" for leaf in leaves)
        raise ValueError(
            f"models is one Model whose hyperparameters share no leading axis ({shapes}). Give a list of models, or "
            "build the combinations with product."
        )
    for leaf in stacked:
        if leaf.axes == (0, 1) and leaf.value.shape == (count,):
            warn(
                f"{leaf.name} has as many values as X has columns, and is read as one per model. For one per column, "
                "build the models with product, or list them.",
                ReliabilityWarning,
            )
    (structure, common), positions = Flat.of(to_numpy(models)), {leaf.position for leaf in stacked}
    each = [
        Flat(structure, [leaf[index, ...] if at in positions else leaf for at, leaf in enumerate(common)])
        for index in range(counts.pop()[0])
    ]
    has_names = following_columns(first := each[0].model, columns) is not first
    return [Flat.of(following_columns(one.model, columns)) for one in each] if has_names else each


def by_all_but_strength(models: list[Flat]) -> Iterator[tuple[Model, np.ndarray, np.ndarray | None]]:
    """For each family of models that differ only in their strength: one of them, their places, and their strengths."""
    positions: dict[Any, int | None] = {}
    families = collections.defaultdict(list)
    for place, (structure, leaves) in enumerate(models):
        if structure not in positions:
            own = (leaf for leaf in leaves_of(models[place].model) if leaf.name == "penalty.strength")
            positions[structure] = next((leaf.position for leaf in own), None)
        strength = positions[structure]
        others = [leaf for at, leaf in enumerate(leaves) if at != strength or np.ndim(leaf)]
        contents = [(leaf.shape, leaf.tobytes()) if isinstance(leaf, np.ndarray) else leaf for leaf in others]
        families[structure, *contents].append(place)
    for (structure, *_), places in families.items():
        strength, model = positions[structure], models[places[0]].model
        strengths = [] if strength is None else [models[at].leaves[strength] for at in places]
        yield model, np.array(places), np.array(strengths) if len(strengths) > 1 and not np.ndim(strengths[0]) else None


def _named(leaves: list[Leaf], name: str) -> Leaf:
    known = {leaf.name: leaf for leaf in leaves}
    return known[full_name(name, known, "For what is fixed at construction, give grid a list of models.")]
