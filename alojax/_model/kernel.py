"""Evaluation and checks of kernel matrices."""

import numpy as np

from .._backend.arrays import Array, Index, xp
from .._backend.choice import is_traced, on_host
from .._backend.compilation import compiled
from .._backend.control import in_chunks, opaque
from .._backend.lapack import eigh
from .._backend.precision import eps
from .._backend.rows import over_rows
from .._backend.snapshot import snapshot
from .._data.stored import Stored
from .._data.types import JaxFunction
from .function import call_for_scalar

_BLOCK_NUMBERS, _CACHED_NUMBERS, _CHECKED_ROWS = 2**22, 2**17, 64


class Kernel(Stored):
    """A built-in kernel. Its rows may have leading axes, and it computes with either backend's arrays."""


def kernel_snapshot(kernel: JaxFunction, columns: int) -> JaxFunction:
    return kernel if isinstance(kernel, Kernel) else snapshot(kernel, _of_pair, (columns,), (columns,), order=0)


def kernel_matrix(kernel: JaxFunction, X: Array, rows: Array, times: Array | None = None) -> Array:
    """The matrix ``kernel(X[i], rows[j])`` or, without holding all of it, its product with ``times``.

    It is computed in blocks, since each entry may need a temporary as long as a row of X.
    """

    def against_all(index: Index) -> Array:
        own = X[index][:, None]
        block = kernel(own, rows) if isinstance(kernel, Kernel) else over_rows(_of_pair, kernel, own, rows, axes=(1, 1))
        return block if times is None else block @ times

    numbers = _CACHED_NUMBERS if on_host() else _BLOCK_NUMBERS
    return in_chunks(against_all, len(X), max(1, numbers // max(rows.size, 1)))


def check_kernel(kernel: JaxFunction, name: str, X: Array) -> None:
    """Raise unless the kernel matrix of a sample of the rows is symmetric and positive semidefinite."""
    passed = _passes(kernel, X[np.linspace(0, len(X) - 1, min(len(X), _CHECKED_ROWS)).astype(int)])
    if not is_traced(passed) and not passed:
        raise ValueError(
            f"The kernel {name} gives a matrix that is not finite, symmetric and positive semidefinite. "
            "Give a similarity such as kernels.Rbf(), and not a distance."
        )


def is_semidefinite(matrix: Array, values: Array) -> Array:
    """Whether ``matrix``, whose ascending eigenvalues are ``values``, is symmetric and semidefinite up to rounding."""
    margin = eps() ** 0.5 * values[-1]
    return (values[0] >= -margin) & (xp.abs(matrix - matrix.T).max() <= margin)


def _of_pair(kernel: JaxFunction, a: Array, b: Array) -> Array:
    return call_for_scalar(kernel, "kernel", "Write it for two rows of X.", a, b)


@compiled
def _passes(kernel: JaxFunction, X: Array) -> Array:
    matrix = kernel_matrix(kernel, X, X)
    return is_semidefinite(matrix, opaque(eigh, matrix)[0])
