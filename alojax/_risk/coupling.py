"""How each row, as a training row, affects the metric of the others. Standard errors need both of these terms.

``φᵢ`` is row i's effect on the risk (Austern and Zhou 2020). ``Dᵢⱼ`` is the change in row i's held-out metric when
row j is dropped as well, and the *pair term* ``Σ DᵢⱼDⱼᵢ`` estimates the covariance between held-out metrics.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import eps
from .._sets import Sets, by_row, on_rows, row_sums
from .blocks import steps_without
from .check import sample
from .leave_out import Rows
from .local import Local
from .outputs import row_steps
from .scoring import Scorer, Sensitivity

PANEL = 2048
"""Where ``D`` is written out, it is for at most this many rows, which then stand for all."""
_SEARCH_SAMPLE, _SEARCH_WORK = 512, 5e8
"""A search sums the pair term over a sample of this size, if all rows would take more than so many operations."""


class Detail(enum.IntEnum):
    """What the argument ``uncertainty`` asks for. A comparison asks for ``PAIRS``, since it must subtract ``D``."""

    NONE = 0
    TOTALS = 1
    PAIRS = 2


def detail_of(uncertainty: Any) -> Detail:
    return uncertainty if isinstance(uncertainty, Detail) else Detail(bool(uncertainty))


class Coupling(NamedTuple):
    """Weighted sums, not yet divided by the total weight.

    Attributes
    ----------
    through, trained
        Each row's ``φ``, and the weight with which it was trained on.
    pair, pairs
        The pair term and, if asked for, a matrix whose ``Σ DᵢⱼDⱼᵢ`` it is.
    stepped
        As in `Sensitivity`.
    """

    through: Any
    trained: Any
    pair: Any
    pairs: Any
    stepped: Any


def at_full_fit(local: Local, rows: Rows, scorer: Scorer, sensitivity: Sensitivity, detail: Detail) -> Coupling:
    """For leaving out one row or one group at a time. ``D`` is then minus a product of two thin matrices."""
    xp, fraction, groups = local.xp, scorer.fraction, scorer.groups
    shift = xp.where(by_row(scorer.tested > 0, local.z), rows.predictions - rows.fitted, 0)
    if local.problem.outputs is not None:
        return _for_outputs(local, shift, scorer, sensitivity, detail)
    forces = fraction * (local.g + local.d * shift)
    if groups is None:
        gains = 1 - fraction * rows.leverage
        index: Any = slice(None)
        inflation: Any = 1.0
        if xp is np and len(forces) > _SEARCH_SAMPLE and len(forces) * len(local.root) ** 2 > _SEARCH_WORK:
            drawn, weights = sample(abs(sensitivity.slopes * shift) / fraction, _SEARCH_SAMPLE, np)
            index, counts = np.unique(drawn, return_counts=True)
            inflation = counts * weights[np.searchsorted(drawn, index)]
        white = local.whiten(index)
        left = _headings(local, white, gains[index], local.d[index]) * (fraction * sensitivity.slopes)[index, None]
        right, repeats = white * forces[index, None], 1 / fraction[index]
    else:
        left = _group_steps(local, groups, sensitivity.slopes)
        right, repeats, inflation = groups.sum(local.whiten(slice(None)) * forces[:, None]), xp.ones(groups.count), 1.0

    if groups is not None and groups.count <= PANEL:
        products, own = _written_out(left, right, repeats), 0
    else:
        # A row is paired with each of its own other repeats, but not with itself.
        products = (left.T * (inflation * repeats)) @ right
        own = xp.sum(xp.sum(left * right, axis=1) ** 2 * inflation * repeats * (inflation * repeats - repeats + 1))
    pairs = _written_out(left, right, repeats) if detail == Detail.PAIRS else None
    through = effect_on_risk(local, sensitivity.fitted_slopes)
    return Coupling(through, scorer.weights, xp.sum(products * products.T) - own, pairs, sensitivity.stepped)


def _for_outputs(local: Local, shift: Array, scorer: Scorer, sensitivity: Sensitivity, detail: Detail) -> Coupling:
    """The same with several outputs. ``D`` is written out, for rows that stand for all if there are many."""
    problem, fraction, groups = local.problem, scorer.fraction, scorer.groups
    forces = fraction[:, None] * (local.g + problem.bend(local.d, shift))
    index = _panel(len(forces) if groups is None else groups.count, PANEL // 4)
    if groups is not None:
        left = _group_steps(local, groups, sensitivity.slopes)[index]
        products = left @ lax.map(lambda group: local.push(on_rows(groups.labels == group, forces)), index).T
    elif problem.shares_factor:
        first = local._replace(problem=problem.first_output(), theta=local.theta[: len(local.root)])
        white, d = first.whiten(index), local.d[index]
        headings = _headings(first, white, 1 - fraction[index] * d * jnp.sum(white * local.solve(white.T).T, axis=1), d)
        products = (headings @ white.T) * ((fraction[:, None] * sensitivity.slopes)[index] @ forces[index].T)
    else:
        (left,) = row_steps(local, index, fraction, fraction[:, None] * sensitivity.slopes)
        products = left @ jnp.sum(local.whiten(index) * forces[index, :, None], axis=1).T
    pairs = _counted(products, 1 / fraction if groups is None else jnp.ones(groups.count), index)
    through, kept = effect_on_risk(local, sensitivity.fitted_slopes), pairs if detail == Detail.PAIRS else None
    return Coupling(through, scorer.weights, jnp.sum(pairs * pairs.T), kept, sensitivity.stepped)


def _group_steps(local: Local, groups: Sets, forces: Array) -> Array:
    """A group that alone determines a direction has no step. Short of that, its own term may swamp the others'."""
    steps, amplification = steps_without(local, groups, forces)
    return jnp.where(amplification[:, None] < eps() ** (-2 / 3 if groups.count <= PANEL else -1 / 3), steps, 0)


def effect_on_risk(local: Local, slopes: Any) -> Any:
    """Each row's ``φ``, given the weighted slopes of the metric."""
    return -row_sums(local.g * local.move(local.push(slopes)))


def _headings(local: Local, white: Any, slack: Any, d: Any) -> Any:
    """The step that a unit force on a row causes once that row is gone."""
    xp, solved = local.xp, local.solve(white.T).T
    alone = slack < eps() ** (1 / 3)
    headings = xp.where(alone[:, None], 0, solved / xp.where(alone, 1, slack)[:, None])
    if not local.problem.interpolates:
        return headings
    # Near interpolation, the other rows' moves vanish with the slack. Their ratio is set by the penalty alone.
    bent = solved @ local.problem.form.pull_back(local.root, local.theta)
    curvature = d * xp.sum(bent * solved, axis=1)
    usable = alone & (curvature > 0)
    return xp.where(usable[:, None], -bent / xp.where(usable, curvature, 1)[:, None], headings)


def _written_out(left: Array, right: Array, repeats: Array) -> Array:
    index = _panel(len(left), PANEL)
    return _counted(left[index] @ right[index].T, repeats, index)


def _panel(count: int, size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:size])


def _counted(products: Array, repeats: Array, index: np.ndarray) -> Array:
    """``D`` on a panel, scaled for the pairs that each entry stands for."""
    inflation, repeats = len(repeats) / len(index), repeats[index]
    counts = inflation * repeats[:, None] * jnp.where(jnp.eye(len(index), dtype=bool), repeats - 1, inflation * repeats)
    return -jnp.sqrt(counts) * products


def panel_of(sets: Sets) -> Array:
    """(folds, size). The rows of each fold for which ``D`` is written out."""
    return sets.leading(min(max(bucket.shape[1] for bucket in sets.members), PANEL // sets.count))


def within_fold(local: Local, panel: Array, fold: Array, fraction: Array) -> Array:
    """From the fit without a fold: how the predictions of its panel rows move when each panel row is dropped too."""
    rows = jnp.minimum(panel.ravel(), len(local.z) - 1)
    white = local.whiten(rows)
    solved = local.solve(white.T).T
    slack = 1 - (fraction * local.d)[rows] * jnp.sum(white * solved, axis=1)
    # A row that the fit interpolates has no residual to go by, and is left out.
    usable = slack > eps() ** (2 / 3)
    forces = jnp.where(usable, (fraction * local.g)[rows] / jnp.where(usable, slack, 1), 0)
    return solved.reshape(*panel.shape, -1)[fold] @ (white.T * forces)


def across_folds(moves: Array, sets: Sets, scorer: Scorer, slopes: Array) -> Array:
    """``D`` from every fold's `within_fold`, scaled so that the panel stands for all rows."""
    panel = panel_of(sets)
    present = panel < len(slopes)
    inflation = sets.sum(jnp.ones_like(slopes)) / present.sum(axis=1)
    root = jnp.sqrt(lax.stop_gradient(inflation)[:, None] / scorer.fraction.at[panel].get(mode="clip")) * present
    left = root * (scorer.fraction * slopes).at[panel].get(mode="clip")
    return -(left[:, :, None] * moves).reshape(panel.size, panel.size) * root.ravel()
