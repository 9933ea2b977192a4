"""From the rows of a `block_model` back to those of the coupled loss that it stands for."""

from collections.abc import Callable

from .._backend.arrays import Array, ratio, stop_gradient, total, xp
from .._solvers.block_model import block_model
from .._solvers.local_model import LocalModel
from .rows import Rows

Leaving = Callable[[Array], Array]
"""From a number per row to each row's total over what leaves with it."""


def as_coupled_rows(local: LocalModel, rows: Rows, leaving: Leaving) -> Rows:
    problem, blocks = local.problem, block_model(local).problem.blocks
    fitted, predictions = blocks.predictions(rows.fitted), blocks.predictions(rows.predictions)
    if problem.coupling is None or not problem.coupling.centres:
        return Rows(fitted, predictions, rows.leverage)
    # A step keeps the mean over all rows at 0, but a held-out fit is centred on the rows that remain.
    weights = problem.weights
    level = leaving(weights * xp.where(weights > 0, predictions, 0)) / (total(weights) - leaving(weights))
    return Rows(fitted, predictions + level, rows.leverage * ratio(_centred_df(local), total(rows.leverage)))


def _centred_df(local: LocalModel) -> Array:
    """The share of the Hessian that is the likelihood's, of which the rows' blocks hold a little less."""
    problem, root = local.problem, local.factor.basis()
    by_penalty = problem.strength * xp.vdot(problem.form.hessian_times(local.theta, root), root)
    return stop_gradient(xp.maximum(xp.sum(root.any(axis=1)) - 1 - by_penalty, 0))
