"""A batch of tall least-squares problems, restated on far fewer rows that give each member the same objective.

Rows whose weights are in the same proportion in every member form a group, as a fold's rows do. A large group gives way
to the rows of a square root of its Gram matrix ``[X, r]ᵀ·W·[X, r]``, where r is y less the offset.
"""

import numpy as np

from ..._backend.arrays import Array, ratio
from ..._backend.choice import on_host
from ..._backend.lapack import eigh, gram
from ..._linalg.design import DenseDesign
from ..._linalg.factor import equilibrate, generic
from ..problem import Problem

_MOST_COLUMNS = 500


def may_condense(problem: Problem) -> bool:
    design, is_least_squares = problem.design, problem.loss.quadratic and problem.outputs is None
    is_tall = design.size <= _MOST_COLUMNS and design.rows >= 4 * design.size + 400
    return on_host() and is_least_squares and is_tall and type(design) is DenseDesign


def condensed(batch: Problem) -> dict[str, object]:
    """The fields of the batch that change, if that at least halves its rows. Each member keeps its total weight."""
    values, most = np.asarray(batch.design.written_out()), batch.weights.max(axis=0)
    shares, side = ratio(batch.weights, most), len(values) + 1
    patterns = np.sum(generic(np.ones(len(shares), bool))[:, None] * shares, axis=0).astype(np.float32)
    _, groups, sizes = np.unique(patterns, return_inverse=True, return_counts=True)
    if 2 * np.minimum(sizes, side).sum() > len(groups):
        return {}

    joined = np.vstack([values, batch.y - batch.offset])
    alone = sizes[groups] <= side
    blocks, weights = [joined[:, alone]], [batch.weights[:, alone]]
    for group in np.flatnonzero(sizes > side):
        rows = np.flatnonzero(groups == group)
        if not np.allclose(shares[:, rows], shares[:, rows[:1]], rtol=1e-14, atol=0):
            return {}
        each = most[rows].sum() / side
        blocks.append(_root(gram(joined[:, rows], ratio(most[rows], each))))
        weights.append(np.repeat(each * shares[:, rows[:1]], side, axis=1))
    fewer, own = np.hstack(blocks), np.hstack(weights)
    design = DenseDesign(fewer[:-1])
    return {"design": design, "y": fewer[-1], "offset": np.zeros(design.rows), "weights": own, "ignored": own == 0}


def _root(matrix: Array) -> np.ndarray:
    """An R for which ``R·Rᵀ`` is this positive semidefinite matrix, in whatever units its columns have."""
    values, vectors = eigh(equilibrate(matrix)[0])
    return np.asarray(np.sqrt(matrix.diagonal())[:, None] * vectors * np.sqrt(np.maximum(values, 0)))
