"""The identity of a risk's metric: its name, for printing, and a hash of a user's function, for `compare`."""

import functools
import hashlib
import inspect
import sys
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

from ... import losses, metrics
from ..._backend.choice import is_traced
from ..._backend.precision import working_dtype
from ..._backend.snapshot import digest_of
from ..._model.builtin_metric import Metric
from ..._model.function import Function, name_of
from ..._model.links import Identity
from ..._model.loss import Loss
from ..._model.metric import BoundMetric, HeldMetric, OwnMetric, as_metric, unbound
from ..._model.pooled import Pooled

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
