"""Among given models, check those whose risk could be the least."""

from collections.abc import Callable

import numpy as np

from .._model.metric import size_of


@np.errstate(invalid="ignore")
def check_contenders(
    costs: np.ndarray,
    errors: np.ndarray,
    sign: float,
    tolerance: float,
    check: Callable[[int, float], tuple[float, float]],
) -> int:
    """The index of the least cost, among those that are within the tolerance. The first of equals wins.

    Parameters
    ----------
    costs, errors
        Risks, signed so that lower is better and infinite if they failed, and bounds on their relative errors. An
        infinite error calls for a check in any case, and a failure with a finite one for none.
    sign
        That of the metric.
    check
        From an index and the cost to beat, to that cost and error anew. It may stop once the cost is sure to lose.
    """
    floors = np.where(np.isinf(errors), -np.inf, costs - np.where(np.isinf(costs), 0, errors * size_of(costs, sign)))
    costs, settled = np.array(costs), errors <= tolerance
    for index in np.argsort(costs, kind="stable").tolist():
        least = costs[settled].min(initial=np.inf)
        # An error within the tolerance does not count, unless it would decide the choice.
        bar = least - tolerance * size_of(least, sign) if least < np.inf else least
        if not settled[index] and (floors[index] < bar or costs[index] <= least):
            costs[index], error = check(index, least)
            settled[index] = error <= tolerance or costs[index] <= least
    return int(np.argmin(np.where(settled, costs, np.inf)))
