"""What a search over many hyperparameters asks to have evaluated, by reverse communication.

Such a search is a generator: it yields a request, and is sent the answer. So one search serves `tune`, which answers
each request at once, and `tune_each`, which answers those of many problems as one batch.

A request's ``absent`` marks the rows that one of the guard's folds leaves out. It is None for all rows.
"""

from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..._risk.covariance import Detail
from ..._risk.results.risk import Risk
from ..._solvers.optimum import Start
from ..strength.one_se import Rule
from .objective import Trial

R = TypeVar("R")


class SlopeRequest(NamedTuple):
    """For the `TrialWithSlope` at a position. Its fit may start from a solution that is ``near``."""

    position: np.ndarray
    near: Start | None = None
    absent: np.ndarray | None = None


class FitRequest(NamedTuple):
    """For the fit's predictions of all rows, which are NaN if it failed."""

    position: np.ndarray
    near: Start | None = None
    absent: np.ndarray | None = None


class StrengthRequest(NamedTuple):
    """For the `CheckedTrial` at the overall strength that the ``rule`` chooses. A fold's is not checked by refits."""

    position: np.ndarray
    rule: Rule = "min"
    absent: np.ndarray | None = None


class CheckRequest(NamedTuple):
    """For the `CheckedTrial` at a position. A fold's is not checked by refits."""

    position: np.ndarray
    absent: np.ndarray | None = None


class CheckedTrial(NamedTuple):
    """A trial whose cost is within the estimator's tolerance.

    Attributes
    ----------
    size
        What errors in the cost are relative to.
    interior
        Where a descent from it begins: at its position or, if the strength is at a limit, where the plateau there ends.
    repaired
        Whether ALO was off by more than the tolerance.
    risk
        What gives its full result. A batch has none, and solves its final choices again.
    """

    trial: Trial
    size: float
    interior: np.ndarray
    repaired: bool = False
    risk: Callable[[Detail], Risk] | None = None


Request: TypeAlias = SlopeRequest | FitRequest | StrengthRequest | CheckRequest
Asking: TypeAlias = Generator[Request, Any, R]
"""A search, or a step of one, that returns an R."""
_ORDER = (FitRequest, SlopeRequest, StrengthRequest, CheckRequest)


def run_alone(search: Asking[R], answer: Callable[[Request], object]) -> R:
    return run_in_lockstep({0: search}, lambda requests: {0: answer(requests[0])})[0]


def run_in_lockstep(
    searches: Mapping[int, Asking[R]], answer: Callable[[dict[int, Any]], Mapping[int, object]]
) -> dict[int, R]:
    """What the searches return, by their numbers. One whose request gets no answer is dropped.

    Each round answers all requests of one kind. The kinds that come late in a search wait for the others, so that
    rounds are few and full.
    """
    pending: dict[int, Request] = {}
    results: dict[int, R] = {}
    answers: Mapping[int, object] = dict.fromkeys(searches)
    while True:
        for number, found in answers.items():
            try:
                pending[number] = searches[number].send(found)
            except StopIteration as end:
                results[number] = end.value
        if not pending:
            return results
        kinds = {number: _kind(request) for number, request in sorted(pending.items())}
        first = min(kinds.values())
        answers = answer({number: pending.pop(number) for number, kind in kinds.items() if kind == first})


def _kind(request: Request) -> tuple[int, bool, bool]:
    is_by_one_se = isinstance(request, StrengthRequest) and request.rule == "1se"
    return _ORDER.index(type(request)), is_by_one_se, request.absent is None
