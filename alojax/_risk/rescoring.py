"""Another metric of held-out predictions, when X is gone: its identity, its variance, and its exposure to ALO's error.

A metric of one row has a term per row. The AUC and R² have influence functions, of which the first gives DeLong's
variance. Any other pooled metric is jackknifed, a tenth of the observations at a time, since leaving out one at a time
fails for a median (Shao and Wu 1989).
"""

import functools
import hashlib
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

from .. import losses, metrics
from .._backend.arrays import Array, gather, put, ratio, to_numpy, total, xp
from .._backend.choice import backend_for, is_traced, is_transforming, running_on
from .._backend.compilation import compiled
from .._backend.control import map_in_turn
from .._backend.precision import working_dtype
from .._backend.snapshot import digest_of
from .._data.rows import on_rows
from .._data.stored import replaced
from .._inputs.sets import in_time_blocks, single_rows
from .._model.builtin_metric import Metric, r2_factors
from .._model.function import Function, name_of
from .._model.links import Identity
from .._model.loss import Loss
from .._model.metric import BoundMetric, HeldMetric, OwnMetric, as_metric, runs_on_host, score, unbound
from .._model.pooled import Pooled
from .observations import Observations
from .scoring import Scorer
from .variance import VarianceComponents, variance_components

_DRAWS, _SHARE = 200, 0.1
"""The jackknife's number of draws, and the share that each leaves out. Its standard error then scatters by about 5%."""
_DEFAULTS: dict[type, Metric] = {
    losses.Squared: metrics.squared_error,
    losses.Absolute: metrics.absolute_error,
    losses.Logistic: metrics.log_loss,
    losses.Multinomial: metrics.log_loss,
}

Fingerprint: TypeAlias = tuple[str, str]
"""The software and precision under which a user's metric was read, and a hash of its code, which depends on those."""


def identity_of(metric: HeldMetric, loss: Loss | None) -> Metric | str | None:
    """What identifies a metric, in print and for `compare`: a built-in one itself, or a name with its parameters."""
    given = unbound(as_metric(metric))
    if isinstance(given, OwnMetric):
        loss, given = given.loss, None
    if given is None and loss is not None and loss.metric_scale != 1:
        return _DEFAULTS.get(type(loss)) or f"the deviance of {_with_parameters(loss)}"
    given = loss if given is None else given
    if isinstance(given, Loss) and given.metric_scale == 1:
        given = given.fn if isinstance(given, losses.Custom) else _DEFAULTS.get(type(given)) or given
    if given is None or isinstance(given, Metric):
        return given
    return repr(given) if isinstance(given, Pooled) else _with_parameters(given)


def by_metric(identity: Metric | str | None) -> str:
    """The words that name a metric in a printed result. Empty for a stored result that did not record its metric."""
    return "" if identity is None else f" by {identity}"


def are_alike(a: Metric | str | None, b: Metric | str | None) -> bool:
    """Whether two identities may be of one metric. Parameters are compared only if both names have them."""
    if isinstance(a, str) and isinstance(b, str) and ("(" in a) != ("(" in b):
        return a.partition("(")[0] == b.partition("(")[0]
    return a == b


def fingerprint_of(metric: HeldMetric, loss: Loss | None, y: tuple[int, ...], z: tuple[int, ...]) -> Fingerprint | None:
    """The fingerprint of a user's metric or loss, for a row's ``y`` and ``z`` of these shapes. None if it is traced."""
    given = unbound(as_metric(metric)) or loss
    given = given.loss if isinstance(given, OwnMetric) else given
    if given is None or (isinstance(given, Metric | Loss) and not isinstance(given, losses.Custom)):
        return None
    if isinstance(given, Pooled):
        setting, parts = f"Python {sys.version_info[:2]}", jax.tree.leaves(_code_of(given.fn))
    else:
        taken: Any = BoundMetric(given, Identity()).snapshot(y, z).metric
        taken = taken.fn if isinstance(taken, losses.Custom) else taken
        setting, parts = f"JAX {jax.__version__}, {working_dtype()}", [taken.program.digest, *jax.tree.leaves(taken)]
    if is_traced(parts):
        return None
    digest = hashlib.sha256()
    for part in parts:
        if eqx.is_inexact_array_like(part):
            digest.update(np.asarray(part, np.float32).tobytes())  # since a result may hold them rounded
        elif eqx.is_array(part):
            digest.update(digest_of(part).encode())
        else:
            digest.update((repr(part) if isinstance(part, str | bytes | int) else name_of(part)).encode())
    return setting, digest.hexdigest()


def _code_of(fn: Any, callers: tuple[Any, ...] = ()) -> object:
    """What to hash of a pooled metric, which may not be traceable: its bytecode and the values that it reads.

    That includes the functions that it calls, if they are of its own module.
    """
    fn = inspect.unwrap(fn.fn if isinstance(fn, Function) else fn) if callable(fn) else fn
    if isinstance(fn, functools.partial):
        parts: object = fn.func, fn.args, fn.keywords
    elif inspect.iscode(fn):
        parts = fn.co_code, fn.co_consts, fn.co_names
    elif inspect.isfunction(fn) and all(fn is not each and fn.__module__ == each.__module__ for each in callers):
        read, callers = inspect.getclosurevars(fn), (*callers, fn)
        parts = fn.__code__, (fn.__defaults__, fn.__kwdefaults__), (read.nonlocals, read.globals)
    else:
        return fn
    return jax.tree.map(lambda part: _code_of(part, callers), parts)


def are_distinct(a: Fingerprint | None, b: Fingerprint | None) -> bool:
    """Whether two fingerprints show that their functions differ."""
    return a is not None and b is not None and a[0] == b[0] and a[1] != b[1]


def _with_parameters(metric: object) -> str:
    """The name with any concrete scalar parameters, such as ``Pinball(0.9)`` or ``Cox(efron)``."""
    if isinstance(metric, Loss) and metric.tie_rule is not None:
        return f"{name_of(metric)}({metric.tie_rule})"
    values = [leaf for leaf in jax.tree.leaves(metric) if eqx.is_inexact_array(leaf)]
    if not values or is_traced(values) or any(value.ndim for value in values):
        return name_of(metric)
    return f"{name_of(metric)}({', '.join(f'{float(value):.6g}' for value in values)})"


def scorer_for(metric: BoundMetric, y: Array, tested: Array, observations: Observations) -> Scorer:
    scorer = Scorer(metric, None, y, tested, observations.frequency, observations.groups(len(y)))
    return replaced(scorer, blocks=observations.blocks)


@compiled
def exposures(scorer: Scorer, z: Array, moves: Array, outputs: int) -> Array:
    """Each row's relative change in the risk if its prediction moves this far: ``‖∂metric/∂z‖ · move / Σ |metric|``."""
    found = scorer.sensitivity(z, z)
    slopes = found.slopes.reshape(len(z), -1)[:, :outputs]  # leave out the slopes in shared parameters
    return ratio(xp.linalg.norm(slopes, axis=1) * moves, total(xp.abs(found.values)))


def rescored_variance(scorer: Scorer, z: Array, known: VarianceComponents | None) -> VarianceComponents:
    """The variance of the risk by the scorer's metric.

    The pair term needs X. It is given the share of the variance that it has in the ``known`` one, by another metric.
    """
    if runs_on_host(scorer.metric) and not is_transforming():
        with running_on(backend_for(needs_host=True)):
            found = _of_metric(*to_numpy((scorer, z)))
    else:
        found = compiled(_of_metric)(scorer, z)
    if known is None or known.pair is None:
        return found
    return replaced(found, pair=known.pair * ratio(total(found.own**2), total(known.own**2)))


def variance_of_values(pointwise: Array, tested: Array, observations: Observations) -> VarianceComponents:
    """The variance of the mean of the rows' metrics, with no pair term."""
    scorer = scorer_for(BoundMetric(None, Identity()), tested, tested, observations)
    return variance_components(scorer, pointwise, None, tested * on_rows(tested > 0, pointwise))


def _of_metric(scorer: Scorer, z: Array) -> VarianceComponents:
    """The variance without a pair term: from the rows' own metrics, an influence function, or a jackknife."""
    assert scorer.metric is not None
    metric, y, weights = scorer.metric.metric, scorer.y, scorer.tested
    if not scorer.pooled:
        return variance_components(scorer, z, None)
    counted = on_rows(weights > 0, z)
    if metric is metrics.auc:
        found = variance_components(scorer, z, None, weights * _auc_influence(y, scorer.metric.read(counted), weights))
        # The effective sample size is that of the rarer class.
        rarer = xp.minimum(*(total((weights * each > 0) / scorer.fraction) for each in (y, 1 - y))).round()
        limit = (scorer.blocks or np.inf) if found.clusters is None else found.clusters
        return replaced(found, clusters=xp.minimum(rarer, limit).astype(np.int32), least=0.0, greatest=1.0)
    if metric is metrics.r2:
        found = variance_components(scorer, z, None, weights * _r2_influence(y, scorer.metric.read(counted), weights))
        return replaced(found, least=-math.inf, greatest=1.0)
    bound = scorer.metric
    own, overlap = _jackknife(scorer, lambda kept: score(bound, y, z, kept)[0])
    found = variance_components(scorer, z, None, weights)
    least, greatest = (0.0, 1.0) if metric is metrics.concordance else (-math.inf, math.inf)
    least, greatest = (-1.0, 1.0) if metric is metrics.correlation else (least, greatest)
    return replaced(found, own=own, frequency=False, overlap=overlap, least=least, greatest=greatest)


def _auc_influence(y: Array, z: Array, weights: Array) -> Array:
    """``(Vᵢ − AUC) / πᵢ``: Vᵢ is the share of row i's pairs that are ranked rightly, and πᵢ its class's share."""
    order, shares = xp.argsort(z), weights / total(weights)
    sides = [xp.searchsorted(z[order], z, side=side) for side in ("left", "right")]

    def below(members: Array) -> Array:
        running = xp.concatenate([xp.zeros(1), xp.cumsum((shares * members)[order])])
        return (running[sides[0]] + running[sides[1]]) / (2 * running[-1])

    positives, ranked = shares @ y, xp.where(y == 1, below(1 - y), 1 - below(y))
    return (ranked - (shares * y) @ ranked / positives) / xp.where(y == 1, positives, 1 - positives)


def _r2_influence(y: Array, z: Array, weights: Array) -> Array:
    """The influence function of R², ``((1 − R²)·(yᵢ − ȳ)² − (yᵢ − zᵢ)²) / var(y)``, averaged over the targets."""
    y, z, shares = y.reshape(len(y), -1), z.reshape(len(y), -1), weights / total(weights)
    errors, spreads = (y - z) ** 2, (y - shares @ y) ** 2
    return (ratio(shares @ errors, shares @ spreads) * spreads - errors) @ r2_factors(y, weights)


def _jackknife(scorer: Scorer, risk_of: Callable[[Array], Array]) -> tuple[Array, float]:
    """The delete-d jackknife: a term for each draw, whose squares sum to the variance of ``risk_of(weights)``.

    Also how many draws leave out a given row. The draws are the same for every risk of these rows, so terms can be
    paired.
    """
    weights, sets = scorer.tested, scorer.groups or single_rows(len(scorer.y))
    blocks = in_time_blocks(scorer.blocks, weights, weights, scorer.groups) if scorer.blocks else None
    count, size = (scorer.blocks, 1.0) if scorer.blocks else (sets.count, sets.overlap or 1.0)
    each, rng = max(round(_SHARE * count / size), 1), np.random.default_rng(0)
    rounds = [rng.permutation(count)[: count - count % each] for _ in range(-(-_DRAWS // (count // each)))]
    draws = np.concatenate(rounds).reshape(-1, each)[: count if each == 1 and count <= _DRAWS else _DRAWS]

    def without(drawn: Array) -> tuple[Array, Array, Array]:
        chosen = put(xp.zeros(count), drawn, 1)
        gone = (sets.covering(chosen) if blocks is None else gather(chosen, blocks)) > 0
        # Leaving out a share 1/√r of a row with r repeats gives the variance of r independent rows.
        kept = weights * (1 - gone * (1 if scorer.blocks else xp.sqrt(scorer.fraction)))
        return risk_of(kept), total(kept) / total(weights), total(weights * gone) / total(weights)

    risks, remaining, reached = map_in_turn(without, draws)
    terms = remaining * (risks.mean() - risks)
    return terms / xp.sqrt(total(reached * (1 - reached))), draws.size * size / count
