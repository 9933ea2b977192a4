"""Refits without sets of rows, as a `Batch` on the accelerator. Only solutions and held-out predictions come back."""

import numpy as np

from ..._backend.arrays import Array, total, xp
from ..._backend.compilation import fetch, placed, program
from ..._backend.memory import padded_batch
from ..._backend.precision import as_floats, by_precision, eps
from ..._inputs.sets import Sets, training_weights
from ..._linalg.factor import Factor
from ..newton import tolerance
from ..options import FAST, uses_float32
from ..problem import Problem
from .batch import Batch, as_batch, members_at_once
from .batch_newton import is_unique, newton


def has_accurate_inverse(factor: Factor | None) -> bool:
    """Whether ``G``, written out, keeps two digits. Otherwise a step that it makes small would prove nothing.

    Its rounding is ε·κ for a condition number κ, and the factor's own error is at least ε·√κ.
    """
    return factor is not None and (factor.is_rough or bool(factor.error**2 < 1e-2 * eps()))


class DeviceRefits:
    """From the solution ``theta`` on all rows. If that has a factor, it preconditions every refit."""

    def __init__(self, problem: Problem, theta: Array, factor: Factor | None, sets: Sets, fraction: Array) -> None:
        inverse = factor.basis().T @ factor.basis() if factor is not None and factor.is_explicit else None
        self._batch = as_batch(problem, uses_float32(problem, FAST)).replace(inverse=placed(inverse))
        self._problem, self._theta, self._size = problem, theta, 0
        self._sets, self._fraction = placed((sets, fraction))
        self.most = members_at_once(sets.count, problem, factored=False)

    def solve(self, indices: np.ndarray, exact: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For up to ``most`` sets: the solutions, the predictions of those sets' rows, and which can be trusted.

        An ``exact`` solution is taken to rounding, and must be the only one.
        """
        # A batch never shrinks, since each size is compiled.
        size = self._size = max(self._size, members_at_once(len(indices), self._problem, factored=False))
        which = placed(padded_batch(indices.astype(np.int32), size), split=True)
        members, goal = _without(self._batch, self._sets, self._fraction, which), by_precision(1e-7, 1e-4)
        starts = np.broadcast_to(self._theta, (size, len(self._theta)))
        theta, z, trusted = newton(members, starts, as_floats(goal if exact else tolerance()))
        trusted &= fetch(is_unique(members, theta, z)) if exact else True
        return fetch(theta)[: len(indices)], fetch(_held_out(self._sets, which, z)), trusted[: len(indices)]


@program
def _without(one: Batch, sets: Sets, fraction: Array, indices: Array) -> Batch:
    members, weights = one.take(xp.zeros_like(indices)), training_weights(sets, one.weights[0], fraction, indices)
    share = total(weights) / total(one.weights) if sets.rescale else 1
    return members.replace(weights=weights, ignored=weights == 0, strength=members.strength * share)


_held_out = program(Sets.on_own_rows)
