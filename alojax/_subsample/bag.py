"""The held-out risk of a bag, whose prediction is the mean or the majority vote of its members'."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .._backend.arrays import Array, xp
from .._backend.choice import is_traced
from .._backend.compilation import compiled
from .._backend.control import map_in_turn, map_together
from .._backend.memory import padded
from .._backend.progress import progress
from .._backend.random import fold_in
from .._data.rows import by_row
from .._inputs.sets import Sets, from_labels
from .._inputs.splits import shuffled
from .._model.metric import BoundMetric, is_pooled, score_each
from .._risk.results.variance import centred_terms
from .base import Base, ballots, elected
from .sizes import group_orders

_Totals = tuple[Array, Array]
"""Sums over members: of their `ballots`, and of their risks on each block."""


class Scores(NamedTuple):
    """For each candidate size: the risk of the bag, the mean risk of its members, and the bag's standard error."""

    bagged: Array
    single: Array
    se: Array | None


def orders(base: Base, pool: Array, bags: int, key: Array, classes: bool) -> Array:
    """(bags, rows): a permutation of the rows ``pool`` for each member. It depends only on the key and the member."""
    if base.groups is not None:
        return group_orders(base.groups, np.asarray(pool), base.data.y, bags, key, classes)
    return _orders(key, pool, base.data.y, base.data.weights, bags, classes)


def score_bag(
    base: Base,
    predict: Callable[[Array], Array],
    orders: Array,
    rows: Array,
    candidates: int,
    blocks: int = 1,
    uncertainty: bool = True,
) -> Scores:
    """Score a bag on the test ``rows``. With several ``blocks``, a risk is the median of the risks on so many blocks.

    ``predict`` takes some of the ``orders``, and returns their (members, candidates, rows) predictions.
    """
    y, weights = base.data.y[rows], base.data.weights[rows]
    groups = base.groups and from_labels(np.unique(np.asarray(base.groups.labels)[rows], return_inverse=True)[1])[0]
    dealt = _dealt(weights, blocks, groups)

    def add(totals: _Totals, orders: Array, counted: Array) -> _Totals:
        predictions = predict(orders)
        risks = _block_risks(base.metric, y, predictions.reshape(-1, *predictions.shape[2:]), dealt)
        return _added(totals, predictions, risks, counted, base.classes)

    totals: _Totals = (np.zeros((), y.dtype),) * 2
    if is_traced(orders):
        add_one = jax.checkpoint(lambda totals, order: (add(totals, order[None], np.ones(1, bool)), None))
        zeros = jax.tree.map(xp.zeros_like, jax.eval_shape(add_one, totals, orders[0])[0])
        totals, _ = lax.scan(add_one, zeros, orders)
    else:
        size, orders = base.members_at_once(len(orders), candidates), np.asarray(orders)
        with progress("subsample", len(orders), "members") as bar:
            for chunk in np.split(orders, range(size, len(orders), size)):
                totals = jax.block_until_ready(add(totals, padded(chunk, size), np.arange(size) < len(chunk)))
                bar.update(len(chunk))
    predictions, single = _pooled(totals, np.array(len(orders)), base.classes)
    bagged = _block_risks(base.metric, y, predictions, dealt)
    has_se = uncertainty and blocks == 1 and not is_pooled(base.metric)
    se = _standard_errors(base.metric, y, predictions, weights, groups) if has_se else None
    return Scores(_over_blocks(bagged), _over_blocks(single), se)


def extrapolated(bagged: Array, single: Array, members: int, bags: float) -> Array:
    """The mean squared error R of a bag of ``bags`` members, from that of ``members`` and that of one.

    It is linear in the reciprocal of the count M: ``R(M) = R(∞) + (R(1) − R(∞)) / M`` (Du et al. 2024).
    """
    limit = (members * bagged - single) / (members - 1)
    return limit + (single - limit) / bags


@compiled
def _orders(key: Array, pool: Array, y: Array, weights: Array, bags: int, classes: bool) -> Array:
    def order_of(member: Array) -> Array:
        return pool[shuffled(fold_in(key, member), y[pool], weights[pool], classes)]

    return map_in_turn(order_of, 1 + xp.arange(bags))


def _block_risks(metric: BoundMetric, y: Array, predictions: Array, dealt: list[Array]) -> Array:
    """(candidates, blocks): each candidate's risk under each block's weights."""
    return xp.stack([score_each(metric, y, predictions, each) for each in dealt], axis=1)


@compiled
def _dealt(weights: Array, blocks: int, groups: Sets | None) -> list[Array]:
    """Each block's weights. The rows that have weight, or their groups, are dealt to the blocks in turn."""
    turns = xp.cumsum(weights > 0) if groups is None else groups.to_rows(xp.cumsum(groups.sum(weights) > 0))
    return [weights * (turns % blocks == block) for block in range(blocks)]


@compiled
def _added(totals: _Totals, predictions: Array, risks: Array, counted: Array, classes: Array | None) -> _Totals:
    """The totals with a batch of members added. Those that are not ``counted`` are padding."""
    terms = (ballots(predictions, classes), risks.reshape(*predictions.shape[:2], -1))
    votes, sums = (xp.where(counted, term.T, 0).sum(axis=-1).T for term in terms)
    return totals[0] + votes, totals[1] + sums


@compiled
def _pooled(totals: _Totals, members: Array, classes: Array | None) -> tuple[Array, Array]:
    """The bag's predictions, and its members' mean risks."""
    return elected(totals[0] / members, classes), totals[1] / members


@compiled
def _over_blocks(risks: Array) -> Array:
    """The median over the blocks."""
    return risks[:, 0] if risks.shape[1] == 1 else xp.median(risks, axis=1)


@compiled
def _standard_errors(metric: BoundMetric, y: Array, predictions: Array, weights: Array, groups: Sets | None) -> Array:
    """The standard error of each candidate's risk, over the test rows or their groups."""
    counted, vector = weights > 0, predictions.ndim == 3
    # A row of weight 0 may overflow, which would make the sum or its derivative NaN.
    values, _ = metric.terms(y, xp.where(by_row(counted, predictions[0]), predictions, 0), vector, slopes=False)

    def standard_error(weighted: Array) -> Array:
        return xp.linalg.norm(centred_terms(weighted, weights, xp.ones(()), groups)[0]) / weights.sum()

    return map_together(standard_error, xp.where(counted, weights * values, 0))
