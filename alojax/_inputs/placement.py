"""Where a call's large arrays go: to an accelerator if it asks for one or would be quicker there, or else nowhere."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .._backend.accelerator import Accelerator, as_mesh, default_device
from .._backend.choice import strategy
from .._backend.memory import device_memory
from .._backend.sharding import is_sharded
from .._model.model import Model, loss_of
from ..penalties._separable import Ridge
from .checks import Data
from .sizes import DENSE_COPIES, is_hessian_free, is_sparse

_WORTH_AN_ACCELERATOR = 3e11
"""So many operations take a CPU about as long as an accelerator takes to compile its few programs."""
_HESSIANS_PER_FIT, _FITS_PER_SEARCH, _PRODUCTS_PER_REFIT = 3, 10, 60
_PRODUCTS_WITHOUT_HESSIAN = 200
"""For a fit and its thin folds."""
_LEAST_PER_FIT = 1e8
"""The host's Python takes as long for any fit as so many operations would."""
_SEARCHES = ("tune", "path", "tune_each", "nested", "learning_curve", "monotonize")


def accelerator_for(call: str, given: Mapping[str, Any]) -> Accelerator | None:
    """For the public call of this name, with the arguments that it was ``given``."""
    X, mesh = given.get("X"), as_mesh(given.get("mesh"))
    if mesh is not None:
        if is_sharded(X):
            raise ValueError(
                "X is split between devices by rows, but mesh would give each device all of it. Leave mesh out, or "
                "pass X whole."
            )
        return Accelerator.of_mesh(mesh)
    if is_sparse(X) or given.get("probes") is not None:
        return None
    if (holder := accelerator_holding(X)) is not None:
        return holder
    device = default_device()
    if strategy() == "batched":
        return Accelerator(device)
    if device.platform == "cpu" or len(shape := _shape(X)) < 2:
        return None
    fits = 8 * DENSE_COPIES * math.prod(shape[-2:]) < device_memory(device)
    return Accelerator(device) if fits and operations(call, given) >= _WORTH_AN_ACCELERATOR else None


def accelerator_holding(X: object) -> Accelerator | None:
    """Where X is, if that is an accelerator or several devices."""
    if isinstance(X, jax.Array) and (is_sharded(X) or any(device.platform != "cpu" for device in X.devices())):
        return Accelerator.holding(X)
    return None


def is_worth_an_accelerator_alone(model: Model, data: Data) -> bool:
    """Whether the search of one such problem is, or X is split between devices and so cannot leave them."""
    return is_sharded(data.X) or operations("tune", {"model": model, "X": data.X}) >= _WORTH_AN_ACCELERATOR


def operations(call: str, given: Mapping[str, Any]) -> float:
    """About how many the host would need: for its Hessians, and for the products with X that refits take."""
    (rows, columns), model, labels = _shape(given["X"])[-2:], given.get("model"), _shape(given.get("y"))
    targets, outputs, is_ridge = labels[1] if len(labels) > 1 else 1, 1, False
    if isinstance(model, Model):
        loss = loss_of(model)
        columns, outputs = columns if model.kernel is None else rows, loss.outputs or 1
        targets = targets if call == "tune_each" or loss.quadratic else 1
        is_ridge = loss.quadratic and isinstance(model.penalty, Ridge | None)

    product = 2.0 * rows * columns * outputs
    products = _HESSIANS_PER_FIT * min(rows, columns) * outputs / 2
    if isinstance(model, Model) and is_hessian_free(model, (rows, columns), loss.outputs):
        products = _PRODUCTS_WITHOUT_HESSIAN
    fit = max(products * product, _LEAST_PER_FIT)
    fits = _FITS_PER_SEARCH if call in _SEARCHES else 1
    fits *= _count(given.get("models")) * (bags if isinstance(bags := given.get("bags"), int) else 1)
    if is_ridge and len(_shape(given["X"])) == 2:
        # One spectrum serves every strength and target, and there is nothing to refit.
        return fit * (1 if call in ("tune", "path", "tune_each") else fits) + 4 * fits * targets * product
    folds = given.get("folds", 10)
    refits = {"loo": 0 if given.get("tol") else rows, "kfold": folds if isinstance(folds, int) else 10}.get(call, 0)
    return targets * (fits * fit + refits * _PRODUCTS_PER_REFIT * product)


def _shape(array: Any) -> tuple[int, ...]:
    """Without converting anything. A list is measured by its first entry."""
    if isinstance(array, list | tuple):
        return (len(array), *_shape(array[0])) if array else (0,)
    return tuple(getattr(array, "shape", ()))


def _count(models: object) -> int:
    """How many a grid has: they are listed, or stacked along the leading axis of every hyperparameter."""
    if isinstance(models, Model):
        return min((len(leaf) for leaf in jax.tree.leaves(models) if np.ndim(leaf)), default=1)
    return len(models) if isinstance(models, list | tuple) else 1
