"""What the size of X decides: its storage, exact or randomized leverages, and refusal for lack of memory."""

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
"""The Hessian is always factored if ``min(rows, columns)`` is at most this."""
_PRODUCTS_PER_FACTOR = 12_000
"""A larger Hessian is factored if that costs less than this many products with a square block of X."""
_MOST_FACTORED, _MOST_ASPECT = 10_000, 1.25
"""An iterative solver may switch to an in-place factorization of the Gram matrix on one side of X. That side may be
at most `_MOST_FACTORED`, and at most `_MOST_ASPECT` times the other side."""
_PER_NONZERO, _PER_ENTRY, _PER_PASS = 40, 5, 5
"""The cost of ``Xᵀ(Xv)`` in float32, in flops of a dense matrix product: per vector and nonzero of a sparse X, and per
vector and entry of a dense X. Reading X costs as much as `_PER_PASS` more vectors."""
_PER_PAIR, _PER_CELL = 150, 1000
"""The cost of a sparse Gram matrix, in the same units: per product of two nonzeros, and per entry of the result."""
_PRODUCTS_PER_HESSIAN, _FEW_COORDINATES, _FEW_TRACED = 500, 400, 4096
"""The Hessian of several outputs is formed if that costs less than this many Hessian–vector products, or if it has at
most `_FEW_COORDINATES`. Under a transformation it is `_FEW_TRACED`, since exact derivatives of ALO need the Hessian."""
MOST_AXES = 4096
"""The most columns for which a preconditioner is worth an eigendecomposition of ``XᵀX``."""
_SMALL, _DENSITY = 2**20, 1 / 8
_TALL = 2**26
"""On the host, an array of this many entries and few columns is not copied."""
DENSE_COPIES = 4
"""The copies of a dense X at the peak: as given, centred, in float32, and scaled within a product."""
_RISK_SET_NUMBERS = 270
"""The peak array entries per row of Cox's likelihood. About 60 are for the segment tree of strata or entry times."""
_CURVATURE_COPIES = 6
"""The copies of each row's K×K Hessian that are held while the Hessian of K outputs is formed."""
UNCHECKED = 2**24
"""Below this many bytes, the memory limit is not looked up."""


def is_sparse(X: object) -> bool:
    return hasattr(X, "tocsc")


def is_on_accelerator(X: object) -> bool:
    """Whether Python runs the loops while X is on an accelerator."""
    return on_host() and isinstance(X, jax.Array)


def is_better_dense(matrix: Any) -> bool:
    """Whether a sparse matrix is so small, or so full, that an array serves better."""
    return math.prod(matrix.shape) <= max(_SMALL, matrix.nnz / _DENSITY)


def is_implicit(X: Any) -> bool:
    """Whether X is used without a copy, and centred only within products, as an `ImplicitDesign`."""
    return is_sparse(X) or (
        on_host() and isinstance(X, np.ndarray) and X.size >= _TALL and X.shape[1] < ALWAYS_FACTORED
    )


def is_worth_factoring(rows: int, columns: int, entries: int) -> bool:
    """Whether the Hessian is factored from the start. This ignores free memory, so that results do not depend on it.

    A large, wide, sparse X is never factored, since forming its row space takes several products per row.
    """
    side = min(rows, columns)
    if side <= ALWAYS_FACTORED + 1:
        return True
    is_wide_and_sparse = columns > _MOST_ASPECT * rows and entries < rows * columns * _DENSITY
    return not is_wide_and_sparse and side**3 <= _PRODUCTS_PER_FACTOR * min(entries, side**2)


def product_cost(rows: int, columns: int, entries: int, vectors: int, float32: bool) -> float:
    """The cost of multiplying ``vectors`` vectors by ``XᵀDX``, for an X that stores ``entries`` numbers."""
    each = _PER_NONZERO * (entries + rows + columns) if entries < rows * columns * _DENSITY else _PER_ENTRY * entries
    return each * (vectors * (1 if float32 else 2) + _PER_PASS)


def factor_cost(side: int, other: int, entries: int) -> float:
    """The cost of forming, factoring and inverting a ``side``×``side`` Gram matrix. Infinite if it is too large."""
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
    """Whether a model of K outputs is solved by Hessian–vector products alone, without forming the Hessian.

    Forming it also takes a K×K matrix for each row, however few the columns are.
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
    """Raise if the work would exceed memory. It takes a few copies of X, and about 10 of the factored matrix."""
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
        per_row += 6 * loss.coupled_numbers  # each row's curvatures, and ALO's arrays of the same size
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
    """The side of the largest matrix that fitting this model factors."""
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
    """Text that compares needed with available memory, if ``rows · per_row + others`` numbers do not fit. Else None."""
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
