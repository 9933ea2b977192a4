"""Derivatives that are given by a rule. On the host nothing is differentiated, and these only compute values."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import Array
from .choice import on_host


def with_derivative(rule: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that defines a function's JVP as ``rule(value, arguments, tangents)``."""

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        ruled = jax.custom_jvp(fn)

        @ruled.defjvp
        def _(arguments: Any, changes: Any) -> Any:
            # JAX traces a rule later, outside the caller's context for the precision of products.
            with jax.default_matmul_precision("highest"):
                value = ruled(*arguments)
                return value, rule(value, arguments, changes)

        return functools.wraps(fn)(lambda *arrays: fn(*arrays) if on_host() else ruled(*arrays))

    return decorate


def implicit(
    gradient: Callable[[Array], Array],
    theta: Array,
    solve: Callable[[Array], Array],
    transposed: Callable[[Array], Array] | None = None,
) -> Array:
    """``theta``, differentiated as the root of ``gradient`` by the implicit function theorem, to any order.

    ``solve`` applies the inverse of the Jacobian of ``gradient``, and ``transposed`` its transpose if that differs.
    """
    if on_host():
        return theta

    def solve_linear(jacobian: Callable[[Array], Array], vector: Array) -> Array:
        if transposed is None:
            return lax.custom_linear_solve(jacobian, vector, lambda _, right: solve(right), symmetric=True)
        return lax.custom_linear_solve(jacobian, vector, lambda _, v: solve(v), lambda _, v: transposed(v))

    return lax.custom_root(gradient, theta, lambda _, found: found, solve_linear)


def solver_for_identity(matrix: Callable[[], Array]) -> Callable[[Array], Array]:
    """``v ↦ A⁻¹v`` for a symmetric ``A = matrix()`` that equals the identity at this point.

    It returns v unchanged, but has the derivative ``dv − dA·v``. If no derivative is taken, XLA never forms A.
    """
    if on_host():
        return lambda vectors: vectors
    formed = matrix()
    return lambda vectors: lax.custom_linear_solve(lambda v: v @ formed, vectors, lambda _, v: v, symmetric=True)


@jax.custom_jvp
def is_differentiated(value: jax.Array) -> jax.Array:
    """1 if a derivative is being taken through ``value``, and otherwise 0."""
    return jnp.zeros((), value.dtype)


@is_differentiated.defjvp
def _(values: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return jnp.ones((), values[0].dtype), jnp.zeros((), values[0].dtype)
