"""Other starting points for hyperparameters that have the units of X or y, such as a kernel's length.

Far from the scale of the data the risk is flat in them, so a descent from the user's value might never move.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._data.domain import POSITIVE
from .._inputs.checks import Data
from .._inputs.sizes import is_sparse
from ..kernels import Matern, Rbf
from ..losses import Huber
from ..penalties import Lasso
from ..penalties._separable import Separable
from .space import Space

_LENGTHS, _SHORT = (1 / 9, 1 / 3, 1.0, 3.0), 1 / 5
"""A kernel's lengths to try, as multiples of the root mean square distance between two rows."""


def suggestions(space: Space, data: Data) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of a picked leaf, and a position that is 0 except for that leaf, which it scales to the data."""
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
