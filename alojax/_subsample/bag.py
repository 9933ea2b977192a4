"""The risks of a bag: members trained on random orders of the rows, whose predictions are pooled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._batch import is_traced, progress
from .._metric import BoundMetric, is_pooled, score_each
from .._precision import compiled
from .._risk.scoring import Scorer
from .._risk.spread import centred_terms
from .._splits import shuffled
from .base import Base, ballots, elected


class Scores(NamedTuple):
    """For each candidate: the bag's risk, the mean risk of its members, and the first one's standard error."""

    bagged: Array
    single: Array
    se: Array | None


def orders(base: Base, pool: Array, bags: int, key: Array, classes: bool) -> Array:
    """(bags, pool). A member's order depends on the key and its number alone."""
    return _orders(key, pool, base.data.y, base.data.weights, bags, classes)


def score_bag(base: Base, predict: Callable[[Array], Array], orders: Array, rows: Array, blocks: int = 1) -> Scores:
    """Score ``predict(order)``, which is (candidates, rows), by the median of its risks on blocks of those rows."""
    y, weights = base.data.y[rows], base.data.weights[rows]

    def one(order: Array) -> tuple[Array, Array]:
        predictions = predict(order)
        return ballots(predictions, base.classes), _block_risks(base.metric, y, predictions, weights, blocks)

    def add(totals: Any, order: Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, one(order)), None

    if is_traced(orders) and len(orders) > 1:
        totals, _ = lax.scan(jax.checkpoint(add), jax.tree.map(jnp.zeros_like, jax.eval_shape(one, orders[0])), orders)
    else:
        totals = (0, 0)
        with progress("subsample", len(orders), "members") as bar:
            for order in orders:
                totals, _ = jax.block_until_ready(add(totals, order))
                bar.update()
    predictions, single = _pooled(totals, np.array(len(orders)), base.classes)
    bagged = _block_risks(base.metric, y, predictions, weights, blocks)
    se = None if is_pooled(base.metric) or blocks > 1 else _standard_errors(base.metric, y, predictions, weights)
    return Scores(_over_blocks(bagged), _over_blocks(single), se)


def extrapolated(bagged: Array, single: Array, members: int, bags: Any) -> Array:
    """The squared error of another number of members, in which it is linear in the reciprocal (Du et al. 2024)."""
    limit = (members * bagged - single) / (members - 1)
    return limit + (single - limit) / bags


@compiled
def _orders(key: Array, pool: Array, y: Array, weights: Array, bags: int, classes: bool) -> Array:
    return lax.map(
        lambda member: pool[shuffled(jax.random.fold_in(key, member), y[pool], weights[pool], classes)],
        1 + jnp.arange(bags),
    )


def _block_risks(metric: BoundMetric, y: Array, predictions: Array, weights: Array, blocks: int) -> Array:
    """(candidates, blocks)."""
    return jnp.stack([score_each(metric, y, predictions, each) for each in _dealt(weights, blocks)], axis=1)


@compiled
def _dealt(weights: Array, blocks: int) -> list[Array]:
    """Each block's weights. The rows that have weight are dealt to the blocks in turn."""
    return [weights * (jnp.cumsum(weights > 0) % blocks == block) for block in range(blocks)]


@compiled
def _pooled(totals: tuple[Array, Array], members: Array, classes: Any) -> tuple[Array, Array]:
    """The bag's predictions, and its members' mean risks."""
    return elected(totals[0] / members, classes), totals[1] / members


@compiled
def _over_blocks(risks: Array) -> Array:
    return risks[:, 0] if risks.shape[1] == 1 else jnp.median(risks, axis=1)


@compiled
def _standard_errors(metric: BoundMetric, y: Array, predictions: Array, weights: Array) -> Array:
    def standard_error(z: Array) -> Array:
        values = Scorer(metric, None, y, weights, False, None).values(z)
        return jnp.linalg.norm(centred_terms(values, weights, jnp.ones(()), None)[0]) / weights.sum()

    return jax.vmap(standard_error)(predictions)
