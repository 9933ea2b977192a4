"""On an accelerator: the fits on the first rows of many orders, as one batch in which the other rows have weight 0."""

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.compilation import fetch, placed, program
from .._backend.memory import padded_batch
from .._inputs.checks import Data
from .._model.model import Model
from .._solvers.batched.batch import Batch, as_batch, can_be_batched, members_at_once
from .._solvers.batched.batch_newton import solve_batch
from .._solvers.newton import cold_start
from .._solvers.options import GENERAL, is_matrix_free, tolerated_error
from .._solvers.prepared import prepare
from .._solvers.problem import Problem


class DevicePrefixes:
    """For a problem whose design is on the accelerator."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._batch = problem, as_batch(problem)

    @classmethod
    def of(cls, model: Model, data: Data) -> "DevicePrefixes | None":
        """None unless it applies. Without a penalty a small subset needs the rule of least norm, which the host has."""
        if model.standardize or model.penalty is None or not model.penalty.strength > 0:
            return None
        prepared = prepare(model, data)
        applies = can_be_batched(prepared.problem) and not is_matrix_free(prepared.problem, GENERAL)
        return cls(prepared.problem) if applies and (prepared.space is None or prepared.space.accurate) else None

    def predictions(self, orders: np.ndarray, sizes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(orders, sizes, rows). NaN where a fit failed, or may not be the only one."""
        ranks = np.full((len(orders), self._problem.design.rows), orders.shape[1], np.int32)
        np.put_along_axis(ranks, orders, np.arange(orders.shape[1]), axis=1)
        which, lengths = np.repeat(np.arange(len(orders)), len(sizes)), np.tile(sizes, len(orders))
        found, size = np.empty((len(which), len(rows))), members_at_once(len(which), self._problem, factored=True)
        for start in range(0, len(which), size):
            part = slice(start, start + size)
            given = (padded_batch(each, size) for each in (ranks[which[part]], lengths[part]))
            members, theta = _on_prefixes(self._batch, *placed(tuple(given), split=True))
            examined = solve_batch(members, fetch(theta), cold=True)
            z, error, tied = fetch((examined.z, examined.error, examined.tied))
            trusted = examined.optimal & (error < tolerated_error()) & (tied is None or ~tied)
            found[part] = np.where(trusted[:, None], z[:, rows], np.nan)[: len(found[part])]
        return found.reshape(len(orders), len(sizes), len(rows))


@program
def _on_prefixes(one: Batch, ranks: Array, lengths: Array) -> tuple[Batch, Array]:
    """The members that keep the rows of lower rank than their lengths, and their cold starts."""
    members = one.take(xp.zeros(len(lengths), int))
    weights = members.weights * (ranks < lengths[:, None])
    members = members.replace(weights=weights, ignored=weights == 0).with_room_for_inverses()
    return members, cold_start(members)
