"""How each row, as a training row, affects the metric of the others. Standard errors need both of these terms.

``φᵢ`` is row i's effect on the risk (Austern and Zhou 2020). ``Dᵢⱼ`` is the change in row i's held-out metric when
row j is dropped as well, and the *pair term* ``Σ DᵢⱼDⱼᵢ`` estimates the covariance between held-out metrics.
"""

import enum
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, Index, Numeric, stop_gradient, total, xp
from .._backend.choice import on_host
from .._backend.control import if_needed
from .._backend.precision import eps
from .._data.rows import on_rows, row_sums
from .._data.stored import replaced
from .._inputs.sets import Sets
from .._linalg.device_design import DeviceDesign
from .._solvers.coupled.block_model import block_model
from .._solvers.local_model import LocalModel
from .blocks import row_steps, set_gradients, set_steps
from .leave_out import leave_out
from .scoring import Scorer, Sensitivity
from .second_step import sample

PANEL = 2048
"""A *panel* is a random sample of at most this many rows, among which ``D`` is formed. Its sum is scaled up to all
rows."""
_SAMPLE, _SAMPLE_WITHOUT_FACTOR = 512, 128
_SEARCH_WORK, _MOST_NUMBERS = 5e8, 2**25
"""Limits in operations, within a search, and in numbers held. Beyond either, the pair term is summed over a sample."""
_OVERLAP_WORK = 1e9
"""The most operations spent on finding which neighborhoods overlap."""


class Detail(enum.IntEnum):
    """How much of the standard error to compute: none, its totals, or also the matrix ``D`` for `compare`."""

    NONE = 0
    TOTALS = 1
    PAIRS = 2


def detail_of(uncertainty: object) -> Detail:
    return uncertainty if isinstance(uncertainty, Detail) else Detail(bool(uncertainty))


class CovarianceTerms(NamedTuple):
    """Weighted sums, not yet divided by the total weight.

    Attributes
    ----------
    through, trained
        Each row's ``φ``, and the weight with which it was trained on.
    pair, pairs
        The pair term and, if asked for, a matrix whose ``Σ DᵢⱼDⱼᵢ`` it is.
    stepped
        Whether the metric has no slope, as the error rate has none, so that secants took its place.
    """

    through: Array
    trained: Array
    pair: Array
    pairs: Array | None
    stepped: Array


def pair_term(pairs: Array) -> Array:
    """``Σ DᵢⱼDⱼᵢ``, the trace of the square."""
    return xp.sum(pairs * pairs.T)


def at_full_fit(
    local: LocalModel,
    predictions: Array,
    scorer: Scorer,
    sensitivity: Sensitivity,
    detail: Detail,
    sampled: bool = False,
) -> CovarianceTerms:
    """The covariance terms from the Hessian of the fit on all rows, for leaving out one row or one group at a time.

    Then ``−Dᵢⱼ = (mᵢ′·H₋ᵢ⁻¹xᵢ)ᵀ(xⱼ·sⱼ)``, where ``H₋ᵢ`` is the Hessian without row i, ``mᵢ′`` the metric's slope, and
    ``sⱼ`` the loss's slope, both at the held-out predictions. So ``D`` is a product of two `_thin_matrices`. A search
    passes ``sampled``, which allows a sample of the rows at a lower cost.
    """
    groups = scorer.groups
    if groups is not None and local.problem.loss.kinked:
        return _by_single_rows(local, predictions, replaced(scorer, groups=None))
    through = effect_on_risk(local, sensitivity.fitted_slopes, groups)
    if local.problem.coupling is not None:
        fitted = local.problem.joined(local.z, local.d)
        model, slopes = block_model(local, groups).with_slopes(sensitivity.slopes)
        local, sensitivity = model, sensitivity._replace(slopes=slopes)
        predictions = model.z + model.problem.blocks.changes(predictions - fitted)
    problem = local.problem
    shift = on_rows(scorer.tested > 0, predictions - local.z)
    # The slopes of the loss and of the metric, at each row's held-out prediction.
    own, metric = (
        problem.by_row(scorer.fraction) * each
        for each in (local.g + problem.curvature_times(local.d, shift), sensitivity.slopes)
    )
    repeats = 1 / scorer.fraction if groups is None else xp.ones(groups.count)

    pairs = None
    if groups is not None and groups.overlap:
        pairs = _between_neighborhoods(local, groups, metric, own)
    elif detail == Detail.PAIRS or problem.outputs is not None or (groups is not None and groups.count <= PANEL):
        size = PANEL if problem.outputs is None else PANEL // 4
        index = _panel(len(repeats), size if local.factor.is_explicit else _SAMPLE_WITHOUT_FACTOR)
        pairs = _counted(_products(local, scorer, index, metric, own), repeats, index)
    if pairs is not None and (problem.outputs is not None or len(pairs) == len(repeats) or (groups and groups.overlap)):
        pair = pair_term(pairs)
    elif (
        isinstance(problem.design, DeviceDesign)
        and groups is None
        and _has_no_leverage_near_one(local, scorer.fraction)
    ):
        pair = _pair_term_by_gram(local, metric, own, scorer.fraction)
    else:
        rows, inflation = _rows_for_pair_term(
            local, xp.abs(metric * shift) * repeats**2 if groups is None else None, sampled
        )
        left, right = _thin_matrices(local, scorer, rows, metric, own)
        counts = inflation * repeats[rows]
        weighted = left * counts[:, None]
        # A row is paired with each of its own other repeats, but not with itself.
        with_itself = total(xp.vecdot(left, right) ** 2 * counts * (counts - repeats[rows] + 1))
        pair = pair_term(weighted @ right.T if len(left) < left.shape[1] else weighted.T @ right) - with_itself
    kept = pairs if detail == Detail.PAIRS else None
    return CovarianceTerms(through, scorer.weights, pair, kept, sensitivity.stepped)


def _has_no_leverage_near_one(local: LocalModel, fraction: Array) -> bool:
    """Whether each row's `_directions` is simply ``wᵢ / (1 − hᵢ)``, for its whitened row wᵢ and leverage hᵢ."""
    if not local.factor.is_explicit:
        return False
    return bool(np.all(1 - fraction * local.d * local.row_variances() >= eps() ** (1 / 3)))


def _pair_term_by_gram(local: LocalModel, metric: Array, own: Array, fraction: Array) -> Array:
    """The pair term from one Gram matrix on the device: ``tr (WᵀCW)² − Σ (cᵢqᵢ)²``.

    W is the whitened design, and C is diagonal, with ``cᵢ = mᵢ′·sᵢ / (1 − hᵢ)``.
    """
    q = local.row_variances()
    c = metric * own / (1 - fraction * local.d * q)
    gram = local.problem.design.in_basis(local.factor.basis()).gram(c / fraction)
    return pair_term(gram) - total((c * q) ** 2 / fraction)


def _by_single_rows(local: LocalModel, predictions: Array, scorer: Scorer) -> CovarianceTerms:
    """The terms of single rows, used for sets under a kinked loss, where a set may hold most rows at a kink."""
    by_rows = leave_out(local, scorer.fraction).predictions
    by_rows = xp.where(xp.isnan(by_rows), predictions, by_rows)
    return at_full_fit(local, by_rows, scorer, scorer.sensitivity(local.z, by_rows), Detail.TOTALS)


def effect_on_risk(local: LocalModel, slopes: Array, groups: Sets | None = None) -> Array:
    """Each row's ``φᵢ = −gᵢ·xᵢᵀH⁻¹Xᵀm′``, where ``m′`` holds the weighted ``slopes`` of the metric."""
    if local.problem.coupling is not None:
        local, slopes = block_model(local, groups).with_slopes(slopes)
    return -row_sums(local.g * local.move(local.step_for(slopes)))


def _rows_for_pair_term(local: LocalModel, sizes: Array | None, sampled: bool) -> tuple[Index, Numeric]:
    """The rows or groups to sum over: all, or a sample in proportion to ``sizes``. Also how many each stands for."""
    rows, size, factored = local.problem.design.rows, local.problem.design.size, local.factor.is_explicit
    count = _SAMPLE if factored else _SAMPLE_WITHOUT_FACTOR
    costly = not factored or rows * size > _MOST_NUMBERS or (sampled and rows * size**2 > _SEARCH_WORK)
    if sizes is None or not (on_host() and costly and rows > count):
        return slice(None), 1.0
    drawn, weights = sample(sizes, count)
    index, first, counts = np.unique(drawn, return_index=True, return_counts=True)
    return index, counts * weights[first]


def _products(local: LocalModel, scorer: Scorer, index: np.ndarray, metric: Array, own: Array) -> Array:
    """``−D`` among some rows or groups."""
    if local.problem.shares_factor and scorer.groups is None:
        ones = xp.ones(len(own))
        left, right = _thin_matrices(local.by_target(), scorer, index, ones, ones)
        return (left @ right.T) * (metric[index] @ own[index].T)
    left, right = _thin_matrices(local, scorer, index, metric, own)
    return left @ right.T


def _thin_matrices(local: LocalModel, scorer: Scorer, index: Index, metric: Array, own: Array) -> tuple[Array, Array]:
    """The two factors of ``−D``, with a whitened row for each of ``index``: ``mᵢ′·H₋ᵢ⁻¹xᵢ``, and ``xⱼ·sⱼ``."""
    problem, groups = local.problem, scorer.groups
    if groups is not None:
        return _metric_steps(local, groups, metric)[index], set_gradients(local, groups, own)[index]
    white = local.whiten(index)
    if problem.couples_outputs:
        return row_steps(local, xp.arange(len(own))[index], metric, scorer.fraction), xp.sum(
            white * own[index][..., None], axis=1
        )
    directions = _directions(local, white[:, 0], local.d[index], scorer.fraction[index])
    return directions * metric[index][:, None], white[:, 0] * own[index][:, None]


def _metric_steps(local: LocalModel, groups: Sets, metric: Array) -> Array:
    """Each group's step for the metric's slopes. It is 0 for a group that alone determines a direction."""
    steps, amplification = set_steps(local, groups, metric, of_metric=True)
    return xp.where(amplification[:, None] < eps() ** (-2 / 3 if groups.count <= PANEL else -1 / 3), steps, 0)


def _between_neighborhoods(local: LocalModel, sets: Sets, metric: Array, own: Array) -> Array:
    """``D`` on a panel of neighborhoods, with the rows of each summed.

    The variance of the summed metrics already has the covariance of neighborhoods that share a row, so such pairs get
    0.
    """
    index = _panel(sets.count, int(np.clip((_OVERLAP_WORK / sets.count) ** 0.5, _SAMPLE_WITHOUT_FACTOR // 2, _SAMPLE)))
    members = sets.absent(index) * sets.shares()
    left = members @ sets.to_rows(_metric_steps(local, sets, metric))
    right = local.factor.whiten(local.problem.transposed_times(local.problem.by_row(members) * own))
    return xp.where(members @ members.T > 0, 0, -sets.count / len(index) * (left @ right.T))


def _directions(local: LocalModel, white: Array, d: Array, fraction: Array) -> Array:
    """``H₋ᵢ⁻¹xᵢ`` in whitened coordinates, where ``H₋ᵢ`` is the Hessian without row i."""
    solved = local.solve(white)
    slack = 1 - fraction * d * xp.vecdot(white, solved)
    alone = slack < eps() ** (1 / 3)
    directions = solved * xp.where(alone, 0, 1 / xp.where(alone, 1, slack))[:, None]

    def near_interpolation() -> Array:
        # The other rows' moves and 1 − leverage both tend to 0 here. Their ratio depends only on the penalty.
        at = local.theta.reshape(-1, local.theta.shape[-1])[0]
        curved = local.factor.whiten(local.problem.form.hessian_times(at, local.factor.unwhiten(solved)))
        curvature = d * xp.vecdot(curved, solved)
        usable = alone & (curvature > 0)
        return xp.where(usable[:, None], -curved / xp.where(usable, curvature, 1)[:, None], directions)

    return if_needed(alone, near_interpolation, lambda: directions) if local.problem.interpolates else directions


def _panel(count: int, size: int) -> np.ndarray:
    """A fixed random sample of ``size`` of the numbers below ``count``, in order."""
    return np.sort(np.random.default_rng(0).permutation(count)[:size])


def _counted(products: Array, repeats: Array, index: np.ndarray) -> Array:
    """``D`` from its ``products`` on a panel, each times √(the number of pairs of rows that it represents)."""
    inflation, repeats = len(repeats) / len(index), repeats[index]
    counts = inflation * repeats[:, None] * xp.where(xp.eye(len(index), dtype=bool), repeats - 1, inflation * repeats)
    return -xp.sqrt(counts) * products


def panel_of(sets: Sets) -> Array:
    """(folds, size). The rows of each fold for which ``D`` is written out."""
    return sets.leading(min(max(bucket.shape[1] for bucket in sets.members), PANEL // sets.count))


def within_fold(local: LocalModel, panel: Array, fold: Array, fraction: Array) -> Array:
    """How the fit without a fold moves that fold's panel rows, if each row of the whole panel is dropped too."""
    rows = xp.minimum(panel.ravel(), len(local.z) - 1)
    white = local.whiten(rows)[:, 0]
    solved = local.solve(white)
    slack = 1 - (fraction * local.d)[rows] * xp.sum(white * solved, axis=1)
    # A row that the fit interpolates has no usable residual, and is left out.
    usable = slack > eps() ** (2 / 3)
    slopes = xp.where(usable, (fraction * local.g)[rows] / xp.where(usable, slack, 1), 0)
    return solved.reshape(*panel.shape, white.shape[1])[fold] @ (white.T * slopes)


def across_folds(moves: Array, sets: Sets, scorer: Scorer, slopes: Array) -> Array:
    """``D`` from every fold's `within_fold`, scaled so that the panel stands for all rows."""
    panel = panel_of(sets)
    present, rows = panel < len(slopes), xp.minimum(panel, len(slopes) - 1)
    inflation = sets.sum(xp.ones_like(slopes)) / present.sum(axis=1)
    root = xp.sqrt(stop_gradient(inflation)[:, None] / scorer.fraction[rows]) * present
    left = root * (scorer.fraction * slopes)[rows]
    return -(left[:, :, None] * moves).reshape(panel.size, panel.size) * root.ravel()
