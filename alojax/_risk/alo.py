"""Approximate leave-one-out."""

from collections.abc import Callable
from typing import Any

from jax.lax import stop_gradient

from .._entry import entry_point
from .._inputs import Data, checked
from .._matrix_free import checked_rows, is_matrix_free, is_sparse
from .._metric import as_metric
from .._model import Model
from .._precision import LOST_DIGITS, compiled
from .._problem import pose
from .._sets import Sets
from .._solve.fit import Fit, as_fit
from .._solve.nearby import start_from
from .._solve.optimum import Optimum, solve
from .._splits import as_groups
from .blocks import leave_sets_out
from .check import estimated_error
from .coupling import Detail, at_full_fit, detail_of
from .doubts import warn_if_unreliable
from .leave_out import leave_out
from .local import localize
from .matrix_free import as_probing, matrix_free_alo, refuse_groups
from .result import HeldOut, Risk, as_risk, completed
from .scoring import Scorer


@entry_point
def alo(
    model: Model,
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
    groups: Any = None,
    uncertainty: bool = True,
    probes: int | None = None,
    key: Any = 0,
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
    groups
        A label per row, as numbers or text. The rows of a group leave together, and standard errors are by group.
    uncertainty
        False skips the work for ``se`` and ``interval``.
    probes
        Estimate the leverages from so many random solves, after Nobel, LeJeune and Candès (2024), and report the
        ``monte_carlo_error``. By default that is done only where a sparse or very large X needs too large a factor.
    key
        A JAX key or an integer, for the probes.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If the fit failed or the result is not ``reliable``, unless the call is traced.
    """
    if is_sparse(X) or probes is not None or (groups is None and is_matrix_free(model, X, y, weights, offset)):
        refuse_groups(groups)
        data, probing = checked_rows(model, X, y, weights, offset, metric), as_probing(probes, key)
        risk = matrix_free_alo(model, data, as_metric(metric), bool(frequency), detail_of(uncertainty), probing)
    else:
        data = checked(model, X, y, weights, offset, metric)
        split = as_groups(groups, len(data.y))
        sets = split and split.sets
        risk = alo_checked(model, data, as_metric(metric), bool(frequency), sets, detail_of(uncertainty))
        risk = completed(risk, metric)
    warn_if_unreliable(risk)
    return risk


@compiled
def alo_checked(
    model: Model, data: Data, metric: Any, frequency: bool, groups: Sets | None, detail: Detail, near: Fit | None = None
) -> Risk:
    """`alo` without its checks and warnings. The solver may start from the fit of a model that is ``near``."""
    problem, frame = pose(model, data)
    scorer = Scorer(metric, problem.loss, problem.y, problem.weights, frequency, groups)

    def read(optimum: Optimum) -> HeldOut:
        local = localize(optimum)
        if groups is None:
            rows = leave_out(optimum, local, scorer.fraction)
        else:
            rows = leave_sets_out(optimum, local, groups, LOST_DIGITS)
        sensitivity = scorer.sensitivity(rows.fitted, rows.predictions)
        return HeldOut(
            rows.predictions,
            rows.fitted,
            rows.leverage,
            error=stop_gradient(estimated_error(local, rows, sensitivity, scorer.fraction, groups)),
            coupling=at_full_fit(local, rows, scorer, sensitivity, detail) if detail and not scorer.pooled else None,
            curvature=local.d.sum() / problem.weights.sum(),
        )

    theta, _, status, held, _ = solve(problem, read, None if near is None else start_from(problem, frame, near))
    return as_risk(scorer, as_fit(problem, frame, theta, status), held, detail)
