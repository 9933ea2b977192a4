"""Approximate leave-one-out."""

import functools
from collections.abc import Callable
from typing import Any

from .._inputs import Data, checked
from .._metric import as_metric
from .._model import Model
from .._precision import compiled
from .._problem import pose
from .._solve.optimum import solve
from .leave_out import leave_out
from .result import Risk, as_risk, warn_if_unreliable


def alo(
    model: Model,
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
) -> Risk:
    """Estimate the leave-one-out risk from one fit, by one Newton step per row.

    This is the method of Rahnama Rad and Maleki (2020), and of Wang, Zhou, Lu, Maleki and Mirrokni (2018) for ℓ1
    penalties. It is exact for the squared loss with a quadratic penalty or none. It works under ``jit``, ``vmap`` and
    ``grad``. Under an ℓ1 penalty derivatives hold the support fixed, so they are no guide to the strength: use `tune`.

    Parameters
    ----------
    X, y, weights, offset
        As for `fit`.
    metric
        One of `alojax.metrics` or a JAX function ``(y, z)`` of one row. By default, the loss's own.
    frequency
        Whether weights count repeated rows, which leave one at a time. Otherwise a row leaves with all its weight.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If the fit failed or the result is not ``reliable``, unless the call is traced.
    """
    risk = _alo(model, checked(model, X, y, weights, offset, metric), as_metric(metric), bool(frequency))
    warn_if_unreliable(risk)
    return risk


@compiled
def _alo(model: Model, data: Data, metric: Callable[..., Any] | None, frequency: bool) -> Risk:
    problem, frame = pose(model, data)
    theta, _, status, rows = solve(problem, functools.partial(leave_out, frequency=frequency))
    return as_risk(problem, frame, metric, theta, status, rows, frequency)
