"""Snapshots: a user's JAX function, traced at the start of a call.

Compiled code is cached by the text of the trace, not by the function's identity. So a new lambda with the same code
compiles nothing, and a function that reads a changed global sees the new value.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from .arrays import Array, Numeric, to_backend
from .choice import in_jax, is_traced, is_transforming, traces_of_call
from .compilation import split_arrays
from .precision import working_dtype
from .tree import Tree, static

_TRACE_KEY = jax.make_user_context()
"""Part of the key of JAX's caches of traces. Under a new value, every function is traced again."""
_JAX_SOURCE = os.path.dirname(jax.__file__) + os.sep


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr whose constants are arguments. Two are equal if they and their derivatives compute the same.

    Attributes
    ----------
    digest, callbacks
        A hash of its text, and the Python functions that it calls at run time, which that text does not identify.
    """

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    digest: str
    callbacks: tuple[object, ...] = dataclasses.field(hash=False)


class Snapshot(Tree):
    """A traced function that returns one array. It can be called only with the shapes that it was traced for.

    Attributes
    ----------
    parameters
        The array leaves of the user's module.
    constants
        The values that the function closed over, which may be tracers, and the float literals in its code.
    """

    parameters: list[Array]
    constants: list[Array]
    program: Program = static()

    def __call__(self, *arguments: Numeric) -> jax.Array:
        inputs = (*self.constants, *self.parameters, *arguments)
        typed = [_as_input(value, _dtype(var)) for value, var in zip(inputs, self.program.jaxpr.invars, strict=True)]
        return jax.core.eval_jaxpr(self.program.jaxpr, [], *typed)[0]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of its arguments."""
        return tuple(var.aval.shape for var in self.program.jaxpr.invars[len(self.constants) + len(self.parameters) :])


def snapshot(fn: object, call: Callable[..., Array], *shapes: tuple[int, ...], order: int = 2) -> Snapshot:
    """Trace ``call(fn, *arrays)`` for float arrays of these shapes. It will be differentiated ``order`` times."""
    if isinstance(fn, Snapshot):
        return fn
    parameters, layout = split_arrays(fn)
    key = (call, layout, shapes, tuple((each.shape, each.dtype) for each in parameters), working_dtype())
    # Under a transformation the constants may be tracers, which must not outlive it.
    known = {} if is_transforming() else traces_of_call()
    if key not in known:
        arguments = [jax.ShapeDtypeStruct(shape, working_dtype()) for shape in shapes]
        for context in (contextlib.nullcontext(), _TRACE_KEY(object())):
            with context, in_jax(), jax.default_matmul_precision("highest"):
                # A new lambda bypasses JAX's cache of traces.
                traced = jax.make_jaxpr(lambda own, *xs: call(layout.filled(own), *xs))(parameters, *arguments)
                jaxpr, literals = _without_float_literals(traced.jaxpr)
                known[key] = _as_program(jaxpr, len(shapes), order), [*literals, *traced.consts]
            # A new key also retraces all of jax.numpy, so it is used only if an inner trace may be stale.
            if not any(map(_may_be_stale, _steps(jaxpr))):
                break
    program, constants = known[key]
    return Snapshot(parameters, to_backend([_as_array(each) for each in constants]), program)


def _may_be_stale(step: Any) -> bool:
    """Whether an equation may hold a cached trace of a user's function, as `lax.cond` and `jax.checkpoint` do."""
    is_call = step.primitive.name in ("jit", "custom_jvp_call")
    sources = [inner.debug_info.func_filename or "" for inner in jaxprs_in_params(step.params)]
    return not all(is_call and source.startswith(_JAX_SOURCE) for source in sources)


def _steps(jaxpr: Jaxpr) -> Iterator[Any]:
    """The equations of a jaxpr, and of all jaxprs nested in it."""
    for step in jaxpr.eqns:
        yield step
        for inner in jaxprs_in_params(step.params):
            yield from _steps(inner)


def _as_array(constant: Any) -> Array:
    """A constant as an array. A typed random key, which NumPy cannot hold, is replaced by its raw data."""
    if not isinstance(constant, jax.Array):
        return np.asarray(constant)
    if not _is_key(constant.dtype):
        return constant
    with contextlib.nullcontext() if is_traced(constant) else jax.core.eval_context():
        return jax.random.key_data(constant)


def _as_input(value: Any, dtype: Any) -> Array:
    """The inverse of `_as_array`."""
    if _is_key(dtype):
        return value if _is_key(value.dtype) else jax.random.wrap_key_data(value, dtype=dtype)
    return jnp.asarray(value, dtype)


def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _without_float_literals(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """A jaxpr whose arguments are (float literals, constants, original arguments), and the literals' values."""
    variables, values = [], []

    def hoisted(atom: Any) -> Any:
        if not isinstance(atom, Literal) or not jnp.issubdtype(_dtype(atom), jnp.floating):
            return atom
        variables.append(Var(atom.aval))
        values.append(np.asarray(atom.val, _dtype(atom)))
        return variables[-1]

    steps = [step.replace(invars=[hoisted(atom) for atom in step.invars]) for step in jaxpr.eqns]
    inputs, info = [*variables, *jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return type(jaxpr)([], inputs, jaxpr.outvars, steps, jaxpr.effects, info), values


def _dtype(atom: Any) -> Any:
    return atom.aval.dtype


def _as_program(jaxpr: Jaxpr, arguments: int, order: int) -> Program:
    """The digest covers the jaxpr's text, and what that omits: custom derivative rules and inner constants."""
    jaxprs, constants = [jaxpr], []
    if order and any(step.primitive.name.startswith(("custom_jvp", "custom_vjp")) for step in _steps(jaxpr)):
        derivative = _highest_derivative(jaxpr, arguments, order)
        jaxprs.append(derivative.jaxpr)
        constants += derivative.consts
    steps = [step for each in jaxprs for step in _steps(each)]
    constants += [each for step in steps for value in step.params.values() for each in getattr(value, "consts", ())]
    text = "".join(map(str, [*jaxprs, _contents(constants)]))
    callbacks = tuple(step.params["callback"] for step in steps if "callback" in step.params)
    return Program(jaxpr, hashlib.sha256(text.encode()).hexdigest(), callbacks)


def _highest_derivative(jaxpr: Any, arguments: int, order: int) -> Any:
    def total(own: Sequence[Array], constants: Sequence[Array]) -> Numeric:
        return jnp.sum(jax.core.eval_jaxpr(jaxpr, [], *constants, *own)[0])

    def gradient(own: Sequence[Array], constants: Sequence[Array]) -> Numeric:
        return sum(jnp.sum(part) for part in jax.grad(total)(own, constants))

    shapes = [jax.ShapeDtypeStruct(var.aval.shape, _dtype(var)) for var in jaxpr.invars]
    highest = (
        gradient if order == 1 else lambda own, constants: jax.jvp(lambda x: gradient(x, constants), (own,), (own,))
    )
    return jax.make_jaxpr(highest)(shapes[-arguments:], shapes[:-arguments])


def _contents(constants: Iterable[Array]) -> list[int | str]:
    return [id(each) if isinstance(each, jax.core.Tracer) else digest_of(each) for each in constants]


def digest_of(constant: Array) -> str:
    """A hash of an array's bytes, which is the same in every process."""
    return hashlib.sha256(np.asarray(_as_array(constant)).tobytes()).hexdigest()
