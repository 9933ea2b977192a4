"""From the rows of a `block_model` back to those of the coupled loss that it stands for."""

from collections.abc import Callable

from .._backend.arrays import Array, ratio, stop_gradient, total, xp
from .._data.rows import by_row
from .._inputs.sets import Sets
from .._solvers.coupled.block_model import BlockModel
from .._solvers.coupled.profile import SharedBlocks
from .._solvers.local_model import LocalModel
from .rows import Rows

Leaving = Callable[[Array], Array]
"""From an entry per row to each row's total over what leaves with it."""


def leaving_in(sets: Sets | None, fraction: Array) -> Leaving:
    """For these sets or for single rows, of each of which that ``fraction`` leaves."""

    def leaving(own: Array) -> Array:
        gone = by_row(fraction, own) * own
        return gone if sets is None else sets.to_rows(sets.sum_absent(gone))

    return leaving


def as_coupled_rows(
    local: LocalModel, model: BlockModel, rows: Rows, leaving: Leaving, steps: Callable[[], Array] | None = None
) -> Rows:
    """``steps`` gives the step of each row's held-out fit. By default that is ALO's, for sets that are disjoint."""

    def by_alo() -> Array:
        return leaving(model.steps_for(model.g + model.problem.curvature_times(model.d, rows.predictions - model.z)))

    problem, blocks, fitted = local.problem, model.problem.blocks, local.problem.joined(local.z, local.d)
    predictions = blocks.held_out(rows.predictions, problem.design, lambda: model.factor.unwhiten((steps or by_alo)()))
    if isinstance(blocks, SharedBlocks):
        return Rows(fitted, predictions, blocks.leverage(rows.leverage, model.output_variances))
    # A step keeps the mean over all rows at 0, but a held-out fit is centred on the rows that remain.
    weights = problem.weights
    level = leaving(weights * xp.where(weights > 0, predictions, 0)) / (total(weights) - leaving(weights))
    return Rows(fitted, predictions + level, rows.leverage * ratio(_centred_df(local), total(rows.leverage)))


def _centred_df(local: LocalModel) -> Array:
    """The share of the Hessian that is the likelihood's, of which the rows' blocks hold a little less."""
    problem, root = local.problem, local.factor.basis()
    by_penalty = problem.strength * xp.vdot(problem.form.hessian_times(local.theta, root), root)
    return stop_gradient(xp.maximum(xp.sum(root.any(axis=1)) - 1 - by_penalty, 0))
