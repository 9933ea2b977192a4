"""Many models at once: one `Model` whose leaves have a leading axis, or a list."""

from collections.abc import Iterable

import numpy as np

from .._backend.arrays import to_numpy
from .._data.arrays import as_array
from .._data.domain import as_leaf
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


def unstack(models: Model | Iterable[Model], columns: int) -> list[Model]:
    """The models one by one, with NumPy leaves."""
    if not isinstance(models, Model):
        listed = list(models) if hasattr(models, "__iter__") else []
        if not listed or not all(isinstance(model, Model) for model in listed):
            raise ValueError("models must be a list of at least one Model, or a stacked one, such as product makes.")
        return list(map(to_numpy, listed))

    leaves = leaves_of(models)
    known = [leaf for leaf in leaves if leaf.axes is not None and len(leaf.axes) == 1]
    stacked = [leaf for leaf in leaves if leaf.axes is not None and leaf.value.ndim > max(leaf.axes)]
    # A leaf that may be a vector anyway is taken to be stacked only if all are.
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
        if leaf.axes == (0, 1) and leaf.value.shape == (columns,):
            warn(
                f"{leaf.name} has as many values as X has columns, and is read as one per model. For one per column, "
                "build the models with product, or list them.",
                ReliabilityWarning,
            )
    base, arrays = to_numpy(models), {leaf.position: np.asarray(leaf.value) for leaf in stacked}
    return [
        with_leaves(base, {position: array[index, ...] for position, array in arrays.items()})
        for index in range(counts.pop()[0])
    ]


def _named(leaves: list[Leaf], name: str) -> Leaf:
    known = {leaf.name: leaf for leaf in leaves}
    return known[full_name(name, known, "For what is fixed at construction, give grid a list of models.")]
