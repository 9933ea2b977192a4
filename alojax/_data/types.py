"""Type aliases for the arguments of public calls. Shapes and values are checked at run time."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from .._backend.arrays import Array, Numeric


class SupportsArray(Protocol):
    """What NumPy can convert, such as a data frame or a series of pandas, Polars or Arrow."""

    def __array__(self) -> np.ndarray: ...

    def __len__(self) -> int: ...


class SparseMatrix(Protocol):
    """One of SciPy's sparse matrices or arrays."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def tocsc(self) -> "SparseMatrix": ...

    def toarray(self) -> np.ndarray: ...


class Splitter(Protocol):
    """One of scikit-learn's splitters, such as ``KFold(5)``."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[tuple[np.ndarray, np.ndarray]]: ...


class SklearnEstimator(Protocol):
    """An estimator with scikit-learn's interface."""

    def fit(self, X: Any, y: Any, /) -> object: ...

    def get_params(self) -> dict[str, Any]: ...


ArrayLike: TypeAlias = Array | SupportsArray | Sequence[Any]
"""An array, a data frame, a series or a list. As y, weights or groups, it has an entry per row."""

MatrixLike: TypeAlias = ArrayLike | SparseMatrix
"""What X may be: rows and columns, dense or sparse."""

Numbers: TypeAlias = float | ArrayLike
"""One number or several, such as an offset or a hyperparameter."""

PerColumnLike: TypeAlias = ArrayLike | Mapping[Any, Hashable]
"""A value for each column: in their order or, as a dict or a pandas series, by their names."""

NeighborsLike: TypeAlias = int | MatrixLike
"""A number of rows on each side, or a boolean matrix that marks each row's neighbors."""

Key: TypeAlias = int | Array
"""A seed, or a JAX key."""

Folds: TypeAlias = int | ArrayLike | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]
"""A count, a label per row, a splitter, or pairs of training and test rows."""

JaxFunction: TypeAlias = Callable[..., Numeric]
"""A function of arrays that JAX can trace: a loss or a metric of one row, a penalty, a prox, a kernel or a mean."""

Learner: TypeAlias = Callable[..., JaxFunction]
"""A JAX procedure ``(X, y, weights) -> predict``."""

BlackBox: TypeAlias = Learner | SklearnEstimator
"""A trainable predictor that is not a `Model`."""
