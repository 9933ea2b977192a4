"""The risk of a black box that is a JAX function ``(X, y, weights) -> predict``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array
from .._backend.choice import is_traced
from .._backend.compilation import compiled
from .._backend.control import accumulate
from .._backend.memory import batch_size_for_fits
from .._backend.precision import by_precision, eps
from .._backend.progress import progress
from .._backend.snapshot import Snapshot, snapshot
from .._data.arrays import as_array, as_rows
from .._data.rows import on_rows
from .._data.types import JaxFunction, Learner
from .._inputs.checks import Data, checked_metric
from .._inputs.sets import training_weights
from .._model.function import as_pytree, name_of, traced_call
from .._model.links import Margin, Returned
from .._model.metric import BoundMetric, HeldMetric, bound, scale_read_by
from .._risk.results.risk import Risk
from .black_box import box_risk, box_scorer
from .plan import Plan

_SPAN = 10
"""The least number of refits in one compiled call."""
_PROBED_SHARE = 0.2


class Procedure(NamedTuple):
    """A checked procedure.

    Attributes
    ----------
    learn
        The `procedure_snapshot` that trains on all rows, some at weight 0, and predicts all rows.
    metric
        The metric, bound to the scale of the procedure's predictions.
    blank
        Zeros in the shape of one row's prediction, which are added to the results. They are NaN if the procedure reads
        the rows of weight 0 and the call is traced, so that no error can be raised.
    """

    learn: Snapshot
    metric: BoundMetric
    blank: Array


def checked_procedure(learn: Learner, data: Data, metric: HeldMetric) -> Procedure:
    """Train a procedure twice, to check that it ignores rows of weight 0 and that the metric can score it."""
    rows, columns = data.X.shape
    taken = procedure_snapshot(as_pytree(learn), rows, columns, rows)
    predictions, leaks = _probe(taken, data)
    if not is_traced(leaks) and leaks:
        raise ValueError(
            f"The predictions of the black box {name_of(learn)} change with the rows of weight 0, which are those held "
            "out, so its risk would be too low. Weigh every sum over rows by weights, in any scaling of X too."
        )
    # A hinge has no mean to convert from, so a learner that is scored by one returns margins.
    metric = bound(metric, Margin() if isinstance(scale_read_by(metric), Margin) else Returned())
    metric = checked_metric(metric, data.y, predictions.shape[1] if predictions.ndim == 2 else None)
    metric.check_predictions(predictions)
    return Procedure(taken, metric, jnp.full(predictions.shape[1:], jnp.where(leaks, jnp.nan, 0), predictions.dtype))


def procedure_snapshot(learn: Learner, rows: int, columns: int, new_rows: int) -> Snapshot:
    """The function ``(X, y, weights, X_new) -> predictions`` for these shapes, traced with its current globals."""
    return snapshot(learn, _train_and_predict, (rows, columns), (rows,), (rows,), (new_rows, columns), order=0)


def _train_and_predict(learn: Learner, X: Array, y: Array, weights: Array, X_new: Array) -> Array:
    return procedure_predictions(train(learn, X, y, weights), X_new)


def procedure_risk(procedure: Procedure, data: Data, plan: Plan) -> Risk:
    """The risk of a procedure, by calling ``learn(X, y, weights)(X)`` with each set's weights at 0."""
    plan, count = plan._replace(metric=procedure.metric), plan.sets.count
    # A compiled program cannot be interrupted, so outside a transformation each call takes a span of sets.
    span = min(count, max(_SPAN, batch_size_for_fits(count, *data.X.shape)))
    predictions = _held_out(procedure, data, plan, np.array(0, np.int32), span)
    if is_traced(predictions):
        predictions = _held_out(procedure, data, plan, np.array(0, np.int32), count)
    else:
        data = jax.device_put(data)
        with progress("refit", count, "fits") as bar:
            for start in np.arange(span, count, span, dtype=np.int32):
                found = _held_out(procedure, data, plan, np.array(start), span)
                predictions = np.asarray(predictions) + np.asarray(found)
                bar.update(span)
    procedure.metric.check_predictions(predictions)
    return box_risk(data, predictions, plan)


def train(learn: Learner, X: Array, y: Array, weights: Array) -> JaxFunction:
    """Call a JAX procedure."""
    remedy = "It takes (X, y, weights), and returns a function. Wrap a learner in NumPy as a scikit-learn estimator."
    return traced_call(learn, "black box", remedy, X, y, weights)


def procedure_predictions(predict: JaxFunction, X: Array) -> Array:
    """Call what a procedure returned, and check that it gives one number or one row of probabilities per row."""
    if not callable(predict):
        raise ValueError(
            f"The black box returned {type(predict).__name__}, and must return a function from X to predictions."
        )
    name = "The black box's prediction"
    found = as_array(name, traced_call(predict, "black box's result", "It takes X.", X))
    by_class = found.ndim == 2 and len(found) == len(X) and found.shape[1] > 1
    return (found if by_class else as_rows(name, found, len(X))).astype(X.dtype)


@compiled
def _probe(learn: Snapshot, data: Data) -> tuple[Array, Array]:
    """The predictions with a fifth of the rows at weight 0, and whether they change when those rows become outliers."""
    X, y, weights, _ = jax.lax.stop_gradient(data)
    dropped = np.random.default_rng(0).permutation(len(y)) < _PROBED_SHARE * len(y)
    squares = jnp.where(weights > 0, (y - jnp.average(y, weights=weights)) ** 2, 0)
    lengths = jnp.where(weights > 0, jnp.sum((X - X.mean(axis=0)) ** 2, axis=1), 0)

    def predictions(altered: Array) -> Array:
        # Copies of real values are valid for any learner, where made-up ones might not be.
        rows = altered & dropped
        other_X, other_y = on_rows(~rows, X, X[lengths.argmax()]), jnp.where(rows, y[squares.argmax()], y)
        return learn(other_X, other_y, weights * ~dropped, X)

    before, after = jax.lax.stop_gradient(jax.lax.map(predictions, jnp.array([False, True])))
    allowed = by_precision(1e-4, 1e-2) * jnp.average(squares, weights=weights) ** 0.5
    allowed += 100 * eps() * jnp.nanmean(abs(before))
    return before, jnp.nanmean(abs(after - before)) > allowed


@compiled
def _held_out(procedure: Procedure, data: Data, plan: Plan, start: Array, span: int) -> Array:
    """The predictions of the rows in ``span`` sets from ``start`` on, and 0 for the other rows."""
    sets, fraction = plan.sets, box_scorer(data, plan).fraction

    @jax.checkpoint
    def one(step: Array) -> tuple[Array, None]:
        index = jnp.minimum(start + step, sets.count - 1)
        weights = training_weights(sets, data.weights, fraction, index)
        own = (sets.labels == index) & (start + step < sets.count)
        return on_rows(own, procedure.learn(data.X, data.y, weights, data.X)), None

    blank = jnp.broadcast_to(procedure.blank, (len(data.y), *procedure.blank.shape))
    return accumulate(one, blank, span, batch_size_for_fits(span, *data.X.shape))[0]
