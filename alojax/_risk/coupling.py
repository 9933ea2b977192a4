"""How each row, as a training row, affects the metric of the others. Standard errors need both of these terms.

``φᵢ`` is row i's effect on the risk (Austern and Zhou 2020). ``Dᵢⱼ`` is the change in row i's held-out metric when
row j is dropped as well, and the *pair term* ``Σ DᵢⱼDⱼᵢ`` estimates the covariance between held-out metrics.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import eps
from .._sets import Sets
from .blocks import steps_without
from .check import sample
from .leave_out import Rows
from .local import Local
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
    shift = xp.where(scorer.tested > 0, rows.predictions - rows.fitted, 0)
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
        # A group that alone determines a direction has no step. Short of that, its own term may swamp the others'.
        left, amplification = steps_without(local, groups, sensitivity.slopes)
        left = jnp.where(amplification[:, None] < eps() ** (-2 / 3 if groups.count <= PANEL else -1 / 3), left, 0)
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


def effect_on_risk(local: Local, slopes: Any) -> Any:
    """Each row's ``φ``, given the weighted slopes of the metric."""
    return -local.g * local.move(local.push(slopes))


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
    index = np.sort(np.random.default_rng(0).permutation(len(left))[:PANEL])
    inflation, repeats = len(left) / len(index), repeats[index]
    counts = inflation * repeats[:, None] * jnp.where(jnp.eye(len(index), dtype=bool), repeats - 1, inflation * repeats)
    return -jnp.sqrt(counts) * (left[index] @ right[index].T)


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
    root = jnp.sqrt(jax.lax.stop_gradient(inflation)[:, None] / scorer.fraction.at[panel].get(mode="clip")) * present
    left = root * (scorer.fraction * slopes).at[panel].get(mode="clip")
    return -(left[:, :, None] * moves).reshape(panel.size, panel.size) * root.ravel()
