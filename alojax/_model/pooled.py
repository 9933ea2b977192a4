"""Users' metrics of whole vectors, and the check that a metric passed as one of a single row is not such a one."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from .._backend.arrays import Array, Boolean, Numeric, xp
from .._backend.choice import in_jax, is_traced
from .._backend.compilation import compiled
from .._backend.precision import working_dtype
from .._backend.sharding import whole as gathered
from .._data.frames import require_same_order
from .._data.types import ArrayLike, JaxFunction
from .function import Function, as_pytree, call_for_scalar, call_on_row, name_of

_WEIGHTS = ("sample_weight", "weights")
_PROBE_ROWS = 11
_TOLERANCE = 1e-4


class Pooled(eqx.Module):
    """A metric of all held-out rows together, such as a root mean squared error or a correlation.

    Like any metric of your own, it sees a `Model`'s linear predictions and a black box's ``predict``. It has no value
    per row, and so no standard error.

    Parameters
    ----------
    fn
        ``fn(y, z)`` or ``fn(y, z, weights)``, which returns one number. Weights also go to a parameter named
        ``sample_weight``, and a function that takes none needs them to be equal. A NumPy function, such as
        scikit-learn's, works outside ``jit``, ``vmap`` and ``grad``.
    greater_is_better
        Whether searches maximize it.
    """

    fn: Callable[..., Numeric] = eqx.field(converter=as_pytree)
    greater_is_better: bool = eqx.field(static=True, default=False, converter=bool)

    def __call__(self, y: ArrayLike, z: ArrayLike, weights: ArrayLike | None = None) -> Array:
        require_same_order(y=y, z=z, weights=weights)
        weights = np.ones(len(y)) if weights is None else weights
        return pooled_value(self, *(jnp.asarray(array, float) for array in (y, z, weights)))

    def __repr__(self) -> str:
        return f"Pooled({name_of(self.fn)})"


def pooled_value(metric: Pooled, y: Array, z: Array, weights: Array) -> Array:
    """The metric on the rows of positive weight. The three arrays may have leading axes."""
    if is_traced((y, z, weights)):
        of_one = jax.vmap(pooled_value, (None, 0, 0, 0)) if weights.ndim > 1 else _traced_value
        return of_one(metric, y, z, weights)
    arrays = [np.asarray(array) for array in (y, z, weights)]
    if weights.ndim > 1:
        return xp.stack([pooled_value(metric, *one) for one in zip(*arrays, strict=True)])
    labels, predictions, counts = (array[arrays[2] > 0] for array in arrays)
    if np.isnan(predictions).any():
        return xp.asarray(np.nan, float)
    if not takes_weights(metric) and np.ptp(counts):
        raise ValueError(f"The rows have unequal weights, which {metric} would ignore. Write it as fn(y, z, weights).")
    value = _with_weights(metric)(labels, predictions, counts)
    if value is None or np.shape(value) != ():
        raise ValueError(f"{metric} returned {value!r}, and must return one number for all rows.")
    return xp.asarray(value, float)


def takes_weights(metric: Pooled) -> bool:
    return _weights_parameter(metric) is not None


def is_traceable(metric: Pooled, y: Array, z: Array) -> bool:
    """Whether JAX can compute it for arrays of these shapes."""
    try:
        with in_jax():
            jax.eval_shape(lambda *arrays: _traced_value(metric, *arrays), y, z, np.ones(len(y), y.dtype))
    except ValueError:
        return False
    return True


def _traced_value(metric: Pooled, y: Array, z: Array, weights: Array) -> Array:
    """`pooled_value` for tracers. Rows cannot be dropped, so a function without weights gives NaN if they differ."""
    remedy = "Or use it outside jit, vmap and grad, where any function of y and z will do."
    counted = jnp.where(weights > 0, z.T, 0).T
    value = call_for_scalar(_with_weights(metric), "pooled metric", remedy, y, counted, weights)
    return value if takes_weights(metric) else jnp.where(jnp.ptp(weights) > 0, jnp.nan, 1) * value


def _with_weights(metric: Pooled) -> Callable[[Array, Array, Array], Numeric]:
    parameter = _weights_parameter(metric)
    if parameter is None:
        return lambda y, z, weights: metric.fn(y, z)
    fn = _unwrapped(metric)
    return fn if parameter.kind is parameter.POSITIONAL_ONLY else lambda y, z, w: fn(y, z, **{parameter.name: w})


def _weights_parameter(metric: Pooled) -> inspect.Parameter | None:
    """The function's parameter for weights: one with a name in `_WEIGHTS`, or else a required third one."""
    parameters = inspect.signature(_unwrapped(metric)).parameters
    named = [parameters[name] for name in _WEIGHTS if name in parameters]
    third = [
        each
        for each in list(parameters.values())[2:3]
        if each.default is each.empty and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return next(iter(named + third), None)


def _unwrapped(metric: Pooled) -> Callable[..., Numeric]:
    return metric.fn.fn if isinstance(metric.fn, Function) else metric.fn


def require_of_one_row(fn: JaxFunction, labels: Array, outputs: int | None) -> None:
    """Raise if a user's metric was written for whole vectors, and would mean something else row by row."""
    with jax.core.eval_context(), in_jax():
        y, z = _probes(labels, outputs)
        try:
            differs = not _is_elementwise(fn, y[0], z[0]) and _differs_on_vectors(fn, y, z)
        except jax.errors.UnexpectedTracerError:
            return  # The function closes over tracers, so it has no concrete value to compare.
    if not is_traced(differs) and differs:
        raise ValueError(
            f"The metric {name_of(fn)} gives one answer for whole vectors, and another when it is averaged over single "
            "rows. For the first, wrap it in metrics.Pooled. For the second, write it for one row, and reduce over a "
            "row's outputs with axis=-1."
        )


def _probes(given: Array, outputs: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Test values of y and z, (kinds, rows, ...). The kinds are (class, score), (amount, amount) and (class, class)."""
    rng, rows = np.random.default_rng(0), _PROBE_ROWS + (outputs == _PROBE_ROWS)
    labels, predictions = (rows, *given.shape[1:]), (rows,) if outputs is None else (rows, outputs)
    y = [rng.integers(2, size=labels), rng.uniform(0.1, 3, labels), rng.integers(2, size=labels)]
    z = [rng.normal(size=predictions), rng.uniform(0.1, 3, predictions), rng.integers(2, size=predictions)]
    if not is_traced(given) and given.size:
        # A metric may clip or threshold at the scale of the user's y, and be constant on numbers near 1.
        known = np.asarray(gathered(given))
        y.append(known[rng.integers(len(known), size=rows)])
        z.append(rng.choice(known.ravel(), predictions) * rng.uniform(0.5, 1.5, predictions))
    return np.array(y, working_dtype()), np.array(z, working_dtype())


def _is_elementwise(fn: JaxFunction, y: np.ndarray, z: np.ndarray) -> bool:
    """Whether the function's trace on vectors never combines rows. That is known without compiling it."""

    def keeps_rows(jaxpr: Any) -> bool:
        for step in jaxpr.eqns:
            takes_rows = any(atom.aval.shape for atom in step.invars)
            if takes_rows and any(var.aval.shape != y.shape for var in step.outvars):
                return False
            if not all(map(keeps_rows, jaxprs_in_params(step.params))):
                return False
        return True

    try:
        return y.ndim == z.ndim == 1 and keeps_rows(jax.make_jaxpr(lambda y, z: fn(y, z))(y, z).jaxpr)
    except (TypeError, ValueError, IndexError):
        return False


@compiled
def _differs_on_vectors(fn: JaxFunction, y: Array, z: Array) -> Boolean:
    """Whether ``fn`` of whole vectors differs from its mean over single rows, for any kind of test values."""

    def of_row(y: Array, z: Array) -> Array:
        return call_on_row(fn, "metric", y, z)

    try:
        row_trace = jax.make_jaxpr(of_row)(y[0, 0], z[0, 0])
    except ValueError as error:
        raise ValueError(f"{error} Wrap a metric of whole vectors, or one in NumPy, in metrics.Pooled.") from error
    try:
        whole = jax.vmap(lambda y, z: jnp.asarray(fn(y, z), float))(y, z)
        doubled = jax.vmap(lambda y, z: jnp.asarray(fn(y, z), float))(jnp.hstack([y, y]), jnp.hstack([z, z]))
    except (TypeError, ValueError, IndexError):
        return False  # The function accepts only one row.
    rows = jax.vmap(jax.vmap(of_row))(y, z)

    # Rounding is relative to the rows' values, whose mean may cancel to nothing.
    scale = jnp.where(jnp.isfinite(rows), jnp.abs(rows), 0).mean(axis=1)

    def same(a: Array, b: Array) -> Array:
        return jnp.isclose(a, b, rtol=_TOLERANCE, atol=_TOLERANCE * (scale if a.ndim == 1 else scale[:, None]))

    has_vectors = z.ndim > 2 or any(var.aval.size > 1 for step in row_trace.eqns for var in step.outvars)
    if whole.ndim > 1:
        return whole.shape == rows.shape and not has_vectors and (jnp.isfinite(whole) & ~same(whole, rows)).any()
    differs = jnp.isfinite(whole) & ~same(whole, rows.mean(axis=1))
    if has_vectors:
        # A sum, norm or maximum over one row's vector also reduces over rows when given many. So flag only averages.
        differs &= same(whole, doubled) & ~same(whole, rows.max(axis=1)) & ~same(whole, rows.min(axis=1))
    return differs.any()
