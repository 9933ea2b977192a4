"""A user's JAX function as it is at the start of a call.

Compiled code is found by what a function computes, and not by its identity. So a new lambda with the same code
compiles nothing, and one that reads a changed global takes the new value.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from .arrays import Array, Numeric, to_backend
from .choice import in_jax, is_transforming, traces_of_call
from .compilation import split_arrays
from .precision import working_dtype
from .tree import Tree, static


class Program:
    """A trace whose constants are arguments. Two are equal if they and their derivatives compute the same."""

    def __init__(self, jaxpr: Any, text: str) -> None:
        self.jaxpr, self._text = jaxpr, text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._text == other._text


class Snapshot(Tree):
    """Stands for a function that returns one array, at the shapes that it was traced for.

    Attributes
    ----------
    parameters
        The arrays of the user's module, which are the very leaves that it had.
    constants
        What it closed over, traced values included, and the floats in its code.
    """

    parameters: list[Array]
    constants: list[Array]
    program: Program = static()

    def __call__(self, *arguments: Numeric) -> jax.Array:
        inputs = (*self.constants, *self.parameters, *arguments)
        typed = [
            jnp.asarray(value, var.aval.dtype) for value, var in zip(inputs, self.program.jaxpr.invars, strict=True)
        ]
        return jax.core.eval_jaxpr(self.program.jaxpr, [], *typed)[0]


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
        with in_jax(), jax.default_matmul_precision("highest"):
            # The lambda is new, since JAX remembers the trace of a function that it has seen.
            traced = jax.make_jaxpr(lambda own, *arrays: call(layout.filled(own), *arrays))(parameters, *arguments)
            jaxpr, literals = _without_float_literals(traced.jaxpr)
            known[key] = Program(jaxpr, _described(jaxpr, len(shapes), order)), [*literals, *traced.consts]
    program, constants = known[key]
    return Snapshot(parameters, to_backend([_as_array(each) for each in constants]), program)


def _as_array(constant: object) -> Array:
    return constant if isinstance(constant, jax.Array) else np.asarray(constant)


def _without_float_literals(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """The same, taking those numbers and then its constants before its arguments."""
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


def _described(jaxpr: Any, arguments: int, order: int) -> str:
    """The text of a trace. A custom rule for a derivative is not in it, so then that of the derivatives is added."""
    text = f"{jaxpr}{_inner_constants(jaxpr)}"
    if not order or ("custom_jvp" not in text and "custom_vjp" not in text):
        return text

    def total(own: Sequence[Array], constants: Sequence[Array]) -> Numeric:
        return jnp.sum(jax.core.eval_jaxpr(jaxpr, [], *constants, *own)[0])

    def gradient(own: Sequence[Array], constants: Sequence[Array]) -> Numeric:
        return sum(jnp.sum(part) for part in jax.grad(total)(own, constants))

    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in jaxpr.invars]
    highest = (
        gradient if order == 1 else lambda own, constants: jax.jvp(lambda x: gradient(x, constants), (own,), (own,))
    )
    traced = jax.make_jaxpr(highest)(shapes[-arguments:], shapes[:-arguments])
    return f"{text}{traced.jaxpr}{_contents(traced.consts)}{_inner_constants(traced.jaxpr)}"


def _inner_constants(jaxpr: Jaxpr) -> list[object]:
    """The arrays that functions within it, such as a jitted one, have closed over. Its text leaves them out."""
    found: list[object] = []
    for step in jaxpr.eqns:
        found += [_contents(getattr(value, "consts", ())) for value in step.params.values()]
        found += [_inner_constants(inner) for inner in jaxprs_in_params(step.params)]
    return found


def _contents(constants: Iterable[Array]) -> list[int]:
    return [id(each) if isinstance(each, jax.core.Tracer) else hash(np.asarray(each).tobytes()) for each in constants]
