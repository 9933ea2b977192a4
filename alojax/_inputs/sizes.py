"""What the size of X decides: how it is held, whether leverages are exact, and whether the work is refused."""

import math
from typing import Any

import jax
import numpy as np

from .._backend.choice import accelerator, is_traced, is_transforming, on_host
from .._backend.memory import available_memory
from .._backend.precision import working_dtype
from .._backend.sharding import is_sharded
from .._model.model import Model, loss_of
from ..penalties._forms import WORKING_COLUMNS
from ..penalties._separable import ElasticNet, Lasso, Ridge, Separable

ALWAYS_FACTORED = 2000
"""A Hessian is factored if its coordinates or the rows are at most this many."""
_PRODUCTS_PER_FACTOR = 12_000
"""A larger one is too, if that takes fewer operations than so many products with a square part of X."""
_MOST_FACTORED, _MOST_ASPECT = 10_000, 1.25
"""Beyond that, a Hessian of up to this side may still be factored in place, if its solves turn out to cost more.
That side of X may be so much longer than the other."""
_PER_NONZERO, _PER_ENTRY, _PER_PASS = 40, 5, 5
"""Costs are in operations of a dense matrix product. A product with X and back takes so many for each vector and stored
number of a sparse X or a dense one, in float32. Passing over X at all costs as much as so many more vectors."""
_PER_PAIR, _PER_CELL = 150, 1000
"""Likewise for a sparse Gram matrix: for each pair of nonzeros that meet, and for each of its cells."""
_PRODUCTS_PER_HESSIAN, _FEW_COORDINATES, _FEW_TRACED = 1000, 400, 4096
"""The Hessian of several outputs is formed if that takes fewer operations than so many products with it, or if it has
so few coordinates. A transformation allows more, since the derivatives of ALO are exact only with a Hessian."""
MOST_AXES = 4096
"""The principal axes of more columns than this cost more than they save a preconditioner."""
_SMALL, _DENSITY = 2**20, 1 / 8
_TALL = 2**26
"""On the host, an array of this many entries and few columns is not copied."""
DENSE_COPIES = 4
"""Of a dense X, in the working precision: as given, centred, in float32, and scaled within a product."""
_RISK_SET_NUMBERS = 270
"""What Cox's likelihood holds for each row at its peak. About 60 are for the segment tree of strata or entry times."""
_CURVATURE_COPIES = 6
"""Of the rows' matrices of outputs × outputs, where a Hessian is formed."""
UNCHECKED = 2**24
"""So few bytes are not worth the look-up of a limit."""


def is_sparse(X: object) -> bool:
    return hasattr(X, "tocsc")


def is_on_accelerator(X: object) -> bool:
    """Whether the host drives the call, but does not hold X."""
    return on_host() and isinstance(X, jax.Array)


def is_better_dense(matrix: Any) -> bool:
    """Whether a sparse matrix is so small, or so full, that an array serves better."""
    return math.prod(matrix.shape) <= max(_SMALL, matrix.nnz / _DENSITY)


def is_implicit(X: Any) -> bool:
    """Whether X is used where it lies, and centred only as it is multiplied by."""
    return is_sparse(X) or (
        on_host() and isinstance(X, np.ndarray) and X.size >= _TALL and X.shape[1] < ALWAYS_FACTORED
    )


def is_worth_factoring(rows: int, columns: int, entries: int) -> bool:
    """Whether the Hessian is factored from the start. Free memory has no say, so that it changes no result.

    A wide sparse X is not: its row space takes as many products as it has rows, several times over.
    """
    side = min(rows, columns)
    if side <= ALWAYS_FACTORED + 1:
        return True
    is_wide_and_sparse = columns > _MOST_ASPECT * rows and entries < rows * columns * _DENSITY
    return not is_wide_and_sparse and side**3 <= _PRODUCTS_PER_FACTOR * min(entries, side**2)


def product_cost(rows: int, columns: int, entries: int, vectors: int, float32: bool) -> float:
    """That of multiplying some vectors by the Hessian, by way of X."""
    each = _PER_NONZERO * (entries + rows + columns) if entries < rows * columns * _DENSITY else _PER_ENTRY * entries
    return each * (vectors * (1 if float32 else 2) + _PER_PASS)


def factor_cost(side: int, other: int, entries: int) -> float:
    """That of a Gram matrix of one side of X, its factor and that's inverse. Infinite if it is too large to be held."""
    if side > min(_MOST_FACTORED, _MOST_ASPECT * other):
        return math.inf
    return 2 / 3 * side**3 + _PER_CELL * side**2 + min(side**2 * other, _PER_PAIR * entries**2 / other)


def allows_probes(model: Model, outputs: int | None) -> bool:
    """Whether leverages can be randomized, and the fit found by products alone."""
    parts = () if model.penalty is None else model.penalty.summands
    separable = all(isinstance(part, Separable) and part.has_strength and part.convex for part in parts)
    loss = loss_of(model)
    return separable and model.kernel is None and outputs is None and not (loss.kinked or loss.couples_rows)


def is_hessian_free(model: Model, shape: tuple[int, ...], outputs: int | None, differentiated: bool = False) -> bool:
    """Whether the Hessian of several outputs is only multiplied by, and leave-one-out goes by thin folds.

    Forming it also takes a matrix of outputs × outputs for each row, however few the columns are.
    """
    loss, (rows, columns) = loss_of(model), shape
    if outputs is None or model.penalty is None or loss.quadratic or loss.kinked or loss.couples_rows:
        return False
    parts = model.penalty.summands
    if not all(isinstance(part, Ridge | Lasso | ElasticNet) for part in parts):
        return False
    columns = columns if model.kernel is None else rows
    side = outputs * min(rows, columns)
    if any(part.kink or part.by_output for part in parts if isinstance(part, Separable)):
        side = outputs * columns
    few = _FEW_TRACED if differentiated or is_transforming() else _FEW_COORDINATES
    return max(side, outputs**2) > few and max(side * (1 + side / rows), outputs**2) > _PRODUCTS_PER_HESSIAN


def require_memory(model: Model, X: Any, outputs: int | None, probes: bool = False, exact: bool = False) -> None:
    """Refuse work that would run out of memory: a few copies of X, and about 10 of the matrix to be factored."""
    (rows, columns), loss = X.shape, loss_of(model)
    side = _factored_side(model, rows, columns, outputs)
    may_probe = on_host() and not exact and allows_probes(model, outputs)
    per_row, others = 16 * (outputs or 1) * (side // min(side or 1, max(rows, columns, 1))), 10 * side**2
    if may_probe and (probes or not is_worth_factoring(rows, columns, X.size)):
        factor = max(10 * ALWAYS_FACTORED**2, min(int(_MOST_ASPECT * side), _MOST_FACTORED) ** 2)
        side, per_row, others = 0, 100, 100 * columns + factor * (not probes)
    hessian_free = not exact and is_hessian_free(model, X.shape, outputs)
    if outputs and hessian_free:
        side = rows if model.kernel is not None else min(rows, columns, MOST_AXES)
        per_row, others = 12 * outputs + side * (not is_sparse(X)), 16 * outputs * columns + 10 * side**2
    elif outputs and not loss.quadratic:
        per_row += _CURVATURE_COPIES * outputs**2
    if loss.couples_rows:
        per_row += 6 * loss.coupled_numbers  # each row's curvatures, and what ALO makes of them
        per_row += _RISK_SET_NUMBERS * (loss.tie_rule is not None)
    if is_sparse(X):
        others += (8 + 4 * model.standardize) * X.size
    else:
        per_row += (1 if is_implicit(X) and accelerator() is None else DENSE_COPIES if on_host() else 5) * columns
        per_row += 2 * columns * model.standardize
    if lack := shortfall(X, per_row, others):
        factorization = f"a {side}×{side} factorization and " * (side > 0)
        remedy = ", or random features in place of the kernel" * (model.kernel is not None)
        remedy += ", or alo with probes, which needs no factorization" * (may_probe and side > 0)
        remedy += ", or shard_rows" * (model.kernel is None and not is_sparse(X))
        if outputs and not loss.quadratic and not hessian_free:
            remedy += ". Under Ridge, Lasso or ElasticNet, fit, alo, loo, kfold and tune need no such factorization"
        raise ValueError(
            f"X of shape {(rows, columns)} needs {factorization}{lack}. "
            f"Use fewer rows{', outputs' * bool(outputs)} or columns{remedy}."
        )


def _factored_side(model: Model, rows: int, columns: int, outputs: int | None) -> int:
    loss, parts = loss_of(model), () if model.penalty is None else model.penalty.summands
    separable, kinks = all(isinstance(part, Separable) for part in parts), any(part.kink for part in parts)
    if not kinks and any(isinstance(part, Separable) and part.by_output for part in parts):
        return columns * (outputs or 1)
    side = columns
    if model.kernel is not None:
        side = rows
    elif separable and not (kinks and (outputs or loss.kinked)):
        if loss.couples_rows and parts and all(part.selects for part in parts):
            columns = min(columns, WORKING_COLUMNS)  # of which only the active ones are factored
        side = min(rows, columns)
    elif all(isinstance(part, Separable) or part.selects for part in parts):
        side = min(columns, WORKING_COLUMNS)
    shares_factor = outputs is None or (loss.quadratic and separable and not kinks)
    return side if shares_factor else side * (outputs or 1)


def shortfall(X: Any, per_row: int, others: int) -> str | None:
    """What is needed and what there is, if a device cannot hold so many numbers for each of its rows, and others."""
    rows, sharing = X.shape[0], 1
    if is_traced(X):
        rows //= jax.typeof(X).sharding.mesh.size if is_sharded(X) else 1
    elif is_sharded(X):
        rows = X.sharding.shard_shape(X.shape)[0]
        devices: Any = X.sharding.addressable_devices
        sharing = len(devices) if all(device.platform == "cpu" for device in devices) else 1
    needed = working_dtype().itemsize * (rows * per_row + others) * sharing
    if needed < UNCHECKED or needed <= (available := available_memory(X)):
        return None
    return f"about {needed / 1e9:,.1f} GB of memory, but {available / 1e9:,.1f} GB is available"
